"""What every reader returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vireid.data._split import advice
from vireid.data.records import Label, Record, Source, describe, paired_people
from vireid.evaluation import choose_protocol
from vireid.protocols import Protocol


@dataclass(frozen=True)
class Dataset:
    """Training records, test records of other people, and the way to score the latter.

    Attributes:
        name: For reports.
        train: Records to train on.
        test: Records to embed, once, for every protocol.
        protocol: Builds a :class:`~vireid.protocols.Protocol` whose indices refer to ``test``.
            It takes the keywords of :func:`~vireid.evaluation.choose_protocol`.
        val: Records of further people, for validation.
        root: The folder or CSV file that was read.
        settings: What the protocol needs or reports, such as RegDB's split.
        stated: False if the split is only the reader's default, which a trained model replaces.
        ignored: Files in the tree that were not read as pictures.
    """

    name: str
    train: list[Record]
    test: list[Record]
    protocol: Callable[..., Protocol]
    val: list[Record] = field(default_factory=list)
    root: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    stated: bool = True
    ignored: Sequence[Path] = ()

    @property
    def records(self) -> list[Record]:
        """Every record, whatever its part."""
        return self.train + self.val + self.test


def assemble(
    name: str, root: Path, parts: Mapping[str, list[Record]], settings: dict[str, Any], **rest: Any
) -> Dataset:
    """A dataset whose records know where they come from."""
    paired = paired_people(record for records in parts.values() for record in records)

    def part(which: str) -> list[Record]:
        source = Source(name, root, settings, paired, which)
        return [
            Record(r.paths, r.identity, r.modality, r.camera, r.shape_paths, source)
            for r in parts.get(which, ())
        ]

    test = part("test") + part("query") + part("gallery")
    protocol = partial(_protocol, test, root, advice(paired, settings))
    return Dataset(name, part("train"), test, protocol, part("val"), root, settings, **rest)


def resplit(dataset: Dataset, trained: Collection[Label], settings: dict[str, Any]) -> Dataset:
    """The same records, with the people in ``trained`` for training and all others for testing."""
    assert dataset.root is not None
    parts: dict[str, list[Record]] = {"train": [], "test": []}
    for record in sorted(dataset.records, key=lambda record: record.identity):
        parts["train" if record.identity in trained else "test"].append(record)
    return assemble(dataset.name, dataset.root, parts, settings, ignored=dataset.ignored)


def hold_out(dataset: Dataset, people: Collection[Label]) -> Dataset:
    """The dataset with ``people``, and nobody else, for validation."""
    train = [record for record in dataset.train if record.identity not in people]
    val = [record for record in dataset.train + dataset.val if record.identity in people]
    return replace(dataset, train=train, val=val)


def _protocol(test: list[Record], root: Path, advice: str, **options: Any) -> Protocol:
    labels = describe(test) if test else None
    if labels is not None and labels.is_query is not None:
        found = set(labels.identities[labels.is_query]) & set(labels.identities[~labels.is_query])
    else:
        found = set(paired_people(test))
    if labels is None or len(found) < 2:
        raise ValueError(
            f"{root}: a score needs at least two test people who are among both the queries and "
            f"the gallery, got {len(found)}{advice}"
        )
    return choose_protocol(labels, **options)
