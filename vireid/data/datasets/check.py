"""Checking every file of a dataset before training on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vireid._utils import some, track
from vireid.data.datasets.records import Dataset, Record, paired_people
from vireid.data.images import Range, check_value_range, decode, load_image
from vireid.data.images.maps import load_shape
from vireid.data.loading.ahead import in_threads

KINDS = ("identities", "visible images", "infrared images")
COUNTED = [f"{part} {kind}" for part in ("training", "test") for kind in KINDS]
PUBLISHED = {
    "sysu": dict(zip(COUNTED, (395, 22_258, 11_909, 96, 6_775, 3_803), strict=True)),
    "regdb": dict(zip(COUNTED, (206, 2_060, 2_060, 206, 2_060, 2_060), strict=True)),
    "llcm": dict(zip(COUNTED, (713, 16_946, 13_975, 351, 8_680, 7_166), strict=True)),
    "vcm": {"training identities": 500, "training tracklets": 11_061}
    | {"test identities": 427, "test tracklets": 10_802},
}
UNLISTED = "training images with no shape map listed"
FAULTS = [f"{how} images" for how in ("missing", "unreadable", "flat")]
FAULTS += [f"{how} shape maps" for how in ("missing", "unreadable", "blank")] + [UNLISTED]
BLANK_BELOW = 0.01  # of the map covered by the body
FLAT_LEVELS = 32  # A deep picture is flat if it loses values, and no more than these are left.
RECORDS_PER_TASK = 64


@dataclass(frozen=True)
class DatasetReport:
    """What :func:`check_dataset` found. ``str(report)`` gives it in full.

    Attributes:
        name: The dataset's name.
        counts: Numbers of identities, images and shape maps, by description.
        published: The benchmark's published numbers, under the same keys.
        faults: Files under ``"missing images"``, ``"unreadable images"``, ``"flat images"``,
            ``"missing shape maps"``, ``"unreadable shape maps"``, ``"blank shape maps"`` and, for
            gaps in a CSV file's shape column, ``"training images with no shape map listed"``.
        one_modality: Identities that were seen in one modality only.
        ignored: Files in the tree that are not pictures, and so were not read.
        summary: The first few people and cameras.
    """

    name: str
    counts: dict[str, int]
    published: dict[str, int]
    faults: dict[str, list[Path]]
    one_modality: list[int | str]
    ignored: Sequence[Path] = ()
    summary: str = ""

    @property
    def ok(self) -> bool:
        """Whether every file is usable. A sound subset of a benchmark is ok too."""
        return not any(self.faults.values())

    def __str__(self) -> str:
        lines = [f"{self.name:<28}{'found':>9}{'published' if self.published else '':>11}".rstrip()]
        for what, count in self.counts.items():
            published = f"{self.published[what]:>11,}" if what in self.published else ""
            lines.append(f"{what:<28}{count:>9,}{published}")
        if any(self.counts[what] != count for what, count in self.published.items()):
            lines.append("The counts differ from the published ones.")
            if self.name == "vcm":
                lines.append("Published counts include tracklets under 12 frames; these do not.")
        lines.append(self.summary)
        if self.one_modality:
            lines.append(f"Identities seen in one modality only: {some(self.one_modality, 20)}.")
        if self.ignored:
            lines.append(f"Files that were not read as pictures: {some(self.ignored, 20)}.")
        for fault, paths in self.faults.items():
            if paths:
                lines += [f"{fault.capitalize()} ({len(paths):,}):", *(f"  {p}" for p in paths)]
        if self.faults.get("flat images"):
            lines.append("To mend flat images, state the sensor's value_range (--value-range).")
        if self.ok:
            lines.append("Every file is usable.")
        return "\n".join(lines)


def check_dataset(
    dataset: Dataset, *, value_range: Range | None = None, progress: bool | None = False
) -> DatasetReport:
    """Count a dataset, and decode every image and shape map in it.

    :ref:`The manual <checking>` says what counts as a fault, and how to list all missing files.

    Args:
        dataset: From any reader.
        value_range: As for :func:`load_image`.
        progress: Show a progress bar; with None, only if tqdm is installed.

    Example:
        >>> from pathlib import Path
        >>> record = Record((Path("gone.jpg"),), "Ana", "visible")
        >>> report = check_dataset(Dataset("mine", [record], [], protocol=None))
        >>> report.ok, [path.name for path in report.faults["missing images"]]
        (False, ['gone.jpg'])
    """
    records = dataset.records
    tasks = [records[at : at + RECORDS_PER_TASK] for at in range(0, len(records), RECORDS_PER_TASK)]
    faults: dict[str, list[Path]] = {fault: [] for fault in FAULTS}
    check_value_range(value_range)
    inspected = in_threads(partial(_inspect, value_range), tasks)
    for found in track(inspected, "Checking", len(tasks), progress):
        for fault, path in found:
            faults[fault].append(path)
    counts = {}
    validation = {"validation": dataset.val} if dataset.val else {}
    for part, group in {"training": dataset.train, **validation, "test": dataset.test}.items():
        counts[f"{part} identities"] = len({record.identity for record in group})
        if any(len(record.paths) > 1 for record in records):
            counts[f"{part} tracklets"] = len(group)
        for modality in ("visible", "infrared"):
            images = sum(len(record.paths) for record in group if record.modality == modality)
            counts[f"{part} {modality} images"] = images
    maps = sum(len(record.shape_paths) for record in records)
    counts["shape maps"] = maps - len(faults["missing shape maps"])
    if maps:
        faults[UNLISTED] = [r.paths[0] for r in dataset.train if not r.shape_paths]
        unmapped = (record for record in dataset.test if not record.shape_paths)
        counts["test images without a map"] = sum(len(record.paths) for record in unmapped)
    unpaired = sorted({record.identity for record in records} - paired_people(records))
    published = dict(PUBLISHED.get(dataset.name, {}))
    remarks = unpaired, dataset.ignored, str(dataset)
    return DatasetReport(dataset.name, counts, published, faults, *remarks)


def _inspect(value_range: Range | None, records: list[Record]) -> list[tuple[str, Path]]:
    found = []
    for record in records:
        for kind, paths in (("images", record.paths), ("shape maps", record.shape_paths)):
            for path in paths:
                try:
                    if kind == "images" and _is_flat(path, value_range):
                        found.append(("flat images", path))
                    if kind == "shape maps" and load_shape(path).mean() < 255 * BLANK_BELOW:
                        found.append(("blank shape maps", path))
                except FileNotFoundError:
                    found.append((f"missing {kind}", path))
                except (OSError, ValueError):
                    found.append((f"unreadable {kind}", path))
    return found


def _is_flat(path: Path, value_range: Range | None) -> bool:
    if not isinstance(values := decode(path), np.ndarray):
        return False
    levels = len(np.unique(load_image(path, value_range=value_range)))
    return levels <= FLAT_LEVELS and 2 * levels < len(np.unique(values))
