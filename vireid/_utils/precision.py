"""Full float32, whatever the caller's autocast, and even if they allow TF32 or bfloat16 rounding.

torch keeps that permission in switches of the whole process, with no form for one call or thread.
So the switches are turned off while any thread needs that, and the last to finish puts them back.
Where none is on, nothing is written.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, backends

_torch: Any = backends  # Its switches have no type hints.
CUDNN = (_torch.cudnn.conv, _torch.cudnn.rnn)
PRODUCTS = (_torch.cuda.matmul, _torch.mkldnn.matmul)
_lock, _holders, _undo = threading.Lock(), list[None](), ExitStack()


@contextmanager
def full_float32(convolutions_on: torch.device | None = None) -> Iterator[None]:
    """A context in which float32 products keep every bit, as do convolutions on a given device."""
    with _lock:
        _holders.append(None)
        older = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
        _turn_off(PRODUCTS, *older)
        if convolutions_on and convolutions_on.type == "cuda":
            flag = backends.cudnn, "allow_tf32"
            _turn_off(CUDNN, partial(getattr, *flag), partial(setattr, *flag), False)
        elif convolutions_on:
            _turn_off([_torch.mkldnn.conv])
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _undo.close()


def _turn_off(
    switches: Sequence[Any], read: Any = None, write: Any = None, off: Any = None
) -> None:
    """``read`` and ``write`` reach torch's older setting, which raises unless it agrees."""
    if any(switch.fp32_precision in ("tf32", "bf16") for switch in switches):
        for switch in switches:
            _undo.callback(_put_back, switch, switch.fp32_precision)
        if read:
            with suppress(RuntimeError):
                _undo.callback(write, read())
                write(off)
        for switch in switches:
            switch.fp32_precision = "ieee"


def _put_back(switch: Any, value: str) -> None:
    switch.fp32_precision = "none"  # If it followed its parent, it must do so again.
    if switch in CUDNN or switch.fp32_precision != value:
        switch.fp32_precision = value


def autocast_off(tensor: torch.Tensor) -> torch.autocast:
    """A context in which work on ``tensor``'s device keeps the types that it is given."""
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def dot(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """``left @ right.T`` in full float32, whatever the caller's autocast and TF32 settings."""
    if out is None:
        out = left.new_empty(len(left), len(right))
    with full_float32():
        return torch.mm(left, right.T, out=out)  # Autocast leaves calls with `out` alone.


def cosines(query: Tensor, gallery: Tensor) -> Tensor:
    """The (Q, G) similarities of unit rows."""
    if (width := gallery.shape[1]) != query.shape[1]:
        raise ValueError(f"features must be equally wide, got {query.shape[1]} and {width}")
    return dot(query, gallery)
