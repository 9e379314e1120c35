"""Pictures that come as arrays or tensors."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vireid._files import StrPath
from vireid.data._stretch import stretch

NORMALISED_WITHIN = 10  # standard scores stay inside this; a person's temperature does not


def as_picture(picture: Any) -> StrPath | Image.Image:
    """An array or tensor as a PIL image, so that it is resized exactly as a file would be."""
    if isinstance(picture, Image.Image) and 0 in picture.size:
        raise ValueError(f"a picture must not be empty; got one of size {picture.size}")
    if not isinstance(picture, Tensor | np.ndarray):
        return picture
    pixels = _channels_last(picture) if isinstance(picture, Tensor) else np.asarray(picture)
    got = f"got a {type(picture).__name__} of shape {tuple(picture.shape)}"
    if not pixels.size:
        raise ValueError(f"a picture must not be empty; {got}")
    if pixels.ndim not in (2, 3) or np.atleast_3d(pixels).shape[2] > 4:
        raise ValueError(
            "a picture must be a (C, H, W) tensor or an (H, W, C) array with 1 to 4 channels, "
            f"or (H, W); {got}"
        )
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"a picture must hold real numbers; got {pixels.dtype}")
    pixels = without_alpha(pixels)
    if pixels.dtype.kind == "f" and pixels.ndim == 3:
        low, high = float(pixels.min()), float(pixels.max())
        if (low < 0 or high > 1) and max(-low, high) < NORMALISED_WITHIN:
            raise ValueError(
                "a colour picture's floats must be in [0, 1], not yet normalised; "
                f"got {pixels.dtype} from {low:.3g} to {high:.3g}"
            )
    return eight_bit(pixels)


def eight_bit(values: np.ndarray) -> Image.Image:
    """Values with up to four channels as a grey or RGB image. Only deep ones are stretched."""
    values = without_alpha(values)
    if values.dtype == bool:
        values = values * np.uint8(255)
    elif values.dtype == np.int8:
        values = (values.astype(np.int16) + 128).astype(np.uint8)
    elif values.dtype.kind == "f" and _are_levels(values):
        values = (values.astype(np.float32) * 255).round().astype(np.uint8)
    elif values.dtype != np.uint8:
        values = stretch(values)
    return Image.fromarray(np.ascontiguousarray(values))


def without_alpha(values: np.ndarray) -> np.ndarray:
    """``(H, W)`` grey or ``(H, W, 3)`` colour."""
    if values.ndim == 2:
        return values
    return values[..., 0] if values.shape[2] < 3 else values[..., :3]


def _are_levels(values: np.ndarray) -> bool:
    """Whether floats run from black to white. Grey ones finer than 8 bits are a sensor's."""
    if not (values.min() >= 0 and values.max() <= 1):
        return False
    if values.ndim == 3:
        return True
    levels, error = values.astype(np.float64) * 255, max(np.finfo(values.dtype).eps, 1e-6)
    return np.allclose(levels, levels.round(), rtol=error, atol=0)


def _channels_last(tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        tensor = tensor.float()  # NumPy has no bfloat16
    return (tensor.movedim(0, -1) if tensor.ndim == 3 else tensor).numpy(force=True)
