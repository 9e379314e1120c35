import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock, ResNet

from tests.models.small import BLOCKS, Flattening, as_if_trained, batch, narrow_resnet
from vireid.embedding import Embedder
from vireid.losses import hetero_centre_triplet_loss
from vireid.models import (
    ABLATIONS,
    CRI,
    Backbone,
    Baseline,
    Head,
    InferenceNetwork,
    ReIDModel,
    ScRL,
)
from vireid.models.inference import inference_copy
from vireid.modules import GeM


@pytest.mark.parametrize(
    ("kind", "use", "millions", "billions"),
    [(Baseline, "embed", 23.5, 6.9), (ScRL, "embed", 38.5, 10.1), (ScRL, "train", 62.0, 17.0)],
)
def test_sizes_are_those_of_the_papers_tables(kind, use, millions, billions):
    with torch.device("meta"):
        model = kind(395) if use == "train" else inference_copy(kind(395), kind.parts)
        images, infrared = torch.empty(2, 3, 384, 144), torch.empty(2, dtype=torch.bool)
        with FlopCounterMode(display=False) as counter:
            model(images, infrared, images if use == "train" else None)
    sizes = [p.numel() for name, p in model.named_parameters() if "classifier" not in name]
    assert sum(sizes) / 1e6 == pytest.approx(millions, rel=0.02)
    assert counter.get_total_flops() / 4e9 == pytest.approx(billions, rel=0.02)


EARLY = {"appearance.stem", "appearance.stages.0", "appearance.stages.1"}
STUDENT = EARLY | {"appearance.stages.2", "sfp"}
FUSED = STUDENT | {"appearance.stages.3", "afe.fuse"}
SHAPE = EARLY | {"shape", "isr.0", "isr.1"}
REACH = {
    "appearance_metric": FUSED | {"afe.enhance"},
    "appearance_id": FUSED | {"afe.enhance", "heads.appearance.neck", "heads.appearance.class"},
    "fused_metric": FUSED,
    "fused_id": FUSED | {"heads.fused.neck", "heads.fused.class"},
    "shape_metric": SHAPE,
    "shape_id": SHAPE | {"heads.shape.neck", "heads.shape.class"},
    "sfp_feature": STUDENT,
    "sfp_prototype": STUDENT | {"heads.student.neck"},
}


@pytest.mark.parametrize("term", REACH)
def test_each_loss_term_reaches_its_parameters_and_no_others(term):
    model, (*inputs, labels) = as_if_trained(ScRL(3, narrow_resnet())), batch()
    terms = model.losses(model(*inputs), labels)
    assert terms.keys() == REACH.keys()
    terms[term].backward()
    for name, parameter in model.named_parameters():
        # BN cancels the biases before it, so theirs is zero wherever the loss reaches.
        if parameter.requires_grad and not name.endswith("project.bias"):
            reached = parameter.grad is not None and bool(parameter.grad.any())
            assert reached == name.startswith(tuple(REACH[term])), name


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("infrared", [[True, False, True, False, False], [False] * 5, [True] * 5])
def test_each_image_goes_through_its_own_stem(training, infrared):
    stems = as_if_trained(Baseline(3, narrow_resnet())).appearance.stem.double().train(training)
    torch.nn.init.normal_(stems.infrared.conv1.weight)
    oracle, infrared = copy.deepcopy(stems), torch.tensor(infrared)
    images = torch.randn(5, 3, 16, 8, dtype=torch.float64)
    got = stems(images, infrared)
    expected = torch.zeros_like(got)
    for stem, rows in ((oracle.visible, ~infrared), (oracle.infrared, infrared)):
        if rows.any():
            expected[rows] = F.max_pool2d(stem.bn1(stem.conv1(images[rows])).relu(), 3, 2, 1)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(stems.state_dict(), oracle.state_dict())
    for result in (got, expected):
        result.square().sum().backward()
    for ours, theirs in zip(stems.parameters(), oracle.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, 0 * theirs if theirs.grad is None else theirs.grad)


