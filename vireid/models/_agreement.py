"""Whether embeddings in a fast precision agree with those in float32.

That depends on the weights. float16 and TF32 both round each layer's inputs to 11 bits. Later
layers magnify that error: a little in a trained network, and a great deal in a deep untrained one.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# 0.999 is promised for every image. Only some are compared, so those must be twice as close.
LEAST_COSINE = 0.9995
SAMPLE = 16  # The most images of one batch to compare.
FIRST_COMPARED = 64  # Every batch is sampled until this many images have agreed.
INTERVAL = 2048  # From then on, one batch is sampled after this many images.


class Agreement:
    """Watches the batches of one precision."""

    def __init__(self) -> None:
        self.compared = self.unchecked = 0

    def holds(self, fast: Tensor, in_float32: Callable[[Tensor], Tensor]) -> bool:
        """Judge a batch's unit embeddings. ``in_float32`` embeds the rows that it is given."""
        doubtful = ~fast.isfinite().all(dim=1)
        self.unchecked += len(fast)
        if self.compared < FIRST_COMPARED or self.unchecked >= INTERVAL:
            sample = doubtful[:: -(-len(fast) // SAMPLE)].fill_(True)
            self.compared, self.unchecked = self.compared + len(sample), 0
        rows = doubtful.nonzero()[:, 0]
        if not len(rows):
            return True
        exact = in_float32(rows)
        is_close = (fast[rows] - exact).square().sum(dim=1) <= 2 * (1 - LEAST_COSINE)
        # What float32 cannot embed either is no fault of the precision.
        return bool(torch.all(is_close | ~exact.isfinite().all(dim=1)))
