"""Whole networks, assembled from :mod:`vireid.modules` and :mod:`vireid.losses`."""

from vireid.models.ablations import ABLATIONS
from vireid.models.agw import load_agw
from vireid.models.baseline import CRI, Baseline
from vireid.models.guided import ShapeGuided
from vireid.models.inference import InferenceNetwork
from vireid.models.model import Branch, ReIDModel
from vireid.models.scrl import ScRL

__all__ = [
    "ABLATIONS",
    "CRI",
    "Baseline",
    "Branch",
    "InferenceNetwork",
    "ReIDModel",
    "ScRL",
    "ShapeGuided",
    "load_agw",
]
