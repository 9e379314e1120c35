import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.models import foreign
from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.models import CRI, Backbone, InferenceNetwork, ScRL, ShapeGuided


def guided(make):
    network, layers = make()
    return ShapeGuided(network, 3, example=batch()[0], **layers)


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize("make", foreign.NETWORKS)
def test_a_network_is_unchanged_until_training_starts(make):
    (network, layers), (images, infrared, shapes, labels) = make(), batch()
    inputs = {
        foreign.two_streams: (images[~infrared], images[infrared]),
        foreign.masked: (images, infrared),
    }.get(make, (images,))
    before, names = first(network.eval()(*inputs)), list(network.state_dict())
    model = ShapeGuided(network, 3, example=images, **layers)
    assert first(model.network_output(images, infrared)).equal(before)
    branches = model(images, infrared, images)
    torch.testing.assert_close(branches["shape"].pooled, branches["appearance"].pooled)
    torch.testing.assert_close(branches["student"].pooled, branches["appearance"].pooled)

    terms = as_if_trained(model).losses(model(images, infrared, shapes), labels)
    sum(terms.values()).backward()
    assert len(terms) == 9 and "sfp_gated" in terms
    for block in (*model.isr, model.sfp, model.afe):
        assert next(block.parameters()).grad.any()
    assert not first(model.network_output(images, infrared)).equal(first(network(*inputs)))
    assert list(network.state_dict()) == names
    assert not any(layer._forward_hooks for layer in network.modules())
    fast = InferenceNetwork(model)(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared))
    assert fast.shape == (6, 2 * 24)


@pytest.mark.parametrize("make", foreign.NETWORKS)
def test_each_row_is_its_own_images_in_both_streams(make):
    model, (images, infrared, shapes, _) = as_if_trained(guided(make)).eval(), batch()
    together = model(images, infrared, shapes)
    for row in (0, 1, 4):
        alone = model(*(each[row : row + 1] for each in (images, infrared, shapes)))
        for name, branch in alone.items():
            torch.testing.assert_close(
                branch.pooled[0], together[name].pooled[row], atol=1e-4, rtol=1e-4
            )


class Regions(nn.Sequential):
    """Checkpointed regions that hold several layers, so ISR lies in the middle of one."""

    on = False

    def forward(self, images):
        return checkpoint_sequential(self, 2, images, False) if self.on else super().forward(images)

    def set_grad_checkpointing(self):
        self.on = True


def regions():
    layers = [nn.Sequential(nn.Conv2d(n, 24, 3, 2), nn.Tanh()) for n in (3, 24, 24, 24)]
    return Regions(*layers), {"isr_after": ["0", "1"], "last_stage": "3"}


@pytest.mark.parametrize(
    "make", [foreign.vit, foreign.swin, foreign.timm_resnet, foreign.dinov2, foreign.clip, regions]
)
def test_checkpointing_gives_the_same_gradients(make):
    batches, gradients = [batch(), batch()], []
    for checkpointed in (False, True):
        torch.manual_seed(0)
        network, layers = make()
        if checkpointed and hasattr(network, "set_grad_checkpointing"):
            network.set_grad_checkpointing()
        elif checkpointed:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        model = as_if_trained(ShapeGuided(network, 3, example=batches[0][0], **layers)).train()
        # Two passes before one backward, so that each recomputation must find its own call.
        sum(sum(model.losses(model(*x), labels).values()) for *x, labels in batches).backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    torch.testing.assert_close(*gradients)


def test_reentrant_checkpointing_is_refused_not_ignored():
    class Reentrant(nn.Sequential):
        def forward(self, images):
            return checkpoint(self[1], self[0](images), use_reentrant=True)

    network, (images, infrared, _, _) = Reentrant(nn.Conv2d(3, 8, 4), nn.Conv2d(8, 8, 4)), batch()
    with pytest.warns(UserWarning):
        model = CRI(3, Backbone(network, last_stage="1", example=images))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(images, infrared)


