import copy
import io
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.small import as_if_trained, batch, narrow_resnet
from vireid.data import augment
from vireid.losses import hetero_centre_triplet_loss
from vireid.models import CRI, Baseline, ScRL
from vireid.training import Trainer, TrainingError, rate_factor, worth_compiling


def step(trainer, infrared=None):
    images, mixed, shapes, labels = batch()
    shapes = shapes if "shape" in trainer.model.heads else None
    trainer.step(images, mixed if infrared is None else infrared, labels, shapes)


def compile_with(compiler, backend, module, **_):
    return compiler(module, backend=backend, fullgraph=True)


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
    counter = CompileCounterWithBackend(backend)
    monkeypatch.setattr(torch, "compile", partial(compile_with, torch.compile, counter))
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
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            assert operation.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero")
            return operation(*arguments, **keywords or {})

    trainer = Trainer(ScRL(3, narrow_resnet()), device="cpu")
    images, infrared, shapes, labels = batch()
    with NoReading():
        for recipe in ("scrl", "cri"):
            pixels = augment(images.byte(), shapes[:, :1].byte(), recipe=recipe)
            trainer.step(pixels.images, infrared, labels, pixels.shapes)
        with pytest.raises(AssertionError):
            images.sum().item()


def test_compiling_keeps_float32_gradients_in_float32(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(compile_with, torch.compile, "aot_eager"))
    model, moments = as_if_trained(CRI(3, narrow_resnet())), []
    for compiled in (False, True):
        trainer = Trainer(
            copy.deepcopy(model), device="cpu", precision=torch.bfloat16, compile=compiled
        )
        torch.manual_seed(0)
        step(trainer)
        moments.append([state["exp_avg"] for state in trainer.optimizer.state.values()])
    torch.testing.assert_close(*moments)


def test_gradients_that_always_overflow_stop_the_run():
    trainer = Trainer(CRI(3, narrow_resnet()), precision=torch.float16)
    next(trainer.model.parameters()).register_hook(lambda gradient: gradient * torch.inf)
    for _ in range(18):
        step(trainer)
    with pytest.raises(TrainingError, match="overflow float16"):
        trainer.summary()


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


def test_bad_arguments_are_named():
    model, (images, infrared, _, labels) = CRI(3, narrow_resnet()), batch()
    for call, name in [
        (lambda: Trainer(narrow_resnet()), "model"),
        (lambda: Trainer(copy.deepcopy(model).half()), "model"),
        (lambda: Trainer(model, rate=-1), "rate"),
        (lambda: Trainer(model).step(images.numpy(), infrared, labels), "images"),
        (lambda: Trainer(model).step(images, infrared, labels / 2), "labels"),
        (lambda: CRI(3, narrow_resnet(), metric="wrt"), "metric"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            call()


def test_a_step_after_validation_trains_again():
    trainer = Trainer(CRI(3, narrow_resnet()))
    trainer.model.eval()
    step(trainer)
    assert trainer.model.heads["appearance"].neck.num_batches_tracked == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_the_real_compiler_gives_the_eager_gradients(device):
    torch.compiler.reset()
    model, gradients = as_if_trained(ScRL(3, narrow_resnet())), []
    for compiled in (False, True):
        options = {"device": device, "precision": torch.float32, "compile": compiled}
        trainer = Trainer(copy.deepcopy(model), **options)
        torch.manual_seed(0)
        step(trainer)
        moments = [state["exp_avg"].flatten() for state in trainer.optimizer.state.values()]
        gradients.append(torch.cat(moments))
    assert (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()


def test_only_the_shape_and_appearance_classifiers_get_the_doubled_rate():
    model = ScRL(3, narrow_resnet())
    usual, doubled = Trainer(model).optimizer.param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[p].split(".")[1] for p in doubled["params"]] == ["appearance", "shape"]
    assert doubled["lr"] == 2 * usual["lr"]


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(3, 128, dtype=torch.float64))

    def forward(self, branches, labels, infrared):
        return (branches["appearance"].pooled - self.centres[labels])[infrared].square().mean()


SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
HALVING = partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)


def own_trainer(model, **changes):
    options = {"optimizer": SGD, "scheduler": HALVING, "schedule_by": "step", "device": "cpu"}
    options |= {"loss_weights": {"appearance_id": 2, "centre": 0.1}, "label_smoothing": 0.1}
    return Trainer(
        copy.deepcopy(model), **options | {"extra_losses": {"centre": Centres()}} | changes
    )


