import numpy as np
import pytest
import torch
from PIL import Image

from vireid.data import load_image, load_shape, make_shapes
from vireid.data.shapes import sam as method
from vireid.data.shapes.sam import denoise

transformers = pytest.importorskip("transformers")


@pytest.fixture
def small_sam(tmp_path, monkeypatch):
    """Has the hub serve a narrow SAM with random weights, and a layer for video besides."""
    widths = [8, 16, 32, 64]
    trunk = {"hidden_size": 8, "embed_dim_per_stage": widths, "blocks_per_stage": [1, 1, 2, 1]}
    config = transformers.Sam2Config(
        vision_config={
            "backbone_config": transformers.Sam2HieraDetConfig(
                **trunk, global_attention_blocks=[3]
            ),
            "backbone_channel_list": widths[::-1],
        },
        mask_decoder_config={"mlp_dim": 16},
    )
    torch.manual_seed(0)
    state = transformers.Sam2Model(config).state_dict()
    state = {key: 0.2 * torch.randn_like(value) for key, value in state.items()}
    torch.save(state | {"memory_encoder.weight": torch.ones(1)}, tmp_path / "sam.pt")
    monkeypatch.setattr("transformers.Sam2Config", lambda: config)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: tmp_path / "sam.pt")


def test_maps_have_their_images_sizes_and_depend_on_no_other_image(small_sam, tmp_path):
    rng, images = np.random.default_rng(0), tmp_path / "images"
    images.mkdir()
    sizes = {"a.png": (1, 1), "b.png": (500, 300), "c.png": (80, 34)}
    for name, size in sizes.items():
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(images / name)
    state = torch.get_rng_state()
    together = make_shapes(images, tmp_path / "together").maps
    assert torch.equal(torch.get_rng_state(), state)
    assert {image.name: load_shape(path).shape for image, path in together.items()} == sizes
    sam, crop = method.Sam(torch.device("cpu")), load_image(images / "c.png")
    (alone, _), (beside, _) = sam([crop])[0], sam([crop[::2], crop])[1]
    assert alone.std() > 0 and alone.equal(beside)


@torch.inference_mode()
def test_a_window_as_large_as_the_frame_gives_what_transformers_gives(small_sam, monkeypatch):
    monkeypatch.setattr(method, "WINDOW_START", 0)
    monkeypatch.setattr(method, "DECODER_SCALE", 1)
    sam, pixels = method.Sam(torch.device("cpu")), torch.randn(1, 3, 1024, 1024)
    logits, score = sam._decode(sam._encode(pixels), method.View((1024, 1024), (0, 0), "", False))
    expected = sam.network(
        pixels,
        input_points=1024 * torch.tensor([[method.BODY + method.BACKGROUND]]),
        input_labels=torch.tensor([[[1] * len(method.BODY) + [0] * len(method.BACKGROUND)]]),
        input_boxes=1024 * torch.tensor(method.BOX).view(1, 1, 4),
        multimask_output=False,
    )
    torch.testing.assert_close(logits, expected.pred_masks[0, 0, 0], atol=1e-4, rtol=1e-4)
    assert score == pytest.approx(float(expected.iou_scores[0, 0, 0]), abs=1e-4)


def test_the_mirrored_view_is_turned_back(small_sam):
    sam, view = method.Sam(torch.device("cpu")), method.VIEWS[0]
    pixels = np.random.default_rng(0).integers(0, 256, (40, 20, 3), np.uint8)
    mirrored, _ = sam._look(Image.fromarray(pixels), view._replace(mirrored=True))
    plain, _ = sam._look(Image.fromarray(pixels[:, ::-1]), view._replace(mirrored=False))
    torch.testing.assert_close(mirrored, plain.flip(-1))


def test_denoising_removes_noise_and_keeps_edges():
    clean = torch.full((3, 40, 20), 80.0)
    clean[..., 10:] = 160
    noise = 8 * torch.randn(40, 20, generator=torch.Generator().manual_seed(0))
    assert (denoise(clean + noise) - clean).std() < 3
    torch.testing.assert_close(denoise(clean), clean)


def test_denoising_removes_the_noise_that_jpeg_leaves(tmp_path):
    noise = np.random.default_rng(0).normal(128, 6, (96, 48))
    Image.fromarray(noise.astype(np.uint8)).save(tmp_path / "a.jpg")
    noisy = torch.tensor(load_image(tmp_path / "a.jpg")).permute(2, 0, 1).float()
    assert denoise(noisy).std() < noisy.std() / 3
