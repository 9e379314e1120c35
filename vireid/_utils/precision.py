"""Full float32, whatever the caller's autocast, and even if they allow TF32 or bfloat16 rounding.

torch keeps that permission in switches of the whole process, with no form for one call or thread.
So the switches are turned off while any thread needs that, and the last to finish puts them back.
Where none is on, nothing is written.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, backends

ROUNDING = ("tf32", "bf16")
PRODUCTS = (backends.cuda.matmul, backends.mkldnn.matmul)  # type: ignore[attr-defined]
CUDNN_CONVOLUTIONS = backends.cudnn.conv  # type: ignore[attr-defined]


class _Switches:
    """What the caller had set, and how many calls are keeping it off."""

    def __init__(self) -> None:
        self.lock, self.holders = threading.Lock(), 0
        self.settings: dict[Any, str] = {}
        self.matmul_precision: str | None = None

    def hold(self, convolutions: str | None) -> None:
        with self.lock:
            self.holders += 1
            if any(switch.fp32_precision in ROUNDING for switch in PRODUCTS):
                self._turn_off_products()
            if convolutions == "cpu":
                self._turn_off(backends.mkldnn.conv)  # type: ignore[attr-defined]
            elif convolutions == "cuda":
                # Its parent first, since cuDNN's own default cannot be set again once it is lost.
                self._turn_off(CUDNN_CONVOLUTIONS, parent=backends.cudnn)

    def release(self) -> None:
        with self.lock:
            self.holders -= 1
            if self.holders or not self.settings:
                return
            # A switch that is no longer off was set by another thread meanwhile, and stays so.
            ours = {s: value for s, value in self.settings.items() if s.fp32_precision == "ieee"}
            if self.matmul_precision and all(switch in ours for switch in PRODUCTS):
                torch.set_float32_matmul_precision(self.matmul_precision)
            for switch in sorted(ours, key=lambda switch: switch is not backends.cudnn):
                switch.fp32_precision = "none"  # If it followed its parent, it must do so again.
                # cuDNN's convolutions are turned off only if they did not follow their parent.
                if switch is CUDNN_CONVOLUTIONS or switch.fp32_precision != ours[switch]:
                    switch.fp32_precision = ours[switch]
            self.settings, self.matmul_precision = {}, None

    def _turn_off_products(self) -> None:
        self.settings.update({switch: switch.fp32_precision for switch in PRODUCTS})
        # torch's older setting must agree with the switches, or reading it raises in any thread.
        with suppress(RuntimeError):
            self.matmul_precision = torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")
        for switch in PRODUCTS:
            switch.fp32_precision = "ieee"

    def _turn_off(self, switch: Any, parent: Any = None) -> None:
        for each in filter(None, (parent, switch)):
            if switch.fp32_precision in ROUNDING:
                self.settings[each], each.fp32_precision = each.fp32_precision, "ieee"


_SWITCHES = _Switches()


@contextmanager
def full_float32(convolutions_on: torch.device | None = None) -> Iterator[None]:
    """A context in which float32 products keep every bit, as do convolutions on a given device."""
    try:
        _SWITCHES.hold(convolutions_on.type if convolutions_on else None)
        yield
    finally:
        _SWITCHES.release()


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
    if query.shape[1] != gallery.shape[1]:
        raise ValueError(
            f"query and gallery features must be equally wide, "
            f"got {query.shape[1]} and {gallery.shape[1]}"
        )
    return dot(query, gallery)
