"""Decoding body-shape maps to grey silhouettes."""

import io
from tokenize import TokenError

import numpy as np
from PIL import Image

from vireid._files import StrPath
from vireid._memory import check_fits, naming_memory_errors
from vireid._npy import MAGIC, declared_size
from vireid.data._pixels import without_alpha
from vireid.data.images import decode, read_file, resize

__all__ = ["load_shape"]

CLASS_LIMIT = 64  # a grey map that stays below this holds class indices
WORKING_BYTES = 12  # for each logit: three float32 copies


def load_shape(path: StrPath, size: tuple[int, int] | None = None) -> np.ndarray:
    r"""Load a shape map as a silhouette. It is safe to call from several threads.

    Grey silhouettes are kept as they are. In a map of class indices (a palette PNG, or a grey one
    whose values stay below 64) every class but 0 is body. A ``.npy`` file of ``(H, W, classes)``
    logits :math:`z` gives the soft silhouette

    .. math:: 255 \, (1 - \operatorname{softmax}(z)_0).

    Args:
        path: An image or ``.npy`` file, told apart by content.
        size: ``(height, width)`` to resize to, bilinearly.

    Returns:
        A new uint8 array of shape ``(height, width)``, where 0 is background and 255 is body.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If it is truncated, too large or not a shape map.

    Example:
        >>> import numpy as np
        >>> from PIL import Image
        >>> Image.fromarray(np.array([[0, 5, 13]], dtype=np.uint8)).save("parts.png")
        >>> load_shape("parts.png")
        array([[  0, 255, 255]], dtype=uint8)
    """
    content = read_file(path)
    with naming_memory_errors(path):
        is_array = content.startswith(MAGIC)
        body = _from_array(path, content) if is_array else _from_image(decode(path, content))
        return np.array(resize(body, size, "bilinear"))


def _from_image(image: Image.Image | np.ndarray) -> Image.Image:
    if isinstance(image, np.ndarray):
        return _from_channels(np.atleast_3d(image))
    lossy = image.format == "JPEG"
    if image.mode == "P":
        colours = bytes(image.getpalette() or ())
        is_grey_ramp = any(colours) and colours[0::3] == colours[1::3] == colours[2::3]
        if not is_grey_ramp:
            return _binary(np.asarray(image))
    if image.mode[0] in "IF":
        return _from_plane(np.asarray(image))
    if image.mode != "L":
        return _from_channels(np.asarray(image.convert("RGBA")), lossy)
    values = np.asarray(image)
    return _binary(values) if not lossy and _holds_classes(values) else image


def _from_channels(values: np.ndarray, lossy: bool = False) -> Image.Image:
    alpha, colours = values[..., -1], np.atleast_3d(without_alpha(values))
    if values.shape[2] in (2, 4) and alpha.min() < alpha.max():
        return Image.fromarray(alpha) if alpha.dtype == np.uint8 else _from_plane(alpha)
    if (colours != colours[..., :1]).any():  # classes painted in colours, on black
        return _binary(colours.max(axis=2) >= CLASS_LIMIT if lossy else colours.max(axis=2))
    return Image.fromarray(colours[..., 0]) if lossy else _from_plane(colours[..., 0])


def _from_array(path: StrPath, content: bytes) -> Image.Image:
    file = io.BytesIO(content)
    try:
        count, size = declared_size(file, len(content))
        check_fits("it", size + WORKING_BYTES * count)
        values = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, SyntaxError, TokenError) as error:  # NumPy parses the header as Python
        raise ValueError(f"{path} cannot be read as an array: {error}") from error
    if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{path} must hold finite numbers")
    if values.ndim == 2:
        return _from_plane(values)
    # A last axis longer than any parser's class list, and than the first, is really the width.
    if values.ndim != 3 or not 2 <= values.shape[2] <= max(values.shape[0], 32):
        raise ValueError(
            f"{path} must hold (height, width, classes) logits or a (height, width) map, "
            f"got shape {values.shape}"
        )
    logits = np.ascontiguousarray(np.moveaxis(values, 2, 0), np.float32)
    odds = np.exp(logits - logits.max(axis=0))
    return _grey(255 * (1 - odds[0] / odds.sum(axis=0)))


def _from_plane(values: np.ndarray) -> Image.Image:
    peak = values.max()
    if values.dtype.kind == "f" and peak <= 1:
        return _grey(255 * values)
    if _holds_classes(values):
        return _binary(values)
    return _grey(values / 257 if peak > 255 else values)


def _holds_classes(values: np.ndarray) -> bool:
    """Tell class indices from grey levels, the faint ones of a parser that found nobody too."""
    peak = values.max()
    if not 2 < peak < CLASS_LIMIT:
        return bool(peak <= 2)
    # A faint silhouette fades to background through 1; classes meet it at any value.
    left, right = values[:, :-1], values[:, 1:]
    outline = np.maximum(left, right)[(left == 0) != (right == 0)]
    return bool(outline.size < 32 or (outline == 1).mean() < 0.9)


def _binary(values: np.ndarray) -> Image.Image:
    return Image.fromarray((values > 0) * np.uint8(255))


def _grey(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
