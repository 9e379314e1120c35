"""Finding a dataset's images and shape maps, with one listing per folder and no stat per file."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from PIL import Image

from vireid._utils import StrPath, some
from vireid.data.datasets.records import Dataset, Label, Modality, Record, assemble

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"),
    *(".jfif", ".jpe", ".pjpeg", ".gif", ".avif", ".jp2", ".pnm"),
    # Pillow reads these only with a plug-in. Listed, they fail by name and do not vanish.
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"),
)
SHAPE_SUFFIXES = (".png", ".npy", *IMAGE_SUFFIXES[1:])  # in order of preference
SYSTEM_FILES = ("thumbs.db", "desktop.ini")
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")


class MissingFilesError(FileNotFoundError):
    """A dataset lacks images or training shape maps.

    Attributes:
        dataset: The dataset as it is listed, absent files included, for
            :func:`~vireid.data.check_dataset` to report on.
    """

    def __init__(self, message: str, dataset: Dataset) -> None:
        super().__init__(f"{message} `vireid check` lists every such file.")
        self.dataset = dataset

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return FileNotFoundError, (str(self),)


def existing_folder(name: str, folder: StrPath) -> Path:
    """``folder`` as an absolute path, so that records outlive a change of directory."""
    path = Path(folder).expanduser().absolute()
    if not path.is_dir():
        raise FileNotFoundError(f"{name} must be a folder, but there is none at {path}")
    return path


def list_folder(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """Sorted names of the subfolders, images and other files in ``folder``, less hidden ones."""
    folders, images, others = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(entry.name)
            elif entry.name.lower() not in SYSTEM_FILES:
                others.append(entry.name)
    return sorted(folders), sorted(images), sorted(others)


def walk_images(
    folder: Path, skip: Sequence[Path] = (), ignored: list[Path] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that holds images, with their names. Links are followed, but not in circles.

    A file with an unknown suffix is judged by its content; if it is no image, it joins ``ignored``.
    """
    real = folder.resolve()
    if real not in skip:
        subfolders, images, others = list_folder(folder)
        for name in others:
            if (folder / name).is_file() and _is_image(folder / name):  # A pipe would block.
                images.append(name)
            elif ignored is not None:
                ignored.append(folder / name)
        if images:
            yield folder, sorted(images)
        for name in subfolders:
            yield from walk_images(folder / name, (*skip, real), ignored)


def _is_image(path: Path) -> bool:
    try:
        Image.open(path, formats=("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def map_stems(images: Iterable[str]) -> dict[str, list[str]]:
    """What each of a folder's images may call its map, less the suffix; the most specific first.

    A name that two images could claim belongs to neither.
    """
    # SCHP cuts four letters off, so that a.jpeg gives "a.".
    stems = {one: dict.fromkeys([one, max(stem(one), one[:-4]), stem(one)]) for one in images}
    claims = Counter(name for names in stems.values() for name in names)
    return {image: [name for name in names if claims[name] == 1] for image, names in stems.items()}


def usual_map_name(image: str, stems: Sequence[str]) -> str:
    return f"{stem(image) if stem(image) in stems else image}.png"


class Tree:
    """Images under ``root`` and their shape maps under ``shapes``, noting what is absent."""

    def __init__(self, root: StrPath, shapes: StrPath | None) -> None:
        self.root = existing_folder("root", root)
        self.shapes = None if shapes is None else existing_folder("shapes", shapes)
        if self.shapes is not None and self.shapes.samefile(self.root):
            raise ValueError(f"shapes must be a folder other than the images' own, got {shapes}")
        self._listings: dict[Path, dict[str, Path]] = {}
        self._maps: dict[Path, tuple[Path, dict[str, str]]] = {}
        self.absent: set[Path] = set()
        self.ignored: list[Path] = []

    def find(self, folder: Path, name: str) -> Path:
        """The file ``name`` in ``folder``, noted if it is absent."""
        path = self._listing(folder).get(name)
        if path is None:
            path = folder / name
            if not path.is_file():  # some file systems ignore case and accent encoding
                self.absent.add(path)
        return path

    def record(
        self, folder: Path, names: Sequence[str], identity: Label, modality: Modality, camera: Any
    ) -> Record:
        """The record of one image, or one tracklet's frames, in ``folder``."""
        paths = tuple([self.find(folder, name) for name in names])
        if self.shapes is None:
            return Record(paths, identity, modality, camera)
        if folder not in self._maps:
            mirror = self.shapes / folder.relative_to(self.root)
            self._maps[folder] = mirror, self._pair(folder, mirror)
        mirror, maps = self._maps[folder]
        shapes = [self.find(mirror, maps.get(name) or f"{stem(name)}.png") for name in names]
        return Record(paths, identity, modality, camera, tuple(shapes))

    def dataset(
        self, name: str, root: Path, parts: dict[str, list[Record]], *rest: Any, stated: bool = True
    ) -> Dataset:
        """:func:`assemble`, unless the parts share people or lack files."""
        for part in parts.keys() - {"train"} if self.absent else ():  # Only training needs maps.
            parts[part] = [
                r if self.absent.isdisjoint(r.shape_paths) else replace(r, shape_paths=())
                for r in parts[part]
            ]
        dataset = assemble(name, root, parts, *rest, stated=stated, ignored=self.ignored)
        groups = {"training": dataset.train, "validation": dataset.val, "test": dataset.test}
        people = {group: {r.identity for r in records} for group, records in groups.items()}
        for first, second in combinations(people, 2):
            if shared := sorted(people[first] & people[second]):
                raise ValueError(
                    f"{root}: {first} and {second} identities must differ, "
                    f"but both sets hold {some(shared)}"
                )
        records = dataset.records if self.absent else []
        images = [path for r in records for path in r.paths if path in self.absent]
        maps = [path for r in records for path in r.shape_paths if path in self.absent]
        missing = {"images": images, "training shape maps": maps}
        if faults := [f"Missing {kind}: {some(own)}." for kind, own in missing.items() if own]:
            raise MissingFilesError(" ".join(faults), dataset)
        return dataset

    def _pair(self, folder: Path, mirror: Path) -> dict[str, str]:
        """The name of each image's map: the one that is there, or else the usual one."""
        images = [name for name in self._listing(folder) if name.lower().endswith(IMAGE_SUFFIXES)]
        found = {stem(one) + one[len(stem(one)) :].lower(): one for one in self._listing(mirror)}
        maps = {}
        for image, stems in map_stems(images).items():
            names = (found.get(one + suffix) for one in stems for suffix in SHAPE_SUFFIXES)
            maps[image] = next(filter(None, names), usual_map_name(image, stems))
        return maps

    def _listing(self, folder: Path) -> dict[str, Path]:
        if (listing := self._listings.get(folder)) is None:
            paths = folder.iterdir() if folder.is_dir() else ()
            listing = self._listings[folder] = {path.name: path for path in paths}
        return listing
