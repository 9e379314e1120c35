"""CMC curves, distance histograms and t-SNE maps."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from vireid._utils import check_count, require
from vireid._utils.arrays import Array, as_labels, as_matrix, shared_codes, unit_rows
from vireid._utils.memory import row_blocks
from vireid.evaluation import Report
from vireid.evaluation.report import trained_warning
from vireid.features import FeatureSet, required
from vireid.metrics import Scores
from vireid.plots._figures import (
    WRONG,
    Axes,
    Figure,
    distance_rows,
    literal_legend,
    panel_axes,
    titled,
    whole_figure,
)

BINS = 60
MARKERS, LINES = "os^Dv", ("-", "--", "-.", ":")
CURVE_ID = "vireid-cmc-"
PALE_RIGHT, GRID = "#80c49e", "0.9"  # Opaque, since EPS has no transparency.
MODALITY_MARKERS = {"visible": "o", "infrared": "^"}
PERPLEXITY = 30
MOST_NAMED = 20  # Beyond twenty, colours are too alike for a legend to help.


def plot_cmc(
    scores: Scores | Report | Mapping[str, Scores | Report], *, ax: Axes | None = None
) -> Figure:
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
    (axes,) = panel_axes(ax, [""], (5.5, 4))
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
    return whole_figure(axes)


def plot_distances(
    distances: Array | Mapping[str, Array],
    query_ids: Any,
    gallery_ids: Any,
    *,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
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
    row = panel_axes(ax, panels, (5 * len(panels), 3.6))
    for axes, (edges, same, different) in zip(row, panels.values(), strict=True):
        axes.stairs(same, edges, fill=True, color=PALE_RIGHT, label="Same identity")
        axes.stairs(different, edges, hatch="///", color=WRONG, label="Different identity")
        axes.set(xlabel="Distance", ylabel="Share of pairs (%)")
        axes.margins(y=0.3)
        axes.legend(loc="upper left", fontsize="small", framealpha=1)
    return whole_figure(row[0])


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
    blocks, ends = list(row_blocks(*matrix.shape)), []
    for rows in blocks:
        block = distance_rows(matrix, rows)
        finite = block[np.isfinite(block)]
        ends += [finite.min(), finite.max()] if finite.size else []
    low, high = min(ends, default=0.0), max(ends, default=0.0)
    # Distances that are all equal still need bins of some width.
    margin = max(0.5, abs(high) / 2) if high - low <= 1e-12 * abs(high) else 0
    span = low - margin, high + margin
    same, total = np.zeros((2, BINS))
    for rows in blocks:
        block = matrix[rows].cpu().double().numpy()
        same += np.histogram(block[query_ids[rows, None] == gallery_ids], BINS, span)[0]
        total += np.histogram(block, BINS, span)[0]
    edges = np.linspace(*span, BINS + 1)
    return [edges, *(100 * counts / max(counts.sum(), 1) for counts in (same, total - same))]


def plot_tsne(
    features: FeatureSet | Mapping[str, FeatureSet],
    *,
    people: int | Iterable[Any] = 10,
    images: int = 20,
    seed: int = 0,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """A t-SNE map of features: a colour for each person, and a marker for each modality.

    scikit-learn's t-SNE places the features, scaled to unit length, so that neighbours stay
    together. The sizes of clusters and the gaps between them mean nothing.

    Args:
        features: A set with identities and modalities, or ``{title: set}`` for a panel each. Every
            panel shows the same people in the same colours.
        people: The identities to show, or how many to draw at random. Those seen in both modalities
            are drawn first. The legend names up to twenty.
        images: At most this many images of a person in each modality, drawn at random.
        seed: Fixes those draws and the layout.
        ax: One Axes for each panel, or one whose place the panels take.

    Example:
        >>> import numpy as np
        >>> from vireid.features import FeatureSet
        >>> names, modalities = np.repeat(["ann", "bob"], 4), ["visible", "infrared"] * 4
        >>> plot_tsne(FeatureSet(np.eye(8), names, modalities=modalities)).savefig("tsne.pdf")
    """
    check_count("images", images)
    check_count("seed", seed, 0)
    panels = titled("features", features)
    shown = _people_to_show(people, panels.values(), seed)
    samples = [_sample(items, shown, images, seed) for items in panels.values()]
    colours = _colours(len(shown))
    row = panel_axes(ax, panels, (4.2 * len(panels) + 1.3, 4.2))
    # The default start, by principal components, divides by zero if a model has collapsed.
    tsne = require("sklearn.manifold", "plot").TSNE(init="random", random_state=seed)
    for axes, items in zip(row, samples, strict=True):
        tsne.set_params(perplexity=min(PERPLEXITY, max(1, (len(items) - 1) / 3)))
        points = tsne.fit_transform(items.features)
        ink = colours[[shown.index(person) for person in items.identities.tolist()]]
        for modality, marker in MODALITY_MARKERS.items():
            rows = items.modalities == modality
            x, y = points[rows].T
            axes.scatter(x, y, c=ink[rows], marker=marker, s=30, ec="white", lw=0.4)
        axes.set(xticks=[], yticks=[])
    _legend(row[-1], shown, colours)
    return whole_figure(row[0])


def _people_to_show(people: Any, panels: Iterable[FeatureSet], seed: int) -> list[Any]:
    present, seen_in = [], []
    for items in panels:
        identities = required(items, "identities", "plot_tsne")
        modalities = required(items, "modalities", "plot_tsne")
        present.append(set(identities.tolist()))
        seen_in += [set(identities[modalities == kind].tolist()) for kind in MODALITY_MARKERS]
    common, paired = set.intersection(*present), set.intersection(*seen_in)
    if isinstance(people, Integral | float):
        check_count("people", people)
        shuffled = np.random.default_rng(seed).permutation(sorted(common)).tolist()
        shown = sorted(sorted(shuffled, key=lambda person: person not in paired)[: int(people)])
    else:
        names = [people] if isinstance(people, str) else list(people)
        shown = list(dict.fromkeys(as_labels("people", names, len(names)).tolist()))
    if not shown or not common.issuperset(shown):
        absent = [person for person in shown if person not in common]
        raise ValueError(f"people must be identities that each set holds, got {absent or 'none'}")
    return shown


def _sample(items: FeatureSet, people: list[Any], images: int, seed: int) -> FeatureSet:
    """The items to draw, with features of unit length."""
    random = np.random.default_rng(seed)
    groups = (
        np.flatnonzero((items.identities == person) & (items.modalities == modality))
        for person in people
        for modality in MODALITY_MARKERS
    )
    rows = np.sort(np.concatenate([random.permutation(group)[:images] for group in groups]))
    if len(rows) < 2:
        raise ValueError(f"features must hold at least two images to show, got {len(rows)}")
    unit = unit_rows("features", items.features[rows], rows)
    return FeatureSet(unit, items.identities[rows], modalities=items.modalities[rows])


def _colours(count: int) -> np.ndarray:
    colormaps = require("matplotlib", "plot").colormaps
    if count > MOST_NAMED:
        return colormaps["turbo"](np.linspace(0, 1, count))
    strong_then_pale = [*range(0, 20, 2), *range(1, 20, 2)]
    return colormaps["tab20"](strong_then_pale[:count])


def _legend(axes: Axes, people: list[Any], colours: np.ndarray) -> None:
    entries: list[Any] = [(kind.title(), mark, "0.25") for kind, mark in MODALITY_MARKERS.items()]
    # Long names are cut in the middle, since they tend to differ at one end.
    names = (n if len(n) <= 24 else f"{n[:11]}…{n[-12:]}" for n in map(str, people))
    if len(people) <= MOST_NAMED:
        entries += [(name, "s", ink) for name, ink in zip(names, colours, strict=True)]
    line = require("matplotlib.lines", "plot").Line2D
    keys = [line([], [], label=name, marker=mark, color=ink, ls="") for name, mark, ink in entries]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + (len(keys) > 12)}
    compact = {"fontsize": "small", "frameon": False, "handletextpad": 0.1, "columnspacing": 0.5}
    literal_legend(axes, keys, **beside, **compact)
