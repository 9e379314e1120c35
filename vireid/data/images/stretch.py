"""Telling a deep picture's scene from its padding, no-data, telemetry and dead pixels.

Each of those is either one exact value or a few pixels thin, which no part of a scene is. Even so,
a pixel is left out only if it lies beyond the scene's values, so a clean picture loses nothing.

Stored galleries depend on these results. Add no rules here: a user whose pictures defeat them
states a ``value_range``.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
from scipy import ndimage

from vireid._utils.memory import check_fits

TAIL = 200  # one value in this many, at each end, may be a glint
HIGHLIGHT = 0.5  # of the range: how far one may rise above the rest
THIN = 3  # the most faulty lines side by side that are known by their values alone
BLOCK = THIN + 1
NO_DATA_FROM = 1e30  # markers such as float32's 3.4e38
ABSOLUTE_ZERO = -273
FULL_SCALES = [2**bits - 1 for bits in (12, 14, 15, 16, 31, 32)]
NEAR, FAR = 0.1, 4  # distances from the scene's values, in multiples of their range
NOISE_SPAN = 8  # noise alone spans fewer typical steps than this
UNRELATED = NOISE_SPAN**2  # neighbours this many typical steps apart are telemetry, not readings


def scene_range(values: np.ndarray) -> tuple[float, float]:
    """The darkest and the brightest valid value of a grey or RGB float64 picture."""
    # About a dozen float64 copies are made.
    check_fits(f"a deep picture of shape {values.shape}", 100 * values.size)
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    valid = np.array([_valid_pixels(plane) for plane in planes])
    if len(planes) > 1 and valid.any():  # A colour camera resolves highlights of a single pixel.
        brightest, margin = planes[valid].max(), HIGHLIGHT * np.ptp(planes[valid])
        valid |= (planes > brightest) & (planes <= brightest + margin)
    low, high = _limits(np.where(valid, planes, np.nan))
    return (0, 65535) if low == high else (low, high)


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
    is_alone = _is_featureless(np.where(hot, np.nan, plane))
    for box in ndimage.find_objects(ndimage.label(hot)[0]):
        height, width = plane[box].shape
        is_upright = width >= BLOCK and height >= 1.5 * width
        if is_upright or (is_alone and min(height, width) > 1):
            ceiling = max(ceiling, np.nanmax(plane[box]))
    return ceiling


def _valid_pixels(plane: np.ndarray) -> np.ndarray:
    """A mask of the pixels that should set the range of an ``(H, W)`` float64 picture."""
    plane = np.where(np.abs(plane) < NO_DATA_FROM, plane, np.nan)  # NaN is "left out" throughout
    step = _typical_step(plane)
    fills = _fill_values(plane, step)
    scene = np.where(np.isin(plane, fills), np.nan, plane)
    blank = _blank_lines(scene)  # beside telemetry of small numbers, zero padding is not abrupt
    fills += list(np.unique(scene[blank & (scene == 0)]))
    scene = _without_telemetry(np.where(blank, np.nan, scene), step)
    scene = _without_specks(_without_faulty_lines(scene))
    valid = ~np.isnan(scene)
    if not valid.any() or np.nanmin(scene) == np.nanmax(scene):
        return ~np.isnan(plane)
    step = _typical_step(scene)  # without the jumps to fills, which may have been most of them
    real = [value for value in fills if _belongs(value, plane == value, scene, step)]
    return valid | np.isin(plane, real)


def _is_featureless(plane: np.ndarray) -> bool:
    """Whether the pixels that are not NaN show one level and its noise."""
    if np.isnan(plane).all():
        return True
    low, high = np.nanpercentile(plane, [0.5, 99.5])
    return bool(high - low <= NOISE_SPAN * _typical_step(plane))


def _typical_step(plane: np.ndarray) -> float:
    """The median difference between neighbours that differ."""
    steps = np.abs(np.concatenate([np.diff(plane, axis=axis).ravel() for axis in (0, 1)]))
    steps = steps[steps > 0]
    return float(np.median(steps)) if steps.size else 0.0


def _is_marker(values: np.ndarray | float) -> np.ndarray:
    """Values that sensors and formats use for "no reading"."""
    return np.isin(values, [0, *FULL_SCALES]) | np.less(values, ABSOLUTE_ZERO)


def _fill_values(plane: np.ndarray, step: float) -> list[float]:
    """Markers and the values of flat lines and corners, where the picture meets them abruptly."""
    markers, counts = np.unique(plane[_is_marker(plane)], return_counts=True)
    # Signed counts are often below absolute zero, so only the commonest values are tried.
    untried = set(markers[np.argsort(-counts)[: len(FULL_SCALES)]]) | _flat_values(plane)
    fills: list[float] = []
    while found := [value for value in untried if _is_abrupt(value, plane, step)]:
        fills += found
        untried = _flat_values(np.where(np.isin(plane, fills), np.nan, plane))  # padded twice
    return fills


def _flat_values(plane: np.ndarray) -> set[float]:
    plane = _compact(plane)
    if min(plane.shape) < 2 * BLOCK:
        return set()
    ends = (slice(BLOCK), slice(-BLOCK, None))
    corners = np.array([plane[rows, columns].ravel() for rows in ends for columns in ends])
    values = set()
    for lines in (plane[:, THIN:-THIN], plane.T[:, THIN:-THIN], corners):  # telemetry may cross
        low, high = np.fmin.reduce(lines, axis=1), np.fmax.reduce(lines, axis=1)
        values |= set(low[(low == high) & (np.isfinite(lines).sum(axis=1) > 2 * THIN)])
    return values


def _blank_lines(plane: np.ndarray) -> np.ndarray:
    """A mask of the rows and columns that hold nothing but zeros."""
    lit = np.abs(plane) > 0
    return ~np.outer(lit.any(axis=1), lit.any(axis=0))


def _is_abrupt(value: float, plane: np.ndarray, step: float) -> bool:
    """A scene fades into a level that it is clipped at, and jumps to one that was painted in."""
    neighbours = plane[ndimage.binary_dilation(plane == value)]
    jumps = np.abs(neighbours - value)
    jumps = jumps[jumps > 0]
    return bool(np.percentile(jumps, 75) > 2 * step) if jumps.size else True


def _belongs(value: float, region: np.ndarray, scene: np.ndarray, step: float) -> bool:
    """Whether a fill value extends the scene after all, as a clipped sky or figure does."""
    low, high = np.nanmin(scene), np.nanmax(scene)
    gap = max(low - value, value - high)
    if gap <= 2 * step:
        return bool(gap > 0)
    corners = region[[0, 0, -1, -1], [0, -1, 0, -1]]
    rows, columns = (np.isfinite(scene).any(axis=axis) for axis in (1, 0))
    has_lines = region[~rows].any() or region[:, ~columns].any()
    if _is_featureless(scene):  # then the fill is one half of a warm figure on a cold ground
        surrounds = value < low and corners.all() and not _is_marker(value)
        is_solid = ndimage.binary_erosion(region, np.ones((BLOCK, BLOCK))).any()
        if surrounds or (value > high and is_solid and not has_lines and not corners.any()):
            return True
    if has_lines and region[np.ix_(rows, columns)].mean() < 0.01:  # straight-edged: padding
        return False
    is_ground = value == 0 and corners.all() and _is_figure(np.isfinite(scene))
    return bool(gap <= (FAR if is_ground or not _is_marker(value) else NEAR) * (high - low))


def _is_figure(mask: np.ndarray) -> bool:
    """Whether it stands clear of both sides and, unlike a frame, is a rectangle at no angle."""
    if mask[:, [0, -1]].any():
        return False
    outline = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    angles = np.radians(np.arange(180))
    widths = np.ptp(outline @ [np.cos(angles), np.sin(angles)], axis=0) + 0.5  # past pixel centres
    return bool(ndimage.binary_fill_holes(mask).sum() < 0.9 * (widths[:90] * widths[90:]).min())


def _without_telemetry(plane: np.ndarray, step: float) -> np.ndarray:
    """Leave out the lines at each edge, however many, in which most neighbours are unrelated."""
    plane = plane.copy()
    for lines in (plane, plane[::-1], plane.T, plane.T[::-1]):
        for line in lines:
            steps = np.abs(np.diff(line[~np.isnan(line)]))
            if steps.size and np.median(steps) <= UNRELATED * step:
                break
            line[:] = np.nan
    return plane


def _without_faulty_lines(plane: np.ndarray) -> np.ndarray:
    """Leave out whole lines, since some of their arbitrary values would pass for the scene's."""
    if (solid := _solid_range(plane)) is None:
        return plane
    plane = plane.copy()
    for lines in (plane, plane.T):  # telemetry is in columns once a picture is turned upright
        counts = np.isfinite(lines).sum(axis=1)
        strays = (_distance(lines, *solid) > (solid[1] - solid[0]) / 2).sum(axis=1)
        faulty = strays > 0.75 * counts
        used = np.flatnonzero(counts)
        for inward in (used, used[::-1]):
            edge = inward[:THIN]
            # What reaches in past the edge is a thing in the scene, such as a foot.
            beyond = strays[inward[THIN : THIN + 1]].sum()
            faulty[edge] |= strays[edge] > counts[edge] / 8 + 2 * beyond
        lines[faulty] = np.nan
    return plane


