"""What a backbone other than a ResNet gets by default, and what its older runs keep."""

import pytest
import torch
import train

from tests.examples.test_train import flags_for
from tests.models.small import narrow_resnet
from vireid.models import ScRL
from vireid.training import Run, Trainer


@pytest.fixture
def steps(monkeypatch):
    """Each step's rates, and whether its student had a classifier of its own."""
    seen, step = [], Trainer.step

    def noting(trainer, *batch):
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        seen.append((*rates, trainer.model.heads["student"].classifier is not None))
        step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", noting)
    return seen


def on_a_transformer(folder, *more):
    flags = [*flags_for(folder), "--backbone=test_vit", "--image-size", "64", "32"]
    train.main([*flags, f"--output={folder}/run", *more])


def test_a_transformer_gets_our_form_low_rates_and_a_warm_up_by_steps(tmp_path, steps):
    on_a_transformer(tmp_path)
    train.main([f"--output={tmp_path}/run", "--resume", "--epochs=2"])
    assert steps == [pytest.approx((3e-5 * f, 3e-3 * f, True)) for f in (0.5, 1, 1, 1)]


def test_a_given_rate_and_the_published_form_are_kept(tmp_path, steps):
    on_a_transformer(tmp_path, "--rate=1e-3", "--ablation=published")
    assert steps[1] == pytest.approx((1e-3, 2e-3, False))


def test_a_resnet_trains_as_published(tmp_path, steps, narrow_backbones):
    train.main([*flags_for(tmp_path), f"--output={tmp_path}/run"])
    assert steps == [pytest.approx((3.5e-4, 7e-4, False))] * 2


def test_the_trainers_own_defaults_follow_the_backbone():
    models = ScRL(2, "test_vit", image_size=(64, 32)), ScRL(2, narrow_resnet())
    rates = [[group["lr"] for group in Trainer(one).optimizer.param_groups] for one in models]
    assert rates == [[3e-5, 3e-3], [3.5e-4, 7e-4]]


def test_a_version_2_run_goes_on_in_the_published_form(tmp_path, steps):
    on_a_transformer(tmp_path, "--rate=1e-3", "--ablation=published")
    state = torch.load(file := tmp_path / "run/checkpoint.pt")
    settings = state["settings"].replace('"ablation": "published"', '"ablation": null')
    torch.save(state | {"version": 2, "settings": settings}, file)
    train.main([f"--output={tmp_path}/run", "--resume", "--epochs=2"])
    assert not steps[-1][-1] and Run.open(file).load_model().heads["student"].classifier is None
