import errno
import os
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.models.small import as_if_trained
from vireid.losses import TripletLoss, triplet_loss, wrt_loss
from vireid.models import Baseline, ScRL
from vireid.modules import AFE
from vireid.training import Run, RunSettings, Trainer

pytestmark = pytest.mark.usefixtures("narrow_backbones")
SETTINGS = RunSettings(["007", "Zoë"], "scrl", ablation="afe-3-stages", recipe={"seed": 3})


@pytest.fixture
def trainer():
    return Trainer(SETTINGS.build(), device="cpu")


def test_a_run_comes_back_whole_without_touching_the_random_state(tmp_path, trainer):
    Run.create(tmp_path, SETTINGS).save(trainer, 4)
    run, state = Run.open(tmp_path), torch.get_rng_state()
    torch.testing.assert_close(run.load_model().state_dict(), trainer.model.state_dict())
    assert (run.settings, run.epoch) == (SETTINGS, 4) and torch.get_rng_state().equal(state)


def test_the_loss_scale_is_restored(tmp_path):
    first, second = (Trainer(SETTINGS.build(), device="cpu", precision=torch.float16) for _ in "ab")
    first.scaler.load_state_dict(first.scaler.state_dict() | {"scale": 8.0})
    Run.create(tmp_path, SETTINGS).save(first, 1)
    Run.open(tmp_path).restore(second)
    assert second.scaler.get_scale() == 8


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, trainer, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = Run.create(tmp_path, SETTINGS)
    run.save(trainer, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*checkpoint\.pt"):
        run.save(trainer, 2)
    assert Run.open(tmp_path).epoch == run.epoch == 1
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"checkpoint.pt"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=4), "version up to 3, got 4"),
        (lambda state: state.pop("optimizer"), "lacks.*optimizer"),
        (lambda state: state["model"].pop("afe.fuse.key.weight"), r"(?s)Missing.*afe\.fuse\.key"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, trainer, damage, message):
    Run.create(tmp_path, SETTINGS).save(trainer, 1)
    state = torch.load(tmp_path / "checkpoint.pt")
    damage(state)
    torch.save(state, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=message):
        Run.open(tmp_path).load_model()


@pytest.mark.parametrize("options", [{"ablation": "sfp"}, {"wrt": "agw"}])
def test_an_option_that_the_model_would_ignore_is_refused(options):
    with pytest.raises(ValueError, match="for cri"):
        RunSettings([1], "cri", **options)


def test_numpy_numbers_are_saved_as_plain_ones(tmp_path):
    settings = RunSettings(list(np.arange(2)), "cri", image_size=tuple(np.array([32, 16])))
    trainer = Trainer(settings.build(), rate=np.float64(1e-3), weight_decay=np.float64(0))
    trainer.scale_rates(np.float64(0.5))
    Run.create(tmp_path, settings).save(trainer, np.int64(2))
    copy = (tmp_path / "checkpoint.pt").rename(tmp_path / "second epoch.pt")
    assert (Run.open(copy).epoch, Run.open(copy).settings) == (2, settings)


def test_a_model_that_the_settings_do_not_build_is_saved_and_opens_with_its_builder(tmp_path):
    build = partial(ScRL, afe=partial(AFE, softmax=True))
    model, settings = as_if_trained(build(2)), RunSettings([0, 1], image_size=(64, 32))
    Run.create(tmp_path, settings).save(Trainer(model), 1)
    with pytest.raises(ValueError, match=r"built differently.*--builder"):
        Run.open(tmp_path).load_model()
    assert Run.open(tmp_path, build).load_model().afe.fuse.softmax


def test_a_model_reopens_as_it_was_built_whatever_the_settings_said(tmp_path):
    Run.create(tmp_path, SETTINGS).save(Trainer(Baseline(len(SETTINGS.identities))), 1)
    assert type(Run.open(tmp_path).load_model()) is Baseline


