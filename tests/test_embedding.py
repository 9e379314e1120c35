import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

from tests.models.small import as_if_trained, narrow_resnet
from vireid.data import load_image, normalize, synthetic_dataset
from vireid.embedding import Embedder, load_embedder
from vireid.export import export_onnx, export_safetensors
from vireid.models import ScRL
from vireid.search import Gallery
from vireid.training import Run, RunSettings, Trainer

SIZE = (48, 24)


@pytest.fixture(scope="module")
def records():
    return synthetic_dataset(train_identities=1, test_identities=1).test[6:11]


@pytest.fixture
def model():
    return as_if_trained(ScRL(3, narrow_resnet()))


def inputs(records):
    pixels = np.stack([load_image(record.paths[0], SIZE) for record in records])
    return pixels, np.array([record.modality == "infrared" for record in records])


@pytest.mark.parametrize("flip", [False, True])
def test_records_embed_as_the_model_does(model, records, flip, device):
    pixels, infrared = map(torch.from_numpy, inputs(records))
    images = normalize(pixels.permute(0, 3, 1, 2))
    expected = F.normalize(
        model.embed(images, infrared) + flip * model.embed(images.flip(3), infrared)
    )
    found = Embedder(model, SIZE, flip=flip, device=device, batch_size=2).embed_records(records)
    np.testing.assert_allclose(
        found.features, expected, atol=1e-5 if device.type == "cpu" else 5e-3
    )
    assert found.flip == flip and list(found.cameras) == [record.camera for record in records]


def test_every_kind_of_picture_gives_the_same_features(model, records):
    embedder = Embedder(model, SIZE, device="cpu", batch_size=2)
    paths, modalities = [r.paths[0] for r in records], [r.modality for r in records]
    arrays = np.stack([load_image(path) for path in paths])
    tensors = torch.tensor(arrays).permute(0, 3, 1, 2)
    arrays.flags.writeable = False
    expected = embedder.embed_records(records).features
    floats = [(tensors / 255).requires_grad_(), (tensors / 255).half(), arrays / 255]
    for pictures in (paths, map(Image.open, paths), arrays, tensors, list(tensors), *floats):
        np.testing.assert_allclose(
            embedder.embed(pictures, modalities).features, expected, atol=1e-5
        )
    for picture in (str(paths[-1]), Image.open(paths[-1]), arrays[-1, ..., 0], tensors[-1]):
        np.testing.assert_allclose(
            embedder.embed(picture, "infrared").features, expected[-1:], atol=1e-5
        )
    assert abs(embedder.embed(paths[-1], "visible").features - expected[-1:]).max() > 1e-3


