"""Bringing deep pictures to 8 bits. Stored galleries depend on what a clean picture gives."""

import numpy as np
from scipy import ndimage

from vireid._memory import check_fits
from vireid.data._validity import BLOCK, FAR, is_featureless, valid_pixels

WORKING_BYTES = 100  # for each value: about a dozen float64 copies
TAIL = 200  # one value in this many, at each end, may be a glint
HIGHLIGHT = 0.5  # of the range: how far one may rise above the rest


def stretch(values: np.ndarray) -> np.ndarray:
    """Grey or RGB values of any range as uint8, from the darkest valid one to the brightest."""
    check_fits(f"a deep picture of shape {values.shape}", WORKING_BYTES * values.size)
    values = values.astype(np.float64)
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    if (planes == planes[0]).all():
        planes = planes[:1]
    valid = np.array([valid_pixels(plane) for plane in planes])
    if len(planes) > 1 and valid.any():  # a colour camera resolves highlights of a single pixel
        brightest, margin = planes[valid].max(), HIGHLIGHT * np.ptp(planes[valid])
        valid |= (planes > brightest) & (planes <= brightest + margin)
    low, high = _limits(np.where(valid, planes, np.nan))
    if low == high:
        low, high = 0, 65535
    return np.nan_to_num((values.clip(low, high) - low) * (255 / (high - low))).round().astype("u1")


def _limits(planes: np.ndarray) -> tuple[float, float]:
    """The range of what is not NaN, less any small glint that would flatten the rest."""
    ordered = np.sort(planes[~np.isnan(planes)])
    if not ordered.size:
        return 0, 0
    tail = ordered.size // TAIL
    low, high = ordered[tail], ordered[-1 - tail]
    if high > low:
        floor, ceiling = low - FAR * (high - low), high + FAR * (high - low)
        if ordered[-1] > ceiling:
            ceiling = max(_top_of_figure(plane, ceiling) for plane in planes)
        ordered = ordered[(ordered >= floor) & (ordered <= ceiling)]
    return ordered[0], ordered[-1]


def _top_of_figure(plane: np.ndarray, ceiling: float) -> float:
    """Raise ``ceiling`` over a small hot thing that stands upright, or is all there is to see."""
    hot = plane > ceiling
    if not hot.any():
        return ceiling
    is_alone = is_featureless(np.where(hot, np.nan, plane))
    for box in ndimage.find_objects(ndimage.label(hot)[0]):
        height, width = plane[box].shape
        is_upright = width >= BLOCK and height >= 1.5 * width
        if is_upright or (is_alone and min(height, width) > 1):
            ceiling = max(ceiling, np.nanmax(plane[box]))
    return ceiling
