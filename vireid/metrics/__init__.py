"""CMC, mAP and mINP from distances and labels, and thresholds for open-set search."""

from vireid.metrics.scores import Scores, evaluate
from vireid.metrics.threshold import OperatingPoint, choose_threshold

__all__ = ["OperatingPoint", "Scores", "choose_threshold", "evaluate"]
