"""The record of one HHCR run."""

from dataclasses import dataclass

from vireid.rerank._centring import Centre


@dataclass(frozen=True)
class HHCRSettings:
    """All that was given to HHCR or chosen by it. ``dataclasses.asdict`` makes it JSON-ready.

    Attributes:
        k1: Graph edges of a query.
        k2: Propagation and filter width of a query.
        k3: Filter expansion of a query.
        k4: Graph edges of a gallery item.
        k5: Propagation and filter width of a gallery item.
        k6: Filter expansion of a gallery item.
        lam: Weight of the feature term; 1 when the heterogeneous stage is off.
        heterogeneous: Whether the first stage counted.
        homogeneous: Whether the second stage ran.
        symmetric: Whether the graph was added to its transpose.
        cameras: Whether cameras were used.
        adapted: Whether the steps beyond the paper ran. The fields below describe them.
        centring: What was subtracted from the queries and from the gallery: ``"camera means"``,
            ``"own mean"``, ``"other side's mean"`` or ``"none"``.
        images_per_identity: The estimate for the queries and for the gallery.
        damped_directions: How many nuisance directions were damped.

    Example:
        >>> from vireid.rerank import hhcr_trials
        >>> (trial,) = hhcr_trials([[1, 0]], [[[1, 1], [0, 1]]], k1=2, k4=2)
        >>> trial.settings.k1, trial.settings.k2, trial.settings.adapted
        (2, 1, True)
    """

    k1: int
    k2: int
    k3: int
    k4: int
    k5: int
    k6: int
    lam: float
    heterogeneous: bool
    homogeneous: bool
    symmetric: bool
    cameras: bool
    adapted: bool
    centring: tuple[Centre, Centre] = ("none", "none")
    images_per_identity: tuple[float, float] | None = None
    damped_directions: int = 0
