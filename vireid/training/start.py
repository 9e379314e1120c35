"""Starting or resuming a run: its folder, its recipe, whom it trains on, and what is checked."""

import inspect
import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

from vireid._utils import StrPath, check_count, some
from vireid._utils.distributed import current_world
from vireid.data import Dataset, read_dataset
from vireid.data.datasets.own import name_digest
from vireid.data.datasets.records import Label, hold_out, paired_people, resplit
from vireid.models import backbone_defaults
from vireid.training.people import Cohort, TrainingSet
from vireid.training.run import Run, writing
from vireid.training.settings import Builder, RunSettings
from vireid.training.stored import CHECKPOINT, read_stored

Choices = dict[str, Any]
Defaults = Callable[[Choices], Choices]
PLACES = ("root", "shapes")
FREE_ON_RESUME = (*PLACES, "epochs", "compile", "cache_gb", "precision", "same_people")
DESCRIBE_THE_MODEL = ("backbone", "ablation", "wrt")
LEAST = {"epochs": 1, "steps_per_epoch": 1, "identities": 2, "warmup": 0, "seed": 0}


@contextmanager
def start_run(
    folder: StrPath | None,
    given: Mapping[str, Any],
    defaults: Defaults = dict,
    *,
    resume: bool = False,
    builder: Builder | None = None,
) -> Iterator[tuple[Run, Dataset]]:
    """Claim a run's folder, settle its recipe, and read and check its dataset.

    A resumed run keeps its people, and its recipe as far as :doc:`/training` says. Until the block
    ends, no other process can write it. The dataset's ``test`` is empty if no score is asked for.

    Args:
        folder: By default a new one in ``runs/``.
        given: What the user chose, in JSON types; None stands for no choice. ``dataset``, ``root``,
            ``shapes``, ``split`` and ``test_fraction`` go to :func:`~vireid.data.read_dataset`, and
            the names of :class:`RunSettings` go there. All is kept as ``run.settings.recipe``.
            ``val_fraction`` moves that share of the training people to the dataset's ``val``.
            ``weights`` come with the ``backbone``; if they are a trained model, so do its kind and
            preprocessing. ``same_people`` is as for :class:`~vireid.embedding.Embedder`.
            ``dataset`` may also be a :class:`~vireid.data.Dataset`.
        defaults: Gives the other values from those chosen. A default ``warmup`` that would take
            over half the run is shortened.
        resume: Go on with the run in ``folder``, or start one there if ``dataset`` is given.
        builder: Builds a model of your own; see :class:`Run`.

    Example:
        >>> given = {"dataset": "synthetic", "model": "cri", "backbone": "resnet18"}
        >>> with start_run("run", given) as (run, dataset):
        ...     run.save(Trainer(run.settings.build()), epoch=1)
    """
    world = current_world()
    if folder is None and (resume or world.size > 1):
        raise ValueError("resuming, or training in several processes, needs the run's folder")
    own = given["dataset"] if isinstance(given.get("dataset"), Dataset) else None
    chosen = _choices({**given, "dataset": own.name} if own else given)
    if own and (unused := chosen.keys() & {*PLACES, "split", "test_fraction"}):
        raise ValueError(f"the dataset is read already, so leave out {min(unused)}")
    home = Path(folder or _new_folder(chosen)).expanduser().absolute()
    lock = writing(home) if world.rank == 0 else nullcontext()
    with ExitStack() as held:
        if resume and (home / CHECKPOINT).exists():
            held.enter_context(lock)
            run = Run.open(home, builder)
            run.settings, dataset = _resumed(run, chosen, defaults, own)
        elif resume and "dataset" not in chosen:
            raise FileNotFoundError(f"{home} holds no run to resume; name a dataset to start one")
        else:
            settings, dataset = _new(chosen, defaults, builder, own)
            held.enter_context(lock)  # Only now, so that a refused run leaves no folder.
            run = Run.create(home, settings, builder)
        run.settings.recipe["processes"] = world.size
        if world.rank == 0:
            logging.getLogger("vireid").warning("Read %s", dataset)
        yield run, _checked(dataset, run.settings)


