"""Starting or resuming a run: what may change, whom it trains on, and what is checked first."""

import math
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from vireid._checks import check_count
from vireid._distributed import current_world
from vireid._files import StrPath
from vireid.data import Dataset, read_dataset
from vireid.data._split import DEFAULT_TEST_FRACTION
from vireid.data._tree import some
from vireid.data.dataset import resplit
from vireid.training.run import CHECKPOINT, Run, RunSettings, writing

Recipe = dict[str, Any]
PLACES = ("root", "shapes")
FREE_ON_RESUME = (*PLACES, "epochs", "compile", "cache_gb")
LEAST = {"epochs": 1, "steps_per_epoch": 1, "identities": 2, "warmup": 0, "seed": 0}


@contextmanager
def start_run(
    folder: StrPath | None,
    given: Mapping[str, Any],
    defaults: Callable[[Recipe], Recipe] = dict,
    *,
    resume: bool = False,
) -> Iterator[tuple[Run, Dataset]]:
    """Claim a run's folder, settle its recipe, and read and check its dataset.

    A resumed run keeps its recipe and its people. Only ``epochs``, ``root``, ``shapes``,
    ``compile`` and ``cache_gb`` may change. Until the block ends, no other process can write the
    run. The dataset's ``test`` is empty if the recipe asks for no score.

    Args:
        folder: By default a new one in ``runs/``.
        given: What the user chose, in JSON types; None stands for no choice. ``dataset``, ``root``,
            ``shapes``, ``split`` and ``test_fraction`` go to :func:`~vireid.data.read_dataset`, and
            the names of :class:`RunSettings` go there. All is kept as ``run.settings.recipe``.
        defaults: Gives the other values from those chosen. A default ``warmup`` that would take
            over half the run is shortened.
        resume: Go on with the run in ``folder``, or start one there if ``dataset`` is given.

    Example:
        >>> given = {"dataset": "synthetic", "model": "cri", "backbone": "resnet18"}
        >>> with start_run("run", given) as (run, dataset):
        ...     run.save(Trainer(run.settings.build()), epoch=1)
        >>> with start_run("run", {"model": "scrl"}, resume=True):
        ...     pass
        Traceback (most recent call last):
        ValueError: the run has model cri, so it cannot resume with scrl
    """
    world = current_world()
    if folder is None and (resume or world.size > 1):
        raise ValueError("resuming, or training in several processes, needs the run's folder")
    chosen = {name: value for name, value in given.items() if value is not None}
    chosen |= {n: str(Path(chosen[n]).expanduser().absolute()) for n in chosen.keys() & PLACES}
    if not 0 <= chosen.get("cache_gb", 0) < math.inf:
        raise ValueError(f"cache_gb must be a number of at least 0, got {chosen['cache_gb']}")
    home = Path(folder or _new_folder(defaults(chosen) | chosen)).expanduser().absolute()
    with ExitStack() as held:
        if resume and (home / CHECKPOINT).exists():
            held.enter_context(writing(home, world.rank == 0))
            run, dataset = _resumed(Run.open(home), chosen, defaults)
        elif resume and "dataset" not in chosen:
            raise FileNotFoundError(
                f"{home} holds no run to resume; to start one, name its dataset"
            )
        else:
            recipe = _fitted(defaults(chosen) | chosen, chosen)
            dataset = _read(recipe)
            recipe["test_fraction"] = dataset.settings.get("test_fraction")
            settings = _settings(recipe, dataset)
            held.enter_context(writing(home, world.rank == 0))
            run = Run.create(home, settings)
        run.settings.recipe["processes"] = world.size
        yield run, _checked(dataset, run.settings)


def _new_folder(recipe: Recipe) -> Path:
    words = [recipe[name] for name in ("dataset", "model") if name in recipe]
    return Path("runs", "-".join([*words, time.strftime("%Y%m%d-%H%M%S"), uuid.uuid4().hex[:6]]))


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
        warnings.warn(f"warmup is shortened to {recipe['warmup']}, to fit the run", stacklevel=4)
    if recipe["warmup"] > end:
        raise ValueError(
            f"warmup must be at most {end}, where the run ends or its rate falls, "
            f"or the full rate is never reached; got {recipe['warmup']}"
        )
    return recipe


def _read(recipe: Recipe) -> Dataset:
    options = {name: recipe.get(name) for name in (*PLACES, "split", "test_fraction")}
    return read_dataset(recipe.get("dataset", "synthetic"), **options)


def _settings(recipe: Recipe, dataset: Dataset) -> RunSettings:
    if not dataset.train:
        raise ValueError(f"{dataset.root} has no pictures to train on, with {dataset.settings}")
    # A recipe's "identities" counts those of a batch.
    names = {field.name for field in fields(RunSettings)} - {"identities"}
    options = {name: recipe[name] for name in names if recipe.get(name) is not None}
    return RunSettings.of(dataset, recipe=recipe, **options)


def _resumed(run: Run, chosen: Recipe, defaults: Callable[[Recipe], Recipe]) -> tuple[Run, Dataset]:
    old = run.settings
    version_1 = {"test_fraction": DEFAULT_TEST_FRACTION, "began_as_version_1": True}
    recipe = (
        defaults(old.recipe) | old.recipe | (version_1 if old.training_set.is_version_1 else {})
    )
    for name in sorted(chosen.keys() - FREE_ON_RESUME):
        if chosen[name] != (stored := recipe.get(name)):
            raise ValueError(
                f"the run has {name} {stored}, so it cannot resume with {chosen[name]}"
            )
    if run.epoch < chosen.get("epochs", 0) < recipe.get("epochs", 0):
        _fitted(recipe | chosen, recipe)  # Cut short, it may no longer finish warming up.
    recipe |= chosen
    if recipe.get("epochs", run.epoch) < run.epoch:
        raise ValueError(f"epochs is {recipe['epochs']}, but the run has finished {run.epoch}")
    if recipe.get("dataset") == "folder" and recipe.get("test_fraction") is not None:
        # Its people are those that it has been learning, however the folder would split today.
        dataset = resplit(_read(recipe | {"test_fraction": 1}), set(old.identities), {})
    else:
        dataset = _read(recipe)
    people = {record.identity for record in dataset.train}
    if changed := sorted(map(str, people ^ set(old.identities))):
        raise ValueError(f"the training people of {dataset.root} have changed: {some(changed)}")
    if not all(old.training_set.recognise(dataset.train)):
        raise ValueError(f"{dataset.root} has the run's names, but none of its pictures")
    marks = {*old.marks, *RunSettings.of(dataset).marks}
    run.settings = replace(old, recipe=recipe, marks=sorted(marks))
    return run, dataset


def _checked(dataset: Dataset, settings: RunSettings) -> Dataset:
    """What would fail after training fails now."""
    if settings.model == "scrl" and (bare := [r for r in dataset.train if not r.shape_paths]):
        raise ValueError(
            f"ScRL trains with shape maps, and {bare[0].paths[0]} has none; "
            "make them with make_shapes.py, and give their folder as shapes"
        )
    fraction = settings.recipe.get("test_fraction")
    if fraction == 0 or (fraction is None and not dataset.test):
        return replace(dataset, test=[])
    dataset.protocol()
    dataset = replace(dataset, stated=fraction is None)  # So it is scored as evaluation scores it.
    trained = settings.training_set.recognise(dataset.test)
    if leaked := sorted({r.identity for r, on in zip(dataset.test, trained, strict=True) if on}):
        raise ValueError(
            f"{dataset.root}: the test people {some(leaked)} have pictures that are also in the "
            "training set, under another name"
        )
    return dataset
