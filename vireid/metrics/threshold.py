"""The similarity below which a search should answer "no match"."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vireid._utils import check_choice
from vireid._utils.arrays import Array, shared_codes, unit_rows
from vireid._utils.memory import row_blocks
from vireid._utils.precision import cosines

ROUNDING = 1e-6  # Products of another shape round differently, by about this much.


class OperatingPoint(NamedTuple):
    """A cosine threshold, and the rates that it gave on the data that chose it.

    Attributes:
        threshold: Accept similarities at or above this, as :meth:`vireid.search.Gallery.search`
            does.
        true_accept_rate: A fraction.
        false_accept_rate: A fraction, no higher than the one asked for.
    """

    threshold: float
    true_accept_rate: float
    false_accept_rate: float


def choose_threshold(
    query: Array,
    gallery: Array,
    query_ids: Any,
    gallery_ids: Any,
    *,
    false_accept_rate: float = 0.01,
    per: str = "search",
) -> OperatingPoint:
    r"""Find the cosine threshold with the most true accepts at a given false-accept rate.

    With ``per="search"``, a false accept is a search for a stranger that returns anyone at all;
    each query plays the stranger once, with its own identity taken out of the gallery. A true
    accept is a search for an enrolled person whose best match is correct and accepted. This rate
    grows with the gallery, so measure it on one of the size that you will use.

    The threshold holds only for these modalities and this gallery.
    :meth:`Gallery.calibrate <vireid.search.Gallery.calibrate>` keeps track of both.

    With ``per="pair"``, both rates count single (query, gallery item) comparisons, as in 1:1
    verification. A search makes :math:`G` of them, so a pair rate :math:`p` lets in up to about
    :math:`1 - (1 - p)^G` of strangers: 95% for :math:`p = 0.01` and :math:`G = 300`.

    Args:
        query: (Q, D) features of people that the model was not trained on.
        gallery: (G, D) features.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.
        false_accept_rate: A fraction below 1. One too small for the data to measure is refused;
            0 asks for a threshold above every false match seen.
        per: ``"search"`` or ``"pair"``.

    Example:
        >>> query, gallery = [[0.8, 0.6], [0.0, 1.0]], [[1.0, 0.0], [0.0, 1.0]]
        >>> point = choose_threshold(query, gallery, ["a", "b"], ["a", "b"], false_accept_rate=0)
        >>> round(point.threshold, 2), point.true_accept_rate
        (0.7, 1.0)
    """
    check_choice("per", per, ("search", "pair"))
    if not 0 <= false_accept_rate < 1:
        raise ValueError(f"false_accept_rate must be a fraction in [0, 1), got {false_accept_rate}")
    query = unit_rows("query", query)
    gallery = unit_rows("gallery", gallery).to(query.device)
    codes = shared_codes("ids", query_ids, gallery_ids, (len(query), len(gallery)))
    ids = [torch.from_numpy(side).to(query.device) for side in codes]
    most = len(query) * (len(gallery) if per == "pair" else 1)
    kept = math.ceil(false_accept_rate * most) + 1
    true_parts, false, attempts = [], query.new_empty(0), 0
    for rows in row_blocks(len(query), len(gallery)):
        similarities, same = cosines(query[rows], gallery), ids[0][rows, None] == ids[1]
        if per == "pair":
            genuine, impostor = similarities[same], similarities[~same]
        else:
            best, columns = similarities.max(dim=1, keepdim=True)
            genuine = best.masked_fill(~same.gather(1, columns), -torch.inf)[same.any(1), 0]
            impostor = similarities.masked_fill_(same, -torch.inf).amax(1)[~same.all(1)]
        true_parts.append(genuine)
        attempts += len(impostor)
        false = torch.cat([false, impostor])
        false = false.topk(min(kept, len(false)), sorted=False).values
    true = torch.cat(true_parts)
    if len(true) == 0 or attempts == 0:
        raise ValueError("query_ids and gallery_ids must give both correct and wrong matches")
    allowed = false_accepts_allowed(false_accept_rate, attempts)
    threshold = just_above(false.topk(allowed + 1).values[-1], torch.cat([true, false]))
    true_accepts, false_accepts = int((true >= threshold).sum()), int((false >= threshold).sum())
    return OperatingPoint(threshold, true_accepts / len(true), false_accepts / attempts)


def false_accepts_allowed(rate: float, attempts: int) -> int:
    """How many of the strangers' attempts may get in. Too few to measure the rate are refused."""
    allowed = min(int(rate * attempts + 1e-9), attempts - 1)
    if allowed <= 0 < rate:
        raise ValueError(
            f"false_accept_rate={rate} takes at least {math.ceil(1 / rate)} attempts by strangers "
            f"to measure, got {attempts}"
        )
    return allowed


def just_above(refused: Tensor, similarities: Tensor) -> float:
    """Half-way to the next similarity, so that rounding cannot change a decision."""
    higher = similarities[similarities > refused + ROUNDING]
    return float((refused + higher.min()) / 2 if len(higher) else refused + ROUNDING)
