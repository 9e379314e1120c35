"""The rates and the warm-up that each kind of backbone gets by default."""

import pytest
import train

from tests.examples.test_train import flags_for
from tests.models.small import narrow_resnet
from vireid.models import ScRL
from vireid.training import Trainer

TRANSFORMER = ["--backbone=test_vit", "--image-size", "64", "32"]


@pytest.fixture
def rates(monkeypatch):
    seen, step = [], Trainer.step

    def noting(trainer, *batch):
        seen.append([group["lr"] for group in trainer.optimizer.param_groups])
        step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", noting)
    return seen


def test_a_transformer_gets_low_rates_and_a_warm_up_by_steps(tmp_path, rates):
    train.main([*flags_for(tmp_path), *TRANSFORMER, f"--output={tmp_path}/run"])
    train.main([f"--output={tmp_path}/run", "--resume", "--epochs=2"])
    assert rates == [pytest.approx([3e-5 * f, 3e-3 * f]) for f in (0.5, 1, 1, 1)]


def test_a_given_rate_is_kept(tmp_path, rates):
    train.main([*flags_for(tmp_path), *TRANSFORMER, "--rate=1e-3", f"--output={tmp_path}/run"])
    assert rates[1] == pytest.approx([1e-3, 2e-3])


def test_a_resnet_trains_as_published(tmp_path, rates, narrow_backbones):
    train.main([*flags_for(tmp_path), f"--output={tmp_path}/run"])
    assert rates == [pytest.approx([3.5e-4, 7e-4])] * 2


def test_the_trainers_own_defaults_follow_the_backbone():
    models = ScRL(2, "test_vit", image_size=(64, 32)), ScRL(2, narrow_resnet())
    found = [[group["lr"] for group in Trainer(one).optimizer.param_groups] for one in models]
    assert found == [[3e-5, 3e-3], [3.5e-4, 7e-4]]
