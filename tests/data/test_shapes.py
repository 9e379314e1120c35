import math

import numpy as np
import pytest
from PIL import Image

from vireid.data import load_shape

CLASSES = np.zeros((40, 12), np.uint8)
CLASSES[2:38, 3:9] = np.repeat([2, 13, 5, 7, 1, 19], 6)[:, None]
BODY = (CLASSES > 0) * np.uint8(255)
SOFT = np.tile(np.sin(np.linspace(0, np.pi, 100)) ** 2, (40, 1))


def painted(values, palette):
    image = Image.fromarray(values)
    image.putpalette(palette)
    return image


COLOURFUL = [0, 0, 0, *[value for i in range(1, 20) for value in (0, 0, i)]]
FORMS = {
    "palette": painted(CLASSES, COLOURFUL),
    "white background in the palette": painted(CLASSES, [255, 255, 255, *COLOURFUL[3:]]),
    "black palette": painted(CLASSES, [0] * 768),
    "grey palette": Image.fromarray(CLASSES).convert("P"),
    "optimised silhouette": painted((BODY == 0).astype(np.uint8), [255] * 3 + [0] * 3),
    "colours": painted(CLASSES, COLOURFUL).convert("RGB"),
    "grey indices": Image.fromarray(CLASSES),
    "16-bit indices": Image.fromarray(CLASSES.astype(np.uint16)),
    "zeros and ones": Image.fromarray(BODY // 255),
    "one bit": Image.fromarray(BODY > 0),
    "16-bit silhouette": Image.fromarray(BODY.astype(np.uint16) * 257),
    "cut-out": Image.fromarray(np.dstack([0 * BODY] * 3 + [BODY])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_encoding_gives_the_silhouette(tmp_path, form):
    FORMS[form].save(tmp_path / "a.png")
    shape = load_shape(tmp_path / "a.png")
    assert shape.dtype == np.uint8
    assert np.array_equal(shape, BODY)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("peak", [255, 100])
def test_soft_silhouettes_are_kept_even_when_faint(tmp_path, mode, peak):
    values = (peak * SOFT).astype(np.uint8)
    Image.fromarray(values).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(load_shape(tmp_path / "a.png"), values)


def test_classes_become_a_silhouette_before_resizing(tmp_path):
    FORMS["palette"].save(tmp_path / "a.png")
    expected = Image.fromarray(BODY).resize((30, 64), Image.Resampling.BILINEAR)
    assert np.array_equal(load_shape(tmp_path / "a.png", (64, 30)), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i2"])
@pytest.mark.parametrize("scale", [3, 3000])
def test_logits(tmp_path, dtype, scale):
    logits = np.random.default_rng(0).normal(0, scale, (5, 4, 7)).astype(dtype)
    logits[:2, :, 0] = 4 * scale
    np.save(tmp_path / "a.npy", np.asfortranarray(logits))
    shape = load_shape(tmp_path / "a.npy")
    for place in np.ndindex(5, 4):
        scores = logits[place].tolist()
        odds = [math.exp(score - max(scores)) for score in scores]
        assert shape[place] == pytest.approx(255 * sum(odds[1:]) / sum(odds), abs=0.51)


@pytest.mark.parametrize("values", [CLASSES.astype(int), BODY, BODY > 0, BODY / 255])
def test_planar_arrays(tmp_path, values):
    np.save(tmp_path / "a.npy", values)
    assert np.array_equal(load_shape(tmp_path / "a.npy"), BODY)


@pytest.mark.parametrize("classes", [2, 20])
def test_probabilities_are_not_taken_for_logits(tmp_path, classes):
    np.save(tmp_path / "a.npy", np.eye(classes, dtype="f4")[CLASSES.clip(max=classes - 1)])
    assert np.array_equal(load_shape(tmp_path / "a.npy"), BODY)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("ground", [(68, 1, 84), (255, 255, 255), (114, 114, 114)])
def test_a_background_that_is_not_black_is_refused(tmp_path, ground, suffix):
    figure = (253, 231, 36) if ground[0] != 114 else (200, 200, 200)
    Image.fromarray(np.where(BODY[..., None], figure, ground).astype("u1")).save(
        path := tmp_path / f"a.{suffix}"
    )
    with pytest.raises(ValueError, match=rf"a\.{suffix}.*border is mostly body"):
        load_shape(path)


@pytest.mark.parametrize("make", [Image.fromarray, lambda values: painted(values, COLOURFUL * 12)])
def test_an_ignore_label_is_refused(tmp_path, make):
    classes = CLASSES.copy()
    classes[2:38, 2] = 255
    make(classes).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="'ignore'"):
        load_shape(tmp_path / "a.png")


@pytest.mark.parametrize(
    "values",
    [np.zeros((20, 96, 48)), np.zeros(4), np.zeros((0, 4)), np.full((4, 4), np.nan), [{}, {}]],
)
def test_other_arrays_are_refused(tmp_path, values):
    np.save(tmp_path / "bad.npy", values)
    with pytest.raises(ValueError, match=r"bad\.npy"):
        load_shape(tmp_path / "bad.npy")


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_truncated_arrays_are_named(tmp_path, kept):
    path = tmp_path / "cut.npy"
    np.save(path, BODY)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.npy"):
        load_shape(path)


def test_a_map_is_judged_by_its_content(tmp_path):
    Image.fromarray(BODY).save(tmp_path / "picture.npy", "PNG")
    with (tmp_path / "array.png").open("wb") as file:
        np.save(file, BODY)
    for name in ("picture.npy", "array.png"):
        assert np.array_equal(load_shape(tmp_path / name), BODY)
