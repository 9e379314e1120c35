"""The moving average, the precision that a run keeps, and layers that stay frozen."""

import pytest
import torch

from tests.models.small import narrow_resnet
from vireid.embedding import load_embedder
from vireid.models import CRI, Baseline
from vireid.training import Run, RunSettings, Trainer


def batch(*size):
    return torch.randn(4, 3, *size or (32, 16)), torch.arange(4) % 2 == 0, torch.arange(4) // 2


def test_the_average_follows_its_equation_and_copies_integers():
    model = CRI(2, narrow_resnet())
    model.register_buffer("positions", torch.arange(1000), persistent=False)
    trainer, expected = Trainer(model, rate=0.1, ema=0.3), 0
    live, mean = (m.heads["appearance"].neck.weight for m in (trainer.model, trainer.scored))
    for decay in (0, 2 / 11, 3 / 12, 0.3, 0.3):
        trainer.step(*batch())
        expected = decay * expected + (1 - decay) * live.detach()
        torch.testing.assert_close(mean.detach(), expected)
    assert trainer.scored.positions.equal(model.positions)


def test_a_run_opens_as_its_average(tmp_path, narrow_backbones):
    settings = RunSettings([0, 1], "cri", image_size=(32, 16))
    trainer = Trainer(settings.build(), ema=0.9)
    for _ in range(3):
        trainer.step(*batch())
    Run.create(tmp_path, settings).save(trainer, 1)
    models = load_embedder(tmp_path).model, trainer.scored, trainer.model
    opened, mean, live = (m.heads["appearance"].neck.weight.cpu() for m in models)
    assert opened.equal(mean) and not opened.equal(live)


@pytest.mark.parametrize("able", [True, False])
def test_a_restored_trainer_keeps_its_precision(monkeypatch, able):
    def trainer_on(has_bfloat16):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
        return Trainer(CRI(2, narrow_resnet()), device="cpu")

    first, second = trainer_on(able), trainer_on(not able)
    assert second.precision != first.precision == (torch.bfloat16 if able else torch.float32)
    second.load_state_dict(first.state_dict())
    assert second.precision == first.precision


def test_a_version_2_transformer_keeps_the_rates_that_it_began_with(tmp_path):
    settings = RunSettings([0, 1], "baseline", "test_vit", image_size=(64, 32))
    Run.create(tmp_path, settings).save(Trainer(settings.build(), rate=3.5e-4), 1)
    state = torch.load(file := tmp_path / "checkpoint.pt")
    del state["rates"]
    torch.save(state | {"version": 2}, file)
    Run.open(tmp_path).restore(trainer := Trainer(Baseline(2, "test_vit", image_size=(64, 32))))
    trainer.scale_rates(1)
    assert [group["lr"] for group in trainer.optimizer.param_groups] == [3.5e-4, 7e-4]


def test_frozen_layers_in_evaluation_mode_keep_their_statistics():
    model = CRI(2, narrow_resnet())
    before = [one.clone() for one in model.appearance.requires_grad_(False).eval().buffers()]
    trainer = Trainer(model, device="cpu")
    model.eval()
    trainer.step(*batch())
    assert all(map(torch.equal, before, model.appearance.buffers())) and model.heads.training
