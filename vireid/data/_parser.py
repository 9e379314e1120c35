"""Silhouettes from the user's own segmentation model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from vireid._checks import check_choice, check_type
from vireid._copy import copy_of
from vireid._files import StrPath
from vireid.data.images import check_image_size, load_image
from vireid.data.transforms import normalize
from vireid.models.weights import load_strictly, read_state

DEFAULT_SIZE = (384, 192)


class Parser:
    """A copy of ``model``, which gives the probability of "body" for each pixel."""

    batch_size = 16
    unsure_below = 0.7

    def __init__(
        self,
        model: nn.Module,
        weights: StrPath | None,
        classes: Sequence[int] | None,
        size: tuple[int, int] | None,
        device: torch.device,
    ) -> None:
        check_type("model", model, nn.Module)
        self._size = DEFAULT_SIZE if size is None else size
        check_image_size(self._size, "size")
        self._classes, self._device = classes, device
        self.network = copy_of(model)
        if weights:
            load_strictly(self.network, read_state(Path(weights)), weights)
        self.network.eval().to(device)
        # A model that cannot work must fail before a folder is tied to its settings.
        self([np.zeros((1, 1, 3), np.uint8)])
        self.settings: dict[str, object] = {
            "classes": None if classes is None else [int(number) for number in classes],
            "size": [int(side) for side in self._size],
        }

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray]) -> list[tuple[Tensor, float]]:
        """For each uint8 RGB image, (h, w) probabilities and the IoU that they imply."""
        pixels = np.stack([load_image(Image.fromarray(i), self._size, "bilinear") for i in images])
        batch = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().to(self._device)
        logits = self.network(normalize(batch))
        logits = logits.get("out", logits) if isinstance(logits, dict) else logits
        if not isinstance(logits, Tensor) or logits.ndim != 4:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f'model must return (N, classes, h, w) logits, alone or under "out"; got {found}'
            )
        if logits.shape[1] == 1:
            logits = F.pad(logits, (0, 0, 0, 0, 1, 0))  # a background logit of zero: the sigmoid
        known = range(logits.shape[1])
        chosen = list(known[1:] if self._classes is None else self._classes)
        if not chosen:
            raise ValueError("classes must name at least one class, got none")
        for number in chosen:
            check_choice("each of classes", number, known)
        bodies = logits.float().softmax(1)[:, chosen].sum(1).clamp(0, 1).cpu()
        return [(body, _expected_iou(body)) for body in bodies]


def _expected_iou(body: Tensor) -> float:
    """Of the likely pixels with the truth, if each pixel is body with its probability."""
    likely = body > 0.5
    return float(body[likely].sum() / (likely.sum() + body[~likely].sum()).clamp(min=1))
