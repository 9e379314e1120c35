"""Settling a run's recipe from the user's choices, the defaults and what a stored run had."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vireid._utils import check_count
from vireid.models import backbone_defaults
from vireid.training.run import Run
from vireid.training.settings import RunSettings

Recipe = dict[str, Any]
Defaults = Callable[[Recipe], Recipe]
PLACES = ("root", "shapes")
FREE_ON_RESUME = (*PLACES, "epochs", "compile", "cache_gb", "same_people")
DESCRIBE_THE_MODEL = ("backbone", "ablation", "wrt")
LEAST = {"epochs": 1, "steps_per_epoch": 1, "identities": 2, "warmup": 0, "seed": 0}


def choices(given: Mapping[str, Any]) -> Recipe:
    """What the user chose, with paths that outlive a change of directory."""
    chosen = {name: value for name, value in given.items() if value is not None}
    is_file = chosen.get("weights", "none") != "none" and Path(chosen["weights"]).exists()
    for name in chosen.keys() & {*PLACES, *["weights"] * is_file}:
        chosen[name] = str(Path(chosen[name]).expanduser().absolute())
    if not 0 <= chosen.get("cache_gb", 0) < math.inf:
        raise ValueError(f"cache_gb must be a number of at least 0, got {chosen['cache_gb']}")
    return chosen


def new_recipe(
    chosen: Recipe, defaults: Defaults, source: RunSettings | None, has_builder: bool
) -> Recipe:
    """``source`` is the model that is fine-tuned, if there is one."""
    if has_builder and (described := [name for name in DESCRIBE_THE_MODEL if name in chosen]):
        raise ValueError(f"the builder makes the model, so leave out {described[0]}")
    chosen = _inherited(source, chosen) if source else chosen
    recipe: Recipe = {"weights": "none"} | defaults(chosen) | chosen
    if not has_builder and not source:
        size = None if "image_size" in chosen else recipe.get("image_size")
        own = backbone_defaults(recipe.get("backbone", "resnet50"), chosen.get("weights"), size)
        name = own["backbone"]
        recipe |= own | chosen | {"backbone": name}
        if recipe["weights"] is None:
            raise ValueError(f"{name} has no weights on the hub: give weights, or 'none'")
    return _fitted(recipe, chosen)


def resumed_recipe(run: Run, chosen: Recipe, defaults: Defaults) -> Recipe:
    """The run's own recipe, with the few changes that are allowed."""
    old = run.settings
    recipe = defaults(old.recipe) | old.recipe
    had = recipe | {name: getattr(old, name) for name in (*DESCRIBE_THE_MODEL, "resample")}
    for name in sorted(chosen.keys() - FREE_ON_RESUME):
        if not _agrees(name, given := chosen[name], stored := had.get(name)):
            raise ValueError(f"the run has {name} {stored}, so it cannot resume with {given}")
    if run.epoch < chosen.get("epochs", 0) < recipe.get("epochs", 0):
        _fitted(recipe | chosen, recipe)  # Cut short, it may no longer finish warming up.
    recipe |= {name: chosen[name] for name in chosen.keys() & FREE_ON_RESUME}
    if recipe.get("epochs", run.epoch) < run.epoch:
        raise ValueError(f"epochs is {recipe['epochs']}, but the run has finished {run.epoch}")
    return recipe


def _inherited(source: RunSettings, chosen: Recipe) -> Recipe:
    """The choices, filled in from the model that is fine-tuned."""
    taken: Recipe = {"model": source.model, "resample": source.resample}
    taken |= {"image_size": list(source.image_size), "value_range": source.value_range}
    if chosen.get("model", source.model) == source.model:
        taken["ablation"] = source.ablation
    # A timm model's tag decides its normalisation, so a short name means the source's.
    keeps_backbone = _agrees("backbone", chosen.get("backbone", source.backbone), source.backbone)
    return taken | chosen | ({"backbone": source.backbone} if keeps_backbone else {})


def _fitted(recipe: Recipe, chosen: Recipe) -> Recipe:
    """The recipe, with a warm-up that ends before the rate falls or the run does."""
    for name, least in LEAST.items():
        if recipe.get(name) is not None:
            check_count(name, recipe[name], least)
    for milestone in recipe.get("milestones") or ():
        check_count("each of milestones", milestone)
    if not (recipe.get("warmup") and recipe.get("epochs")):
        return recipe
    end = min([recipe["epochs"], *(recipe.get("milestones") or ())])
    if "warmup" not in chosen and 2 * recipe["warmup"] > end:
        recipe = recipe | {"warmup": -(-end // 4)}
        logging.getLogger("vireid").warning("warmup is shortened to %s, to fit", recipe["warmup"])
    if recipe["warmup"] > end:
        raise ValueError(
            f"warmup must be at most {end}, where the run ends or its rate falls, "
            f"or the full rate is never reached; got {recipe['warmup']}"
        )
    return recipe


def _agrees(name: str, given: Any, stored: Any) -> bool:
    if name == "backbone":  # It is stored under its full name.
        return given.removeprefix("timm/") in (stored, stored.partition(".")[0])
    if name == "weights" and stored:  # One of the two may be a relative path.
        return Path(given).absolute() == Path(stored).absolute()
    return given == stored


def rate_factor(epoch: int, warmup: int = 10, milestones: Sequence[int] = (40, 60)) -> float:
    """The learning rates' multiplier: a linear warm-up, then a tenth at each milestone.

    Args:
        epoch: Zero-based.
        warmup: Epochs of warm-up; epoch ``e`` gets ``(e + 1) / warmup``.
        milestones: The first epoch of each lower rate. The defaults are ScRL's.

    Example:
        >>> [round(rate_factor(epoch), 2) for epoch in (0, 9, 39, 40, 60)]
        [0.1, 1.0, 1.0, 0.1, 0.01]
    """
    check_count("epoch", epoch, minimum=0)
    check_count("warmup", warmup, minimum=0)
    passed = sum(epoch >= milestone for milestone in milestones)
    return min(1.0, (epoch + 1) / max(1, warmup)) * 0.1**passed