@pytest.mark.parametrize("by", ["step", "epoch"])
def test_the_users_own_recipe_equals_a_plain_loop_and_resumes(by):
    model = as_if_trained(CRI(3, narrow_resnet(), metric=hetero_centre_triplet_loss)).double()
    trainer, centres, (images, infrared, _, labels) = (
        own_trainer(model, schedule_by=by),
        Centres(),
        batch(),
    )
    optimizer = SGD([*model.parameters(), *centres.parameters()])
    for number in range(4):
        if number == 2:
            state, trainer = trainer.state_dict(), own_trainer(model, schedule_by=by)
            trainer.load_state_dict(state)
        trainer.step(images.double(), infrared, labels)
        if number % 2:
            trainer.finish_epoch()
        optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (number if by == "step" else number // 2)
        branches = model(images.double(), infrared)
        pooled, _, logits = branches["appearance"]
        loss = 2 * F.cross_entropy(logits.float(), labels, label_smoothing=0.1)
        loss = loss + hetero_centre_triplet_loss(pooled, labels, infrared)
        optimizer.zero_grad()
        (loss + 0.1 * centres(branches, labels, infrared)).backward()
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    torch.testing.assert_close(
        trainer.state_dict()["extra_losses"]["centre.centres"], centres.centres
    )


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": torch.optim.Adam},
        {"label_smoothing": 0},
        {"loss_weights": None},
        {"schedule_by": "epoch"},
    ],
)
def test_a_trainer_that_is_set_up_otherwise_does_not_resume(change):
    model = CRI(3, narrow_resnet())
    with pytest.raises(ValueError, match="set up differently"):
        own_trainer(model, **change).load_state_dict(own_trainer(model).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": SGD, "rate": 0.1}, "rate is for the default Adam"),
        ({"optimizer": lambda weights: SGD(weights[1:])}, "lacks 1"),
        ({"scheduler": HALVING}, "schedule_by must be one of 'step', 'epoch'"),
        ({"loss_weights": {"appearance": 2}}, "each name in loss_weights"),
        ({"extra_losses": {"appearance_id": Centres()}}, "needs new names"),
        ({"extra_losses": {"each": lambda _, labels, __: labels}}, "'each' must be one number"),
        ({"label_smoothing": 1}, "label_smoothing must"),
    ],
)
def test_an_option_that_would_be_lost_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        step(Trainer(CRI(3, narrow_resnet()), **options))


def test_weights_outside_the_model_and_a_numpy_schedule_are_saved():
    def make():
        model, centres = CRI(3, narrow_resnet()), Centres()
        return centres, Trainer(
            model,
            optimizer=SGD([*model.parameters(), *centres.parameters()]),
            scheduler=partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=np.cos),
            schedule_by="step",
            extra_losses={"centre": lambda *inputs: centres(*inputs).view(1)},
            device="cpu",
        )

    (trained, trainer), (fresh, resumed) = make(), make()
    step(trainer)
    torch.save(trainer.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert trained.centres.any() and fresh.centres.equal(trained.centres)
    assert resumed.scheduler.get_last_lr() == trainer.scheduler.get_last_lr()


def test_an_optimiser_that_has_already_stepped_gets_its_parameters_layout():
    model, (images, infrared, _, labels) = CRI(3, narrow_resnet()), batch()
    adam = torch.optim.Adam(model.parameters(), fused=True)
    sum(model.losses(model(images, infrared), labels).values()).backward()
    adam.step()
    Trainer(model, optimizer=adam, device="cpu")
    assert all(state["exp_avg"].stride() == w.stride() for w, state in adam.state.items())


def test_a_layer_that_is_unfrozen_behind_the_optimiser_stops_the_run():
    model = CRI(3, narrow_resnet())
    model.appearance.requires_grad_(False)
    trainer = Trainer(model)
    model.appearance.requires_grad_()
    step(trainer)
    with pytest.raises(ValueError, match="must hold every trainable parameter"):
        trainer.summary()


def test_a_subclass_may_hand_its_arguments_on_and_hold_an_empty_weight():
    class Wrapping(CRI):
        def losses(self, *arguments, **keywords):
            return super().losses(*arguments, **keywords)

    model = Wrapping(3, narrow_resnet(), metric=hetero_centre_triplet_loss)
    model.registers = nn.Parameter(torch.empty(1, 0, 8))  # As DINOv3 may.
    step(trainer := Trainer(model))
    assert "appearance_metric" in trainer.summary()
    model.heads["forgotten"] = copy.deepcopy(model.heads["appearance"])
    with pytest.raises(ValueError, match="nothing for its head 'forgotten'"):
        step(trainer)
