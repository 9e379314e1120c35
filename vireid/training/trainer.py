"""One optimisation step, as fast as the device allows."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from vireid._utils import TrainingError, check_choice, check_count, check_type
from vireid._utils.distributed import current_world, gather
from vireid._utils.layers import is_stock
from vireid.models import ReIDModel, ScRL
from vireid.models.backbones.resnet import StreamTaps
from vireid.training.objective import ExtraLoss, Objective

# Compiling takes minutes and saves some tens of milliseconds a step.
STEPS_TO_REPAY_COMPILING = 6000
COLLAPSED_SPREAD = 1e-4


class Trainer:
    """Optimiser steps on a model's losses, with no wait for the device until :meth:`summary`.

    Layers that are frozen and in evaluation mode when it is made stay so.

    It moves the model to the device, and makes it channels-last unless it has code of your own in
    it, whose views might fail; convert such a model yourself. After :func:`join_world` under
    ``torchrun`` it uses DistributedDataParallel, with the heads and losses on the gathered batch.

    Args:
        model: The model to train.
        rate: Adam's learning rate.
        classifier_rate: That of the classifiers, except ScRL's fused one. Given neither rate, they
            are :func:`default_rates`. Given one, the other is the paper's.
        weight_decay: Adam's coupled weight decay; by default 5e-4.
        optimizer: Your own, in place of those three: an optimiser over every trainable parameter,
            or a function from the list of them to one. Give it those that you unfreeze later too.
        scheduler: A learning-rate scheduler of that optimiser, or a function from it to one.
        schedule_by: With a scheduler, ``"step"`` or ``"epoch"``. For the latter, call
            :meth:`finish_epoch`.
        loss_weights: A factor for any of the loss terms, by name.
        label_smoothing: That of the identity losses.
        extra_losses: More terms by name, each ``f(branches, labels, infrared)``. The parameters of
            one that is a module are trained and saved too.
        device: By default the GPU, if there is one.
        precision: The autocast type, or its name. By default bfloat16 where the hardware has it,
            float16 with loss scaling on any other GPU, and float32 on any other CPU. A restored run
            keeps its own.
        ema: The decay of an exponential moving average of the weights, such as 0.999. It is at
            most (n + 1) / (n + 10) after n steps, so that the starting weights fade quickly.
        compile: Compile the model and losses as one graph; see :func:`worth_compiling`.

    Attributes:
        model: The model that is trained.
        scored: The one that is validated, and that a run opens as: the average, if there is one.
        optimizer: The optimiser.

    Example:
        >>> import torch
        >>> from vireid.models import CRI
        >>> trainer, labels = Trainer(CRI(2, "resnet18")), torch.tensor([0, 0, 1, 1])
        >>> trainer.step(torch.randn(4, 3, 64, 32), labels == 0, labels)
        >>> list(trainer.summary())
        ['appearance_id', 'appearance_metric']
    """

    def __init__(
        self,
        model: ReIDModel,
        *,
        rate: float | None = None,
        classifier_rate: float | None = None,
        weight_decay: float | None = None,
        optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer] | None = None,
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
        schedule_by: Literal["step", "epoch"] | None = None,
        loss_weights: Mapping[str, float] | None = None,
        label_smoothing: float = 0.0,
        extra_losses: Mapping[str, ExtraLoss] | None = None,
        device: torch.device | str | None = None,
        precision: torch.dtype | str | None = None,
        ema: float | None = None,
        compile: bool = False,
    ) -> None:
        check_type("model", model, ReIDModel)
        if any(parameter.itemsize < 4 for parameter in model.parameters()):
            raise TypeError("model must have float32 weights; for half precision, set precision")
        adam = {"rate": rate, "classifier_rate": classifier_rate, "weight_decay": weight_decay}
        given = {name: value for name, value in adam.items() if value is not None}
        if given and optimizer is not None:
            raise ValueError(f"{min(given)} is for the default Adam; set it in your optimizer")
        check_choice("schedule_by", schedule_by, ("step", "epoch") if scheduler else (None,))
        world = current_world()
        self.device = torch.device(device or world.device)
        if ema is not None and not 0 < ema < 1:
            raise ValueError(f"ema must be a decay between 0 and 1, got {ema}")
        is_fragile = self.device.type == "cpu" and any(map(_crashes_onednn, model.modules()))
        self._channels_last = is_stock(model) and not is_fragile
        self._terms = Objective(model, loss_weights, label_smoothing, extra_losses)
        self._terms.to(self.device).start_training()
        self._set_precision(precision or _best_precision(self.device))
        self._is_precision_given = precision is not None
        if self._channels_last or is_fragile:
            layout = torch.contiguous_format if is_fragile else torch.channels_last
            model.to(memory_format=layout)
        self._average = _moving_average(model, ema) if ema else None
        self.model = model
        self.scored: Any = self._average.module if self._average else model
        if callable(optimizer):
            optimizer = optimizer([one for one in self._terms.parameters() if one.requires_grad])
        self._has_usual_rates = not (optimizer or rate or classifier_rate)
        given |= default_rates(model) if self._has_usual_rates else {}
        self.optimizer = optimizer or _adam(self._terms, **given)
        check_type("optimizer", self.optimizer, Optimizer)
        self._check_optimizer()
        self._align_state()
        self._rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scheduler: Any = scheduler(self.optimizer) if callable(scheduler) else scheduler
        if self.scheduler and getattr(self.scheduler, "optimizer", None) is not self.optimizer:
            raise ValueError("scheduler must drive the trainer's optimizer, but has another")
        self._schedule_by = schedule_by

        self._objective: Callable[..., tuple[dict[str, Tensor], Tensor]] = self._terms
        if world.size > 1:
            self._objective = DistributedDataParallel(
                self._terms,
                gradient_as_bucket_view=True,
                # Another network may have layers after its last stage, which get no gradient.
                find_unused_parameters=not isinstance(getattr(model, "taps", None), StreamTaps),
            )
        self._graphed = compile and self.device.type == "cuda" and world.size == 1
        if compile:
            mode = "reduce-overhead" if self._graphed else None
            self._objective = torch.compile(self._objective, mode=mode, dynamic=False)
        self._names: list[str] = []
        self._totals, self._steps = torch.zeros((), device=self.device), 0

    def scale_rates(self, factor: float) -> None:
        """Set each learning rate to ``factor`` times the one given at the start."""
        if self.scheduler:
            raise ValueError("this trainer's scheduler sets the rates, so they cannot be scaled")
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * float(factor)

    def step(
        self, images: Tensor, infrared: Tensor, labels: Tensor, shapes: Tensor | None = None
    ) -> None:
        """Train on one batch; the arguments are those of :class:`~vireid.models.ReIDModel`."""
        self.model.check_inputs(images, infrared, shapes)
        check_type("labels", labels, Tensor)
        if not self.model.training:
            self._terms.start_training()
        inputs = [self._place(tensor) for tensor in (images, infrared, labels, shapes)]
        if self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        terms, spreads = self._objective(*inputs)
        values = torch.stack([term.squeeze() for term in terms.values()])
        self._totals = self._totals + torch.cat([values.detach(), spreads])
        self._names, self._steps = list(terms), self._steps + 1
        self.scaler.scale(values.sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self._average:
            self._average.update_parameters(self.model)
        if self._schedule_by == "step":
            self.scheduler.step()

    def finish_epoch(self, *score: float) -> None:
        """Step a scheduler that goes by epochs, with the ``score`` that it needs, if any."""
        if self._schedule_by == "epoch":
            self.scheduler.step(*map(float, score))

    def summary(self) -> dict[str, float]:
        """Each weighted loss term's mean over all ranks and the steps since the last call.

        Call it now and then, and before saving: it is where a failed run is noticed.

        Raises:
            TrainingError: If a loss, gradient or weight is not finite, or features collapsed.
        """
        if not self._steps:
            return {}
        self._check_optimizer()
        means = (gather(self._totals[None]).mean(0) / self._steps).tolist()
        self._totals, self._steps = torch.zeros((), device=self.device), 0
        terms = dict(zip(self._names, means, strict=False))
        if broken := [name for name, value in terms.items() if not math.isfinite(value)]:
            raise TrainingError(
                f"the loss is not finite in {', '.join(broken)}; lower the rate. If your own "
                "pooling takes a root of AFE's output, which can be negative, apply relu() first"
            )
        weights = [weight.detach() for weight in self.model.parameters() if weight.numel()]
        if not nn.utils.get_total_norm(weights, math.inf).isfinite():
            raise TrainingError("the losses are finite, but a weight is not; lower the rate")
        if self.scaler.get_scale() < 1:
            raise TrainingError("gradients overflow float16 at any loss scale; nothing is learnt")
        for name, spread in zip(self.model.heads, means[len(terms) :], strict=True):
            if spread < COLLAPSED_SPREAD:
                raise TrainingError(
                    f"the {name} features have collapsed: every image gives the same vector; "
                    "check that the pictures differ, or lower the rate"
                )
        return terms

    def state_dict(self) -> dict[str, Any]:
        """The model, optimiser, loss scaler, scheduler and extra losses, and their setup."""
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        for name in parts.keys() & {"optimizer", "scheduler"}:
            try:
                parts[name] = _plain(parts[name])
            except TypeError as error:
                warnings.warn(f"the {name} is not saved, so cannot resume: {error}", stacklevel=2)
                parts[name] = None
        precision = {self.device.type: str(self.precision)}
        return parts | {
            "setup": sorted(self._setup()),
            "precision": precision,
            "rates": self._rates,
            "published": getattr(self.model, "published", True),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a :meth:`state_dict`, which may come from another device."""
        if differing := self._setup() ^ set(state.get("setup", self._setup())):
            raise ValueError(
                "the saved run was set up differently; one of the two trainers has "
                + " and the other ".join(sorted(differing)[:2])
            )
        if lost := [name for name in self._parts() if state.get(name, {}) is None]:
            raise ValueError(f"the run cannot resume, as its {lost[0]} could not be saved")
        if not self._is_precision_given:
            self._set_precision(state.get("precision", {}).get(self.device.type, self.precision))
        if isinstance(self.model, ScRL):
            self.model.published = state.get("published", True)
        if self._has_usual_rates:
            self._rates = state.get("rates", self._rates)
        saved, groups = state["optimizer"]["param_groups"], self.optimizer.param_groups
        if len(saved) == len(groups) == 2 and len(saved[1]["params"]) > len(groups[1]["params"]):
            # The saved run had the fused classifier at the second rate too, and goes on that way.
            groups[0]["params"], groups[1]["params"] = _by_rate(self._terms, usual_rate=())
        for name, part in self._parts().items():
            if state.get(name):
                part.load_state_dict(state[name])
        self._align_state()

    def _set_precision(self, precision: torch.dtype | str) -> None:
        name = str(precision).removeprefix("torch.")
        check_choice("precision", name, ("float32", "bfloat16", "float16"))
        self.precision = getattr(torch, name)
        self._terms.half_type = None if name == "float32" else self.precision
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=name == "float16")

    def _held(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _check_optimizer(self) -> None:
        held, weights = set(self._held()), self._terms.named_parameters()
        if absent := [name for name, one in weights if one.requires_grad and one not in held]:
            raise ValueError(
                f"optimizer must hold every trainable parameter, but lacks {len(absent)}, such as "
                f"{absent[0]}; give one that has them, or freeze them with requires_grad_(False)"
            )

    def _align_state(self) -> None:
        """A fused optimiser needs its state in its parameter's memory layout."""
        for parameter, moments in self.optimizer.state.items():
            for name, value in moments.items():
                if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def _parts(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        optional = {"scheduler": self.scheduler, "extra_losses": self._terms.learnt}
        optional["average"] = self._average
        # The optimiser may also train what a loss function closes over.
        known = set(self._terms.parameters())
        optional["other_weights"] = nn.ParameterList(w for w in self._held() if w not in known)
        return parts | {name: part for name, part in optional.items() if part}

    def _setup(self) -> set[str]:
        kinds = {"optimizer": self.optimizer, "scheduler": self.scheduler, "ema": self._average}
        names = {f"{name}: {type(part).__name__}" for name, part in kinds.items() if part}
        names |= {f"schedule_by: {self._schedule_by}"} if self.scheduler else set()
        return names | self._terms.describe()

    def _place(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.to(self.device, non_blocking=self.device.type == "cuda")
        if tensor.ndim > 3 and self._channels_last:
            return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
        return tensor.contiguous()


def default_rates(model: ReIDModel) -> dict[str, float]:
    """Adam's ``rate`` and ``classifier_rate`` for a model's pretrained backbone.

    ScRL's, 3.5e-4 and 7e-4, would wreck one that has no batch normalisation. Its rate is 5e-5 if it
    gives tokens, as a ViT does, and 2e-4 if it gives maps. Its classifiers get 3e-3.

    >>> from vireid.models import Baseline
    >>> default_rates(Baseline(2, "convnext_atto"))
    {'rate': 0.0002, 'classifier_rate': 0.003}
    """
    stream = getattr(model, "appearance", None)
    norms = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm
    if stream is None or any(isinstance(layer, norms) for layer in stream.modules()):
        return {"rate": 3.5e-4, "classifier_rate": 7e-4}
    layouts = getattr(getattr(model, "taps", None), "layouts", ["BCHW"])
    return {"rate": 5e-5 if "N" in layouts[-1] else 2e-4, "classifier_rate": 3e-3}


def _adam(
    objective: Objective,
    rate: float = 3.5e-4,
    classifier_rate: float = 7e-4,
    weight_decay: float = 5e-4,
) -> Optimizer:
    for name, value in ("rate", rate), ("classifier_rate", classifier_rate):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, got {value}")
    pairs = zip(_by_rate(objective), (rate, classifier_rate), strict=True)
    # NumPy's numbers would be pickled.
    groups = [{"params": parameters, "lr": float(value)} for parameters, value in pairs]
    return torch.optim.Adam(groups, weight_decay=float(weight_decay), fused=True)


def _by_rate(objective: Objective, usual_rate: tuple[str, ...] = ("fused",)) -> list[list[Tensor]]:
    """The trainable parameters: the others, and the classifiers of heads not in ``usual_rate``."""
    heads = objective.model.heads.keys() - usual_rate
    classifiers = tuple(f"model.heads.{head}.classifier." for head in heads)
    groups: list[list[Tensor]] = [[], []]
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            groups[name.startswith(classifiers)].append(parameter)
    return groups


def _plain(state: Any) -> Any:
    """With Python's numbers for NumPy's. Other objects could only be read back by running code."""
    if isinstance(state, dict):
        kind = Counter if isinstance(state, Counter) else dict
        return kind({_plain(key): _plain(value) for key, value in state.items()})
    if type(state) in (list, tuple, set):
        return type(state)(map(_plain, state))
    if isinstance(state, np.generic):
        return state.item()
    if not isinstance(state, Tensor | torch.dtype | torch.Size | int | float | str | None):
        raise TypeError(f"it must hold tensors and plain values, got a {type(state).__name__}")
    return state


def _crashes_onednn(layer: nn.Module) -> bool:
    """In channels-last layout, a narrow strided 1×1 convolution's backward corrupts the heap."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def _moving_average(model: ReIDModel, decay: float) -> AveragedModel:
    def update(means: Any, weights: Any, count: Any) -> None:
        steps = int(average.n_averaged)  # It stays on the CPU.
        kept = min(decay, (steps + 1) / (steps + 10))
        # Integers, such as Swin's table of positions, are copied.
        get_ema_multi_avg_fn(kept if means[0].is_floating_point() else 0)(means, weights, count)

    average: Any = AveragedModel(model, multi_avg_fn=update, use_buffers=True).eval()
    return average


def _best_precision(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else torch.float32


def rate_factor(epoch: int, warmup: int = 10, milestones: Sequence[int] = (40, 60)) -> float:
    """The learning rates' multiplier: a linear warm-up, then a tenth at each milestone.

    Args:
        epoch: Zero-based.
        warmup: Epochs of warm-up; epoch ``e`` gets ``(e + 1) / warmup``.
        milestones: The first epoch of each lower rate. The defaults are ScRL's.

    Example:
        >>> [round(rate_factor(epoch), 2) for epoch in (0, 9, 39, 40, 60)]
        [0.1, 1.0, 1.0, 0.1, 0.01]
    """
    check_count("epoch", epoch, minimum=0)
    check_count("warmup", warmup, minimum=0)
    passed = sum(epoch >= milestone for milestone in milestones)
    return min(1.0, (epoch + 1) / max(1, warmup)) * 0.1**passed


def worth_compiling(device: torch.device | str, steps: int) -> bool:
    """Whether ``steps`` more steps repay compiling: on a GPU, 6,000 or more, if a compiler works.

    >>> worth_compiling("cpu", 100_000)
    False
    """
    if torch.device(device).type != "cuda" or steps < STEPS_TO_REPAY_COMPILING:
        return False
    try:
        torch.compile(lambda x: (x + 1).sin())(torch.ones(8, device=device))
    except Exception as error:  # No Triton, no C compiler, an old GPU: each fails its own way.
        warnings.warn(f"torch.compile does not work here, so is left off: {error}", stacklevel=2)
        return False
    return True