def _without_specks(plane: np.ndarray) -> np.ndarray:
    """Grow the scene's range from its solid parts, for as long as pixels continue it."""
    if (solid := _solid_range(plane)) is None:
        return plane
    # Optics spread even a tiny warm thing over 2 x 2 pixels, and shade it.
    darkest, brightest = (_over_blocks(pick, plane, 2) for pick in (np.minimum, np.maximum))
    inland = ndimage.minimum_filter(np.isfinite(plane), 2 * THIN + 1, mode="constant")
    shaded = (darkest < brightest) & inland[1:, 1:]  # telemetry runs along the edge
    far = _distance(plane, *solid) > FAR * (solid[1] - solid[0])
    if far.any() and not _is_featureless(np.where(far, np.nan, plane)):
        shaded &= ~_over_blocks(np.logical_or, far, 2)  # a faulty cluster would flatten the scene
    low, high = brightest[shaded].min(initial=solid[0]), darkest[shaded].max(initial=solid[1])
    while True:
        distance = _distance(plane, low, high)
        inside = distance <= 0
        below = ndimage.minimum_filter(np.where(inside, plane, np.inf), 3)
        above = ndimage.maximum_filter(np.where(inside, plane, -np.inf), 3)
        continues = _distance(plane, below, above) <= (high - low) / 4
        joining = plane[~inside & (continues | (distance <= NEAR * (high - low)))]
        if not joining.size:
            return np.where(inside, plane, np.nan)
        low, high = joining.min(initial=low), joining.max(initial=high)


