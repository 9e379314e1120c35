"""Files that 0.2.0 wrote, with the generated pictures that they name. Never regenerate them."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import train

from tests.models.small import narrow_resnet
from vireid.data import read_folder
from vireid.embedding import load_embedder
from vireid.evaluation import load_report, score
from vireid.features import load_features
from vireid.losses import TripletLoss
from vireid.models import Baseline
from vireid.scoring import score_model
from vireid.search import Gallery
from vireid.training import Run, Trainer

STORED = Path(__file__).parent / "fixtures/release-0.2"


@pytest.fixture(autouse=True)
def narrowest_backbone(monkeypatch):
    monkeypatch.setattr("torchvision.models.get_model", lambda _: narrow_resnet(width=1))


def build(classes):
    return Baseline(classes, narrow_resnet(width=1), metric=TripletLoss(margin=0.2))


@pytest.mark.parametrize("name", ["run", "tuned", "tuned.safetensors", "own"])
def test_a_model_keeps_its_features_its_fingerprint_and_its_people(name):
    embedder = load_embedder(STORED / name, build if name == "own" else None, device="cpu")
    expected = load_features(STORED / name.partition(".")[0] / "features.npz")
    everyone = read_folder(STORED / "people", test_fraction=1).test
    found = embedder.embed_records(everyone)
    found = found[np.isin(found.identities, expected.identities)]
    np.testing.assert_allclose(found.features, expected.features, atol=1e-5)
    assert found.model == expected.model
    assert found.trained.tolist() == expected.trained.tolist()


def test_a_run_its_features_and_its_report_give_the_same_scores():
    stored = load_report(STORED / "report.json")
    assert stored.to_dict() == json.loads((STORED / "report.json").read_text())
    (report,) = score_model(STORED / "run", read_folder(STORED / "people"))
    features = load_features(STORED / "run/features.npz")
    assert report.plain.mean_ap == score(features).plain.mean_ap == stored.plain.mean_ap


@pytest.mark.parametrize(("name", "root"), [("run", "people"), ("tuned", "visitors")])
def test_a_run_resumes_and_still_knows_its_sources_people(name, root, tmp_path):
    run = shutil.copytree(STORED / name, tmp_path / name)
    train.main([f"--output={run}", f"--root={STORED / root}", "--resume", "--epochs=2"])
    assert Run.open(run).epoch == 2
    assert score_model(run, read_folder(STORED / "people"))[0].settings["left_out"] == 9


def test_a_trainer_of_ones_own_resumes():
    def size(branches, *_):
        return branches["appearance"].pooled.square().mean()

    trainer = Trainer(
        build(2),
        optimizer=partial(torch.optim.SGD, lr=0.01, momentum=0.9),
        scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=2),
        schedule_by="step",
        loss_weights={"size": 0.5},
        label_smoothing=0.1,
        extra_losses={"size": size},
    )
    Run.open(STORED / "own", build).restore(trainer)
    assert trainer.scheduler.last_epoch == 1


def test_a_gallery_keeps_its_thresholds_and_knows_its_pictures(tmp_path):
    gallery, embedder = Gallery.load(STORED / "gallery.npz"), load_embedder(STORED / "tuned")
    names = [str(number) for number in range(1, 11)]
    paths = [STORED / f"people/visible/{name}/1.png" for name in names]
    gallery.sync(embedder.embed(paths, "visible", identities=names))
    answers = gallery.search(embedder.embed(STORED / "people/infrared", "infrared"))
    assert len(gallery) == 12 and 0 < sum(map(bool, answers)) < 12
    assert gallery.remove(paths=STORED / "people/visible/12") == 1
