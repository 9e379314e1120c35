"""Whom a model trained on, and recognising those people in any set of records."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from vireid._benchmarks import BENCHMARKS, PUBLIC_BENCHMARKS
from vireid.data._split import trained_in_version_1
from vireid.data.dataset import Dataset
from vireid.data.images import load_image
from vireid.data.readers import read_dataset
from vireid.data.records import Label, Record, Source, check_records

#: The dataset of a checkpoint from another code base, which names none.
SOME_BENCHMARK = "a public benchmark"
# What a mark starts with if it is of a picture's looks, or of the model that was fine-tuned.
LIKENESS, INHERITED = "~", "<"
LIKENESSES_PER_PERSON = 8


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
        marks: Digests of their pictures and folders, and of how a few of the pictures look.
    """

    dataset: str | None = None
    root: str | None = None
    split: int | None = None
    names: Collection[Label] = ()
    marks: Collection[str] = ()

    @classmethod
    def of(cls, trained: Dataset | Sequence[Record]) -> "TrainingSet":
        """Of these records, or of a dataset's training records."""
        records = trained.train if isinstance(trained, Dataset) else trained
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
        marks += sorted(
            {mark for each in _by_person(records).values() for mark in _likenesses(each)}
        )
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

    @property
    def nameless_marks(self) -> list[str]:
        """Those against which no guessed name can be tested."""
        return sorted(mark for mark in self.known_marks if not mark.startswith(LIKENESS))

    @property
    def marks_to_inherit(self) -> list[str]:
        """For a model fine-tuned from this one, whose own names belong to another dataset."""
        return [INHERITED + mark.removeprefix(INHERITED) for mark in self.nameless_marks]

    def recognise(self, records: Sequence[Record]) -> list[bool]:
        """For each record, whether the model trained on its person."""
        groups = defaultdict(list)
        for record in records:
            groups[record.source and record.source.root].append(record)
        people = {root: self._people_among(group) for root, group in groups.items()}
        return [r.identity in people[r.source and r.source.root] for r in records]

    def _people_among(self, records: list[Record]) -> set[Label]:
        source, people = records[0].source, _by_person(records)
        on_regdb = source and self.dataset == source.dataset == "regdb"
        if source and on_regdb and source.settings["split"] != self.split:
            return set(people)  # Any two splits share people, whether or not we know which.
        names = set(map(str, self.names))
        namesakes = {name for name in people if str(name) in names}
        if self.known_marks:
            kinds = {name: self._kinds_of_mark(own) for name, own in people.items()}
            found = {name for name in people if kinds[name]}
            is_marked = any("" in kinds[name] for name in namesakes)
            if is_marked or self._is_at(source) or self._looks_like(people, namesakes):
                return found | namesakes
            is_benchmark = source and source.dataset == self.dataset in PUBLIC_BENCHMARKS
            return found | _training_part(records) if is_benchmark else found
        if source and not self._may_be(source.dataset):
            return set()
        # Class numbers name nobody.
        if names and (self.dataset or list(self.names) != list(range(len(names)))):
            return namesakes
        if source and self.is_version_1 and not (_is_stated(source) and source.root.is_dir()):
            return trained_in_version_1(source.paired) & set(people)
        return _training_part(records)

    def _kinds_of_mark(self, records: list[Record]) -> set[str]:
        """How the marks of a person's first known picture start. A blank picture does not count."""
        for record in records:
            marks = list(_marks(record))
            kinds = {k for k in ("", INHERITED) if any(k + m in self.known_marks for m in marks)}
            with suppress(OSError, ValueError):  # Whoever needs the picture reports it.
                if kinds and np.ptp(load_image(record.paths[0]), axis=(0, 1)).any():
                    return kinds
        return set()

    def _is_at(self, source: Source | None) -> bool:
        return bool(source and self.root and Path(self.root).resolve() == source.root.resolve())

    def _looks_like(self, people: dict[Label, list[Record]], namesakes: set[Label]) -> bool:
        """Whether most namesakes have a training picture, resized or saved in another format."""
        alike = [not self.known_marks.isdisjoint(_likenesses(people[name])) for name in namesakes]
        return 2 * sum(alike) > len(alike)

    def _may_be(self, dataset: str) -> bool:
        if self.dataset == SOME_BENCHMARK:
            return dataset in PUBLIC_BENCHMARKS
        # A name of the user's own rules nothing out.
        return self.dataset == dataset or self.dataset not in (*BENCHMARKS, "synthetic")


def _training_part(records: list[Record]) -> set[Label]:
    """With no better evidence, a model trained on whoever its dataset offers for training."""
    return {r.identity for r in records if r.source and r.source.part == "train"}


def _is_stated(source: Source) -> bool:
    return source.settings.get("split") == "stated"


def _by_person(records: Sequence[Record]) -> dict[Label, list[Record]]:
    people = defaultdict(list)
    for record in records:
        people[record.identity].append(record)
    return people


def _marks(record: Record) -> Iterator[str]:
    """A digest for later pictures in the same folder, and one that follows a picture anywhere."""
    with suppress(OSError):
        folder = record.paths[0].absolute().parent
        # The folder's number on its disk keeps anyone from testing guessed names.
        yield _digest(ascii((str(folder), folder.stat().st_ino, record.identity)).encode())
        yield _digest(record.paths[0].read_bytes())


def _likenesses(records: list[Record]) -> Iterator[str]:
    """Digests of one person's first pictures, so coarse that re-encoding often keeps them."""
    ordered = sorted(records, key=lambda r: (r.modality, r.paths[0].stem, str(r.camera)))
    for record in ordered[:LIKENESSES_PER_PERSON]:
        with suppress(OSError, ValueError):
            grey = Image.fromarray(load_image(record.paths[0])).convert("L")
            levels = np.asarray(grey.resize((2, 6), Image.Resampling.BOX)) // 16
            if np.ptp(levels):
                yield LIKENESS + _digest(ascii((str(record.identity), levels.tolist())).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
