"""Dense work in pieces of bounded size."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vireid._cosine import spans

BLOCK = {"cpu": 2**24, "cuda": 2**28}  # The most float32 values in a block: 64 MiB and 1 GiB.


def block_size(device: torch.device) -> int:
    """How many float32 values one block of work may hold."""
    if device.type == "cuda":
        return min(BLOCK["cuda"], torch.cuda.get_device_properties(device).total_memory // 128)
    return BLOCK["cpu"]


def row_spans(height: int, width: int, device: torch.device) -> Iterator[slice]:
    """Row blocks for element-wise work with temporaries; on a CPU they stay in the cache."""
    return spans(height, block_size(device) // (width * (64 if device.type == "cpu" else 8)))


def column_spans(height: int, width: int, device: torch.device) -> Iterator[slice]:
    """Column blocks of a tall matrix; on a CPU, narrow enough to stay in the cache."""
    step = block_size(device) // height
    return spans(width, min(step, 160) if device.type == "cpu" else step)


def empty(rows: int, columns: int, device: torch.device) -> Tensor:
    """An uninitialised float32 matrix."""
    if device.type == "cpu":  # NumPy asks for huge pages, which are far cheaper to touch.
        return torch.from_numpy(np.empty((rows, columns), np.float32))
    return torch.empty(rows, columns, dtype=torch.float32, device=device)


def normalize_(rows: Tensor) -> Tensor:
    """Scale each row to unit length, in place."""
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min_(1e-12))