def test_a_run_whose_numbers_are_scheduled_saves_and_resumes(tmp_path):
    def make_trainer():
        steps = 0

        def counting(branches, *_):
            nonlocal steps
            steps += 1
            return branches["appearance"].pooled.mean() / steps

        model = Baseline(2, metric=TripletLoss(margin=0.1))
        model.heads["appearance"].pool = nn.Sequential(model.heads["appearance"].pool, nn.Dropout())
        return Trainer(model, extra_losses={"counting": counting})

    trainer, labels = make_trainer(), torch.tensor([0, 0, 1, 1])
    trainer.step(torch.randn(4, 3, 32, 16), labels == 0, labels)
    trainer.model.heads["appearance"].metric.margin = 0.3
    trainer.model.heads["appearance"].pool[1].p = 0.1
    Run.create(tmp_path, RunSettings([0, 1], "baseline", image_size=(32, 16))).save(trainer, 1)
    Run.open(tmp_path).restore(resumed := make_trainer())
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def test_the_weights_are_saved_even_if_the_rest_cannot_be(tmp_path, trainer, monkeypatch):
    trainer.optimizer.param_groups[0]["schedule"] = lambda step: step
    with monkeypatch.context() as patch, pytest.warns(UserWarning) as caught:
        patch.setattr(trainer.model, "embed", None)
        Run.create(tmp_path, SETTINGS).save(trainer, 1)
    assert len(caught) == 2
    torch.testing.assert_close(
        Run.open(tmp_path).load_model().state_dict(), trainer.model.state_dict()
    )
    with pytest.raises(ValueError, match="optimizer could not be saved"):
        Run.open(tmp_path).restore(trainer)


def test_a_checkpoint_that_was_touched_or_copied_back_is_still_the_run_s_own(tmp_path, trainer):
    (run := Run.create(tmp_path, SETTINGS)).save(trainer, 1)
    (copy := tmp_path / "copy").write_bytes((tmp_path / "checkpoint.pt").read_bytes())
    copy.replace(tmp_path / "checkpoint.pt")
    run.save(trainer, 2)
    assert Run.open(tmp_path).epoch == 2


def test_the_second_of_two_writers_is_refused(tmp_path, trainer):
    first, second = (Run.create(tmp_path, SETTINGS) for _ in "ab")
    first.save(trainer, 1)
    with pytest.raises(FileExistsError, match="another run"):
        second.save(trainer, 2)
    reopened = Run.open(tmp_path)
    reopened.save(trainer, 3)
    with pytest.raises(FileExistsError, match="another run"):
        first.save(trainer, 2)
    assert Run.open(tmp_path).epoch == 3


@pytest.mark.parametrize(
    "metric", [triplet_loss, partial(wrt_loss, form="agw"), lambda x, y: x.sum()]
)
def test_a_run_never_reopens_with_another_loss(tmp_path, metric):
    settings, build = RunSettings([0, 1], "baseline"), partial(Baseline, metric=metric)
    Run.create(tmp_path, settings).save(Trainer(build(2)), 1)
    run = Run.open(tmp_path)
    with pytest.raises(ValueError, match="set up differently"):
        run.restore(Trainer(run.build()))
    run.restore(Trainer(build(2)))


def test_the_default_loss_is_the_same_as_a_function_or_a_module(tmp_path):
    Run.create(tmp_path, RunSettings([0, 1], "baseline")).save(Trainer(Baseline(2)), 1)
    run = Run.open(tmp_path)
    run.restore(Trainer(run.build()))


def test_the_best_checkpoint_stays_beside_the_last(tmp_path, trainer):
    Run.create(tmp_path, SETTINGS).save(trainer, 1, score=0.2)
    for epoch, score in (2, 0.5), (3, 0.4), (4, None):
        Run.open(tmp_path).save(trainer, epoch, score)
    assert (Run.open(tmp_path).epoch, Run.open(tmp_path / "best.pt").epoch) == (4, 2)
