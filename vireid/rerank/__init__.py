"""Re-ranking: features in, better distances out.

Every function takes ``(Q, D)`` query and ``(G, D)`` gallery features, and returns ``(Q, G)``
float32 distances of the same kind as the query. Cameras are one number or string for each row.
Start with :func:`hhcr`, which needs no tuning.
"""

from collections.abc import Callable
from typing import Any

from vireid.rerank._arguments import HHCRSettings
from vireid.rerank.graph.search import TopK
from vireid.rerank.hhcr import HHCRTrial, hhcr, hhcr_published, hhcr_topk, hhcr_trials
from vireid.rerank.peers import aim, alpha_qe, camera_gnn, ecn, gcr, gnn
from vireid.rerank.prepared import PreparedGallery
from vireid.rerank.reciprocal import ca_jaccard, k_reciprocal

#: The re-rankers by name, for command lines.
RERANKERS: dict[str, Callable[..., Any]] = {
    "hhcr": hhcr,
    "hhcr_published": hhcr_published,
    "k_reciprocal": k_reciprocal,
    "ca_jaccard": ca_jaccard,
    "gnn": gnn,
    "camera_gnn": camera_gnn,
    "gcr": gcr,
    "ecn": ecn,
    "aim": aim,
    "alpha_qe": alpha_qe,
}

__all__ = [
    "RERANKERS",
    "HHCRSettings",
    "HHCRTrial",
    "PreparedGallery",
    "TopK",
    "aim",
    "alpha_qe",
    "ca_jaccard",
    "camera_gnn",
    "ecn",
    "gcr",
    "gnn",
    "hhcr",
    "hhcr_published",
    "hhcr_topk",
    "hhcr_trials",
    "k_reciprocal",
]