def test_a_layout_that_cannot_be_told_is_asked_for():
    class Cube(nn.Sequential):
        def forward(self, images):
            assert images.shape[-1] == 32
            return super().forward(images)

    network, images = Cube(nn.Conv2d(3, 8, 4, 4)), torch.randn(2, 3, 32, 32)
    with pytest.raises(ValueError, match=r"BCHW or BHWC.*layout="):
        Backbone(network, last_stage="0", example=images)
    assert CRI(3, Backbone(network, last_stage="0", example=images, layout="BCHW"))
    assert CRI(3, Backbone(nn.Sequential(*network), last_stage="0", example=images))
    with pytest.raises(ValueError, match="must have shape BNC"):
        Backbone(network, last_stage="0", example=images, layout="BNC")


def test_a_network_that_needs_more_or_moves_its_images_is_refused():
    network, options = foreign.TwoStreams(), {**foreign.STAGES, "example": batch()[0]}
    with pytest.raises(ValueError, match=r"also needs x2.*call_two_streams"):
        Backbone(network, **options)
    with pytest.raises(ValueError, match="moves them"):
        Backbone(network, call=lambda net, x, night: net(x[night], x[~night]), **options)


def test_a_network_gets_its_own_normalisation():
    (network, layers), pixels, seen = foreign.vit(), torch.rand(2, 3, *foreign.SIZE), []
    own = {"mean": (0.5, 0.4, 0.3), "deviation": (0.5, 0.25, 0.2)}
    model = ScRL(3, Backbone(network, example=pixels, **layers, **own))
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    ours, theirs = (
        (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(deviation).view(3, 1, 1)
        for mean, deviation in (imagenet, own.values())
    )
    model.embed(ours, torch.tensor([True, False]))
    torch.testing.assert_close(seen[0], theirs)


@pytest.mark.parametrize("make", [foreign.vit, foreign.timm_resnet, regions])
def test_compiling_gives_the_same_gradients_without_compiling_again(make):
    torch.compiler.reset()
    model, graphs, gradients = as_if_trained(guided(make)), [], []
    for stream in (model.appearance, model.shape) if make is regions else ():
        stream.set_grad_checkpointing()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for network in (copy.deepcopy(model), torch.compile(model, backend=backend)):
        torch.manual_seed(0)
        counts = []
        for *inputs, labels in (batch() for _ in range(4)):
            sum(network.losses(network(*inputs), labels).values()).backward()
            counts.append(len(graphs))
        gradients.append([weight.grad for weight in network.parameters()])
    torch.testing.assert_close(*gradients)
    assert 0 < counts[0] == counts[-1]


def test_layers_inside_a_resnet_block_can_be_named():
    images, infrared, _, _ = batch()
    layers = {"isr_after": ["layer1.0.bn1"], "last_stage": "layer4.0"}
    model = as_if_trained(ShapeGuided(narrow_resnet(), 3, example=images, **layers))
    fast = InferenceNetwork(model)(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared))


@pytest.mark.parametrize(
    ("early", "last", "message"),
    [
        (["layer9"], "layer4", "'layer4'.*got 'layer9'"),
        (["layer4"], "layer1", "once each in the order"),
        (["layer1"], ["layer2", "layer4"], "must feed the next directly"),
        (["layer1"], "fc", r"layer 'fc' must have shape"),
    ],
)
def test_bad_layers_are_named(early, last, message):
    with pytest.raises(ValueError, match=message):
        ShapeGuided(narrow_resnet(), 3, isr_after=early, last_stage=last, example=batch()[0])


def test_threads_can_share_a_model():
    model, (images, infrared, _, _) = guided(foreign.convnext), batch()
    fast, meeting = InferenceNetwork(as_if_trained(model)), threading.Barrier(2)
    expected = fast(images, infrared)

    def meet(*_):  # Both calls have their hooks in place before either goes on.
        meeting.wait(10)

    fast.model.appearance.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        found = torch.cat(list(pool.map(fast, images.chunk(2), infrared.chunk(2))))
    torch.testing.assert_close(found, expected)


def test_a_network_that_takes_roots_gets_no_negative_map_from_afe():
    network, images = narrow_resnet().eval(), torch.randn(4, 3, 128, 64)
    network.avgpool.forward = lambda x: (x.pow(3).mean((2, 3)) + 1e-12).pow(1 / 3)
    model = ShapeGuided(network, 2, isr_after=["layer1"], last_stage="layer4", example=images)
    torch.nn.init.constant_(model.afe.enhance[0].norm.bias, -1)
    assert model.network_output(images).isfinite().all()
