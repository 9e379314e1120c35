import inspect
import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.rerank import soft_oracles
from tests.rerank.cases import HARD, KS, VIDEO, people, standing_still
from tests.rerank.oracles import published_ks, unit
from vireid._utils import memory
from vireid.rerank import HHCRSettings, adaptive, hhcr, hhcr_published, hhcr_topk, hhcr_trials

CASE = people(24, 8, 4, pose=0.3)
OPTIONS = {"default": {}, "cameras": CASE.cameras, "every k": KS, "published": {"published": True}}
DEFAULT = hhcr(*CASE.pair)
STEPS = ("centre", "homogeneous", "heterogeneous", "whiten", "hubs", "anchor")
ORACLE_CASES = {
    "several images": CASE,
    "video": VIDEO._replace(
        query=VIDEO.query[::7],
        gallery=VIDEO.gallery[::9],
        same=VIDEO.same[::7, ::9],
        cameras={n: c[::k] for (n, c), k in zip(VIDEO.cameras.items(), (7, 9), strict=True)},
    ),
    "short lists": people(5, 3, 2, width=16),
    "one short list": people(12, 6, 2, width=16),
    "few people": people(2, 20, 3, distractors=20),
    "wide": people(40, 4, 3, width=400, noise=2),
    "wide, many queries": people(20, 52, 2, width=300, noise=2),
}


def settings(case, **options):
    return next(hhcr_trials(case.query, [case.gallery], **options)).settings


@pytest.mark.parametrize("case", ORACLE_CASES.values(), ids=ORACLE_CASES)
@pytest.mark.parametrize("cameras", [False, True])
def test_the_default_equals_its_dense_definition(case, cameras, device):
    options = case.cameras if cameras else {}
    result = hhcr(*(torch.from_numpy(side).to(device) for side in case.pair), **options)
    np.testing.assert_allclose(result.cpu(), soft_oracles.hhcr(*case.pair, **options), atol=2e-4)


@pytest.mark.parametrize("option", [{step: False} for step in STEPS] + [{"lam": 0.9}], ids=str)
def test_each_step_counts_and_switches_off_as_defined(option):
    case = ORACLE_CASES["few people"] if "anchor" in option else CASE
    (trial,) = hhcr_trials(case.query, [case.gallery], **option)
    np.testing.assert_allclose(trial.distances, soft_oracles.hhcr(*case.pair, **option), atol=2e-4)
    assert np.abs(trial.distances - hhcr(*case.pair)).max() > 1e-2
    reported = json.loads(json.dumps(asdict(trial.settings)))
    assert {**option, "published": False}.items() <= reported.items()


@pytest.mark.parametrize("option", [KS, {"symmetric": False}], ids=str)
def test_every_k_or_the_symmetry_selects_the_paper(option):
    (trial,) = hhcr_trials(CASE.query, [CASE.gallery], **option)
    np.testing.assert_array_equal(trial.distances, hhcr_published(*CASE.pair, **option))
    assert {**option, "published": True, "lam": 0.3}.items() <= asdict(trial.settings).items()


@pytest.mark.parametrize("name", KS)
def test_only_some_k_do_not_select_the_paper(name):
    with pytest.raises(ValueError, match=f"got {name}.*published=True"):
        hhcr(*CASE.pair, **{name: 9})
    assert getattr(settings(CASE, published=True, **{name: 9}), name) == 9


@pytest.mark.parametrize("call", [hhcr, hhcr_topk, hhcr_trials])
def test_the_signature_shows_every_option(call):
    defaults = {name: one.default for name, one in inspect.signature(call).parameters.items()}
    assert asdict(HHCRSettings()).items() <= defaults.items()


def test_the_papers_signature_shows_only_its_options():
    names = set(inspect.signature(hhcr_published).parameters) - {"query", "gallery"}
    assert names == {*KS, "symmetric", "lam", "heterogeneous", "homogeneous"}


def test_the_default_has_at_most_fifteen_constants():
    assert 10 < sum(name.isupper() for name in vars(adaptive)) <= 15


def test_the_chosen_settings_are_reported_and_repeat_the_result():
    assert published_ks(*CASE.pair).items() <= asdict(settings(CASE, published=True)).items()
    for options in ({}, {"published": True}):
        again = hhcr(*CASE.pair, **asdict(settings(CASE, **options)))
        np.testing.assert_array_equal(again, hhcr(*CASE.pair, **options))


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


@pytest.mark.parametrize("case", ORACLE_CASES.values(), ids=ORACLE_CASES)
def test_the_default_depends_on_neither_order_nor_lengths(case):
    rng = np.random.default_rng(0)
    q, g = map(rng.permutation, case.same.shape)
    result = hhcr(case.query[q] * rng.uniform(0.1, 9, (len(q), 1)), case.gallery[g])
    np.testing.assert_allclose(result, hhcr(*case.pair)[q][:, g], atol=1e-4)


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
            if isinstance(result, torch.Tensor) and result.layout == torch.strided:
                self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
            return result

    monkeypatch.setattr(memory, "BLOCK", {"cpu": 2**18})
    case = people(400, 4, 5, width=32)
    with Largest() as largest:
        hhcr_topk(*case.pair, 5)
    assert 2**17 < largest.size < case.same.size / 8


@pytest.mark.parametrize("options", [{}, KS, {"published": True, "k2": 3}])
def test_trials_equal_separate_calls(options):
    for query in (CASE.query, CASE.query[:16]):
        galleries = [CASE.gallery, CASE.gallery[::3], CASE.gallery[:60]]
        trials = list(hhcr_trials(query, iter(galleries), **options))
        for trial, gallery in zip(trials, galleries, strict=True):
            np.testing.assert_array_equal(trial.distances, hhcr(query, gallery, **options))


