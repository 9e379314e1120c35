"""Exact nearest neighbours, one tile of similarities at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vireid._utils.arrays import Array, same_kind
from vireid._utils.memory import block_size, empty, row_blocks, spans
from vireid._utils.precision import dot

# Rows shorter than this many times k are quicker to search whole than in groups.
FEWEST_GROUPED = 16
# By device, the most scores that are simply sorted. A sort does more arithmetic than a search, but
# it is one operator, and it settles ties without making the host wait for the device.
MOST_SORTED = {"cuda": 2**21}


class TopK(NamedTuple):
    """``(Q, k)`` float32 ``distances`` and int64 gallery ``indices``, the closest first."""

    distances: Any
    indices: Any


class Lists(NamedTuple):
    """Each row's best scores and their columns: best first, ties to the lower column."""

    scores: Tensor
    indices: Tensor

    def first(self, k: int) -> "Lists":
        return Lists(self.scores[:, :k], self.indices[:, :k])

    def shifted(self, offset: int) -> "Lists":
        return Lists(self.scores, self.indices + offset) if offset else self

    def as_top_k(self, query: Array) -> TopK:
        return TopK(same_kind(1 - self.scores, query), same_kind(self.indices.contiguous(), query))


class Tile(NamedTuple):
    """Part of a matrix that is too large to hold."""

    rows: slice
    columns: slice
    values: Tensor

    @property
    def T(self) -> "Tile":
        return Tile(self.columns, self.rows, self.values.T)


def merge(lower: Lists, higher: Lists, k: int) -> Lists:
    """The best ``k`` of two lists for the same rows; ``lower`` wins ties."""
    scores, indices = (torch.cat(pair, dim=1) for pair in zip(lower, higher, strict=True))
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return Lists(scores, indices.gather(1, order)).first(k)


def top(scores: Tensor, k: int) -> Lists:
    """The best ``k`` of each row, or all of it if it is shorter."""
    if scores.numel() <= MOST_SORTED.get(scores.device.type, 0):
        # Adding zero turns -0.0 into 0.0, which a radix sort may tell apart.
        return Lists(*(scores + 0.0).sort(dim=1, descending=True, stable=True)).first(k)
    values, indices = _top_in_any_tie_order(scores, min(k + 1, scores.shape[1]))
    tied = (values[:, 1:] == values[:, :-1]).any(dim=1).nonzero()[:, 0]
    for part in spans(len(tied), block_size(scores.device) // (16 * scores.shape[1])):
        indices[tied[part]] = untied(scores[tied[part]]).topk(indices.shape[1]).indices
    return Lists(values, indices).first(k)


def untied(scores: Tensor, first_column: int = 0) -> Tensor:
    """Integers that order as the scores do, with ties to the lower column. topk has no such rule.

    The high half is the score's bits, flipped if negative, and the column is taken from that.
    """
    bits = (scores + 0.0).view(torch.int32)
    columns = torch.arange(first_column, first_column + scores.shape[1], device=scores.device)
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits).long().mul_(2**32).sub_(columns)


