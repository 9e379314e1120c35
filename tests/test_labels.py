import numpy as np
import pytest
import torch

from vireid.features import FeatureSet
from vireid.metrics import evaluate

# Each type with the first whole number that it confuses with the next.
TYPES = {
    "bfloat16 tensor": (lambda x: torch.tensor(x).bfloat16(), 2**8),
    "float16 tensor": (lambda x: torch.tensor(x).half(), 2**11),
    "list of float32 tensors": (lambda x: list(torch.tensor(x).float()), 2**24),
    "float16": (np.float16, 2**11),
    "float32": (np.float32, 2**24),
    "list of float32": (lambda x: list(np.float32(x)), 2**24),
    "float64": (np.float64, 2**53),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", TYPES)
def test_floating_identities_are_taken_only_while_they_are_exact(kind, sign):
    convert, limit = TYPES[kind]
    exact, merged = (convert([sign * n, sign * (n + 1)]) for n in (limit - 2, limit))
    assert merged[0] == merged[1]
    assert evaluate([[2.0, 1.0]], exact[:1], exact).mean_ap == 0.5
    with pytest.raises(ValueError, match=rf"^gallery_ids must be integers.* from {limit:,} on"):
        evaluate([[2.0, 1.0]], exact[:1], merged)
    with pytest.raises(ValueError, match=r"^identities must be integers"):
        FeatureSet(np.eye(2), merged)
