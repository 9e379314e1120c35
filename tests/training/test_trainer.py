import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.data import augment
from vireid.models import CRI, Baseline, ScRL
from vireid.training import Trainer, TrainingError, rate_factor, worth_compiling


def step(trainer, infrared=None):
    images, mixed, shapes, labels = batch()
    shapes = shapes if "shape" in trainer.model.heads else None
    trainer.step(images, mixed if infrared is None else infrared, labels, shapes)


def test_steps_equal_a_plain_adam_loop():
    model = as_if_trained(Baseline(3, narrow_resnet())).double()
    plain, (images, infrared, _, labels) = copy.deepcopy(model), batch()
    classifier = plain.heads["appearance"].classifier.weight
    others = [parameter for parameter in plain.parameters() if parameter is not classifier]
    groups = [{"params": others, "lr": 3.5e-5}, {"params": [classifier], "lr": 7e-5}]
    optimizer, trainer = torch.optim.Adam(groups, weight_decay=5e-4), Trainer(model, device="cpu")
    trainer.scale_rates(0.1)
    totals = []
    for _ in range(3):
        trainer.step(images.double(), infrared, labels)
        totals.append(sum(plain.losses(plain(images.double(), infrared), labels).values()))
        optimizer.zero_grad()
        totals[-1].backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert sum(trainer.summary().values()) == pytest.approx(sum(totals).item() / 3)
    assert trainer.summary() == {}


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_learns_and_only_float16_scales_the_loss(precision, device):
    trainer = Trainer(ScRL(3, narrow_resnet()), rate=3e-3, precision=precision, device=device)
    totals = []
    for _ in range(12):
        torch.manual_seed(0)
        step(trainer)
        totals.append(sum(trainer.summary().values()))
    assert totals[-1] < totals[0]
    assert bool(trainer.state_dict()["scaler"]) == (precision == torch.float16)


@pytest.mark.parametrize(
    ("kind", "backend"), [(ScRL, "aot_eager"), (Baseline, "eager"), (CRI, "eager")]
)
def test_a_run_compiles_to_one_graph_once(kind, backend, monkeypatch):
    torch.compiler.reset()
    counter, real = CompileCounterWithBackend(backend), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend=counter, fullgraph=True))
    model = as_if_trained(kind(3, narrow_resnet()))
    trainers = [Trainer(copy.deepcopy(model), device="cpu", compile=on) for on in (True, False)]
    for trainer in trainers:
        for count in (0, 2, 6):
            torch.manual_seed(count)
            trainer.scale_rates(rate_factor(count))
            step(trainer, torch.arange(6) < count)
    assert counter.frame_count == 1
    assert trainers[0].summary() == pytest.approx(trainers[1].summary(), rel=1e-3)


def test_a_step_never_reads_a_value_back():
    # Meta tensors have no values, so anything that would wait for a GPU raises here.
    model = ScRL(3, narrow_resnet()).to("meta")
    images, infrared, shapes, labels = (tensor.to("meta") for tensor in batch())
    for recipe in ("scrl", "cri"):
        pixels = augment(images.byte(), shapes[:, :1].byte(), recipe=recipe)
        sum(model.losses(model(pixels.images, infrared, pixels.shapes), labels).values()).backward()
    assert model.afe.fuse.key.weight.grad.is_meta


def test_failures_are_named():
    images, infrared, _, labels = batch()
    for pictures, cause in (
        (images * torch.nan, "not finite in appearance_id, appearance_metric"),
        (images[:1].expand_as(images), "appearance features have collapsed"),
    ):
        trainer = Trainer(CRI(3, narrow_resnet()))
        trainer.step(pictures, infrared, labels)
        with pytest.raises(TrainingError, match=cause):
            trainer.summary()
    step(trainer)
    next(trainer.model.parameters()).data[0] = torch.nan
    with pytest.raises(TrainingError, match="a weight is not"):
        trainer.summary()


def test_short_runs_and_machines_without_a_compiler_do_not_compile(monkeypatch):
    def broken(_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch, "compile", broken)
    assert not worth_compiling(torch.device("cuda"), 100)
    with pytest.warns(UserWarning, match="no C compiler"):
        assert not worth_compiling(torch.device("cuda"), 100_000)