@pytest.mark.parametrize("kind", [ScRL, Baseline, CRI])
def test_an_embedding_depends_on_its_image_alone_and_changes_nothing(kind):
    model, (images, infrared, _, _) = as_if_trained(kind(3, narrow_resnet())), batch()
    before = copy.deepcopy(model.state_dict())
    together, alone = model.embed(images, infrared), model.embed(images[3:4], infrared[3:4])
    torch.testing.assert_close(alone, together[3:4], atol=1e-5, rtol=0)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(6))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())


def test_scrl_joins_two_equal_halves_and_averages_frames_before_the_neck():
    model = as_if_trained(ScRL(3, narrow_resnet())).eval()
    tracklets, infrared = torch.randn(2, 3, 3, 64, 32), torch.tensor([True, False])
    frames = [model(tracklets[:, t], infrared) for t in range(3)]
    halves = [
        F.normalize(model.heads[name].neck(sum(frame[name].pooled for frame in frames) / 3))
        for name in ("appearance", "student")
    ]
    torch.testing.assert_close(model.embed(tracklets, infrared), torch.cat(halves, 1) / 2**0.5)


def test_every_ablation_trains_all_its_parameters_and_differs_from_the_others():
    *inputs, labels = batch()
    totals = set()
    for options in [{}, *ABLATIONS.values()]:
        torch.manual_seed(0)
        model = as_if_trained(ScRL(3, narrow_resnet(), **options))
        total = sum(model.losses(model(*inputs), labels).values())
        total.backward()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
        totals.add(total.item())
    assert len(totals) == 1 + len(ABLATIONS)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", [ScRL, Baseline, CRI])
def test_the_fast_network_agrees_with_the_plain_one(kind, block, device, monkeypatch):
    monkeypatch.setattr("vireid.models.inference.CPU_CHUNK_PIXELS", 4 * 64 * 32)
    model, (images, infrared, _, _) = as_if_trained(kind(3, narrow_resnet(block))), batch()
    network = InferenceNetwork(model, device)
    fast = network(images.to(device), infrared.to(device)).cpu()
    tolerance = 1e-5 if device.type == "cpu" else 5e-3
    torch.testing.assert_close(fast, model.embed(images, infrared), atol=tolerance, rtol=0)
    assert not any("model.shape" in name or "classifier" in name for name in network.state_dict())


def test_the_shape_stream_can_be_scored_alone():
    model, (*inputs, _) = as_if_trained(ScRL(3, narrow_resnet())).eval(), batch()
    expected = F.normalize(model(*inputs)["shape"].normalized)
    torch.testing.assert_close(InferenceNetwork(model, parts=["shape"])(*inputs), expected)


@pytest.mark.parametrize(("name", "save"), [("w.pth", torch.save), ("w.safetensors", save_file)])
def test_imagenet_weights_reach_every_copy(tmp_path, name, save):
    source = narrow_resnet()
    save(source.state_dict(), tmp_path / name)
    model = ScRL(3, narrow_resnet(), tmp_path / name)
    for stem in (model.appearance.stem.visible, model.appearance.stem.infrared, model.shape.stem):
        assert stem.conv1.weight.equal(source.conv1.weight)
    for stage in (model.appearance.stages[3], model.shape.stages[3], model.sfp.stage):
        assert stage[0].conv2.weight.equal(source.layer4[0].conv2.weight)


def test_a_hub_name_is_fetched_from_the_hub(tmp_path, monkeypatch):
    source, file = narrow_resnet(), tmp_path / "model.safetensors"
    save_file(source.state_dict(), file)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, _: {"a/b.c": file}[name])
    assert CRI(3, narrow_resnet(), "a/b.c").appearance.stem.conv1.weight.equal(source.conv1.weight)


def test_bad_weights_are_named(tmp_path):
    state, file = narrow_resnet().state_dict(), tmp_path / "weights.pth"
    with pytest.raises(FileNotFoundError, match=r"absent/weights\.pth"):
        CRI(3, narrow_resnet(), "absent/weights.pth")
    del state["layer2.0.conv1.weight"]
    torch.save(state, file)
    with pytest.raises(ValueError, match=r"(?s)weights\.pth.*Missing.*layer2\.0\.conv1"):
        CRI(3, narrow_resnet(), file)
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(ValueError, match=r"weights\.pth.*truncated"):
        CRI(3, narrow_resnet(), file)


