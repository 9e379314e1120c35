"""A sheet of people's images, laid out in units of one image's width."""

from typing import TYPE_CHECKING

import numpy as np

from vireid._extras import require
from vireid.plots._figures import new_figure, panel_axes
from vireid.plots._style import LITERAL, RIGHT, WRONG

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEIGHT, ACROSS, DOWN, INCHES = 2.2, 1.16, 2.42, 0.5
MOST_IMAGES = 2000


class Sheet:
    """Lines of images in one Axes. In the caller's Axes, text and borders scale with the images."""

    def __init__(self, width: float, lines: int, images: int, ax: "Axes | None") -> None:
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
