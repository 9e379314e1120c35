"""Whom a model trained on. Testing, validation and fine-tuning all ask here.

The manual's "People whom the model trained on" gives the rule.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from vireid._utils import some
from vireid._utils.arrays import SAME_PEOPLE_QUESTION
from vireid._utils.benchmarks import BENCHMARKS, PUBLIC_BENCHMARKS
from vireid.data import Dataset, Record, load_image
from vireid.data.datasets.records import Label, check_records

#: The dataset of a checkpoint from another code base, which names none.
SOME_BENCHMARK = "a public benchmark"


class UnknownPeopleError(ValueError):
    """The pictures may show the model's training people, and only the user can tell."""


class Cohort(NamedTuple):
    """The people of one round of training. Exported weights know their number, but no names."""

    names: Sequence[Label]
    marks: Sequence[str]  # Digests of their pictures' files.
    size: int = 0

    @classmethod
    def of(cls, records: Sequence[Record], others: Sequence[Record] = ()) -> "Cohort":
        """A picture that is filed under two people, here or among ``others``, marks neither."""
        owners, names = defaultdict(set), {record.identity for record in records}
        for record in (*records, *others):
            owners[_mark(record)].add(record.identity)
        marks = [mark for mark, who in owners.items() if mark and len(who) == 1 and who <= names]
        return cls(sorted(names), sorted(marks))

    def namesakes(self, records: Iterable[Record], spell: Callable[[Any], str] = str) -> set[Label]:
        names = set(map(spell, self.names))
        return {record.identity for record in records if spell(record.identity) in names}


def training_part(records: Sequence[Record]) -> set[Label]:
    """With no better evidence, a model trained on whoever its dataset offers for training."""
    source = records[0].source
    return {record.identity for record in source.parts.get("train", ())} if source else set()


@dataclass(frozen=True)
class TrainingSet:
    """What is known of a model's training people. Every field may be unknown."""

    dataset: str | None = None
    root: str | None = None
    split: int | None = None  # RegDB's.
    cohorts: Sequence[Cohort] = (Cohort((), ()),)  # Its own, then those of its starting weights.
    presumed: Callable[[Sequence[Record]], set[Label]] = training_part  # Where nothing else tells.

    @classmethod
    def of(cls, trained: Dataset | Sequence[Record]) -> "TrainingSet":
        """Of these records, or of a dataset's training records."""
        records = trained.train if isinstance(trained, Dataset) else trained
        check_records(records)
        # A benchmark is scored as it is, even if its owners filed one picture under two people.
        is_benchmark = isinstance(trained, Dataset) and trained.name in PUBLIC_BENCHMARKS
        cohorts = [Cohort.of(records, trained.val + trained.test if is_benchmark else ())]  # type: ignore[union-attr]
        if (source := records[0].source) is None:
            return cls(cohorts=cohorts)
        split = source.settings.get("split") if source.dataset == "regdb" else None
        return cls(source.dataset, str(source.root), split, cohorts)

    @property
    def marks(self) -> set[str]:
        return {mark for cohort in self.cohorts for mark in cohort.marks}

    def recognise(self, records: Sequence[Record], same_people: bool | None = None) -> list[bool]:
        """For each record, whether the model trained on its person; or UnknownPeopleError."""
        groups = defaultdict(list)
        for record in records:
            groups[record.source and record.source.root].append(record)
        people = {root: self._trained(group, same_people) for root, group in groups.items()}
        return [r.identity in people[r.source and r.source.root] for r in records]

    def among(self, records: Sequence[Record], same_people: bool | None = None) -> list[Record]:
        """The records that :meth:`recognise` picks."""
        return list(compress(records, self.recognise(records, same_people)))

    def _trained(self, records: list[Record], same_people: bool | None) -> set[Label]:
        """The trained people in records that all come from one folder."""
        source, own = records[0].source, self.cohorts[0]
        name = source.dataset if source else None
        if name == self.dataset == "regdb" and source and source.settings["split"] != self.split:
            return {record.identity for record in records}  # Any two splits share people.
        if name in PUBLIC_BENCHMARKS:  # Its name says which dataset it is.
            is_other = self.dataset != name and self.dataset in (*BENCHMARKS, "synthetic")
            return set(self.pictured(records)) | (set() if is_other else training_part(records))
        if not self.marks:
            if name and self.dataset in (*PUBLIC_BENCHMARKS, SOME_BENCHMARK):
                return set()
            are_class_numbers = list(own.names) == list(range(len(own.names)))
            return self.presumed(records) if are_class_numbers else own.namesakes(records)
        everyone = [r for part in source.parts.values() for r in part] if source else records
        if pictured := self.pictured(everyone):
            matched = [one for one in self.cohorts if set(pictured.values()) & set(one.marks)]
            return set(pictured).union(*(cohort.namesakes(records) for cohort in matched))
        namesakes = set().union(*(one.namesakes(everyone, _plain_name) for one in self.cohorts))
        nameless = [cohort for cohort in self.cohorts if not cohort.names]
        if same_people is False or not (namesakes or nameless):
            return set()
        if same_people is None:
            names = f"trained on {some(sorted(namesakes), 3)}" if namesakes else "knows no names"
            raise UnknownPeopleError(
                f"{source.root if source else 'this set'} holds none of the model's training "
                f"pictures, but the model {names}. {SAME_PEOPLE_QUESTION}"
            )
        presumed = self.presumed(records) if nameless else set()
        if not namesakes and len(presumed) < max(1, nameless[0].size):
            raise ValueError(
                "the model knows no names, so split this copy as its training data was split: "
                "give the test fraction that it trained with"
            )
        return namesakes | presumed

    def pictured(self, records: Sequence[Record]) -> dict[Label, str]:
        """Each person who has a training picture, and its mark. A blank picture does not count."""
        marks, found = self.marks, {}
        for record in records if marks else ():
            mark = "" if record.identity in found else _mark(record)
            if mark in marks and np.ptp(load_image(record.paths[0]), axis=(0, 1)).any():
                found[record.identity] = mark
        return found


def _plain_name(name: Label) -> str:
    """Converting a folder may change its names' letter case, or pad their numbers with zeros."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", str(name).casefold())


def _mark(record: Record) -> str:
    """A digest of the record's first file, or "" if it has none that can be read."""
    try:
        return hashlib.sha256(record.paths[0].read_bytes()).hexdigest()[:16]
    except (IndexError, OSError):  # Whoever needs the picture reports it.
        return ""
