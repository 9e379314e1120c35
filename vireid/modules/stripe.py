"""Pooling of one horizontal stripe."""

from torch import Tensor

from vireid._utils import check_count
from vireid._utils.arrays import as_map
from vireid.modules.gem import GeM


class Stripe(GeM):
    """:class:`GeM` of one horizontal stripe, for a head that sees one part of the body.

    Stripes of equal height cover the map, and share a row where they must. Tokens are cut in their
    order, which is row by row, so a class token falls in the top stripe.

    Args:
        index: Which stripe, from 0 at the top.
        count: How many there are.
        p: GeM's exponent.

    Example:
        >>> import torch
        >>> Stripe(1, 2)(torch.tensor([[[[1.0], [1.0], [5.0], [5.0]]]]))
        tensor([[5.]])
    """

    def __init__(self, index: int, count: int, p: float = 3.0) -> None:
        super().__init__(p)
        check_count("index", index, minimum=0)
        check_count("count", count, minimum=index + 1)
        self.index, self.count = index, count

    def forward(self, features: Tensor) -> Tensor:
        """Pool over the stripe's positions."""
        maps = as_map("features", features)
        top = self.index * maps.shape[2] // self.count
        bottom = ((self.index + 1) * maps.shape[2] + self.count - 1) // self.count
        return super().forward(maps[:, :, top:bottom])
