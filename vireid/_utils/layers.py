"""Copying and running networks that may hold a user's own code."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LIBRARIES = ("torch", "torchvision", "timm", "vireid")
HOOK_ADVICE = (
    "a hook or a replaced forward names a layer directly, so a copy of the network would still use "
    "the original; make it a method of the network's class, or remove it"
)
PROBE_IMAGES = 3


def is_stock(network: nn.Module) -> bool:
    """Whether all its code is a known library's, so that it may be folded and made channels-last.

    A user's own code may take views that channels-last maps refuse, or reach into its layers.
    """
    layers = (layer for name, layer in network.named_modules() if ".metric." not in f"{name}.")
    code = (each for layer in layers for each in (type(layer), layer.forward))
    return all(str(getattr(each, "__module__", "")).split(".")[0] in LIBRARIES for each in code)


def is_hooked(*layers: nn.Module) -> bool:
    """Whether any of these has a hook, or a ``forward`` other than its class's."""
    return any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in layers)


class Watching(TorchFunctionMode):
    """Shows each torch call of this thread to ``check(function, arguments, keywords)`` first."""

    def __init__(self, check: Callable[..., None]) -> None:
        self.check = check

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def own_weights_only(copied: nn.Module) -> Watching:
    """A context for running a copy. Its hooks are not copied, and may still run the original."""
    own = {id(weight) for weight in copied.parameters()}

    def check(_: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        used = (*arguments, *keywords.values())
        if any(isinstance(one, nn.Parameter) and id(one) not in own for one in used):
            raise ValueError(HOOK_ADVICE)

    return Watching(check)


def copy_of[Layers](layers: Layers, memo: dict[int, Any] | None = None) -> Layers:
    """A deep copy, even of layers that kept a result of training, such as a pruned weight."""
    with _CopyingResults():
        return copy.deepcopy(layers, memo)


class _CopyingResults(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each layer gets its own mode back."""
    modes = {module: module.training for module in network.modules()}
    if any(modes.values()):
        network.eval()
    try:
        yield
    finally:
        # Through train(), where a layer may drop a cache or unmerge weights. Parents come first.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def noise(like: Tensor, size: Sequence[int]) -> Tensor:
    """A few images of fixed noise, on the device and of the type of ``like``."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(PROBE_IMAGES, 3, *size, generator=generator, device="cpu").to(like)
