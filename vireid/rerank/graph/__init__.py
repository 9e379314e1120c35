"""The graph algebra that the re-rankers share. This file turns graphs into distances."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from vireid._utils.memory import column_spans, empty
from vireid._utils.precision import dot
from vireid.rerank.graph.search import Tile
from vireid.rerank.graph.sparse import Matrix


def graph_tiles(graph: Matrix) -> Iterator[Tile]:
    """A whole matrix, cut across its shorter side: that costs the fewest passes over edges."""
    height, width = graph.shape
    if width > height:
        yield from (tile.T for tile in graph_tiles(graph.T))
        return
    for span in column_spans(height + width, width, graph.device):
        yield Tile(slice(0, height), span, graph.dense_columns(span))


def tile_cosines(tile: Tile, query: Tensor, gallery: Tensor) -> Tensor:
    """The products of the features that ``tile`` covers, laid out in memory as it is."""
    left, right = query[tile.rows], gallery[tile.columns]
    return dot(left, right) if tile.values.is_contiguous() else dot(right, left).T


def blend(graph: Matrix, features: tuple[Tensor, Tensor], lam: float) -> Iterator[Tile]:
    """``1 - lam`` times the graph, plus ``lam`` times the products of the features."""
    for tile in graph_tiles(graph):
        tile.values.lerp_(tile_cosines(tile, *features), lam)
        yield tile


def as_distances(
    tiles: Iterable[Tile], query: Tensor, gallery: Tensor, origin: float = 1
) -> Tensor:
    """``origin`` minus the similarities in ``tiles``, as one matrix."""
    result = empty(len(query), len(gallery), query.device)
    for tile in tiles:
        torch.sub(origin, tile.values, out=result[tile.rows, tile.columns])
    return result
