"""Heterogeneous and homogeneous consistency re-ranking."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.functional import normalize

from vireid._arrays import same_kind, unit_rows
from vireid.rerank._blocks import dot
from vireid.rerank._graph import Sparse
from vireid.rerank._search import merge, search_across, search_within


@dataclass(frozen=True)
class HHCRSettings:
    k1: int
    k2: int
    k3: int
    k4: int
    k5: int
    k6: int
    lam: float


class HHCRTrial(NamedTuple):
    distances: Any
    settings: HHCRSettings


def _one(
    query,
    gallery,
    k1=None,
    k2=None,
    k3=None,
    k4=None,
    k5=None,
    k6=None,
    lam=0.3,
    heterogeneous=True,
    homogeneous=True,
    symmetric=True,
):
    q, g = unit_rows("query", query), unit_rows("gallery", gallery)
    Q, G = len(q), len(g)
    N, L = Q + G, max(Q, G)
    depth = max(k or 64 for k in (k1, k2, k3, k4, k5, k6))
    qq, gg, (qg, gq) = search_within(q, depth), search_within(g, depth), search_across(q, g, depth)
    pool = merge(qq, qg.shifted(Q), depth), merge(gq, gg.shifted(Q), depth)
    m = min(30, max(1, L // 40))
    k1, k4 = k1 or math.ceil(m * N / L), k4 or math.ceil(m * N / L)
    k2, k5 = k2 or math.ceil(0.6 * m * Q / L), k5 or math.ceil(0.6 * m * G / L)
    k3, k6 = k3 or math.ceil(0.4 * k2), k6 or math.ceil(0.4 * k5)

    def graph(lists, k, width, weigh):
        return Sparse.from_lists(
            lists.indices[:, :k], width, lists.scores[:, :k].clamp(0, 1) if weigh else None
        )

    A = Sparse.stack([graph(pool[0], k1, N, False), graph(pool[1], k4, N, False)])
    W = A + A.T if symmetric else A
    sides = []
    for x, lists, own, wide, narrow in ((q, pool[0], qq, k2, k3), (g, pool[1], gg, k5, k6)):
        H = (graph(lists, wide, N, True) @ W).with_unit_lengths()
        if homogeneous:
            B, V = graph(own, wide, len(x), False), graph(own, narrow, len(x), True)
            H, x = (V @ (B @ H)).with_unit_lengths(), normalize(V.apply(B.apply(x)))
        sides.append((H, x))
    lam = lam if heterogeneous else 1.0
    d = (
        1
        - (1 - lam) * (sides[0][0] @ sides[1][0].T).dense_columns(slice(0, G))
        - lam * dot(sides[0][1], sides[1][1])
    )
    return HHCRTrial(same_kind(d, query), HHCRSettings(k1, k2, k3, k4, k5, k6, lam))


def hhcr_trials(
    query: Any,
    galleries: Any,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    **options: Any,
) -> Iterator[HHCRTrial]:
    """Re-rank several galleries."""
    return (_one(query, gallery, **options) for gallery in galleries)


def hhcr(
    query: Any,
    gallery: Any,
    *,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    **options: Any,
) -> Any:
    """Re-rank."""
    return _one(query, gallery, **options).distances
