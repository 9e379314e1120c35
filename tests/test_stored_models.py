"""Files written by released versions, which every later one must open. Never regenerate them."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.small import narrow_resnet
from vireid.embedding import load_embedder
from vireid.features import FeatureSet, load_features
from vireid.search import Gallery
from vireid.training import Run, Trainer

FIXTURES = Path(__file__).parent / "fixtures"
PICTURES = (np.arange(2 * 32 * 16 * 3) % 251).astype(np.uint8).reshape(2, 32, 16, 3)


@pytest.fixture(autouse=True)
def narrowest_backbone(monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", lambda _: narrow_resnet(width=2))


@pytest.mark.parametrize(
    "name", ["run-v1", "weights-v1.safetensors", "run-v2", "weights-v2.safetensors"]
)
def test_a_stored_model_gives_its_stored_features_and_fingerprint(name):
    found = load_embedder(FIXTURES / name, device="cpu").embed(PICTURES, ["visible", "infrared"])
    expected = load_features(FIXTURES / f"run-{re.search('v.', name)[0]}/features.npz")
    np.testing.assert_allclose(found.features, expected.features, atol=1e-4)
    assert found.model == expected.model


def test_a_stored_run_resumes(tmp_path):
    run = Run.open(shutil.copytree(FIXTURES / "run-v1", tmp_path / "run"))
    trainer, labels = Trainer(run.settings.build()), torch.tensor([0, 0, 1, 1])
    run.restore(trainer)
    trainer.step(torch.randn(4, 3, 32, 16), labels == 0, labels, torch.randn(4, 3, 32, 16))
    assert (run.epoch, run.settings.identities) == (2, ["007", "Zoë"])
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {21}
    assert [len(group["params"]) for group in trainer.optimizer.param_groups] == [128, 3]
    assert all(
        p.stride() == state["exp_avg"].stride() for p, state in trainer.optimizer.state.items()
    )


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("run-v1/checkpoint.pt", "best.pth"),
        ("run-v1/checkpoint.pt", "best.safetensors"),
        ("weights-v1.safetensors", "model.pt"),
    ],
)
def test_a_model_is_known_by_its_content(stored, name, tmp_path):
    copy = shutil.copy(FIXTURES / stored, tmp_path / name)
    assert load_embedder(copy).fingerprint == load_embedder(FIXTURES / "run-v1").fingerprint


def test_a_stored_gallery_keeps_its_names_and_thresholds():
    gallery = Gallery.load(FIXTURES / "gallery-v2.npz")
    query = FeatureSet([[0.1, 1.0], [1.0, 0.1], [-1.0, 0.0]], modalities=["infrared"] * 3)
    assert [[match.identity for match in one] for one in gallery.search(query)] == [
        ["Zoë"],
        [None],
        [],
    ]
