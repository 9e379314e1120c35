"""Making shape maps, with SAM 2.1 or any segmentation model."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from vireid._distributed import default_device
from vireid._extras import track
from vireid._files import StrPath
from vireid.data._contact_sheet import contact_sheet
from vireid.data._map_folder import CONTACT_SHEET, MapFolder, map_paths, save_png
from vireid.data._parser import Parser
from vireid.data._sam import Sam
from vireid.data._tree import existing_folder
from vireid.data.images import load_image

__all__ = ["ShapeMaps", "make_shapes"]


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
    device: torch.device | str | None = None,
    progress: bool | None = None,
) -> ShapeMaps:
    """Write a soft silhouette for every image under ``root``, and a ``contact_sheet.png``.

    Call it again to carry on after an interruption, or when images have been added or changed.
    A map that you have corrected stays until its image changes. See :doc:`/shape_maps`.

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
        device: By default the GPU, if there is one.
        progress: Show a progress bar; by default for several batches, if tqdm is installed.

    Raises:
        FileExistsError: If ``output`` holds other pictures, or maps made with other settings.
        FileNotFoundError: If the default model cannot be downloaded.
        ValueError: If ``weights``, ``classes`` or ``size`` comes without a ``model``.

    Example:
        >>> import torch
        >>> _ = synthetic_dataset("people", train_identities=1, test_identities=1)
        >>> made = make_shapes("people/images", "maps", torch.nn.Conv2d(3, 2, 1), size=(96, 48))
        >>> len(made.maps), made.faults
        (32, [])
    """
    options = {"weights": weights, "classes": classes, "size": size}
    if model is None and (given := [name for name, value in options.items() if value is not None]):
        raise ValueError(
            f"the default model takes no {' or '.join(given)}; expected a model of your own too, "
            "got none"
        )
    root, output = existing_folder("root", root), Path(output).expanduser().absolute()
    maps = map_paths(root, output)
    if not maps:
        raise ValueError(f"there are no images under {root}, outside the output folder")
    device = torch.device(device or default_device())
    segmenter = Sam(device) if model is None else Parser(model, weights, classes, size, device)
    origin = {"root": root.resolve().name, "weights": _digest(segmenter.network)}
    folder = MapFolder(output, segmenter.settings | origin)

    paths, faults = list(maps), []
    starts = range(0, len(paths), segmenter.batch_size)
    for start in track(starts, "Segmenting", len(starts), progress):
        waiting: dict[Path, np.ndarray] = {}
        for path in paths[start : start + segmenter.batch_size]:
            try:
                if not folder.is_current(path, maps[path]):
                    waiting[path] = load_image(path)
            except (OSError, ValueError) as error:
                faults.append(str(error))
                del maps[path]
        results = segmenter(list(waiting.values())) if waiting else []
        for (path, pixels), (body, confidence) in zip(waiting.items(), results, strict=True):
            if not body.isfinite().all():
                raise ValueError(f"the model's output for {path} is not finite")
            silhouette = _silhouette(body, *pixels.shape[:2])
            folder.store(
                path, pixels, maps[path], silhouette, confidence * bool(silhouette.getbbox())
            )

    unsure = folder.unsure(maps, segmenter.unsure_below)
    folder.write_unsure(path.relative_to(root) for path in unsure)
    if maps:
        save_png(output / CONTACT_SHEET, contact_sheet(maps, unsure))
    return ShapeMaps(maps, faults, unsure)


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()


def _silhouette(body: Tensor, height: int, width: int) -> Image.Image:
    # A map with no likely pixel is left blank, since faint greys resemble class indices.
    return to_pil_image(body * (body.max() > 0.5)).resize(
        (width, height), Image.Resampling.BILINEAR
    )
