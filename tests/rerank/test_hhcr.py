import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.rerank.cases import KS, people
from tests.rerank.oracles import unit
from vireid.rerank import _blocks, _side, hhcr, hhcr_topk, hhcr_trials

CASE = people(24, 8, 4, pose=0.3)
OPTIONS = {"default": {}, "cameras": CASE.cameras, "every k": KS}
DEFAULT = hhcr(*CASE.pair)


def settings(case, **options):
    return next(hhcr_trials(case.query, [case.gallery], **options)).settings


def test_both_import_forms_give_the_function():
    code = (
        "from vireid.rerank.hhcr import hhcr as inner; from vireid.rerank import hhcr; "
        "import vireid.rerank.hhcr; assert inner is hhcr is vireid.rerank.hhcr"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lists_of_one_hold_only_the_item_itself():
    cosine = unit(CASE.query) @ unit(CASE.gallery).T
    result = hhcr(*CASE.pair, **dict.fromkeys(KS, 1))
    np.testing.assert_allclose(result, 1 - 0.3 * cosine, atol=1e-6)


def test_the_default_depends_on_neither_blocks_nor_device(plan, device):
    result = hhcr(*(torch.from_numpy(side).to(device) for side in CASE.pair))
    np.testing.assert_allclose(result.cpu(), DEFAULT, atol=1e-4)


def test_the_default_depends_on_neither_order_nor_lengths():
    rng = np.random.default_rng(0)
    q, g = map(rng.permutation, DEFAULT.shape)
    result = hhcr(CASE.query[q] * rng.uniform(0.1, 9, (len(q), 1)), CASE.gallery[g])
    np.testing.assert_allclose(result, DEFAULT[q][:, g], atol=1e-4)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("swap", [False, True])
def test_topk_is_the_top_of_the_dense_result(options, swap, plan, device):
    query, gallery = (torch.from_numpy(x).to(device) for x in CASE.pair[:: -1 if swap else 1])
    if swap and options is CASE.cameras:
        options = dict(zip(options, reversed(options.values()), strict=True))
    dense = hhcr(query, gallery, **options)
    distances, indices = hhcr_topk(query, gallery, 10, **options)
    torch.testing.assert_close(distances, dense.sort().values[:, :10])
    torch.testing.assert_close(distances, dense.gather(1, indices))


def test_topk_returns_at_most_the_gallery_with_ties_in_order():
    _, indices = hhcr_topk([[1, 0]], [[0, 1], [0, 1], [1, 0]], 10)
    assert indices.tolist() == [[2, 0, 1]]


def test_topk_holds_no_matrix_of_all_pairs(monkeypatch):
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
            return result

    monkeypatch.setattr(_blocks, "BLOCK", {"cpu": 2**18})
    case = people(400, 4, 5, width=32)
    with Largest() as largest:
        hhcr_topk(*case.pair, 5)
    assert 2**17 < largest.size < case.same.size / 8


@pytest.mark.parametrize("options", [{}, KS, {"k2": 3}])
def test_trials_equal_separate_calls(options):
    # The few queries borrow each gallery's mean, so their own search cannot always be kept.
    for query in (CASE.query, CASE.query[:16]):
        galleries = [CASE.gallery, CASE.gallery[::3], CASE.gallery[:60]]
        trials = list(hhcr_trials(query, iter(galleries), **options))
        for trial, gallery in zip(trials, galleries, strict=True):
            np.testing.assert_array_equal(trial.distances, hhcr(query, gallery, **options))


def test_trials_search_the_queries_once(monkeypatch):
    searched, search = [], _side.search_within
    monkeypatch.setattr(
        _side, "search_within", lambda x, k: searched.append(len(x)) or search(x, k)
    )
    query_cameras, cameras = CASE.cameras.values()
    trials = hhcr_trials(
        CASE.query,
        [CASE.gallery, CASE.gallery[5:]],
        query_cameras=query_cameras,
        gallery_cameras=[cameras, cameras[5:]],
    )
    np.testing.assert_array_equal(next(trials).distances, hhcr(*CASE.pair, **CASE.cameras))
    searched.clear()
    next(trials)
    assert searched == [len(CASE.gallery) - 5]


@pytest.mark.parametrize("count", [1, 3])
def test_trials_need_cameras_for_each_gallery(count):
    query_cameras, cameras = CASE.cameras.values()
    options = {"query_cameras": query_cameras, "gallery_cameras": [cameras] * count}
    with pytest.raises(ValueError, match="one array per gallery"):
        list(hhcr_trials(CASE.query, [CASE.gallery] * 2, **options))


@pytest.mark.parametrize(
    "option",
    [{name: 9} for name in KS]
    + [{name: False} for name in ("heterogeneous", "homogeneous", "symmetric")]
    + [{"lam": 0.6}],
    ids=str,
)
def test_every_option_counts_and_is_reported(option):
    (trial,) = hhcr_trials(CASE.query, [CASE.gallery], **option)
    assert np.abs(trial.distances - DEFAULT).max() > 1e-3
    assert option.items() <= json.loads(json.dumps(asdict(trial.settings))).items()


def test_cameras_count_even_with_every_k_given():
    assert np.abs(hhcr(*CASE.pair, **KS, **CASE.cameras) - hhcr(*CASE.pair, **KS)).max() > 1e-3


def test_camera_names_do_not_matter():
    names = {side: [f"cam {9 - code}" for code in codes] for side, codes in CASE.cameras.items()}
    np.testing.assert_allclose(
        hhcr(*CASE.pair, **names), hhcr(*CASE.pair, **CASE.cameras), atol=1e-5
    )


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2), (10, 10), (30, 3), (1, 10), (4, 20)], ids=str)
def test_estimates_the_images_per_identity(sizes):
    found = settings(people(80, *sizes, noise=0.8)).images_per_identity
    assert found == pytest.approx(sizes, rel=0.3)


