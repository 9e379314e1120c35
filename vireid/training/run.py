"""A run on disk: one folder with one atomic, versioned checkpoint."""

import errno
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from vireid._checks import check_choice, check_count, check_type
from vireid._files import StrPath, atomic_write, check_version
from vireid.data import Dataset, Record
from vireid.data.images import FILTERS
from vireid.data.loader import check_image_size
from vireid.data.records import class_labels
from vireid.data.training_set import TrainingSet
from vireid.losses import WRTLoss
from vireid.losses.wrt import FORMS
from vireid.models import ABLATIONS, CRI, Baseline, ReIDModel, ScRL
from vireid.models.weights import load_strictly, must_fit, read_weights
from vireid.training.trainer import Trainer

FORMAT_VERSION = 2
CHECKPOINT = "checkpoint.pt"
OUTPUTS = (CHECKPOINT, "report.json", "tensorboard")
DRAFTS = f".{CHECKPOINT}.*.partial"
MODELS = {"scrl": ScRL, "baseline": Baseline, "cri": CRI}


@dataclass(frozen=True)
class RunSettings:
    """All that is needed to rebuild a run's model and preprocessing.

    Attributes:
        identities: The training identities, in class order.
        model: ``"scrl"``, ``"baseline"`` or ``"cri"``.
        backbone: The name of a torchvision ResNet.
        ablation: A name in :data:`~vireid.models.ABLATIONS`, for ScRL.
        wrt: The ``form`` of :func:`~vireid.losses.wrt_loss`. CRI does not use that loss.
        image_size: ``(height, width)``.
        resample: ``"lanczos"`` or ``"bilinear"``.
        recipe: Whatever else the training script wants kept, in JSON types.
        marks: Digests by which the training pictures are recognised; :meth:`of` fills them in.

    Example:
        >>> type(RunSettings(["ann", "bob"], "cri", "resnet18").build()).__name__
        'CRI'
    """

    identities: list[int | str]
    model: str = "scrl"
    backbone: str = "resnet50"
    ablation: str | None = None
    wrt: str = "paper"
    image_size: tuple[int, int] = (384, 144)
    resample: str = "lanczos"
    recipe: dict[str, Any] = field(default_factory=dict)
    marks: list[str] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        check_choice("model", self.model, MODELS)
        check_choice("ablation", self.ablation, (None, *ABLATIONS))
        check_choice("wrt", self.wrt, FORMS)
        check_choice("resample", self.resample, FILTERS)
        check_image_size(self.image_size)
        if self.ablation and self.model != "scrl":
            raise ValueError(f"ablation {self.ablation!r} is for scrl, not for {self.model}")
        if self.wrt != "paper" and self.model == "cri":
            raise ValueError(f"wrt {self.wrt!r} is not for cri, which trains with a triplet loss")
        object.__setattr__(self, "identities", np.asarray(self.identities).tolist())
        object.__setattr__(self, "image_size", tuple(map(int, self.image_size)))
        try:
            json.dumps(self.recipe)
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
        records = trained_on.train if isinstance(trained_on, Dataset) else trained_on
        where = {"dataset": known.dataset, "root": known.root, "split": known.split}
        if known.dataset == "synthetic":  # It is drawn afresh, somewhere else.
            del where["root"]
        recipe = settings.pop("recipe", {}) | where
        return cls(list(class_labels(records)), recipe=recipe, marks=list(known.marks), **settings)

    @property
    def training_set(self) -> TrainingSet:
        """:meta private:"""
        dataset, root, split = (self.recipe.get(name) for name in ("dataset", "root", "split"))
        split = (split or 1) if dataset == "regdb" else None
        return TrainingSet(dataset, root, split, self.identities, self.marks)

    def build(self, weights: StrPath | None = None) -> ReIDModel:
        """A new model, from ImageNet ``weights`` if given."""
        make = partial(MODELS[self.model], len(self.identities), self.backbone, weights)
        if self.model == "cri":
            return make()
        options = ABLATIONS[self.ablation] if self.ablation else {}
        return make(metric=WRTLoss(form=self.wrt), **options)  # type: ignore[arg-type]


