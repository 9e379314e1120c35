"""The re-rankers that vireid is timed against, in their usual dense forms."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize


def dense_gnn(
    query: Tensor, gallery: Tensor, k1: int = 26, k2: int = 7, lam: float = 0.3
) -> Tensor:
    """GNN re-ranking on N×N matrices.

    Propagation sums k2 rows for each item, as the original's CUDA kernel does, and not through a
    dense product, which would be several times slower.
    """
    pool, count = normalize(torch.cat([query, gallery])), len(query)
    similarities = pool @ pool.T
    scores, indices = similarities.topk(k1)
    plain = similarities[:count, count:].clone()
    graph = similarities.zero_().scatter_(1, indices, 1.0)
    del similarities
    nearest, weights = indices[:, :k2].contiguous(), scores[:, :k2].square()
    for _ in range(2):
        graph = graph + graph.T
        graph = embedding_bag(nearest, graph, mode="sum", per_sample_weights=weights)
        graph /= torch.linalg.vector_norm(graph, dim=1, keepdim=True)
    return 1 - plain.addmm_(graph[:count], graph[count:].T, beta=lam, alpha=1 - lam)


def dense_k_reciprocal(
    query: Tensor, gallery: Tensor, k1: int = 20, k2: int = 6, lam: float = 0.3
) -> np.ndarray:
    """k-reciprocal re-ranking on N×N NumPy arrays, one row at a time."""
    pool, count = normalize(torch.cat([query, gallery])), len(query)
    squared = (2 - 2 * pool @ pool.T).cpu().numpy()
    squared /= squared.max(axis=1, keepdims=True)
    order = np.argsort(squared, axis=1)

    def reciprocal(item: int, k: int) -> np.ndarray:
        near = order[item, : k + 1]
        return near[(order[near, : k + 1] == item).any(axis=1)]

    sets = np.zeros_like(squared)
    for item in range(len(pool)):
        own = reciprocal(item, k1)
        offers = [reciprocal(member, round(k1 / 2)) for member in own]
        taken = [offer for offer in offers if 3 * len(np.intersect1d(offer, own)) > 2 * len(offer)]
        members = np.unique(np.concatenate([own, *taken]))
        weights = np.exp(-squared[item, members])
        sets[item, members] = weights / weights.sum()
    sets = np.stack([sets[near].mean(axis=0) for near in order[:, :k2]])
    holders = [np.flatnonzero(column) for column in sets.T]
    overlap = np.zeros((count, len(pool)), np.float32)
    for item in range(count):
        for member in np.flatnonzero(sets[item]):
            rows = holders[member]
            overlap[item, rows] += np.minimum(sets[item, member], sets[rows, member])
    return ((1 - lam) * (1 - overlap / (2 - overlap)) + lam * squared[:count])[:, count:]


def cosine_search(query: Tensor, unit_gallery: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The best k by cosine similarity, in a gallery that already has unit length."""
    return (normalize(query) @ unit_gallery.T).topk(k)
