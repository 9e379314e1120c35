"""From queries to each one's best items."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import as_labels
from vireid._cosine import dot, row_blocks, spans
from vireid.rerank import PreparedGallery
from vireid.rerank._core.blocks import block_size, empty
from vireid.rerank._core.search import Tile, best_of
from vireid.search._items import CACHED_ELEMENTS, Items

MOST_QUERIES_AT_ONCE = 1024


class Match(NamedTuple):
    """One answer to a search.

    Attributes:
        row: The item's place in the gallery, in the order of adding. A removal renumbers the rest.
        similarity: Its cosine with the query.
        identity: Its identity, or None if it has no name yet.
        path: Its image file, if it has one.
    """

    row: int
    similarity: float
    identity: Any
    path: str | None


class Matcher(NamedTuple):
    """One kind of search.

    Attributes:
        items: What is searched.
        bar: The least cosine that counts: one for all items, or one for each.
        prepared: Orders the items, in place of their cosines.
    """

    items: Items
    bar: float | Tensor
    prepared: PreparedGallery | None

    def matches(self, queries: Tensor, k: int, per_person: bool) -> list[list[Match]]:
        # One person's items may fill the list, so look deeper until it holds enough people.
        depth, answers = k * 16 if per_person else k, {}
        pending = list(range(len(queries)))
        while pending:
            for row, matches in zip(pending, self._best(queries[pending], depth), strict=True):
                kept = _one_each(matches) if per_person else matches
                if len(kept) >= k or len(matches) < depth:
                    answers[row] = kept[:k]
            pending, depth = [row for row in pending if row not in answers], 8 * depth
        return [answers[row] for row in range(len(queries))]

    def _best(self, queries: Tensor, k: int) -> list[list[Match]]:
        items, (scores, rows) = self.items, best_of(self._tiles(queries), k)
        cosines, accepted = scores, scores.isfinite()
        if self.prepared:
            pairs = zip(rows, queries, strict=True)
            cosines = torch.cat([dot(query[None], items.features[own]) for own, query in pairs])
        cosines = cosines.clamp(-1, 1)
        if not self._masks:
            accepted = cosines >= self.bar
        places = rows.cpu().numpy()
        names = np.full(places.shape, None)
        if items["identities"] is not None:
            names = np.where(items["unnamed"][places], names, items["identities"][places])
        columns = (c.tolist() for c in (accepted, places, cosines, names, items["paths"][places]))
        return [
            [
                Match(row, cosine, name, path or None)
                for is_in, row, cosine, name, path in zip(*one, strict=True)
                if is_in
            ]
            for one in zip(*columns, strict=True)
        ]

    @property
    def _masks(self) -> bool:
        """Whether an item could be refused and a later one accepted, so the bar must come first."""
        return isinstance(self.bar, Tensor) or (self.prepared is not None and self.bar > -1)

    def _tiles(self, queries: Tensor) -> Iterator[Tile]:
        features, block = self.items.features, block_size(queries.device)
        refused = queries.new_full((), -torch.inf)
        height = block // len(features) if self.prepared else MOST_QUERIES_AT_ONCE
        for rows in spans(len(queries), height):
            part = queries[rows]
            for columns in spans(
                len(features), len(features) if self.prepared else block // len(part)
            ):
                out = empty(len(part), columns.stop - columns.start, part.device)
                scores = cosines = dot(part, features[columns], out)
                if self.prepared:
                    scores = self.prepared.distances(part).neg_()
                if self._masks:
                    bar = self.bar[columns] if isinstance(self.bar, Tensor) else self.bar
                    for some in row_blocks(len(part), scores.shape[1], CACHED_ELEMENTS):
                        torch.where(cosines[some] >= bar, scores[some], refused, out=scores[some])
                yield Tile(rows, columns, scores)


def by_track(queries: Tensor, kinds: np.ndarray, tracks: Any) -> tuple[Tensor, np.ndarray]:
    """Each track's mean feature and its modality.

    The mean is not scaled back to unit length. That would raise strangers' cosines above those of
    the single pictures on which the thresholds were chosen.
    """
    labels = np.zeros(len(queries)) if tracks is True else as_labels("tracks", tracks, len(queries))
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    if (kinds != kinds[firsts][codes]).any():
        raise ValueError("tracks must each hold frames of one modality")
    places = torch.from_numpy(firsts.argsort().argsort()[codes]).to(queries.device)
    sums = queries.new_zeros(len(firsts), queries.shape[1]).index_add_(0, places, queries)
    return sums / places.bincount()[:, None], kinds[np.sort(firsts)]


def _one_each(matches: list[Match]) -> list[Match]:
    """Each person's first match. An item with no name is a person of its own."""
    firsts: dict[Any, Match] = {}
    for match in matches:
        firsts.setdefault((match.row,) if match.identity is None else match.identity, match)
    return list(firsts.values())
