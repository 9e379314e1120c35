"""What a stored model is, and how to build it again."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from vireid._utils import StrPath, check_choice
from vireid.data import Dataset, Record
from vireid.data.images import Range, check_preprocessing
from vireid.losses import WRTLoss
from vireid.losses.wrt import FORMS
from vireid.models import ABLATIONS, CRI, Baseline, ReIDModel, ScRL, Striped
from vireid.training.people import Cohort, TrainingSet

Builder = Callable[..., Any]
BUILDER_ADVICE = "A file never names code to run: pass the function that builds it (--builder)"
WITHOUT_WRT = ("cri", "striped")
MODELS: dict[str, Callable[..., ReIDModel]] = {
    "scrl": ScRL,
    "baseline": Baseline,
    "cri": CRI,
    "agw": partial(Baseline, non_local=True),
    "caj": partial(Baseline, non_local=True),
    "striped": Striped,
}


@dataclass(frozen=True)
class RunSettings:
    """All that is needed to rebuild a run's model and preprocessing.

    Attributes:
        identities: The training identities, in class order.
        model: ``"scrl"``, ``"baseline"``, ``"cri"``, ``"agw"``, ``"caj"`` or ``"striped"``.
        backbone: The name of a torchvision ResNet or a timm model.
        ablation: A name in :data:`~vireid.models.ABLATIONS`, for ScRL.
        wrt: The ``form`` of :func:`~vireid.losses.wrt_loss`; by default the model's own.
        image_size: ``(height, width)``.
        resample, value_range: As for :func:`~vireid.data.load_image`.
        recipe: Whatever else the training script wants kept, in JSON types.
        marks: Digests by which the training pictures are recognised; :meth:`of` fills them in.
        validation: The people whom the best checkpoint is chosen on.
        needs_builder: Whether the model is the user's own, so that ``model``, ``backbone``,
            ``ablation`` and ``wrt`` do not describe it.
        sources: The names and marks of the people that this model's starting weights trained on.
        builder_options: The keywords that its builder gets.

    Example:
        >>> type(RunSettings(["ann", "bob"], "cri", "resnet18").build()).__name__
        'CRI'
    """

    identities: list[int | str]
    model: str = "scrl"
    backbone: str = "resnet50"
    ablation: str | None = None
    wrt: str | None = None
    image_size: tuple[int, int] = (384, 144)
    resample: str = "lanczos"
    recipe: dict[str, Any] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list, repr=False)
    validation: list[int | str] = field(default_factory=list)
    needs_builder: bool = False
    value_range: Range | None = None
    sources: list[Any] = field(default_factory=list, repr=False)
    builder_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        usual_form = self.model if self.model in FORMS else "paper"
        object.__setattr__(self, "wrt", self.wrt or usual_form)
        check_choice("model", self.model, MODELS)
        check_choice("ablation", self.ablation, (None, *ABLATIONS))
        check_choice("wrt", self.wrt, FORMS)
        check_preprocessing(**self.preprocessing)
        if self.ablation and self.model != "scrl":
            raise ValueError(f"ablation {self.ablation!r} is for scrl, not for {self.model}")
        if self.wrt != "paper" and self.model in WITHOUT_WRT:
            raise ValueError(f"wrt {self.wrt!r} is not for {self.model}, which has no WRT loss")
        object.__setattr__(self, "identities", np.asarray(self.identities).tolist())
        object.__setattr__(self, "image_size", tuple(map(int, self.image_size)))
        try:
            json.dumps([self.recipe, self.value_range])
        except TypeError as error:
            raise TypeError(f"recipe must hold only JSON types: {error}") from error

    @classmethod
    def of(cls, trained_on: Dataset | Sequence[Record], **settings: Any) -> "RunSettings":
        """Settings that record whom the model trains on, so that it is never scored on them.

        Args:
            trained_on: The dataset, or its training records.
            **settings: The other attributes.
        """
        known = TrainingSet.of(trained_on)
        where = {"dataset": known.dataset, "root": known.root, "split": known.split}
        if known.dataset == "synthetic":  # It is drawn afresh, somewhere else.
            del where["root"]
        recipe = settings.pop("recipe", {}) | (where if known.dataset else {})
        marks = sorted({*known.marks, *settings.pop("marks", ())})
        return cls(list(known.cohorts[0].names), recipe=recipe, marks=marks, **settings)

    @property
    def training_set(self) -> TrainingSet:
        """:meta private:"""
        dataset, root, split = (self.recipe.get(name) for name in ("dataset", "root", "split"))
        split = (split or 1) if dataset == "regdb" else None
        own = Cohort([*self.identities, *self.validation], self.marks)
        sources = [one for one in starmap(Cohort, self.sources) if one.names or one.marks]
        return TrainingSet(dataset, root, split, [own, *sources])

    @property
    def architecture(self) -> dict[str, Any]:
        """:meta private:"""
        return {"model": self.model, "backbone": self.backbone, "ablation": self.ablation}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The keywords with which a loader or an embedder reads pictures as the run does."""
        kept = {name: getattr(self, name) for name in ("image_size", "resample", "value_range")}
        return kept | {"frames": self.recipe.get("frames")}

    def build(self, weights: StrPath | None = None, builder: Builder | None = None) -> ReIDModel:
        """A new model, from the backbone's pretrained ``weights`` if given and not ``"none"``."""
        start = None if weights == "none" else weights
        if builder:
            takes_weights = "weights" in inspect.signature(builder).parameters
            if start and not takes_weights:
                raise ValueError(f"{start} is no trained model, and the builder takes no weights")
            given = {"weights": start} if weights and takes_weights else {}
            return builder(len(self.identities), **self.builder_options, **given)
        if self.needs_builder:
            raise ValueError(f"this run holds its author's own model. {BUILDER_ADVICE}")
        options = dict(ABLATIONS[self.ablation]) if self.ablation else {}
        if self.model not in WITHOUT_WRT:
            options["metric"] = WRTLoss(form=self.wrt)  # type: ignore[arg-type]
        classes, make = len(self.identities), MODELS[self.model]
        return make(classes, self.backbone, start, image_size=self.image_size, **options)
