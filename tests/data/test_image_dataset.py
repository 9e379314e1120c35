from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from vireid.data import IdentitySampler, ImageDataset, Loader, augment_batch, synthetic_dataset

SIZE = (16, 8)


@pytest.fixture(scope="module")
def records():
    return synthetic_dataset(train_identities=3, test_identities=1).train


@pytest.fixture(scope="module")
def tracklets(records):
    groups = {}
    for record in records:
        groups.setdefault((record.identity, record.modality), []).append(record)
    return [
        replace(
            group[0],
            paths=tuple(record.paths[0] for record in group),
            shape_paths=tuple(record.shape_paths[0] for record in group),
        )
        for group in groups.values()
    ]


@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize("kind", ["records", "tracklets"])
def test_collated_batches_equal_the_loaders_and_feed_augment_batch(kind, shapes, request):
    items = list(request.getfixturevalue(kind))
    items[1] = items[1] if shapes else replace(items[1], shape_paths=())
    rows = [[5, 0, 3, 2]]
    (got,) = DataLoader(ImageDataset(items, SIZE, resample="bicubic"), batch_sampler=rows)
    (expected,) = Loader(items, SIZE, resample="bicubic", shapes=shapes).batches(rows)
    torch.testing.assert_close([getattr(got, name) for name in expected._fields], list(expected))
    augmented = augment_batch(got, "caj")
    assert augmented.images.shape == (6, *got.images.shape[1:])
    assert (augmented.shapes is not None) == shapes


@pytest.mark.parametrize(
    ("context", "persistent", "shapes"),
    [("fork", False, True), ("fork", True, False), ("spawn", True, True)],
)
def test_workers_give_the_same_epochs_and_frames(tracklets, context, persistent, shapes):
    def epochs(**options):
        sampler = IdentitySampler(tracklets, 2, 1, steps=3)
        dataset = ImageDataset(tracklets, SIZE, shapes=shapes)
        loader = DataLoader(dataset, batch_sampler=sampler, **options)
        passes = [[batch.images for batch in loader] for _ in range(2)]
        sampler.set_epoch(0)
        passes.append([batch.images for batch in loader])
        assert {len(batches) for batches in passes} == {len(loader)}
        return torch.stack([torch.cat(batches) for batches in passes])

    got = epochs(num_workers=1, multiprocessing_context=context, persistent_workers=persistent)
    assert got.equal(epochs()) and got[0].equal(got[2]) and not got[0].equal(got[1])


def test_a_tracklet_gives_other_frames_each_time_it_is_drawn(tracklets):
    dataset = ImageDataset(tracklets[:2], SIZE)
    loader = DataLoader(dataset, batch_sampler=IdentitySampler(tracklets[:2], 1, 4, steps=1))
    first, second = (next(iter(loader)).images[:4] for _ in range(2))
    assert not first.equal(second) and len(torch.cat([first, second]).unique(dim=0)) > 2


def test_shape_maps_that_are_asked_for_must_be_there(records):
    with pytest.raises(ValueError, match=r"0\.jpg has no shape map"):
        ImageDataset([replace(records[0], shape_paths=())], SIZE, shapes=True)
