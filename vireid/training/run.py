"""A run on disk: one folder with one atomic, versioned checkpoint."""

import errno
import io
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch

from vireid._utils import StrPath, check_count, check_type
from vireid._utils.files import atomic_write, has_locks, remove_drafts, stamp_of
from vireid.models import ReIDModel
from vireid.models.weights import load_strictly, read_weights
from vireid.training import stored
from vireid.training.migrations import FORMAT_VERSION, current_checkpoint
from vireid.training.settings import Builder, RunSettings
from vireid.training.trainer import Trainer

BEST = "best.pt"
OUTPUTS = (stored.CHECKPOINT, BEST, "report.json", "tensorboard")


class Run:
    """A training run's folder. Get one from :meth:`create` or :meth:`open`.

    A model of your own needs a ``builder``: a function from the number of training identities to a
    new model. It is never stored, so pass it again to open the run. If it has parameters named
    ``backbone``, ``weights`` or ``image_size``, it gets the recipe's.

    Attributes:
        folder: Where it is.
        settings: Its :class:`RunSettings`.
        epoch: The number of finished epochs.
        best: The highest ``score`` that :meth:`save` has had, or None.

    Example:
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18")
        >>> Run.create("first", settings).save(Trainer(settings.build()), epoch=1)
        >>> run = Run.open("first")
        >>> run.epoch, run.load_model().training
        (1, False)
    """

    def __init__(
        self, file: Path, settings: RunSettings, state: dict[str, Any], builder: Builder | None
    ) -> None:
        self._file, self._state, self._builder = file, state, builder
        self.folder, self.settings = file.parent, settings
        self.epoch: int = state.get("epoch", 0)
        self.best: float | None = state.get("best")
        self._stamp: tuple[int, ...] | None = state.get("stamp")

    @property
    def is_saved(self) -> bool:
        """Whether it was opened from a checkpoint, or has written one."""
        return self._stamp is not None

    @classmethod
    def create(
        cls, folder: StrPath, settings: RunSettings, builder: Builder | None = None
    ) -> "Run":
        """Start a run in a folder that holds none. Nothing is written before :meth:`save`."""
        if taken := [name for name in OUTPUTS if Path(folder, name).exists()]:
            raise FileExistsError(
                f"{folder} already holds {taken[0]}, and a new run never overwrites: "
                "resume it, or choose another folder"
            )
        settings = replace(settings, needs_builder=True) if builder else settings
        return cls(Path(folder, stored.CHECKPOINT), settings, {}, builder)

    @classmethod
    def open(cls, folder: StrPath, builder: Builder | None = None) -> "Run":
        """Read the checkpoint in a run's folder, or a checkpoint file under any name."""
        path = Path(folder) if Path(folder).is_file() else Path(folder) / stored.CHECKPOINT
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "expected a run's checkpoint", str(path))
        state: Any = {"stamp": stamp_of(path)} | current_checkpoint(path, read_weights(path))
        return cls(path, RunSettings(**state["settings"]), state, builder)

    def build(self, weights: StrPath | None = None) -> ReIDModel:
        """A new model, from the settings or the builder.

        Args:
            weights: The backbone's pretrained weights, or a trained model to fine-tune; see
                :func:`load_trained`.
        """
        source = None if weights in (None, "none") else stored.read_stored(weights)
        model = self.settings.build(None if source else weights, self._builder)
        check_type("what the builder returns", model, ReIDModel)
        if source:
            stored.load_trained(model, source.path)
            known = self.settings.sources or list(source.training_set.cohorts)
            self.settings = replace(self.settings, sources=known)  # They are never scored either.
        return model

    def save(self, trainer: Trainer, epoch: int, score: float | None = None) -> None:
        """Replace the checkpoint, ``epoch`` epochs in. If interrupted, the old one stays whole.

        It takes any model. One that the settings do not build opens only with its builder.

        Args:
            trainer: Holds the model and the optimiser.
            epoch: The number of finished epochs.
            score: On validation people. The highest so far is also kept as ``best.pt``.

        Raises:
            FileExistsError: If another run is writing this folder, or has written it since.
        """
        check_type("trainer", trainer, Trainer)
        check_count("epoch", epoch, minimum=0)
        built, told = trainer.model.architecture, self.settings.architecture
        told["model"] = told["model"].replace("caj", "agw")  # CAJ trains AGW's network.
        if built and built != told and not self._builder:
            self.settings = replace(self.settings, **built, wrt=None)
        value = math.nan if score is None else float(score)
        is_best = value > (-math.inf if self.best is None else self.best)
        best = value if is_best else self.best
        settings = json.dumps(asdict(self.settings), default=str)  # A script may add to its recipe.
        state = {"version": FORMAT_VERSION, "settings": settings}
        state |= {"epoch": int(epoch), "best": best, **trainer.state_dict()}
        try:
            state["sample"] = stored.sample_of(trainer.scored, self.settings.image_size)
        except Exception as error:  # Whatever the model does, its epoch must not be lost.
            warnings.warn(f"saved without a sample, as embedding failed: {error}", stacklevel=2)
        # Written straight to the file, a full disk would surface as an obscure RuntimeError.
        torch.save(state, content := io.BytesIO())
        with writing(self.folder):
            if stamp_of(self._file) not in (self._stamp, None):
                raise FileExistsError(f"another run has written {self._file}, which is kept")
            for path in [self.folder / BEST, self._file] if is_best else [self._file]:
                remove_drafts(path)
                with atomic_write(path) as file:
                    file.write(content.getbuffer())
            self._stamp = stamp_of(self._file)
        self.epoch, self.best, self._state = int(epoch), best, {}

    def restore(self, trainer: Trainer) -> None:
        """Put the saved model, optimiser and the rest into a trainer that is set up as before."""
        # Handed over, not kept: an optimiser adopts these tensors and changes them.
        state, self._state = self._state or Run.open(self._file)._state, {}
        load_strictly(trainer.model, state["model"], self._file)
        trainer.load_state_dict(state)
        stored.check_sample(
            trainer.scored, self.settings.image_size, state.get("sample"), self._file
        )

    def load_model(self) -> ReIDModel:
        """The saved model, on the CPU, in evaluation mode."""
        return stored.open_stored(self._file).model(self._builder)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Keep other processes from writing a run. The system frees the lock if this one is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder.resolve() / ".lock", timeout=0, is_singleton=True)
        held = lock.acquire() if has_locks(folder) else nullcontext()
    except filelock.Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    with held:
        yield
