"""CMC curves and distance histograms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vireid._arrays import Array, as_matrix
from vireid._cosine import row_blocks
from vireid._labels import shared_codes
from vireid.evaluation import Report
from vireid.evaluation._report import trained_warning
from vireid.metrics import Scores
from vireid.plots._figures import finished_figure, panel_axes
from vireid.plots._style import LITERAL, WRONG, literal_legend, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_cmc", "plot_distances"]

BINS = 60
MARKERS, LINES = "os^Dv", ("-", "--", "-.", ":")
CURVE_ID = "vireid-cmc-"
PALE_RIGHT, GRID = "#80c49e", "0.9"  # Opaque, since EPS has no transparency.


def plot_cmc(
    scores: Scores | Report | Mapping[str, Scores | Report], *, ax: "Axes | None" = None
) -> "Figure":
    """CMC curves, told apart by marker and line as well as by colour.

    Args:
        scores: One result, or ``{name: result}``. A report gives a curve for each of its rows.
        ax: Draw here, beside any earlier curves.

    Example:
        >>> from vireid.metrics import evaluate
        >>> scores = evaluate([[0.5, 0.1, 0.6], [0.4, 0.3, 0.7]], [1, 2], [1, 2, 2])
        >>> plot_cmc({"cosine": scores}).savefig("cmc.png")
    """
    curves = list(_named_curves(scores))
    (axes,) = panel_axes(ax, 1, (5.5, 4))
    lines = [line for line in axes.lines if str(line.get_gid()).startswith(CURVE_ID)]
    for index, (name, result) in enumerate(curves, start=len(lines)):
        cmc = 100 * np.array(result.cmc.tolist())
        figures = f"Rank-1 {cmc[0]:.1f}, mAP {100 * result.mean_ap:.1f}"
        lines += axes.plot(
            np.arange(len(cmc)) + 1,
            cmc,
            label=f"{name}: {figures}" if name else figures,
            gid=f"{CURVE_ID}{index}",
            marker=MARKERS[index % len(MARKERS)],
            ls=LINES[index % len(LINES)],
            ms=4,
            markevery=max(1, len(cmc) // 20),
        )
    axes.set(xlabel="Rank", ylabel="Queries matched (%)")
    axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
    axes.grid(color=GRID)
    literal_legend(axes, lines, fontsize="small")
    return finished_figure(axes)


def plot_distances(
    distances: Array | Mapping[str, Array],
    query_ids: Any,
    gallery_ids: Any,
    *,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
    """Histograms of same-identity (filled) and different-identity (hatched) distances.

    Each is scaled to its own number of pairs. Infinite distances are left out.

    Args:
        distances: One (Q, G) matrix, or ``{title: matrix}`` for a panel each.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.
        ax: One Axes for each panel, or one whose place the panels take.

    Example:
        >>> plot_distances([[0.1, 0.5], [0.7, 0.3]], [1, 2], [1, 2]).savefig("distances.png")
    """
    panels = {
        title: _histograms(as_matrix("distances", values), query_ids, gallery_ids)
        for title, values in titled("distances", distances).items()
    }
    row = panel_axes(ax, len(panels), (5 * len(panels), 3.6))
    for axes, (title, (edges, same, different)) in zip(row, panels.items(), strict=True):
        axes.stairs(same, edges, fill=True, color=PALE_RIGHT, label="Same identity")
        axes.stairs(different, edges, hatch="///", color=WRONG, label="Different identity")
        axes.set(xlabel="Distance", ylabel="Share of pairs (%)")
        if title:
            axes.set_title(title, **LITERAL)
        axes.margins(y=0.3)
        axes.legend(loc="upper left", fontsize="small", framealpha=1)
    return finished_figure(row[0])


def _named_curves(scores: Any) -> Iterator[tuple[str, Scores]]:
    for name, result in titled("scores", scores).items():
        if isinstance(result, Scores):
            yield name, result
        elif isinstance(result, Report):
            warning = " (NOT A TEST SCORE)" if trained_warning(result.settings) else ""
            for row, part in result.rows.items():
                yield (f"{name}, {row}" if name else row) + warning, part
        else:
            raise TypeError(f"scores must hold Scores or Reports, got {type(result).__name__}")


def _histograms(matrix: torch.Tensor, query_ids: Any, gallery_ids: Any) -> list[np.ndarray]:
    """The bin edges, then each kind of pair's per cent in each bin."""
    query_ids, gallery_ids = shared_codes("ids", query_ids, gallery_ids, matrix.shape)
    blocks = list(row_blocks(*matrix.shape))
    ends = []
    for rows in blocks:
        block = matrix[rows].cpu().double().numpy()
        if np.isnan(block).any():
            raise ValueError("distances must not hold NaN")
        finite = block[np.isfinite(block)]
        ends += [finite.min(), finite.max()] if finite.size else []
    low, high = min(ends, default=0.0), max(ends, default=0.0)
    margin = max(0.5, abs(high) / 2) if high - low <= 1e-12 * abs(high) else 0
    span = low - margin, high + margin
    same, total = np.zeros((2, BINS))
    for rows in blocks:
        block = matrix[rows].cpu().double().numpy()
        same += np.histogram(block[query_ids[rows, None] == gallery_ids], BINS, span)[0]
        total += np.histogram(block, BINS, span)[0]
    edges = np.linspace(*span, BINS + 1)
    return [edges, *(100 * counts / max(counts.sum(), 1) for counts in (same, total - same))]
