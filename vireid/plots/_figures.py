"""Where a plot is drawn: in a new figure, or in the caller's axes."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from vireid._extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TRUETYPE = {"pdf.fonttype": 42, "ps.fonttype": 42}  # Publishers refuse the default, Type 3.


def new_figure(width: float, height: float, **options: Any) -> "Figure":
    """A figure that pyplot knows nothing of."""
    return require("matplotlib.figure", "plot").Figure((width, height), dpi=120, **options)


def panel_axes(ax: Any, count: int, inches: tuple[float, float]) -> list["Axes"]:
    """``count`` axes: the caller's, or a row in the place of one, or a new figure of this size."""
    if ax is None:
        return list(new_figure(*inches, layout="constrained").subplots(1, count, squeeze=False)[0])
    given = list(np.ravel(ax))
    if not all(isinstance(one, require("matplotlib.axes", "plot").Axes) for one in given):
        raise TypeError(f"ax must be a matplotlib Axes or a list of them, got {ax!r}")
    if len(given) not in (1, count):
        raise ValueError(f"ax must be one Axes, or one per panel ({count}); got {len(given)}")
    return given if len(given) == count else _divided(given[0], count)


def finished_figure(axes: "Axes") -> "Figure":
    """The whole figure that holds ``axes``. Its ``savefig`` now embeds TrueType fonts."""
    figure: Any = axes.figure.figure  # The first may be a subfigure.
    # Matplotlib reads the font type from its global settings while saving, and from nowhere else.
    figure.savefig = partial(_save_with_truetype, figure)
    return figure


def _divided(axes: "Axes", count: int) -> list["Axes"]:
    if (place := axes.get_subplotspec()) is None:  # Placed by hand, in no grid.
        axes.set_axis_off()
        width = 1 / (count + 0.3 * (count - 1))
        return [axes.inset_axes((1.3 * width * index, 0, width, 1)) for index in range(count)]
    figure, cells = axes.figure, place.subgridspec(1, count)
    axes.remove()
    return [figure.add_subplot(cells[index]) for index in range(count)]


def _save_with_truetype(figure: "Figure", fname: Any, **options: Any) -> None:
    # PdfPages embeds its fonts on closing, so a page written for another type would be garbled.
    is_page = isinstance(fname, require("matplotlib.backends.backend_pdf", "plot").PdfPages)
    with require("matplotlib", "plot").rc_context({} if is_page else TRUETYPE):
        type(figure).savefig(figure, fname, **options)
