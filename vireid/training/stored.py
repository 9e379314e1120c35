"""Any file that holds a trained model: a run, exported weights, or AGW's or CAJ's checkpoint."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vireid._extras import require
from vireid._files import StrPath, check_version
from vireid.data._tree import some
from vireid.data.training_set import SOME_BENCHMARK
from vireid.models import ReIDModel, ScRL
from vireid.models.agw import AGW_SIZE, agw_model, agw_state, is_agw
from vireid.models.inference import inference_copy
from vireid.models.weights import is_safetensors, load_strictly, read_weights
from vireid.training._likeness import check_sample
from vireid.training.run import CHECKPOINT, check_builder, read_checkpoint
from vireid.training.settings import Builder, RunSettings

EXPORT_FORMAT_VERSION = 2
# Blocks that start as the identity, and heads: a model is whole without trained ones.
OPTIONAL = re.compile(r"(heads|isr|afe|sfp|shape)\.|appearance\.(non_local|stem\.infrared)\.")


@dataclass(frozen=True)
class Stored:
    """A trained model's settings and weights, and for exported ones their header."""

    path: Path
    settings: RunSettings
    weights: dict[str, Tensor]
    sample: list[float] | None = None
    header: dict[str, Any] | None = None

    @property
    def is_foreign(self) -> bool:
        return self.settings.recipe.get("dataset") == SOME_BENCHMARK and not self.header

    def model(self, builder: Builder | None) -> ReIDModel:
        check_builder(self.path, self.settings, builder)
        if self.is_foreign:
            return agw_model(self.weights, self.path)
        classes = (self.header or {}).get("classes") or len(self.settings.identities) or 1
        with torch.random.fork_rng(devices=[]):
            stock = replace(self.settings, identities=list(range(classes)))
            model = builder(classes) if builder else stock.build()
        model = inference_copy(model, self.header["parts"]) if self.header else model
        load_strictly(model, self.weights, self.path)
        check_sample(model, self.settings.image_size, self.sample, self.path)
        return model.eval()


def read_stored(source: StrPath) -> Stored | None:
    """The model in a run's folder or a file, known by its content. None for other weights."""
    path = Path(source) / CHECKPOINT if Path(source).is_dir() else Path(source)
    if not path.is_file():
        return None
    content = read_weights(path)
    if is_safetensors(path):
        with require("safetensors", "export").safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("vireid", "{}"))
        return _exported(path, header, content) if header else None
    if "settings" in content and "version" in content:
        settings = read_checkpoint(path, content)
        settings.recipe["finished_epochs"] = content["epoch"]
        return Stored(path, settings, content["model"], content.get("sample"))
    if not is_agw(content):
        return None
    weights, recipe = agw_state(content, path), {"dataset": SOME_BENCHMARK}
    model = "agw" if any(".query." in key for key in weights) else "baseline"
    return Stored(path, RunSettings([], model, image_size=AGW_SIZE, recipe=recipe), weights)


def _exported(path: Path, header: dict[str, Any], weights: dict[str, Tensor]) -> Stored:
    check_version(path, header.get("version"), EXPORT_FORMAT_VERSION)
    settings = RunSettings(
        [],
        **header["architecture"] or {"needs_builder": True},
        image_size=header["image_size"],
        resample=header["resample"],
        recipe=header["trained_on"] or {},
        marks=header.get("marks", []),
    )
    return Stored(path, settings, weights, header.get("sample"), header)


def load_trained(model: ReIDModel, source: StrPath) -> list[str]:
    """Start a model from a trained one, to fine-tune it on new people.

    The two need only share a backbone. Classifiers and a metric loss's weights never load. A stream
    that the source lacks starts as a copy of the appearance stream, and other blocks stay new. What
    was left out, and what stays new, is logged.

    Args:
        model: Gets the weights.
        source: A run's folder or checkpoint, exported weights, or an AGW or CAJ checkpoint.

    Returns:
        The source's layers that were left out.

    Example:
        >>> from vireid.models import CRI
        >>> settings = RunSettings(["ann", "bob"], "cri", "resnet18")
        >>> Run.create("first", settings).save(Trainer(settings.build()), epoch=1)
        >>> load_trained(CRI(5, "resnet18"), "first")
        ['heads.appearance.classifier']
    """
    if (stored := read_stored(source)) is None:
        raise ValueError(f"{source} is no run, exported model, or AGW or CAJ checkpoint")
    is_per_class = re.compile(r"heads\.[^.]+\.(classifier|metric)\.").match
    theirs = {_plain_name(key): value for key, value in stored.weights.items()}
    ours = {_plain_name(key): value for key, value in model.state_dict().items()}
    origins = {key: _origin(key, theirs) for key in ours if not is_per_class(key)}
    found = {key: origin for key, origin in origins.items() if origin}
    new = [key for key in origins if key not in found]
    left_out = [key for key in theirs if key not in set(found.values())]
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
    twin = re.sub(r"^shape\.", "appearance.", key).replace(".stem.infrared.", ".stem.")
    return next((name for name in (key, twin) if name in theirs), None)


def _blocks(keys: list[str]) -> list[str]:
    """The layers that these weights make up."""
    layers = (re.match(r"heads\.\w+\.\w+|appearance\.(stem\.)?\w+|\w+", key) for key in keys)
    return list(dict.fromkeys(layer[0] for layer in layers if layer))