def test_bad_input_is_named():
    model, (images, infrared, shapes, labels) = ScRL(3, narrow_resnet()), batch()
    extended = narrow_resnet()
    extended.attention = nn.InstanceNorm2d(16)
    for call, message in [
        (lambda: ScRL(3, "vgg61"), "backbone must"),
        (lambda: CRI(3, extended), "layers in turn .attention"),
        (lambda: model(images.byte(), infrared), "images must"),
        (lambda: model(images, infrared.long()), "infrared must"),
        (lambda: model(images, infrared, shapes[:2]), "shapes must"),
        (lambda: model.losses(model(images, infrared), labels), "pass shapes"),
        (lambda: CRI(3, narrow_resnet())(images, infrared, shapes), "takes none"),
        (lambda: InferenceNetwork(model, parts=["other"]), "each part must"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def with_mish(resnet):
    for layer in resnet.modules():
        if hasattr(layer, "relu"):
            layer.relu = nn.Mish()


def with_group_norm(resnet):
    for name, layer in list(resnet.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            resnet.set_submodule(name, nn.GroupNorm(2, layer.num_features))


def with_pooled_shortcut(resnet):
    for block in (resnet.layer2[0], resnet.layer4[0]):
        conv, norm = block.downsample
        conv.stride = (1, 1)
        block.downsample = nn.Sequential(nn.AvgPool2d(2), conv, norm)


class Reaching(nn.Sequential):
    def forward(self, maps):
        return self[0](maps) + self[0].downsample(maps)


CHANGES = {
    "Mish": with_mish,
    "GroupNorm": with_group_norm,
    "pooled shortcut": with_pooled_shortcut,
    "one InstanceNorm": lambda net: setattr(net.layer1[0], "bn2", nn.InstanceNorm2d(16)),
    "reflected padding": lambda net: setattr(net.layer1[0].conv1, "padding_mode", "reflect"),
    "a hook": lambda net: net.layer3[0].conv1.register_forward_hook(lambda _, __, y: y.tanh()),
    "a hook on the stem": lambda net: net.bn1.register_forward_hook(lambda _, __, y: y.tanh()),
    "a view after a stage": lambda net: net.layer2.append(Flattening()),
    "a block's layer used": lambda net: setattr(net, "layer3", Reaching(net.layer3[0])),
    "a small stem": lambda net: setattr(net, "conv1", nn.Conv2d(3, 16, 3, 1, 1)),
    "no pooling": lambda net: setattr(net, "maxpool", nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", [ScRL, Baseline, CRI])
def test_a_changed_resnet_runs_as_itself_on_both_paths(kind, change):
    resnet, (images, infrared, _, _) = as_if_trained(narrow_resnet()).eval(), batch()
    CHANGES[change](resnet)
    model = kind(3, resnet).eval()
    stem = resnet.maxpool(resnet.relu(resnet.bn1(resnet.conv1(images))))
    torch.testing.assert_close(model.appearance.stem(images, infrared), stem)
    fast = InferenceNetwork(as_if_trained(model))(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared), atol=1e-5, rtol=0)


def test_a_patched_block_class_is_not_folded(monkeypatch):
    forward, (images, infrared, _, _) = BasicBlock.forward, batch()
    monkeypatch.setattr(BasicBlock, "forward", lambda block, maps: forward(block, maps).tanh())
    model = Baseline(3, narrow_resnet())
    fast = InferenceNetwork(model)(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared))


def test_a_patched_block_that_would_run_the_original_is_refused():
    resnet = narrow_resnet()
    forward = resnet.layer2[0].forward
    resnet.layer2[0].forward = lambda maps: forward(maps).tanh()
    for build in (Baseline, lambda _, net: Backbone(net, last_stage="layer4", example=batch()[0])):
        with pytest.raises(ValueError, match="still use the original"):
            build(3, resnet)


def test_features_that_a_hook_collects_in_the_original_are_refused():
    class Collecting(Mine):
        def __init__(self):
            super().__init__(3)
            self.shape[0].register_forward_hook(lambda _, __, maps: setattr(self, "early", maps))

        def maps(self, images, infrared, shapes=None):
            self.shape(images)
            return {"body": self.early}

    model, (images, infrared, others, _) = Collecting(), batch()
    model(others, infrared)
    with pytest.raises(ValueError, match="still use the original"):
        InferenceNetwork(model)(images, infrared)
    with pytest.raises(ValueError, match="still use the original"):
        Embedder(model, (64, 32))


def test_a_resnet_subclass_may_change_its_head_but_not_what_comes_before():
    class Headless(ResNet):
        def forward(self, images):
            return super().forward(images).relu()

    class Whitening(ResNet):
        def forward(self, images):
            return super().forward(F.instance_norm(images))

    assert CRI(3, Headless(BasicBlock, [1] * 4))
    with pytest.raises(ValueError, match="wrap it in a Backbone"):
        CRI(3, Whitening(BasicBlock, [1] * 4))


def test_embedding_gives_a_layer_its_mode_back_through_train():
    class Merging(nn.Identity):  # As LoRA's layers merge their weights for evaluation.
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model, (images, infrared, _, _) = Mine(3, Merging), batch()
    model.heads.eval()
    model.embed(images, infrared)
    assert model.training and not model.shape[1].merged and not model.heads["body"].neck.training


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model.shape[0], "weight", 0.5),
        lambda model: model.heads.update({"twin": model.heads["body"]}),
        lambda model: setattr(model.heads["body"], "neck", nn.Identity()),
    ],
)
def test_a_pruned_layer_a_shared_head_or_no_neck_is_embedded(change):
    model, (images, infrared, _, _) = Mine(3), batch()
    change(model)
    fast = InferenceNetwork(model)(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared))


