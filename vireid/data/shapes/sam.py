"""Silhouettes from SAM 2.1, prompted with where a person stands in a crop.

SAM works on 1,024 pixels a side, and fails if its position codes are squeezed to fit a smaller
input. Here a crop keeps the codes of a small window in that frame, and only the window is computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from vireid._utils import require
from vireid.data.augmentation import normalize
from vireid.data.images import resize
from vireid.models.weights import load_strictly, read_state

REPOSITORY = "facebook/sam2.1-hiera-tiny"
RECIPE = 2  # raise it when the maps change, so that no folder mixes two kinds

FRAME, WINDOW_START = 1024, 384
PATCH, CELL = 4, 16  # pixels for each of the encoder's first tokens, and of the decoder's
DECODER_SCALE = 0.7  # told that the person is smaller, SAM takes less of a faint background
SECOND_DIFFERENCE = torch.tensor([1.0, -2.0, 1.0])
MEDIAN_RESPONSE = 6 * 0.6745  # of that difference, taken along both axes, to unit Gaussian noise
LARGEST_CROP = (208, 176)  # no view shows more, so cleaning more would be wasted

# (x, y) as fractions of the crop. With the box alone, SAM often picks the background or a garment.
BOX = [(0.0, 0.0), (1.0, 1.0)]
BODY = [(0.5, 0.12), (0.5, 0.3), (0.5, 0.5)]
BACKGROUND = [(0.12, 0.06), (0.88, 0.06), (0.04, 0.9), (0.96, 0.9)]


class View(NamedTuple):
    """A way to show a crop: its ``(height, width)``, and the margin's, which ``fill`` fills."""

    size: tuple[int, int]
    margin: tuple[int, int]
    fill: str
    mirrored: bool


# Both fit one 224-pixel attention window. They err differently, so their mean beats either.
VIEWS = (
    View((208, 176), (8, 24), "replicate", True),
    View((192, 144), (16, 24), "constant", False),
)


class Sam:
    """The default model. Each crop is run alone, so its map depends on no other."""

    batch_size = 1
    unsure_below = 0.82

    def __init__(self, device: torch.device) -> None:
        self.settings: dict[str, object] = {"model": REPOSITORY, "recipe": RECIPE}
        self.network = _pretrained().eval().requires_grad_(False).to(device)
        self._device = device
        trunk = self.network.vision_encoder.backbone
        side = FRAME // PATCH
        repeats = side // trunk.pos_embed_window.shape[-1]
        codes = F.interpolate(trunk.pos_embed, (side, side), mode="bicubic")
        codes = codes + trunk.pos_embed_window.tile(repeats, repeats)
        start = WINDOW_START // PATCH
        self._window_codes = codes[:, :, start:, start:].permute(0, 2, 3, 1)

    def __call__(self, images: Sequence[np.ndarray]) -> list[tuple[Tensor, float]]:
        """For each uint8 RGB image, (h, w) probabilities and the IoU that SAM expects of them."""
        return [self._segment(_cleaned(image)) for image in images]

    @torch.inference_mode()
    def _segment(self, crop: Image.Image) -> tuple[Tensor, float]:
        logits, scores = zip(*(self._look(crop, view) for view in VIEWS), strict=True)
        guide = pil_to_tensor(crop).float()
        snapped = smooth_within_edges(torch.stack(logits).mean(0), guide, radius=2, contrast=30)
        return snapped[0].sigmoid(), float(np.mean(scores))

    def _look(self, crop: Image.Image, view: View) -> tuple[Tensor, float]:
        """(1, H, W) logits at the crop's size, and their score."""
        shown = resize(ImageOps.mirror(crop) if view.mirrored else crop, view.size, "bicubic")
        pixels = normalize(pil_to_tensor(shown)[None].to(self._device))
        top, left = view.margin
        features = self._encode(F.pad(pixels, (left, left, top, top), mode=view.fill))
        logits, score = self._decode(features, view)
        top, left = top // PATCH, left // PATCH
        inside = logits[None, None, top:-top, left:-left].cpu()
        logits = F.interpolate(inside, (crop.height, crop.width), mode="bilinear")[0]
        return logits.flip(-1) if view.mirrored else logits, score

    def _encode(self, pixels: Tensor) -> Sequence[Tensor]:
        """Feature maps from the coarsest to the finest."""
        encoder = self.network.vision_encoder
        tokens = encoder.backbone.patch_embed(pixels)
        tokens = tokens + self._window_codes[:, : tokens.shape[1], : tokens.shape[2]]
        stages = []
        for number, block in enumerate(encoder.backbone.blocks):
            tokens = block(tokens)
            if number in encoder.backbone.stage_ends:
                stages.append(tokens)
        return encoder.neck(stages)[0][-3:]

    def _decode(self, features: Sequence[Tensor], view: View) -> tuple[Tensor, float]:
        coarse, middle, fine = features
        network, decoder = self.network, self.network.mask_decoder

        def in_frame(offsets: Tensor) -> Tensor:
            return (FRAME / 2 + DECODER_SCALE * offsets).to(self._device)

        rows, columns = (CELL * (torch.arange(n) - (n - 1) / 2) for n in coarse.shape[2:])
        cells = in_frame(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1))
        points, box = (
            in_frame((torch.tensor(places) - 0.5) * torch.tensor(view.size[::-1]))
            for places in (BODY + BACKGROUND, BOX)
        )
        labels = torch.tensor([1] * len(BODY) + [0] * len(BACKGROUND), device=self._device)
        prompts, no_mask = network.prompt_encoder(
            points[None, None], labels[None, None], box.view(1, 1, 4), None
        )
        codes = network.shared_image_embedding(cells / FRAME).permute(2, 0, 1)[None]
        masks, scores, *_ = decoder(
            image_embeddings=coarse + network.no_memory_embedding.view(1, -1, 1, 1),
            image_positional_embeddings=codes,
            sparse_prompt_embeddings=prompts,
            dense_prompt_embeddings=no_mask[..., :1, :1],
            multimask_output=False,
            high_resolution_features=[decoder.conv_s0(fine), decoder.conv_s1(middle)],
        )
        return masks[0, 0, 0], float(scores[0, 0, 0])


