"""Reading the layers of a network that is not ours, and putting ISR between them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vireid._utils.arrays import DEVIATION, MEAN
from vireid._utils.layers import copy_of

Call = Callable[[nn.Module, Tensor, Tensor], Any]
Restore = Callable[[int, Tensor], Tensor]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# The call that a shape stream is running on this thread.
_running = threading.local()


class Reading(NamedTuple):
    """One pass of the appearance stream."""

    early: list[Tensor]  # The maps that ISR draws on.
    last: Tensor  # The last stage's map.
    replay: Callable[[nn.Module], Tensor]  # Runs a copy of the last stage on that stage's inputs.


class Chain(nn.ModuleList):
    """A last stage of several layers. Each gets the result before it, and its own other inputs."""

    def forward(self, inputs: Sequence[Inputs]) -> Any:
        output = None
        for layer, (arguments, keywords) in zip(self, inputs, strict=True):
            if output is not None and arguments:
                arguments = _with_features(arguments, features_in(output))
            elif output is not None:
                keywords = _with_features(keywords, features_in(output))
            output = layer(*arguments, **keywords)
        return output


@dataclass
class Taps:
    """Where and how a network is read. It holds no layer, so one serves both streams."""

    early: list[str]  # The layers that ISR follows.
    last: list[str]  # The layers of the last stage.
    call: Call | None  # Runs the network; None to give its `method` the images alone.
    mean: tuple[float, ...] = MEAN  # The normalisation that the network expects.
    deviation: tuple[float, ...] = DEVIATION
    method: str = "__call__"
    fixed_size: tuple[int, ...] | None = None  # The one image size that its weights are for.
    layouts: list[str] = field(default_factory=list)  # Of each of `outputs`.
    widths: list[int] = field(default_factory=list)

    @property
    def outputs(self) -> list[str]:
        return [*self.early, self.last[-1]]

    def read(self, network: nn.Module, images: Tensor, infrared: Tensor) -> Reading:
        """The hooks only record, so a checkpointed layer can run again without them."""
        rows = _Rows(self, infrared)
        with self.recording(network) as (inputs, outputs):
            self.run(network, images, infrared)
        *early, last = (rows.standard(at, output) for at, output in outputs)
        (arguments, keywords), *later = inputs

        def replay(stage: nn.Module) -> Tensor:
            return rows.standard(-1, stage(inputs) if later else stage(*arguments, **keywords))

        return Reading(early, last, replay)

    def with_last_replaced(
        self, network: nn.Module, images: Tensor, infrared: Tensor, maps: Tensor
    ) -> Any:
        """The network's own result, had its last stage given ``maps``."""

        def replaced(output: Any) -> Any:
            # After a ReLU, a network may take roots of its map, as AGW's pooling does.
            kept = maps.where(features_in(output).min() < 0, maps.relu())
            return _Rows(self, infrared).native(-1, kept, output)

        with self.recording(network, replaced):
            return self.run(network, images, infrared)

    def copy_for_shapes(self, network: nn.Module) -> nn.Module:
        """The shape stream. Its hooks stay, because checkpointing needs them again in backward."""
        stream = copy_of(network).requires_grad_()
        for at, name in enumerate(self.outputs):
            _ends(stream, name)[1].register_forward_hook(partial(_restore, at))
        return stream

    def restored(self, stream: nn.Module, shapes: Tensor, infrared: Tensor, isr: Restore) -> Tensor:
        """The shape stream's last map, with ``isr(index, maps)`` after each early layer."""
        rows = _Rows(self, infrared)
        seen: dict[int, Tensor] = {}

        def hook(at: int, output: Any) -> Any:
            if is_first_run:
                seen[at] = features_in(output)
            if at == len(self.early):
                return _with_features(output, features_in(output).clone())
            return rows.native(at, isr(at, rows.standard(at, output)), output)

        try:
            _running.hook, is_first_run = hook, True
            self.run(stream, shapes, infrared)
        finally:
            _running.hook, is_first_run = None, False
        first, last = seen[0], seen[len(self.early)]
        seen.clear()  # The hook below lives in their graph, and must not keep it alive.
        _keep_for_backward(hook, first, last)
        return rows.standard(-1, last)

    def last_stage(self, network: nn.Module) -> nn.Module:
        layers = [network.get_submodule(name) for name in self.last]
        return Chain(layers) if layers[1:] else layers[0]

    def run(self, network: nn.Module, images: Tensor, infrared: Tensor) -> Any:
        if (self.mean, self.deviation) != (MEAN, DEVIATION):
            ours, theirs = torch.tensor([[MEAN, DEVIATION], [self.mean, self.deviation]])
            affine = torch.stack([ours[0] - theirs[0], ours[1]]) / theirs[1]
            shift, scale = affine.to(images, non_blocking=images.is_cuda)[..., None, None]
            images = images * scale + shift
        if self.call is None:
            return getattr(network, self.method)(images)
        rows = _Rows(self, infrared)
        if rows.runs_both:
            return network(images, images)
        return self.call(network, images[rows.order], infrared[rows.order])

    @contextmanager
    def recording(
        self, network: nn.Module, last: Callable[[Any], Any] | None = None
    ) -> Iterator[tuple[list[Inputs], list[tuple[int, Any]]]]:
        """Collect the last stage's inputs and each read layer's output, in the order of running.

        ``last``, if given, replaces the last stage's output.
        """
        inputs: list[Inputs] = []
        outputs: list[tuple[int, Any]] = []
        wants_gradients = torch.is_grad_enabled()
        caller = threading.get_ident()  # Another thread may run this network, with its own hooks.

        def before(_: nn.Module, arguments: Any, keywords: Any) -> None:
            if threading.get_ident() == caller:
                # The layer, or the network after it, may change its input in place.
                kept = [one.clone() if isinstance(one, Tensor) else one for one in arguments[:1]]
                inputs.append(((*kept, *arguments[1:]), keywords))

        def after(at: int, layer: nn.Module, _: Any, output: Any) -> Any:
            if threading.get_ident() != caller:
                return None
            skips_gradients = wants_gradients and not torch.is_grad_enabled()
            if skips_gradients and any(weight.requires_grad for weight in layer.parameters()):
                raise ValueError(
                    f"layer {self.outputs[at]!r} ran with gradients off, so it would not learn: "
                    "give gradient checkpointing use_reentrant=False, or freeze the layer"
                )
            outputs.append((at, output))
            if last and at == len(self.early):
                return last(output)
            features = features_in(output)  # The next layer may work in place.
            return _with_features(output, features.clone()) if features is not None else None

        with ExitStack() as hooks:
            for at, name in enumerate(self.outputs):
                hooks.push(_ends(network, name)[1].register_forward_hook(partial(after, at)))
            for first, _ in (_ends(network, name) for name in self.last):
                hooks.push(first.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            yield inputs, outputs


class _Rows:
    """Between a layer's own layout and order, and (B, C, H, W) or (B, N, C) in the batch's order.

    A network that gets the modality is given its visible images first, because two-stream networks
    put them first anyway.
    """

    def __init__(self, taps: Taps, infrared: Tensor) -> None:
        self.layouts, self.order, self.back = taps.layouts, None, None
        # An exported graph cannot split its batch, so each image goes through both streams.
        self.runs_both = taps.call is call_two_streams and torch.compiler.is_exporting()
        if taps.call is not None:
            count = infrared.shape[0]
            rows = torch.arange(count, device=infrared.device)
            places = torch.where(infrared, rows + count, rows)
            self.order = places.argsort()
            self.back = places if self.runs_both else self.order.argsort()

    def standard(self, at: int, output: Any) -> Tensor:
        layout = self.layouts[at]
        maps = features_in(output).permute(*map(layout.index, _standard(layout)))
        return maps if self.back is None else maps[self.back]

    def native(self, at: int, maps: Tensor, output: Any) -> Any:
        layout = self.layouts[at]
        maps = maps if self.order is None else maps[self.order]
        maps = maps.permute(*map(_standard(layout).index, layout))
        # The network may go on to take views, which need the strides that it chose.
        return _with_features(output, torch.empty_like(features_in(output)).copy_(maps))


def call_two_streams(network: nn.Module, images: Tensor, infrared: Tensor) -> Any:
    """The ``call`` of a :class:`Backbone` that takes ``(visible, infrared)`` images, as AGW's.

    >>> import torch
    >>> images, infrared = torch.zeros(3, 3, 8, 4), torch.tensor([False, True, True])
    >>> call_two_streams(lambda day, night: (len(day), len(night)), images, infrared)
    (1, 2)
    """
    return network(images[~infrared], images[infrared])


def features_in(output: Any) -> Any:
    """A layer's main result: itself, or the first of several. None if that is no tensor."""
    output = list(output.values()) if isinstance(output, Mapping) else output
    if isinstance(output, tuple | list) and output:
        return features_in(output[0])
    return output if isinstance(output, Tensor) else None


def _ends(network: nn.Module, name: str) -> tuple[nn.Module, nn.Module]:
    """The layers that take a named layer's input and give its output.

    Networks often run a Sequential's members one by one, past its own hooks.
    """
    layer = network.get_submodule(name)
    if type(layer) is not nn.Sequential or not len(layer):
        return layer, layer
    # A member with no weights, such as an activation, may be shared with other layers.
    first, last = (one if list(one.parameters()) else layer for one in (layer[0], layer[-1]))
    return first, last


def _with_features(output: Any, features: Tensor) -> Any:
    if not isinstance(output, tuple | list | Mapping):
        return features
    if isinstance(output, Mapping):
        key = next(iter(output))
        return type(output)(**{**output, key: _with_features(output[key], features)})
    parts = [_with_features(output[0], features), *output[1:]]
    return type(output)(*parts) if hasattr(output, "_fields") else type(output)(parts)


def _standard(layout: str) -> str:
    return "BNC" if "N" in layout else "BCHW"


@torch.compiler.disable
def _keep_for_backward(hook: Callable[[int, Any], Any], first: Tensor, last: Tensor) -> None:
    """While gradients pass from ``last`` to ``first``, checkpointed layers rerun with ``hook``."""
    for maps, value in (last, hook), (first, None):
        if maps.requires_grad:
            maps.register_hook(lambda _, value=value: setattr(_running, "hook", value))


def _restore(at: int, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
    hook = getattr(_running, "hook", None)
    return None if hook is None else hook(at, output)
