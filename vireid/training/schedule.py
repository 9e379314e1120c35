"""The learning-rate schedule of both papers."""

from collections.abc import Sequence

from vireid._checks import check_count


def rate_factor(epoch: int, warmup: int = 10, milestones: Sequence[int] = (40, 60)) -> float:
    """The learning rates' multiplier: a linear warm-up, then a tenth at each milestone.

    Args:
        epoch: Zero-based.
        warmup: Epochs of warm-up; epoch ``e`` gets ``(e + 1) / warmup``.
        milestones: The first epoch of each lower rate. The defaults are ScRL's.

    Example:
        >>> [round(rate_factor(epoch), 2) for epoch in (0, 9, 39, 40, 60)]
        [0.1, 1.0, 1.0, 0.1, 0.01]
    """
    check_count("epoch", epoch, minimum=0)
    check_count("warmup", warmup, minimum=0)
    passed = sum(epoch >= milestone for milestone in milestones)
    return min(1.0, (epoch + 1) / max(1, warmup)) * 0.1**passed
