"""What the pictures share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RIGHT, WRONG = "#00893e", "#d1202b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text is never maths.


def literal_legend(axes: "Axes", ours: Sequence[Any], **options: Any) -> None:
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
