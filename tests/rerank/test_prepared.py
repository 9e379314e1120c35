import numpy as np
import pytest
import torch

from tests.rerank.cases import people
from vireid.rerank import PreparedGallery

CASE = people(40, 2, 8, noise=1.2)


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
    assert prepared.images_per_identity == pytest.approx(8, rel=0.3)
    assert CASE.mean_ap(prepared.distances(CASE.query)) > CASE.mean_ap() + 10


@pytest.mark.parametrize("camera", [0.2, 1])
def test_stays_near_cosine_when_they_have_one(camera):
    case = people(100, 2, 1, camera=camera)
    assert case.mean_ap(PreparedGallery(case.gallery).distances(case.query)) > case.mean_ap() - 4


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
