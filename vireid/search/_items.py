"""A gallery's items: one for each picture, in columns that grow and shrink in place."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import StrPath
from vireid._utils.arrays import as_labels, as_matrix, check_same_kind, unit_rows, working_device
from vireid._utils.memory import empty, row_blocks
from vireid.features import FeatureSet

# Every gallery has these columns. An item that comes without one gets "", 0 or False.
MAY_BE_BLANK = {"paths": "U1", "digests": "u8", "unnamed": "?", "synced": "?", "trained": "?"}
LABELS = ("identities", "cameras", "modalities", *MAY_BE_BLANK)
CACHED_ELEMENTS = 2**19  # A block of this many values stays in the processor's cache.
Labels = dict[str, np.ndarray]


class Items:
    """Unit features, with a column for each label. Rows past the length are spare room.

    Two more columns are no labels. ``hashes`` finds equal features, and ``hubs`` is a lesson's.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._features = torch.empty(0, 0, dtype=torch.float32, device=working_device(device))
        self._labels: Labels = {}
        self._size = 0
        # By row, the "paths" of an item's copies and the "name" that it was synced under.
        self.aliases: dict[int, dict[str, Any]] = defaultdict(dict)
        self.home = Path.cwd()  # Where the relative paths of an opened file start.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Any:
        """A column, or None."""
        return self._labels[name][: self._size] if name in self._labels else None

    @property
    def features(self) -> Tensor:
        return self._features[: self._size]

    def check_width(self, features: Tensor) -> Tensor:
        """``features`` on the gallery's device, if they can be compared with its own."""
        if self._size and features.shape[1] != (width := self._features.shape[1]):
            raise ValueError(f"this gallery's features are {width} wide, got {features.shape[1]}")
        return features.to(self._features.device)

    def columns_of(self, new: FeatureSet, may_take: bool = False) -> tuple[Tensor, Labels]:
        """The features of ``new`` and its labels, complete and of the kinds that are held."""
        features = self.check_width(own_unit_rows("feature_set", new.features, may_take))
        labels = {name: np.zeros(len(new), kind) for name, kind in MAY_BE_BLANK.items()}
        labels |= {name: getattr(new, name) for name in LABELS if getattr(new, name) is not None}
        if new.identities is None:
            labels["unnamed"] = np.ones(len(new), bool)
        for name in ("cameras", "modalities") if self._size else ():
            if (name in labels) != (name in self._labels):
                raise ValueError(
                    f"this gallery's items have {'no ' * (name in labels)}{name}, so feature_set "
                    f"must {'not have' if name in labels else 'also have'} them"
                )
        if labels["unnamed"].all():
            labels.pop("identities", None)
        for name in labels.keys() & self._labels.keys():
            check_same_kind(f"the gallery's and the new {name}", self[name], labels[name])
        return features, labels | {"hashes": hashes_of(features)}

    @torch.inference_mode(False)  # A store made in inference mode could not be added to outside it.
    def append(self, features: Tensor, labels: Labels) -> None:
        """Take over ``features``, which nothing else may hold."""
        start, end = self._size, self._size + len(features)
        if not start:
            self._features = features.clone() if features.is_inference() else features
        else:
            if end > len(self._features):
                room = empty(max(end, start * 3 // 2), features.shape[1], features.device)
                room[:start] = self.features
                self._features = room
            self._features[start:end] = features
        for name in self._labels.keys() | labels.keys():
            self.set(name, slice(start, end), labels.get(name))
        self._size = end

    def set(self, name: str, rows: Any, values: np.ndarray | None) -> None:
        """Write labels, or blanks, into a column that is made, widened or lengthened as needed."""
        held = self._labels.get(name, values)
        assert held is not None
        kind = held.dtype if values is None else np.result_type(held, values)
        if name not in self._labels or kind != held.dtype or len(held) < len(self._features):
            column = np.zeros(len(self._features), kind)
            if name in self._labels:
                column[: self._size] = held[: self._size]
            self._labels[name] = column
        self._labels[name][rows] = np.zeros((), kind) if values is None else values

    def label_of(self, identity: Any) -> np.ndarray:
        """One identity as an array, if it is of the kind that is held."""
        label = as_labels("identity", [identity], 1)
        if self["identities"] is not None:
            check_same_kind("the gallery's identities and this", self["identities"], label)
        return label

    def name(self, rows: np.ndarray, identities: np.ndarray) -> None:
        self.set("identities", rows, identities)
        self["unnamed"][rows] = False

    def people(self) -> Tensor:
        """A number for each item's person, from 0. An item with no name is a person of its own."""
        names = self["unnamed"] if self["identities"] is None else self["identities"]
        codes = np.unique(names, return_inverse=True)[1]
        codes = np.where(self["unnamed"], codes.max() + self["unnamed"].cumsum(), codes)
        return torch.from_numpy(np.unique(codes, return_inverse=True)[1]).to(self._features.device)

    def rows_for(self, features: Tensor, labels: Labels) -> np.ndarray:
        """The row of each new picture: that of the item which it repeats, or the next free one.

        A picture is known by its digest and modality. Where digests are missing, as in older files,
        it is known by its exact features, with its file's name or else its identity. The same
        picture under two names is two items.
        """
        size = self._size
        firsts = size + np.arange(len(features))  # Each one's first occurrence, after the items.
        seen: dict[Any, dict[Any, int]] = {}  # For each picture, its row under each name.
        suspects = _suspects(self["digests"], labels["digests"])
        lacks_digests = not labels["digests"].all() or (size and not self["digests"].all())
        if lacks_digests:
            suspects = np.union1d(suspects, _suspects(self["hashes"], labels["hashes"]))
        for row in suspects.tolist():
            at = row if row < size else row - size
            side, columns = (self._features, self._labels) if row < size else (features, labels)
            item = {key: column[at] for key, column in columns.items()}
            name = None if item["unnamed"] else item["identities"]
            keys = [(item["digests"], item.get("modalities"))] if item["digests"] else []
            if lacks_digests and (item["paths"] or name is not None):
                label = os.path.split(item["paths"])[1] or name
                keys.append((side[at].cpu().numpy().tobytes(), label))
            by_name = next((seen[key] for key in keys if key in seen), {})
            seen.update(dict.fromkeys(keys, by_name))
            if row < size:
                by_name.setdefault(name, row)
                by_name.setdefault(self.aliases.get(row, {}).get("name", name), row)
            elif name is None and by_name:
                firsts[at] = next(iter(by_name.values()))
            else:
                if name not in by_name:
                    by_name[name] = by_name.pop(None, row)  # It names an item that has no name.
                firsts[at] = by_name[name]
        free_rows = size - 1 + np.cumsum(firsts == size + np.arange(len(features)))
        return np.where(firsts < size, firsts, free_rows[(firsts - size).clip(0)])

    def select(self, identity: Any, paths: Any, rows: Any, missing_ok: bool = False) -> np.ndarray:
        """A mask of the items that the one given argument names."""
        given = [value for value in (identity, paths, rows) if value is not None]
        if len(given) != 1:
            raise TypeError(f"give just one of identity, paths and rows, got {len(given)}")
        chosen = np.zeros(self._size, bool)
        if rows is not None:
            numbers = np.atleast_1d(np.asarray(rows))
            is_mask = numbers.dtype == bool and numbers.shape == chosen.shape
            is_row = numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers < len(self))).all()
            if numbers.size and not (is_mask or is_row):
                raise ValueError(
                    f"rows must be whole numbers from 0 to {len(self) - 1}, or a mask; got {rows}"
                )
            chosen[numbers if is_mask else numbers.astype(int)] = True
        elif paths is not None and self._size:
            held = [[path] for path in absolute(self["paths"], self.home).tolist()]
            for row, aliases in self.aliases.items():
                held[row] += aliases.get("paths", [])
            chosen = _under(held, [paths] if isinstance(paths, str | os.PathLike) else list(paths))
        elif identity is not None and self["identities"] is not None:
            chosen = (self["identities"] == self.label_of(identity)) & ~self["unnamed"]
        if not chosen.any() and not missing_ok:
            raise ValueError(f"no item of this gallery matches {given[0]!r}")
        return chosen

    @torch.inference_mode(False)
    def remove(self, gone: np.ndarray) -> None:
        """Close the gaps that the rows of a mask leave, keeping the order."""
        first, kept = int(gone.argmax()), np.flatnonzero(~gone)
        for column in self._labels.values():
            column[first : len(kept)] = column[kept[first:]]
        moved = torch.from_numpy(kept[first:]).to(self._features.device)
        target = self._features[first : len(kept)]
        for rows in row_blocks(len(moved), target.shape[1], CACHED_ELEMENTS):
            target[rows] = self._features.index_select(0, moved[rows])
        self._size = len(kept)
        staying = {int(kept.searchsorted(r)): one for r, one in self.aliases.items() if not gone[r]}
        self.aliases = defaultdict(dict, staying)
        if not self._size:
            self._labels = {}
        elif self["unnamed"].all():
            self._labels.pop("identities", None)

    def as_fields(self) -> dict[str, Any]:
        """The fields of a feature set, less blank ones. No removed name shows in a text's width."""
        fields = {}
        for name in LABELS:
            column = self[name]
            if column is None or (name in MAY_BE_BLANK and not np.count_nonzero(column)):
                continue
            if column.dtype.kind == "U":
                column = column.astype(f"U{max(1, np.char.str_len(column).max())}", copy=False)
            fields[name] = column
        if "identities" not in fields:
            fields.pop("unnamed", None)
        return fields


