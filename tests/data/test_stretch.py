import numpy as np
import pytest
from scipy import ndimage

from vireid.data import load_image

SCALES = {
    "counts": lambda scene: (29_000 + 900 * scene).round(),
    "degrees": lambda scene: 15 + 20 * scene,
}


def figure(shape, height):
    """A head, a trunk and two legs."""
    body = np.array([[0, 1, 0], [1, 1, 1], [1, 1, 1], [1, 1, 1], *[[1, 0, 1]] * 4], bool)
    body = np.kron(body, np.ones((height // 8,) * 2, bool))
    mask = np.zeros(shape, bool)
    mask[8 : 8 + body.shape[0], 12 : 12 + body.shape[1]] = body
    return mask


def texture(rng, shape):
    values = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    return (values - values.min()) / np.ptp(values)


def scene(rng):
    values = texture(rng, (80, 48)) + ndimage.gaussian_filter(1.0 * figure((80, 48), 64), 1)
    return values / values.max()


def full_range(values):
    return ((values - values.min()) * (255 / np.ptp(values))).round()


# A fault takes and returns two planes: the values, and 1 where they are valid.
def overwritten(value, where):
    def fault(planes, rng):
        planes[:, where(planes[0].shape, rng)] = [[value], [0]]
        return planes

    return fault


def pixels(value, share):
    return overwritten(value, lambda shape, rng: rng.random(shape) < share)


def columns(value, count):
    return overwritten(value, lambda shape, _: (np.indices(shape)[1] - 7) // count == 0)


def drifting(level, rows, columns):
    def fault(planes, rng):
        planes[0, rows, columns] = rng.normal(level, 10, planes[0, rows, columns].shape)
        planes[1, rows, columns] = 0
        return planes

    return fault


def ragged(value):
    return overwritten(value, lambda s, rng: np.arange(s[1]) < rng.integers(1, 20, (s[0], 1)))


def padded(value, widths):
    return lambda p, _: np.stack(
        [np.pad(p[0], widths, constant_values=value), np.pad(p[1], widths)]
    )


def rotated(value):
    def fault(planes, _):
        turned = [(planes[0], value), (planes[1], 0)]
        return np.stack([ndimage.rotate(p, 25, order=0, cval=fill) for p, fill in turned])

    return fault


def telemetry(rows, peak=65_536):
    def fault(planes, rng):
        words = rng.integers(0, peak, (rows, planes.shape[2]))
        return np.concatenate([[words, 0 * words], planes], axis=1)

    return fault


def turned(planes, _):
    return np.rot90(planes, axes=(1, 2))


FAULTS = {
    "dead pixels": [pixels(0, 0.1), pixels(65_535, 0.1)],
    "stuck pixels": [pixels(123, 0.01), pixels(50_000, 0.01)],
    "a dead column": [columns(0, 1)],
    "stuck rows": [columns(20_000, 6), turned],
    "every other row": [overwritten(0, lambda shape, _: np.indices(shape)[0] % 2 == 0)],
    "a cold cluster": [drifting(-9000, slice(9, 29), slice(9, 11))],
    "a hot cluster": [drifting(50_000, slice(9, 18), slice(9, 12))],
    "mostly padding": [padded(0, 200)],
    "constant padding": [padded(1000, ((9, 0), (0, 40)))],
    "padded twice": [padded(12_345, 5), padded(40_000, 9)],
    "telemetry at both ends": [telemetry(3), turned, turned, telemetry(1)],
    "deep telemetry": [telemetry(4), turned, telemetry(9)],
    "telemetry, turned": [telemetry(2), turned],
    "small words beside padding": [telemetry(3, 9), padded(0, ((8, 0), (0, 0)))],
    "rotated and padded": [rotated(0), padded(0, 9)],
    "rotated on a constant": [rotated(50_000)],
    **{f"ragged {v}": [ragged(v)] for v in (0, 65_535, -9999, np.nan, np.inf, -3.4e38, 1.7e308)},
    "together": [columns(0, 1), ragged(-9999), telemetry(2), padded(0, 30), pixels(65_535, 0.01)],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("name", FAULTS)
def test_the_valid_part_is_as_without_the_faults(name, scale):
    for rng in np.random.default_rng(0).spawn(3):
        planes = np.stack([values := SCALES[scale](scene(rng)), np.ones_like(values)])
        for fault in FAULTS[name]:
            planes = fault(planes, rng)
        values, valid = planes[0], planes[1] > 0
        assert np.array_equal(load_image(values)[valid, 0], full_range(values[valid]))


@pytest.mark.parametrize("name", ["a dead column", "mostly padding", "constant padding"])
def test_faults_in_colour_noise(name):
    rng = np.random.default_rng(0)
    channels = [
        np.stack([rng.integers(29_000, 29_900, (40, 24)), np.ones((40, 24))]) for _ in "rgb"
    ]
    values, valid = np.stack([FAULTS[name][0](planes, rng) for planes in channels], axis=-1)
    assert np.array_equal(load_image(values)[valid > 0], full_range(values[valid > 0]))


@pytest.mark.parametrize(
    "scale",
    [
        *SCALES.values(),
        lambda scene: (4000 * (scene - 0.3)).clip(0).round(),
        lambda scene: (90_000 * scene).clip(0, 65_535).round(),
        lambda scene: (3000 * scene - 1500).round(),
        lambda scene: np.where(np.arange(80)[:, None] < 20, 20_000, 29_000) + (900 * scene).round(),
    ],
    ids=[*SCALES, "clipped at 0", "saturated", "signed", "cold sky"],
)
def test_a_clean_picture_loses_nothing(scale):
    for rng in np.random.default_rng(0).spawn(10):
        values = scale(scene(rng))
        assert np.array_equal(load_image(values)[..., 0], full_range(values))


@pytest.mark.parametrize("height", [16, 64])
@pytest.mark.parametrize("shading", [0, 300])
@pytest.mark.parametrize(
    ("level", "noise", "slope"), [(29_000, 4, 0), (29_000, 0, 0), (29_000, 2, 60), (0, 0, 0)]
)
def test_a_person_on_a_flat_ground_is_kept(height, shading, level, noise, slope):
    rng, shape = np.random.default_rng(0), (200, 160)
    ground = rng.normal(level, noise, shape) + np.linspace(0, slope, shape[1])
    person = level + 400 + shading * rng.random(shape)
    values = np.where(figure(shape, height), person, ground).round()
    assert np.array_equal(load_image(values)[..., 0], full_range(values))


def test_a_thin_figure_is_kept_if_it_is_all_there_is_to_see():
    rng = np.random.default_rng(0)
    values = rng.normal(29_000, 4, (40, 24))
    values[10:20, 10:13] += rng.normal(600, 30, (10, 3))
    assert np.array_equal(load_image(values)[..., 0], full_range(values))


def test_a_glint_does_not_flatten_the_person():
    values = SCALES["counts"](scene(np.random.default_rng(0)))
    rest = np.ones(values.shape, bool)
    rest[30:34, 40:44] = False
    values[~rest] = 50_000 + 10 * np.arange(16)
    assert np.array_equal(load_image(values)[rest, 0], full_range(values[rest]))


def test_a_sharp_highlight_in_colour_is_kept():
    rng = np.random.default_rng(0)
    values = (40_000 * np.dstack([texture(rng, (80, 48)) for _ in "rgb"])).round()
    values[np.unravel_index(values.sum(axis=2).argmin(), (80, 48))] = 50_000
    assert np.array_equal(load_image(values), full_range(values))
