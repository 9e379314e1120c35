import numpy as np
import pytest
import torch

from tests.rerank import oracles
from tests.rerank.cases import KS, NEED_CAMERAS, people, with_ties
from vireid.rerank import RERANKERS, alpha_qe

CALLS = [
    ("hhcr_published", KS),
    ("hhcr_published", KS | {"lam": 0.8, "k2": 20, "k6": 9}),
    ("hhcr_published", KS | {"heterogeneous": False}),
    ("hhcr_published", KS | {"homogeneous": False}),
    ("hhcr_published", KS | {"symmetric": False}),
    ("hhcr_published", {}),
    ("hhcr_published", {"k2": 3, "k4": 9}),
    ("gcr", {}),
    ("gcr", {"k1": 4, "k2": 6, "beta": 0.1, "alpha": 0.6, "rounds": 1}),
    ("ca_jaccard", {}),
    ("ca_jaccard", {"k1_intra": 30, "k1_inter": 2, "k2_intra": 1, "k2_inter": 5, "lam": 0.1}),
    ("k_reciprocal", {}),
    ("k_reciprocal", {"k1": 5, "k2": 1, "lam": 0.1}),
    ("k_reciprocal", {"k1": 7, "query_only": True}),
    ("k_reciprocal", {"k2": 1, "query_only": True}),
    ("gnn", {}),
    ("gnn", {"k1": 6, "k2": 1, "lam": 0}),
    ("camera_gnn", {}),
    ("camera_gnn", {"k1": 5, "k2": 1, "same_camera_weight": 0.7}),
    ("ecn", {}),
    ("ecn", {"k": 3, "t": 1, "u": 2}),
    ("aim", {}),
    ("aim", {"k1": 1, "k2": 6}),
    ("alpha_qe", {}),
    ("alpha_qe", {"k": 9, "alpha": 2}),
]
INPUTS = {
    "more gallery": people(10, 3, 5, width=16).pair,
    "more queries": people(10, 5, 2, width=16, seed=1).pair,
    "ties and duplicates": (with_ties(30, 0), with_ties(44, 1)),
    "fewer items than k": people(1, 1, 3, width=16).pair,
}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize(("name", "options"), CALLS, ids=str)
def test_equals_the_dense_definition(name, options, inputs, plan, device):
    pair = INPUTS[inputs]
    if name == "gcr" and inputs.startswith("ties"):
        options = options | {"rounds": 1}  # Later rounds break the ties by rounding.
    if name in NEED_CAMERAS:
        cameras = np.arange(len(pair[0])) % 2, 1 + np.arange(len(pair[1])) % 3
        options = options | {"query_cameras": cameras[0], "gallery_cameras": cameras[1]}
    result = RERANKERS[name](*(torch.from_numpy(side).to(device) for side in pair), **options)
    assert result.device.type == device.type
    expected = getattr(oracles, name)(*pair, **options)
    np.testing.assert_allclose(result.cpu(), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", ["hhcr", "k_reciprocal", "ecn", "aim", "alpha_qe"])
def test_equals_the_reference_outputs(name, reference_data):
    stored = np.load(reference_data / "expected.npz")
    result = RERANKERS[name](stored["query"], stored["gallery"], **(KS if name == "hhcr" else {}))
    np.testing.assert_allclose(result, stored[name], rtol=1e-6, atol=1e-5)


def test_a_fractional_alpha_ignores_negative_similarities():
    result = alpha_qe([[1, 0]], [[-1, 0.1], [-1, -1]], alpha=2.5)
    assert np.isfinite(result).all()
    assert result.min() > 1.5
