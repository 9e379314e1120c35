"""Scoring a trained model on people whom it has never seen."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vireid._utils import StrPath, check_type
from vireid._utils.benchmarks import look_up
from vireid._utils.distributed import current_world
from vireid.data import Dataset, MissingFilesError, read_dataset
from vireid.data.datasets.records import labels_of, resplit
from vireid.embedding import Embedder, load_embedder
from vireid.evaluation import Report, score
from vireid.evaluation.trials import check_fit, rerankers, trained_people
from vireid.features import load_features
from vireid.models import ReIDModel
from vireid.protocols import Protocol, choose_protocol
from vireid.training.people import SOME_BENCHMARK
from vireid.training.settings import RunSettings

__all__ = ["dataset_for", "score_model", "validate"]


def dataset_for(
    embedder: Embedder,
    name: str | None = None,
    root: StrPath | None = None,
    shapes: StrPath | None = None,
    *,
    split: int | None = None,
    test_fraction: float | None = None,
) -> Dataset:
    """Read a dataset to score a model on. Whatever is left out is that of the model's run.

    The arguments are those of :func:`~vireid.data.read_dataset`. Training pictures may be missing.

    Example:
        >>> from vireid.embedding import Embedder
        >>> from vireid.models import CRI
        >>> dataset_for(Embedder(CRI(10, "resnet18"), (64, 32)), "regdb", "RegDB")
        Traceback (most recent call last):
        ValueError: this model does not say which RegDB split it trained on: give the split
    """
    trained, recipe = embedder.trained_on, embedder.settings.recipe if embedder.settings else {}
    name, uses_shapes = name or trained.dataset, "shape" in embedder.model.parts
    if shapes and not uses_shapes:
        raise ValueError("shapes are only for scoring the shape branch; no other needs them")
    if name is None or name == SOME_BENCHMARK:
        raise ValueError("this model does not say which dataset it trained on: name the dataset")
    if name == trained.dataset != "synthetic":
        shapes = shapes or (recipe.get("shapes") if uses_shapes and not root else None)
        if not root and test_fraction is None and recipe.get("ignores_split_column"):
            return replace(read_dataset(name, trained.root, shapes, test_fraction=1), stated=False)
        root, split = root or trained.root, trained.split if split is None else split
    if name == "regdb" and split is None and trained.dataset in (None, SOME_BENCHMARK):
        raise ValueError("this model does not say which RegDB split it trained on: give the split")
    try:
        return read_dataset(name, root, shapes, split=split, test_fraction=test_fraction)
    except MissingFilesError as error:
        if all(path.exists() for record in error.dataset.test for path in record.paths):
            return error.dataset
        raise


def score_model(
    model: Embedder | StrPath,
    dataset: Dataset | None = None,
    *,
    every_setting: bool = False,
    rerank: Any = None,
    rerank_cameras: bool = False,
    allow_trained: bool = False,
    features: StrPath | None = None,
    **options: Any,
) -> list[Report]:
    """Embed a test set once, and give a report for each setting. Trained people are never scored.

    :ref:`The manual <trained-people>` says who is tested in a folder of your own.
    Under ``torchrun``, every process must call it, and they share the embedding.

    Args:
        model: An embedder, or whatever :func:`~vireid.embedding.load_embedder` opens.
        dataset: By default, the one that the model trained on.
        every_setting: Score SYSU-MM01's four settings, or else both directions.
        rerank, rerank_cameras, allow_trained: As for :func:`~vireid.evaluation.score`.
        features: Also write the test set's features here. Only such a file is ever replaced.
        **options: The keywords of :func:`~vireid.evaluation.choose_protocol`.

    Example:
        >>> from vireid.data import synthetic_dataset
        >>> from vireid.embedding import Embedder
        >>> from vireid.models import CRI
        >>> dataset = synthetic_dataset(train_identities=2, test_identities=3)
        >>> embedder = Embedder(CRI(2, "resnet18"), (64, 32), trained_on=dataset)
        >>> [r.settings["query"] for r in score_model(embedder, dataset, every_setting=True)]
        ['infrared', 'visible']
    """
    rerankers(rerank, rerank_cameras)  # A mistyped name should not cost the embedding.
    if features is not None:
        check_replaceable(features)
    embedder = model if isinstance(model, Embedder) else load_embedder(model)
    dataset = dataset_for(embedder) if dataset is None else dataset
    check_type("dataset", dataset, Dataset)
    dataset = _test_set(embedder, dataset, allow_trained)
    protocols = _protocols(dataset, every_setting, options)
    labels = embedder.marked(labels_of(dataset.test), dataset.test)
    for protocol in protocols:
        check_fit(labels, protocol)
        trained_people(labels, protocol, allow_trained)

    used = np.unique(np.concatenate([r for p in protocols for r in (p.query, *p.galleries)]))
    used = np.arange(len(dataset.test)) if features else used
    records = [dataset.test[row] for row in used]
    found = embedder.embed_records(records, dataset=dataset.name, sharded=True)
    if features and current_world().rank == 0:
        found.save(features)

    about: dict[str, Any] = {"parts": embedder.model.parts}
    if any(len(record.paths) > 1 for record in records):
        about["frames"] = embedder.frames
    if embedder.settings and (recipe := embedder.settings.recipe):
        about |= {"epochs_trained": recipe.get("finished_epochs"), "training": recipe}
        about |= {"scrl_form": "gated"} if recipe.get("form") == "gated" else {}
    how = {"rerank": rerank, "rerank_cameras": rerank_cameras, "allow_trained": allow_trained}
    return [
        score(found, _among(used, protocol, about), device=embedder.device, **how)
        for protocol in protocols
    ]


def validate(model: ReIDModel, dataset: Dataset, settings: RunSettings) -> Report:
    """Score a model in training on the dataset's ``val`` people. The test set is not touched.

    All of one modality search all of the other, in the dataset's main direction. Under
    ``torchrun``, every process must call it.

    Example:
        >>> from vireid.training import start_run
        >>> given = {"model": "cri", "backbone": "resnet18", "image_size": [32, 16]}
        >>> with start_run("run", given | {"val_fraction": 0.02}) as (run, dataset):
        ...     validate(run.build(), dataset, run.settings).settings["queries"]
        [24]
    """
    if not dataset.val:
        raise ValueError(f"{dataset.name} has no validation people: give val_fraction")
    embedder = Embedder(model, **settings.preprocessing)
    found = embedder.embed_records(dataset.val, sharded=True, progress=False)
    found = replace(found, dataset="validation", trained=None, settings=None)
    protocol = choose_protocol(found, query=look_up(dataset.name)[1].query, use_cameras=False)
    return score(found, protocol, device=embedder.device)


def check_replaceable(path: StrPath) -> None:
    """Only an earlier test set's features may be replaced. A gallery names no dataset."""
    if Path(path).exists() and Path(path).stat().st_size:
        with suppress(ValueError):
            if (old := load_features(path)).dataset and old.model:
                return
        raise FileExistsError(
            f"{path} would be overwritten, and is not a test set's features; name another file"
        )


