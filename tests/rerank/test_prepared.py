import numpy as np
import pytest
import torch

from tests.rerank import soft_oracles
from tests.rerank.cases import HARD, LIMITS, people
from vireid._utils import memory
from vireid.rerank import PreparedGallery

CASE = people(40, 2, 8, noise=1.2)


@pytest.mark.parametrize("case", [CASE, people(4, 2, 3), people(60, 1, 4, width=400, noise=2)])
@pytest.mark.parametrize("cameras", [False, True])
def test_equals_its_dense_definition(case, cameras, plan, device):
    options = {"gallery_cameras": case.cameras["gallery_cameras"]} if cameras else {}
    query, gallery = (torch.from_numpy(side).to(device) for side in case.pair)
    result = PreparedGallery(gallery, **options).distances(query).cpu()
    expected = soft_oracles.prepared(*case.pair, **options)
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("step", ["centre", "whiten", "homogeneous", "companions", "anchor"])
def test_each_step_counts_and_switches_off_as_defined(step):
    result = PreparedGallery(CASE.gallery, **{step: False}).distances(CASE.query)
    np.testing.assert_allclose(
        result, soft_oracles.prepared(*CASE.pair, **{step: False}), atol=1e-4
    )
    assert np.abs(result - PreparedGallery(CASE.gallery).distances(CASE.query)).max() > 1e-2


def test_a_query_is_answered_alike_alone_and_among_others(plan, device):
    query, gallery = (torch.from_numpy(side).to(device) for side in CASE.pair)
    prepared = PreparedGallery(gallery)
    alone = torch.cat([prepared.distances(row[None]) for row in query])
    torch.testing.assert_close(alone, prepared.distances(query))
    distances, indices = prepared.topk(query, 7)
    torch.testing.assert_close(distances, alone.sort().values[:, :7])
    torch.testing.assert_close(distances, alone.gather(1, indices))


def test_beats_cosine_when_people_have_several_images():
    prepared = PreparedGallery(CASE.gallery)
    assert CASE.mean_ap(prepared.distances(CASE.query)) > CASE.mean_ap() + 7


@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_does_no_harm(case):
    for cameras in (None, case.cameras["gallery_cameras"]):
        prepared = PreparedGallery(case.gallery, gallery_cameras=cameras)
        assert case.mean_ap(prepared.distances(case.query)) > case.mean_ap() - 2


@pytest.mark.parametrize("case", LIMITS.values(), ids=LIMITS)
def test_loses_little_at_its_limits(case):
    assert case.mean_ap(PreparedGallery(case.gallery).distances(case.query)) > case.mean_ap() - 5


def test_cameras_help_when_they_leave_a_mark():
    case = people(40, 2, 8, noise=1.2, camera=1)
    without, given = (
        case.mean_ap(PreparedGallery(case.gallery, gallery_cameras=cameras).distances(case.query))
        for cameras in (None, case.cameras["gallery_cameras"])
    )
    assert given > without + 5


def test_keeps_its_own_copy():
    gallery = CASE.gallery.copy()
    prepared = PreparedGallery(gallery)
    before = prepared.distances(CASE.query)
    gallery[:] = 0
    np.testing.assert_array_equal(prepared.distances(CASE.query), before)


def test_tiles_of_one_row_count_once(monkeypatch):
    case = people(8, 1, 4)
    monkeypatch.setitem(memory.BLOCK, "cpu", 1)  # Such a tile is contiguous even when transposed.
    result = PreparedGallery(case.gallery).distances(case.query)
    np.testing.assert_allclose(result, soft_oracles.prepared(*case.pair), atol=1e-4)
