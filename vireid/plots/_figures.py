"""What the plots share: where they are drawn, and how text is kept as text."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from vireid._utils import require

# matplotlib is an extra, so its types cannot be imported here.
Axes: TypeAlias = Any
Figure: TypeAlias = Any
TRUETYPE = {"pdf.fonttype": 42, "ps.fonttype": 42}  # Publishers refuse the default, Type 3.
RIGHT, WRONG = "#00893e", "#d1202b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text is never maths.


def new_figure(width: float, height: float, **options: Any) -> Figure:
    """A figure that pyplot knows nothing of, and that is saved with TrueType fonts."""

    class TrueTypeFigure(require("matplotlib.figure", "plot").Figure):  # type: ignore[misc]
        def savefig(self, fname: Any, **options: Any) -> None:
            # PdfPages embeds its fonts on closing, so a page of another type would be garbled.
            pages = require("matplotlib.backends.backend_pdf", "plot").PdfPages
            fonts = {} if isinstance(fname, pages) else TRUETYPE
            with require("matplotlib", "plot").rc_context(fonts):
                super().savefig(fname, **options)

    return TrueTypeFigure((width, height), dpi=120, **options)


def panel_axes(ax: Any, count: int, inches: tuple[float, float]) -> list[Axes]:
    """``count`` axes: the caller's, or a row in the place of one, or a new figure of this size."""
    if ax is None:
        return list(new_figure(*inches, layout="constrained").subplots(1, count, squeeze=False)[0])
    given = list(np.ravel(ax))
    if not all(isinstance(one, require("matplotlib.axes", "plot").Axes) for one in given):
        raise TypeError(f"ax must be a matplotlib Axes or a list of them, got {ax!r}")
    if len(given) not in (1, count):
        raise ValueError(f"ax must be one Axes, or one per panel ({count}); got {len(given)}")
    return given if len(given) == count else _divided(given[0], count)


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
