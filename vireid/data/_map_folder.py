"""A folder of made shape maps: its settings, and which picture each map was made from."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vireid._files import atomic_write, check_version, write_json
from vireid.data._map_names import shared_stems, stem
from vireid.data._tree import walk_images
from vireid.data.images import load_image, read_file
from vireid.data.shapes import load_shape

FORMAT_VERSION = 2  # version 1 had no journal
CONTACT_SHEET = "contact_sheet.png"
ROUNDING = 8  # grey levels by which one model's maps may differ between devices


class Entry(NamedTuple):
    """Digests of the image's bytes, its pixels and the map's, and the model's confidence."""

    file: str
    pixels: str
    shape: str
    confidence: float


def map_paths(root: Path, output: Path) -> dict[Path, Path]:
    """Each image under ``root``, and where its map belongs."""
    maps = {}
    for folder, names in walk_images(root, skip=[output.resolve(), (root / "shapes").resolve()]):
        mirror, taken = output / folder.relative_to(root), shared_stems(names)
        if folder == root:
            taken.add(stem(CONTACT_SHEET))
        for name in names:
            full = mirror / f"{name}.png"  # readers prefer it, so once there it must stay current
            is_full = stem(name) in taken or full.exists()
            maps[folder / name] = full if is_full else mirror / f"{stem(name)}.png"
    return maps


def save_png(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG")


class MapFolder:
    """Ties ``folder`` to ``settings``, and keeps a journal of the maps in it.

    A map's line is appended before the map is written, so an interruption leaves none unaccounted.
    """

    def __init__(self, folder: Path, settings: dict[str, object]) -> None:
        _claim(folder, settings)
        self._folder, self._journal = folder, folder / "journal.jsonl"
        self._entries: dict[Path, Entry] = {}
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else ():
            with suppress(ValueError, TypeError):  # cut short by an interruption
                name, fields = json.loads(line)
                self._entries[folder / name] = Entry(**fields)

    def is_current(self, image: Path, shape: Path) -> bool:
        """Whether ``shape`` was made from this picture, whatever has been done to it since."""
        if shape.exists():
            return self._made_from(image, shape)
        # A namesake has joined the image, so its map, perhaps corrected, needs the longer name.
        short = shape.with_name(f"{stem(image.name)}.png")
        if short.exists() and self._made_from(image, short):
            self._note(shape, self._entries[short])
            short.rename(shape)
        return shape.exists()

    def store(
        self, image: Path, pixels: np.ndarray, shape: Path, body: Image.Image, confidence: float
    ) -> None:
        """Save ``body`` as the map of ``image``, whose ``pixels`` the model was given."""
        grey = np.asarray(body)
        if shape in self._entries:
            shape.unlink(missing_ok=True)
        elif shape.exists():
            # With no entry, a map that the model would not make is either stale or corrected.
            found = _readable(shape)
            if found.shape == grey.shape and np.abs(found - grey.astype(int)).max() <= ROUNDING:
                grey = found
            elif found.size and image.stat().st_mtime_ns <= shape.stat().st_mtime_ns:
                grey, confidence = found, 0.0
            else:
                shape.replace(shape.with_name(f"{shape.name}.old"))
        self._note(
            shape,
            Entry(
                _digest(read_file(image)), _pixel_digest(pixels), _pixel_digest(grey), confidence
            ),
        )
        if not shape.exists():
            save_png(shape, body)

    def unsure(self, maps: dict[Path, Path], threshold: float) -> list[Path]:
        """The images whose uncorrected maps fall below ``threshold``, the least sure first."""
        doubts = sorted(
            (entry.confidence, image)
            for image, shape in maps.items()
            if (entry := self._entries[shape]).confidence < threshold
            and _pixel_digest(_readable(shape)) == entry.shape
        )
        return [image for _, image in doubts]

    def write_unsure(self, names: Iterable[Path]) -> None:
        with atomic_write(self._folder / "unsure.txt") as file:
            file.writelines(bytes(name) + b"\n" for name in names)

    def _made_from(self, image: Path, shape: Path) -> bool:
        # Either digest will do: new tags change only the bytes, and a new decoder only the pixels.
        entry = self._entries.get(shape)
        return entry is not None and (
            entry.file == _digest(read_file(image))
            or entry.pixels == _pixel_digest(load_image(image))
        )

    def _note(self, shape: Path, entry: Entry) -> None:
        line = json.dumps([shape.relative_to(self._folder).as_posix(), entry._asdict()])
        with self._journal.open("a", encoding="ascii") as file:
            file.write(f"\n{line}")  # the break comes first, to end a line that was cut short
        self._entries[shape] = entry


def _claim(folder: Path, settings: dict[str, object]) -> None:
    """Refuse to mix these maps with any others. What cannot be a map, such as a log, may stay."""
    file, found = folder / "settings.json", None
    with suppress(FileNotFoundError, ValueError):
        found = json.loads(file.read_bytes())
    if isinstance(found, dict) and "version" in found:
        check_version(file, found["version"], FORMAT_VERSION)
        if differing := [key for key, value in settings.items() if found.get(key) != value]:
            raise FileExistsError(
                f"{folder} holds maps made with other settings ({', '.join(differing)}); "
                "repeat the settings that made them, or name a new folder"
            )
        if found["version"] == FORMAT_VERSION:
            return
    elif file.exists() or (
        folder.exists() and (any(walk_images(folder)) or any(folder.rglob("*.npy")))
    ):
        raise FileExistsError(f"{folder} holds other pictures or settings; name a new folder")
    write_json(file, settings | {"version": FORMAT_VERSION})


def _readable(shape: Path) -> np.ndarray:
    """The map's silhouette, or an empty array if it is damaged."""
    try:
        return load_shape(shape)
    except ValueError:
        return np.empty((0, 0), np.uint8)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _pixel_digest(pixels: np.ndarray) -> str:
    return _digest(repr(pixels.shape).encode() + pixels.tobytes())
