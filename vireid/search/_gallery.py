"""The gallery."""

import glob
import hashlib
from collections.abc import Sized
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import Array, as_labels, unit_rows
from vireid._checks import check_choice, check_count, check_type
from vireid._files import StrPath, stamp_of
from vireid._labels import check_same_kind
from vireid.features import FeatureSet, load_features
from vireid.rerank import PreparedGallery
from vireid.search._duplicates import duplicates, outdated, sketches
from vireid.search._items import Items, Paths, own_unit_rows
from vireid.search._matching import Match, Matcher, by_track
from vireid.search._threshold import ANY, Calibration, calibrate, modalities_of

MOST_RERANKED = 200_000  # Preparing compares every pair of items.


class Gallery:
    """Exact cosine search over features of one model.

    Several threads may search at once, but not while another changes the gallery.

    Args:
        model: The fingerprint that all features must carry. By default, that of the first ones
            added.
        device: Where the features are kept and searched; by default the CPU.

    Example:
        >>> from vireid.features import FeatureSet
        >>> gallery = Gallery()
        >>> gallery.add(FeatureSet([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]], ["ann", "bob", "cy"]))
        >>> gallery.remove("cy")
        1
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
        self._items = Items(device or "cpu")
        # None until calibrated, and empty once a change has outdated the calibration.
        self._thresholds: dict[str, dict[str, float]] | None = None
        self._prepared: PreparedGallery | None = None
        self._stamps: dict[Path, Any] = {}
        self._test_set: Path | None = None

    def __len__(self) -> int:
        return len(self._items)

    def add(self, feature_set: FeatureSet) -> None:
        """Copy items in. If it fails, nothing is added.

        A picture that is already there under the same name, or under none, is not added again, but
        gets the name. Items need no identities or paths; cameras and modalities must be given for
        all items or for none.
        """
        self._enrol(feature_set, sync=False)

    def sync(self, feature_set: FeatureSet) -> None:
        """Enrol these items in place of those of the last call. Items from :meth:`add` stay.

        It keeps a gallery in step with a folder or a table, whoever has left or been renamed.
        An item that comes again as it was is left alone, and keeps a name given in the meantime.
        """
        self._enrol(feature_set, sync=True)

    def remove(
        self,
        identity: Any = None,
        *,
        paths: Paths | None = None,
        rows: Any = None,
        missing_ok: bool = False,
    ) -> int:
        """Forget items, and return how many. After :meth:`save`, the file holds nothing of them.

        Args:
            identity: A person, all of whose items go.
            paths: Or else picture files, or folders of them.
            rows: Or else rows, as in :class:`Match`, or a mask of them.
            missing_ok: Accept that no item matches. Otherwise a mistyped name is an error.
        """
        if (gone := self._select(identity, paths, rows, missing_ok)).any():
            self._items.remove(gone)
            self._changed()
        return int(gone.sum())

    def name(self, identity: Any, *, paths: Paths | None = None, rows: Any = None) -> int:
        """Give items an identity, or another one, and return how many.

        Args:
            identity: The name.
            paths: Picture files, or folders of them.
            rows: Or else rows, as in :class:`Match`, or a mask of them.
        """
        chosen, label = self._select(None, paths, rows, False), as_labels("identity", [identity], 1)
        if self._items["identities"] is not None:
            check_same_kind("the gallery's identities and this", self._items["identities"], label)
        self._items.set("identities", np.flatnonzero(chosen), label)
        self._items["unnamed"][chosen] = False
        self._changed()
        return int(chosen.sum())

    def calibrate(self, people: FeatureSet, false_accept_rate: float) -> dict[str, Calibration]:
        """Choose the thresholds at which that share of strangers' searches match anyone.

        :meth:`search` then applies them, and :meth:`save` stores them. They belong to these very
        items: after any change, a search is refused until you calibrate again.

        Args:
            people: Pictures like the queries to come, in each modality that will search. Each plays
                a stranger, with its own identity taken out of the gallery, so enrolled people serve
                too, if they are named. Those whom the model trained on are left out. The rate is
                only as exact as their number allows; see :doc:`/gallery`.
            false_accept_rate: A fraction between 0 and 1.

        Returns:
            The result for each modality of ``people``, or under ``"any"`` if they state none.
        """
        check_type("people", people, FeatureSet)
        if not 0 < false_accept_rate < 1:
            raise ValueError(f"false_accept_rate must be between 0 and 1, got {false_accept_rate}")
        people = people if people.trained is None else people[~people.trained]
        if not len(people) or not len(self):
            raise ValueError(
                "calibrating needs a gallery, and people whom the model did not train on; "
                f"got {len(self)} items and {len(people)} such pictures"
            )
        kinds, found = modalities_of(people.modalities, len(people)), {}
        for kind in np.unique(kinds).tolist():
            own = people[kinds == kind]
            queries = self._queries("people", own)
            found[kind] = own, calibrate(self._items, queries, own.identities, false_accept_rate)
        self._thresholds = {kind: result[0] for kind, (_, result) in found.items()}
        return {
            kind: Calibration(*result, self._true_accept_rate(own))
            for kind, (own, result) in found.items()
        }

    def search(
        self,
        query: FeatureSet | Array,
        k: int = 10,
        *,
        threshold: float | None = None,
        per: Literal["picture", "person"] = "picture",
        tracks: Any = None,
        rerank: bool = False,
    ) -> list[list[Match]]:
        """Each query's best matches, best first. An empty list means "no match".

        Queries do not affect one another, ties go to the earlier item, and memory stays bounded.

        Args:
            query: Q features. A bare (Q, D) array names no model, so only a gallery without one
                takes it.
            k: The most matches per query.
            threshold: The least cosine that counts, in place of those from :meth:`calibrate`; −1
                accepts everything. With neither, even a stranger gets matches.
            per: With ``"person"``, each person appears once, by their best item.
            tracks: True if the queries are frames of one track, or a label for each frame. There is
                then one answer for each track, in the order of their first frames, by its frames'
                mean cosine.
            rerank: Order the accepted items with :class:`~vireid.rerank.PreparedGallery`, which is
                prepared again at the first such search after a change. Up to 200,000 items.
        """
        check_count("k", k)
        check_choice("per", per, ("picture", "person"))
        if threshold is not None and not -1 <= threshold <= 1.001:
            raise ValueError(f"threshold must be a cosine, from -1 to 1; got {threshold}")
        if isinstance(query, Sized) and not len(query):
            return []
        queries = self._queries("query", query)
        kinds = modalities_of(getattr(query, "modalities", None), len(queries))
        if tracks is not None and tracks is not False:
            queries, kinds = by_track(queries, kinds, tracks)
        answers: list[list[Match]] = [[] for _ in kinds]
        groups = kinds if threshold is None and self._thresholds else np.zeros(len(kinds), "U1")
        for kind in np.unique(groups).tolist() if len(self) else ():
            rows = np.flatnonzero(groups == kind)
            bar = self._bar(kind) if threshold is None else threshold
            matcher = Matcher(self._items, bar, self._prepare() if rerank else None)
            found = matcher.matches(queries[rows], k, per == "person")
            for row, matches in zip(rows, found, strict=True):
                answers[row] = matches
        return answers

    def to_feature_set(self) -> FeatureSet:
        """A copy of the items, with features of unit length."""
        return self._view()[np.arange(len(self))]

    def save(self, path: StrPath) -> None:
        """Write the gallery as a :doc:`feature file </formats>`, atomically.

        Raises:
            FileExistsError: If another has written the file since this gallery read or wrote it,
                whose additions would be lost and whose removals undone. Also if it is the test set
                that this gallery was loaded from.
        """
        if (file := Path(path).resolve()) == self._test_set:
            raise FileExistsError(f"{path} holds a test set, whose protocol a gallery would lose")
        if stamp_of(file) not in (self._stamps.get(file, stamp_of(file)), None):
            raise FileExistsError(f"{path} has changed since this gallery had it: load it again")
        # A draft that a killed process left would still hold people who have been removed since.
        for draft in file.parent.glob(f".{glob.escape(file.name)}.*.partial"):
            draft.unlink()
        settings = {"thresholds": self._thresholds, "thresholds_for": self._checksum()}
        self._view(None if self._thresholds is None else settings).save(path)
        self._stamps[file] = stamp_of(file)

    @classmethod
    def load(cls, path: StrPath, *, device: torch.device | str | None = None) -> "Gallery":
        """Open a saved gallery, or any other feature file as one, with every row that it has."""
        file, stamp, stored = Path(path).resolve(), stamp_of(Path(path)), load_features(path)
        gallery, settings = cls(stored.model, device=device), stored.settings or {}
        gallery._stamps[file] = stamp
        if stored.dataset is not None or stored.is_query is not None:
            gallery._test_set = file
        if len(stored):
            gallery._items.append(*gallery._incoming(stored, may_take=True))
        if "thresholds" in settings:
            is_current = settings.get("thresholds_for") == gallery._checksum()
            gallery._thresholds = settings["thresholds"] if is_current else {}
        return gallery

    def _enrol(self, items: FeatureSet, sync: bool) -> None:
        check_type("feature_set", items, FeatureSet)
        self._check_model("feature_set", items)
        if not len(items):
            if sync and len(self):
                self.remove(rows=self._items["synced"], missing_ok=True)
            return
        features, labels = self._incoming(items, may_take=False)
        labels["synced"] = np.full(len(items), sync)
        if sync and len(self):
            self.remove(rows=outdated(self._items, features, labels), missing_ok=True)
        size, twins = len(self), duplicates(self._items, features, labels)
        is_new = np.ones(len(features), bool)
        is_new[list(twins)] = False
        if is_new.any():
            rows = is_new if twins else slice(None)
            self._items.append(features[rows], {name: one[rows] for name, one in labels.items()})
            self.model = items.model
            self._changed()
        places = size + is_new.cumsum() - 1
        for row, twin in twins.items():
            twin = twin if twin < size else places[twin - size]
            self._items["synced"][twin] &= sync
            if self._items["unnamed"][twin] and not labels["unnamed"][row]:
                self.name(labels["identities"][row], rows=[twin])

    def _incoming(self, items: FeatureSet, may_take: bool) -> tuple[Tensor, dict[str, np.ndarray]]:
        features = self._fitting(own_unit_rows("feature_set", items.features, may_take))
        return features, self._items.labels_of(items) | {"sketches": sketches(features)}

    def _queries(self, name: str, given: FeatureSet | Array) -> Tensor:
        self._check_model(name, given)
        features = given.features if isinstance(given, FeatureSet) else given
        return self._fitting(unit_rows(name, features))

    def _fitting(self, rows: Tensor) -> Tensor:
        held = self._items.features
        if len(held) and rows.shape[1] != held.shape[1]:
            raise ValueError(
                f"this gallery's features are {held.shape[1]} wide, got {rows.shape[1]}"
            )
        return rows.to(held.device)

    def _check_model(self, name: str, given: FeatureSet | Array) -> None:
        model = given.model if isinstance(given, FeatureSet) else None
        if model != self.model and (len(self) or self.model is not None):
            raise ValueError(
                f"this gallery holds features of model {self.model!r}, but {name} is of model "
                f"{model!r}; features of different models or preprocessing cannot be compared"
                + (". FeatureSet(features, model=...) names the model" if model is None else "")
            )

    def _changed(self) -> None:
        self._prepared, self._thresholds = None, self._thresholds and {}

    def _checksum(self) -> str:
        """Of the items, so that thresholds do not pass to a file that was edited by other means."""
        column = self._items.features[:, :1].cpu().numpy()
        return hashlib.sha256(column.tobytes()).hexdigest()[:16]

    def _view(self, settings: dict[str, Any] | None = None) -> FeatureSet:
        features = self._items.features.cpu().numpy()
        return FeatureSet(features, model=self.model, settings=settings, **self._items.as_fields())

    def _select(
        self, identity: Any, paths: Paths | None, rows: Any, missing_ok: bool
    ) -> np.ndarray:
        given = [value for value in (identity, paths, rows) if value is not None]
        if len(given) != 1:
            raise TypeError(
                f"choose items by just one of identity, paths and rows, got {len(given)}"
            )
        chosen = self._items.select(identity, paths, rows)
        if not chosen.any() and not missing_ok:
            raise ValueError(f"no item of this gallery matches {given[0]!r}")
        return chosen

    def _bar(self, kind: str) -> float | Tensor:
        """The least cosine that counts for a query of this modality: one, or one for each item."""
        if self._thresholds is None:
            return -1.0
        if not self._thresholds:
            raise ValueError(
                "this gallery has changed since its thresholds were chosen, so their error rate "
                "no longer holds: calibrate again, or give a threshold"
            )
        if kind not in self._thresholds:
            these = "ones that state no modality" if kind == ANY else f"{kind} ones"
            raise ValueError(
                f"this gallery has thresholds for {' and '.join(self._thresholds)} queries, not "
                f"for {these}: calibrate with such pictures too, or give a threshold"
            )
        (first, bar), *others = self._thresholds[kind].items()
        if not others:
            return bar
        bars = np.where(
            self._items["modalities"] == first, np.float32(bar), np.float32(others[0][1])
        )
        return torch.from_numpy(bars).to(self._items.features.device)

    def _prepare(self) -> PreparedGallery:
        if len(self) > MOST_RERANKED:
            raise ValueError(f"rerank takes up to {MOST_RERANKED:,} items, got {len(self):,}")
        if self._prepared is None:
            items = self._items
            self._prepared = PreparedGallery(items.features, gallery_cameras=items["cameras"])
        return self._prepared

    def _true_accept_rate(self, people: FeatureSet) -> float | None:
        held = self._items["identities"]
        if people.identities is None or held is None:
            return None
        is_enrolled = np.isin(people.identities, held[~self._items["unnamed"]])
        # A picture that is itself in the gallery would only find itself.
        is_item = np.isin(sketches(self._queries("people", people)), self._items["sketches"])
        if not len(known := people[is_enrolled & ~is_item]):
            return None
        answers = zip(self.search(known, 1), known.identities.tolist(), strict=True)
        return float(
            np.mean([bool(found) and found[0].identity == name for found, name in answers])
        )