def test_every_layer_is_called_so_that_its_hooks_fire():
    model, (*inputs, _), called = ScRL(3, narrow_resnet()), batch(), set()
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight")}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: called.add(name))
    model(*inputs)
    assert called == set(layers)


@pytest.mark.parametrize("training", [False, True])
def test_sync_batch_norm_takes_the_place_of_every_norm(training):
    model = as_if_trained(ScRL(3, narrow_resnet())).double().train(training)
    converted, called = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)), []
    norms = [layer for layer in converted.modules() if hasattr(layer, "running_mean")]
    for norm in norms:
        norm.register_forward_hook(lambda layer, *_: called.append(layer))
    images, infrared, shapes, _ = batch()
    inputs = images.double(), infrared, shapes.double()
    torch.testing.assert_close(converted(*inputs), model(*inputs))
    torch.testing.assert_close(converted.state_dict(), model.state_dict())
    assert set(called) == set(norms) and set(map(type, norms)) == {nn.SyncBatchNorm}


class Mine(ReIDModel):
    parts = ("body",)

    def __init__(self, num_classes, activation=nn.Tanh):
        super().__init__()
        self.shape = nn.Sequential(nn.Conv2d(3, 8, 4, 4), activation())  # No shape stream.
        head = Head(GeM(), 8, num_classes, hetero_centre_triplet_loss)
        self.heads = nn.ModuleDict({"body": head})

    def maps(self, images, infrared, shapes=None):
        return {"body": self.shape(images)}


def test_a_subclass_names_its_own_branches_and_its_metric_gets_the_modality():
    model, (images, infrared, _, labels) = Mine(3), batch()
    branches = model(images, infrared)
    terms = model.losses(branches, labels, infrared, label_smoothing=0.2)
    assert terms["body_id"] == F.cross_entropy(branches["body"].logits, labels, label_smoothing=0.2)
    assert terms["body_metric"] == hetero_centre_triplet_loss(
        branches["body"].pooled, labels, infrared
    )
    torch.testing.assert_close(
        InferenceNetwork(model)(images, infrared), model.embed(images, infrared)
    )
    with pytest.raises(ValueError, match="asks for the modality"):
        model.losses(branches, labels)
