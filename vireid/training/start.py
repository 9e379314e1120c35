"""Starting or resuming a run: its folder, whom it trains on, and what is checked first."""

import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import Any

from vireid._utils import some
from vireid._utils.distributed import current_world
from vireid._utils.files import StrPath
from vireid.data import Dataset, Record, read_dataset
from vireid.data.datasets.own import name_digest
from vireid.data.datasets.records import Label, hold_out, paired_people, resplit
from vireid.training.people import Cohort, TrainingSet
from vireid.training.recipe import PLACES, Defaults, Recipe, choices, new_recipe, resumed_recipe
from vireid.training.run import Run, writing
from vireid.training.settings import Builder, RunSettings
from vireid.training.stored import BUILDER_ADVICE, CHECKPOINT, read_stored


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

    A resumed run keeps its recipe and its people. Only ``epochs``, ``root``, ``shapes``,
    ``compile``, ``cache_gb`` and ``same_people`` may change. Until the block ends, no other process
    can write the run. The dataset's ``test`` is empty if the recipe asks for no score.

    Args:
        folder: By default a new one in ``runs/``.
        given: What the user chose, in JSON types; None stands for no choice. ``dataset``, ``root``,
            ``shapes``, ``split`` and ``test_fraction`` go to :func:`~vireid.data.read_dataset`, and
            the names of :class:`RunSettings` go there. All is kept as ``run.settings.recipe``.
            ``val_fraction`` moves that share of the training people to the dataset's ``val``.
            ``weights`` come with the ``backbone``; if they are a trained model, so do its kind and
            preprocessing. ``same_people`` is as for :class:`~vireid.embedding.Embedder`.
        defaults: Gives the other values from those chosen. A default ``warmup`` that would take
            over half the run is shortened.
        resume: Go on with the run in ``folder``, or start one there if ``dataset`` is given.
        builder: Builds a model of your own; see :class:`Run`.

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
    chosen = choices(given)
    home = Path(folder or _new_folder(chosen)).expanduser().absolute()
    with ExitStack() as held:
        if resume and (home / CHECKPOINT).exists():
            held.enter_context(writing(home, world.rank == 0))
            run, dataset = _resumed(Run.open(home, builder), chosen, defaults)
        elif resume and "dataset" not in chosen:
            raise FileNotFoundError(
                f"{home} holds no run to resume; to start one, name its dataset"
            )
        else:
            settings, dataset = _new(chosen, defaults, builder)
            held.enter_context(writing(home, world.rank == 0))
            run = Run.create(home, settings, builder)
        run.settings.recipe["processes"] = world.size
        if world.rank == 0:
            logging.getLogger("vireid").warning("Read %s", dataset)
        yield run, _checked(dataset, run.settings)


def _new_folder(recipe: Recipe) -> Path:
    words = [recipe[name] for name in ("dataset", "model") if name in recipe]
    return Path("runs", "-".join([*words, time.strftime("%Y%m%d-%H%M%S"), uuid.uuid4().hex[:6]]))


def _new(
    chosen: Recipe, defaults: Defaults, builder: Builder | None
) -> tuple[RunSettings, Dataset]:
    source = read_stored(chosen["weights"]) if chosen.get("weights", "none") != "none" else None
    if source and source.settings.needs_builder and not builder:
        raise ValueError(f"{source.path} holds its author's own model. {BUILDER_ADVICE}")
    recipe = new_recipe(chosen, defaults, source.settings if source else None, bool(builder))
    dataset = _read(recipe)
    recipe["test_fraction"] = dataset.settings.get("test_fraction")
    if not dataset.train:
        raise ValueError(f"{dataset.root} has no pictures to train on, with {dataset.settings}")
    # A recipe's "identities" counts those of a batch.
    names = {field.name for field in fields(RunSettings)} - {"identities"}
    options = {name: recipe[name] for name in names if recipe.get(name) is not None}
    seen: list[Record] = []
    if source:  # Whomever it trained on is neither tested nor validated on.
        known = source.training_set
        is_trained = known.recognise(dataset.records, recipe.get("same_people"))
        seen = list(compress(dataset.records, is_trained))
        options["sources"] = [*known.cohorts, Cohort.of(seen)]
    dataset = _with_validation(dataset, recipe.get("val_fraction"), {r.identity for r in seen})
    validation = Cohort.of(dataset.val)
    options |= {"recipe": recipe, "marks": validation.marks, "validation": validation.names}
    return RunSettings.of(dataset, **options), dataset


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
    if twice := sorted(TrainingSet.of(dataset).pictured(dataset.val)):
        raise ValueError(
            f"{dataset.root}: the validation people {some(twice)} have pictures that the model "
            "trains on under another name; file each picture under one person"
        )
    return dataset


def _read(recipe: Recipe) -> Dataset:
    options = {name: recipe.get(name) for name in (*PLACES, "split", "test_fraction")}
    return read_dataset(recipe.get("dataset", "synthetic"), **options)


def _resumed(run: Run, chosen: Recipe, defaults: Defaults) -> tuple[Run, Dataset]:
    old, recipe = run.settings, resumed_recipe(run, chosen, defaults)
    if recipe.get("dataset") == "folder" and recipe.get("test_fraction") is not None:
        # Its people are those that it has been learning, however the folder would split today.
        everyone = _read(recipe | {"test_fraction": 1})
        dataset = resplit(everyone, {*old.identities, *old.validation}, {})
    else:
        dataset = _read(recipe)
    dataset = hold_out(dataset, set(old.validation))
    people = {record.identity for record in dataset.train}
    if changed := sorted(map(str, people ^ set(old.identities))):
        raise ValueError(f"the training people of {dataset.root} have changed: {some(changed)}")
    if not all(old.training_set.recognise(dataset.train, chosen.get("same_people"))):
        raise ValueError(f"{dataset.root} has the run's names, but none of its pictures")
    marks = {*old.marks, *TrainingSet.of(dataset).marks, *Cohort.of(dataset.val).marks}
    run.settings = replace(old, recipe=recipe, marks=sorted(marks))
    return run, dataset


def _checked(dataset: Dataset, settings: RunSettings) -> Dataset:
    """What would fail after training fails now."""
    is_scrl = settings.model == "scrl" and not settings.needs_builder
    if is_scrl and (bare := [record for record in dataset.train if not record.shape_paths]):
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
            f"{dataset.root}: the test people {some(leaked)} have pictures that the model trains "
            "on under another name, or that its weights were trained on; state a split that "
            "tests other people, or train on everyone with a test fraction of 0"
        )
    return dataset
