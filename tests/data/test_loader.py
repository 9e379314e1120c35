import multiprocessing
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from vireid.data import Loader, load_image, load_shape, read_folder, synthetic_dataset


@pytest.fixture
def records(tmp_path):
    return synthetic_dataset(tmp_path, train_identities=2, test_identities=2).train


@pytest.mark.parametrize("cache_bytes", [0, 20_000, None])
def test_batches_hold_the_files_in_order_whatever_is_cached(records, cache_bytes, device):
    loader = Loader(records, (48, 20), shapes=True, device=device, cache_bytes=cache_bytes)
    batches = np.random.default_rng(0).integers(len(records), size=(30, 3)).tolist()
    for indices, batch in zip(batches, loader.batches(batches), strict=True):
        for index, image, shape, infrared, label in zip(indices, *batch, strict=True):
            record = records[index]
            assert (
                image.permute(1, 2, 0).cpu().numpy() == load_image(*record.paths, (48, 20))
            ).all()
            assert (shape[0].cpu().numpy() == load_shape(*record.shape_paths, (48, 20))).all()
            assert (infrared, label) == (record.modality == "infrared", record.identity - 2)


def test_a_file_is_decoded_once_unless_it_does_not_fit(records):
    cached, streamed = (Loader(records, (8, 4), cache_bytes=size) for size in (None, 0))
    first = [next(loader.batches([[0]])).images for loader in (cached, streamed)]
    Image.new("RGB", (4, 8)).save(records[0].paths[0])
    assert next(cached.batches([[0]])).images.equal(first[0])
    assert not next(streamed.batches([[0]])).images.any()


def test_no_cache_outlives_its_loader_or_touches_the_dataset(records, tmp_path):
    files = set(tmp_path.rglob("*"))
    for size in ((288, 144), (384, 192)):
        assert next(Loader(records, size).batches([[0, 1]])).images.shape == (2, 3, *size)
    assert set(tmp_path.rglob("*")) == files


def test_tracklets_give_six_frames(records):
    tracklet = replace(records[0], paths=tuple(record.paths[0] for record in records[:24]))
    frames = next(Loader(records, (8, 4)).batches([range(24)])).images
    loader = Loader([tracklet], (8, 4))
    assert next(loader.batches([[0]])).images[0].equal(frames[::4])
    drawn = [[batch.images for batch in loader.batches([[0], [0]], seed=1)] for _ in range(2)]
    assert drawn[0][0].equal(drawn[1][0]) and not drawn[0][0].equal(drawn[0][1])


def test_bad_files_are_named(records):
    with pytest.raises(ValueError, match=r"0\.jpg has no shape map"):
        Loader([replace(records[0], shape_paths=())], (8, 4), shapes=True)
    records[1].paths[0].write_bytes(b"not a picture")
    with pytest.raises(ValueError, match=r"1\.jpg"):
        list(Loader(records, (8, 4)).batches([[0], [1], [2]]))


def test_the_synthetic_dataset_repeats_and_reads_as_a_folder(records, tmp_path):
    again = synthetic_dataset(train_identities=2, test_identities=2)
    assert again.train[5].paths[0].read_bytes() == records[5].paths[0].read_bytes()
    assert not {r.identity for r in again.train} & {r.identity for r in again.test}
    read = read_folder(tmp_path / "images", tmp_path / "shapes")
    assert len(read.train) + len(read.test) == 64
    with pytest.raises(FileExistsError, match="holds files"):
        synthetic_dataset(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="threads decode elsewhere")
def test_processes_give_what_one_by_one_decoding_gives(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    records = synthetic_dataset(tmp_path, train_identities=26, test_identities=1).train
    indices = np.random.default_rng(0).integers(len(records), size=(9, 50)).tolist()
    for rows, batch in zip(
        indices, Loader(records, (300, 200), shapes=True).batches(indices), strict=True
    ):
        assert rows is not indices[0] or len(multiprocessing.active_children()) >= 2
        for at in (0, 20, 49):
            record = records[rows[at]]
            assert (
                batch.images[at].movedim(0, 2).numpy() == load_image(record.paths[0], (300, 200))
            ).all()
            assert (
                batch.shapes[at, 0].numpy() == load_shape(record.shape_paths[0], (300, 200))
            ).all()
    records[indices[4][7]].paths[0].write_bytes(b"")
    with pytest.raises(ValueError, match=r"\A\S+\.jpg cannot be read.*\Z"):
        list(Loader(records, (32, 16)).batches(indices))
    assert not multiprocessing.active_children()