def own_unit_rows(name: str, features: Any, may_take: bool) -> Tensor:
    """``features`` as unit rows that nothing else holds. Rows of unit length keep their bits."""
    matrix = as_matrix(name, features)
    if matrix.dtype == torch.float32 and ((matrix.norm(dim=1) - 1).abs() < 1e-6).all():
        return matrix if may_take else matrix.clone()
    return unit_rows(name, matrix)


def hashes_of(features: Tensor) -> np.ndarray:
    """A number for each row that equal features share, and others seldom do. It is never 0."""
    bits = features[:, :16].cpu().numpy().view(np.uint32)
    return bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype="u8") | 1


def absolute(paths: np.ndarray, home: Path) -> np.ndarray:
    """The paths, with those that are relative starting at ``home``."""
    if (np.char.startswith(paths, os.sep) | (paths == "")).all():
        return paths
    return np.array([path and str(home / path) for path in paths.tolist()])


def _suspects(held: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """The rows, held and then new, that share a value other than 0 with another new row."""
    held, ordered = new[:0] if held is None else held, np.sort(new[new != 0])
    if not len(ordered):
        return np.arange(0)
    old = np.flatnonzero(ordered.take(ordered.searchsorted(held), mode="clip") == held)
    shared = np.concatenate([held[old], ordered[1:][ordered[1:] == ordered[:-1]]])
    return np.concatenate([old, len(held) + np.flatnonzero(np.isin(new, shared))])


def _under(held: list[list[str]], paths: list[StrPath]) -> np.ndarray:
    """Which items have one of these files, or one in these folders, however each is spelt."""
    if "" in paths:
        raise ValueError('paths must name files or folders, got ""')
    resolve = cache(lambda folder: Path(folder).resolve())

    def spelt(path: StrPath) -> Path:  # A picture that is a link stays where it was enrolled.
        folder, name = os.path.split(path)
        return resolve(folder) / name

    wanted = {form for path in paths for form in (spelt(path), Path(path).resolve())}
    files = ([spelt(path) for path in own if path] for own in held)
    return np.array([any(wanted & {file, *file.parents} for file in own) for own in files])