class Run:
    """A training run's folder. Get one from :meth:`create` or :meth:`open`.

    Attributes:
        folder: Where it is.
        settings: Its :class:`RunSettings`.
        epoch: The number of finished epochs.

    Example:
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18")
        >>> Run.create("first", settings).save(Trainer(settings.build()), epoch=1)
        >>> run = Run.open("first")
        >>> run.epoch, run.load_model().training
        (1, False)
    """

    def __init__(self, file: Path, settings: RunSettings, state: dict[str, Any]) -> None:
        self._file, self._state = file, state
        self.folder, self.settings = file.parent, settings
        self.epoch: int = state.get("epoch", 0)
        self._stamp: tuple[int, ...] | None = state.get("stamp")
        self._fits: tuple[object, ...] = ()

    @property
    def is_saved(self) -> bool:
        """Whether it was opened from a checkpoint, or has written one."""
        return self._stamp is not None

    @classmethod
    def create(cls, folder: StrPath, settings: RunSettings) -> "Run":
        """Start a run in a folder that holds none. Nothing is written before :meth:`save`."""
        if taken := [name for name in OUTPUTS if Path(folder, name).exists()]:
            raise FileExistsError(
                f"{folder} already holds {taken[0]}, and a new run never overwrites: "
                "resume it, or choose another folder"
            )
        return cls(Path(folder, CHECKPOINT), settings, {})

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        """Read the checkpoint in a run's folder, or a checkpoint file under any name."""
        path = Path(folder) if Path(folder).is_file() else Path(folder) / CHECKPOINT
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "expected a run's checkpoint", str(path))
        stamp = _stamp(path)
        return cls._from_state(path, read_weights(path) | {"stamp": stamp})

    @classmethod
    def _from_state(cls, path: Path, state: dict[str, Any]) -> "Run":
        check_version(path, state.get("version"), FORMAT_VERSION)
        if missing := {"settings", "epoch", "model", "optimizer", "scaler"} - set(state):
            raise ValueError(f"{path} is not a whole checkpoint: it lacks {sorted(missing)}")
        return cls(path, RunSettings(**json.loads(state["settings"])), state)

    def save(self, trainer: Trainer, epoch: int) -> None:
        """Replace the checkpoint, ``epoch`` epochs in. If interrupted, the old one stays whole.

        Raises:
            FileExistsError: If another run is writing this folder, or has written it since.
        """
        check_type("trainer", trainer, Trainer)
        check_count("epoch", epoch, minimum=0)
        if self._fits != (layers := _layers(trainer.model), self.settings):
            with torch.device("meta"):
                differing = layers ^ _layers(self.settings.build())
            if differing:
                raise ValueError(
                    f"the settings would rebuild another model, which differs at {min(differing)}; "
                    "save a custom model's state_dict() instead"
                )
            self._fits = (layers, self.settings)
        header = {"version": FORMAT_VERSION, "settings": json.dumps(asdict(self.settings))}
        # Written straight to the file, a full disk would surface as an obscure RuntimeError.
        content = io.BytesIO()
        torch.save({**header, "epoch": int(epoch), **trainer.state_dict()}, content)
        with writing(self.folder):
            if _stamp(self._file) not in (self._stamp, None):
                raise FileExistsError(f"another run has written {self._file}, which is kept")
            for draft in self.folder.glob(DRAFTS):  # Left by a process killed while saving.
                draft.unlink()
            with atomic_write(self._file) as file:
                file.write(content.getbuffer())
            self._stamp = _stamp(self._file)
        self.epoch, self._state = int(epoch), {}

    def restore(self, trainer: Trainer) -> None:
        """Put the saved model, optimiser and loss scaler into ``trainer``."""
        with must_fit(self._file):
            trainer.load_state_dict(self._saved())

    def load_model(self) -> ReIDModel:
        """The saved model, on the CPU, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            model = self.settings.build()
        load_strictly(model, self._saved()["model"], self._file)
        return model.eval()

    def _saved(self) -> dict[str, Any]:
        # Handed over, not kept: an optimiser adopts these tensors and changes them.
        state, self._state = self._state or Run.open(self._file)._state, {}
        return state


@contextmanager
def writing(folder: Path, writes: bool = True) -> Iterator[None]:
    """Keep other processes from writing a run. The system frees the lock if this one is killed."""
    if not writes:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder.resolve() / ".lock", timeout=0, is_singleton=True).acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    with held:
        yield


def _stamp(file: Path) -> tuple[int, ...] | None:
    """What changes whenever a file is replaced."""
    status = file.stat() if file.exists() else None
    return status and (status.st_ino, status.st_mtime_ns)


def _layers(model: ReIDModel) -> set[str]:
    """What shapes a model's output besides its weights."""
    layers = ((name, layer) for name, layer in model.named_modules() if ".metric" not in name)
    return {f"{name}: {type(layer).__name__}({layer.extra_repr()})" for name, layer in layers}
