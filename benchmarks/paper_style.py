"""The speed baseline: our networks, run as the papers' code would run them.

That is float32, eager, channels first, N×N attention and default Adam. Batches must be half
infrared, so that splitting them by modality never waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vireid.models import ReIDModel
from vireid.models.backbone import OneStem, TwoStems
from vireid.modules import CrossAttention
from vireid.training import Trainer


def halves(infrared: Tensor) -> tuple[Tensor, ...]:
    """The rows of the visible images, then of the infrared ones."""
    return infrared.byte().argsort(stable=True).chunk(2)


class PlainStem(OneStem):
    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        return F.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)


class PlainStems(TwoStems):
    def forward(self, images: Tensor, infrared: Tensor) -> Tensor:
        first, second = halves(infrared)
        maps = [self.visible(images[first], infrared), self.infrared(images[second], infrared)]
        return torch.cat(maps)[torch.cat([first, second]).argsort()]


class DenseAttention(CrossAttention):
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
    plain = {OneStem: PlainStem, TwoStems: PlainStems, CrossAttention: DenseAttention}
    for module in model.modules():
        module.__class__ = plain.get(type(module), type(module))
    return model.to(memory_format=torch.contiguous_format)


class PaperTrainer(Trainer):
    """Takes :class:`Trainer`'s place, with none of its speed-ups."""

    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__(model, **options | {"precision": torch.float32, "compile": False})
        paper_style(model)
        names = ("params", "lr", "weight_decay")
        groups = [{name: group[name] for name in names} for group in self.optimizer.param_groups]
        self.optimizer = torch.optim.Adam(groups)
        self._channels_last = False