def _test_set(embedder: Embedder, dataset: Dataset, allow_trained: bool) -> Dataset:
    """The dataset as this model is tested on it."""
    records = dataset.records
    seen = [] if allow_trained else embedder.trained_on.among(records, embedder.same_people)
    trained = {record.identity for record in seen}
    if dataset.stated:
        return dataset
    if len(left := {record.identity for record in records} - trained) < 2:
        raise ValueError(
            f"the model trained on {len(trained)} of the people in {dataset.root}, "
            f"which leaves {len(left)}; a score needs at least two"
        )
    return resplit(dataset, trained, {"people": len(left), "left_out": len(trained)})


def _protocols(dataset: Dataset, every_setting: bool, options: dict[str, Any]) -> list[Protocol]:
    main = dataset.protocol(**options)
    if not every_setting or main.settings.get("convention") == "as given":
        return [main]
    settings = look_up(dataset.name)[1].every_setting
    agreeing = [setting for setting in settings if setting | options == options | setting]
    return [dataset.protocol(**setting | options) for setting in agreeing]


def _among(used: np.ndarray, protocol: Protocol, about: dict[str, Any]) -> Protocol:
    """The protocol over only the rows that were embedded."""
    query, *galleries = (used.searchsorted(rows) for rows in (protocol.query, *protocol.galleries))
    settings = protocol.settings | about
    return replace(protocol, query=query, galleries=tuple(galleries), settings=settings)
