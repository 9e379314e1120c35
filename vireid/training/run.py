"""A run on disk: one folder with one atomic, versioned checkpoint."""

import errno
import io
import json
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vireid._checks import check_choice
from vireid._files import StrPath, atomic_write, check_version
from vireid.losses import WRTLoss
from vireid.models import ABLATIONS, CRI, Baseline, ReIDModel, ScRL
from vireid.models.weights import load_strictly, read_weights
from vireid.training.trainer import Trainer

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint.pt"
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

    def __post_init__(self) -> None:
        check_choice("model", self.model, MODELS)
        ablations = ABLATIONS if self.model == "scrl" else ()
        check_choice(f"ablation, for {self.model},", self.ablation, (None, *ablations))
        forms = ("paper",) if self.model == "cri" else ("paper", "agw")
        check_choice(f"wrt, for {self.model},", self.wrt, forms)
        object.__setattr__(self, "image_size", tuple(self.image_size))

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

    def __init__(self, folder: Path, settings: RunSettings, state: dict[str, Any]) -> None:
        self.folder, self.settings, self._state = folder, settings, state
        self.epoch: int = state.get("epoch", 0)

    @classmethod
    def create(cls, folder: StrPath, settings: RunSettings) -> "Run":
        """Start a run in a new or empty folder. Nothing is written before :meth:`save`."""
        folder = Path(folder)
        if folder.exists() and set(folder.iterdir()) - set(folder.glob(DRAFTS)):
            raise FileExistsError(
                f"{folder} is not empty, and a new run never overwrites: "
                "resume it, or choose another folder"
            )
        return cls(folder, settings, {})

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        """Read a run's checkpoint."""
        path = Path(folder) / CHECKPOINT
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "expected a run's checkpoint", str(path))
        state = read_weights(path)
        check_version(path, state.get("version"), FORMAT_VERSION)
        if missing := {"settings", "epoch", "model", "optimizer", "scaler"} - set(state):
            raise ValueError(f"{path} is not a whole checkpoint: it lacks {sorted(missing)}")
        return cls(Path(folder), RunSettings(**json.loads(state["settings"])), state)

    def save(self, trainer: Trainer, epoch: int) -> None:
        """Replace the checkpoint, ``epoch`` epochs in. If interrupted, the old one stays whole."""
        for draft in self.folder.glob(DRAFTS):  # Left by a process that was killed while saving.
            draft.unlink()
        header = {"version": FORMAT_VERSION, "settings": json.dumps(asdict(self.settings))}
        # Written straight to the file, a full disk would surface as an obscure RuntimeError.
        content = io.BytesIO()
        torch.save({**header, "epoch": epoch, **trainer.state_dict()}, content)
        with atomic_write(self.folder / CHECKPOINT) as file:
            file.write(content.getbuffer())
        self.epoch, self._state = epoch, {}

    def restore(self, trainer: Trainer) -> None:
        """Put the saved model, optimiser and loss scaler into ``trainer``."""
        state = self._saved()
        load_strictly(trainer.model, state["model"], self.folder / CHECKPOINT)
        trainer.load_state_dict(state)

    def load_model(self) -> ReIDModel:
        """The saved model, on the CPU, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            model = self.settings.build()
        load_strictly(model, self._saved()["model"], self.folder / CHECKPOINT)
        return model.eval()

    def _saved(self) -> dict[str, Any]:
        # Handed over, not kept: an optimiser adopts these tensors and changes them.
        state, self._state = self._state or Run.open(self.folder)._state, {}
        return state
