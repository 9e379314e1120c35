"""Save features from any code base as a feature file, then score it with and without HHCR."""

import numpy as np

from vireid.evaluation import score
from vireid.features import FeatureSet, load_features

# Random features of 100 people stand in for your network's output.
rng = np.random.default_rng(0)
identities = np.repeat(np.arange(100), 20)
features = rng.normal(size=(100, 64))[identities] + 1.5 * rng.normal(size=(2000, 64))
modalities = ["visible", "infrared"] * 1000

FeatureSet(features, identities, modalities=modalities).save("random_features.npz")
print(score(load_features("random_features.npz"), rerank="hhcr"))
