"""CMC, mAP and mINP from distances and labels, and thresholds for open-set search."""

from vireid.metrics._evaluate import Scores, evaluate
from vireid.metrics._threshold import OperatingPoint, choose_threshold

__all__ = ["OperatingPoint", "Scores", "choose_threshold", "evaluate"]
