"""Ranked lists and heat maps, drawn over people's images."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count, require
from vireid._utils.arrays import Array, as_matrix
from vireid._utils.benchmarks import RULES
from vireid._utils.labels import camera_codes, correct_and_excluded, shared_codes
from vireid.data import load_image
from vireid.data.images import check_image_size
from vireid.features import FeatureSet, required
from vireid.plots._figures import (
    LITERAL,
    RIGHT,
    WRONG,
    Axes,
    Figure,
    new_figure,
    panel_axes,
    titled,
    whole_figure,
)

Size = tuple[int, int]
PATCHES = (4, 8, 14, 16, 32)
MOST_LEADING_TOKENS = 9  # A class token and eight registers.
HEIGHT, ACROSS, DOWN, INCHES = 2.2, 1.16, 2.42, 0.5
MOST_IMAGES = 2000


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
        for line, order in enumerate(_orders(values, shape, shown)):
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


class Sheet:
    """Lines of images in one Axes. In the caller's Axes, text and borders scale with the images."""

    def __init__(self, width: float, lines: int, images: int, ax: Axes | None) -> None:
        if images > MOST_IMAGES:
            raise ValueError(f"one picture can show at most {MOST_IMAGES} images, got {images}")
        left, top, bottom = -0.55, -0.6, lines * DOWN
        inches = (width - left) * INCHES, (bottom - top) * INCHES
        if ax is None:
            ax = new_figure(*inches).add_axes((0, 0, 1, 1))
        (self.axes,) = panel_axes(ax, 1, inches)
        self.scale = float(np.divide(self.axes.bbox.size, inches).min() / self.axes.figure.dpi)
        self.axes.set(xlim=(left, width), ylim=(bottom, top), autoscale_on=False)
        self.axes.set_axis_off()

    def image(self, pixels: np.ndarray, left: float, line: int) -> None:
        extent = left, left + 1, line * DOWN + HEIGHT, line * DOWN
        self.axes.imshow(pixels, origin="upper", extent=extent)

    def verdict(self, left: float, line: int, is_right: bool) -> None:
        colour, border, mark = (RIGHT, "-", "✓") if is_right else (WRONG, (0, (2, 1.2)), "✗")
        rectangle = require("matplotlib.patches", "plot").Rectangle
        style = {"fill": False, "ec": colour, "ls": border, "lw": 2.5 * self.scale}
        self.axes.add_artist(rectangle((left, line * DOWN), 1, HEIGHT, **style))
        # The tick is light on dark and the cross dark on light, so they differ even when tiny.
        ink, paper = ("white", colour) if is_right else (colour, "white")
        badge = {"boxstyle": "circle,pad=0.1", "fc": paper, "ec": colour, "lw": self.scale}
        corner = left + 0.8, line * DOWN + HEIGHT - 0.2
        self._text(corner, mark, 8, color=ink, bbox=badge, family="DejaVu Sans")

    def heading(self, centre: float, text: str) -> None:
        self._text((centre, -0.18), text, 10, va="bottom")

    def side_label(self, line: int, text: str) -> None:
        size = min(9, 135 / max(len(text), 1))  # A long name shrinks to its image's height.
        self._text((-0.25, line * DOWN + HEIGHT / 2), text, size, rotation=90)

    def _text(self, at: tuple[float, float], text: str, size: float, **style: object) -> None:
        centred = {"ha": "center", "va": "center", "size": size * self.scale}
        self.axes.text(*at, text, **{**centred, **LITERAL, **style})
