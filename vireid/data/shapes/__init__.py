"""Making shape maps, with SAM 2.1 or any segmentation model."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image, to_tensor
from torchvision.utils import make_grid

from vireid._utils import StrPath, check_choice, check_type, track
from vireid._utils.distributed import default_device
from vireid._utils.files import atomic_write, write_json
from vireid._utils.layers import copy_of, own_weights_only
from vireid.data.augmentation import normalize
from vireid.data.datasets.tree import existing_folder, map_stems, stem, usual_map_name, walk_images
from vireid.data.images import Range, check_image_size, check_value_range, decode, load_image
from vireid.data.images.maps import has_background
from vireid.data.shapes.sam import Sam
from vireid.models.weights import load_strictly, read_state

DEFAULT_SIZE = (384, 192)
FORMAT_VERSION = 2
CONTACT_SHEET = "contact_sheet.png"
THUMBNAIL, THUMBNAILS, FRAME = (128, 64), 48, 4


class ShapeMaps(NamedTuple):
    """What :func:`make_shapes` returns.

    Attributes:
        maps: Each image's map, those of earlier calls included.
        faults: A message for each image that could not be read, and so has no map.
        unsure: The images whose maps the model doubts, the least sure first. It includes those of
            earlier calls, until their maps are corrected.
    """

    maps: dict[Path, Path]
    faults: list[str]
    unsure: list[Path]


def make_shapes(
    root: StrPath,
    output: StrPath,
    model: nn.Module | None = None,
    *,
    weights: StrPath | None = None,
    classes: Sequence[int] | None = None,
    size: tuple[int, int] | None = None,
    value_range: Range | None = None,
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> ShapeMaps:
    """Write a soft silhouette for every image under ``root``, and a ``contact_sheet.png``.

    Call it again to carry on, or when images have changed. See :doc:`/shape_maps`.

    Args:
        root: The images.
        output: Where the maps go, under the images' relative names.
        model: Takes ``(N, 3, H, W)`` ImageNet-normalised RGB and gives ``(N, classes, h, w)``
            logits, alone or under the key ``"out"``; one channel is the logit of "body". It is
            copied. By default SAM 2.1 tiny, which needs the ``shapes`` extra and is downloaded.
        weights: A file with a state dictionary for your ``model``.
        classes: Those of your ``model`` that make up the body; by default all but 0.
        size: Your ``model``'s input, ``(height, width)``; by default 384 by 192. Each map is saved
            at its image's size.
        value_range: As for :func:`load_image`.
        device: By default the GPU, if there is one.
        progress: Show a progress bar; by default for several batches, if tqdm is installed.

    Example:
        >>> import torch
        >>> _ = synthetic_dataset("people", train_identities=1, test_identities=1)
        >>> made = make_shapes("people/images", "maps", torch.nn.Conv2d(3, 2, 1), size=(96, 48))
        >>> len(made.maps), made.faults
        (32, [])
    """
    options = {"weights": weights, "classes": classes, "size": size}
    if model is None and (given := [name for name, value in options.items() if value is not None]):
        raise ValueError(f"the default model takes no {' or '.join(given)}; give your own model")
    check_value_range(value_range)
    root, output = existing_folder("root", root), Path(output).expanduser().absolute()
    maps = _map_paths(root, output)
    if not maps:
        raise ValueError(f"there are no images under {root}, outside the output folder")
    device = torch.device(device or default_device())
    segmenter = Sam(device) if model is None else Parser(model, weights, classes, size, device)
    digest = hashlib.sha256()
    for tensor in segmenter.network.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    origin = {"root": root.resolve().name, "weights": digest.hexdigest()}
    stated = {"value_range": None if value_range is None else list(map(float, value_range))}
    folder = MapFolder(output, segmenter.settings | origin | stated)

    paths, faults = list(maps), []
    starts = range(0, len(paths), segmenter.batch_size)
    for start in track(starts, "Segmenting", len(starts), progress):
        waiting: dict[Path, np.ndarray] = {}
        for path in paths[start : start + segmenter.batch_size]:
            try:
                if not folder.is_current(path, maps[path]):
                    waiting[path] = load_image(path, value_range=value_range)
            except (OSError, ValueError) as error:
                faults.append(str(error))
                del maps[path]
        results = segmenter(list(waiting.values())) if waiting else []
        for (path, pixels), (body, confidence) in zip(waiting.items(), results, strict=True):
            if not body.isfinite().all():
                raise ValueError(f"the model's output for {path} is not finite")
            silhouette = _silhouette(body, *pixels.shape[:2])
            folder.store(path, maps[path], silhouette, confidence * bool(silhouette.getbbox()))

    unsure = folder.unsure(maps, segmenter.unsure_below)
    with atomic_write(output / "unsure.txt") as file:
        file.writelines(bytes(path.relative_to(root)) + b"\n" for path in unsure)
    if maps:
        _save_png(output / CONTACT_SHEET, _contact_sheet(maps, unsure, value_range))
    return ShapeMaps(maps, faults, unsure)


class Parser:
    """A copy of ``model``, which gives the probability of "body" for each pixel."""

    batch_size = 16
    unsure_below = 0.7

    def __init__(
        self,
        model: nn.Module,
        weights: StrPath | None,
        classes: Sequence[int] | None,
        size: tuple[int, int] | None,
        device: torch.device,
    ) -> None:
        check_type("model", model, nn.Module)
        self._size = DEFAULT_SIZE if size is None else size
        check_image_size(self._size, "size")
        self._classes, self._device = classes, device
        self.network = copy_of(model)
        if weights:
            load_strictly(self.network, read_state(Path(weights)), weights)
        self.network.eval().to(device)
        # A model that cannot work must fail before a folder is tied to its settings.
        with own_weights_only(self.network):
            self([np.zeros((1, 1, 3), np.uint8)])
        self.settings: dict[str, object] = {
            "classes": None if classes is None else [int(number) for number in classes],
            "size": [int(side) for side in self._size],
        }

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray]) -> list[tuple[Tensor, float]]:
        """For each uint8 RGB image, (h, w) probabilities and the IoU that they imply."""
        pixels = np.stack([load_image(Image.fromarray(i), self._size, "bilinear") for i in images])
        batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().to(self._device)
        logits = self.network(normalize(batch))
        logits = logits.get("out", logits) if isinstance(logits, dict) else logits
        if not isinstance(logits, Tensor) or logits.ndim != 4:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f'model must return (N, classes, h, w) logits, alone or under "out"; got {found}'
            )
        if logits.shape[1] == 1:
            logits = F.pad(logits, (0, 0, 0, 0, 1, 0))  # a background logit of zero: the sigmoid
        known = range(logits.shape[1])
        chosen = list(known[1:] if self._classes is None else self._classes)
        if not chosen:
            raise ValueError("classes must name at least one class, got none")
        for number in chosen:
            check_choice("each of classes", number, known)
        bodies = logits.float().softmax(1)[:, chosen].sum(1).clamp(0, 1).cpu()
        # The IoU of the likely pixels with the truth, if each is body with its probability.
        overlap = (bodies * (bodies > 0.5)).sum((1, 2))
        union = bodies.masked_fill(bodies > 0.5, 1).sum((1, 2)).clamp(min=1)
        return list(zip(bodies, (overlap / union).tolist(), strict=True))


def _silhouette(body: Tensor, height: int, width: int) -> Image.Image:
    """The map; or a blank one, which counts as unsure, if it finds nobody or no background."""
    image = to_pil_image(body).resize((width, height), Image.Resampling.BILINEAR)
    is_usable = body.max() > 0.5 and has_background(np.asarray(image))
    return image if is_usable else Image.new("L", image.size)


def _map_paths(root: Path, output: Path) -> dict[Path, Path]:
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


def _save_png(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG")


class MapFolder:
    """Ties ``folder`` to ``settings``, and keeps a journal of the maps in it.

    A map's line is appended before the map is written, so an interruption leaves none unaccounted.
    """

    def __init__(self, folder: Path, settings: dict[str, object]) -> None:
        _claim(folder, settings | {"version": FORMAT_VERSION})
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
        # Once a.tif joins a.jpg, the map a.png, perhaps corrected, must become a.jpg.png.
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
        _save_png(shape, body)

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
    file, found = folder / "settings.json", {}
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


def _contact_sheet(maps: dict[Path, Path], unsure: list[Path], values: Range | None) -> Image.Image:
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
