"""Any file that holds a trained model: a run, exported weights, or AGW's or CAJ's checkpoint."""

import errno
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vireid._utils import StrPath, require, some
from vireid._utils.layers import copy_of, noise
from vireid._utils.precision import autocast_off, full_float32
from vireid.models import ReIDModel, ScRL
from vireid.models.agw import AGW_SIZE, agw_model, agw_state
from vireid.models.inference import inference_copy
from vireid.models.weights import is_safetensors, load_strictly, read_weights, state_in
from vireid.training.migrations import current_checkpoint, current_header, current_training_set
from vireid.training.people import SOME_BENCHMARK, TrainingSet
from vireid.training.settings import BUILDER_ADVICE, Builder, RunSettings

CHECKPOINT = "checkpoint.pt"
SAMPLE_WIDTH = 256  # The most numbers that a sample keeps of each image's embedding.
SAME_NETWORK = 0.9999  # The least cosine between two machines' results, with room to spare.
# Blocks that start as the identity, and heads: a model is whole without trained ones.
OPTIONAL = re.compile(r"(heads|isr|afe|sfp|shape)\.|appearance\.(non_local|stem\.infrared)\.")


@dataclass(frozen=True)
class Stored:
    """A trained model's settings and weights, and what else its file says of it."""

    path: Path
    settings: RunSettings
    weights: dict[str, Tensor]
    classes: int | None
    sample: list[float] | None = None  # See sample_of.
    parts: list[str] | None = None  # Only exported weights leave branches out.
    flip: bool = False
    is_foreign: bool = False  # From AGW's or CAJ's own code.

    @property
    def training_set(self) -> TrainingSet:
        known = self.settings.training_set
        own = known.cohorts[0]._replace(size=self.classes or 0)
        return current_training_set(replace(known, cohorts=[own, *known.cohorts[1:]]))

    def check_builder(self, builder: Builder | None) -> None:
        if self.settings.needs_builder and not builder:
            raise ValueError(f"{self.path} holds its author's own model. {BUILDER_ADVICE}")

    def model(self, builder: Builder | None) -> ReIDModel:
        """Build it, load it strictly, and require the features that it gave when it was saved."""
        if self.is_foreign:
            return agw_model(self.weights, self.path)
        self.check_builder(builder)
        classes = self.classes or 1
        settings = replace(self.settings, identities=list(range(classes)))
        with torch.random.fork_rng(devices=[]):
            model = settings.build(None, builder)
        model = inference_copy(model, self.parts) if self.parts else model
        try:
            load_strictly(model, self.weights, self.path)
            check_sample(model, self.settings.image_size, self.sample, self.path)
        except ValueError as error:
            raise ValueError(f"{error}. {BUILDER_ADVICE}") from None
        return model.eval()


