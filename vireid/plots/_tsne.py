"""Features as points in a plane."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from vireid._arrays import as_labels
from vireid._checks import check_count
from vireid._extras import require
from vireid.evaluation._score import unit_features
from vireid.features._feature_set import FeatureSet, needed
from vireid.plots._figures import finished_figure, panel_axes
from vireid.plots._style import LITERAL, literal_legend, titled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["plot_tsne"]

MARKERS = {"visible": "o", "infrared": "^"}
PERPLEXITY = 30
MOST_NAMED, LONGEST_NAME = 20, 24  # Beyond twenty, colours are too alike for a legend to help.


def plot_tsne(
    features: FeatureSet | Mapping[str, FeatureSet],
    *,
    people: int | Iterable[Any] = 10,
    images: int = 20,
    seed: int = 0,
    ax: "Axes | Sequence[Axes] | None" = None,
) -> "Figure":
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
    samples = {title: _sample(items, shown, images, seed) for title, items in panels.items()}
    colours = _colours(len(shown))
    row = panel_axes(ax, len(panels), (4.2 * len(panels) + 1.3, 4.2))
    for axes, (title, items) in zip(row, samples.items(), strict=True):
        points = _layout(items.features, seed)
        ink = colours[[shown.index(person) for person in items.identities.tolist()]]
        for modality, marker in MARKERS.items():
            rows = items.modalities == modality
            x, y = points[rows].T
            axes.scatter(x, y, c=ink[rows], marker=marker, s=30, ec="white", lw=0.4)
        axes.set(xticks=[], yticks=[])
        if title:
            axes.set_title(title, **LITERAL)
    _legend(row[-1], shown, colours)
    return finished_figure(row[0])


def _people_to_show(people: Any, panels: Iterable[FeatureSet], seed: int) -> list[Any]:
    present, seen_in = [], []
    for items in panels:
        identities = needed(items, "identities", "plot_tsne")
        modalities = needed(items, "modalities", "plot_tsne")
        present.append(set(identities.tolist()))
        seen_in += [set(identities[modalities == modality].tolist()) for modality in MARKERS]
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
        for modality in MARKERS
    )
    rows = np.sort(np.concatenate([random.permutation(group)[:images] for group in groups]))
    if len(rows) < 2:
        raise ValueError(f"features must hold at least two images to show, got {len(rows)}")
    unit = unit_features(items, rows, "cpu")
    return FeatureSet(unit, items.identities[rows], modalities=items.modalities[rows])


def _layout(features: np.ndarray, seed: int) -> np.ndarray:
    perplexity = min(PERPLEXITY, max(1, (len(features) - 1) / 3))
    # The default start, by principal components, divides by zero if a model has collapsed.
    options = {"perplexity": perplexity, "init": "random", "random_state": seed}
    return require("sklearn.manifold", "plot").TSNE(**options).fit_transform(features)


def _colours(count: int) -> np.ndarray:
    colormaps = require("matplotlib", "plot").colormaps
    if count > MOST_NAMED:
        return colormaps["turbo"](np.linspace(0, 1, count))
    strong_then_pale = [*range(0, 20, 2), *range(1, 20, 2)]
    return colormaps["tab20"](strong_then_pale[:count])


def _legend(axes: "Axes", people: list[Any], colours: np.ndarray) -> None:
    entries: list[tuple[str, str, Any]] = [
        (modality.title(), marker, "0.25") for modality, marker in MARKERS.items()
    ]
    if len(people) <= MOST_NAMED:
        entries += [(_short(str(one)), "s", ink) for one, ink in zip(people, colours, strict=True)]
    line = require("matplotlib.lines", "plot").Line2D
    keys = [line([], [], label=name, marker=mark, color=ink, ls="") for name, mark, ink in entries]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + (len(keys) > 12)}
    compact = {"fontsize": "small", "frameon": False, "handletextpad": 0.1, "columnspacing": 0.5}
    literal_legend(axes, keys, **beside, **compact)


def _short(name: str) -> str:
    """Cut in the middle, since long names tend to differ at one end."""
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
