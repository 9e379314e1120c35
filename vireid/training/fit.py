"""The whole job: train with a recipe, validate, save, resume and score."""

import json
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.backends import cudnn

from vireid._utils import StrPath, check_choice, check_type, require, track
from vireid._utils.distributed import default_device, join_world
from vireid.data import Dataset, IdentitySampler, Loader, augment_batch
from vireid.evaluation import Report, save_reports
from vireid.models.backbones.resnet import StreamTaps
from vireid.training.recipe import RECIPES, Recipe
from vireid.training.run import Run
from vireid.training.settings import Builder
from vireid.training.start import FREE_ON_RESUME, start_run
from vireid.training.trainer import Trainer, needs_low_rate, rate_factor, worth_compiling

OPTIONS = ["ablation", "wrt", "split", "test_fraction", "val_fraction", "value_range", "frames"]
STEPS_PER_CHECK = 50
log = logging.getLogger("vireid").warning


def fit(
    recipe: Recipe | None,
    dataset: Dataset | str | None,
    output: StrPath | None = None,
    *,
    builder: Builder | None = None,
    resume: bool = False,
    after_step: Callable[[Trainer, int, int], object] | None = None,
    **choices: Any,
) -> Report | None:
    """Train, with a checkpoint after each epoch, and score the last epoch on the test people.

    A field at the paper's value gives way to what the backbone, a fine-tuned model or a resumed run
    calls for. To insist on it, give it as a keyword. Functions and a :class:`~vireid.data.Dataset`
    are never stored, so pass them again to resume.

    Args:
        recipe: What to train and how. None stands for ScRL's, or the resumed run's.
        dataset: A dataset, or a name for :func:`~vireid.data.read_dataset`. None likewise stands
            for the synthetic one, or the run's.
        output: The run's folder; by default a new one in ``runs/``.
        builder: Builds a model of your own; see :class:`Run`.
        resume: Go on with the run in ``output``, if there is one.
        after_step: Called as ``after_step(trainer, epoch, step)``; both count from 0.
        **choices: Any field of the recipe, or flag of ``vireid train``, such as ``root``,
            ``val_fraction`` or ``precision="float32"``.

    Returns:
        The test people's scores, which ``report.json`` also holds; None if there are none.

    Example:
        >>> small = {"backbone": "resnet18", "weights": "none", "image_size": (32, 16)}
        >>> report = fit(RECIPES["agw"], "synthetic", "run", epochs=1, steps_per_epoch=1, **small)
        >>> report.settings["training"]["optimizer"]
        'sgd'
    """
    from vireid.embedding import load_embedder  # These two open runs, so they import this package.
    from vireid.scoring import score_model

    for name in choices:
        check_choice("each keyword", name, [*vars(Recipe()), *OPTIONS, *FREE_ON_RESUME])
    if recipe is not None:
        check_type("recipe", recipe, Recipe)
        usual = vars(RECIPES.get(recipe.model, recipe))
        changed = {name: value for name, value in vars(recipe).items() if value != usual[name]}
        choices = {"model": recipe.model} | changed | choices
    given, world = _as_json(choices) | {"dataset": dataset}, join_world()
    with start_run(output, given, _defaults, resume=resume, builder=builder) as (run, data):
        if run.epoch < run.settings.recipe["epochs"]:
            own = {k: choices.get(k) for k, v in run.settings.recipe.items() if "<own>" in str(v)}
            if absent := [name for name, function in own.items() if function is None]:
                raise ValueError(f"the run has its own {absent[0]}: pass that to fit again")
            gpus = [world.device] if world.device.type == "cuda" else []
            with torch.random.fork_rng(gpus), ExitStack() as undo:
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = True
                _train(run, own, given, data, after_step, undo)
        if world.size > 1:
            torch.distributed.barrier()  # Until the last checkpoint is written.
        embedder = partial(load_embedder, run.folder, builder, same_people=given.get("same_people"))
        reports = score_model(embedder(), data) if data.test else []
        if world.rank == 0:
            best = f"; best.pt has validation mAP {100 * run.best:.1f}" if run.best else ""
            log(f"The run is in {run.folder}{best}")
            if reports:
                save_reports(run.folder / "report.json", reports, replace=False)
    return reports[0] if reports else None


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike | torch.dtype):
            return str(value)
        return "<own>" if callable(value) else np.asarray(value).tolist()

    return json.loads(json.dumps(values, default=plain))


def _defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    check_choice("model", model := chosen.get("model", "scrl"), RECIPES)
    paper = {name: value for name, value in vars(RECIPES[model]).items() if value is not None}
    video = {"instances": 2} if chosen.get("dataset") == "vcm" else {}
    return _as_json({"dataset": "synthetic"} | paper | video)


