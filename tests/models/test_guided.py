import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torchvision.models.convnext import CNBlockConfig, ConvNeXt

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.models import InferenceNetwork, ShapeGuided


def convnext():
    stages = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, 24, 1), CNBlockConfig(24, None, 1)]
    return ConvNeXt(stages, layer_scale=1.0), ["features.1", "features.3"], "features.5"


def transformer():
    sizes = {"img_size": (64, 32), "embed_dim": 24, "depth": 3}
    return timm.create_model("vit_tiny_patch16_224", **sizes), ["blocks.0", "blocks.1"], "blocks.2"


@pytest.mark.parametrize("make", [convnext, transformer])
def test_a_network_is_unchanged_until_training_starts(make):
    (network, early, last), (images, infrared, shapes, labels) = make(), batch()
    before, names = network.eval()(images), list(network.state_dict())
    model = ShapeGuided(network, 3, isr_after=early, last_stage=last, example=images)
    assert model.network_output(images).equal(before)
    branches = model(images, infrared, images)
    assert branches["shape"].pooled.equal(branches["appearance"].pooled)

    terms = as_if_trained(model).losses(model(images, infrared, shapes), labels)
    sum(terms.values()).backward()
    assert len(terms) == 8
    for block in (*model.isr, model.sfp, model.afe):
        assert next(block.parameters()).grad.any()
    assert not model.network_output(images).equal(before)
    assert network(images).equal(before) and list(network.state_dict()) == names
    fast = InferenceNetwork(model)(images, infrared)
    torch.testing.assert_close(fast, model.embed(images, infrared))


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
        (["layer1"], "fc", r"layer 'fc' must have shape"),
    ],
)
def test_bad_layers_are_named(early, last, message):
    with pytest.raises(ValueError, match=message):
        ShapeGuided(narrow_resnet(), 3, isr_after=early, last_stage=last, example=batch()[0])


def test_threads_can_share_a_model():
    (network, early, last), (images, infrared, _, _) = convnext(), batch()
    model = ShapeGuided(network, 3, isr_after=early, last_stage=last, example=images)
    fast, meeting = InferenceNetwork(as_if_trained(model)), threading.Barrier(2)
    expected = fast(images, infrared)

    def meet(*_):  # Both calls have their hooks in place before either goes on.
        meeting.wait(10)

    fast.model.appearance.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        found = torch.cat(list(pool.map(fast, images.chunk(2), infrared.chunk(2))))
    torch.testing.assert_close(found, expected)
