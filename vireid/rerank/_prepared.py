"""Re-ranking for queries that arrive one at a time."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from vireid._arrays import Array, same_kind, unit_rows
from vireid._cosine import dot, spans
from vireid.rerank._blocks import block_size
from vireid.rerank._centring import Groups, centre_, normalize_
from vireid.rerank._inputs import camera_codes, check_counts, check_result_fits, matching_rows
from vireid.rerank._result import distances
from vireid.rerank._search import Tile, TopK, best_of
from vireid.rerank._side import Side
from vireid.rerank._sizes import DEPTH
from vireid.rerank._stages import averaging, filter_

UNFILTERED_SHARE = 0.1
COMPANION_BONUS = 0.2
# Fewer clusters than this are more likely to be cameras or scenes than people.
FEWEST_IDENTITIES = 8


class PreparedGallery:
    r"""A gallery that is re-ranked once and then answers each query on its own.

    This goes beyond the paper. Preparation centres the gallery and applies HHCR's homogeneous
    filter to it, with widths chosen from the data, giving features :math:`Y`. A query :math:`x`,
    less the gallery's mean, then costs one product. With :math:`b` its best match and
    :math:`w_{bg}` the similarity of :math:`g` to :math:`b` if it is among the neighbours likely to
    show the same person, and 0 if not,

    .. math:: d_g = 1 - x \cdot Y_g - 0.2\, w_{bg}.

    Args:
        gallery: ``(G, D)`` features. They are copied, and stay on their device.
        gallery_cameras: ``(G,)`` numbers or strings, if known.

    Attributes:
        images_per_identity: The estimate from which the widths follow.

    Example:
        >>> from vireid.rerank import PreparedGallery
        >>> prepared = PreparedGallery([[0.0, 1.0], [-1.0, 0.0], [1.0, 0.0]])
        >>> prepared.topk([[1.0, 0.1]], 2).indices
        array([[2, 0]])
        >>> prepared.distances([[1.0, 0.1]]).shape
        (1, 3)
    """

    def __init__(self, gallery: Array, *, gallery_cameras: Any = None) -> None:
        features = unit_rows("gallery", gallery)
        side = Side(features, camera_codes("gallery_cameras", gallery_cameras, features), DEPTH)
        groups = Groups.of(features, side.cameras)
        self._mean = groups.mean * groups.substantial
        if groups.substantial:
            centre_(features, groups.offsets(groups)[1], side.cameras)
        size = side.drop.rank if side.drop.rank * FEWEST_IDENTITIES <= len(side) else 1.0
        width = round(0.9 * size)
        filtered = filter_(features.clone(), averaging(side.lists, width, math.ceil(0.4 * width)))
        self._features = normalize_(filtered).lerp_(features, UNFILTERED_SHARE)
        companions = side.lists.first(round(size))
        self._companions = companions.indices.clone()
        self._bonuses = COMPANION_BONUS * companions.weights
        self.images_per_identity = round(size, 1)

    def __len__(self) -> int:
        return len(self._features)

    def distances(self, query: Array) -> Any:
        """``(Q, G)`` float32 distances for ``(Q, D)`` queries, of the same kind as ``query``."""
        queries = self._centred(query)
        check_result_fits(len(queries), len(self), queries.device)
        return same_kind(distances(self._tiles(queries), queries, self._features), query)

    def topk(self, query: Array, k: int) -> TopK:
        """The ``k`` smallest of each query's :meth:`distances`, and their gallery rows."""
        check_counts(k=k)
        return best_of(self._tiles(self._centred(query)), int(k)).as_top_k(query)

    def _centred(self, query: Array) -> Tensor:
        return normalize_(matching_rows("query", query, "the gallery", self._features) - self._mean)

    def _tiles(self, queries: Tensor) -> Iterator[Tile]:
        for rows in spans(len(queries), block_size(queries.device) // len(self)):
            scores = dot(queries[rows], self._features)
            best = scores.max(dim=1).indices
            scores.scatter_add_(1, self._companions[best], self._bonuses[best])
            yield Tile(rows, slice(0, len(self)), scores)
