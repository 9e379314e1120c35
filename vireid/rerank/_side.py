"""One side's own neighbours, which do not depend on the other side."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from vireid.rerank._centring import normalize_
from vireid.rerank._search import Lists, best_of, search_within, tiles_across
from vireid.rerank._sizes import Drop, find_drop, sample

HUB_PENALTY = 0.6
# A shortlist drawn from some of the coordinates pays only for many, wide features.
SHORTLIST_ROWS = 2048
SHORTLIST_WIDTH = 256
SHORTLIST_LOSS = 0.005


@dataclass(frozen=True, eq=False)
class Side:
    """The queries or the gallery. Searches run on first use, so after any centring."""

    features: Tensor
    cameras: Tensor
    depth: int

    def __len__(self) -> int:
        return len(self.features)

    @cached_property
    def exact_lists(self) -> Lists:
        return search_within(self.features, self.depth)

    @cached_property
    def probe_rows(self) -> Tensor:
        return sample(self.features)

    @cached_property
    def probes(self) -> Tensor:
        return self.features[self.probe_rows]

    @cached_property
    def mean(self) -> Tensor:
        return self.features.mean(dim=0)

    @property
    def drop(self) -> Drop:
        return self._neighbours[1]

    @cached_property
    def closeness(self) -> Tensor:
        return closeness(self._neighbours[0], self.drop.rank, own=1)

    @cached_property
    def lists(self) -> Lists:
        """The lists that the adapted method uses."""
        return without_hubs(self._neighbours[0], self.closeness)

    @cached_property
    def _neighbours(self) -> tuple[Lists, Drop]:
        return self._shortlisted() or (self.exact_lists, self._drop(self.exact_lists))

    def _drop(self, lists: Lists) -> Drop:
        return find_drop(lists.scores, self.probes, self.probes, len(self), own=1)

    def _shortlisted(self) -> tuple[Lists, Drop] | None:
        """Lists found with a fraction of the coordinates, if that loses the probes nothing."""
        strides = [n for n in (8, 4) if self.features.shape[1] >= n * SHORTLIST_WIDTH]
        if len(self) < SHORTLIST_ROWS or not strides:
            return None
        exact = best_of(tiles_across(self.probes, self.features), self.depth)
        drop = self._drop(exact)
        used = slice(1, max(3, math.ceil(0.8 * drop.rank)))
        for stride in strides:
            narrow = normalize_(self.features[:, ::stride].contiguous())
            trial = best_of(tiles_across(self.probes[:, ::stride].contiguous(), narrow), self.depth)
            trial = trial.reordered(trial.products(self.probes, self.features))
            if trial.scores[:, used].mean() >= (1 - SHORTLIST_LOSS) * exact.scores[:, used].mean():
                lists = search_within(narrow, self.depth)
                scores = lists.products(self.features, self.features)
                scores[:, 0] = math.inf
                return lists.reordered(scores), drop
        return None


def closeness(lists: Lists, size: float, own: int = 0) -> Tensor:
    """Each row's mean similarity to its likely matches, skipping its ``own`` entry."""
    return lists.scores[:, own : own + math.ceil(size)].mean(dim=1).nan_to_num()


def without_hubs(lists: Lists, candidate_closeness: Tensor) -> Lists:
    """Mark down the candidates that are close to everything."""
    penalties = HUB_PENALTY * (candidate_closeness - candidate_closeness.mean())
    return lists.reordered(lists.scores - penalties[lists.indices])
