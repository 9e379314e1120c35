"""Ranked lists and heat maps, drawn over people's images."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from vireid._arrays import Array, as_matrix
from vireid._benchmarks import RULES
from vireid._checks import check_choice, check_count
from vireid._extras import require
from vireid._labels import camera_codes, judge, shared_codes
from vireid.features._feature_set import FeatureSet, needed
from vireid.plots._figures import finished_figure
from vireid.plots._sheet import ACROSS, Sheet
from vireid.plots._style import titled
from vireid.plots._tokens import Size, token_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_activations", "plot_ranking"]

THUMBNAIL = (264, 120)
DEFAULT_ROWS = 8


def plot_ranking(
    query_features: FeatureSet,
    gallery_features: FeatureSet,
    distances: Array | Mapping[str, Array],
    *,
    rows: Sequence[int] | None = None,
    k: int = 10,
    rule: str | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    """Each query beside its nearest gallery images, under one ranking or several.

    A correct image has a solid green border and a tick; a wrong one, a dashed red border and a
    cross.

    Args:
        query_features: Q items with identities and paths.
        gallery_features: G items likewise.
        distances: One (Q, G) matrix, or ``{title: matrix}`` for panels side by side, such as
            before and after re-ranking.
        rows: The queries to show; by default up to eight, evenly spaced.
        k: Gallery images per query and panel.
        rule: Hide the images that this rule of :func:`~vireid.metrics.evaluate` excludes.
        ax: Draw every panel in this one Axes.

    Example:
        >>> import numpy as np
        >>> from vireid.features import FeatureSet
        >>> from PIL import Image
        >>> Image.new("RGB", (32, 64), "grey").save("person.png")
        >>> people = FeatureSet(np.eye(3), ["ann", "bob", "ann"], paths=["person.png"] * 3)
        >>> figure = plot_ranking(people[:1], people[1:], {"cosine": [[0.2, 0.4]]})
        >>> figure.savefig("ranking.png")
    """
    check_count("k", k)
    check_choice("rule", rule, (None, *RULES))
    sides, panels = (query_features, gallery_features), titled("distances", distances)
    query_paths, gallery_paths = (needed(side, "paths", "plot_ranking") for side in sides)
    query_ids, gallery_ids = (needed(side, "identities", "plot_ranking") for side in sides)
    shape = len(query_paths), len(gallery_paths)
    shown, k = _rows_to_show(rows, shape[0]), min(k, shape[1])
    ids = shared_codes("ids", query_ids, gallery_ids, shape)
    cameras = camera_codes(sides[0].cameras, sides[1].cameras, shape, rule) if rule else ()
    correct, excluded = judge(shown, ids, cameras, rule or "standard")
    lefts = [1.5 + panel * (k * ACROSS + 0.4) for panel in range(len(panels))]
    sheet = Sheet(lefts[-1] + k * ACROSS, len(shown), len(shown) * k * len(panels), ax)
    sheet.heading(0.5, "Query")
    for line, row in enumerate(shown):
        sheet.image(_pixels(query_paths[row]), 0, line)
        sheet.side_label(line, str(query_ids[row]))
    for left, (title, values) in zip(lefts, panels.items(), strict=True):
        sheet.heading(left + k * ACROSS / 2, title)
        for line, order in enumerate(_orders(values, shape, shown)):
            kept = order if excluded is None else order[~excluded[line, order]]
            for rank, item in enumerate(kept[:k]):
                sheet.image(_pixels(gallery_paths[item]), left + rank * ACROSS, line)
                sheet.verdict(left + rank * ACROSS, line, correct[line, item])
    return finished_figure(sheet.axes)


def plot_activations(
    images: Collection[Any],
    maps: Array | Mapping[str, Array],
    *,
    grid: Size | None = None,
    ax: "Axes | None" = None,
) -> "Figure":
    r"""Heat maps of where a network responds, over its input images, as in ScRL's Fig. 7.

    The heat at a position is :math:`\sum_c F_c^2`, stretched over each image's own range. It runs
    from dark to bright, so it reads without colour.

    Args:
        images: B paths, PIL images, (3, H, W) tensors or (H, W, 3) arrays, uint8 or in [0, 1].
        maps: (B, C, h, w) feature maps or a transformer's (B, N, C) tokens, or ``{title: maps}``
            for a row each. Up to nine class or register tokens may come first, and are left out.
        grid: The ``(rows, columns)`` of the tokens' patches. By default it is worked out from N and
            the images' size, which should then be the size that the network saw. Patches of 4, 8,
            14, 16 and 32 pixels are tried first. Overlapping patches need it given.
        ax: Draw every row in this one Axes.

    Example:
        >>> import torch
        >>> images, maps = torch.rand(2, 3, 64, 32), torch.rand(2, 16, 8, 4)
        >>> plot_activations(images, {"stage 4": maps}).savefig("activations.png")
        >>> tokens = torch.rand(2, 1 + 4 * 2, 16)  # A class token, and patches of 14 pixels.
        >>> plot_activations(images, tokens).savefig("tokens.png")
    """
    heats = {title: _heat(values, images, grid) for title, values in titled("maps", maps).items()}
    sheet = Sheet(len(images) * ACROSS, 1 + len(heats), len(images) * (1 + len(heats)), ax)
    colours = require("matplotlib", "plot").colormaps["inferno"]
    for line, title in enumerate(["Image", *heats]):
        sheet.side_label(line, title)
    for column, image in enumerate(images):
        pixels = _pixels(image)
        sheet.image(pixels, column * ACROSS, 0)
        grey = pixels.mean(axis=2, keepdims=True) / 255
        for line, heat in enumerate(heats.values(), start=1):
            sheet.image(0.5 * grey + 0.5 * colours(heat[column])[..., :3], column * ACROSS, line)
    return finished_figure(sheet.axes)


def _rows_to_show(rows: Any, queries: int) -> np.ndarray:
    if rows is None:
        return np.linspace(0, queries - 1, min(queries, DEFAULT_ROWS)).round().astype(int)
    shown = np.atleast_1d(rows.tolist() if isinstance(rows, Tensor) else rows)
    is_list = shown.ndim == 1 and shown.size and shown.dtype.kind in "iu"
    if not is_list or shown.min() < 0 or shown.max() >= queries:
        raise ValueError(f"rows must be query numbers from 0 to {queries - 1}, got {rows!r}")
    return shown.astype(np.int64)


def _orders(distances: Array, shape: tuple[int, int], rows: np.ndarray) -> np.ndarray:
    matrix = as_matrix("distances", distances)
    if matrix.shape != shape:
        raise ValueError(f"distances must have shape {shape}, got {tuple(matrix.shape)}")
    shown = matrix[rows.tolist()].cpu().double().numpy()
    if np.isnan(shown).any():
        raise ValueError("distances must not hold NaN")
    return shown.argsort(axis=1, kind="stable")


def _heat(maps: Any, images: Collection[Any], grid: Size | None) -> np.ndarray:
    shape, count = tuple(maps.shape) if isinstance(maps, Tensor) else np.shape(maps), len(images)
    if len(shape) not in (3, 4) or shape[0] != count:
        raise ValueError(
            f"maps must have shape ({count}, C, h, w) or ({count}, N, C), one per image; "
            f"got {shape}"
        )
    flat = maps.flatten(1) if isinstance(maps, Tensor) else np.reshape(maps, (count, -1))
    values = as_matrix("maps", flat).cpu().double().reshape(shape)
    if len(shape) == 3:
        sizes = {_pixels(image, size=None).shape[:2] for image in images}
        rows, columns = token_grid(shape[1], sizes, grid)
        values = values[:, -rows * columns :].mT.unflatten(2, (rows, columns))
    heat = values.square().sum(1, keepdim=True)
    if not heat.isfinite().all():
        raise ValueError("maps must be finite, got NaN or infinity")
    heat = heat - heat.amin(dim=(2, 3), keepdim=True)
    heat = (heat / heat.amax(dim=(2, 3), keepdim=True)).nan_to_num()  # A constant map is 0 / 0.
    return torch.nn.functional.interpolate(heat, THUMBNAIL, mode="bilinear")[:, 0].numpy()


def _pixels(image: Any, size: Size | None = THUMBNAIL) -> np.ndarray:
    from vireid.data.images import load_image

    return load_image(image, size)
