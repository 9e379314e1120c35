"""Exact nearest neighbours, one tile of similarities at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vireid._arrays import Array, same_kind
from vireid._cosine import dot, spans
from vireid.rerank._blocks import block_size, empty, pair_dots


class TopK(NamedTuple):
    """Each query's best gallery items, closest first.

    Attributes:
        distances: ``(Q, k)`` float32.
        indices: ``(Q, k)`` int64 rows of the gallery.
    """

    distances: Any
    indices: Any


class Lists(NamedTuple):
    """Each row's best scores and their columns: best first, ties to the lower column."""

    scores: Tensor
    indices: Tensor

    def first(self, k: int) -> "Lists":
        return Lists(self.scores[:, :k], self.indices[:, :k])

    def shifted(self, offset: int) -> "Lists":
        return Lists(self.scores, self.indices + offset)

    def reordered(self, scores: Tensor) -> "Lists":
        """The same candidates, ranked by new scores."""
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        return Lists(scores, self.indices.gather(1, order))

    def products(self, rows: Tensor, candidates: Tensor) -> Tensor:
        """The product of each row's features with those of the candidates in its list."""
        owners = torch.arange(len(rows), device=rows.device).repeat_interleave(
            self.indices.shape[1]
        )
        return pair_dots(rows, owners, candidates, self.indices.flatten()).view(self.indices.shape)

    def as_top_k(self, query: Array) -> TopK:
        return TopK(same_kind(1 - self.scores, query), same_kind(self.indices.contiguous(), query))

    @property
    def weights(self) -> Tensor:
        """The similarities clipped at zero; an item's own is 1."""
        return self.scores.clamp(0, 1)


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
    return Lists(scores, indices).reordered(scores).first(k)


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
        return Lists(*map(torch.cat, zip(*self.found.values(), strict=True)))


def best_of(tiles: Iterable[Tile], k: int) -> Lists:
    best = Best(k)
    for tile in tiles:
        best.add(tile)
    return best.lists()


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


def search_across(
    left: Tensor, right: Tensor, forward_k: int, backward_k: int
) -> tuple[Lists, Lists, Tensor | None]:
    """The nearest each way, and all the similarities if they came in one tile."""
    forward, backward = Best(forward_k), Best(backward_k)
    for tile in tiles_across(left, right):
        forward.add(tile)
        backward.add(tile.T)
    whole = tile.values if tile.values.shape == (len(left), len(right)) else None
    return forward.lists(), backward.lists(), whole


def _tile_spans(items: Tensor) -> list[slice]:
    return list(spans(len(items), math.isqrt(block_size(items.device))))


def _tile(left: Tensor, right: Tensor, rows: slice, columns: slice) -> Tile:
    out = empty(rows.stop - rows.start, columns.stop - columns.start, left.device)
    return Tile(rows, columns, dot(left[rows], right[columns], out))


def _gram(items: Tensor) -> Tensor:
    """All similarities among ``items``, for little over half the products."""
    tile = empty(len(items), len(items), items.device)
    for strip in spans(len(items), 256 if items.is_cpu else 4096):
        part = dot(items[strip.start :], items[strip])
        tile[strip.start :, strip] = part
        tile[strip, strip.stop :] = part[strip.stop - strip.start :].T
    return tile