def test_trials_search_many_queries_once(monkeypatch):
    searched, search = [], adaptive.search_within
    monkeypatch.setattr(
        adaptive, "search_within", lambda x, k: searched.append(len(x)) or search(x, k)
    )
    case = ORACLE_CASES["wide, many queries"]
    query_cameras, cameras = case.cameras.values()
    _, last = hhcr_trials(
        case.query,
        [case.gallery[5:], case.gallery],
        query_cameras=query_cameras,
        gallery_cameras=[cameras[5:], cameras],
    )
    assert searched == [len(case.query), len(case.gallery) - 5, len(case.gallery)]
    np.testing.assert_array_equal(last.distances, hhcr(*case.pair, **case.cameras))


@pytest.mark.parametrize("count", [1, 3])
def test_trials_need_cameras_for_each_gallery(count):
    query_cameras, cameras = CASE.cameras.values()
    options = {"query_cameras": query_cameras, "gallery_cameras": [cameras] * count}
    with pytest.raises(ValueError, match="one array per gallery"):
        list(hhcr_trials(CASE.query, [CASE.gallery] * 2, **options))


def test_camera_names_do_not_matter():
    names = {side: [f"cam {9 - code}" for code in codes] for side, codes in CASE.cameras.items()}
    np.testing.assert_allclose(
        hhcr(*CASE.pair, **names), hhcr(*CASE.pair, **CASE.cameras), atol=1e-5
    )


@pytest.mark.parametrize("sizes", [(10, 10), (30, 3), (3, 12)], ids=str)
def test_beats_cosine_when_people_have_several_images(sizes):
    case = people(60, *sizes, noise=1.3)
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap() + 15


def test_damps_the_directions_that_differ_between_the_sides():
    case = people(100, 6, 6, noise=0.8, pose=0.5)
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap(hhcr(*case.pair, whiten=False)) + 15


def test_cameras_help_when_they_leave_a_mark():
    case = people(60, 6, 6, noise=1.4, camera=2)
    assert case.mean_ap(hhcr(*case.pair, **case.cameras)) > case.mean_ap(hhcr(*case.pair)) + 20


@pytest.mark.parametrize("pose", [0, 0.4])
def test_an_offset_on_one_side_is_not_mistaken_for_a_person(pose):
    case = people(100, 2, 2, pose=pose)
    shifted = case._replace(query=case.query + 2 * case.gallery[:8].mean(axis=0))
    assert shifted.mean_ap() < case.mean_ap() - 10
    assert shifted.mean_ap(hhcr(*shifted.pair)) > case.mean_ap()


@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_does_no_harm(case):
    for cameras in ({}, case.cameras):
        assert case.mean_ap(hhcr(*case.pair, **cameras)) > case.mean_ap() - 2


@pytest.mark.parametrize("frames", [20, 300, 2000])
@pytest.mark.parametrize("side", [0, 1])
def test_someone_who_stands_still_takes_little_of_the_gain(side, frames):
    case = people(60, 4, 4, noise=1.1, pose=0.3)
    pair = list(case.pair)
    pair[side] = standing_still(pair[side], frames)
    gain = case.mean_ap(hhcr(*case.pair)) - case.mean_ap()
    assert case.mean_ap(hhcr(*pair)[:240, :240]) - case.mean_ap() > 0.8 * gain > 8


def test_copies_count_once_even_beyond_a_list():
    rows = torch.from_numpy(unit(standing_still(CASE.gallery, 100))).float()
    directions, radius = adaptive.frame(rows)
    expected = soft_oracles.side_of(rows.double().numpy(), radius).u
    np.testing.assert_allclose(adaptive.Side(rows, directions, radius).u[:, 0], expected, rtol=1e-4)
    assert expected.sum() == pytest.approx(len(CASE.gallery), abs=0.5)


@pytest.mark.parametrize("row", range(0, 40, 8))
def test_the_frames_of_one_still_person_are_ranked_as_by_cosine(row):
    case = people(100, 2, 2, pose=0.4)
    frames = standing_still(case.query[row : row + 1], 60)
    cosines = unit(frames) @ unit(case.gallery).T
    assert np.corrcoef(cosines.ravel(), -hhcr(frames, case.gallery).ravel())[0, 1] > 0.99


def test_all_against_all_gains_though_each_finds_itself():
    case = people(60, 6, 1, noise=1.2)
    ids, others = np.arange(60).repeat(6), ~np.eye(360, dtype=bool)
    case = case._replace(gallery=case.query, same=(ids[:, None] == ids) & others)
    distances, cosines = hhcr(*case.pair), unit(case.query) @ unit(case.query).T
    assert (distances.argmin(axis=1) == np.arange(360)).mean() > 0.9
    scores = [case.mean_ap(np.where(others, one, np.inf)) for one in (distances, -cosines)]
    assert scores[0] > scores[1] + 4


@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_eight_bits_move_the_score_little(case):
    rounded = (np.round(127 * side / np.abs(side).max()) for side in case.pair)
    assert case.mean_ap(hhcr(*rounded)) == pytest.approx(case.mean_ap(hhcr(*case.pair)), abs=1)


@pytest.mark.parametrize(("width", "noise"), [(64, 1.5), (32, 1.2), (16, 0.8)])
def test_weak_features_with_few_directions_still_gain(width, noise):
    case = people(100, 10, 10, width=width, noise=noise, camera=0)
    assert case.mean_ap(hhcr(*case.pair)) > case.mean_ap() + 10
