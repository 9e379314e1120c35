"""Counting, on the CPU, what a GPU would launch and wait for."""

from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Each gives the host a value, or a result whose size depends on the values.
WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"),
    *("unique_consecutive", "linalg_qr", "_linalg_check_errors"),
}


class Count(NamedTuple):
    operators: int
    waits: int


def count_operations(work):
    operators, waits = [], []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            name, kwargs = operator.__name__.split(".")[0], kwargs or {}
            operators.extend([] if operator.is_view else [name])
            is_masked = name == "index" and any(
                getattr(index, "dtype", None) == torch.bool for index in args[1]
            )
            is_unsized = name == "repeat_interleave" and "output_size" not in kwargs
            waits.extend([name] * (name in WAITING or is_masked or is_unsized))
            return operator(*args, **kwargs)

    class Copies(TorchFunctionMode):
        """On the CPU, these are no operators."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits.extend([function] * (function in (torch.Tensor.tolist, torch.Tensor.cpu)))
            return function(*args, **kwargs or {})

    with Copies(), Operators():
        work()
    return Count(len(operators), len(waits))
