"""A timm model as a backbone. Its layers, layout and preprocessing are asked of the model."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vireid._extras import require
from vireid._files import StrPath
from vireid.models._probe import BATCH, noise
from vireid.models._taps import features_in
from vireid.models.backbone import Backbone
from vireid.models.weights import must_fit, read_state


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


def timm_backbone(name: str, weights: StrPath | None, image_size: tuple[int, int]) -> Backbone:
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
    widths = {each["module"]: each["num_chs"] for each in _feature_info(network)}
    layouts = {step.name: _layout(step, widths.get(step.name)) for step in early}
    layouts[last[-1].name] = _layout(last[-1], network.num_features)
    network.forward = network.forward_features  # The head is never run.
    make = partial(
        Backbone,
        network.train(),
        isr_after=[step.name for step in early],
        example=torch.empty(1, 3, *image_size),
        layout={name: layout for name, layout in layouts.items() if layout},
        mean=config.mean,
        deviation=config.std,
    )
    backbone = _longest_chain(make, [step.name for step in last])
    backbone.taps.name = name
    return backbone


def _pretrained(name: str, image_size: tuple[int, int], weights: StrPath, like: nn.Module) -> Any:
    """Through timm's own loader, which resizes position embeddings.

    It checks the keys only if the weights have the model's classes, so they lose their head first.
    """
    classifiers = timm_config(name).classifier or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    heads, own = tuple(f"{one.partition('.')[0]}." for one in classifiers), like.state_dict()
    state = {k: v for k, v in read_state(weights).items() if k in own or not k.startswith(heads)}
    overlay = {"state_dict": state, "custom_load": False, "num_classes": 0}
    with must_fit(weights):
        try:
            return _factory(name, image_size)(pretrained=True, pretrained_cfg_overlay=overlay)
        except (KeyError, IndexError, AssertionError) as error:  # From timm's renaming of keys.
            raise RuntimeError(f"They are not {name}'s: {error!r}") from error


def _longest_chain(make: Callable[..., Backbone], layers: list[str]) -> Backbone:
    """A shortcut that is added in place breaks a chain without showing in the trace."""
    for start in range(len(layers) - 1):
        with suppress(ValueError):
            return make(last_stage=layers[start:])
    return make(last_stage=layers[-1])


def takes_size(name: str, image_size: tuple[int, int]) -> bool:
    try:
        with torch.random.fork_rng(devices=[]):
            _traced(name.removeprefix("timm/"), image_size)
    except ValueError:
        return False
    return True


def _factory(name: str, image_size: tuple[int, int]) -> Any:
    sized = {"img_size": tuple(image_size)} if timm_config(name).fixed_input_size else {}
    return partial(require("timm", "timm").create_model, name, num_classes=0, **sized)


def _traced(name: str, image_size: tuple[int, int]) -> tuple[Any, list[Step], Any]:
    try:
        network = _factory(name, image_size)().eval()
        return network, *_trace(network, torch.empty(1, 3, *image_size))
    except Exception as error:  # Models refuse a size in every possible way.
        raise ValueError(
            f"backbone {name!r} cannot take image_size {tuple(image_size)} ({error}); "
            f"its own size is {timm_config(name).input_size[1:]}"
        ) from error


@torch.no_grad()
def _trace(network: Any, example: Tensor) -> tuple[list[Step], Any]:
    """Every layer that runs just once, in the order of finishing, and the network's features."""
    steps: list[Step] = []

    def note(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        steps.append(Step(name, inputs[0] if inputs else None, features_in(output)))

    layers = [(name, layer) for name, layer in network.named_modules() if name]
    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in layers]
    result = network.forward_features(noise(example, example.shape[-2:]))
    for hook in hooks:
        hook.remove()
    runs = Counter(step.name for step in steps)
    return [step for step in steps if runs[step.name] == 1], features_in(result)


def _feature_info(network: Any) -> list[dict[str, Any]]:
    return list(getattr(network, "feature_info", None) or ())


def _stages(network: Any, steps: list[Step]) -> tuple[list[Step], bool]:
    """The layers that the model names as its stages (True), or else the blocks in its lists."""
    usable = [s for s in steps if s.output is not None and s.output.ndim > 2]
    usable = [step for step in usable if len(step.output) == BATCH]
    named = [each["module"] for each in _feature_info(network) if each["module"]]
    if len(stages := [step for step in usable if step.name in named]) == len(named) > 1:
        return stages, True
    lists = [step.name.rpartition(".")[0] for step in usable if step.name.split(".")[-1].isdigit()]
    blocks = [step for step in usable if step.name.rpartition(".")[0] in lists]
    outermost = [s for s in blocks if not any(s.name.startswith(f"{o.name}.") for o in blocks)]
    return [step for step in outermost if _is_block(network, step)], False


def _is_block(network: nn.Module, step: Step) -> bool:
    """Not a norm, nor a layer that hands its first input on and works on its others."""
    weights = network.get_submodule(step.name).parameters()
    return step.output is not step.input and any(weight.ndim > 1 for weight in weights)


def _early(stages: list[Step], are_named: bool) -> list[Step]:
    """The paper's stages 1 and 2 of 4, given all but the last. Mere blocks count in quarters."""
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
