import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.rerank.cases import people
from vireid._cosine import dot
from vireid.rerank import _adapted, _side
from vireid.rerank._graph import Product, Sparse
from vireid.rerank._search import top


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("levels", [3, 500, 10**6])
@pytest.mark.parametrize(("width", "k"), [(1, 4), (7, 7), (90, 5), (1003, 12)])
def test_top_equals_a_stable_sort(width, k, levels, transposed, device):
    scores = torch.randint(-levels, levels, (40, width), device=device) / levels
    scores[::2] *= -1  # Gives both signs of zero.
    if transposed:
        scores = scores.T.contiguous().T
    expected = np.argsort(-scores.cpu().numpy(), axis=1, kind="stable")[:, :k]
    found = top(scores, k)
    np.testing.assert_array_equal(found.indices.cpu(), expected)
    assert torch.equal(found.scores, scores.gather(1, found.indices))


def test_products_stay_exact_when_the_caller_allows_less(device):
    left, right = torch.randn(2, 64, 512, device=device)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        result = dot(left, right)
    finally:
        torch.set_float32_matmul_precision(before)
    torch.testing.assert_close(
        result, (left.double() @ right.double().T).float(), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("noise", "shortlisted"), [(1, True), (6, False)])
def test_a_shortlist_is_used_only_where_it_loses_nothing(noise, shortlisted, monkeypatch, device):
    monkeypatch.setattr(_side, "SHORTLIST_ROWS", 0)
    features = torch.from_numpy(people(60, 8, 1, noise=noise, width=1024).query).to(device)
    side = _side.Side(normalize(features), features.new_zeros(len(features)), 32)
    lists = side.lists
    assert ("exact_lists" not in vars(side)) == shortlisted
    assert torch.equal(lists.indices[:, 0].cpu(), torch.arange(len(features)))
    if shortlisted:
        found, exact = (x.indices[:, :8].sort().values for x in (lists, side.exact_lists))
        assert torch.equal(found, exact)


def test_sketched_lengths_are_close(monkeypatch, device):
    monkeypatch.setattr(_adapted, "EXACT_LENGTH_LIMIT", 0)
    links = Sparse.from_lists(torch.rand(200, 9000, device=device).topk(20).indices, 9000)
    spread = Sparse.from_lists(torch.rand(50, 200, device=device).topk(10).indices, 200)
    lengths = _adapted._with_near_unit_lengths(Product(spread, links)).squared_lengths().sqrt()
    assert 0 < (lengths - 1).abs().max() < 0.05
