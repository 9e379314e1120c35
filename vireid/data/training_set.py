"""Whom a model trained on, and recognising those people in any set of records."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vireid._benchmarks import PUBLIC_BENCHMARKS
from vireid.data._split import trained_in_version_1
from vireid.data.dataset import Dataset
from vireid.data.readers import read_dataset
from vireid.data.records import Label, Record, Source, check_records

#: The dataset of a checkpoint from another code base, which names none.
SOME_BENCHMARK = "a public benchmark"


@dataclass(frozen=True)
class TrainingSet:
    """What is known of a model's training people. Every field may be unknown.

    A person is a name within a dataset. A dataset is recognised by its root or by its pictures, so
    a moved copy is the same dataset, and another site with the same names is not.

    Attributes:
        dataset: The dataset's name.
        root: Where it was.
        split: RegDB's split.
        names: The people. Exported weights have none.
        marks: Digests of their pictures and folders, from which no name can be read.
    """

    dataset: str | None = None
    root: str | None = None
    split: int | None = None
    names: Collection[Label] = ()
    marks: Collection[str] = ()

    @classmethod
    def of(cls, trained: Dataset | Sequence[Record]) -> "TrainingSet":
        """Of these records, or of a dataset's training and validation records."""
        records = trained.train + trained.val if isinstance(trained, Dataset) else trained
        check_records(records)
        # A benchmark is scored as it is, even if its owners filed one picture under two people.
        is_benchmark = isinstance(trained, Dataset) and trained.name in PUBLIC_BENCHMARKS
        owners = defaultdict(set)
        for record in trained.records if is_benchmark else records:  # type: ignore[union-attr]
            for mark in _marks(record):
                owners[mark].add(record.identity)
        names = {record.identity for record in records}
        # A picture of several people, such as a blank frame, identifies nobody.
        marks = sorted(mark for mark, who in owners.items() if len(who) == 1 and who <= names)
        if (source := records[0].source) is None:
            return cls(names=names, marks=marks)
        split = source.settings.get("split") if source.dataset == "regdb" else None
        return cls(source.dataset, str(source.root), split, names, marks)

    @property
    def is_version_1(self) -> bool:
        """Whether a version 1 file holds this model, trained on the user's own data."""
        return self.dataset == "folder" and not self.marks

    @cached_property
    def known_marks(self) -> frozenset[str]:
        """Version 1 runs stored no marks, but their pictures may still be where they were."""
        if self.is_version_1 and self.root:
            with suppress(OSError, ValueError):
                records = read_dataset("folder", self.root, test_fraction=1).test
                names = set(self.names)
                return frozenset(TrainingSet.of([r for r in records if r.identity in names]).marks)
        return frozenset(self.marks)

    def recognise(self, records: Sequence[Record]) -> list[bool]:
        """For each record, whether the model trained on its person."""
        groups = defaultdict(list)
        for record in records:
            groups[record.source and record.source.root].append(record)
        people = {root: self._people_among(group) for root, group in groups.items()}
        return [r.identity in people[r.source and r.source.root] for r in records]

    def _people_among(self, records: list[Record]) -> set[Label]:
        source, names = records[0].source, set(map(str, self.names))
        present = {record.identity for record in records}
        found: set[Label] = set()
        for record in records if self.known_marks else ():
            if record.identity not in found and not self.known_marks.isdisjoint(_marks(record)):
                found.add(record.identity)
        is_known = bool(names and (found or self._is_at(source)))
        if is_known:
            found |= {name for name in present if str(name) in names}
        if source is None:
            return found
        if self.dataset == source.dataset == "regdb" and source.settings["split"] != self.split:
            return present  # Any two splits share people, whether or not we can tell which.
        if self.is_version_1 and source.dataset == "folder" and not names:
            return trained_in_version_1(source.paired) & present
        if not (is_known or found) and self._used_the_split_of(source):
            return {r.identity for r in records if r.source and r.source.part in ("train", "val")}
        return found

    def _is_at(self, source: Source | None) -> bool:
        """Whether this is the model's dataset, though no picture says so."""
        if source and self.root and Path(self.root).resolve() == source.root.resolve():
            return True
        if self.known_marks or (source and self.dataset not in (None, source.dataset)):
            return False
        return source is None or set(map(str, self.names)) <= set(map(str, source.paired))

    def _used_the_split_of(self, source: Source) -> bool:
        """With no better evidence, a model trained on whoever its dataset offers for training."""
        if source.dataset in PUBLIC_BENCHMARKS and self.dataset in (source.dataset, SOME_BENCHMARK):
            return True
        return not self.known_marks and self.dataset in (None, source.dataset)


def _marks(record: Record) -> Iterator[str]:
    """A digest that follows a picture anywhere, and one for later pictures in the same folder."""
    with suppress(OSError):  # Whoever needs the picture reports it.
        folder = record.paths[0].absolute().parent
        # The folder's number on its disk keeps anyone from testing guessed names.
        yield _digest(ascii((str(folder), folder.stat().st_ino, record.identity)).encode())
        yield _digest(record.paths[0].read_bytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
