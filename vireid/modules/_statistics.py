"""Batch statistics over part of a batch, with static shapes.

Indexing a batch by modality would make shapes depend on data, which stalls the GPU and breaks
compiled graphs. Weighted sums give the same statistics without either.
"""

import torch
from torch import Tensor, nn


def selected_mean(values: Tensor, selected: Tensor) -> Tensor:
    """The mean of ``values`` over the images that the (B,) mask selects; zero if there is none."""
    return (values.movedim(0, -1) * selected).sum(-1) / selected.sum().clamp(min=1)


def running_statistics(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


@torch.no_grad()
def track_statistics(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    """Update the running statistics as BatchNorm does, unless ``count`` is zero."""
    assert norm.num_batches_tracked is not None
    seen = count > 0
    norm.num_batches_tracked.add_(seen)
    cumulative = 1 / norm.num_batches_tracked.clamp(min=1)
    rate = seen * (cumulative if norm.momentum is None else norm.momentum)
    unbiased = variance * count / (count - 1).clamp(min=1)
    for running, measured in zip(running_statistics(norm), (mean, unbiased), strict=True):
        running.add_(rate * (measured - running))
