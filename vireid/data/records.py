"""Records: what a dataset is made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from vireid.features import FeatureSet

Modality = Literal["visible", "infrared"]
Label = int | str


class Source(NamedTuple):
    """Where a record comes from, so that its feature is scored as its dataset would score it."""

    dataset: str
    root: Path
    settings: dict[str, Any]
    paired: frozenset[Label]  # The dataset's people who were seen in both modalities.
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
    """Number the identities 0…C−1 in ascending order, alike in every process.

    >>> class_labels(Record((), name, "visible") for name in "bac")
    {'a': 0, 'b': 1, 'c': 2}
    """
    identities = sorted({record.identity for record in records})
    return {identity: label for label, identity in enumerate(identities)}


def paired_people(records: Iterable[Record]) -> frozenset[Label]:
    """Those who were seen in both modalities."""
    seen = {(record.identity, record.modality) for record in records}
    return frozenset(
        name for name, kind in seen if kind == "visible" and (name, "infrared") in seen
    )


def describe(records: Sequence[Record]) -> FeatureSet:
    """The records' labels and all that their protocol needs, around placeholder features."""
    check_records(records)
    cameras, first = [record.camera for record in records], records[0].source
    sources = [r.source for r in records if first and r.source and r.source[:3] == first[:3]]
    first = first if len(sources) == len(records) else None
    parts = [source.part for source in sources]
    has_roles = first and set(parts) <= {"query", "gallery"}
    return FeatureSet(
        np.ones((len(records), 1)),
        [record.identity for record in records],
        None if None in cameras else cameras,
        [record.modality for record in records],
        [record.paths[0] for record in records],
        dataset=first.dataset if first else None,
        is_query=np.array(parts) == "query" if has_roles else None,
        settings=dict(first.settings) if first else None,
    )
