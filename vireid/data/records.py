"""What every reader returns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vireid.protocols import Protocol

Modality = Literal["visible", "infrared"]
Label = int | str


@dataclass(frozen=True, slots=True)
class Record:
    """One image, or one tracklet, of one person.

    Attributes:
        paths: The image file, or a tracklet's frames in order.
        identity: The dataset's own name for the person.
        modality: ``"visible"`` or ``"infrared"``.
        camera: The camera, if known.
        shape_paths: One shape map per path, or none.
    """

    paths: tuple[Path, ...]
    identity: Label
    modality: Modality
    camera: Label | None = None
    shape_paths: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """Training records, test records of other people, and the way to score the latter.

    Attributes:
        name: For reports.
        train: Records to train on.
        test: Records to embed, once, for every protocol.
        protocol: Builds a :class:`~vireid.protocols.Protocol` whose indices refer to ``test``.
            With no argument it gives the dataset's headline setting; see each reader's keywords.
    """

    name: str
    train: list[Record]
    test: list[Record]
    protocol: Callable[..., Protocol]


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
