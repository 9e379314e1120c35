"""Half precision is used only while it agrees with float32."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.embedding import Embedder
from vireid.models import CRI, InferenceNetwork, ScRL


def least_cosine(network, model, images, infrared, device="cpu"):
    found = network(images.to(device), infrared.to(device)).cpu()
    return (found * model.embed(images, infrared)).sum(1).min()


class Magnifier(nn.Module):
    """Like a deep untrained network, it magnifies rounding: here more, the brighter the image."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 16, 16)

    def forward(self, images, infrared):
        return self.conv(images).flatten(1).float().sin()


def settle(network, images, infrared):
    """Embed the first 64 images, which are all compared with float32."""
    for _ in range(-(-64 // len(images))):
        network(images, infrared)


@pytest.mark.parametrize("kind", [ScRL, CRI])
def test_a_steady_model_stays_in_half_precision(kind, device):
    model, (images, infrared, _, _) = as_if_trained(kind(3, narrow_resnet())), batch()
    network = InferenceNetwork(model, device, precision=torch.float16)
    assert least_cosine(network, model, images, infrared, device) > 0.999
    assert network.precision == torch.float16
    inputs = images.to(device), infrared.to(device)
    exact = InferenceNetwork(model, device, precision=torch.float32)
    assert not network(*inputs).equal(exact(*inputs))


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16, None])
def test_a_model_that_magnifies_rounding_gets_float32(precision, device):
    model, (images, infrared, _, _) = Magnifier(), batch()
    network = InferenceNetwork(model, device, precision=precision)
    expected = InferenceNetwork(model).model
    assert least_cosine(network, expected, 1000 * images, infrared, device) > 0.999
    assert network.precision == torch.float32


def test_overflow_inside_a_later_batch_gets_float32(device):
    model, (images, infrared, _, _) = as_if_trained(CRI(3, narrow_resnet())), batch()
    with torch.no_grad():
        model.appearance.stages[1][0].bn1.weight *= 1000
    network = InferenceNetwork(model, device, precision=torch.float16)
    settle(network, images.to(device), infrared.to(device))
    assert network.precision == torch.float16
    images[3] *= 1000
    assert least_cosine(network, model, images, infrared, device) > 0.999
    assert network.precision == torch.float32


def test_later_batches_are_sampled_too():
    images, infrared = torch.randn(1024, 3, 16, 16), torch.zeros(1024, dtype=torch.bool)
    network, used = InferenceNetwork(Magnifier(), precision=torch.float16), []
    settle(network, images[:16], infrared[:16])
    for scale in (1, 1000):
        network(scale * images, infrared)
        used.append(network.precision)
    assert used == [torch.float16, torch.float32]


def test_a_blank_first_batch_does_not_settle_it():
    network = InferenceNetwork(Magnifier(), precision=torch.float16)
    network(torch.zeros(256, 3, 16, 16), torch.zeros(256, dtype=torch.bool))
    assert network.precision == torch.float16
    images, infrared, _, _ = batch()
    network(1000 * images, infrared)
    assert network.precision == torch.float32


def test_a_broken_image_does_not_slow_the_others():
    images, infrared, _, _ = batch()
    images[2] = torch.nan
    network = InferenceNetwork(Magnifier(), precision=torch.float16)
    assert network(images, infrared).isnan().any(1).nonzero().tolist() == [[2]]
    assert network.precision == torch.float16


def test_the_embedder_passes_it_on_and_keeps_its_fingerprint():
    model, pictures = as_if_trained(CRI(3, narrow_resnet())), torch.rand(2, 3, 32, 16)
    plain, half = (
        Embedder(model, (32, 16), device="cpu", precision=kind) for kind in (None, torch.float16)
    )
    expected, found = (each.embed(pictures, "visible") for each in (plain, half))
    np.testing.assert_allclose(found.features, expected.features, atol=5e-3)
    assert (plain.precision, half.precision) == (torch.float32, torch.float16)
    assert found.model == expected.model
    with pytest.raises(ValueError, match=r"precision must be one of .*; got 'half'"):
        Embedder(model, (32, 16), precision="half")
