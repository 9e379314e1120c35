import numpy as np
import pytest
import torch

from tests.rerank import soft_oracles
from tests.rerank.cases import HARD, people, standing_still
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


@pytest.mark.parametrize("case", [CASE, people(50, 3, 3, width=400, noise=2, pose=0.5)])
def test_with_a_sample_equals_its_dense_definition(case, device):
    sample, query, gallery = case.query[::2], case.query[1::2], case.gallery
    prepared = PreparedGallery(torch.from_numpy(gallery).to(device), sample_queries=sample)
    expected = soft_oracles.prepared(query, gallery, sample)
    np.testing.assert_allclose(prepared.distances(query), expected, atol=1e-3)
    np.testing.assert_allclose(prepared.distances(query[:1]), expected[:1], atol=1e-3)


def test_other_peoples_queries_teach_the_offset_and_the_nuisances():
    whole = people(200, 2, 2, noise=0.8, pose=0.4, camera=0)
    query = whole.query + 2 * whole.gallery[:16].mean(axis=0)
    case = whole._replace(query=query[:200], same=whole.same[:200])
    without, given = (
        case.mean_ap(PreparedGallery(case.gallery, sample_queries=sample).distances(case.query))
        for sample in (None, query[200:])
    )
    assert given > without + 10


@pytest.mark.parametrize("case", HARD.values(), ids=HARD)
def test_a_sample_does_no_harm(case):
    rest = case._replace(query=case.query[1::2], same=case.same[1::2])
    prepared = PreparedGallery(case.gallery, sample_queries=case.query[::2])
    assert rest.mean_ap(prepared.distances(rest.query)) > rest.mean_ap() - 2


def test_a_sample_of_another_width_is_refused():
    with pytest.raises(ValueError, match=r"^sample_queries must have the width"):
        PreparedGallery(CASE.gallery, sample_queries=CASE.query[:, :5])


def test_a_sample_of_few_people_is_left_unused():
    prepared = PreparedGallery(CASE.gallery, sample_queries=CASE.query[:4])
    expected = PreparedGallery(CASE.gallery).distances(CASE.query)
    np.testing.assert_array_equal(prepared.distances(CASE.query), expected)


def test_someone_who_stands_still_takes_little_of_the_gain():
    gains = [
        CASE.mean_ap(PreparedGallery(rows).distances(CASE.query)[:, :320]) - CASE.mean_ap()
        for rows in (CASE.gallery, standing_still(CASE.gallery, 1000))
    ]
    assert gains[1] > 0.8 * gains[0] > 0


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
