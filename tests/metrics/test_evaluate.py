import tracemalloc

import numpy as np
import pytest
import torch

from tests.metrics.oracle import CONTAINERS, flat, plain_scores
from vireid.metrics import evaluate
from vireid.metrics import scores as scores_module

RULES = ["standard", "sysu", "llcm"]
TINY = np.finfo(np.float64).eps
DISTANCES = {
    "float32": lambda rng, shape: rng.normal(size=shape).astype(np.float32),
    "float64": lambda rng, shape: rng.normal(size=shape),
    "many ties": lambda rng, shape: rng.normal(size=shape).round(1).astype(np.float32),
    "many ties in float64": lambda rng, shape: rng.normal(size=shape).round(1),
    "few values": lambda rng, shape: rng.choice([-np.inf, -1, -0.0, 0.0, 2, np.inf], shape),
    "one value": lambda rng, shape: np.ones(shape, np.float32),
    "last bits": lambda rng, shape: (
        rng.choice([-1, 1], shape) * (1 + TINY * rng.integers(99, size=shape))
    ),
    "infinities and zeros": lambda rng, shape: np.where(
        rng.random(shape) < 0.5,
        rng.normal(size=shape),
        rng.choice([-np.inf, -0.0, 0.0, np.inf], shape),
    ).astype(rng.choice(["f4", "f8"])),
    "large integers": lambda rng, shape: 2**40 + rng.integers(99, size=shape),
}


@pytest.fixture(params=["numpy", "torch"])
def place(request, device, monkeypatch):
    """Puts distances where one of the two rankings handles them; the GPU's also runs on a CPU."""
    if request.param == "torch":
        monkeypatch.setattr(scores_module, "_is_on_gpu", lambda matrix: True)
        return lambda distances: torch.tensor(distances, device=device)
    return np.asarray


def labels(rng, queries, items, people):
    ids = rng.integers(people + 1, size=queries), rng.integers(people, size=items)
    cameras = rng.choice([3, 6], queries), rng.integers(1, 7, items)
    ids[0][0], cameras[0][0], cameras[1][0] = ids[1][0], 6, 1
    return *ids, *cameras


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", DISTANCES)
def test_equals_plain_loops(kind, rule, place):
    rng = np.random.default_rng(0)
    for queries, items, people, max_rank in [
        (1, 1, 1, 20), (9, 64, 3, 20), (23, 127, 60, 20), (15, 300, 200, 3), (8, 5, 5, 1),
    ]:  # fmt: skip
        distances = DISTANCES[kind](rng, (queries, items))
        given = labels(rng, queries, items, people)
        scores = evaluate(place(distances), *given, rule, max_rank)
        expected, skipped = plain_scores(distances, *given, rule, max_rank)
        np.testing.assert_allclose(flat(scores), expected, atol=1e-12)
        assert (scores.scored, scores.skipped) == (queries - skipped, skipped)


def test_identity_cmc_looks_past_a_long_run_of_one_wrong_person(place):
    scores = evaluate(place(np.arange(901.0)[None]), [0], [1] * 899 + [2, 0], protocol="llcm")
    assert scores.cmc[:4].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_block_size_does_not_matter(rows, place, monkeypatch):
    rng = np.random.default_rng(1)
    distances, given = rng.random((7, 13)), labels(rng, 7, 13, 9)
    monkeypatch.setattr(scores_module, "CPU_BLOCK", rows * 13)
    monkeypatch.setattr(scores_module, "GPU_BLOCK", rows * 13)
    scores = evaluate(place(distances), *given, "sysu")
    np.testing.assert_allclose(flat(scores), plain_scores(distances, *given, "sysu")[0])


