"""HHCR as its paper gives it (arXiv:2603.16165), in the paper's letters."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from vireid._utils.arrays import normalize_
from vireid.rerank._arguments import KS, HHCRSettings
from vireid.rerank.graph import blend
from vireid.rerank.graph.search import (
    Lists,
    Tile,
    merge,
    return_ranks,
    search_across,
    search_within,
)
from vireid.rerank.graph.sparse import Matrix, Sparse

LAM = 0.3  # The paper's λ: the weight of the features' cosine, beside the graph's.
FEWEST, MOST = 4, 64  # The range in which choose_k looks for m.


class Published:
    """The queries, searched once for any number of galleries."""

    def __init__(self, query: Tensor, settings: HHCRSettings) -> None:
        self.query, self.settings = query, settings
        self.depth = max(getattr(settings, name) or 2 * MOST for name in KS)

    @cached_property
    def lists(self) -> Lists:
        return search_within(self.query, self.depth)

    def similarities(self, X_g: Tensor, _: None) -> tuple[Iterator[Tile], HHCRSettings]:
        """Eq. 19, and the settings with every k and λ filled in."""
        own_q, own_g = self.lists, search_within(X_g, self.depth)
        forward, backward = search_across(self.query, X_g, self.depth)
        pool_q = merge(own_q, forward.shifted(len(self.query)), self.depth)
        pool_g = merge(backward, own_g.shifted(len(self.query)), self.depth)
        s, N = choose_k(pool_q, pool_g, self.settings), len(self.query) + len(X_g)

        # Heterogeneous consistency, over the pool (Eq. 3–8).
        A = Sparse.stack([_links(pool_q, s.k1, N), _links(pool_g, s.k4, N)])
        W = A + A.T if s.symmetric else A
        H_q = (_similarities(pool_q, s.k2, N) @ W).with_unit_lengths()
        H_g = (_similarities(pool_g, s.k5, N) @ W).with_unit_lengths()

        # Homogeneous consistency, within each set (Eq. 9–18).
        X_q = self.query
        if s.homogeneous:
            H_q, X_q = _filtered(H_q, X_q.clone(), own_q, s.k2, s.k3)
            H_g, X_g = _filtered(H_g, X_g, own_g, s.k5, s.k6)

        lam = 1.0 if not s.heterogeneous else LAM if s.lam is None else s.lam
        return blend(H_q @ H_g.T, (X_q, X_g), lam), replace(s, lam=lam)


def _filtered(
    H: Matrix, X: Tensor, lists: Lists, width: int | None, expansion: int | None
) -> tuple[Matrix, Tensor]:
    """Φ H and Φ X with rows of unit length, where Φ = V B. It overwrites X."""
    B, V = _links(lists, width, len(X)), _similarities(lists, expansion, len(X))
    return (V @ (B @ H)).with_unit_lengths(), normalize_(V.apply_(B.apply_(X)))


def _links(lists: Lists, k: int | None, width: int) -> Sparse:
    """1 for each item's top k."""
    return Sparse.from_lists(lists.indices[:, :k], width)


def _similarities(lists: Lists, k: int | None, width: int) -> Sparse:
    """max(s, 0) for each item's top k."""
    return Sparse.from_lists(lists.indices[:, :k], width, lists.scores[:, :k].clamp(0, 1))


def choose_k(pool_q: Lists, pool_g: Lists, settings: HHCRSettings) -> HHCRSettings:
    """Fill in each k that was left out. The paper gives none, so this rule is ours.

    m is the list length at which the largest share of the pool's edges is mutual. It stands for
    the images that a person has in the larger set.
    """
    if all(getattr(settings, name) for name in KS):
        return settings
    lists = torch.cat([pool_q.indices[:, :MOST], pool_g.indices[:, :MOST]])
    ranks = torch.arange(lists.shape[1], device=lists.device)
    mutual_from = return_ranks(lists).maximum(ranks)[:, 1:]
    mutual = mutual_from.flatten().bincount(minlength=len(ranks)).cumsum(0).tolist()
    lengths = range(FEWEST, len(ranks) + 1)
    m = max(lengths, key=lambda k: mutual[k - 1] / (k - 1), default=FEWEST)

    Q, G = len(pool_q.indices), len(pool_g.indices)
    edges = math.ceil(m * (Q + G) / max(Q, G))
    k2 = settings.k2 or math.ceil(3 * m * Q / (5 * max(Q, G)))
    k5 = settings.k5 or math.ceil(3 * m * G / (5 * max(Q, G)))
    k3, k6 = settings.k3 or math.ceil(2 * k2 / 5), settings.k6 or math.ceil(2 * k5 / 5)
    k1, k4 = settings.k1 or edges, settings.k4 or edges
    return replace(settings, k1=k1, k2=k2, k3=k3, k4=k4, k5=k5, k6=k6)
