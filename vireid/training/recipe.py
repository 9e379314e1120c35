"""What to train and how, and the papers' own choices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """A model and how :func:`fit` trains it. Change one of :data:`RECIPES` to make your own.

    Attributes:
        model: A name in :data:`RECIPES`.
        backbone: A torchvision ResNet or a timm model; by default ResNet-50.
        weights: A hub name, a file, a trained model to fine-tune, or ``"none"``. By default the
            backbone's pretrained weights.
        image_size: ``(height, width)``.
        resample: The resizing filter; by default a timm model's own, or else Lanczos.
        identities, instances, replacement: As for :class:`~vireid.data.IdentitySampler`.
        augmentation: A recipe of :func:`~vireid.data.augment_batch`, or a function like it from a
            uint8 :class:`~vireid.data.Batch` to a normalised one.
        optimizer: ``"adam"``, ``"sgd"``, or a function from the parameters to an optimiser.
        rate: The learning rate of a named optimiser.
        head_factor: Multiplies the classifiers' rate, and under SGD the BNNecks' too.
        epochs, steps_per_epoch: By default the sampler decides an epoch's length.
        warmup, milestones: As for :func:`rate_factor`. They apply to any optimiser.
        label_smoothing, extra_losses, ema: As for :class:`Trainer`.
        seed: Fixes the new weights, the batches and the augmentation.

    Example:
        >>> from dataclasses import replace
        >>> replace(RECIPES["agw"], epochs=40, ema=0.999).optimizer
        'sgd'
    """

    model: str = "scrl"
    backbone: str | None = None
    weights: str | None = None
    image_size: Sequence[int] = (384, 144)
    resample: str | None = None
    identities: int = 8
    instances: int = 4
    replacement: bool = True
    augmentation: str | Callable[..., Any] = "scrl"
    optimizer: str | Callable[..., Any] = "adam"
    rate: float = 3.5e-4
    head_factor: float = 2
    epochs: int = 120
    steps_per_epoch: int | None = None
    warmup: int = 10
    milestones: Sequence[int] = (40, 60)
    label_smoothing: float = 0.0
    extra_losses: Mapping[str, Callable[..., Any]] | None = None
    ema: float | None = None
    seed: int = 0


_SGD = Recipe(image_size=(288, 144), optimizer="sgd", rate=0.01, head_factor=10)
_SAAI = Recipe(image_size=(288, 144), resample="bilinear", identities=10, replacement=False)
#: The papers' recipes, by the name of their model.
RECIPES = {
    "scrl": Recipe(),
    "baseline": Recipe("baseline"),
    "cri": replace(
        _SAAI, model="cri", augmentation="cri", head_factor=1, epochs=160, milestones=(80, 120)
    ),
    "agw": replace(_SGD, model="agw", augmentation="agw", epochs=81, milestones=(20, 50)),
    "caj": replace(_SGD, model="caj", augmentation="caj", epochs=100, milestones=(20, 50)),
}
