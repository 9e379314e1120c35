import numpy as np
import pytest
import torch

from tests.rerank.cases import METHODS, people
from vireid import rerank
from vireid._utils import memory

# Small whole numbers, which every dtype holds exactly.
QUERY, GALLERY = (np.round(8 * side) for side in people(14, 4, 5, width=24).pair)
CAMERAS = {"query_cameras": [0] * len(QUERY), "gallery_cameras": [1] * len(GALLERY)}
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def memory_mapped(array, folder):
    path = folder / f"{len(array)}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@every_method
def test_any_container_gives_the_same_result_and_is_left_alone(method, tmp_path):
    expected = method(QUERY, GALLERY)
    assert expected.dtype == np.float32
    for convert in (
        np.float16,
        np.float64,
        np.int8,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: memory_mapped(x, tmp_path),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x).long(),
        lambda x: torch.tensor(x.T.copy()).T,
        lambda x: torch.tensor(x, requires_grad=True),
    ):
        query, gallery = convert(QUERY), convert(GALLERY)
        result = method(query, gallery)
        assert isinstance(result, torch.Tensor if torch.is_tensor(query) else np.ndarray)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)
        for given, original in ((query, QUERY), (gallery, GALLERY)):
            np.testing.assert_array_equal(
                given.tolist() if torch.is_tensor(given) else given, original
            )


@every_method
def test_the_callers_modes_change_nothing_and_are_not_changed(method, device):
    pair = [torch.from_numpy(side).to(device) for side in (QUERY, GALLERY)]
    expected, state = method(*pair), torch.get_rng_state()
    with torch.autocast(device.type), torch.inference_mode():
        torch.testing.assert_close(method(*pair), expected)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(method(*pair), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


@every_method
@pytest.mark.parametrize(
    "pair",
    [
        (QUERY[:1], GALLERY[:1]),
        (QUERY[:1], GALLERY[:3]),
        (QUERY[:2], GALLERY[:5]),
        (QUERY[:1], GALLERY),
        (QUERY, GALLERY[:1]),
        (QUERY, QUERY),
        (np.ones((60, 8)), np.ones((250, 8))),
        (np.repeat(QUERY[:9], 8, axis=0), np.repeat(QUERY[:9], 8, axis=0)),
        (QUERY[:, :1] + 0.5, GALLERY[:, :1] + 0.5),
        (QUERY * 1e30, GALLERY * 1e-30),
    ],
)
def test_degenerate_sets_give_finite_distances(method, pair):
    result = method(*pair)
    assert result.shape == (len(pair[0]), len(pair[1]))
    assert np.isfinite(result).all()


def spoiled(value):
    gallery = GALLERY.copy()
    gallery[3] = value
    return gallery


@every_method
@pytest.mark.parametrize(
    ("gallery", "message"),
    [
        (spoiled(np.nan), "gallery .* row 3 is NaN"),
        (spoiled(np.inf), "gallery .* row 3 is NaN or infinite"),
        (spoiled(0), "gallery .* row 3 is a zero vector"),
        (GALLERY[:, :5], "must have the width of"),
        (GALLERY[:0], "gallery must be a non-empty 2-D"),
        (GALLERY[0], "gallery must be a non-empty 2-D"),
    ],
)
def test_bad_features_are_named(method, gallery, message):
    with pytest.raises(ValueError, match=message):
        method(QUERY, gallery)


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        (rerank.hhcr, {"k3": 0}, ValueError, "k3 must be at least 1"),
        (rerank.hhcr, {"k1": 2.5}, TypeError, "k1 must be an integer"),
        (rerank.hhcr, {"lam": np.nan}, ValueError, "lam must be between"),
        (rerank.hhcr, {"symmetric": "off"}, ValueError, "symmetric must be one of"),
        (rerank.hhcr, {"query_cameras": [0] * 56}, ValueError, "neither; got query_cameras"),
        (rerank.hhcr, {"query_cameras": [0], "gallery_cameras": [0]}, ValueError, "56 labels"),
        (rerank.hhcr, {"published": "yes"}, ValueError, "published must be one of"),
        (
            rerank.hhcr,
            {"published": True, "whiten": False},
            ValueError,
            "steps of the default method",
        ),
        (rerank.hhcr, {"published": True, **CAMERAS}, ValueError, "cannot use cameras"),
        (rerank.gcr, {"beta": 0, **CAMERAS}, ValueError, "beta must be between"),
        (rerank.ca_jaccard, {"k2_inter": 0, **CAMERAS}, ValueError, "k2_inter must"),
        (rerank.hhcr_topk, {"k": 0}, ValueError, "k must be at least 1"),
        (rerank.hhcr_topk, {"k": 1, "k7": 1}, TypeError, "k7"),
        (rerank.k_reciprocal, {"k2": 0}, ValueError, "k2"),
        (rerank.k_reciprocal, {"query_only": "no"}, ValueError, "query_only"),
        (rerank.gnn, {"lam": "0.3"}, TypeError, "lam must be a number"),
        (rerank.ecn, {"t": 0}, ValueError, "t must"),
        (rerank.aim, {"k1": -1}, ValueError, "k1"),
        (rerank.alpha_qe, {"alpha": -1}, ValueError, "alpha"),
        (
            rerank.camera_gnn,
            {"query_cameras": [0] * 56, "gallery_cameras": ["0"] * 70},
            TypeError,
            "labels of one kind",
        ),
    ],
)
def test_bad_options_are_named(method, options, error, message):
    with pytest.raises(error, match=message):
        method(QUERY, GALLERY, **options)


@every_method
def test_a_result_too_large_for_memory_is_refused(method, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 4 * len(QUERY) * len(GALLERY) - 1)
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 0)
    with pytest.raises(MemoryError, match="hhcr_topk"):
        method(QUERY, GALLERY)
    assert rerank.hhcr_topk(QUERY, GALLERY, 3).indices.shape == (len(QUERY), 3)


def test_the_refusal_comes_before_any_search():
    features = np.ones((2_000_000, 2), np.float32)
    with pytest.raises(MemoryError, match=r"16,000\.00 GB"):
        rerank.hhcr(features, features)
