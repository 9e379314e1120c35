"""Ranked lists and heat maps, drawn over people's images."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count, check_shape, require
from vireid._utils.arrays import Array, as_matrix, camera_codes, correct_and_excluded, shared_codes
from vireid._utils.benchmarks import RULES
from vireid.data import load_image
from vireid.data.images import check_image_size
from vireid.features import FeatureSet, required
from vireid.plots._figures import ACROSS, Axes, Figure, Sheet, distance_rows, titled, whole_figure

Size = tuple[int, int]
PATCHES = (4, 8, 14, 16, 32)  # The usual widths of a transformer's patches, in pixels.
MOST_LEADING_TOKENS = 9  # A class token and eight registers.
THUMBNAIL = (264, 120)  # The pixels at which each image is drawn.
DEFAULT_ROWS = 8


def plot_ranking(
    query_features: FeatureSet,
    gallery_features: FeatureSet,
    distances: Array | Mapping[str, Array],
    *,
    rows: Sequence[int] | None = None,
    k: int = 10,
    rule: str | None = None,
    ax: Axes | None = None,
) -> Figure:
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
    query_paths, gallery_paths = (required(side, "paths", "plot_ranking") for side in sides)
    query_ids, gallery_ids = (required(side, "identities", "plot_ranking") for side in sides)
    shape = len(query_paths), len(gallery_paths)
    shown, k = _rows_to_show(rows, shape[0]), min(k, shape[1])
    ids = shared_codes("ids", query_ids, gallery_ids, shape)
    cameras = camera_codes(sides[0].cameras, sides[1].cameras, shape, rule) if rule else ()
    correct, excluded = correct_and_excluded(shown, ids, cameras, rule or "standard")
    lefts = [1.5 + panel * (k * ACROSS + 0.4) for panel in range(len(panels))]
    sheet = Sheet(lefts[-1] + k * ACROSS, len(shown), len(shown) * k * len(panels), ax)
    sheet.heading(0.5, "Query")
    for line, row in enumerate(shown):
        sheet.image(load_image(query_paths[row], THUMBNAIL), 0, line)
        sheet.side_label(line, str(query_ids[row]))
    for left, (title, values) in zip(lefts, panels.items(), strict=True):
        sheet.heading(left + k * ACROSS / 2, title)
        check_shape("distances", matrix := as_matrix("distances", values), shape)
        for line, order in enumerate(distance_rows(matrix, shown.tolist()).argsort(kind="stable")):
            kept = order if excluded is None else order[~excluded[line, order]]
            for rank, item in enumerate(kept[:k]):
                sheet.image(load_image(gallery_paths[item], THUMBNAIL), left + rank * ACROSS, line)
                sheet.verdict(left + rank * ACROSS, line, correct[line, item])
    return whole_figure(sheet.axes)


def plot_activations(
    images: Collection[Any],
    maps: Array | Mapping[str, Array],
    *,
    grid: Size | None = None,
    ax: Axes | None = None,
) -> Figure:
    r"""Heat maps of where a network responds, over its input images, as in ScRL's Fig. 7.

    The heat at a position is :math:`\sum_c F_c^2`, stretched over each image's own range. It runs
    from dark to bright, so it reads without colour.

    Args:
        images: B paths, PIL images, (3, H, W) tensors or (H, W, 3) arrays, uint8 or in [0, 1].
        maps: (B, C, h, w) feature maps or a transformer's (B, N, C) tokens, or ``{title: maps}``
            for a row each. Up to nine class or register tokens may come first, and are left out.
        grid: The ``(rows, columns)`` of the tokens' patches. It may be left out if the images have
            the size that the network saw, and its patches are 4, 8, 14, 16 or 32 pixels wide and
            do not overlap.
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
        pixels = load_image(image, THUMBNAIL)
        sheet.image(pixels, column * ACROSS, 0)
        grey = pixels.mean(axis=2, keepdims=True) / 255
        for line, heat in enumerate(heats.values(), start=1):
            sheet.image(0.5 * grey + 0.5 * colours(heat[column])[..., :3], column * ACROSS, line)
    return whole_figure(sheet.axes)


def _rows_to_show(rows: Any, queries: int) -> np.ndarray:
    if rows is None:
        return np.linspace(0, queries - 1, min(queries, DEFAULT_ROWS)).round().astype(int)
    shown = np.atleast_1d(rows.tolist() if isinstance(rows, Tensor) else rows)
    is_list = shown.ndim == 1 and shown.size and shown.dtype.kind in "iu"
    if not is_list or shown.min() < 0 or shown.max() >= queries:
        raise ValueError(f"rows must be query numbers from 0 to {queries - 1}, got {rows!r}")
    return shown.astype(np.int64)


def _heat(maps: Any, images: Collection[Any], grid: Size | None) -> np.ndarray:
    maps, count = maps if isinstance(maps, Tensor) else np.asarray(maps), len(images)
    expected, shape = f"({count}, C, h, w) or ({count}, N, C), one per image", tuple(maps.shape)
    check_shape("maps", maps, expected, len(shape) in (3, 4) and shape[0] == count)
    values = as_matrix("maps", maps.reshape(count, -1)).cpu().double().reshape(shape)
    if len(shape) == 3:
        rows, columns = _token_grid(shape[1], images, grid)
        values = values[:, -rows * columns :].mT.unflatten(2, (rows, columns))
    heat = values.square().sum(1, keepdim=True)
    if not heat.isfinite().all():
        raise ValueError("maps must be finite, got NaN or infinity")
    heat = heat - heat.amin(dim=(2, 3), keepdim=True)
    heat = (heat / heat.amax(dim=(2, 3), keepdim=True)).nan_to_num()  # A constant map is 0 / 0.
    return torch.nn.functional.interpolate(heat, THUMBNAIL, mode="bilinear")[:, 0].numpy()


def _token_grid(tokens: int, images: Collection[Any], grid: Any) -> Size:
    """The rows and columns of patches that the last of ``tokens`` tokens stand for."""
    if grid is None:
        (height, width), *others = {load_image(image).shape[:2] for image in images}
        grids = {(height // side, width // side) for side in PATCHES}
        fitting = [one for one in grids if 0 <= tokens - math.prod(one) <= MOST_LEADING_TOKENS]
        padded = {(-(-height // side), -(-width // side)) for side in PATCHES}  # As in Swin.
        fitting += [one for one in padded if math.prod(one) == tokens]
        if others or not fitting or not all(grid := max(fitting)):
            raise ValueError(
                f"no one grid of usual patches fits {tokens} tokens to pictures of "
                f"{height}×{width}; give grid=(rows, columns)"
            )
    check_image_size(grid, "grid")
    if math.prod(grid) > tokens:
        raise ValueError(f"grid must have at most {tokens} patches, one a token; got {grid}")
    return grid
