import pytest

from vireid.rerank import _blocks, _graph


@pytest.fixture(params=["one block", "small blocks", "sparse products", "products that overflow"])
def plan(request, monkeypatch):
    """Send small inputs down the paths that large ones take."""
    if request.param in ("small blocks", "products that overflow"):
        monkeypatch.setattr(_blocks, "BLOCK", {"cpu": 1500, "cuda": 1500})
    if request.param in ("sparse products", "products that overflow"):
        monkeypatch.setattr(_graph, "SPARSE_TERM_COST", 0)
