"""What a training step is given."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """What a :class:`Loader` or an :class:`ImageDataset` yields.

    :func:`augment_batch` returns one too, with normalised float32 RGB images and shapes.

    Attributes:
        images: uint8 ``(B, 3, H, W)``, or ``(B, 6, 3, H, W)`` for tracklets.
        shapes: uint8, likewise with one channel; None unless they were loaded.
        infrared: ``(B,)`` bool.
        labels: ``(B,)`` class numbers: the identities' places in ascending order.
    """

    images: Tensor
    shapes: Tensor | None
    infrared: Tensor
    labels: Tensor


class BatchWithoutShapes(NamedTuple):
    """Reads as a :class:`Batch` does, but holds no None, which torch's collation refuses."""

    images: Tensor
    infrared: Tensor
    labels: Tensor

    @property
    def shapes(self) -> None:
        return None
