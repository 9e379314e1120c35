"""Estimating, without labels, how many images an identity has.

Among strangers, the k-th best of n similarities lies near the k-th highest of n normal
quantiles, after Fisher's transform. Plotted against those quantiles, mean similarity by rank is
therefore a straight line, which falls more steeply only where identities run out of images.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vireid._cosine import dot

DEPTH = 64
RANKS = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, DEPTH)
# Look-alikes make the line somewhat steeper than a normal's slope of 1 at every rank.
STRANGER_SLOPE = 1.1
# A sharp drop has long shoulders, which would inflate the estimate.
PEAK_SHARE = 0.3
STANDARD_ERRORS = 3
LEAST_DROP = 0.03


class Drop(NamedTuple):
    """How far similarity falls beyond the strangers' line, in deviations, and at which rank."""

    height: float = 0.0
    rank: float = 1.0


def sample(features: Tensor, count: int = 128) -> Tensor:
    """The numbers of ``count`` rows, chosen by content so that the rows' order does not matter."""
    order = features[:, :: math.ceil(features.shape[1] / 16)].sum(dim=1).argsort(stable=True)
    count = min(count, len(order))
    return order[torch.arange(count, device=order.device) * len(order) // count]


def find_drop(scores: Tensor, rows: Tensor, candidates: Tensor, total: int, own: int) -> Drop:
    """Where the lists' ``scores`` fall away.

    ``rows`` and ``candidates`` are samples of both ends of the search, which ran over ``total``
    candidates. ``own`` is 1 if each list starts with its own item, and 0 if not.
    """
    ranks = sorted({min(rank, scores.shape[1] - own) for rank in RANKS if 3 * rank <= total})
    if len(ranks) < 2:
        return Drop()
    background = _fisher(dot(rows, candidates)).flatten().cpu().numpy()
    low, middle, high = np.sort(background)[np.arange(1, 4) * len(background) // 4].tolist()
    deviation = max((high - low) / 1.349, 1e-6)
    k = torch.tensor(ranks, dtype=torch.float64, device="cpu")
    levels = (_fisher(scores[:, own:]).mean(dim=0).cpu()[k.long() - 1] - middle) / deviation
    quantiles = -torch.special.ndtri((k - 0.375) / (total - own + 0.25))
    steepest = float((levels.diff() / quantiles.diff()).max())
    slope = max(STRANGER_SLOPE, 1 + PEAK_SHARE * (steepest - 1))
    slopes = slope * (1 + STANDARD_ERRORS / (len(scores) * k.diff()).sqrt())
    excess = (slopes * quantiles.diff() - levels.diff()).clamp_min(0)
    if excess.sum() < LEAST_DROP:
        # Identities may be larger than the lists, whose last entries are then no strangers.
        beyond = ranks[-1] >= DEPTH - own and levels[-1] > 1.5 * quantiles[-1]
        return Drop(1.0, DEPTH) if beyond else Drop()
    sizes = (k[:-1] * (k[1:] - 1)).sqrt() + own
    weights = excess * sizes.sqrt()  # Larger identities also fall in steps, camera by camera.
    return Drop(float(excess.sum()), float((weights * sizes).sum() / weights.sum()))


def _fisher(cosines: Tensor) -> Tensor:
    """Strangers' cosines crowd below 1 when few directions matter; this makes them normal."""
    return cosines.clamp(-0.99, 0.99).atanh()


def identity_size(within: Drop, across: Drop) -> float:
    """One side's images per identity, from its own lists and from the other side's into it."""
    if not across.height:
        return within.rank
    if within.rank > 2 * across.rank:  # The side's own clusters may be cameras or scenes.
        return 2 * across.rank
    total = within.height + across.height
    return (within.height * within.rank + across.height * across.rank) / total