def _cleaned(pixels: np.ndarray) -> Image.Image:
    height, width = np.minimum(pixels.shape[:2], LARGEST_CROP).tolist()
    crop = pil_to_tensor(resize(Image.fromarray(pixels), (height, width), "bicubic"))
    quiet = to_pil_image(denoise(crop.float()).round().byte())
    return ImageOps.autocontrast(quiet, cutoff=0.5, preserve_tone=True)


def _pretrained() -> Any:
    transformers = require("transformers", "shapes")
    state = read_state(REPOSITORY)
    with torch.random.fork_rng(devices=[]):
        network = transformers.Sam2Model(transformers.Sam2Config())  # the defaults are "tiny"
    # Its fallback for a soft outline is the best-scored candidate, which is often one garment.
    network.mask_decoder.dynamic_multimask_via_stability = False
    wanted = network.state_dict()  # the file also holds the layers for video
    load_strictly(network, {k: v for k, v in state.items() if k in wanted}, REPOSITORY)
    return network


def denoise(image: Tensor) -> Tensor:
    """Non-local means for a (3, H, W) image in grey levels, as strong as its noise calls for."""
    grey = F.pad(image.mean(0)[None, None], (2, 2, 2, 2), mode="replicate")
    kernel = torch.outer(SECOND_DIFFERENCE, SECOND_DIFFERENCE)[None, None]
    response = F.conv2d(grey, kernel, dilation=2)  # JPEG hides noise from adjacent pixels.
    noise = float(response.abs().median()) / MEDIAN_RESPONSE
    return smooth_within_edges(image, image, radius=3, contrast=2 * noise + 1, patch=3)


def smooth_within_edges(
    values: Tensor, guide: Tensor, radius: int, contrast: float, patch: int = 1
) -> Tensor:
    """Average (C, H, W) ``values`` over neighbours whose ``guide`` is within ``contrast``."""
    difference = (_neighbours(guide, radius) - guide[:, None]).square().mean(0)
    weights = (-F.avg_pool2d(difference, patch, 1, patch // 2) / contrast**2).softmax(0)
    return (_neighbours(values, radius) * weights).sum(1)


def _neighbours(planes: Tensor, radius: int) -> Tensor:
    padded = F.pad(planes[None], (radius,) * 4, mode="replicate")
    return F.unfold(padded, 2 * radius + 1).view(len(planes), -1, *planes.shape[1:])
