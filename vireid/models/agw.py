"""Checkpoints from the AGW and CAJ code base."""

import re

import torch
from torch import Tensor

from vireid._utils import StrPath
from vireid.models.baseline import Baseline
from vireid.models.weights import load_strictly, read_state

AGW_SIZE = (288, 144)

# Each of their three wrappers stores a whole ResNet, of which these parts never run.
UNUSED = re.compile(r"(visible_module\.visible|thermal_module\.thermal)\.(layer|fc)|"
                    r"base_resnet\.base\.(conv1|bn1|fc)")  # fmt: skip
NON_LOCAL_LAYERS = {"theta": "query", "phi": "key", "g.0": "value", "W.0": "project", "W.1": "norm"}
# The blocks of each stage that a non-local block follows.
NON_LOCAL_AFTER = {2: (2, 3), 3: (3, 4, 5)}


def load_agw(path: StrPath, *, gem: bool | None = None) -> Baseline:
    """An AGW or CAJ checkpoint (``*_best.t``), as a :class:`Baseline` in evaluation mode.

    No pickled code is run. These networks expect 288×144 images, resized with Lanczos.

    Args:
        path: The checkpoint.
        gem: Whether it was trained with GeM, which the file does not record. By default a network
            with non-local blocks has GeM and one without has average pooling, as their ``agw``
            and ``base`` methods do.

    Example:
        >>> load_agw("sysu_agw_best.t")
        Traceback (most recent call last):
        FileNotFoundError: [Errno 2] expected a file of weights, found none: 'sysu_agw_best.t'
    """
    return agw_model(agw_state(read_state(path), path), path, gem)


def agw_state(theirs: dict[str, Tensor], path: StrPath) -> dict[str, Tensor]:
    """Their weights under our names."""
    if "classifier.weight" not in theirs:
        raise ValueError(f"{path}: expected an AGW or CAJ checkpoint, got keys {list(theirs)[:5]}")
    prefixes = _prefixes(non_local=any(key.startswith("NL_") for key in theirs))
    state = {}
    for key, value in theirs.items():
        if not UNUSED.match(key):
            prefix = max((p for p in prefixes if key.startswith(f"{p}.")), key=len, default="")
            state[prefixes.get(prefix, "") + key.removeprefix(prefix)] = value
    return state


def agw_model(state: dict[str, Tensor], path: StrPath, gem: bool | None = None) -> Baseline:
    classes = len(state["heads.appearance.classifier.weight"])
    non_local = any(".query." in key for key in state)
    with torch.random.fork_rng(devices=[]):
        model = Baseline(classes, non_local=non_local, gem=non_local if gem is None else gem)
    load_strictly(model, state, path)
    return model.eval()


def _prefixes(non_local: bool) -> dict[str, str]:
    """Their module names and ours."""
    prefixes = {
        "visible_module.visible": "appearance.stem.visible",
        "thermal_module.thermal": "appearance.stem.infrared",
        "bottleneck": "heads.appearance.neck",
        "classifier": "heads.appearance.classifier",
    }
    prefixes |= {f"base_resnet.base.layer{n}": f"appearance.stages.{n - 1}" for n in (1, 2, 3, 4)}
    for stage, blocks in NON_LOCAL_AFTER.items() if non_local else ():
        for number, block in enumerate(blocks):
            theirs, ours = f"NL_{stage}.{number}", f"appearance.stages.{stage - 1}.{block}"
            prefixes[f"base_resnet.base.layer{stage}.{block}"] = f"{ours}.0"
            prefixes |= {f"{theirs}.{a}": f"{ours}.1.{b}" for a, b in NON_LOCAL_LAYERS.items()}
    return prefixes