def _new_folder(recipe: Choices) -> Path:
    words = [recipe[name] for name in ("dataset", "model") if name in recipe]
    return Path("runs", "-".join([*words, time.strftime("%Y%m%d-%H%M%S"), uuid.uuid4().hex[:6]]))


def _choices(given: Mapping[str, Any]) -> Choices:
    """What the user chose, with paths that outlive a change of directory."""
    chosen = {name: value for name, value in given.items() if value is not None}
    is_file = chosen.get("weights", "none") != "none" and Path(chosen["weights"]).exists()
    for name in chosen.keys() & ({*PLACES, "weights"} if is_file else PLACES):
        chosen[name] = str(Path(chosen[name]).expanduser().absolute())
    if not 0 <= chosen.get("cache_gb", 0) < math.inf:
        raise ValueError(f"cache_gb must be a number of at least 0, got {chosen['cache_gb']}")
    return chosen


def _new_recipe(
    chosen: Choices, defaults: Defaults, source: RunSettings | None, builder: Builder | None
) -> Choices:
    """``source`` is the model that is fine-tuned, if there is one."""
    takes = inspect.signature(builder).parameters.keys() if builder else DESCRIBE_THE_MODEL
    if unused := [name for name in DESCRIBE_THE_MODEL if name in chosen and name not in takes]:
        raise ValueError(f"the builder makes the model and takes no {unused[0]}, so leave that out")
    told = {name: chosen[name] for name in DESCRIBE_THE_MODEL if name in chosen}
    chosen = _inherited(source, chosen) if source else chosen
    recipe = defaults(chosen) | chosen
    if builder:
        size = {name: recipe[name] for name in recipe.keys() & takes & {"image_size"}}
        recipe["builder_options"] = (source.builder_options if source else {}) | told | size
    elif not source:
        wanted = None if "image_size" in chosen else recipe.get("image_size")
        own = backbone_defaults(recipe.get("backbone", "resnet50"), chosen.get("weights"), wanted)
        name = own["backbone"]
        recipe |= own | chosen | {"backbone": name}
        if recipe["weights"] is None:
            raise ValueError(f"{name} has no weights on the hub: give weights, or 'none'")
    return _fitted({"weights": None} | recipe, chosen)


def _resumed_recipe(run: Run, chosen: Choices, defaults: Defaults) -> Choices:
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


def _inherited(source: RunSettings, chosen: Choices) -> Choices:
    """The choices, filled in from the model that is fine-tuned."""
    taken: Choices = {"model": source.model, "resample": source.resample}
    taken |= {"image_size": list(source.image_size), "value_range": source.value_range}
    if chosen.get("model", source.model) == source.model:
        taken |= {"ablation": source.ablation, "form": source.recipe.get("form")}
    # A timm model's tag decides its normalisation, so a short name means the source's.
    keeps_backbone = _agrees("backbone", chosen.get("backbone", source.backbone), source.backbone)
    return taken | chosen | ({"backbone": source.backbone} if keeps_backbone else {})


def _fitted(recipe: Choices, chosen: Choices) -> Choices:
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
    return given == (stored or "published" if name == "form" else stored)


def _new(
    chosen: Choices, defaults: Defaults, builder: Builder | None, own: Dataset | None
) -> tuple[RunSettings, Dataset]:
    source = read_stored(chosen["weights"]) if chosen.get("weights", "none") != "none" else None
    if source:
        source.check_builder(builder)
    recipe = _new_recipe(chosen, defaults, source.settings if source else None, builder)
    dataset = own or _read(recipe)
    recipe["test_fraction"] = dataset.settings.get("test_fraction")
    if not dataset.train:
        raise ValueError(f"{dataset.root} has no pictures to train on, with {dataset.settings}")
    # A recipe's "identities" counts those of a batch.
    keys = {field.name for field in fields(RunSettings)} - {"identities"}
    options = {key: recipe[key] for key in keys if recipe.get(key) is not None}
    seen = []
    if source:  # Whomever it trained on is neither tested nor validated on.
        seen = source.training_set.among(dataset.records, recipe.get("same_people"))
        options["sources"] = [*source.training_set.cohorts, Cohort.of(seen)]
    dataset = _with_validation(dataset, recipe.get("val_fraction"), {r.identity for r in seen})
    settings = RunSettings.of(dataset, **options | {"recipe": recipe})
    if twice := sorted(settings.training_set.pictured(dataset.val)):
        raise ValueError(
            f"{dataset.root}: the validation people {some(twice)} have pictures that the model "
            "trains on under another name; file each picture under one person"
        )
    names, marks, _ = Cohort.of(dataset.val)
    return replace(settings, validation=[*names], marks=sorted({*settings.marks, *marks})), dataset


