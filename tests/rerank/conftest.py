import pytest

from vireid._utils import memory
from vireid.rerank.graph import sparse


@pytest.fixture(params=["one block", "small blocks", "sparse products", "products that overflow"])
def plan(request, monkeypatch):
    """Send small inputs down the paths that large ones take."""
    if request.param in ("small blocks", "products that overflow"):
        monkeypatch.setattr(memory, "BLOCK", {"cpu": 1500, "cuda": 1500})
    if request.param in ("sparse products", "products that overflow"):
        monkeypatch.setattr(sparse, "SPARSE_TERM_COST", 0)
