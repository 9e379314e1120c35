"""The speed baseline: our networks, run as the papers' code would run them.

That is float32, eager, channels first, N×N attention and default Adam. Batches must be half
infrared, so that splitting them by modality never waits for the device.
"""

import torch
import torch.nn.functional as F
from timing import DEVICE
from torch import Tensor, nn

from vireid.models import ReIDModel
from vireid.modules import CrossAttention


def halves(infrared: Tensor) -> tuple[Tensor, ...]:
    """The rows of the visible images, then of the infrared ones."""
    return infrared.byte().argsort(stable=True).chunk(2)


class PlainStem(nn.Module):
    def __init__(self, stem: nn.Module) -> None:
        super().__init__()
        self.conv1, self.bn1 = stem.conv1, stem.bn1

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        return F.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)


class PlainStems(nn.Module):
    def __init__(self, stems: nn.Module) -> None:
        super().__init__()
        self.visible, self.infrared = PlainStem(stems.visible), PlainStem(stems.infrared)

    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        first, second = halves(infrared)
        maps = [self.visible(images[first], infrared), self.infrared(images[second], infrared)]
        return torch.cat(maps)[torch.cat([first, second]).argsort()]


class DenseAttention(nn.Module):
    def __init__(self, attention: CrossAttention) -> None:
        super().__init__()
        self.query, self.key, self.value = attention.query, attention.key, attention.value
        self.project, self.norm = attention.project, attention.norm

    def forward(
        self, query: Tensor, context: Tensor, residual: Tensor, infrared: Tensor | None = None
    ) -> Tensor:
        if infrared is not None:
            rows = halves(infrared)[1]
            return residual.index_copy(0, rows, self(query[rows], context[rows], residual[rows]))
        q, k, v = (
            x.flatten(2) for x in (self.query(query), self.key(context), self.value(context))
        )
        attended = (q.mT @ k / k.shape[2]) @ v.mT
        return residual + self.norm(self.project(attended.mT.unflatten(2, query.shape[2:])))


def paper_style(model: ReIDModel) -> ReIDModel:
    """Switch ``model`` to the plain layers, in place. Its weights keep their names."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, CrossAttention):
            model.set_submodule(name, DenseAttention(layer))
        elif name.endswith(".stem"):
            wrap = PlainStems if hasattr(layer, "visible") else PlainStem
            model.set_submodule(name, wrap(layer))
    return model.to(memory_format=torch.contiguous_format)


class PaperTrainer:
    """A plain float32 Adam loop, with the rates and the methods of :class:`Trainer`."""

    RATES = (3.5e-4, 7e-4)
    DOUBLED = ("heads.appearance.classifier.", "heads.shape.classifier.")

    def __init__(self, model: ReIDModel) -> None:
        self.model = paper_style(model).to(DEVICE).train()
        groups = [{"params": [], "lr": rate} for rate in self.RATES]
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                groups[name.startswith(self.DOUBLED)]["params"].append(parameter)
        self.optimizer = torch.optim.Adam(groups, weight_decay=5e-4)
        self.terms: dict[str, Tensor] = {}

    def scale_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.RATES, strict=True):
            group["lr"] = rate * factor

    def step(
        self, images: Tensor, infrared: Tensor, labels: Tensor, shapes: Tensor | None = None
    ) -> None:
        shapes = None if shapes is None else shapes.contiguous()
        self.terms = self.model.losses(self.model(images.contiguous(), infrared, shapes), labels)
        sum(self.terms.values()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def summary(self) -> dict[str, float]:
        """The last step's loss terms."""
        return {name: term.item() for name, term in self.terms.items()}
