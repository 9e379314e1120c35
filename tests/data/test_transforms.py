import itertools

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from vireid._utils.arrays import DEVIATION, MEAN
from vireid.data import Batch, augment, augment_batch, normalize
from vireid.data.augmentation.steps import ERASED_COLOUR, LUMA


def pixels(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


def test_normalize_equals_torchvisions():
    images = pixels(2, 3, 5, 4)
    torch.testing.assert_close(
        normalize(images), reference.normalize(images / 255, MEAN, DEVIATION)
    )


@pytest.mark.parametrize(("width", "margin"), [(144, 10), (192, 10), (48, 3)])
@pytest.mark.parametrize(("recipe", "padding"), [("scrl", "constant"), ("cri", "symmetric")])
def test_image_and_shape_share_one_true_crop_and_flip(recipe, padding, width, margin, device):
    shapes = pixels(1, 1, 30, width).expand(120, -1, -1, -1).to(device)
    result = augment(shapes.expand(-1, 3, -1, -1), shapes, recipe=recipe)
    padded = np.pad(shapes[0, 0].cpu().numpy(), margin, padding)
    crops = {
        padded[top : top + 30, left : left + width][:, ::step].tobytes(): (top, left, step)
        for top, left, step in itertools.product(*[range(2 * margin + 1)] * 2, (1, -1))
    }
    grey = ((result.shapes[:, 0] * DEVIATION[0] + MEAN[0]) * 255).round().byte().cpu().numpy()
    tops, lefts, steps = zip(*(crops[shape.tobytes()] for shape in grey), strict=True)
    assert {0, 2 * margin} <= set(tops) & set(lefts) and set(steps) == {1, -1}
    for image, shape in zip(*result, strict=True):
        luma = (shape * shape.new_tensor(LUMA)[:, None, None]).sum(0)
        agreement = [image[0].isclose(x, atol=1e-5).float().mean() for x in (*shape, luma)]
        assert max(agreement) > 0.55  # The rest may be erased.


@pytest.mark.parametrize(
    ("recipe", "shares"),
    [("scrl", [1 / 4, 1 / 4, 1 / 4, 1 / 8, 1 / 8]), ("cri", [1 / 11, 1 / 11, 1 / 11, 0, 8 / 11])],
)
def test_channel_operations_have_the_papers_probabilities(recipe, shares):
    colour = torch.tensor([250, 120, 10], dtype=torch.uint8).view(1, 3, 1, 1)
    centres = augment(colour.expand(3000, -1, 24, 24), recipe=recipe).images[:, :, 12, 12]
    plain = normalize(colour).flatten()
    copies = plain[:, None].expand(3, 3) if recipe == "scrl" else normalize(colour.view(3, 1, 1, 1))
    outcomes = [*copies.reshape(3, 3), (plain @ torch.tensor(LUMA)).expand(3), plain]
    counts = torch.stack([centres.isclose(x, atol=1e-5).all(1).sum() for x in outcomes])
    assert (counts / counts.sum()).tolist() == pytest.approx(shares, abs=0.035)


def test_half_of_the_images_lose_one_rectangle_of_the_right_size():
    images = augment(torch.zeros(2000, 3, 96, 36, dtype=torch.uint8)).images
    erased = images[:, 0] > min(ERASED_COLOUR) - 1e-3
    areas = erased.sum((1, 2))
    assert areas.equal(erased.any(1).sum(1) * erased.any(2).sum(1))
    assert (areas > 0).float().mean().item() == pytest.approx(0.5, abs=0.04)
    shares = areas[areas > 0] / (96 * 36)
    assert 0.017 < shares.min() < 0.04 and 0.36 < shares.max() < 0.42


def test_a_generator_repeats_and_spares_global_state_and_inputs():
    images, shapes = pixels(2, 3, 3, 8, 6), pixels(2, 3, 1, 8, 6)
    before = images.clone(), shapes.clone(), torch.get_rng_state()
    first, second = (
        augment(images, shapes, recipe="cri", generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    assert first.images.equal(second.images) and first.shapes.shape == images.shape
    assert all(map(torch.equal, before, (images, shapes, torch.get_rng_state())))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="images must be a uint8"):
        augment(torch.rand(2, 3, 8, 8))
    with pytest.raises(ValueError, match=r"shapes must have shape \(2, 1, 8, 8\)"):
        augment(pixels(2, 3, 8, 8), pixels(2, 1, 4, 8))
    with pytest.raises(ValueError, match="use augment_batch"):
        augment(pixels(2, 3, 8, 8), recipe="caj")
    batch = coloured_batch(torch.tensor([True, False]))
    for name, bad in {"infrared": torch.tensor([0, 1]), "labels": torch.arange(3)}.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
            augment_batch(batch._replace(**{name: bad}), "caj")
    with pytest.raises(TypeError, match="batch must be a Batch"):
        augment_batch(batch.images)


def coloured_batch(infrared, frames=()):
    """Images of one colour. Row n has label n, and its shape map has the grey level n % 256."""
    labels = torch.arange(len(infrared))
    images = (
        torch.tensor([250, 120, 10]).byte().view(3, 1, 1).expand(len(labels), *frames, 3, 24, 24)
    )
    shapes = labels.byte().view(-1, *[1] * (images.ndim - 1)).expand_as(images[..., :1, :, :])
    return Batch(images, shapes, infrared, labels)


def test_agw_only_crops_and_flips():
    shapes = pixels(50, 1, 24, 24)
    result = augment(shapes.expand(-1, 3, -1, -1), shapes, recipe="agw")
    assert result.images.equal(result.shapes) and not result.shapes.equal(normalize(shapes))


@pytest.mark.parametrize("recipe", ["scrl", "cri", "agw"])
def test_a_batch_is_augmented_as_its_images_are(recipe):
    batch = Batch(pixels(4, 3, 16, 8), pixels(4, 1, 16, 8), torch.rand(4) < 0.5, torch.arange(4))
    first, second = (torch.Generator().manual_seed(1) for _ in range(2))
    expected = *augment(*batch[:2], recipe=recipe, generator=first), *batch[2:]
    assert all(map(torch.equal, augment_batch(batch, recipe, generator=second), expected))


@pytest.mark.parametrize("frames", [(), (2,)])
@pytest.mark.parametrize(
    ("infrared", "again"), [([1, 0, 0, 1, 1, 0], [1, 2, 5]), ([1, 1, 1, 0, 1], [3, 0]), ([0], [])]
)
def test_caj_appends_the_visible_images_with_their_labels(infrared, again, frames, device):
    batch = coloured_batch(torch.tensor(infrared).bool(), frames)
    result = augment_batch(batch, "caj", device=device)
    rows = [*range(len(infrared)), *again]
    assert result.labels.tolist() == rows and result.infrared.cpu().equal(batch.infrared[rows])
    assert result.images.shape == result.shapes.shape == (len(rows), *frames, 3, 24, 24)
    centres = normalize(batch.shapes[rows])[..., 12, 12]
    torch.testing.assert_close(result.shapes[..., 12, 12].cpu(), centres)


def test_caj_treats_each_view_as_published():
    batch = coloured_batch(torch.arange(2000) % 2 == 1)
    images = augment_batch(batch, "caj").images
    grey = (images == images[:, :1]).flatten(1).all(1).float()
    erased = images[:, 0].flatten(1)[..., None].isclose(torch.tensor(ERASED_COLOUR)).any((1, 2))
    views = np.s_[:2000:2], np.s_[2000:], np.s_[1:2000:2]
    assert [grey[view].mean().item() for view in views] == [0, 1, pytest.approx(7 / 8, abs=0.04)]
    first, second = erased[views[0]], erased[views[1]]
    shares = [x.float().mean().item() for x in (first, second, first & second)]
    assert shares == pytest.approx([0.5, 0.5, 0.25], abs=0.05)


@pytest.mark.parametrize("recipe", ["scrl", "cri", "agw", "caj"])
def test_no_recipe_reads_a_value(recipe):
    batch = coloured_batch(torch.tensor([True, False]))._replace(shapes=None)
    result = augment_batch(batch, recipe, device="meta")
    assert result.images.is_meta and result.shapes is None
