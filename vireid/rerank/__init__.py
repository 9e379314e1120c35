"""Re-ranking."""

from collections.abc import Callable
from typing import Any

from vireid.rerank.hhcr import HHCRSettings, HHCRTrial, hhcr, hhcr_trials

RERANKERS: dict[str, Callable[..., Any]] = {"hhcr": hhcr}

__all__ = ["RERANKERS", "HHCRSettings", "HHCRTrial", "hhcr", "hhcr_trials"]
