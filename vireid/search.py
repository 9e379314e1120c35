"""A gallery of known people that grows, is saved, and answers searches."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import Array, unit_rows
from vireid._checks import check_count, check_type
from vireid._files import StrPath
from vireid._labels import check_same_kind
from vireid.features import FeatureSet, load_features
from vireid.rerank._core.search import best_of, tiles_across

__all__ = ["Gallery", "Match"]

LABELS = ("identities", "cameras", "modalities", "paths")


class Match(NamedTuple):
    """One answer to a search.

    Attributes:
        row: The item's place in the gallery, in the order of adding.
        similarity: Its cosine with the query.
        identity: Its identity, if the gallery has them.
        path: Its image file, if it has one.
    """

    row: int
    similarity: float
    identity: Any
    path: str | None


class Gallery:
    """Exact cosine search over features of one model.

    Args:
        model: The fingerprint that all features must carry. By default, that of the first ones
            added.
        device: Where the features are kept and searched; by default the CPU.

    Example:
        >>> from vireid.features import FeatureSet
        >>> gallery = Gallery()
        >>> gallery.add(FeatureSet([[1.0, 0.0], [0.0, 1.0]], ["ann", "bob"]))
        >>> gallery.save("gallery.npz")
        >>> gallery = Gallery.load("gallery.npz")
        >>> known, stranger = gallery.search([[0.8, 0.6], [-1, 0]], threshold=0.7)
        >>> [(match.identity, round(match.similarity, 2)) for match in known], stranger
        ([('ann', 0.8)], [])
    """

    def __init__(
        self, model: str | None = None, *, device: torch.device | str | None = None
    ) -> None:
        if not isinstance(model, str | None):
            raise TypeError(f"model must be a fingerprint string, got {type(model).__name__}")
        self.model = model
        self._store = torch.empty(0, 0, dtype=torch.float32, device=device or "cpu")
        self._size = 0
        self._labels: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return self._size

    def add(self, feature_set: FeatureSet) -> None:
        """Copy items in, in time proportional to their number. If it fails, nothing is added.

        Every addition must have the same label fields as the first, except that paths may be left
        out, as they are for pictures that were never files.
        """
        check_type("feature_set", feature_set, FeatureSet)
        rows = self._checked("feature_set", feature_set)
        labels = {name: getattr(feature_set, name) for name in LABELS}
        if labels["paths"] is None:
            labels["paths"] = np.full(len(rows), "")
        labels = {name: values for name, values in labels.items() if values is not None}
        if self._size and (differing := labels.keys() ^ self._labels.keys()):
            raise ValueError(
                f"this gallery's items have {list(self._labels)}, so feature_set must "
                f"{'not have' if min(differing) in labels else 'also have'} {min(differing)}"
            )
        for name, held in self._labels.items():
            check_same_kind(f"the gallery's and the new {name}", np.array(held[:1]), labels[name])
        self._append(rows)
        for name, values in labels.items():
            self._labels.setdefault(name, []).extend(values.tolist())
        self.model = feature_set.model

    def search(
        self, query: FeatureSet | Array, k: int = 10, *, threshold: float | None = None
    ) -> list[list[Match]]:
        """Each query's best matches, best first. An empty list means "no match".

        Queries do not affect one another, ties go to the earlier item, and memory stays bounded.

        Args:
            query: Q features. A bare (Q, D) array names no model, so only a gallery without one
                takes it.
            k: The most matches per query.
            threshold: The least cosine that counts, as from
                :func:`~vireid.metrics.choose_threshold`. Without one, even a stranger gets matches.
        """
        check_count("k", k)
        if threshold is not None and not -1 <= threshold <= 1.001:
            raise ValueError(f"threshold must be a cosine, from -1 to 1; got {threshold}")
        queries = self._checked("query", query)
        if not self._size:
            return [[] for _ in queries]
        best = best_of(tiles_across(queries, self._store[: self._size]), k)
        identities, paths = self._labels.get("identities"), self._labels["paths"]
        return [
            [
                Match(row, similarity, identities and identities[row], paths[row] or None)
                for similarity, row in zip(similarities, rows, strict=True)
                if threshold is None or similarity >= threshold
            ]
            for similarities, rows in zip(
                best.scores.clamp(-1, 1).tolist(), best.indices.tolist(), strict=True
            )
        ]

    def to_feature_set(self) -> FeatureSet:
        """A copy of the items, with features of unit length."""
        return self._view()[np.arange(self._size)]

    def save(self, path: StrPath) -> None:
        """Write the gallery as a :doc:`feature file </formats>`, atomically."""
        self._view().save(path)

    @classmethod
    def load(cls, path: StrPath, *, device: torch.device | str | None = None) -> "Gallery":
        """Open a saved gallery, or any other feature file as one."""
        gallery = cls(device=device)
        gallery.add(load_features(path))
        return gallery

    def _view(self) -> FeatureSet:
        if not self._size:
            raise ValueError("the gallery is empty")
        labels: dict[str, Any] = dict(self._labels)
        if not any(labels["paths"]):
            del labels["paths"]
        return FeatureSet(self._store[: self._size], model=self.model, **labels)

    def _checked(self, name: str, given: FeatureSet | Array) -> Tensor:
        features, model = (
            (given.features, given.model) if isinstance(given, FeatureSet) else (given, None)
        )
        if model != self.model and (self._size or self.model is not None):
            raise ValueError(
                f"this gallery holds features of model {self.model!r}, but {name} is of model "
                f"{model!r}; features of different models or preprocessing cannot be compared"
                + (". FeatureSet(features, model=...) names the model" if model is None else "")
            )
        rows = unit_rows(name, features)
        if self._size and rows.shape[1] != (width := self._store.shape[1]):
            raise ValueError(f"this gallery's features are {width} wide, got {rows.shape[1]}")
        return rows.to(self._store.device)

    @torch.inference_mode(False)  # A store made in inference mode could not be added to outside it.
    def _append(self, rows: Tensor) -> None:
        size = self._size + len(rows)
        if not self._size:  # The rows are already our own copy.
            self._store, self._size = rows, size
            return
        if size > len(self._store):
            store = self._store.new_empty(max(size, self._size * 3 // 2), rows.shape[1])
            store[: self._size] = self._store[: self._size]
            self._store = store
        self._store[self._size : size] = rows
        self._size = size
