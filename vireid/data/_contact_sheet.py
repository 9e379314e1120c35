"""One picture by which to judge a folder of shape maps."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_pil_image, to_tensor
from torchvision.utils import make_grid

from vireid.data.images import load_image
from vireid.data.shapes import load_shape

THUMBNAIL, THUMBNAILS, FRAME = (128, 64), 48, 4


def contact_sheet(maps: dict[Path, Path], unsure: Sequence[Path]) -> Image.Image:
    """Images beside their maps: the first ``unsure``, framed in red, then others from all over."""
    doubted = set(unsure)
    others = [image for image in maps if image not in doubted]
    leading = unsure[: THUMBNAILS - min(len(others), THUMBNAILS // 2)]
    count = min(len(others), THUMBNAILS - len(leading))
    tiles = []
    for image in [
        *leading,
        *(others[at] for at in np.linspace(0, len(others) - 1, count, dtype=int)),
    ]:
        shape = np.dstack([load_shape(maps[image], THUMBNAIL)] * 3)
        pair = Image.fromarray(np.hstack([load_image(image, THUMBNAIL), shape]))
        tiles.append(
            to_tensor(ImageOps.expand(pair, FRAME, "red" if image in doubted else "white"))
        )
    return to_pil_image(make_grid(tiles, nrow=8, pad_value=1))
