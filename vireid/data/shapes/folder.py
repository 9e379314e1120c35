"""A folder of made shape maps: its settings, its contact sheet, and each map's picture."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_pil_image, to_tensor
from torchvision.utils import make_grid

from vireid._utils.files import atomic_write, write_json
from vireid.data.datasets.tree import map_stems, stem, usual_map_name, walk_images
from vireid.data.images import Range, decode, load_image

FORMAT_VERSION = 2
CONTACT_SHEET = "contact_sheet.png"
THUMBNAIL, THUMBNAILS, FRAME = (128, 64), 48, 4


def map_paths(root: Path, output: Path) -> dict[Path, Path]:
    """Each image under ``root``, and where its map belongs."""
    maps = {}
    for folder, names in walk_images(root, skip=[output.resolve(), (root / "shapes").resolve()]):
        mirror = output / folder.relative_to(root)
        stems = map_stems([*names, stem(CONTACT_SHEET)] if folder == root else names)
        for name in names:
            full = mirror / f"{name}.png"  # Readers prefer it, so once there it must stay current.
            usual = mirror / usual_map_name(name, stems[name])
            maps[folder / name] = full if full.exists() else usual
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
        # For each map: digests of its image's file and of its own pixels, and the confidence.
        self._entries: dict[Path, dict[str, Any]] = {}
        for line in self._journal.read_bytes().splitlines() if self._journal.exists() else ():
            with suppress(ValueError, TypeError):  # Cut short by an interruption.
                name, entry = json.loads(line)
                self._entries[folder / name] = entry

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

    def store(self, image: Path, shape: Path, body: Image.Image, confidence: float) -> None:
        """Save ``body`` as the map of ``image``. An old map that someone corrected is set aside."""
        if shape.exists() and not self._is_as_made(shape):
            shape.replace(shape.with_name(f"{shape.name}.old"))
        shape.unlink(missing_ok=True)
        digests = {"file": _digest(image.read_bytes()), "shape": _pixel_digest(np.asarray(body))}
        self._note(shape, digests | {"confidence": confidence})
        save_png(shape, body)

    def unsure(self, maps: dict[Path, Path], threshold: float) -> list[Path]:
        """The images whose uncorrected maps fall below ``threshold``, the least sure first."""
        sure = {image: self._entries[shape]["confidence"] for image, shape in maps.items()}
        doubted = [one for one in maps if sure[one] < threshold and self._is_as_made(maps[one])]
        return sorted(doubted, key=lambda image: (sure[image], image))

    def _made_from(self, image: Path, shape: Path) -> bool:
        return self._entries.get(shape, {}).get("file") == _digest(image.read_bytes())

    def _is_as_made(self, shape: Path) -> bool:
        with suppress(ValueError, KeyError):
            return _pixel_digest(np.asarray(decode(shape))) == self._entries[shape]["shape"]
        return False

    def _note(self, shape: Path, entry: dict[str, Any]) -> None:
        line = json.dumps([shape.relative_to(self._folder).as_posix(), entry])
        with self._journal.open("a", encoding="ascii") as file:
            file.write(f"\n{line}")  # the break comes first, to end a line that was cut short
        self._entries[shape] = entry


def _claim(folder: Path, settings: dict[str, object]) -> None:
    """Refuse to mix these maps with any others. What cannot be a map, such as a log, may stay."""
    file, settings, found = folder / "settings.json", settings | {"version": FORMAT_VERSION}, {}
    has_maps = folder.exists() and (any(walk_images(folder)) or any(folder.rglob("*.npy")))
    if not (file.exists() or has_maps):
        return write_json(file, settings)
    with suppress(FileNotFoundError, ValueError, TypeError):
        found = dict(json.loads(file.read_bytes()))
    if differing := [key for key, value in settings.items() if found.get(key) != value]:
        raise FileExistsError(
            f"{folder} holds other pictures, or maps made with other settings "
            f"({', '.join(differing)}); repeat the settings that made them, or name a new folder"
        )


def contact_sheet(maps: dict[Path, Path], unsure: Sequence[Path], values: Range | None) -> Any:
    """Images beside their maps: the first ``unsure``, framed in red, then others from all over."""
    doubted = set(unsure)
    others = [image for image in maps if image not in doubted]
    leading = unsure[: THUMBNAILS - min(len(others), THUMBNAILS // 2)]
    count = min(len(others), THUMBNAILS - len(leading))
    spread = [others[at] for at in np.linspace(0, len(others) - 1, count, dtype=int)]
    tiles = []
    for image in [*leading, *spread]:
        shape = load_image(maps[image], THUMBNAIL)
        pair = Image.fromarray(np.hstack([load_image(image, THUMBNAIL, value_range=values), shape]))
        colour = "red" if image in doubted else "white"
        tiles.append(to_tensor(ImageOps.expand(pair, FRAME, colour)))
    return to_pil_image(make_grid(tiles, nrow=8, pad_value=1))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _pixel_digest(pixels: np.ndarray) -> str:
    return _digest(repr(pixels.shape).encode() + pixels.tobytes())
