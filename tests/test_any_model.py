"""The whole workflow for timm's models and for the user's own."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from tests.models import foreign
from tests.models.small import Flattening, as_if_trained, batch, narrow_resnet
from tests.models.test_agw import their_network
from tests.models.test_guided import guided
from tests.models.test_models import Mine
from vireid.data import load_image, normalize, synthetic_dataset
from vireid.embedding import Embedder, load_embedder
from vireid.export import export_onnx, export_safetensors
from vireid.models import ABLATIONS, CRI, Baseline, ScRL, backbone_defaults, load_agw
from vireid.plots import plot_activations
from vireid.scoring import score_model
from vireid.search import Gallery
from vireid.training import Run, RunSettings, Trainer, load_trained

SIZE = foreign.SIZE
# Each of timm's models, shrunk by its own arguments.
SMALL = {
    "vit_tiny_patch16_224": {"embed_dim": 24, "depth": 4},
    "swin_tiny_patch4_window7_224": {"embed_dim": 3, "depths": (1,) * 4, "num_heads": (1,) * 4},
    "convnext_atto": {"dims": (8, 8, 16, 24), "depths": (1,) * 4},
    "vit_base_patch32_clip_224": {"embed_dim": 24, "depth": 4, "patch_size": 8},
    "seresnet18": {"channels": (8, 8, 16, 24), "layers": (1,) * 4},
    "eva02_tiny_patch14_224": {"embed_dim": 24, "depth": 4},
}


@pytest.fixture(autouse=True)
def small_timm_models(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **o: create(name, **SMALL[name.split(".")[0]] | o)
    )


@pytest.fixture(scope="module")
def dataset():
    return synthetic_dataset(train_identities=3, test_identities=2, images_per_camera=1)


def pixels_of(records, embedder):
    pixels = np.stack([load_image(r.paths[0], SIZE, embedder.resample) for r in records])
    return pixels, np.array([record.modality == "infrared" for record in records])


def assert_onnx_agrees(embedder, records, folder):
    export_onnx(embedder, folder / "model.onnx")
    runtime = onnxruntime.InferenceSession(folder / "model.onnx")
    for some in (records[:1], records[-1:], records[1:6]):
        inputs = dict(zip(("images", "infrared"), pixels_of(some, embedder), strict=True))
        expected = embedder.embed_records(some).features
        np.testing.assert_allclose(runtime.run(None, inputs)[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", SMALL)
def test_a_timm_model_gives_its_own_features_from_its_own_preprocessing(name, tmp_path):
    config = timm.get_pretrained_cfg(name)
    source = timm.create_model(name, **({"img_size": SIZE} if config.fixed_input_size else {}))
    save_file(as_if_trained(source).eval().state_dict(), tmp_path / "weights")
    pixels = torch.randint(256, (2, 3, *SIZE), dtype=torch.uint8)
    mean, deviation = (torch.tensor(each).view(3, 1, 1) for each in (config.mean, config.std))
    expected = source.forward_features((pixels / 255 - mean) / deviation)
    expected = expected.movedim(-1, 1) if name.startswith("swin") else expected
    for kind in (ScRL, Baseline, CRI):
        model = kind(3, name, tmp_path / "weights", image_size=SIZE).eval()
        for maps in model.maps(normalize(pixels), torch.tensor([True, False])).values():
            torch.testing.assert_close(maps, expected, atol=1e-4, rtol=1e-4)
    assert backbone_defaults(name)["resample"] == config.interpolation


@pytest.mark.parametrize("name", list(SMALL)[:5])
def test_a_timm_model_trains_resumes_scores_searches_draws_and_exports(name, dataset, tmp_path):
    own = backbone_defaults(name)
    options = {"backbone": own["backbone"], "resample": own["resample"], "image_size": SIZE}
    run, (images, infrared, shapes, labels) = (
        Run.create(tmp_path, RunSettings.of(dataset, **options)),
        batch(),
    )
    trainer = Trainer(run.build())
    trainer.step(images, infrared, labels, shapes)
    run.save(trainer, 1)
    run = Run.open(tmp_path)
    run.restore(resumed := Trainer(run.build()))
    for each in (trainer, resumed):
        torch.manual_seed(1)
        each.step(images, infrared, labels, shapes)
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())

    embedder = load_embedder(tmp_path, device="cpu")
    export_safetensors(embedder, tmp_path / "weights")
    exported, gallery = load_embedder(tmp_path / "weights", device="cpu"), Gallery()
    gallery.add(embedder.embed_records(dataset.test))
    assert gallery.search(exported.embed_records(dataset.test))[3][0].row == 3
    assert score_model(exported, dataset)[0].settings["queries"] == [4]
    pixels, night = pixels_of(dataset.test[:2], embedder)
    maps = embedder.model.maps(
        normalize(torch.from_numpy(pixels).movedim(3, 1)), torch.from_numpy(night)
    )
    assert plot_activations(pixels, maps).axes
    assert_onnx_agrees(embedder, dataset.test, tmp_path)


@pytest.mark.parametrize(
    "change", [lambda key: f"backbone.{key}", lambda key: key.replace("3", "9")]
)
@pytest.mark.parametrize("name", ["seresnet18", "convnext_atto", "vit_tiny_patch16_224"])
def test_a_timm_model_refuses_weights_that_are_not_all_its_own(name, change, tmp_path):
    state = timm.create_model(name).state_dict()
    save_file({change(key): value for key, value in state.items()}, tmp_path / "weights")
    with pytest.raises(ValueError, match="does not fit") as caught:
        CRI(3, name, tmp_path / "weights", image_size=SIZE)
    assert len(str(caught.value)) < 600


def test_a_timm_tag_brings_its_own_preprocessing():
    chosen = backbone_defaults("vit_base_patch16_224", "timm/vit_base_patch16_224.dino")
    assert chosen["backbone"] == "vit_base_patch16_224.dino"


@pytest.mark.parametrize("make", [foreign.dinov2, foreign.clip, foreign.two_streams])
def test_a_network_of_ones_own_is_saved_opened_and_exported(make, dataset, tmp_path):
    def build(_):
        return guided(make)

    run = Run.create(tmp_path, RunSettings.of(dataset, image_size=SIZE), build)
    run.save(Trainer(model := as_if_trained(run.build())), 1)
    expected = Embedder(model, SIZE, device="cpu").embed_records(dataset.test)
    export_safetensors(load_embedder(tmp_path, build), tmp_path / "weights")
    for path in (tmp_path, tmp_path / "weights"):
        found = load_embedder(path, build, device="cpu").embed_records(dataset.test)
        assert found.model == expected.model
        np.testing.assert_allclose(found.features, expected.features, atol=1e-5)
        with pytest.raises(ValueError, match="pass the function that builds it"):
            load_embedder(path)
    assert_onnx_agrees(load_embedder(tmp_path, build, device="cpu"), dataset.test, tmp_path)


def test_a_subclass_that_takes_views_and_embeds_its_own_way_trains_and_exports(dataset, tmp_path):
    class Peaks(Mine):
        def embed(self, images, infrared):
            return F.normalize(self.shape(images).amax((2, 3)).sin())

    model, (images, infrared, _, labels) = Peaks(3, Flattening), batch()
    Trainer(model, device="cpu").step(images, infrared, labels)
    assert_onnx_agrees(Embedder(model, SIZE, device="cpu"), dataset.test, tmp_path)


@pytest.mark.parametrize("name", ["coat_tiny", "crossvit_tiny_240"])
def test_a_timm_model_with_parallel_branches_is_read_at_a_deep_block(name, monkeypatch):
    monkeypatch.undo()
    model, (images, infrared, _, _) = ScRL(3, name, image_size=(128, 64)).eval(), batch()
    maps = model.maps(F.interpolate(images[:1], (128, 64)), infrared[:1])
    (maps["student"] * torch.randn_like(maps["student"])).sum().backward()
    reached = [w for w in model.appearance.parameters() if w.grad is not None]
    assert len(reached) > len(list(model.appearance.parameters())) / 4
    assert any(w.ndim > 1 and w.grad is not None for w in model.sfp.parameters())


def test_a_builder_that_makes_another_network_is_refused(tmp_path):
    Run.create(tmp_path, RunSettings([0, 1], image_size=SIZE), Mine).save(Trainer(Mine(2)), 1)
    export_safetensors(load_embedder(tmp_path, Mine), tmp_path / "weights")
    for path in (tmp_path, tmp_path / "weights"):
        with pytest.raises(ValueError, match="built differently"):
            load_embedder(path, partial(Mine, activation=nn.GELU))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ScRL(3, "resnet18"),
        lambda: ScRL(3, "resnet34", **ABLATIONS["afe-3-stages"]),
        lambda: Baseline(3, "resnet18", non_local=True),
        lambda: CRI(3, "convnext_atto"),
    ],
)
def test_a_stock_model_from_ones_own_loop_opens_from_its_export(make, dataset, tmp_path):
    embedder = Embedder(as_if_trained(make()), SIZE)
    export_safetensors(embedder, tmp_path / "weights")
    found, expected = (
        e.embed_records(dataset.test) for e in (load_embedder(tmp_path / "weights"), embedder)
    )
    assert found.model == expected.model and (found.features == expected.features).all()


def test_a_plain_network_or_function_is_embedded_and_scored(dataset, tmp_path):
    network = foreign.Masked().eval()
    by_module, by_function = (
        Embedder(f, SIZE, device="cpu") for f in (network, lambda *x: network(*x))
    )
    pixels, night = map(torch.from_numpy, pixels_of(dataset.test, by_module))
    alone = map(network, normalize(pixels.movedim(3, 1)).split(1), night.split(1))
    expected = F.normalize(torch.cat(list(alone))).detach()
    for embedder in (by_module, by_function):
        np.testing.assert_allclose(
            embedder.embed_records(dataset.test).features, expected, atol=1e-5
        )
        assert score_model(embedder, dataset)[0].plain.scored == 4
    assert by_function.fingerprint is None
    by_method = Embedder(network.train().forward, SIZE, device="cpu")
    np.testing.assert_allclose(by_method.embed_records(dataset.test).features, expected, atol=1e-5)
    with pytest.raises(ValueError, match="batch_norm in training mode"):
        by_function.embed_records(dataset.test)
    export_safetensors(by_module, tmp_path / "weights")
    reopened = load_embedder(tmp_path / "weights", lambda _: foreign.Masked())
    assert reopened.fingerprint == by_module.fingerprint


@pytest.mark.usefixtures("narrow_backbones")
@pytest.mark.parametrize("source", ["scrl", "cri", "agw"])
@pytest.mark.parametrize("target", ["scrl", "cri", "agw"])
def test_any_model_fine_tunes_from_any_on_the_same_backbone(source, target, tmp_path):
    settings = RunSettings([0, 1], source)
    Run.create(tmp_path, settings).save(Trainer(trained := as_if_trained(settings.build())), 1)
    model = RunSettings([0, 1], target).build()
    before = model.heads["appearance"].classifier.weight.clone()
    assert "heads.appearance.classifier" in load_trained(model, tmp_path)
    assert model.heads["appearance"].classifier.weight.equal(before)
    wanted = trained.appearance.stages[3][0].bn1.running_var
    copies = [model.sfp.stage, model.shape.stages[3]] if target == "scrl" != source else []
    for stage in (model.appearance.stages[3], *copies):
        assert stage[0].bn1.running_var.equal(wanted)
    if source == target:
        torch.testing.assert_close(
            *(
                each.embed(torch.ones(1, 3, *SIZE), torch.tensor([True]))
                for each in (model, trained)
            )
        )
    with pytest.raises(ValueError, match="another backbone"):
        load_trained(CRI(2, narrow_resnet(width=8)), tmp_path)


class CentreLoss(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(classes, 128))

    def forward(self, features, labels):
        return (features - self.centres[labels]).square().mean()


def test_a_loss_with_weights_for_each_person_fine_tunes(tmp_path):
    def build(classes):
        return Baseline(classes, narrow_resnet(), metric=CentreLoss(classes))

    run = Run.create(tmp_path, RunSettings([0, 1, 2], image_size=SIZE), build)
    run.save(Trainer(run.build()), 1)
    assert "heads.appearance.metric" in load_trained(build(5), tmp_path)


def test_an_agw_checkpoint_fine_tunes(tmp_path):
    torch.save({"net": their_network(True).state_dict()}, tmp_path / "best.t")
    model, (images, infrared, _, _) = Baseline(7, non_local=True), batch()
    assert load_trained(model, tmp_path / "best.t") == ["heads.appearance.classifier"]
    assert model.embed(images, infrared).equal(
        load_agw(tmp_path / "best.t").embed(images, infrared)
    )
