"""The gallery."""

import hashlib
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np
import torch
from torch import Tensor

from vireid._utils import StrPath, check_choice, check_count, check_type
from vireid._utils.arrays import Array, unit_rows
from vireid._utils.files import remove_drafts, stamp_of
from vireid.features import FeatureSet, load_features, required
from vireid.rerank import PreparedGallery
from vireid.rerank.prepared import FEWEST_SAMPLED, Lesson, learn
from vireid.search._items import Items, absolute, hashes_of, own_unit_rows
from vireid.search._matching import (
    ANY,
    Calibration,
    Match,
    Matcher,
    by_track,
    calibrate,
    kinds_of,
    track_scale,
)

MOST_RERANKED = 200_000  # Preparing compares every pair of items.
Paths = StrPath | Iterable[StrPath]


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
        >>> gallery.add(FeatureSet([[1.0, 0.0], [0.0, 1.0]], ["ann", "bob"]))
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
        self._track_scales: dict[str, list[float]] = {}
        self._lesson: dict[str, Any] = {}  # With its modality. The items hold its hubs.
        self._prepared: dict[bool, PreparedGallery] = {}  # With the lesson, and without.
        self._people: Tensor | None = None
        self._stamps: dict[Path, Any] = {}

    def __len__(self) -> int:
        return len(self._items)

    def add(self, feature_set: FeatureSet) -> None:
        """Copy items in. If it fails, nothing is added.

        A picture that is already there under the same name, or under none, is not added again, but
        gets the name and is found by either path. Paths are kept as absolute ones. Items need no
        identities or paths; cameras and modalities must be given for all items or for none.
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
        """Forget items, and return how many. Once saved, no name or feature of them is left.

        Args:
            identity: A person, all of whose items go.
            paths: Or else picture files, or folders of them.
            rows: Or else rows, as in :class:`Match`, or a mask of them.
            missing_ok: Accept that no item matches. Otherwise a mistyped name is an error.
        """
        if (gone := self._items.select(identity, paths, rows, missing_ok)).any():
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
        items, chosen = self._items, self._items.select(None, paths, rows)
        label = items.label_of(identity)
        # The next sync must still know these items by the name that it gave them.
        for row in np.flatnonzero(chosen & items["synced"] & ~items["unnamed"]).tolist():
            items.aliases[row].setdefault("name", items["identities"][row].item())
        items.name(np.flatnonzero(chosen), label)
        self._changed()
        return int(chosen.sum())

    def calibrate(self, people: FeatureSet, false_accept_rate: float) -> dict[str, Calibration]:
        """Choose the thresholds at which that share of strangers' searches match anyone.

        :meth:`search` then applies them, and :meth:`save` stores them. They belong to these very
        items: after any change, a search is refused until you calibrate again. The result is by
        modality, or under ``"any"``.

        Args:
            people: Pictures like the queries to come, in each modality that will search. Each plays
                a stranger, with its own identity taken out of the gallery, so enrolled people serve
                too. They and the gallery need names. Those whom the model trained on are left out,
                and at least 1 / ``false_accept_rate`` people must remain; see :doc:`/gallery`.
            false_accept_rate: A fraction between 0 and 1.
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
        names = required(people, "identities", "calibrating").tolist()
        if self._items["unnamed"].any() or "" in {*names, *self._items["identities"].tolist()}:
            raise ValueError("all of people and of the gallery need names, to tell the strangers")
        kinds, found, scales = kinds_of(people.modalities, len(people)), {}, {}
        groups = {kind: people[kinds == kind] for kind in np.unique(kinds).tolist()}
        for kind, own in groups.items():
            queries, who = self._queries("people", own), own.identities
            found[kind] = bars, _ = calibrate(self._items, queries, who, false_accept_rate)
            scales[kind] = track_scale(self._items, queries, who, bars, false_accept_rate)
        self._thresholds, self._track_scales = {kind: found[kind][0] for kind in found}, scales
        rates = {kind: self._true_accept_rate(own) for kind, own in groups.items()}
        return {kind: Calibration(*found[kind], rates[kind]) for kind in found}

    def learn(self, sample_queries: FeatureSet | Array) -> None:
        """Improve ``search(rerank=True)`` for one modality, with earlier, unlabelled queries.

        Averages over them are kept and saved, until the next call or until the gallery is empty.
        """
        sample, items = self._queries("sample_queries", sample_queries), self._items
        kind, *others = set(kinds_of(getattr(sample_queries, "modalities", None), 1).tolist())
        lesson = learn(items.features, sample) if 0 < len(self) <= MOST_RERANKED else None
        if others or lesson is None:
            raise ValueError(
                f"sample_queries must be of one modality, and match at least {FEWEST_SAMPLED} "
                f"people among up to {MOST_RERANKED:,} items; got {len(sample)} for {len(self):,}"
            )
        items.set("hubs", slice(len(self)), lesson.hubs.cpu().numpy())
        shared = zip(Lesson._fields[:-1], lesson, strict=False)
        self._lesson = {name: part.double().round(decimals=6).tolist() for name, part in shared}
        self._lesson["modality"], self._prepared = kind, {}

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
                mean cosine. :meth:`calibrate` scales that up as far as its rate allows.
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
        kinds = kinds_of(getattr(query, "modalities", None), len(queries))
        if tracks is not None and tracks is not False:
            queries, kinds = by_track(queries, kinds, tracks)
        answers: list[list[Match]] = [[] for _ in kinds]
        if per == "person" and self._people is None and len(self):
            self._people = self._items.people()
        people = self._people if per == "person" else None
        for kind in np.unique(kinds).tolist() if len(self) else ():
            own = queries[(rows := np.flatnonzero(kinds == kind)).tolist()]
            bar = self._bar(kind) if threshold is None else threshold
            if threshold is None and kind in self._track_scales:
                shortest, power = self._track_scales[kind]
                own /= own.norm(dim=1, keepdim=True).clamp_min(shortest) ** power
            matcher = Matcher(self._items, bar, self._prepare(kind) if rerank else None, people)
            for row, matches in zip(rows, matcher.matches(own, k), strict=True):
                answers[row] = matches
        return answers

    def to_feature_set(self) -> FeatureSet:
        """A copy of the items, with features of unit length."""
        return self._view()[np.arange(len(self))]

    def save(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the gallery as a :doc:`feature file </formats>`, atomically.

        Args:
            path: A new file, or one that this gallery has loaded or saved.
            overwrite: Replace whatever is there.

        Raises:
            FileExistsError: If the file holds anything but what this gallery last read or wrote.
                Another's additions would be lost, and their removals undone.
        """
        file, items = Path(path).resolve(), self._items
        if len(self) and file.parent != items.home:
            items.set("paths", slice(len(self)), absolute(items["paths"], items.home))
        known: Any = {"thresholds": self._thresholds, "aliases": items.aliases or None}
        known["track_scales"] = self._track_scales or None
        if items["hubs"] is not None:
            known["lesson"] = self._lesson | {"hubs": items["hubs"].tolist()}
        settings = {name: value for name, value in known.items() if value is not None}
        settings |= {"thresholds_for": self._checksum()} if settings else {}
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f".{file.name}.lock"), mode=0o666):
            has_content = file.exists() and file.stat().st_size > 0
            if has_content and not overwrite and stamp_of(file) != self._stamps.get(file):
                raise FileExistsError(
                    f"{path} holds a test set, or a gallery that this one has not seen: "
                    "load it again, name another file, or set overwrite"
                )
            remove_drafts(file)  # They would still hold people who have been removed since.
            self._view(settings or None).save(path)
            self._stamps[file] = stamp_of(file)

    @classmethod
    def load(cls, path: StrPath, *, device: torch.device | str | None = None) -> "Gallery":
        """Open a saved gallery, or any other feature file as one, with every row that it has."""
        file, stamp, stored = Path(path).resolve(), stamp_of(Path(path)), load_features(path)
        gallery, settings = cls(stored.model, device=device), stored.settings or {}
        gallery._items.home = file.parent
        if stored.dataset is None and stored.is_query is None:  # Never save over a test set.
            gallery._stamps[file] = stamp
        if len(stored):
            gallery._items.append(*gallery._items.columns_of(stored, may_take=True))
        is_current = settings.get("thresholds_for") == gallery._checksum()
        if "thresholds" in settings:
            gallery._thresholds = settings["thresholds"] if is_current else {}
        gallery._track_scales = settings.get("track_scales", {})
        if "lesson" in settings and is_current:
            gallery._lesson = dict(settings["lesson"])
            gallery._items.set("hubs", slice(len(gallery)), np.float32(gallery._lesson.pop("hubs")))
        for row, aliases in settings.get("aliases", {}).items() if is_current else ():
            gallery._items.aliases[int(row)] = aliases
        return gallery

    def _enrol(self, new: FeatureSet, sync: bool) -> None:
        check_type("feature_set", new, FeatureSet)
        self._check_model("feature_set", new)
        rows = self._take_in(new, sync) if len(new) else np.arange(0)
        if sync and len(self):
            gone = self._items["synced"].copy()
            gone[rows] = False
            self.remove(rows=gone, missing_ok=True)

    def _take_in(self, new: FeatureSet, sync: bool) -> np.ndarray:
        """Add the new pictures, note what is new about the others, and give the row of each."""
        items, size = self._items, len(self)
        features, labels = items.columns_of(new)
        labels["synced"] = np.full(len(new), sync)
        labels["paths"] = absolute(labels["paths"], Path.cwd())
        rows = items.rows_for(features, labels)
        # A new picture takes the next free row, which is above all that were given before it.
        is_new = rows > np.maximum.accumulate(np.append(size - 1, rows[:-1]))
        if is_new.any():
            chosen: Any = slice(None) if is_new.all() else is_new  # A slice copies nothing.
            items.append(features[chosen], {name: one[chosen] for name, one in labels.items()})
            self.model = new.model
            self._changed()
        if (gets_name := items["unnamed"][rows] & ~labels["unnamed"]).any():
            items.name(rows[gets_name], labels["identities"][gets_name])
            self._changed()
        if sync:  # What only sync holds is where the source says that it is now, and nowhere else.
            firsts = np.unique(rows, return_index=True)[1]
            again = firsts[~is_new[firsts] & items["synced"][rows[firsts]]]
            for name in labels.keys() & {"paths", "cameras", "modalities"}:
                items.set(name, rows[again], labels[name][again])
            for row in items.aliases.keys() & rows[again].tolist():
                items.aliases[row].pop("paths", None)
        items["synced"][rows] &= sync
        for row, path in zip(rows[~is_new].tolist(), labels["paths"][~is_new], strict=True):
            if path and path != items["paths"][row]:
                items.aliases[row].setdefault("paths", {})[path] = True  # A set, for JSON.
        return rows

    def _queries(self, name: str, given: FeatureSet | Array) -> Tensor:
        self._check_model(name, given)
        features = given.features if isinstance(given, FeatureSet) else given
        return self._items.check_width(unit_rows(name, features))

    def _check_model(self, name: str, given: FeatureSet | Array) -> None:
        model = given.model if isinstance(given, FeatureSet) else None
        if model != self.model and (len(self) or self.model is not None):
            raise ValueError(
                f"this gallery holds features of model {self.model!r}, but {name} is of model "
                f"{model!r}; features of different models or preprocessing cannot be compared"
                + (". FeatureSet(features, model=...) names the model" if model is None else "")
            )

    def _changed(self) -> None:
        self._prepared, self._people = {}, None
        self._thresholds = None if self._thresholds is None else {}

    def _checksum(self) -> str:
        """Of the items, so that settings do not pass to a file that was edited by other means."""
        column = self._items.features[:, :1].cpu().numpy()
        return hashlib.sha256(column.tobytes()).hexdigest()[:16]

    def _view(self, settings: dict[str, Any] | None = None) -> FeatureSet:
        features = self._items.features.cpu().numpy()
        return FeatureSet(features, model=self.model, settings=settings, **self._items.as_fields())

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
        bars = np.where(self._items["modalities"] == first, bar, others[0][1])
        return torch.from_numpy(bars).to(self._items.features)

    def _prepare(self, kind: str) -> PreparedGallery:
        if len(self) > MOST_RERANKED:
            raise ValueError(f"rerank takes up to {MOST_RERANKED:,} items, got {len(self):,}")
        items, known = self._items, self._lesson | {"hubs": self._items["hubs"]}
        applies = known["hubs"] is not None and len({kind, known["modality"]} - {ANY}) < 2
        if applies not in self._prepared:
            parts = (items.features.new_tensor(known[name]) for name in Lesson._fields)
            lesson = Lesson(*parts) if applies else None
            self._prepared[applies] = PreparedGallery(
                items.features, sample_queries=lesson, gallery_cameras=items["cameras"]
            )
        return self._prepared[applies]

    def _true_accept_rate(self, people: FeatureSet) -> float | None:
        held = self._items["identities"]
        is_enrolled = np.isin(people.identities, held[~self._items["unnamed"]])
        # A picture that is itself in the gallery would only find itself.
        hashes = hashes_of(own_unit_rows("people", people.features, may_take=True))
        is_item = np.isin(hashes, self._items["hashes"])
        if people.digests is not None:
            has_digest_of_item = np.isin(people.digests, self._items["digests"])
            is_item = np.where(people.digests, has_digest_of_item, is_item)
        if not len(known := people[is_enrolled & ~is_item]):
            return None
        answers = zip(self.search(known, 1), known.identities.tolist(), strict=True)
        return sum(found[0].identity == name for found, name in answers if found) / len(known)
