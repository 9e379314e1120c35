"""Products of rows, in full precision and in blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from vireid._precision import full_float32

BLOCK_ELEMENTS = 2**23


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


def spans(length: int, step: int) -> Iterator[slice]:
    """Cut ``range(length)`` into nearly equal slices of at most ``step``."""
    count = -(-length // max(step, 1))
    return (slice(i * length // count, (i + 1) * length // count) for i in range(count))


def row_blocks(rows: int, columns: int, elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Cut a matrix into runs of rows that hold about ``elements`` each."""
    return spans(rows, elements // columns)
