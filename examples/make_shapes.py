"""Make a shape map for every image under a folder, with any segmentation model.

Run it again to carry on after an interruption. Judge the maps by OUTPUT/contact_sheet.png.
"""

import argparse
import hashlib
import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor
from tqdm import tqdm

from vireid._files import atomic_write, write_json
from vireid.data import load_image, load_shape, normalize
from vireid.data._tree import walk_images

BATCH, VOC_PERSON, THUMBNAIL = 16, 15, (128, 64)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("root", type=Path, help="the images")
    add("output", type=Path, help="where the maps go, under the images' relative names")
    add("--model", help="a Python file that defines build_model() (default: DeepLabV3)")
    add("--weights", help="a state dictionary for the model")
    add("--classes", type=int, nargs="+", help="the body's classes (default with --model: not 0)")
    add("--size", type=int, nargs=2, default=[384, 192], metavar=("H", "W"), help="model input")
    return parser.parse_args()


def build_model(file: str | None, weights: str | None) -> torch.nn.Module:
    if file:
        model = runpy.run_path(file)["build_model"]()
    else:
        model = torchvision.models.segmentation.deeplabv3_resnet50(
            weights=None if weights else "DEFAULT", weights_backbone=None, aux_loss=True
        )
    if weights:
        model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    return model.eval()


def claim(output: Path, model: torch.nn.Module, **settings: object) -> None:
    """Refuse to mix these maps with another model's, or with files from elsewhere."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().float().numpy().tobytes())
    settings |= {"version": 1, "weights": digest.hexdigest()}
    file = output / "settings.json"
    if not any(output.glob("[!.]*")):
        write_json(file, settings)
    elif not file.exists() or json.loads(file.read_bytes()) != settings:
        sys.exit(f"{output} holds other files, or maps made with other settings; name a new folder")


def map_paths(root: Path, output: Path) -> dict[Path, Path]:
    maps = {}
    for folder, names in walk_images(root, skip=[output.resolve(), (root / "shapes").resolve()]):
        stems = Counter(Path(name).stem for name in names)
        for name in names:
            stem = Path(name).stem if stems[Path(name).stem] == 1 else name
            maps[folder / name] = output / folder.relative_to(root) / f"{stem}.png"
    return maps


@torch.inference_mode()
def segment(model: torch.nn.Module, batch: torch.Tensor, classes: list[int] | None) -> torch.Tensor:
    """The probability of "body", (N, h, w), for uint8 RGB images."""
    logits = model(normalize(batch))
    logits = logits["out"] if isinstance(logits, dict) else logits
    if logits.shape[1] == 1:
        logits = F.pad(logits, (0, 0, 0, 0, 1, 0))  # a background logit of zero: the sigmoid
    body = logits.float().softmax(1)[:, classes or slice(1, None)].sum(1)
    if not body.isfinite().all():
        sys.exit("the model's output is not finite")
    # A map with no likely pixel is left blank, since faint greys resemble class indices.
    return (body * (body.amax((1, 2), keepdim=True) > 0.5)).clamp(0, 1).cpu()


def save(path: Path, image: Image.Image) -> None:
    with atomic_write(path) as file:
        image.save(file, "PNG")


def contact_sheet(pairs: list[tuple[Path, Path]]) -> Image.Image:
    """Up to 48 images from all over the tree, each beside its map."""
    tiles = []
    for at in np.unique(np.linspace(0, len(pairs) - 1, 48, dtype=int)):
        image, shape = load_image(pairs[at][0], THUMBNAIL), load_shape(pairs[at][1], THUMBNAIL)
        tiles.append(to_tensor(np.hstack([image, np.dstack([shape] * 3)])))
    return to_pil_image(torchvision.utils.make_grid(tiles, nrow=8, padding=6, pad_value=1))


def main() -> None:
    flags = parse_flags()
    maps = map_paths(flags.root, flags.output) if flags.root.is_dir() else {}
    if not maps:
        sys.exit(f"there are no images under {flags.root}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = build_model(flags.model, flags.weights).to(device)
    classes = flags.classes or (None if flags.model else [VOC_PERSON])
    claim(flags.output, model, root=flags.root.resolve().name, classes=classes, size=flags.size)

    waiting = [image for image, shape in maps.items() if not shape.exists()]
    faults = []
    for start in tqdm(range(0, len(waiting), BATCH), unit="batch"):
        images = {}
        for path in waiting[start : start + BATCH]:
            try:
                images[path] = Image.fromarray(load_image(path))
            except (OSError, ValueError) as error:
                faults.append(str(error))
        if not images:
            continue
        inputs = np.stack([load_image(image, flags.size, "bilinear") for image in images.values()])
        bodies = segment(
            model, torch.from_numpy(inputs).permute(0, 3, 1, 2).contiguous().to(device), classes
        )
        for (path, image), body in zip(images.items(), bodies, strict=True):
            save(maps[path], to_pil_image(body).resize(image.size, Image.Resampling.BILINEAR))

    if done := [(image, shape) for image, shape in maps.items() if shape.exists()]:
        save(flags.output / "contact_sheet.png", contact_sheet(done))
    print(f"{len(done)} of {len(maps)} maps are in {flags.output}; look at contact_sheet.png")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