def _solid_range(plane: np.ndarray) -> tuple[float, float] | None:
    """The extremes that a whole block reaches, which nothing thin can move."""
    plane = _compact(plane)
    if min(plane.shape) < 2 * BLOCK:
        return None
    # With fewer than a line's worth missing, every line of the block has a say.
    whole = _over_blocks(np.add, np.isnan(plane).astype(np.uint8), BLOCK) < BLOCK
    if not whole.any():
        return None
    low = _over_blocks(np.fmax, plane, BLOCK)[whole].min()
    high = _over_blocks(np.fmin, plane, BLOCK)[whole].max()
    # In pure noise the two cross; a few of its steps then stand for the range.
    middle, least = (low + high) / 2, 2 * _typical_step(plane)
    return min(low, middle - least), max(high, middle + least)


def _over_blocks(combine: Callable[..., np.ndarray], plane: np.ndarray, side: int) -> np.ndarray:
    """A binary ufunc, folded over every square of pixels."""
    for _ in range(2):
        count = len(plane) - side + 1
        plane = reduce(combine, (plane[start : start + count] for start in range(side))).T
    return plane


def _distance(plane: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.maximum(low - plane, plane - high)


def _compact(plane: np.ndarray) -> np.ndarray:
    """Close up the rows and columns that are wholly left out."""
    valid = ~np.isnan(plane)
    return plane[np.ix_(valid.any(axis=1), valid.any(axis=0))]