def _top_in_any_tie_order(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k lie in the k groups with the highest maxima, and maxima are cheap."""
    height, width = scores.shape
    if width < FEWEST_GROUPED * k:
        return scores.topk(k)
    size = math.isqrt(width // k)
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


class Best:
    """Each row's best ``k`` so far. Rows, and each row's columns, must arrive in order."""

    def __init__(self, k: int) -> None:
        self.k = k
        self.found: dict[int, Lists] = {}

    def add(self, tile: Tile) -> None:
        lists = top(tile.values, self.k).shifted(tile.columns.start)
        if tile.rows.start in self.found:
            lists = merge(self.found[tile.rows.start], lists, self.k)
        self.found[tile.rows.start] = lists

    def lists(self) -> Lists:
        parts = list(self.found.values())
        return Lists(*map(torch.cat, zip(*parts, strict=True))) if parts[1:] else parts[0]


def best_of(tiles: Iterable[Tile], k: int) -> Lists:
    best = Best(k)
    for tile in tiles:
        best.add(tile)
    return best.lists()


def best_of_groups(tiles: Iterable[Tile], groups: Tensor, k: int) -> Lists:
    """:func:`best_of`, with only the best column of each group. Groups count from 0."""
    count, parts = int(groups.max()) + 1, []
    for rows, own in groupby(tiles, lambda tile: tile.rows):
        keys = groups.new_full((rows.stop - rows.start, count), torch.iinfo(torch.long).min)
        for _, columns, values in own:
            members = groups[columns].expand_as(values)
            keys.scatter_reduce_(1, members, untied(values, columns.start), "amax")
        parts.append(keys.topk(min(k, count)).values)
    indices = -(keys := torch.cat(parts)) & 0xFFFFFFFF  # These three lines undo `untied`.
    bits = ((keys + indices) >> 32).int()
    return Lists((bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(torch.float32), indices)


def tiles_across(left: Tensor, right: Tensor) -> Iterator[Tile]:
    """The similarities between two sets."""
    for rows in _tile_spans(left):
        for columns in _tile_spans(right):
            yield _tile(left, right, rows, columns)


def tiles_within(items: Tensor) -> Iterator[Tile]:
    """The similarities within a set, each computed once. An item's own is infinite."""
    parts = _tile_spans(items)
    for i, rows in enumerate(parts):
        yield Tile(rows, rows, _gram(items[rows]).fill_diagonal_(math.inf))
        for columns in parts[i + 1 :]:
            tile = _tile(items, items, rows, columns)
            yield from (tile, tile.T)


def search_within(items: Tensor, k: int) -> Lists:
    """Each item's ``k`` nearest items, led by itself."""
    return best_of(tiles_within(items), k)


def search_across(left: Tensor, right: Tensor, k: int) -> tuple[Lists, Lists]:
    """Each row's ``k`` nearest in the other set, both ways, from one product."""
    forward, backward = Best(k), Best(k)
    for tile in tiles_across(left, right):
        forward.add(tile)
        backward.add(tile.T)
    return forward.lists(), backward.lists()


def along_rows(reduce: Callable[[Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """What ``reduce`` makes of each row of the similarities between two sets."""
    blocks = row_blocks(len(left), len(right), block_size(left.device))
    return torch.cat([reduce(left[block] @ right.T) for block in blocks])


def return_ranks(lists: Tensor) -> Tensor:
    """For each neighbour in ``lists``, its rank for the item, or the lists' length if none."""
    count, length = lists.shape
    items = torch.arange(count, device=lists.device)[:, None]
    neighbours, ranks = lists.sort(dim=1)
    edges, returns = (items * count + neighbours).flatten(), lists * count + items
    places = torch.searchsorted(edges, returns).clamp_max(len(edges) - 1)
    return ranks.flatten()[places].where(edges[places] == returns, length)


def _tile_spans(items: Tensor) -> list[slice]:
    return list(spans(len(items), math.isqrt(block_size(items.device))))


def _tile(left: Tensor, right: Tensor, rows: slice, columns: slice) -> Tile:
    out = empty(rows.stop - rows.start, columns.stop - columns.start, left.device)
    return Tile(rows, columns, dot(left[rows], right[columns], out))


def _gram(items: Tensor) -> Tensor:
    """All similarities among ``items``, for little over half the products."""
    tile = empty(len(items), len(items), items.device)
    if items.shape[1] <= 256 or not items.is_cpu:  # There, mirroring half would save no time.
        return dot(items, items, tile)
    for strip in spans(len(items), 256):
        part = dot(items[strip.start :], items[strip])
        tile[strip.start :, strip] = part
        tile[strip, strip.stop :] = part[strip.stop - strip.start :].T
    return tile
