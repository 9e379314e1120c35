"""Finding a dataset's images and shape maps, with one listing per folder and no stat per file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from PIL import Image

from vireid._files import StrPath
from vireid.data._map_names import MapNames, stem
from vireid.data.dataset import Dataset, assemble
from vireid.data.records import Label, Modality, Record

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
        super().__init__(f"{message} `python -m vireid check` lists every such file.")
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
            if _is_image(folder / name):
                images.append(name)
            elif ignored is not None:
                ignored.append(folder / name)
        if images:
            yield folder, sorted(images)
        for name in subfolders:
            yield from walk_images(folder / name, (*skip, real), ignored)


def _is_image(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few of ``items``, for a message."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more


class Tree:
    """Images under ``root`` and their shape maps under ``shapes``, noting what is absent."""

    def __init__(self, root: StrPath, shapes: StrPath | None) -> None:
        self.root = existing_folder("root", root)
        self.shapes = None if shapes is None else existing_folder("shapes", shapes)
        if self.shapes is not None and self.shapes.samefile(self.root):
            raise ValueError(f"shapes must be a folder other than the images' own, got {shapes}")
        self._listings: dict[Path, dict[str, Path]] = {}
        self._shape_folders: dict[Path, tuple[Path, MapNames]] = {}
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
        self,
        folder: Path,
        names: Sequence[str],
        identity: Label,
        modality: Modality,
        camera: Label | None,
    ) -> Record:
        """The record of one image, or one tracklet's frames, in ``folder``."""
        paths = tuple([self.find(folder, name) for name in names])
        if self.shapes is None:
            return Record(paths, identity, modality, camera)
        if folder not in self._shape_folders:
            mirror = self.shapes / folder.relative_to(self.root)
            images = [n for n in self._listing(folder) if n.lower().endswith(IMAGE_SUFFIXES)]
            maps = MapNames(images, self._listing(mirror), SHAPE_SUFFIXES)
            self._shape_folders[folder] = mirror, maps
        shape_paths = tuple([self._shape(*self._shape_folders[folder], name) for name in names])
        return Record(paths, identity, modality, camera, shape_paths)

    def dataset(
        self,
        name: str,
        parts: dict[str, list[Record]],
        settings: dict[str, Any],
        *,
        root: Path | None = None,
        stated: bool = True,
    ) -> Dataset:
        """The finished dataset, unless it leaks identities or lacks files."""
        root = root or self.root
        for part in parts.keys() - {"train"} if self.absent else ():
            parts[part] = [
                r if self.absent.isdisjoint(r.shape_paths) else replace(r, shape_paths=())
                for r in parts[part]
            ]
        dataset = assemble(name, root, parts, settings, stated=stated, ignored=self.ignored)
        groups = {"training": dataset.train, "validation": dataset.val, "test": dataset.test}
        people = {group: {r.identity for r in records} for group, records in groups.items()}
        for first, second in combinations(people, 2):
            if shared := sorted(people[first] & people[second]):
                raise ValueError(
                    f"{root}: {first} and {second} identities must differ, "
                    f"but both sets hold {some(shared)}"
                )
        if not self.absent:
            return dataset
        missing = {
            "images": [p for r in dataset.records for p in r.paths if p in self.absent],
            "training shape maps": [
                p for r in dataset.train for p in r.shape_paths if p in self.absent
            ],
        }
        faults = [f"Missing {kind}: {some(paths)}." for kind, paths in missing.items() if paths]
        if faults:
            raise MissingFilesError(" ".join(faults), dataset)
        return dataset

    def _listing(self, folder: Path) -> dict[str, Path]:
        if (listing := self._listings.get(folder)) is None:
            paths = folder.iterdir() if folder.is_dir() else ()
            listing = self._listings[folder] = {path.name: path for path in paths}
        return listing

    def _shape(self, folder: Path, maps: MapNames, image: str) -> Path:
        name = maps.of(image)
        if name is None and (rivals := maps.rivals(image)):
            raise ValueError(
                f"{folder}: expected a shape map for each of {some(rivals)}, got one that could "
                f"be any of theirs; name them {some([f'{rival}.png' for rival in rivals])}"
            )
        return self.find(folder, name or f"{stem(image)}.png")
