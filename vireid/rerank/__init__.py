"""Re-ranking: features in, better distances out.

Every function takes ``(Q, D)`` query and ``(G, D)`` gallery features and returns ``(Q, G)``
distances. Start with :func:`hhcr`, which needs no tuning.
"""

from collections.abc import Callable
from typing import Any

from vireid.rerank._peers import aim, alpha_qe, camera_gnn, ecn, gnn
from vireid.rerank._prepared import PreparedGallery
from vireid.rerank._reciprocal import k_reciprocal
from vireid.rerank._search import TopK
from vireid.rerank._settings import HHCRSettings
from vireid.rerank.hhcr import HHCRTrial, hhcr, hhcr_topk, hhcr_trials

#: The re-rankers by name, for command lines.
RERANKERS: dict[str, Callable[..., Any]] = {
    "hhcr": hhcr,
    "k_reciprocal": k_reciprocal,
    "gnn": gnn,
    "camera_gnn": camera_gnn,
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
    "camera_gnn",
    "ecn",
    "gnn",
    "hhcr",
    "hhcr_topk",
    "hhcr_trials",
    "k_reciprocal",
]
