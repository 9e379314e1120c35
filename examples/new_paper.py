"""A method of one's own. Run `new_paper.py FOLDER RUN [WEIGHTS]`, and again to resume."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from vireid.data import Batch, Dataset, Record, augment_batch, random_erasing
from vireid.losses import TripletLoss
from vireid.models import Baseline, Branch
from vireid.training import RECIPES, Trainer, fit

triplet = TripletLoss()


def build(classes: int, backbone: str = "resnet18", weights: str | None = None) -> Baseline:
    return Baseline(classes, backbone, weights, metric=triplet, gem=False)


def read(root: str) -> Dataset:
    """Pictures lie in visible/NUMBER and thermal/NUMBER. Every fourth person is tested."""
    records = [
        Record((path,), int(path.parent.name), modality)
        for folder, modality in (("visible", "visible"), ("thermal", "infrared"))
        for path in sorted(Path(root, folder).glob("*/*.jpg"))
    ]
    train = [record for record in records if record.identity % 4]
    return Dataset("mine", train, [record for record in records if not record.identity % 4])


def augment(batch: Batch) -> Batch:
    batch = augment_batch(batch, "agw")
    return batch._replace(images=random_erasing(batch.images))


def feature_size(branches: dict[str, Branch], *_: torch.Tensor) -> torch.Tensor:
    return 0.01 * branches["appearance"].pooled.square().mean()


def widen_margin(trainer: Trainer, epoch: int, step: int) -> None:
    triplet.margin = min(0.3 + 0.05 * epoch, 0.6)


if __name__ == "__main__":
    root, output, weights = [*sys.argv[1:], "timm/resnet18.tv_in1k"][:3]
    recipe = replace(RECIPES["baseline"], weights=weights, image_size=(64, 32), epochs=4, ema=0.99)
    recipe = replace(recipe, optimizer=partial(torch.optim.AdamW, lr=3e-4), augmentation=augment)
    recipe = replace(recipe, extra_losses={"size": feature_size})
    print(fit(recipe, read(root), output, builder=build, after_step=widen_margin, resume=True))
