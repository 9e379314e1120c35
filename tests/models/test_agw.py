import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet50

from tests.models.small import as_if_trained
from vireid.embedding import load_embedder
from vireid.models import load_agw


def non_local(channels):
    back = nn.Sequential(nn.Conv2d(1, channels, 1), nn.BatchNorm2d(channels))
    theta, phi, g = (nn.Conv2d(channels, 1, 1) for _ in range(3))
    return nn.ModuleDict({"theta": theta, "phi": phi, "g": nn.Sequential(g), "W": back})


def their_network(with_blocks):
    """AGW's modules under AGW's names. To keep the file small, its unused parts share weights."""
    trunk = resnet50()
    del trunk.fc
    trunk.layer4[0].conv2.stride = trunk.layer4[0].downsample[0].stride = (1, 1)
    network = nn.ModuleDict({"base_resnet": nn.ModuleDict({"base": trunk})})
    for name in ("visible", "thermal"):
        stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
        whole = nn.ModuleDict(dict(trunk.named_children()) | stem)
        network[f"{name}_module"] = nn.ModuleDict({name: whole})
    network.update({"bottleneck": nn.BatchNorm1d(2048), "classifier": nn.Linear(2048, 7, False)})
    if with_blocks:
        network["NL_2"] = nn.ModuleList(non_local(512) for _ in range(2))
        network["NL_3"] = nn.ModuleList(non_local(1024) for _ in range(3))
    as_if_trained(network)
    for name, parameter in network.named_parameters():
        if name.endswith(("bn3.weight", "W.1.weight")):  # Or the cubic blocks would overflow.
            parameter.data *= 0.2
    return network.eval()


def their_embedding(network, image, modality):
    stem = network[f"{modality}_module"][modality]
    x = F.max_pool2d(stem.bn1(stem.conv1(image[None])).relu(), 3, 2, 1)
    for stage in (1, 2, 3, 4):
        layers = getattr(network.base_resnet.base, f"layer{stage}")
        blocks = list(getattr(network, f"NL_{stage}", []))
        for layer, block in zip(layers, [None] * (len(layers) - len(blocks)) + blocks, strict=True):
            x = layer(x)
            if block:
                theta, phi, g = (block[name](x).flatten() for name in ("theta", "phi", "g"))
                x = x + block.W((theta.outer(phi) / len(g) @ g).view(1, 1, *x.shape[2:]))
    pooled = ((x**3).mean((2, 3)) + 1e-12) ** (1 / 3) if "NL_2" in network else x.mean((2, 3))
    return F.normalize(network.bottleneck(pooled))


@pytest.mark.parametrize("with_blocks", [True, False])
@torch.no_grad()
def test_a_checkpoint_embeds_as_its_own_network_does(tmp_path, with_blocks):
    network, images = their_network(with_blocks), torch.randn(2, 3, 64, 32)
    scores = {"cmc": np.ones(20, np.float32), "mAP": np.float64(0.5), "mINP": np.float64(0.4)}
    torch.save({"net": network.state_dict(), "epoch": 80, **scores}, tmp_path / "sysu_best.t")
    got = load_agw(tmp_path / "sysu_best.t").embed(images, torch.tensor([True, False]))
    expected = map(their_embedding, [network] * 2, images, ("thermal", "visible"))
    torch.testing.assert_close(got, torch.cat(list(expected)), atol=1e-5, rtol=0)
    renamed = (tmp_path / "sysu_best.t").rename(tmp_path / "agw.pt")
    assert load_embedder(renamed).image_size == (288, 144)


def test_pickled_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"net": Payload()}, tmp_path / "best.t")
    with pytest.raises(ValueError, match="pickled code"):
        load_agw(tmp_path / "best.t")
    assert not (tmp_path / "ran").exists()


def test_another_network_is_refused(tmp_path):
    torch.save(
        {"net": {"classifier.weight": torch.ones(3, 2048), "DEE.w": torch.ones(1)}},
        tmp_path / "a.t",
    )
    with pytest.raises(ValueError, match=r"(?s)Missing.*Unexpected.*DEE\.w"):
        load_agw(tmp_path / "a.t")
