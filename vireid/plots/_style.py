"""What the pictures share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vireid._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RIGHT, WRONG = "#00893e", "#d1202b"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Users' text is never maths.


def new_figure(width: float, height: float, **options: Any) -> "Figure":
    """A figure that pyplot knows nothing of."""
    return require("matplotlib.figure", "plot").Figure((width, height), dpi=120, **options)


def titled(name: str, values: Any) -> dict[str, Any]:
    """``{title: value}``, from a mapping or from one untitled value."""
    if not isinstance(values, Mapping):
        return {"": values}
    if not values:
        raise ValueError(f"{name} must hold at least one entry, got none")
    return {str(title): value for title, value in values.items()}
