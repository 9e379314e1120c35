"""The cosines below which a gallery answers "no match", for each pairing of modalities."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vireid._cosine import dot, row_blocks
from vireid._labels import shared_codes
from vireid.metrics._threshold import just_above
from vireid.search._items import Items

ANY = "any"  # The modality of features that state none.


class Calibration(NamedTuple):
    """The thresholds for queries of one modality, and how they did on the people who chose them.

    Attributes:
        thresholds: The least cosine that counts, for gallery items of each modality.
        false_accept_rate: The share of strangers' searches that matched anyone.
        true_accept_rate: The share of enrolled people's searches whose best match was accepted and
            right, or None if none of them is enrolled.
    """

    thresholds: dict[str, float]
    false_accept_rate: float
    true_accept_rate: float | None


def modalities_of(column: np.ndarray | None, length: int) -> np.ndarray:
    return np.full(length, ANY) if column is None else column


def calibrate(
    items: Items, queries: Tensor, identities: np.ndarray | None, rate: float
) -> tuple[dict[str, float], float]:
    """Thresholds that let in ``rate`` of the queries as strangers, and the share that they do.

    Cosines within a modality run higher than those across, so each modality of the gallery gets its
    own threshold, at the same rank among the strangers' best matches in it.
    """
    kinds = modalities_of(items["modalities"], len(items))
    names = np.unique(kinds).tolist()
    best = _best_wrong(items, queries, identities, [kinds == name for name in names])
    best = best[best.isfinite().any(1)]
    if (itself := int((best.amax(1) > 1 - 1e-6).sum())) > rate * len(best):
        raise ValueError(
            f"{itself} of these pictures are in the gallery under no name or another, so they are "
            "no strangers to it: name them in both, or calibrate with other people"
        )
    if (allowed := int(rate * len(best) + 1e-9)) == 0:
        raise ValueError(
            f"false_accept_rate={rate} takes at least {math.ceil(1 / rate)} searches by strangers "
            f"in each modality to measure, got {len(best)}"
        )
    ranked, order = best.sort(dim=0, descending=True)
    # A stranger gets in once the thresholds pass their best rank in any modality.
    entry = order.argsort(dim=0).masked_fill(best.isinf(), len(best)).amin(1)
    refused = ranked[entry.sort().values[allowed]].clamp(min=-1)
    cosines = [just_above(*pair) for pair in zip(refused, ranked.T, strict=True)]
    accepted = (best >= best.new_tensor(cosines)).any(1)
    return dict(zip(names, cosines, strict=True)), int(accepted.sum()) / len(best)


def _best_wrong(
    items: Items, queries: Tensor, identities: np.ndarray | None, groups: list[np.ndarray]
) -> Tensor:
    """(queries, groups): each query's best cosine with another person in each group of items."""
    device, ids = queries.device, None
    if identities is not None and items["identities"] is not None:
        shape = (len(queries), len(items))
        own, theirs = shared_codes("identities", identities, items["identities"], shape)
        ids = [
            torch.from_numpy(c).to(device) for c in (own, np.where(items["unnamed"], -1, theirs))
        ]
    members = [torch.from_numpy(group).to(device) for group in groups]
    best = queries.new_full((len(groups), len(queries)), -torch.inf)
    for rows in row_blocks(len(items), len(queries)):
        cosines = dot(items.features[rows], queries)
        if ids is not None:
            cosines.masked_fill_(ids[1][rows, None] == ids[0], -torch.inf)
        for row, member in zip(best, members, strict=True):
            if len(part := cosines[member[rows]]):
                torch.maximum(row, part.amax(0), out=row)
    return best.T
