"""Making shape maps with any segmentation model."""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image, to_tensor

from vireid._checks import check_choice, check_type
from vireid._distributed import default_device
from vireid._extras import track
from vireid._files import StrPath, atomic_write, write_json
from vireid.data._tree import existing_folder, walk_images
from vireid.data.images import check_image_size, load_image
from vireid.data.shapes import load_shape
from vireid.data.transforms import normalize
from vireid.models.weights import load_strictly, read_state

__all__ = ["ShapeMaps", "make_shapes"]

FORMAT_VERSION = 1
BATCH = 16
VOC_PERSON = 15
THUMBNAIL, THUMBNAILS = (128, 64), 48


class ShapeMaps(NamedTuple):
    """What :func:`make_shapes` returns.

    Attributes:
        maps: Each image's map, those of earlier calls included.
        faults: A message for each image that could not be read, and so has no map.
    """

    maps: dict[Path, Path]
    faults: list[str]


def make_shapes(
    root: StrPath,
    output: StrPath,
    model: nn.Module | None = None,
    *,
    weights: StrPath | None = None,
    classes: Sequence[int] | None = None,
    size: tuple[int, int] = (384, 192),
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> ShapeMaps:
    """Write a soft silhouette for every image under ``root``, and a ``contact_sheet.png``.

    Call it again to carry on after an interruption. See :doc:`/shape_maps`.

    Args:
        root: The images.
        output: Where the maps go, under the images' relative names.
        model: Takes ``(N, 3, H, W)`` ImageNet-normalised RGB and gives ``(N, classes, h, w)``
            logits, alone or under the key ``"out"``; one channel is the logit of "body". It is
            copied. By default torchvision's DeepLabV3-ResNet50, whose weights are downloaded.
        weights: A file with a state dictionary for the model.
        classes: Those that make up the body; by default all but 0, or DeepLabV3's "person".
        size: The model's input, ``(height, width)``. Each map is saved at its image's size.
        device: By default the GPU, if there is one.
        progress: Show a progress bar; by default for several batches, if tqdm is installed.

    Raises:
        FileExistsError: If ``output`` holds other pictures, or maps made with other settings.

    Example:
        >>> import torch
        >>> _ = synthetic_dataset("people", train_identities=1, test_identities=1)
        >>> made = make_shapes("people/images", "maps", torch.nn.Conv2d(3, 2, 1), size=(96, 48))
        >>> len(made.maps), made.faults
        (32, [])
    """
    check_image_size(size, "size")
    root, output = existing_folder("root", root), Path(output).expanduser().absolute()
    maps = _map_paths(root, output)
    if not maps:
        raise ValueError(f"there are no images under {root}, outside the output folder")
    if classes is None and model is None:
        classes = [VOC_PERSON]
    device = torch.device(device or default_device())
    model = _prepared(model, weights).to(device)
    # A model that cannot work must fail before the folder is tied to its settings.
    _body(model, np.zeros((1, *size, 3), np.uint8), classes, device)
    settings: dict[str, object] = {
        "root": root.resolve().name,
        "classes": None if classes is None else [int(number) for number in classes],
        "size": [int(side) for side in size],
        "version": FORMAT_VERSION,
        "weights": _digest(model),
    }
    _claim(output, settings)

    waiting = [image for image, shape in maps.items() if not shape.exists()]
    starts, faults = range(0, len(waiting), BATCH), []
    for start in track(starts, "Segmenting", len(starts), progress):
        inputs, own_sizes = {}, []
        for path in waiting[start : start + BATCH]:
            try:
                image = Image.fromarray(load_image(path))
            except (OSError, ValueError) as error:
                faults.append(str(error))
                del maps[path]
            else:
                inputs[path] = load_image(image, size, "bilinear")
                own_sizes.append(image.size)
        bodies = _body(model, np.stack(list(inputs.values())), classes, device) if inputs else ()
        for path, own_size, body in zip(inputs, own_sizes, bodies, strict=True):
            if not body.isfinite().all():
                raise ValueError(f"the model's output for {path} is not finite")
            _save(maps[path], to_pil_image(body).resize(own_size, Image.Resampling.BILINEAR))
    if maps:
        _save(output / "contact_sheet.png", _contact_sheet(list(maps.items())))
    return ShapeMaps(maps, faults)


def _map_paths(root: Path, output: Path) -> dict[Path, Path]:
    maps = {}
    for folder, names in walk_images(root, skip=[output.resolve(), (root / "shapes").resolve()]):
        stems = Counter(Path(name).stem for name in names)
        for name in names:
            stem = Path(name).stem if stems[Path(name).stem] == 1 else name
            maps[folder / name] = output / folder.relative_to(root) / f"{stem}.png"
    return maps


def _prepared(model: nn.Module | None, weights: StrPath | None) -> nn.Module:
    if model is None:
        with torch.random.fork_rng(devices=[]):
            model = torchvision.models.segmentation.deeplabv3_resnet50(
                weights=None if weights else "DEFAULT", weights_backbone=None, aux_loss=True
            )
    check_type("model", model, nn.Module)
    network = copy.deepcopy(model)
    if weights:
        load_strictly(network, read_state(Path(weights)), weights)
    return network.eval()


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()


def _claim(output: Path, settings: dict[str, object]) -> None:
    """Refuse to mix these maps with any others. What cannot be a map, such as a log, may stay."""
    file = output / "settings.json"
    with suppress(FileNotFoundError, ValueError):
        if json.loads(file.read_bytes()) == settings:
            return
    if file.exists() or (
        output.exists() and (any(walk_images(output)) or any(output.rglob("*.npy")))
    ):
        raise FileExistsError(
            f"{output} holds other pictures, or maps made with other settings; name a new folder"
        )
    write_json(file, settings)


@torch.inference_mode()
def _body(
    model: nn.Module, pixels: np.ndarray, classes: Sequence[int] | None, device: torch.device
) -> Tensor:
    """The probability of "body", (N, h, w), for (N, H, W, 3) uint8 images."""
    logits = model(normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().to(device)))
    logits = logits.get("out", logits) if isinstance(logits, dict) else logits
    if not isinstance(logits, Tensor) or logits.ndim != 4:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(
            f'model must return (N, classes, h, w) logits, alone or under "out"; got {found}'
        )
    if logits.shape[1] == 1:
        logits = F.pad(logits, (0, 0, 0, 0, 1, 0))  # a background logit of zero: the sigmoid
    known = range(logits.shape[1])
    chosen = list(known[1:] if classes is None else classes)
    if not chosen:
        raise ValueError("classes must name at least one class, got none")
    for number in chosen:
        check_choice("each of classes", number, known)
    body = logits.float().softmax(1)[:, chosen].sum(1)
    # A map with no likely pixel is left blank, since faint greys resemble class indices.
    return (body * (body.amax((1, 2), keepdim=True) > 0.5)).clamp(0, 1).cpu()


def _save(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG")


def _contact_sheet(pairs: list[tuple[Path, Path]]) -> Image.Image:
    """Images from all over the tree, each beside its map."""
    tiles = []
    for at in np.unique(np.linspace(0, len(pairs) - 1, THUMBNAILS, dtype=int)):
        image, shape = load_image(pairs[at][0], THUMBNAIL), load_shape(pairs[at][1], THUMBNAIL)
        tiles.append(to_tensor(np.hstack([image, np.dstack([shape] * 3)])))
    return to_pil_image(torchvision.utils.make_grid(tiles, nrow=8, padding=6, pad_value=1))
