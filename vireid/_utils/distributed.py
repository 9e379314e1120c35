"""Several processes under ``torchrun``. With one process, everything here does the plain thing."""

import atexit
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class World(NamedTuple):
    """This process's place among all.

    Attributes:
        rank: Its number, from 0.
        size: How many there are.
        device: Its GPU, or the CPU.
    """

    rank: int
    size: int
    device: torch.device


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def current_world() -> World:
    joined = dist.is_available() and dist.is_initialized()
    rank, size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
    return World(rank, size, default_device())


def join_world() -> World:
    """Join the other processes that ``torchrun`` started, if any, and take this one's GPU.

    >>> join_world().size
    1
    """
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size > 1 and not dist.is_available():
        raise RuntimeError(f"WORLD_SIZE must be 1, as this torch has no distributed; got {size}")
    if size > 1 and not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        has_nccl = torch.cuda.is_available() and dist.is_nccl_available()  # Windows has none.
        dist.init_process_group("nccl" if has_nccl else "gloo")
        atexit.register(dist.destroy_process_group)
    return current_world()


def gather(tensor: Tensor) -> Tensor:
    """Concatenate every rank's equally shaped ``(B, ...)`` tensor, in rank order.

    If every rank computes the same loss from the result, the gradients that
    DistributedDataParallel averages equal those of one process with the whole batch.

    >>> import torch
    >>> gather(torch.tensor([1, 2]))
    tensor([1, 2])
    """
    if not (dist.is_available() and dist.is_initialized()):
        return tensor
    own = tensor.detach().contiguous()
    own = own.cpu() if own.device.type == "mps" else own  # Gloo cannot reach Apple's GPU.
    parts = [own.new_empty(own.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    parts = [part.to(tensor.device) for part in parts]
    if tensor.requires_grad:
        # Each rank sees only its own rows' gradient, which the average then divides by the size.
        parts[dist.get_rank()] = tensor.detach() + len(parts) * (tensor - tensor.detach())
    return torch.cat(parts)
