"""A model and all its loss terms as one module, to be compiled and distributed together."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vireid._utils import check_choice, check_type
from vireid._utils.distributed import gather
from vireid.models import Branch, ReIDModel

ExtraLoss = Callable[[dict[str, Branch], Tensor, Tensor], Tensor]


class Objective(nn.Module):
    def __init__(
        self,
        model: ReIDModel,
        weights: Mapping[str, float] | None,
        label_smoothing: float,
        extra: Mapping[str, ExtraLoss] | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.half_type: torch.dtype | None = None
        self.resting = [one for one in model.modules() if not one.training and [*one.parameters()]]
        self.weights = {name: float(weight) for name, weight in (weights or {}).items()}
        if wrong := [name for name, weight in self.weights.items() if not math.isfinite(weight)]:
            raise ValueError(f"loss_weights must be finite, got {self.weights[wrong[0]]}")
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be from 0 to under 1, got {label_smoothing}")
        self.extra = dict(extra or {})
        modules = {name: one for name, one in self.extra.items() if isinstance(one, nn.Module)}
        self.learnt = nn.ModuleDict(modules)
        # A model may override losses() with no more than the arguments that it needs.
        self.options: Any = {"label_smoothing": float(label_smoothing)} if label_smoothing else {}
        self.asks_modality = any(
            one.name == "infrared" or one.kind is one.VAR_KEYWORD
            for one in inspect.signature(model.losses).parameters.values()
        )

    def start_training(self) -> None:
        self.train()
        for layer in self.resting:  # Those that were given in evaluation mode stay so while frozen.
            layer.train(any(weight.requires_grad for weight in layer.parameters()))

    def forward(
        self, images: Tensor, infrared: Tensor, labels: Tensor, shapes: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The weighted terms, and how far each branch's features differ between images."""
        # Around a compiled graph, autocast would also lower the float32 parts' backward pass.
        with torch.autocast(images.device.type, self.half_type, enabled=self.half_type is not None):
            branches = self.model(images, infrared, shapes, gather=gather)
            labels, infrared = gather(labels), gather(infrared.byte()).bool()
            modality: Any = {"infrared": infrared} if self.asks_modality else {}
            terms = self.model.losses(branches, labels, **modality, **self.options)
            for name, loss in self.extra.items():
                if name in terms:
                    raise ValueError(f"extra_losses needs new names, but the model has {name!r}")
                terms[name] = loss(branches, labels, infrared)
        for name, term in terms.items():
            check_type(f"the loss {name!r}", term, Tensor)
            if term.numel() != 1:
                raise ValueError(f"the loss {name!r} must be one number, got {tuple(term.shape)}")
        if idle := [name for name in self.model.heads if name not in branches]:
            raise ValueError(f"the model's maps() gives nothing for its head {idle[0]!r}")
        for name, weight in self.weights.items():
            check_choice("each name in loss_weights", name, terms)
            terms[name] = weight * terms[name]
        pooled = [branch.pooled.detach() for branch in branches.values()]
        spreads = [x.std(0).mean() / x.abs().mean().clamp(min=1e-12) for x in pooled]
        return terms, torch.stack(spreads)

    def describe(self) -> set[str]:
        """What a resumed run must keep. That leaves out a loss's numbers, which may change."""
        heads = self.model.heads.items()
        losses = {f"{name}'s metric": getattr(head, "metric", None) for name, head in heads}
        names = [(name, _name_of(loss)) for name, loss in (losses | self.extra).items() if loss]
        settings = [*self.weights.items(), *self.options.items(), *names]
        return {f"{name}: {value}" for name, value in settings}


def _name_of(loss: Any) -> str:
    """The same for ``wrt_loss`` and ``WRTLoss()``."""
    function = loss.func if isinstance(loss, partial) else loss
    name = getattr(function, "__name__", type(function).__name__).lower().replace("_", "")
    form = getattr(loss, "keywords", {}).get("form", getattr(loss, "form", "paper"))
    return f"{name}(form={form})" if name == "wrtloss" else name
