"""A gallery's items: one for each picture, in columns that grow and shrink in place."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils.arrays import as_matrix, unit_rows, working_device
from vireid._utils.files import StrPath
from vireid._utils.labels import as_labels, check_same_kind
from vireid._utils.memory import empty, row_blocks
from vireid.features import FeatureSet

MAY_BE_BLANK = ("paths", "digests", "unnamed", "synced", "trained")
LABELS = ("identities", "cameras", "modalities", *MAY_BE_BLANK)
REQUIRED_OF_ALL_OR_NONE = ("cameras", "modalities")
CACHED_ELEMENTS = 2**19
Labels = dict[str, np.ndarray]
Paths = StrPath | Iterable[StrPath]


class Items:
    """Unit features, with a column for each label. Rows past the length are spare room.

    Two columns are no labels. ``keys`` are equal for equal pictures. ``aliases`` holds 0, or a
    dictionary with the ``paths`` of an item's copies and the ``name`` that it was synced under.
    """

    def __init__(self, device: torch.device | str) -> None:
        self._features = torch.empty(0, 0, dtype=torch.float32, device=working_device(device))
        self._labels: Labels = {}
        self._size = 0
        self.home = Path.cwd()  # Where the relative paths of an opened file start.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> Any:
        """A column, or None."""
        return self._labels[name][: self._size] if name in self._labels else None

    @property
    def features(self) -> Tensor:
        return self._features[: self._size]

    def labels_of(self, new: FeatureSet) -> Labels:
        """The columns of ``new``, complete and of the kinds that are held."""
        labels = {name: getattr(new, name) for name in LABELS if getattr(new, name) is not None}
        if "identities" not in labels:
            labels["unnamed"] = np.ones(len(new), bool)
        for mask in ("unnamed", "synced"):
            labels.setdefault(mask, np.zeros(len(new), bool))
        labels.setdefault("paths", np.zeros(len(new), "U1"))
        labels.setdefault("digests", np.zeros(len(new), np.uint64))
        for name in REQUIRED_OF_ALL_OR_NONE if self._size else ():
            if (name in labels) != (name in self._labels):
                raise ValueError(
                    f"this gallery's items have {'no ' * (name in labels)}{name}, so feature_set "
                    f"must {'not have' if name in labels else 'also have'} them"
                )
        if labels["unnamed"].all():
            labels.pop("identities", None)
        for name in labels.keys() & self._labels.keys():
            check_same_kind(f"the gallery's and the new {name}", self[name], labels[name])
        return labels

    @torch.inference_mode(False)  # A store made in inference mode could not be added to outside it.
    def append(self, features: Tensor, labels: Labels) -> None:
        """Take over ``features``, which nothing else may hold."""
        start, end = self._size, self._size + len(features)
        if not start:
            self._features = features.clone() if features.is_inference() else features
            self._labels, self._size = {name: one.copy() for name, one in labels.items()}, end
            return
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

    def aliases(self) -> dict[int, dict[str, Any]]:
        rows = [] if self["aliases"] is None else np.flatnonzero(self["aliases"]).tolist()
        return {row: self["aliases"][row] for row in rows}

    def aliases_of(self, row: Any) -> dict[str, Any]:
        if self["aliases"] is None or not self["aliases"][row]:
            self.set("aliases", [row], np.array([{}]))
        return self["aliases"][row]

    def twins(self, features: Tensor, labels: Labels) -> np.ndarray:
        """For each new row, the first row of the same item. New rows count on from the length.

        A picture is known by its digest. Without one it is known by its exact features, with its
        path or else its name. The same picture under two names is two items.
        """
        twins = np.arange(len(features)) + len(self)
        seen: dict[Any, list[Any]] = defaultdict(list)
        for row in _suspects(self["keys"], labels["keys"]).tolist():
            is_new = row >= len(self)
            at, rows = (row - len(self), features) if is_new else (row, self.features)
            item = {key: one[at] for key, one in (labels if is_new else self._labels).items()}
            name = None if item["unnamed"] else item["identities"]
            place = item["paths"] or (None if name is None else (name,)) or row
            others = seen[item["digests"] or (rows[at].cpu().numpy().tobytes(), place)]
            same = [other for other, names in others if name in (*names, None) or None in names]
            if is_new and same:
                twins[at] = same[0]
            else:
                others.append((row, (name, (item.get("aliases") or {}).get("name", name))))
        return twins

    def select(self, identity: Any, paths: Paths | None, rows: Any) -> np.ndarray:
        """A mask of the items that the one given argument names."""
        chosen = np.zeros(self._size, bool)
        if rows is not None:
            numbers = np.atleast_1d(np.asarray(rows))
            if numbers.dtype == bool and numbers.shape == chosen.shape:
                return numbers.copy()
            is_row = numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers < len(self))).all()
            if numbers.size and not is_row:
                raise ValueError(
                    f"rows must be whole numbers from 0 to {len(self) - 1}, or a mask; got {rows}"
                )
            chosen[numbers.astype(int)] = True
        elif paths is not None and self._size:
            held = [[path] for path in absolute(self["paths"], self.home).tolist()]
            for row, aliases in self.aliases().items():
                held[row] += aliases.get("paths", [])
            chosen = _under(held, [paths] if isinstance(paths, str | os.PathLike) else list(paths))
        elif identity is not None and self["identities"] is not None:
            label = as_labels("identity", [identity], 1)
            check_same_kind("the gallery's identities and this", self["identities"], label)
            chosen = (self["identities"] == label) & ~self["unnamed"]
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
        if not self._size:
            self._labels = {}
        elif self["unnamed"].all():
            self._labels.pop("identities", None)

    def as_fields(self) -> Mapping[str, Any]:
        """The fields of a feature set, less blank ones. No removed name shows in a text's width."""
        labels = {name: self[name] for name in LABELS if self._size and name in self._labels}
        for name in labels.keys() & MAY_BE_BLANK:
            if not np.count_nonzero(labels[name]) or (name == "unnamed" and labels[name].all()):
                del labels[name]
        return {name: _trimmed(column) for name, column in labels.items()}


def own_unit_rows(name: str, features: Any, may_take: bool) -> Tensor:
    """``features`` as unit rows that nothing else holds. Rows of unit length keep their bits."""
    matrix = as_matrix(name, features)
    if matrix.dtype != torch.float32:
        return unit_rows(name, matrix)
    lengths = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
    if not torch.equal(lengths, lengths.clamp(1e-15, 1e15)):
        return unit_rows(name, matrix)
    is_unit = (lengths - 1).abs() < 1e-6
    if may_take and is_unit.all():
        return matrix
    out = empty(len(matrix), matrix.shape[1], matrix.device)
    return torch.div(matrix, lengths.masked_fill_(is_unit, 1), out=out)


def keys_of(features: Tensor, digests: np.ndarray | None) -> np.ndarray:
    """A number for each row that equal pictures share, and others seldom do."""
    bits = features[:, :16].cpu().numpy().view(np.uint32)
    mixed = bits @ np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
    return mixed if digests is None else np.where(digests, digests, mixed)


def absolute(paths: np.ndarray, home: Path) -> np.ndarray:
    """The paths, with those that are relative starting at ``home``."""
    if (np.char.startswith(paths, os.sep) | (paths == "")).all():
        return paths
    return np.array([path and str(home / path) for path in paths.tolist()])


def _suspects(held: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """The rows, held and then new, that share their key with another new row."""
    held, ordered = new[:0] if held is None else held, np.sort(new)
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


def _trimmed(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind != "U":
        return column
    return column.astype(f"U{max(1, np.char.str_len(column).max(initial=0))}", copy=False)
