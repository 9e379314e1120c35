"""From queries to each one's best items, and the cosines below which they count as no match."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vireid._utils.arrays import as_labels, shared_codes
from vireid._utils.memory import block_size, empty, row_blocks, spans
from vireid._utils.precision import dot
from vireid.metrics.threshold import false_accepts_allowed, just_above
from vireid.rerank import PreparedGallery
from vireid.rerank.graph.search import Tile, best_of, best_of_groups
from vireid.search._items import CACHED_ELEMENTS, Items

ANY = "any"  # The modality of features that state none.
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
    """One kind of search."""

    items: Items
    bar: float | Tensor  # The least cosine that counts: one for all items, or one for each.
    prepared: PreparedGallery | None  # Orders the items, in place of their cosines.
    people: Tensor | None  # A number for each item's person, if each is to appear once.

    def matches(self, queries: Tensor, k: int) -> list[list[Match]]:
        items, people, tiles = self.items, self.people, self._tiles(queries)
        scores, rows = best_of(tiles, k) if people is None else best_of_groups(tiles, people, k)
        cosines, accepted = scores, scores.isfinite()
        if self.prepared:
            pairs = zip(rows, queries, strict=True)
            cosines = torch.cat([dot(query[None], items.features[own]) for own, query in pairs])
        cosines = cosines.clamp(-1, 1)
        if not self._bar_comes_first:
            accepted = cosines >= self.bar
        places = rows[accepted].cpu().numpy()
        names = np.full(places.shape, None)
        if items["identities"] is not None:
            names = np.where(items["unnamed"][places], names, items["identities"][places])
        paths = [path or None for path in items["paths"][places].tolist()]
        matches = map(Match, places.tolist(), cosines[accepted].tolist(), names.tolist(), paths)
        return [list(islice(matches, count)) for count in accepted.sum(dim=1).tolist()]

    @property
    def _bar_comes_first(self) -> bool:
        """Whether an item could be refused and one that ranks after it accepted."""
        return isinstance(self.bar, Tensor) or (self.prepared is not None and self.bar > -1)

    def _tiles(self, queries: Tensor) -> Iterator[Tile]:
        features, block = self.items.features, block_size(queries.device)
        refused = queries.new_full((), -torch.inf)
        height = block // len(features) if self.prepared else MOST_QUERIES_AT_ONCE
        if self.people is not None:  # Each query holds a key for each person, and small tiles suit.
            height, block = min(height, block // (int(self.people.max()) + 1)), block // 32
        for rows in spans(len(queries), height):
            part = queries[rows]
            width = len(features) if self.prepared else block // len(part)
            for columns in spans(len(features), width):
                out = empty(len(part), columns.stop - columns.start, part.device)
                scores = cosines = dot(part, features[columns], out)
                if self.prepared:
                    scores = self.prepared.distances(part).neg_()
                if self._bar_comes_first:
                    bar = self.bar[columns] if isinstance(self.bar, Tensor) else self.bar
                    for few in row_blocks(len(part), scores.shape[1], CACHED_ELEMENTS):
                        torch.where(cosines[few] >= bar, scores[few], refused, out=scores[few])
                yield Tile(rows, columns, scores)


def by_track(queries: Tensor, kinds: np.ndarray, tracks: Any) -> tuple[Tensor, np.ndarray]:
    """Each track's mean feature, which is shorter than its frames', and its modality."""
    labels = np.zeros(len(queries)) if tracks is True else as_labels("tracks", tracks, len(queries))
    _, firsts, codes = np.unique(labels, return_index=True, return_inverse=True)
    if (kinds != kinds[firsts][codes]).any():
        raise ValueError("tracks must each hold frames of one modality")
    places = torch.from_numpy(firsts.argsort().argsort()[codes]).to(queries.device)
    sums = queries.new_zeros(len(firsts), queries.shape[1]).index_add_(0, places, queries)
    return sums / places.bincount()[:, None], kinds[np.sort(firsts)]


class Calibration(NamedTuple):
    """The thresholds for queries of one modality, and how they did on the people who chose them.

    Attributes:
        thresholds: The least cosine that counts, for gallery items of each modality.
        false_accept_rate: The share of strangers' searches that matched anyone.
        true_accept_rate: The share of enrolled people's searches whose best match was accepted and
            right, or None if none of them is enrolled.
    """

    thresholds: dict[str, float]
    false_accept_rate: float
    true_accept_rate: float | None


def kinds_of(modalities: np.ndarray | None, length: int) -> np.ndarray:
    return np.full(length, ANY) if modalities is None else modalities


def calibrate(
    items: Items, queries: Tensor, identities: np.ndarray, rate: float
) -> tuple[dict[str, float], float]:
    """Thresholds that let in ``rate`` of the queries as strangers, and the share that they do.

    Cosines within a modality run higher than those across, so each modality of the gallery gets its
    own threshold, at the same rank among the strangers' best matches in it.
    """
    kinds = kinds_of(items["modalities"], len(items))
    names = np.unique(kinds).tolist()
    best = _best_wrong(items, queries, identities, [kinds == name for name in names])
    best = best[best.isfinite().any(1)]
    if (itself := int((best.amax(1) > 1 - 1e-6).sum())) > rate * len(best):
        raise ValueError(
            f"{itself} of these pictures are in the gallery under another name, so they are "
            "no strangers to it: use one name in both, or calibrate with other people"
        )
    if (count := len(np.unique(identities))) * rate < 1 - 1e-9:  # A person's pictures err alike.
        raise ValueError(
            f"a rate of {rate} takes {math.ceil(1 / rate)} people who were not trained on, "
            f"got {count}: add pictures of strangers, or raise the false accept rate"
        )
    allowed = false_accepts_allowed(rate, len(best))
    ranked, order = best.sort(dim=0, descending=True)
    # A stranger gets in once the thresholds pass their best rank in any modality.
    entry = order.argsort(dim=0).masked_fill(best.isinf(), len(best)).amin(1)
    refused = ranked[entry.sort().values[allowed]].clamp(min=-1)
    cosines = [just_above(*pair) for pair in zip(refused, ranked.T, strict=True)]
    accepted = (best >= best.new_tensor(cosines)).any(1)
    return dict(zip(names, cosines, strict=True)), int(accepted.sum()) / len(best)


def track_scale(
    items: Items, queries: Tensor, identities: np.ndarray, bars: dict[str, float], rate: float
) -> list[float]:
    """L, and the highest p at which tracks' means m / max(|m|, L)ᵖ let in under ``rate``.

    A plain mean's cosines are too low for single pictures' bars, and a unit one's too high. Each
    person's pictures play one track. L is their median length: they say nothing of shorter ones.
    """
    means, names = by_track(queries, identities, identities)
    kinds, lengths = kinds_of(items["modalities"], len(items)), means.norm(dim=1, keepdim=True)
    best = _best_wrong(items, means, names, [kinds == kind for kind in bars])
    is_track, powers = lengths[:, 0] < 1 - 1e-6, torch.linspace(0, 1, 21, device=means.device)
    lengths = lengths.clamp_min(shortest := lengths.median())
    get_in = (best / lengths ** powers[:, None, None] >= best.new_tensor([*bars.values()])).any(2)
    is_safe = get_in[:, is_track].sum(dim=1) + 1 <= rate * (is_track.sum() + 1)
    return [float(shortest), float((powers * is_safe).max())]


def _best_wrong(
    items: Items, queries: Tensor, identities: np.ndarray, groups: list[np.ndarray]
) -> Tensor:
    """(queries, groups): each query's best cosine with another person in each group of items."""
    device, shape = queries.device, (len(queries), len(items))
    codes = shared_codes("identities", identities, items["identities"], shape)
    ids = [torch.from_numpy(side).to(device) for side in codes]
    members = [torch.from_numpy(group).to(device) for group in groups]
    best = queries.new_full((len(groups), len(queries)), -torch.inf)
    for rows in row_blocks(len(items), len(queries)):
        cosines = dot(items.features[rows], queries)
        cosines.masked_fill_(ids[1][rows, None] == ids[0], -torch.inf)
        for row, member in zip(best, members, strict=True):
            if len(part := cosines[member[rows]]):
                torch.maximum(row, part.amax(0), out=row)
    return best.T
