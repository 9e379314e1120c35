"""CMC curves and distance histograms."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vireid._arrays import Array, as_matrix
from vireid._cosine import row_blocks
from vireid._labels import shared_codes
from vireid.metrics import Scores
from vireid.plots._style import LITERAL, RIGHT, WRONG, new_figure, titled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["plot_cmc", "plot_distances"]

BINS = 60


def plot_cmc(scores: Scores | Mapping[str, Scores]) -> "Figure":
    """CMC curves, told apart by marker and line as well as by colour.

    Args:
        scores: One result, or ``{name: result}``.

    Example:
        >>> from vireid.metrics import evaluate
        >>> scores = evaluate([[0.5, 0.1, 0.6], [0.4, 0.3, 0.7]], [1, 2], [1, 2, 2])
        >>> plot_cmc({"cosine": scores}).savefig("cmc.png")
    """
    curves = titled("scores", scores)
    figure = new_figure(5.5, 4, layout="constrained")
    axes = figure.subplots()
    styles = zip(cycle("os^Dv"), cycle(["-", "--", "-.", ":"]))
    names = []
    for (name, result), (marker, line) in zip(curves.items(), styles, strict=False):
        if not isinstance(result, Scores):
            raise TypeError(f"scores must hold Scores objects, got {type(result).__name__}")
        cmc = 100 * np.array(result.cmc.tolist())
        every = max(1, len(cmc) // 20)
        axes.plot(np.arange(len(cmc)) + 1, cmc, marker=marker, ls=line, ms=4, markevery=every)
        figures = f"Rank-1 {cmc[0]:.1f}, mAP {100 * result.mean_ap:.1f}"
        names.append(f"{name}: {figures}" if name else figures)
    axes.set(xlabel="Rank", ylabel="Queries matched (%)")
    axes.locator_params(axis="x", integer=True, steps=[1, 2, 5, 10])
    axes.grid(alpha=0.3)
    # Named afterwards, since a legend drops labels that begin with an underscore.
    legend = axes.legend(axes.lines, ["curve"] * len(names))
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **LITERAL)
    return figure


def plot_distances(
    distances: Array | Mapping[str, Array], query_ids: Any, gallery_ids: Any
) -> "Figure":
    """Histograms of same-identity (filled) and different-identity (hatched) distances.

    Each is scaled to its own number of pairs. Infinite distances are left out.

    Args:
        distances: One (Q, G) matrix, or ``{title: matrix}`` for a panel each.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.

    Example:
        >>> plot_distances([[0.1, 0.5], [0.7, 0.3]], [1, 2], [1, 2]).savefig("distances.png")
    """
    panels = titled("distances", distances)
    figure = new_figure(5 * len(panels), 3.6, layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, values) in zip(row, panels.items(), strict=True):
        edges, same, different = _histograms(as_matrix("distances", values), query_ids, gallery_ids)
        axes.stairs(same, edges, fill=True, color=RIGHT, alpha=0.5, label="Same identity")
        axes.stairs(different, edges, hatch="///", color=WRONG, label="Different identity")
        axes.set(xlabel="Distance", ylabel="Share of pairs (%)")
        axes.set_title(title, **LITERAL)
        axes.margins(y=0.25)
        axes.legend(loc="upper left", ncols=2)
    return figure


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
