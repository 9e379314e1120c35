"""Cosine similarity of unit rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**23


def cosines(query: Tensor, gallery: Tensor) -> Tensor:
    """The (Q, G) similarities, in float32 even under an enclosing autocast."""
    if query.shape[1] != gallery.shape[1]:
        raise ValueError(
            f"query and gallery features must be equally wide, "
            f"got {query.shape[1]} and {gallery.shape[1]}"
        )
    with torch.autocast(query.device.type, enabled=False):
        return query @ gallery.T


def row_blocks(rows: int, columns: int, elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Cut a matrix into runs of rows that hold about ``elements`` each."""
    step = max(1, elements // columns)
    return (slice(start, start + step) for start in range(0, rows, step))
