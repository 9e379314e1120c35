import numpy as np
import pytest
import torch

from vireid._utils.precision import dot
from vireid.rerank.graph.search import MOST_SORTED, top


@pytest.mark.parametrize("most_sorted", [0, 2**21])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("levels", [3, 500, 10**6])
@pytest.mark.parametrize(("width", "k"), [(1, 4), (7, 7), (90, 5), (1003, 12)])
def test_top_equals_a_stable_sort(width, k, levels, transposed, most_sorted, device, monkeypatch):
    monkeypatch.setitem(MOST_SORTED, device.type, most_sorted)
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
