"""Features with their labels, and the files that hold them."""

from vireid.features._feature_set import FeatureSet
from vireid.features._load import load_features

__all__ = ["FeatureSet", "load_features"]
