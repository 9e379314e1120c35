"""Decoding body-shape maps to grey silhouettes."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
from PIL import Image

from vireid._utils import StrPath
from vireid.data.images import decode, resize, without_alpha

CLASS_LIMIT = 64  # A grey map that stays below this holds class numbers.
MOST_BORDER = 0.75  # The share of a map's border that may be other than background.


def load_shape(path: StrPath, size: tuple[int, int] | None = None) -> np.ndarray:
    r"""A shape map as a new uint8 ``(height, width)`` array: 0 is background, and 255 is body.

    A ``.npy`` file of ``(H, W, classes)`` probabilities, or of logits :math:`z`, gives

    .. math:: 255 \, (1 - \operatorname{softmax}(z)_0).

    Args:
        path: An image or ``.npy`` file, of a kind that :doc:`/shape_maps` lists.
        size: ``(height, width)`` to resize to, bilinearly.

    Example:
        >>> import numpy as np
        >>> from PIL import Image
        >>> Image.fromarray(np.array([[0, 5, 13]], dtype=np.uint8)).save("parts.png")
        >>> load_shape("parts.png")
        array([[  0, 255, 255]], dtype=uint8)
    """
    with Path(path).open("rb") as file:
        is_array = file.read(6) == np.lib.format.MAGIC_PREFIX
    image = None if is_array else decode(path)
    try:
        body = _from_array(path) if image is None else _from_image(image)
        if not has_background(body):
            raise ValueError("its border is mostly body, but the background must be 0, or black")
    except (ValueError, SyntaxError, TokenError, MemoryError) as error:  # NumPy parses a header.
        raise ValueError(f"{path} cannot be read as a shape map: {error}") from error
    return np.array(resize(Image.fromarray(body), size, "bilinear"))


def has_background(body: np.ndarray) -> bool:
    """Whether enough of a silhouette's border is dark. It is not on a white or coloured ground."""
    border = np.concatenate([body[0], body[-1], body[1:-1, 0], body[1:-1, -1]])
    return bool((border >= CLASS_LIMIT).mean() <= MOST_BORDER)


def _from_image(image: Image.Image | np.ndarray) -> np.ndarray:
    is_lossy = getattr(image, "format", None) == "JPEG"  # Its zeros are only near zero.
    if isinstance(image, Image.Image) and image.mode == "P":
        palette = bytes(image.getpalette() or ())
        if not (any(palette) and palette[0::3] == palette[1::3] == palette[2::3]):
            return _from_classes(np.asarray(image))
    if isinstance(image, Image.Image):
        image = np.asarray(image if image.mode == "L" else image.convert("RGBA"))
    if image.ndim == 3 and image.shape[2] in (2, 4) and np.ptp(alpha := image[..., -1]):
        return alpha if alpha.dtype == np.uint8 else _from_plane(alpha)
    colours = np.atleast_3d(without_alpha(image))
    if colours.shape[2] > 1 and (colours != colours[..., :1]).any():  # Classes painted on black.
        return (colours.max(axis=2) >= (CLASS_LIMIT if is_lossy else 1)) * np.uint8(255)
    return colours[..., 0] if is_lossy else _from_plane(colours[..., 0])


def _from_array(path: StrPath) -> np.ndarray:
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise ValueError("it must hold finite numbers")
    if values.ndim == 2:
        return _from_plane(np.array(values))
    # A last axis longer than any parser's class list, and than the first, is really the width.
    if values.ndim != 3 or not 2 <= values.shape[2] <= max(values.shape[0], 32):
        raise ValueError(f"expected (height, width[, classes]), got shape {values.shape}")
    scores = np.ascontiguousarray(np.moveaxis(values, 2, 0), np.float32)
    are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(axis=0), 1, atol=0.01)
    odds = scores if are_probabilities else np.exp(scores - scores.max(axis=0))
    return _rounded(255 * (1 - odds[0] / odds.sum(axis=0)))


def _from_plane(values: np.ndarray) -> np.ndarray:
    peak = values.max()
    if values.dtype.kind == "f" and peak <= 1:
        return _rounded(255 * values)
    if not ((values >= CLASS_LIMIT) & (values != 255)).any():
        return _from_classes(values)
    return values if values.dtype == np.uint8 else _rounded(values / 257 if peak > 255 else values)


def _from_classes(values: np.ndarray) -> np.ndarray:
    body = values > 0
    if values.max() == 255 and (body & (values != 255)).any():
        raise ValueError("it holds class numbers and 255, which often means 'ignore'; set it to 0")
    return body * np.uint8(255)


def _rounded(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255).round().astype(np.uint8)
