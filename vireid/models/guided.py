"""ScRL around a network that is not ours."""

import copy
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vireid._checks import check_choice
from vireid.losses import wrt_loss
from vireid.models.model import MetricLoss, ReIDModel, evaluating
from vireid.models.scrl import BlockFactory, scrl_heads
from vireid.modules import AFE, ISR, SFP
from vireid.modules._layout import as_map

Hook = Callable[[str, Tensor, Tensor], Tensor]


class ShapeGuided(ReIDModel):
    """ISR, SFP and AFE added to any network, without editing it.

    The branches, losses and embedding are those of :class:`ScRL`. The blocks are hooked in for the
    length of each call, so ``network`` keeps its structure; training does update its weights. The
    named layers must each run once and return maps ``(B, C, H, W)`` or tokens ``(B, N, C)``.

    Args:
        network: Takes a batch of images. A copy of it becomes the shape stream.
        num_classes: Training identities.
        isr_after: Early layers, named as in ``network.named_modules()``, that ISR follows.
        last_stage: The layer that SFP copies and AFE follows.
        example: A batch of images, run once to find the channel counts.
        metric: The loss on each supervised pooled feature.
        isr: Makes an ISR block from a channel count.
        afe: Makes the AFE block from a channel count.

    Example:
        >>> import torch, torchvision
        >>> network, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 64, 32)
        >>> model = ShapeGuided(
        ...     network, 10, isr_after=["layer1", "layer2"], last_stage="layer4", example=images
        ... )
        >>> model.network_output(images).equal(network(images))
        True
    """

    parts = ("appearance", "student")

    def __init__(
        self,
        network: nn.Module,
        num_classes: int,
        *,
        isr_after: Sequence[str],
        last_stage: str,
        example: Tensor,
        metric: MetricLoss = wrt_loss,
        isr: BlockFactory = ISR,
        afe: BlockFactory = AFE,
    ) -> None:
        super().__init__()
        self.isr_after, self.last_stage = list(isr_after), last_stage
        widths = _channel_counts(network, [*isr_after, last_stage], example)
        self.appearance, self.shape = network, copy.deepcopy(network).requires_grad_()
        self.isr = nn.ModuleList(isr(width) for width in widths[:-1])
        self.sfp, self.afe = SFP(network.get_submodule(last_stage)), afe(widths[-1])
        self.heads = scrl_heads(widths[-1], num_classes, metric)
        self.to(example.device, next(network.parameters()).dtype)

    def maps(
        self, images: Tensor, infrared: Tensor, shapes: Tensor | None = None
    ) -> dict[str, Tensor]:
        _, maps, early = self._run_appearance(images)

        def restore(name: str, _: Tensor, output: Tensor) -> Tensor:
            if name == self.last_stage:
                maps["shape"] = output
                return output.clone()
            return self.isr[self.isr_after.index(name)](output, early[name], infrared)

        if shapes is not None:
            _run_hooked(self.shape, shapes, [*self.isr_after, self.last_stage], restore)
        return maps

    def network_output(self, images: Tensor) -> Any:
        """The network's own output with AFE in place, which is unchanged until training starts."""
        return self._run_appearance(images)[0]

    def _run_appearance(self, images: Tensor) -> tuple[Any, dict[str, Tensor], dict[str, Tensor]]:
        maps: dict[str, Tensor] = {}
        early: dict[str, Tensor] = {}

        def enhance(name: str, features: Tensor, output: Tensor) -> Tensor:
            if name == self.last_stage:
                maps["student"] = self.sfp(features)
                maps["appearance"], maps["fused"] = self.afe(maps["student"], output)
                output = maps["appearance"]
            else:
                early[name] = output
            return output.clone()  # The next layer may work in place.

        layers = [*self.isr_after, self.last_stage]
        return _run_hooked(self.appearance, images, layers, enhance), maps, early


def _run_hooked(network: nn.Module, images: Tensor, layers: Sequence[str], hook: Hook) -> Any:
    """Run the network with each layer's output replaced by ``hook(name, input, output)``."""
    caller = threading.get_ident()

    def replace(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Any:
        # Another thread may be running the same network, with hooks of its own.
        return hook(name, inputs[0], output) if threading.get_ident() == caller else None

    with ExitStack() as hooks:
        for name in layers:
            layer = network.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(replace, name)))
        return network(images)


def _channel_counts(network: nn.Module, layers: list[str], example: Tensor) -> list[int]:
    known = [name for name, _ in network.named_modules() if name]
    for name in layers:
        if name not in known:
            check_choice("each layer", name, [name for name in known if name.count(".") < 2])
    seen: list[tuple[str, int]] = []

    def note(name: str, _: Tensor, output: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(f"layer {name!r} must return a tensor, got {type(output).__name__}")
        seen.append((name, as_map(f"the output of layer {name!r}", output).shape[1]))
        return output

    with torch.no_grad(), evaluating(network):
        _run_hooked(network, example, layers, note)
    if (order := [name for name, _ in seen]) != layers:
        raise ValueError(f"the layers must run once each in the order {layers}, but ran as {order}")
    return [width for _, width in seen]