def test_a_read_only_matrix_is_never_copied_whole():
    distances = np.random.default_rng(0).random((100, 49_900), dtype=np.float32)
    distances.flags.writeable = False
    tracemalloc.start()
    evaluate(distances, np.arange(100), np.arange(49_900) % 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < distances.nbytes / 4


def test_the_two_directions_differ_and_a_transposed_matrix_is_refused():
    distances = np.array([[0.1, 0.5, 0.6], [0.4, 0.3, 0.7]])
    forward, back = evaluate(distances, [1, 2], [1, 2, 2]), evaluate(distances.T, [1, 2, 2], [1, 2])
    found = forward.cmc[0], forward.mean_ap, back.cmc[0], back.mean_ap
    assert found == pytest.approx((1, 0.9167, 0.6667, 0.8333), abs=1e-4)
    with pytest.raises(ValueError, match="query_ids must hold 3 labels"):
        evaluate(distances.T, [1, 2], [1, 2, 2])


@pytest.mark.parametrize(("camera", "cmc", "ap"), [(3, [0, 1, 1], 1 / 3), (6, [0, 0, 1], 1 / 4)])
def test_sysu_rule(camera, cmc, ap):
    scores = evaluate([[1, 2, 3, 4]], [1], [9, 2, 2, 1], [camera], [2, 1, 4, 1], "sysu", 3)
    assert (scores.cmc.tolist(), scores.mean_ap) == (cmc, pytest.approx(ap))


def test_cameras_are_optional_and_an_absent_identity_is_skipped():
    scores = evaluate([[0.1, 0.9], [0.1, 0.9]], ["a", "z"], ["a", "b"])
    assert (scores.cmc.tolist(), scores.scored, scores.skipped) == ([1] * 20, 1, 1)


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_of_distances(container, tmp_path):
    rng = np.random.default_rng(2)
    distances, given = rng.integers(-99, 99, (6, 40)).astype(np.float32), labels(rng, 6, 40, 5)
    passed = CONTAINERS[container](distances.copy(), tmp_path)
    with torch.autocast("cpu"):
        scores = evaluate(passed, *given, "sysu")
    np.testing.assert_allclose(flat(scores), plain_scores(distances, *given, "sysu")[0])
    assert isinstance(scores.cmc, torch.Tensor) == isinstance(passed, torch.Tensor)
    assert (passed if container == "list" else passed.tolist()) == distances.tolist()


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        torch.tensor,
        lambda values: list(torch.tensor(values)),
        lambda values: np.array([values], float),
        lambda values: [f"{value:03}" for value in values],
        lambda values: np.array([str(value) for value in values], object),
    ],
)
def test_any_container_of_labels(convert):
    rng = np.random.default_rng(3)
    distances, given = rng.random((6, 40)), labels(rng, 6, 40, 5)
    for rule in RULES:
        scores = evaluate(distances, *(convert(side.tolist()) for side in given), rule)
        np.testing.assert_allclose(flat(scores), plain_scores(distances, *given, rule)[0])


def test_the_curve_stays_on_the_tensors_device(device):
    ids = torch.arange(3, device=device)
    assert evaluate(1 - torch.eye(3, device=device), ids, ids).cmc.device.type == device.type


def test_nan_is_refused_even_where_excluded(place):
    with pytest.raises(ValueError, match="NaN"):
        evaluate(place(np.array([[0.1, np.nan]])), [1], [1, 1], [1], [2, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distances": [0.1, 0.9]}, "distances must be a non-empty 2-D"),
        ({"distances": np.empty((0, 2))}, "distances must be a non-empty 2-D"),
        ({"distances": np.array([["a", "b"]])}, "distances must hold real numbers"),
        ({"query_ids": ["1"]}, "one kind, got text and numbers"),
        ({"query_ids": [7]}, "none of query_ids occurs"),
        ({"query_ids": [np.nan]}, "missing value"),
        ({"query_cameras": [0], "gallery_cameras": [0, 0]}, "camera filter"),
        ({"query_cameras": [0]}, "both query_cameras and gallery_cameras"),
        ({"query_cameras": ["a"], "gallery_cameras": [0, 0]}, "one kind"),
        ({"protocol": "sysu"}, "needs query_cameras"),
        ({"protocol": "sysu", "query_cameras": [2], "gallery_cameras": [0, 1]}, "1 to 6"),
        ({"protocol": "sysu", "query_cameras": ["cam3"], "gallery_cameras": [1, 1]}, "numbers"),
        ({"protocol": "market"}, "protocol must be one of"),
        ({"max_rank": 0}, "max_rank must be at least 1"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(**{"distances": [[0.1, 0.9]], "query_ids": [1], "gallery_ids": [1, 2], **changes})


@pytest.mark.parametrize("rule", ["sysu", "llcm"])
def test_matches_the_public_implementations(rule, reference_data, place):
    stored = np.load(reference_data / "expected.npz")
    query, gallery = (
        stored[side] / np.linalg.norm(stored[side], axis=1, keepdims=True)
        for side in ("query", "gallery")
    )
    names = "query_ids", "gallery_ids", "query_cameras", "gallery_cameras"
    scores = evaluate(place(1 - query @ gallery.T), *(stored[name] for name in names), rule, 5)
    np.testing.assert_allclose(flat(scores), stored[f"{rule}_scores"], atol=1e-5)


def test_gives_the_published_viper_figures(reference_data):
    stored = np.load(reference_data / "viper/scores.npz")
    curves = [
        evaluate(-similarity[np.ix_(split, split)], split, split).cmc
        for similarity in (stored["similarity"], stored["similarity"].T)
        for split in stored["splits"]
    ]
    assert 100 * np.mean(curves, axis=0)[[0, 19]] == pytest.approx([10.49, 39.54], abs=0.005)
