"""A timm model as a backbone. Its layers, layout and preprocessing are asked of the model.

Stored models hold a copy of the last stage, so the layers that are chosen here must not change.
"""

import textwrap
from collections import Counter
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import nn

from vireid._utils import StrPath, require
from vireid._utils.layers import PROBE_IMAGES, noise
from vireid.models.backbones.own import probe
from vireid.models.backbones.taps import Taps, features_in
from vireid.models.weights import read_state


class Step(NamedTuple):
    """One call of one layer."""

    name: str
    input: Any
    output: Any


def timm_config(name: str) -> Any:
    """timm's record of a model's pretrained weights and preprocessing."""
    timm = require("timm", "timm")
    name = name.removeprefix("timm/")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # A known model with an unknown tag.
        raise ValueError(f"backbone {name!r}: {error}") from error
    if not timm.is_model(name):
        alike = timm.list_models(f"*{name.split('/')[-1][:6]}*")[:5]
        raise ValueError(
            f"backbone must be a torchvision ResNet or a timm model, got {name!r}"
            + f"; timm has {', '.join(alike)}" * bool(alike)
        )
    return config or timm.models.PretrainedCfg(architecture=name)


def timm_backbone(
    name: str, weights: StrPath | None, image_size: tuple[int, int]
) -> tuple[nn.Module, Taps]:
    """The network, and where it is read. Its head is never run."""
    config, name = timm_config(name), name.removeprefix("timm/")
    network, steps, result = _traced(name, image_size)
    if weights is not None:
        network = _pretrained(name, image_size, weights, network)
    stages, are_named = _stages(network, steps)
    if stages[1:]:
        chains = (_chain(steps, stages[-2:], end) for end in (result, stages[-1].output))
        last = next(filter(None, chains), [stages[-1]])
    elif not (last := [step for step in steps if step.output is result][-1:]):
        raise ValueError(f"the stages of {name!r} cannot be told apart: name them in a Backbone")
    early = _early(stages[:-1], are_named)
    widths = {each["module"]: each["num_chs"] for each in getattr(network, "feature_info", ())}
    layouts = {step.name: _layout(step, widths.get(step.name)) for step in early}
    layouts[last[-1].name] = _layout(last[-1], network.num_features)
    normalisation = tuple(map(float, config.mean)), tuple(map(float, config.std))
    size = tuple(image_size) if config.fixed_input_size else None
    while True:
        isr_after, last_stage = ([step.name for step in part] for part in (early, last))
        taps = Taps(isr_after, last_stage, None, *normalisation, "forward_features", size)
        try:
            probe(network.train(), taps, torch.empty(1, 3, *image_size), layouts)
            return network, taps
        except ValueError:  # A shortcut added in place breaks the chain, and no trace shows it.
            if not (last := last[1:]):
                raise


def _pretrained(name: str, image_size: tuple[int, int], weights: StrPath, like: nn.Module) -> Any:
    """Through timm's own loader, which resizes position embeddings.

    It checks the keys only if the weights have the model's classes, so they lose their head first.
    """
    classifiers = timm_config(name).classifier or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    heads, own = tuple(f"{one.partition('.')[0]}." for one in classifiers), like.state_dict()
    state = {k: v for k, v in read_state(weights).items() if k in own or not k.startswith(heads)}
    overlay = {"state_dict": state, "custom_load": False, "num_classes": 0}
    try:
        return _create(name, image_size, pretrained=True, pretrained_cfg_overlay=overlay)
    except (RuntimeError, KeyError, IndexError, AssertionError) as error:  # timm renames keys.
        cause = textwrap.shorten(str(error), 300)
        if any(key in own and state[key].shape != own[key].shape for key in state if "pos_" in key):
            cause = "Its position table is for another image size, and timm resamples square ones"
        # Not chained, or a traceback would list every key.
        raise ValueError(f"{weights} does not fit {name} at {tuple(image_size)}. {cause}") from None


def takes_size(name: str, image_size: tuple[int, int]) -> bool:
    try:
        with torch.random.fork_rng(devices=[]):
            _traced(name.removeprefix("timm/"), image_size)
    except ValueError:
        return False
    return True


