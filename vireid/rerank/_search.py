"""Exact nearest neighbours, one tile of similarities at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from vireid.rerank._blocks import block_size, dot, empty, spans


class Lists(NamedTuple):
    """Each row's best scores and their columns: best first, ties to the lower column."""

    scores: Tensor
    indices: Tensor

    def first(self, k: int) -> "Lists":
        return Lists(self.scores[:, :k], self.indices[:, :k])

    def shifted(self, offset: int) -> "Lists":
        return Lists(self.scores, self.indices + offset)


def stack(parts: list[Lists]) -> Lists:
    """The rows of all ``parts``."""
    return Lists(*map(torch.cat, zip(*parts, strict=True)))


def merge(lower: Lists | None, higher: Lists, k: int) -> Lists:
    """The best ``k`` of two lists for the same rows; ``lower`` wins ties."""
    if lower is None:
        return higher
    scores, indices = (torch.cat(pair, dim=1) for pair in zip(lower, higher, strict=True))
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return Lists(scores[:, :k], indices.gather(1, order[:, :k]))


def top(scores: Tensor, k: int) -> Lists:
    """The best ``k`` of each row, or all of it if it is shorter."""
    values, indices = _top_in_any_tie_order(scores, min(k + 1, scores.shape[1]))
    tied = (values[:, 1:] == values[:, :-1]).any(dim=1).nonzero()[:, 0]
    columns = torch.arange(scores.shape[1], device=scores.device)
    for part in spans(len(tied), block_size(scores.device) // (16 * len(columns))):
        # Integers that order as the floats do, with the column in their low bits.
        bits = (scores[tied[part]] + 0.0).view(torch.int32)
        keys = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32) - columns
        indices[tied[part]] = keys.topk(indices.shape[1]).indices
    return Lists(values, indices).first(k)


def _top_in_any_tie_order(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k lie in the k groups with the highest maxima, and maxima are cheap."""
    height, width = scores.shape
    size = math.isqrt(width // k)
    if size < 3:
        return scores.topk(k)
    groups = width // size
    columns = torch.arange(width, device=scores.device)
    maxima = scores[:, : size * groups].unflatten(1, (size, groups))
    if scores.stride(0) == 1:  # A transposed tile: reduce it in the order of its memory.
        maxima = maxima.permute(1, 2, 0).amax(dim=0).T.contiguous()
    else:
        maxima = maxima.amax(dim=1)
    best = maxima.topk(k, sorted=False).indices
    members = (best[:, None] + columns[: size * groups : groups, None]).flatten(1)
    candidates = torch.cat([members, columns[size * groups :].expand(height, -1)], dim=1)
    values, places = scores.gather(1, candidates).topk(k)
    return values, candidates.gather(1, places)


def _tile_spans(items: Tensor) -> list[slice]:
    return list(spans(len(items), math.isqrt(block_size(items.device))))


def _gram(items: Tensor) -> Tensor:
    """All similarities among ``items``, for little over half the products."""
    tile = empty(len(items), len(items), items.device)
    for strip in spans(len(items), 256 if items.is_cpu else 4096):
        part = dot(items[strip.start :], items[strip])
        tile[strip.start :, strip] = part
        tile[strip, strip.stop :] = part[strip.stop - strip.start :].T
    return tile


def _tile(left: Tensor, right: Tensor) -> Tensor:
    return dot(left, right, empty(len(left), len(right), left.device))


def search_within(items: Tensor, k: int) -> Lists:
    """Each item's ``k`` nearest items. It leads its own list, with an infinite score."""
    parts = _tile_spans(items)
    found: dict[int, Lists] = {}
    for i, rows in enumerate(parts):
        own = top(_gram(items[rows]).fill_diagonal_(math.inf), k)
        found[i] = merge(found.get(i), own.shifted(rows.start), k)
        for j, columns in enumerate(parts[i + 1 :], i + 1):
            tile = _tile(items[rows], items[columns])
            found[i] = merge(found[i], top(tile, k).shifted(columns.start), k)
            found[j] = merge(found.get(j), top(tile.T, k).shifted(rows.start), k)
    return stack(list(found.values()))


def search_across(left: Tensor, right: Tensor, k: int) -> tuple[Lists, Lists]:
    """The ``k`` nearest of ``right`` for each of ``left``, and the reverse."""
    forward: dict[int, Lists] = {}
    backward: dict[int, Lists] = {}
    for i, rows in enumerate(_tile_spans(left)):
        for j, columns in enumerate(_tile_spans(right)):
            tile = _tile(left[rows], right[columns])
            forward[i] = merge(forward.get(i), top(tile, k).shifted(columns.start), k)
            backward[j] = merge(backward.get(j), top(tile.T, k).shifted(rows.start), k)
    return stack(list(forward.values())), stack(list(backward.values()))
