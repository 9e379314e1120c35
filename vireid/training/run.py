"""A run on disk: one folder with one atomic, versioned checkpoint."""

import errno
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch

from vireid._checks import check_count, check_type
from vireid._files import StrPath, atomic_write, check_version, stamp_of
from vireid.models import ReIDModel
from vireid.models._resnet import RESNETS
from vireid.models.weights import load_strictly, must_fit, read_weights
from vireid.training._likeness import check_sample, layers_of, losses_of, sample_of
from vireid.training.settings import Builder, RunSettings
from vireid.training.trainer import Trainer

FORMAT_VERSION = 2
CHECKPOINT, BEST = "checkpoint.pt", "best.pt"
OUTPUTS = (CHECKPOINT, BEST, "report.json", "tensorboard")


class Run:
    """A training run's folder. Get one from :meth:`create` or :meth:`open`.

    A model of your own needs a ``builder``: a function from the number of training identities to a
    new model. It is never stored, so pass it again to open the run.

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
        self._fits: tuple[object, ...] = ()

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
        return cls(Path(folder, CHECKPOINT), settings, {}, builder)

    @classmethod
    def open(cls, folder: StrPath, builder: Builder | None = None) -> "Run":
        """Read the checkpoint in a run's folder, or a checkpoint file under any name."""
        path = Path(folder) if Path(folder).is_file() else Path(folder) / CHECKPOINT
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "expected a run's checkpoint", str(path))
        state = {"stamp": stamp_of(path)} | read_weights(path)
        return cls(path, read_checkpoint(path, state), state, builder)

    def build(self, weights: StrPath | None = None) -> ReIDModel:
        """A new model, from the settings or the builder.

        Args:
            weights: The backbone's pretrained weights, or a trained model to fine-tune; see
                :func:`load_trained`.
        """
        from vireid.training.stored import load_trained, read_stored

        check_builder(self._file, self.settings, self._builder)
        if weights is not None and (self._builder or read_stored(weights)):
            load_trained(model := self.build(), weights)
            return model
        if self._builder is None:
            return self.settings.build(weights)
        model = self._builder(len(self.settings.identities))
        check_type("what the builder returns", model, ReIDModel)
        return model

    def save(self, trainer: Trainer, epoch: int, score: float | None = None) -> None:
        """Replace the checkpoint, ``epoch`` epochs in. If interrupted, the old one stays whole.

        Args:
            trainer: Holds the model and the optimiser.
            epoch: The number of finished epochs.
            score: On validation people. The highest so far is also kept as ``best.pt``.

        Raises:
            FileExistsError: If another run is writing this folder, or has written it since.
        """
        check_type("trainer", trainer, Trainer)
        check_count("epoch", epoch, minimum=0)
        self._check_rebuilds(trainer.model)
        is_best = score is not None and (self.best is None or score > self.best)
        best = float(score) if is_best and score is not None else self.best
        state = {"version": FORMAT_VERSION, "settings": json.dumps(asdict(self.settings))}
        state |= {"epoch": int(epoch), "best": best, **trainer.state_dict()}
        if self.settings.needs_builder or self.settings.backbone not in RESNETS:
            state["sample"] = sample_of(trainer.model, self.settings.image_size)
        content = _serialised(state)
        with writing(self.folder):
            if stamp_of(self._file) not in (self._stamp, None):
                raise FileExistsError(f"another run has written {self._file}, which is kept")
            for path in [self.folder / BEST] * is_best + [self._file]:
                for draft in self.folder.glob(f".{path.name}.*.partial"):  # Left by a killed run.
                    draft.unlink()
                with atomic_write(path) as file:
                    file.write(content)
            self._stamp = stamp_of(self._file)
        self.epoch, self.best, self._state = int(epoch), best, {}

    def restore(self, trainer: Trainer) -> None:
        """Put the saved model, optimiser and the rest into a trainer that is set up as before."""
        state = self._saved()
        with must_fit(self._file):
            trainer.load_state_dict(state)
        check_sample(trainer.model, self.settings.image_size, state.get("sample"), self._file)

    def load_model(self) -> ReIDModel:
        """The saved model, on the CPU, in evaluation mode."""
        with torch.random.fork_rng(devices=[]):
            model, state = self.build(), self._saved()
        load_strictly(model, state["model"], self._file)
        check_sample(model, self.settings.image_size, state.get("sample"), self._file)
        return model.eval()

    def _saved(self) -> dict[str, Any]:
        # Handed over, not kept: an optimiser adopts these tensors and changes them.
        state, self._state = self._state or Run.open(self._file)._state, {}
        return state

    def _check_rebuilds(self, model: ReIDModel) -> None:
        if self._fits == (known := layers_of(model) | losses_of(model), self.settings):
            return
        with torch.random.fork_rng(devices=[]), torch.device(self.settings.cheapest_device):
            rebuilt = self.build()
        if differing := known ^ (layers_of(rebuilt) | losses_of(rebuilt)):
            raise ValueError(
                f"the run would reopen as another model, which differs at {min(differing)}; "
                "give Run.create the builder that makes this one"
            )
        self._fits = (known, self.settings)


def read_checkpoint(path: Path, state: dict[str, Any]) -> RunSettings:
    check_version(path, state.get("version"), FORMAT_VERSION)
    if missing := {"settings", "epoch", "model", "optimizer", "scaler"} - set(state):
        raise ValueError(f"{path} is not a whole checkpoint: it lacks {sorted(missing)}")
    return RunSettings(**json.loads(state["settings"]))


def check_builder(path: Path, settings: RunSettings, builder: Builder | None) -> None:
    if settings.needs_builder and builder is None:
        raise ValueError(
            f"{path} holds its author's own model, and a file never names code to run: "
            "pass the function that builds it as builder (--builder)"
        )
    if builder is not None and not settings.needs_builder:
        raise ValueError(f"{path} holds one of the library's own models, so leave out the builder")


def _serialised(state: dict[str, Any]) -> bytes:
    # Written straight to the file, a full disk would surface as an obscure RuntimeError.
    torch.save(state, content := io.BytesIO())
    content.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(content):
        raise TypeError(
            f"the trainer's state holds {', '.join(unsafe)}, which could not be read back without "
            "running code; keep tensors and plain Python values in the optimiser and scheduler"
        )
    return content.getvalue()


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
