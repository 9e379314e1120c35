"""Copying a network so that the copy runs its own layers."""

import copy
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Layers = TypeVar("Layers")


def copy_of(layers: Layers, memo: dict[int, Any] | None = None) -> Layers:
    """A deep copy in which hooks and patched methods use the copied layers, not the originals."""
    memo = {} if memo is None else memo
    with _CopyingResults():
        copied = copy.deepcopy(layers, memo)
    for layer in memo.values():
        if isinstance(layer, nn.Module):
            for table in (vars(layer), layer._forward_hooks, layer._forward_pre_hooks):
                functions: Any = {k: f for k, f in table.items() if isinstance(f, FunctionType)}
                table.update({key: _rebound(one, memo) for key, one in functions.items()})
    return copied


def _rebound(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """The function, with the copies in place of whatever it refers to that was copied."""

    def owner(value: Any) -> int:
        return id(value.__self__ if isinstance(value, MethodType) else value)

    def twin(value: Any) -> Any:
        if isinstance(value, MethodType) and owner(value) in memo:
            return MethodType(value.__func__, memo[owner(value)])
        return memo.get(id(value), value)

    cells, scope = list(function.__closure__ or ()), function.__globals__
    for at, cell in enumerate(cells):
        with suppress(ValueError):  # An empty cell.
            cells[at] = CellType(twin(held)) if owner(held := cell.cell_contents) in memo else cell
    names = [name for name in function.__code__.co_names if owner(scope.get(name)) in memo]
    defaults = function.__defaults__ or ()
    is_same = all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True))
    if is_same and not names and not any(owner(value) in memo for value in defaults):
        return function
    scope = scope | {name: twin(scope[name]) for name in names} if names else scope
    rebound = FunctionType(function.__code__, scope, None, tuple(map(twin, defaults)), tuple(cells))
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


class _CopyingResults(TorchFunctionMode):
    """Lets deepcopy take what a layer kept of a training step, such as a map or a pruned weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
