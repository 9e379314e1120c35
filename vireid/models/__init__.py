"""Whole networks, assembled from :mod:`vireid.modules` and :mod:`vireid.losses`."""

from vireid.models._streams import backbone_defaults
from vireid.models._taps import call_two_streams
from vireid.models.ablations import ABLATIONS
from vireid.models.agw import load_agw
from vireid.models.backbone import Backbone
from vireid.models.baseline import CRI, Baseline
from vireid.models.guided import ShapeGuided
from vireid.models.inference import InferenceNetwork
from vireid.models.model import Branch, Head, ReIDModel
from vireid.models.scrl import ScRL

__all__ = [
    "ABLATIONS",
    "CRI",
    "Backbone",
    "Baseline",
    "Branch",
    "Head",
    "InferenceNetwork",
    "ReIDModel",
    "ScRL",
    "ShapeGuided",
    "backbone_defaults",
    "call_two_streams",
    "load_agw",
]