def _create(name: str, image_size: tuple[int, int], **options: Any) -> Any:
    sized = {"img_size": tuple(image_size)} if timm_config(name).fixed_input_size else {}
    return require("timm", "timm").create_model(name, num_classes=0, **sized, **options)


@torch.no_grad()
def _traced(name: str, image_size: tuple[int, int]) -> tuple[Any, list[Step], Any]:
    """A new network, each layer that runs just once in the order of finishing, and its features."""
    steps: list[Step] = []

    def note(path: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        steps.append(Step(path, inputs[0] if inputs else None, features_in(output)))

    try:
        network = _create(name, image_size).eval()
        layers = [(path, layer) for path, layer in network.named_modules() if path]
        hooks = [layer.register_forward_hook(partial(note, path)) for path, layer in layers]
        result = network.forward_features(noise(torch.empty(0), image_size))
    except Exception as error:  # Models refuse a size in every possible way.
        raise ValueError(
            f"backbone {name!r} cannot take image_size {tuple(image_size)} ({error}); "
            f"its own size is {timm_config(name).input_size[1:]}"
        ) from error
    for hook in hooks:
        hook.remove()
    runs = Counter(step.name for step in steps)
    return network, [step for step in steps if runs[step.name] == 1], features_in(result)


def _stages(network: Any, steps: list[Step]) -> tuple[list[Step], bool]:
    """The layers that the model names as its stages (True), or else the blocks in its lists."""
    usable = [s for s in steps if s.output is not None and s.output.ndim > 2]
    usable = [step for step in usable if len(step.output) == PROBE_IMAGES]
    named = [each["module"] for each in getattr(network, "feature_info", ()) if each["module"]]
    if len(stages := [step for step in usable if step.name in named]) == len(named) > 1:
        return stages, True
    lists = [step.name.rpartition(".")[0] for step in usable if step.name.split(".")[-1].isdigit()]
    blocks = [step for step in usable if step.name.rpartition(".")[0] in lists]
    outermost = [s for s in blocks if not any(s.name.startswith(f"{o.name}.") for o in blocks)]
    # Neither a norm, nor a layer that hands its first input on and works on its others.
    changing = [step for step in outermost if step.output is not step.input]
    weights = (network.get_submodule(step.name).parameters() for step in changing)
    return list(compress(changing, (any(one.ndim > 1 for one in own) for own in weights))), False


def _early(stages: list[Step], are_named: bool) -> list[Step]:
    """The layers that ISR follows, given every stage but the last.

    They are the paper's stages 1 and 2 of 4. In a run of equal blocks, as in a transformer, they
    are the blocks a quarter and a half of the way.
    """
    count = len(stages) + 1
    are_blocks = not are_named or len({step.output.shape for step in stages}) <= count // 3
    if count >= 4 and are_blocks:
        return [stages[count // 4 - 1], stages[count // 2 - 1]]
    return stages[-3:][:2]


def _chain(steps: list[Step], stages: list[Step], end: Any) -> list[Step] | None:
    """The outermost layers that feed one another from the last stage but one to ``end``."""
    names = [step.name for step in steps]
    before, last = (names.index(stage.name) for stage in stages)
    chain: list[Step] = []
    for step in reversed(steps[before + 1 :]):
        is_inside = any(step.name.startswith(f"{outer.name}.") for outer in chain)
        if step.output is end and not is_inside and not names[before].startswith(f"{step.name}."):
            chain.insert(0, step)
            end = step.input
    covers = any(f"{names[last]}.".startswith(f"{step.name}.") for step in chain)
    return chain if covers else None


def _layout(step: Step, channels: int | None) -> str | None:
    """The layout that puts the declared channels where they are, if only one does."""
    options = ("BCHW", "BHWC") if step.output.ndim == 4 else ("BNC", "BCN")
    fitting = [one for one in options if step.output.shape[one.index("C")] == channels]
    return fitting[0] if len(fitting) == 1 or fitting == ["BNC", "BCN"] else None
