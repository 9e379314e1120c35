"""One optimisation step, as fast as the device allows."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vireid._checks import check_choice, check_type
from vireid._distributed import current_world, gather
from vireid.models import ReIDModel

# Compiling takes minutes and saves some tens of milliseconds a step.
STEPS_TO_REPAY_COMPILING = 6000
COLLAPSED_SPREAD = 1e-4


class TrainingError(RuntimeError):
    """Training cannot usefully go on: a loss or weight is not finite, or features collapsed."""


class Trainer:
    """Adam steps on a model's losses, with no wait for the device until :meth:`summary`.

    It moves the model to the device, in channels-last layout. After :func:`join_world` under
    ``torchrun`` it uses DistributedDataParallel, with the heads and losses on the gathered batch.

    Args:
        model: The model to train.
        rate: The learning rate.
        classifier_rate: That of the classifiers, but for the fused branch's, as in ScRL.
        weight_decay: Adam's coupled weight decay.
        device: By default the GPU, if there is one.
        precision: The autocast type. By default bfloat16 on a GPU that has it, float16 with loss
            scaling on any other GPU, and float32 on the CPU.
        compile: Compile the model and losses as one graph; see :func:`worth_compiling`.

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
        rate: float = 3.5e-4,
        classifier_rate: float = 7e-4,
        weight_decay: float = 5e-4,
        device: torch.device | str | None = None,
        precision: torch.dtype | None = None,
        compile: bool = False,
    ) -> None:
        check_type("model", model, ReIDModel)
        if any(parameter.itemsize < 4 for parameter in model.parameters()):
            raise TypeError("model must have float32 weights; for half precision, set precision")
        for name, value in (("rate", rate), ("classifier_rate", classifier_rate)):
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
        world = current_world()
        self.device = torch.device(device or world.device)
        self.precision = precision or _best_precision(self.device)
        check_choice("precision", self.precision, (torch.float32, torch.bfloat16, torch.float16))
        self._channels_last = self.device.type != "cpu" or not any(
            map(_crashes_onednn, model.modules())
        )
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        self.model = model.to(self.device, memory_format=layout).train()  # type: ignore[call-overload]
        self._rates = (float(rate), float(classifier_rate))  # NumPy's would be pickled.
        self._decay = float(weight_decay)
        self.optimizer = self._adam(model.heads.keys() - {"fused"})
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.precision == torch.float16
        )

        self._objective: Callable[..., tuple[dict[str, Tensor], Tensor]] = _Objective(
            model, self.precision
        )
        if world.size > 1:
            self._objective = DistributedDataParallel(self._objective, gradient_as_bucket_view=True)
        self._graphed = compile and self.device.type == "cuda" and world.size == 1
        if compile:
            mode = "reduce-overhead" if self._graphed else None
            self._objective = torch.compile(self._objective, mode=mode, dynamic=False)
        self._names: list[str] = []
        self._totals, self._steps = torch.zeros((), device=self.device), 0

    def scale_rates(self, factor: float) -> None:
        """Set both learning rates to ``factor`` times those given at the start."""
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * float(factor)

    def step(
        self, images: Tensor, infrared: Tensor, labels: Tensor, shapes: Tensor | None = None
    ) -> None:
        """Train on one batch; the arguments are those of :class:`~vireid.models.ReIDModel`."""
        self.model.check_inputs(images, infrared, shapes)
        check_type("labels", labels, Tensor)
        if not self.model.training:
            self.model.train()
        inputs = [self._place(tensor) for tensor in (images, infrared, labels, shapes)]
        if self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        terms, spreads = self._objective(*inputs)
        values = torch.stack(list(terms.values()))
        self._totals = self._totals + torch.cat([values.detach(), spreads])
        self._names, self._steps = list(terms), self._steps + 1
        self.scaler.scale(values.sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def summary(self) -> dict[str, float]:
        """Each loss term's mean over all ranks and the steps since the last call.

        Call it now and then, and before saving: it is where a failed run is noticed.

        Raises:
            TrainingError: If a loss, gradient or weight is not finite, or features collapsed.
        """
        if not self._steps:
            return {}
        means = (gather(self._totals[None]).mean(0) / self._steps).tolist()
        self._totals, self._steps = torch.zeros((), device=self.device), 0
        terms = dict(zip(self._names, means, strict=False))
        if broken := [name for name, value in terms.items() if not math.isfinite(value)]:
            raise TrainingError(f"the loss is not finite in {', '.join(broken)}; lower the rate")
        weights = [parameter.detach() for parameter in self.model.parameters()]
        if not nn.utils.get_total_norm(weights, math.inf).isfinite():
            raise TrainingError("the losses are finite, but a weight is not; lower the rate")
        if self.scaler.get_scale() < 1:
            raise TrainingError(
                "gradients overflow float16 at any loss scale, so nothing is learnt"
            )
        for name, spread in zip(self.model.heads, means[len(terms) :], strict=True):
            if spread < COLLAPSED_SPREAD:
                raise TrainingError(
                    f"the {name} features have collapsed: every image gives the same vector; "
                    "check that the pictures differ, or lower the rate"
                )
        return terms

    def state_dict(self) -> dict[str, Any]:
        """The model, the optimiser and the loss scaler."""
        return {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a :meth:`state_dict`, which may come from another device."""
        self.model.load_state_dict(state["model"])
        saved = state["optimizer"]["param_groups"]
        if len(saved[1]["params"]) > len(self.optimizer.param_groups[1]["params"]):
            # Version 1 gave the fused classifier the second rate too, and its runs go on that way.
            self.optimizer = self._adam(self.model.heads.keys())
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _adam(self, heads: Collection[str]) -> torch.optim.Optimizer:
        """Adam, with the second rate for the classifiers of ``heads``."""
        classifiers = tuple(f"heads.{head}.classifier." for head in heads)
        groups: list[dict[str, Any]] = [{"params": [], "lr": value} for value in self._rates]
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                groups[name.startswith(classifiers)]["params"].append(parameter)
        return torch.optim.Adam(groups, weight_decay=self._decay, fused=True)

    def _place(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.to(self.device, non_blocking=self.device.type == "cuda")
        if tensor.ndim > 3 and self._channels_last:
            return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
        return tensor.contiguous()


class _Objective(nn.Module):
    """The model and its losses as one module, to be compiled and distributed together."""

    def __init__(self, model: ReIDModel, precision: torch.dtype) -> None:
        super().__init__()
        self.model, self.half_type = model, None if precision == torch.float32 else precision

    def forward(
        self, images: Tensor, infrared: Tensor, labels: Tensor, shapes: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        # Around a compiled graph, autocast would also lower the float32 parts' backward pass.
        with torch.autocast(images.device.type, self.half_type, enabled=self.half_type is not None):
            branches = self.model(images, infrared, shapes, gather=gather)
            terms = self.model.losses(branches, gather(labels))
        pooled = [branch.pooled.detach() for branch in branches.values()]
        spreads = [x.std(0).mean() / x.abs().mean().clamp(min=1e-12) for x in pooled]
        return terms, torch.stack(spreads)


def _crashes_onednn(layer: nn.Module) -> bool:
    """In channels-last layout, a narrow strided 1×1 convolution's backward corrupts the heap."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16


def _best_precision(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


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
        warnings.warn(
            f"torch.compile does not work here, so steps are slower: {error}", stacklevel=2
        )
        return False
    return True