def _with_validation(dataset: Dataset, fraction: float | None, trained: set[Label]) -> Dataset:
    if fraction is not None and not (isinstance(fraction, Real) and 0 <= fraction < 1):
        raise ValueError(f"val_fraction must be a number from 0 to under 1, got {fraction!r}")
    if fraction and dataset.val:
        raise ValueError(f"{dataset.root} states its own val set, so leave out val_fraction")
    if fraction == 0 or not (fraction or dataset.val):
        return replace(dataset, val=[])
    people = [record.identity for record in dataset.val if record.identity not in trained]
    if fraction:
        paired = paired_people(dataset.train)
        people = sorted(paired - trained, key=lambda name: name_digest(str(name)))
        people = people[: round(fraction * len(paired))]
    dataset = hold_out(dataset, set(people))
    if (count := len(paired_people(dataset.val))) < 2:
        raise ValueError(
            "validation needs at least two people, seen in both modalities, whom the starting "
            f"weights did not train on; got {count}. Raise val_fraction, or set it to 0"
        )
    return dataset


def _read(recipe: Choices) -> Dataset:
    options = {name: recipe.get(name) for name in (*PLACES, "split", "test_fraction")}
    return read_dataset(recipe.get("dataset", "synthetic"), **options)


def _resumed(
    run: Run, chosen: Choices, defaults: Defaults, own: Dataset | None
) -> tuple[RunSettings, Dataset]:
    old, recipe = run.settings, _resumed_recipe(run, chosen, defaults)
    if recipe.get("dataset") == "folder" and recipe.get("test_fraction") is not None:
        # Its people are those that it has been learning, however the folder would split today.
        everyone = own or _read(recipe | {"test_fraction": 1})
        dataset = resplit(everyone, {*old.identities, *old.validation}, {})
    else:
        dataset = own or _read(recipe)
    dataset = hold_out(dataset, set(old.validation))
    people = {record.identity for record in dataset.train}
    if changed := sorted(map(str, people ^ set(old.identities))):
        raise ValueError(f"the training people of {dataset.root} have changed: {some(changed)}")
    if not all(old.training_set.recognise(dataset.train, chosen.get("same_people"))):
        raise ValueError(f"{dataset.root} has the run's names, but none of its pictures")
    marks = {*old.marks, *TrainingSet.of(dataset).marks, *Cohort.of(dataset.val).marks}
    return replace(old, recipe=recipe, marks=sorted(marks)), dataset


def _checked(dataset: Dataset, settings: RunSettings) -> Dataset:
    """What would fail after training fails now."""
    is_scrl = settings.model == "scrl" and not settings.needs_builder
    if is_scrl and (bare := [record for record in dataset.train if not record.shape_paths]):
        raise ValueError(
            f"ScRL trains with shape maps, and {bare[0].paths[0]} has none; "
            "make them with make_shapes, and give their folder as shapes"
        )
    fraction = settings.recipe.get("test_fraction")
    if fraction == 0 or (fraction is None and not dataset.test):
        return replace(dataset, test=[])
    dataset.protocol()
    dataset = replace(dataset, stated=fraction is None)  # So it is scored as evaluation scores it.
    seen = settings.training_set.among(dataset.test, settings.recipe.get("same_people"))
    if leaked := sorted({record.identity for record in seen}):
        raise ValueError(
            f"{dataset.root}: the test people {some(leaked)} have pictures that the model trains "
            "on under another name, or that its weights were trained on; state a split that "
            "tests other people, or train on everyone with a test fraction of 0"
        )
    return dataset
