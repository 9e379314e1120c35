from functools import partial

import numpy as np
import pytest
import torch

from vireid.data import (
    channel_adaptive_grey,
    channel_exchange,
    channel_random_erasing,
    crop_and_flip,
    random_channel_copy,
    random_erasing,
)

ERASERS = [channel_random_erasing, random_erasing]
ALL = [crop_and_flip, channel_adaptive_grey, channel_exchange, random_channel_copy, *ERASERS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("operation", ALL)
def test_each_keeps_layout_and_type_repeats_and_changes_nothing_else(operation, dtype, device):
    clips = torch.randn(4, 5, 12, 9, 3, device=device).to(dtype).movedim(-1, -3)
    before = clips.clone(), torch.get_rng_state()
    as_clips, as_frames = (
        operation(images, generator=torch.Generator(device).manual_seed(1))
        for images in (clips, clips.flatten(0, 1).contiguous())
    )
    assert (as_clips.shape, as_clips.dtype) == (clips.shape, dtype) and not as_clips.equal(clips)
    assert as_clips.flatten(0, 1).equal(as_frames)
    assert all(map(torch.equal, before, (clips, torch.get_rng_state())))


@pytest.mark.parametrize(("mirror", "mode"), [(False, "constant"), (True, "symmetric")])
def test_crops_are_exactly_the_windows_of_the_padded_image(mirror, mode):
    image = torch.rand(2, 5, 4) + 1
    padded = np.pad(image.numpy(), ((0, 0), (1, 1), (1, 1)), mode)
    windows = [padded[:, top : top + 5, left : left + 4] for top in range(3) for left in range(3)]
    crops = crop_and_flip(image.expand(300, -1, -1, -1), padding=1, mirror=mirror)
    expected = {window[..., ::step].tobytes() for window in windows for step in (1, -1)}
    assert {crop.numpy().tobytes() for crop in crops} == expected


@pytest.mark.parametrize(
    ("operation", "shares"),
    [
        (channel_adaptive_grey, [1 / 4, 1 / 4, 1 / 4, 1 / 8, 1 / 8]),
        (channel_exchange, [1 / 3, 1 / 3, 1 / 3, 0, 0]),
        (random_channel_copy, [1 / 11, 1 / 11, 1 / 11, 0, 8 / 11]),
        (partial(random_channel_copy, probability=0), [0, 0, 0, 0, 1]),
    ],
)
def test_channel_operations_give_only_their_outcomes_at_their_rates(operation, shares):
    images, counts = torch.randn(2000, 3, 2, 2), np.zeros(5)
    for image, result in zip(images.numpy(), operation(images).numpy(), strict=True):
        red, green, blue = image
        outcomes = red, green, blue, 0.2989 * red + 0.5870 * green + 0.1140 * blue, image
        counts += [np.abs(result - outcome).max() < 1e-5 for outcome in outcomes]
    assert counts.sum() == 2000 and counts / 2000 == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize(
    ("eraser", "largest", "draw_ratio"),
    [
        (channel_random_erasing, 0.4, lambda rng: rng.uniform(0.3, 1 / 0.3)),
        (random_erasing, 0.33, lambda rng: np.exp(rng.uniform(np.log(0.3), np.log(3.3)))),
    ],
)
def test_rectangles_are_distributed_as_a_plain_loop_draws_them(eraser, largest, draw_ratio):
    rng, expected = np.random.default_rng(0), []
    while len(expected) < 2000:
        area, ratio = rng.uniform(0.02, largest) * 48 * 18, draw_ratio(rng)
        tall, wide = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
        if tall < 48 and wide < 18:
            expected.append((tall, wide))
    erased = eraser(torch.full((2000, 3, 48, 18), 9.0), probability=1)[:, 0] != 9
    sides = torch.stack([erased.any(2).sum(1), erased.any(1).sum(1)], dim=1)
    assert erased.sum((1, 2)).equal(sides.prod(1))
    for statistic in (np.mean, np.std):
        assert statistic(sides.numpy(), 0) == pytest.approx(statistic(expected, 0), rel=0.05)


def test_random_erasing_fills_half_of_the_images_with_standard_noise():
    images = random_erasing(torch.zeros(600, 1, 24, 24))
    noise = images[images != 0]
    found = images.flatten(1).any(1).float().mean(), noise.mean(), noise.std()
    assert [value.item() for value in found] == pytest.approx([0.5, 0, 1], abs=0.06)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: channel_random_erasing(x.byte()), "images"),
        (lambda x: channel_exchange(x[:, :1]), "images"),
        (lambda x: crop_and_flip(x.numpy()), "images"),
        (lambda x: crop_and_flip(x, padding=-1), "padding"),
        (lambda x: random_erasing(x, probability=50), "probability"),
        (lambda x: random_channel_copy(x, probability=-1), "probability"),
        (lambda x: channel_adaptive_grey(x, generator=0), "generator"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        call(torch.ones(2, 3, 8, 4))
