"""Records, and the datasets that every reader makes of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from vireid._utils import some
from vireid.features import FeatureSet
from vireid.protocols import Protocol, choose_protocol

Modality = Literal["visible", "infrared"]
Label = int | str


class Source(NamedTuple):
    """Where a record comes from, so that its feature is scored as its dataset would score it."""

    dataset: str
    root: Path
    settings: dict[str, Any]
    parts: Mapping[str, list["Record"]]  # The whole dataset.
    part: str  # "train", "val", "test", "query" or "gallery"


@dataclass(frozen=True, slots=True)
class Record:
    """One image, or one tracklet, of one person.

    Attributes:
        paths: The image file, or a tracklet's frames in order.
        identity: The dataset's own name for the person.
        modality: ``"visible"`` or ``"infrared"``.
        camera: The camera, if known.
        shape_paths: One shape map per path, or none.
        source: Set by the readers: the dataset, and the part of it, that holds the record.
    """

    paths: tuple[Path, ...]
    identity: Label
    modality: Modality
    camera: Label | None = None
    shape_paths: tuple[Path, ...] = ()
    source: Source | None = field(default=None, compare=False, repr=False)


def check_records(records: Sequence[Record]) -> None:
    if not isinstance(records, Sequence) or not records or not isinstance(records[0], Record):
        raise ValueError(
            "records must be a non-empty list of Record, such as a dataset's train or test, "
            f"got {'an empty' if records == [] else 'a'} {type(records).__name__}"
        )


def class_labels(records: Iterable[Record]) -> dict[Label, int]:
    """Number the identities 0…C−1 in ascending order, alike in every process."""
    identities = sorted({record.identity for record in records})
    return {identity: label for label, identity in enumerate(identities)}


def paired_people(records: Iterable[Record]) -> frozenset[Label]:
    """Those who were seen in both modalities."""
    seen = {(record.identity, record.modality) for record in records}
    return frozenset(name for name, _ in seen if {(name, "visible"), (name, "infrared")} <= seen)


def labels_of(records: Sequence[Record]) -> FeatureSet:
    """The records' labels and all that their protocol needs, around placeholder features."""
    check_records(records)
    cameras = [record.camera for record in records]
    sources = [record.source for record in records if record.source]
    # Records that were made by hand, or are of several datasets, have no dataset's protocol.
    is_one = len(sources) == len(records) and all(one[:3] == sources[0][:3] for one in sources)
    parts = [source.part for source in sources]
    has_roles = is_one and set(parts) <= {"query", "gallery"}
    return FeatureSet(
        np.ones((len(records), 1)),
        [record.identity for record in records],
        None if None in cameras else cameras,
        [record.modality for record in records],
        [record.paths[0] for record in records],
        dataset=sources[0].dataset if is_one else None,
        is_query=np.array(parts) == "query" if has_roles else None,
        settings=dict(sources[0].settings) if is_one else None,
    )


@dataclass(frozen=True)
class Dataset:
    """Training records, test records of other people, and the way to score the latter.

    Attributes:
        name: For reports.
        train: Records to train on.
        test: Records to embed, once, for every protocol.
        protocol: Builds a :class:`~vireid.protocols.Protocol` whose indices refer to ``test``.
            It takes the keywords of :func:`~vireid.evaluation.choose_protocol`. By default the
            infrared records search the visible ones.
        val: Records of further people, for validation.
        root: The folder or CSV file that was read.
        settings: What the protocol needs or reports, such as RegDB's split.
        stated: False if the split is only the reader's default, which a trained model replaces.
        ignored: Files in the tree that were not read as pictures.
    """

    name: str
    train: list[Record]
    test: list[Record]
    protocol: Any = None
    val: list[Record] = field(default_factory=list)
    root: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    stated: bool = True
    ignored: Sequence[Path] = ()

    def __post_init__(self) -> None:
        usual = partial(_protocol, self.test, self.root or self.name, "", dataset=self.name)
        vars(usual)["is_usual"] = True  # So that replace(dataset, test=...) makes a new one.
        if self.protocol is None or hasattr(self.protocol, "is_usual"):
            object.__setattr__(self, "protocol", usual)

    @property
    def records(self) -> list[Record]:
        """Every record, whatever its part."""
        return self.train + self.val + self.test

    def __str__(self) -> str:
        """Who was read, so that folders that were mistaken for people or cameras show."""
        people = sorted({record.identity for record in self.records})
        cameras = sorted({str(r.camera) for r in self.records if r.camera is not None})
        return f"{self.root or self.name}: people {some(people)}; cameras {some(cameras) or 'none'}"


def assemble(
    name: str,
    root: Path,
    parts: Mapping[str, list[Record]],
    settings: dict[str, Any],
    advice: str = "",
    **rest: Any,
) -> Dataset:
    """A dataset whose records know where they come from. ``advice`` is for too small a test set."""

    def part(which: str) -> list[Record]:
        source = Source(name, root, settings, parts, which)
        return [
            Record(r.paths, r.identity, r.modality, r.camera, r.shape_paths, source)
            for r in parts.get(which, ())
        ]

    test = part("test") + part("query") + part("gallery")
    protocol = partial(_protocol, test, root, advice)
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


def _protocol(test: list[Record], root: object, advice: str, **options: Any) -> Protocol:
    queries, gallery = (
        {record.identity for record in test if record.source and record.source.part == role}
        for role in ("query", "gallery")
    )
    if len(found := queries & gallery if queries else paired_people(test)) < 2:
        raise ValueError(
            f"{root}: a score needs at least two test people who are among both the queries and "
            f"the gallery, got {len(found)}{advice}"
        )
    return choose_protocol(labels_of(test), **options)
