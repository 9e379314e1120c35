"""Finding the new items that are pictures which a gallery already holds."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from vireid.search._items import Items, Labels

ROUNDING = 1e-4  # One picture's features lie this close together, whatever their batches.
SKETCH_COLUMNS, SKETCH_STEP = 16, 1 / 128
FEW = 16  # So few values are quicker to compare one by one.


def sketches(features: Tensor) -> np.ndarray:
    """A number for each row, which rounding seldom changes and different rows seldom share."""
    levels = (features[:, :SKETCH_COLUMNS] / SKETCH_STEP).round_().long().cpu().numpy()
    mixers = np.random.default_rng(0).integers(2**62, size=levels.shape[1])
    return levels @ mixers | 1


def duplicates(held: Items, features: Tensor, labels: Labels) -> dict[int, int]:
    """For each new row that repeats an item, that item's row. New rows count on from ``len(held)``.

    An item repeats one with the same digest, or one with the same features and the same path or
    name. If only one of the two has a digest, as in an older gallery, the features alone decide.
    The same picture under two names is two items.
    """
    suspects = [_suspects(held[name], labels[name]) for name in ("digests", "sketches")]
    seen: dict[tuple[Any, ...], list[tuple[int, Any, Tensor]]] = defaultdict(list)
    found = {}
    for row in np.union1d(*suspects).tolist():
        is_new = row >= len(held)
        at, rows, side = (
            (row - len(held), features, labels) if is_new else (row, held.features, held.labels)
        )
        item = {name: column[at] for name, column in side.items()}
        name, keys = None if item["unnamed"] else item["identities"], list(_keys(item))
        has_digest = bool(item["digests"])
        twins = (
            other
            for key in (*keys, ("features", not has_digest, item["sketches"]))
            for other, its_name, its_features in seen[key]
            if name is None or its_name is None or name == its_name
            if key[0] == "digest" or its_features.dist(rows[at]) < ROUNDING
        )
        if is_new and (twin := next(twins, None)) is not None:
            found[at] = twin
            continue
        for key in (*keys, ("features", has_digest, item["sketches"])):
            seen[key].append((row, name, rows[at]))
    return found


def outdated(held: Items, features: Tensor, labels: Labels) -> np.ndarray:
    """A mask of the synced items that no new row repeats at the same path, camera and modality."""
    gone, columns = held["synced"].copy(), labels.keys() & {"paths", "cameras", "modalities"}
    for row, twin in duplicates(held, features, labels).items():
        if twin < len(held) and all(held[name][twin] == labels[name][row] for name in columns):
            gone[twin] = False
    return gone


def _keys(item: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    if item["digests"]:
        yield "digest", item["digests"]
    if item["paths"]:
        yield "path", item["paths"], item["sketches"]
    elif not item["unnamed"]:
        yield "name", item["identities"], item["sketches"]


def _suspects(held: np.ndarray | None, new: np.ndarray) -> np.ndarray:
    """The rows, held and then new, that share a non-zero value with another new row."""
    held = new[:0] if held is None else held
    values = np.sort(new[new != 0])
    old = np.flatnonzero(_is_among(held, values))
    shared = np.sort(np.concatenate([held[old], values[1:][values[1:] == values[:-1]]]))
    return np.concatenate([old, len(held) + np.flatnonzero(_is_among(new, shared))])


def _is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """``np.isin`` for a sorted set, which need not be hashed again."""
    if len(ordered) < FEW:
        return np.isin(values, ordered)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values