def _trainer(run: Run, own: dict[str, Any], given: dict[str, Any], steps: int) -> Trainer:
    """A new or restored model and its optimiser, with ``steps`` to go."""
    stored = run.settings.recipe
    model = run.build(None if run.is_saved else stored["weights"])
    if not run.is_saved and not isinstance(getattr(model, "taps", None), StreamTaps):
        stored["warms_by_steps"] = True
        if stored["optimizer"] == "adam" and given.get("rate") is None and needs_low_rate(model):
            stored.update(rate=3e-5, head_factor=given.get("head_factor") or 100)
    told, rate, head_rate = stored | own, stored["rate"], stored["head_factor"] * stored["rate"]

    def sgd(weights: list[Any]) -> torch.optim.SGD:
        heads = dict.fromkeys(model.heads.parameters())
        body = [weight for weight in weights if weight not in heads]
        groups: Any = [{"params": body}, {"params": list(heads), "lr": head_rate}]
        return torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=5e-4, nesterov=True)

    named: Any = {"adam": {"rate": rate, "classifier_rate": head_rate}, "sgd": {"optimizer": sgd}}
    check_choice("optimizer", stored["optimizer"], [*named, "<own>"])
    options = named.get(stored["optimizer"], {"optimizer": told["optimizer"]})
    options |= {name: told.get(name) for name in ("extra_losses", "ema", "precision", "compile")}
    if options["compile"] is None:
        options["compile"] = worth_compiling(default_device(), steps)
    return Trainer(model, label_smoothing=told["label_smoothing"], **options)


def _train(run: Run, own: Any, given: Any, dataset: Dataset, after_step: Any, undo: Any) -> None:
    from vireid.scoring import validate

    recipe, (rank, size, device) = SimpleNamespace(**run.settings.recipe), join_world()
    steps = vars(recipe).get("steps_per_epoch")
    drawing = {"steps": steps, "replacement": recipe.replacement, "seed": recipe.seed}
    sampler = IdentitySampler(dataset.train, recipe.identities, recipe.instances, **drawing)
    augment = own.get("augmentation", partial(augment_batch, recipe=recipe.augmentation))
    torch.manual_seed(recipe.seed)
    trainer = _trainer(run, own, given, len(sampler) * (recipe.epochs - run.epoch))
    cache = None if (limit := vars(recipe).get("cache_gb")) is None else int(limit * 1e9 / size)
    how: Any = {"shapes": "shape" in trainer.model.heads, "cache_bytes": cache, "device": device}
    loader = Loader(dataset.train, **run.settings.preprocessing, **how)
    if run.is_saved:
        run.restore(trainer)
    elif rank == 0:
        if "optimizer" in own:  # So that a table can tell two of them apart.
            run.settings.recipe["own_optimizer"] = " ".join(repr(trainer.optimizer).split())
        run.save(trainer, epoch=0)
    board = None
    if rank == 0 and find_spec("tensorboard"):
        writer = require("torch.utils.tensorboard", "examples").SummaryWriter
        board = undo.enter_context(writer(run.folder / "tensorboard", purge_step=run.epoch + 1))

    for epoch in range(run.epoch, recipe.epochs):
        # An epoch's randomness comes from its number, so a resumed run repeats it exactly.
        seed = int(np.random.SeedSequence([recipe.seed, epoch, rank]).generate_state(1)[0])
        torch.manual_seed(seed)
        trainer.scale_rates(rate_factor(epoch, recipe.warmup, recipe.milestones))
        rows, label = sampler.epoch(epoch), f"Epoch {epoch + 1}/{recipe.epochs}"
        figures: dict[str, float] = defaultdict(float)
        show = None if rank == 0 and sys.stderr.isatty() else False
        for step, batch in enumerate(track(loader.batches(rows, seed), label, len(rows), show)):
            if epoch < recipe.warmup and run.settings.recipe.get("warms_by_steps"):
                trainer.scale_rates((epoch + (step + 1) / len(rows)) / recipe.warmup)
            images, shapes, infrared, labels = augment(batch)
            trainer.step(images, infrared, labels, shapes)
            if after_step:
                after_step(trainer, epoch, step)
            if (steps := step % STEPS_PER_CHECK + 1) == STEPS_PER_CHECK or step + 1 == len(rows):
                for name, mean in trainer.summary().items():
                    figures[f"loss/{name}"] += mean * steps / len(rows)
        line = f"{label}: loss {sum(figures.values()):.2f}"
        figures["rate"] = trainer.optimizer.param_groups[0]["lr"]
        if dataset.val:
            scores = validate(trainer.scored, dataset, run.settings).plain
            figures["validation/mAP"] = scores.mean_ap
            line += f", validation mAP {100 * scores.mean_ap:.1f}"
        if rank == 0:
            run.save(trainer, epoch + 1, figures.get("validation/mAP"))
            log(line)
        if board:
            for name, value in figures.items():
                board.add_scalar(name, value, epoch + 1)
            board.flush()
