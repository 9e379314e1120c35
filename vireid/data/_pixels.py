"""Pictures that come as arrays or tensors."""

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vireid._files import StrPath


def as_picture(picture: Any) -> StrPath | Image.Image:
    """An array or tensor as a PIL image, so that it is resized exactly as a file would be."""
    if not isinstance(picture, Tensor | np.ndarray):
        return picture
    if isinstance(picture, Tensor):
        tensor = picture.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        pixels = (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy()
    else:
        pixels = picture
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise ValueError(
            "images must hold (3, H, W) tensors or (H, W, 3) arrays, or grey ones; "
            f"got a {type(picture).__name__} of shape {tuple(picture.shape)}"
        )
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels.astype(np.float32) * 255).round().astype(np.uint8)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype != np.uint8 and (pixels.dtype != np.uint16 or pixels.ndim == 3):
        raise ValueError(
            "images must be uint8, grey uint16, or floats in [0, 1] that are not yet normalised; "
            f"got {pixels.dtype} from {pixels.min():.3g} to {pixels.max():.3g}"
        )
    return Image.fromarray(np.ascontiguousarray(pixels))