@pytest.mark.parametrize(
    ("pictures", "modality", "message"),
    [
        ([np.ones((8, 8), "u1"), np.ones((0, 8, 3), "u1")], "visible", r"images\[1\]"),
        (Image.new("RGB", (16, 0)), "visible", "must not be empty"),
        (torch.randn(3, 8, 8), "visible", "not yet normalised"),
        (torch.zeros(8, 8, 3), "visible", r"shape \(8, 8, 3\)"),
        (torch.zeros(3, 8, 8), "ir", "'infrared'; got 'ir'"),
        (torch.zeros(3, 8, 8), ["visible"] * 2, "must hold 1 labels"),
        ("absent.jpg", "visible", r"absent\.jpg"),
    ],
)
def test_bad_input_is_named(model, pictures, modality, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Embedder(model, SIZE).embed(pictures, modality)


def test_a_gallery_refuses_other_weights_or_preprocessing(model, records):
    gallery = Gallery()
    gallery.add(Embedder(model, SIZE).embed_records(records))
    assert gallery.search(Embedder(model, SIZE).embed_records(records))[2][0].row == 2
    prepared_otherwise = Embedder(model, (32, 16)), Embedder(model, SIZE, flip=True)
    for other in (*prepared_otherwise, Embedder(as_if_trained(model), SIZE)):
        with pytest.raises(ValueError, match="different models"):
            gallery.search(other.embed_records(records))


@pytest.mark.usefixtures("narrow_backbones")
@pytest.mark.parametrize(("kind", "ablation"), [("scrl", None), ("scrl", "sfp"), ("cri", None)])
def test_a_run_and_its_exported_weights_are_the_same_model(tmp_path, records, kind, ablation):
    settings = RunSettings([1, 2], kind, ablation=ablation, image_size=SIZE, resample="bilinear")
    model, file = as_if_trained(settings.build()), tmp_path / "model.safetensors"
    expected = Embedder(model, SIZE, resample="bilinear").embed_records(records)
    Run.create(tmp_path, settings).save(Trainer(model), 1)
    export_safetensors(load_embedder(tmp_path), file)
    for path in (tmp_path, tmp_path / "checkpoint.pt", file):
        found = load_embedder(path).embed_records(records)
        assert found.model == expected.model and (found.features == expected.features).all()
    export_safetensors(load_embedder(tmp_path, flip=True), file)
    assert load_embedder(file).flip
    assert not any(
        name.startswith(("shape", "isr")) or "classifier" in name for name in load_file(file)
    )


def test_a_picture_that_was_never_a_file_joins_a_gallery_of_files(model, records, tmp_path):
    embedder, gallery, picture = Embedder(model, SIZE), Gallery(), Image.new("RGB", (9, 20))
    gallery.add(embedder.embed(records[0].paths, "visible", identities="007"))
    gallery.add(embedder.embed(picture, "visible", identities="Ana"))
    gallery.save(tmp_path / "gallery.npz")
    (matches,) = Gallery.load(tmp_path / "gallery.npz").search(embedder.embed(picture, "visible"))
    assert [match[2:] for match in matches] == [("Ana", None), ("007", str(records[0].paths[0]))]


def test_onnx_takes_any_batch_of_either_modality(tmp_path, model, records):
    embedder = Embedder(model, SIZE, flip=True, device="cpu")
    export_onnx(embedder, tmp_path / "model.onnx")
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for some in (records[:1], records[-1:], records[-3:], records):
        (found,) = runtime.run(None, dict(zip(("images", "infrared"), inputs(some), strict=True)))
        np.testing.assert_allclose(found, embedder.embed_records(some).features, atol=1e-5)
    header = json.loads(runtime.get_modelmeta().custom_metadata_map["vireid"])
    assert header["image_size"] == list(SIZE) and header["fingerprint"] == embedder.fingerprint
    assert b"model.py" not in (tmp_path / "model.onnx").read_bytes()
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [node.op_type for node in nodes if "images" in node.input] == ["Cast"]


def test_no_pictures_give_an_empty_set_that_a_gallery_takes(model, records):
    embedder, gallery = Embedder(model, SIZE), Gallery()
    gallery.add(embedder.embed(records[0].paths, "visible"))
    for nothing in (embedder.embed([], "infrared"), embedder.embed_records([])):
        assert nothing.features.shape == (0, 256) and gallery.search(nothing) == []
        gallery.add(nothing)
    assert len(gallery) == 1


def test_an_empty_path_is_not_the_working_folder(model, records, monkeypatch):
    monkeypatch.chdir(records[0].paths[0].parent)
    with pytest.raises(ValueError, match='got ""'):
        Embedder(model, SIZE).embed(["0.jpg", ""], "visible")


def test_a_folder_is_enrolled_once_and_named_later(model, records, tmp_path):
    embedder, gallery, folder = Embedder(model, SIZE), Gallery(), records[0].paths[0].parent
    gallery.add(embedder.embed(folder, "visible"))
    copy = shutil.copy(folder / "0.jpg", tmp_path / "copy.jpg")
    for again in ([folder, copy], copy, load_image(copy)):
        gallery.add(embedder.embed(again, "visible"))
    assert len(gallery) == gallery.name("Ana", paths=folder) == 4
    assert gallery.search(embedder.embed(copy, "visible"), 1)[0][0].identity == "Ana"
