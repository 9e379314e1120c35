"""Whole networks, assembled from :mod:`vireid.modules` and :mod:`vireid.losses`."""

from vireid.models.agw import load_agw
from vireid.models.backbones import backbone_defaults
from vireid.models.backbones.own import Backbone
from vireid.models.backbones.taps import call_two_streams
from vireid.models.baseline import CRI, Baseline
from vireid.models.inference import InferenceNetwork
from vireid.models.model import Branch, Head, ReIDModel
from vireid.models.scrl import ABLATIONS, ScRL, ShapeGuided
from vireid.models.striped import Striped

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
    "Striped",
    "backbone_defaults",
    "call_two_streams",
    "load_agw",
]
