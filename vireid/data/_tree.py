"""Finding a dataset's images and shape maps, with one listing per folder and no stat per file."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vireid._files import StrPath
from vireid.data.records import Dataset, Label, Modality, Record
from vireid.protocols import Protocol

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
SHAPE_SUFFIXES = (".png", ".npy", *IMAGE_SUFFIXES[1:])  # in order of preference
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


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Sorted names of the subfolders and of the images in ``folder``, hidden ones left out."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(entry.name)
    return sorted(folders), sorted(images)


def walk_images(folder: Path, skip: Sequence[Path] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that holds images, with their names. Links are followed, but not in circles."""
    real = folder.resolve()
    if real not in skip:
        subfolders, images = list_folder(folder)
        if images:
            yield folder, images
        for name in subfolders:
            yield from walk_images(folder / name, (*skip, real))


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
        self._shape_folders: dict[Path, Path] = {}
        self.absent: set[Path] = set()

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
        if (mirror := self._shape_folders.get(folder)) is None:
            mirror = self._shape_folders[folder] = self.shapes / folder.relative_to(self.root)
        maps = self._listing(mirror)
        shape_paths = tuple([self._shape(mirror, maps, name) for name in names])
        return Record(paths, identity, modality, camera, shape_paths)

    def dataset(
        self, name: str, train: list[Record], test: list[Record], protocol: Callable[..., Protocol]
    ) -> Dataset:
        """The finished dataset, unless it leaks identities or lacks files."""
        if shared := sorted({r.identity for r in train} & {r.identity for r in test}):
            raise ValueError(
                f"{self.root}: training and test identities must differ, "
                f"but both sets hold {some(shared)}"
            )
        if not self.absent:
            return Dataset(name, train, test, protocol)
        test = [
            r
            if self.absent.isdisjoint(r.shape_paths)
            else Record(r.paths, r.identity, r.modality, r.camera)
            for r in test
        ]
        dataset = Dataset(name, train, test, protocol)
        missing = {
            "images": [p for r in train + test for p in r.paths if p in self.absent],
            "training shape maps": [p for r in train for p in r.shape_paths if p in self.absent],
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

    def _shape(self, folder: Path, maps: dict[str, Path], image: str) -> Path:
        if path := maps.get(image + ".png"):  # tells a.jpg's map from a.tif's
            return path
        stem = image.rpartition(".")[0]
        for suffix in SHAPE_SUFFIXES:
            if path := maps.get(stem + suffix):
                return path
        return maps.get(image) or self.find(folder, stem + ".png")
