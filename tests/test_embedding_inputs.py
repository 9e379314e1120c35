"""Tracklets of one's own, the boxes of a frame, and networks that come wrapped."""

import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.swa_utils import AveragedModel

from tests.models.small import narrow_resnet
from vireid.data import Loader, read_csv
from vireid.embedding import Embedder
from vireid.models import Baseline

SIZE = (32, 16)
FRAME = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)


@pytest.fixture
def model():
    return Baseline(2, narrow_resnet())


@pytest.fixture
def records(tmp_path):
    """Two people share the tracker's number 1, and Ana also has a still picture."""
    rows = [(n, "Ana", 1) for n in (10, 9, 8, 7)] + [(1, "Bo", 1), (2, "Bo", 1), (3, "Ana", "")]
    for number, *_ in rows:
        Image.fromarray(FRAME[5 * number :, number:]).save(tmp_path / f"{number}.png")
    lines = [f"{number}.png,{name},ir,{track}" for number, name, track in rows]
    (tmp_path / "t.csv").write_text("\n".join(["path,identity,modality,Tracklet", *lines]))
    return read_csv(tmp_path / "t.csv", test_fraction=1).test


def test_a_column_makes_tracklets_in_the_tables_order(records):
    assert [[int(path.stem) for path in r.paths] for r in records] == [[10, 9, 8, 7], [3], [1, 2]]
    (batch,) = Loader(records, SIZE, frames=3).batches([[0, 1]])
    assert batch.images.shape == (2, 3, 3, *SIZE)


@pytest.mark.parametrize("frames", [None, 1, 2])
def test_a_tracklet_embeds_as_its_record_does(records, model, frames):
    embedder = Embedder(model, SIZE, frames=frames)
    found = embedder.embed(records[0].paths, "infrared", identities="Ana", tracklet=True)
    expected = embedder.embed_records(records)[0]
    np.testing.assert_allclose(found.features, expected.features, atol=1e-5)
    assert found.digests == expected.digests and found.paths == expected.paths


@pytest.mark.parametrize("form", ["rgb", "bgr", "tensor", "pil"])
def test_boxes_embed_as_their_crops_and_empty_ones_are_skipped(model, form):
    frames = {"rgb": FRAME, "bgr": FRAME[..., ::-1], "pil": Image.fromarray(FRAME)}
    frame = frames.get(form, torch.from_numpy(FRAME).permute(2, 0, 1))
    boxes = [[5, 5, 5, 30], [-4, 2.4, 20, 99], [90, 0, 95, 9], [np.nan] * 4, [30, 10, 50, 50]]
    embedder = Embedder(model, SIZE)
    found, rows = embedder.embed_boxes(frame, torch.tensor(boxes), "visible", bgr=form == "bgr")
    expected = embedder.embed([FRAME[2:, :20], FRAME[10:50, 30:50]], "visible")
    assert rows.tolist() == [1, 4] and np.array_equal(found.features, expected.features)
    assert len(embedder.embed_boxes(frame, [], "visible")[0]) == 0
    with pytest.raises(ValueError, match=r"boxes must be \(N, 4\)"):
        embedder.embed_boxes(frame, [[1, 2, 3, 4, 0.9]], "visible")


def test_a_network_that_returns_visible_rows_first_is_not_mixed_up():
    def two_streams(images, infrared):
        return torch.cat([images[~infrared], -images[infrared]]).flatten(1)

    crops, kinds = [FRAME[n:] for n in range(5)], ["infrared", "visible"] * 2 + ["infrared"]
    embedder = Embedder(two_streams, SIZE)
    alone = [embedder.embed(*pair).features[0] for pair in zip(crops, kinds, strict=True)]
    np.testing.assert_allclose(embedder.embed(crops, kinds).features, alone, atol=1e-6)


@pytest.mark.parametrize("wrap", [AveragedModel, torch.compile, torch.nn.DataParallel])
def test_a_wrapped_model_embeds_as_itself(model, wrap):
    assert Embedder(wrap(model), SIZE).fingerprint == Embedder(model, SIZE).fingerprint


def test_a_network_of_images_alone_is_told_what_to_pass():
    with pytest.raises(TypeError, match="lambda images, infrared"):
        Embedder(narrow_resnet(), SIZE)


def test_a_dropped_embedder_of_a_timm_model_needs_no_garbage_collector():
    model = Baseline(2, "test_convnext", image_size=(64, 32))
    gc.disable()
    try:
        copy = weakref.ref(Embedder(model, (64, 32)).model.appearance)
        assert copy() is None
    finally:
        gc.enable()
