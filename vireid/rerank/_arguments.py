"""HHCR's options, and the checks that every re-ranker makes of its arguments."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count, check_number
from vireid._utils.arrays import Array, as_matrix, shared_codes, unit_rows
from vireid._utils.memory import check_fits

KS = ("k1", "k2", "k3", "k4", "k5", "k6")
ADDED_STEPS = ("centre", "whiten", "hubs", "anchor")


@dataclass(frozen=True)
class HHCRSettings:
    r"""The keywords of :func:`hhcr`, :func:`hhcr_topk` and :func:`hhcr_trials`.

    :func:`hhcr_trials` also returns one, with what it chose in place of None.

    Attributes:
        published: Run the paper's equations and nothing else. Giving all six k, or
            ``symmetric=False``, sets this too. Giving only some of them needs it.
        k1: Graph edges of a query. A k beyond the number of items means all of them.
        k2: Propagation and filter width of a query.
        k3: Filter expansion of a query.
        k4: Graph edges of a gallery item.
        k5: Propagation and filter width of a gallery item.
        k6: Filter expansion of a gallery item.
        symmetric: False uses :math:`A` in place of the paper's :math:`A + A^\top`.
        lam: :math:`\lambda`, the weight of the feature term, from 0 to 1. Left out, it is 0.3 in
            the paper's method, and the default method chooses it from the data.
        heterogeneous: False drops the stage across the two sets. In the paper's method that is
            :math:`\lambda = 1`.
        homogeneous: False drops the stage within each set.
        centre: False leaves each set's and each camera's mean in, and marks down no hubs. Like the
            next three, this switches a step that only the default method has.
        whiten: False leaves the directions in which matches differ as they are.
        hubs: False does not mark down gallery items that are close to many queries.
        anchor: False does not lean on cosine similarity when few people are queried.

    Example:
        >>> (trial,) = hhcr_trials([[1, 0]], [[[1, 1], [0, 1]]], published=True, k1=2)
        >>> trial.settings.published, trial.settings.k1, trial.settings.k2, trial.settings.lam
        (True, 2, 2, 0.3)
    """

    published: bool = False
    k1: int | None = None
    k2: int | None = None
    k3: int | None = None
    k4: int | None = None
    k5: int | None = None
    k6: int | None = None
    symmetric: bool = True
    lam: float | None = None
    heterogeneous: bool = True
    homogeneous: bool = True
    centre: bool = True
    whiten: bool = True
    hubs: bool = True
    anchor: bool = True

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in KS if getattr(self, name) is not None}
        check_counts(**given)
        for name in ("published", "symmetric", "heterogeneous", "homogeneous", *ADDED_STEPS):
            check_choice(name, getattr(self, name), (True, False))
            vars(self)[name] = bool(getattr(self, name))  # NumPy's scalars are not JSON.
        vars(self).update({name: int(k) for name, k in given.items()})
        if 0 < len(given) < len(KS) and not self.published:
            raise ValueError(
                f"got {' and '.join(given)}, but the default method has no k: leave every k out, "
                "or pass published=True for the paper's method, which usually scores lower"
            )
        vars(self)["published"] |= bool(given) or not self.symmetric
        if self.lam is not None:
            check_number("lam", self.lam, 0, 1)
            vars(self)["lam"] = float(self.lam)
        if self.published and not all(getattr(self, name) for name in ADDED_STEPS):
            raise ValueError(
                "centre, whiten, hubs and anchor are steps of the default method; the paper's, "
                "which published=True or the six k select, has none of them to switch off"
            )
        if self.published and not self.heterogeneous and self.lam not in (None, 0.3, 1):
            raise ValueError(f"lam is 1 without the heterogeneous stage, so cannot be {self.lam}")

    def relevant(self) -> dict[str, Any]:
        """The fields that the selected method has, as reports list them."""
        others = ADDED_STEPS if self.published else (*KS, "symmetric")
        return {name: value for name, value in asdict(self).items() if name not in others}


def shows_settings[Call: Callable[..., Any]](call: Call, published: bool = False) -> Call:
    """Put the fields of :class:`HHCRSettings` in the place of ``**options``, for ``help``."""
    *own, _ = (signature := inspect.signature(call)).parameters.values()
    options = inspect.signature(HHCRSettings).parameters.values()
    without = ("published", *ADDED_STEPS) if published else ()
    keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in options if one.name not in without]
    vars(call)["__signature__"] = signature.replace(parameters=own + keywords)
    return call


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        check_count(name, count)


def matching_rows(name: str, features: Array, others: str, other: Tensor) -> Tensor:
    """``features`` as unit rows that can be compared with ``other``."""
    rows = unit_rows(name, features)
    width, device = other.shape[1], other.device
    if rows.shape[1] != width:
        raise ValueError(f"{name} must have the width of {others}, {width}, got {rows.shape[1]}")
    if isinstance(features, Tensor) and rows.device != device:
        raise ValueError(f"{name} must be on the device of {others}, {device}, got {rows.device}")
    return rows.to(device)


def check_result_fits(query: Tensor, items: int) -> None:
    advice = "; hhcr_topk returns each query's best matches without that matrix"
    size = 4 * len(query) * items
    check_fits(f"the {len(query):,} × {items:,} distances", size, query.device, advice)


def unit_pair(query: Array, gallery: Array) -> tuple[Tensor, Tensor]:
    """Both sides as new unit rows, for a re-ranker that returns every distance."""
    queries = unit_rows("query", query)
    check_result_fits(queries, len(as_matrix("gallery", gallery)))
    return queries, matching_rows("gallery", gallery, "query", queries)


def unit_pool(query: Array, gallery: Array) -> tuple[Tensor, int]:
    """The queries followed by the gallery, and the number of queries."""
    queries, items = unit_pair(query, gallery)
    return torch.cat([queries, items]), len(queries)


def pool_cameras(
    query_cameras: Any, gallery_cameras: Any, query: Tensor, gallery: Tensor
) -> Tensor:
    """One code per item of the pool, from 0; a label has the same code in both sets."""
    codes = shared_codes("cameras", query_cameras, gallery_cameras, (len(query), len(gallery)))
    return torch.from_numpy(np.concatenate(codes)).to(query.device, torch.long)
