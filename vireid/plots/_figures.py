"""What the plots share: where they are drawn, and how text is kept as text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from vireid._utils import require

# matplotlib is an extra, so its types cannot be imported here.
type Axes = Any
type Figure = Any
TRUETYPE = {"pdf.fonttype": 42, "ps.fonttype": 42}  # Publishers refuse the default, Type 3.
RIGHT, WRONG = "#00893e", "#d1202b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text is never maths.
# In a sheet, in image widths: an image's height, and the steps to the next column and line.
HEIGHT, ACROSS, DOWN = 2.2, 1.16, 2.42
INCHES = 0.5  # An image's width.
MOST_IMAGES = 2000


def new_figure(width: float, height: float, **options: Any) -> Figure:
    """A figure that pyplot knows nothing of, and that is saved with TrueType fonts."""

    class TrueTypeFigure(require("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def savefig(self, fname: Any, **options: Any) -> None:
            # PdfPages embeds its fonts on closing, so a page of another type would be garbled.
            pages = require("matplotlib.backends.backend_pdf", "plot").PdfPages
            fonts = {} if isinstance(fname, pages) else TRUETYPE
            with require("matplotlib", "plot").rc_context(fonts):
                super().savefig(fname, **options)

        def __reduce__(self) -> tuple[Any, ...]:  # pickle cannot find a local class by its name.
            return new_figure, (width, height), self.__getstate__()

    return TrueTypeFigure((width, height), dpi=120, **options)


def panel_axes(ax: Any, titles: Collection[str], inches: tuple[float, float]) -> list[Axes]:
    """Titled axes: the caller's, or a row in the place of one, or a new figure of this size."""
    count = len(titles)
    if ax is None:
        ax = new_figure(*inches, layout="constrained").subplots(1, count)
    row = list(np.ravel(ax))
    if not all(isinstance(one, require("matplotlib.axes", "plot").Axes) for one in row):
        raise TypeError(f"ax must be a matplotlib Axes or a list of them, got {ax!r}")
    if len(row) not in (1, count):
        raise ValueError(f"ax must be one Axes, or one per panel ({count}); got {len(row)}")
    row = row if len(row) == count else _divided(row[0], count)
    for axes, title in zip(row, titles, strict=True):
        if title:
            axes.set_title(title, **LITERAL)
    return row


def whole_figure(axes: Axes) -> Figure:
    return axes.figure.figure  # The first may be a subfigure.


def _divided(axes: Axes, count: int) -> list[Axes]:
    if (place := axes.get_subplotspec()) is None:  # Placed by hand, in no grid.
        axes.set_axis_off()
        width = 1 / (count + 0.3 * (count - 1))
        return [axes.inset_axes((1.3 * width * index, 0, width, 1)) for index in range(count)]
    figure, cells = axes.figure, place.subgridspec(1, count)
    axes.remove()
    return [figure.add_subplot(cells[index]) for index in range(count)]


def literal_legend(axes: Axes, ours: Sequence[Any], **options: Any) -> None:
    """A legend of what the caller has labelled in ``axes``, and then of ``ours``, as plain text."""
    theirs = [handle for handle in axes.get_legend_handles_labels()[0] if handle not in ours]
    # Ours are named afterwards, since a legend drops labels that begin with an underscore.
    labels = [str(handle.get_label()) for handle in theirs] + ["unnamed"] * len(ours)
    legend = axes.legend([*theirs, *ours], labels, framealpha=1, **options)
    for text, handle in zip(legend.get_texts()[len(theirs) :], ours, strict=True):
        text.set(text=handle.get_label(), **LITERAL)


def titled(name: str, values: Any) -> dict[str, Any]:
    """``{title: value}``, from a mapping or from one untitled value."""
    if not isinstance(values, Mapping):
        return {"": values}
    if not values:
        raise ValueError(f"{name} must hold at least one entry, got none")
    return {str(title): value for title, value in values.items()}


def distance_rows(matrix: Tensor, rows: Any) -> np.ndarray:
    """Some rows of the user's distances, in float64."""
    block = matrix[rows].cpu().double().numpy()
    if np.isnan(block).any():
        raise ValueError("distances must not hold NaN")
    return block


class Sheet:
    """Lines of images in one Axes. In the caller's Axes, text and borders scale with the images."""

    def __init__(self, width: float, lines: int, images: int, ax: Axes | None) -> None:
        if images > MOST_IMAGES:
            raise ValueError(f"one picture can show at most {MOST_IMAGES} images, got {images}")
        left, top, bottom = -0.55, -0.6, lines * DOWN
        inches = (width - left) * INCHES, (bottom - top) * INCHES
        if ax is None:
            ax = new_figure(*inches).add_axes((0, 0, 1, 1))
        (self.axes,) = panel_axes(ax, [""], inches)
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