def sample_of(model: ReIDModel, image_size: tuple[int, int]) -> list[float]:
    """Part of what a model makes of fixed noise."""
    device = next(model.parameters(), torch.empty(0)).device
    images = noise(torch.empty(0, dtype=torch.float32, device=device), image_size)
    try:
        with autocast_off(images), full_float32(convolutions_on=device):
            embeddings = model.embed(images, torch.arange(len(images), device=device) > 0)
    except RuntimeError:  # It may call .cuda() in its forward pass.
        if device.type != "cpu" or not torch.cuda.is_available():
            raise
        return sample_of(copy_of(model).cuda(), image_size)
    return embeddings[:, :: -(-embeddings.shape[1] // SAMPLE_WIDTH)].flatten().tolist()


def check_sample(
    model: Any, image_size: tuple[int, int], stored: Sequence[float] | None, source: StrPath
) -> None:
    """Refuse a network that takes the stored weights but computes something else with them."""
    if stored is None:
        return
    found, expected = (torch.tensor(each) for each in (sample_of(model, image_size), stored))
    if found.shape != expected.shape or F.cosine_similarity(found, expected, dim=0) < SAME_NETWORK:
        raise ValueError(
            f"{source}: the weights fit, but the model gives other features than it did when "
            "it was saved, so it is built differently now"
        )


def read_stored(source: StrPath) -> Stored | None:
    """The model in a run's folder or a file, known by its content. None for other weights."""
    path = Path(source) / CHECKPOINT if Path(source).is_dir() else Path(source)
    if not path.is_file():
        return None
    content = read_weights(path)
    if is_safetensors(path):
        with require("safetensors", "export").safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("vireid", "{}"))
        return _exported(path, current_header(path, header), content) if header else None
    if "settings" in content and "version" in content:
        state = current_checkpoint(path, content)
        settings = RunSettings(**state["settings"])
        settings.recipe["finished_epochs"] = state["epoch"]
        average = {k: v for k, v in state.get("average", {}).items() if k != "n_averaged"}
        weights = state_in(average) if average else state["model"]
        return Stored(path, settings, weights, len(settings.identities), state.get("sample"))
    if not any(key.startswith("visible_module.") for key in state_in(content, path)):
        return None
    weights, recipe = agw_state(state_in(content), path), {"dataset": SOME_BENCHMARK}
    model = "agw" if any(".query." in key for key in weights) else "baseline"
    settings = RunSettings([], model, image_size=AGW_SIZE, recipe=recipe)
    return Stored(path, settings, weights, None, is_foreign=True)


def open_stored(source: StrPath) -> Stored:
    """:func:`read_stored`, for a source that must hold a trained model."""
    if stored := read_stored(source):
        return stored
    if Path(source).is_file():
        raise ValueError(f"{source} is no run, exported model, or AGW or CAJ checkpoint")
    absent = Path(source) if Path(source).suffix else Path(source, CHECKPOINT)
    raise FileNotFoundError(errno.ENOENT, "expected a trained model", str(absent))


def _exported(path: Path, header: dict[str, Any], weights: dict[str, Tensor]) -> Stored:
    names = ("image_size", "resample", "value_range", "marks", "builder_options")
    known = {name: header[name] for name in names}
    known |= header["architecture"] or {"needs_builder": True}
    recipe = header["trained_on"] | {"frames": header.get("frames")}
    settings = RunSettings([], **known, recipe=recipe)
    about = (header[name] for name in ("classes", "sample", "parts", "flip"))
    return Stored(path, settings, weights, *about)


def load_trained(model: ReIDModel, source: StrPath) -> list[str]:
    """Start a model from a trained one, to fine-tune it. Return the layers that were left out.

    The two need only share a backbone. Classifiers and a metric loss's weights never load. A stream
    that the source lacks starts as a copy of the appearance stream. What stays new is logged.

    Args:
        model: Gets the weights.
        source: A run's folder or checkpoint, exported weights, or an AGW or CAJ checkpoint.

    Example:
        >>> from vireid.models import CRI
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18")
        >>> Run.create("first", settings).save(Trainer(settings.build()), epoch=1)
        >>> load_trained(CRI(5, "resnet18"), "first")
        ['heads.appearance.classifier']
    """
    stored, size = open_stored(source), getattr(getattr(model, "taps", None), "fixed_size", None)
    if size and size != stored.settings.image_size:
        raise ValueError(
            f"{source} has the image size {stored.settings.image_size}, and this backbone's "
            f"positions are tied to its size, so it cannot be fine-tuned at {size}"
        )
    is_per_class = re.compile(r"heads\.[^.]+\.(classifier|metric)\.").match
    theirs = {_plain_name(key): value for key, value in stored.weights.items()}
    ours = {_plain_name(key): value for key, value in model.state_dict().items()}
    origins = {key: _origin(key, theirs) for key in ours if not is_per_class(key)}
    found = {key: origin for key, origin in origins.items() if origin}
    new = [key for key in origins if key not in found]
    used = set(found.values())
    left_out = [key for key in theirs if key not in used]
    wrong = [key for key, origin in found.items() if theirs[origin].shape != ours[key].shape]
    if wrong := wrong + [key for key in new + left_out if not OPTIONAL.match(key)]:
        raise ValueError(
            f"{source} has another backbone, or another image size where that matters: "
            f"{len(wrong):,} weights do not fit, such as {some(wrong, 3)}"
        )
    for key, origin in found.items():
        ours[key].copy_(theirs[origin])
    if isinstance(model, ScRL) and any(key.startswith("sfp.") for key in new):
        model.sfp.stage.load_state_dict(model.taps.last_stage(model.appearance).state_dict(), False)
    said = [", ".join(_blocks(keys)) or "nothing" for keys in (left_out, new)]
    logging.getLogger("vireid").warning(
        "Loaded %s. Left out: %s. Not in it, besides the new classifiers: %s.", source, *said
    )
    return _blocks(left_out)


def _plain_name(key: str) -> str:
    """One name for a weight, whether its ResNet has non-local blocks and two stems or not."""
    key = re.sub(r"^(appearance\.stages\.\d\.\d+)\.0\.", r"\1.", key)
    key = re.sub(r"^appearance\.stages\.(\d\.\d+)\.1\.", r"appearance.non_local.\1.", key)
    return key.replace("appearance.stem.visible.", "appearance.stem.")


def _origin(key: str, theirs: dict[str, Tensor]) -> str | None:
    """The source's weight for ``key``: its namesake, or else its appearance or visible twin."""
    twin = re.sub(r"^shape\.", "appearance.", key).replace(".stem.infrared.", ".stem.")
    return next((name for name in (key, twin) if name in theirs), None)


def _blocks(keys: list[str]) -> list[str]:
    """The layers that these weights make up."""
    layers = (re.match(r"heads\.\w+\.\w+|appearance\.(stem\.)?\w+|\w+", key) for key in keys)
    return list(dict.fromkeys(layer[0] for layer in layers if layer))