def test_structureless_features_keep_the_cosine_order():
    case = people(100, 3, 3, noise=1e3)
    assert settings(case).k1 == settings(case).k4 == 1
    sides = (unit(x - x.mean(axis=0)) for x in map(unit, case.pair))
    np.testing.assert_allclose(hhcr(*case.pair), 1 - 0.3 * next(sides) @ next(sides).T, atol=1e-6)


@pytest.mark.parametrize("sizes", [(10, 10), (30, 3), (3, 12)], ids=str)
def test_beats_cosine_when_people_have_several_images(sizes):
    case = people(60, *sizes, noise=1.3)
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap() + 15


def test_damps_the_directions_that_differ_between_the_sides():
    case = people(100, 6, 6, noise=0.8, pose=0.5)
    chosen = {name: getattr(settings(case), name) for name in KS}
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap(hhcr(*case.pair, **chosen)) + 15


def test_cameras_help_when_they_leave_a_mark():
    case = people(60, 6, 6, noise=1.4, camera=1)
    assert case.mean_ap(hhcr(*case.pair, **case.cameras)) > case.mean_ap(hhcr(*case.pair)) + 5


def test_an_offset_on_one_side_is_not_mistaken_for_a_person():
    shifted = CASE._replace(query=CASE.query + 0.7)
    assert settings(shifted).centring == ("own mean", "own mean")
    assert settings(AWKWARD["one person's track"]).centring == ("other side's mean", "own mean")


AWKWARD = {
    "one image each": people(200, 1, 1, noise=1.1),
    "two images each": people(100, 2, 2, noise=1.2),
    "few queries": people(12, 1, 5, noise=1.2, distractors=80),
    "one person's track": people(1, 80, 4, noise=1.2, distractors=80),
    "three people's tracks": people(3, 30, 1, noise=1.1, distractors=100),
    "mostly distractors": people(20, 8, 2, noise=1.2, distractors=300),
    "clusters that are cameras": people(100, 1, 1, noise=0.9, camera=1),
}


@pytest.mark.parametrize("case", AWKWARD.values(), ids=AWKWARD)
def test_does_no_harm(case):
    for cameras in ({}, case.cameras):
        assert case.mean_ap(hhcr(*case.pair, **cameras)) > case.mean_ap() - 2


@pytest.mark.parametrize(("width", "noise"), [(64, 1.5), (32, 1.2), (16, 0.8)])
def test_weak_features_with_few_directions_still_gain(width, noise):
    case = people(100, 10, 10, width=width, noise=noise, camera=0)
    assert settings(case).images_per_identity == pytest.approx((10, 10), rel=0.5)
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap() + 10


def test_a_few_queries_of_different_people_keep_the_cosine_ranking():
    case = people(20, 1, 1, distractors=200, noise=1.2)
    assert case.mean_ap(hhcr(*case.pair)) == pytest.approx(case.mean_ap())
