"""Train ScRL, its baseline or CRI with the paper's recipe, then score the last epoch.

For several GPUs or machines, start it with torchrun instead of python.
"""

import argparse
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from vireid.cli import add_dataset_flags, run_command
from vireid.data import IdentitySampler, Loader, Record, augment
from vireid.evaluation import Report, save_reports
from vireid.models import ABLATIONS
from vireid.scoring import score_model
from vireid.training import Run, Trainer, World, join_world, rate_factor, start_run, worth_compiling

SCRL = {"image_size": [384, 144], "identities": 8, "epochs": 120, "milestones": [40, 60]}
CRI = {"image_size": [288, 144], "identities": 10, "epochs": 160, "milestones": [80, 120]}
RECIPES = {"scrl": SCRL, "baseline": SCRL, "cri": CRI | {"resample": "bilinear"}}
STEPS_PER_LOG = 50


def paper_recipe(chosen: dict[str, Any]) -> dict[str, Any]:
    """The value of each flag that was not given."""
    model, backbone = chosen.get("model", "scrl"), chosen.get("backbone", "resnet50")
    return {
        **dict.fromkeys(["steps_per_epoch", "compile", "cache_gb"]),
        **{"dataset": "synthetic", "model": model, "backbone": backbone, "wrt": "paper"},
        **{"weights": f"timm/{backbone}.tv_in1k", "seed": 0, "rate": 3.5e-4, "warmup": 10},
        "instances": 2 if chosen.get("dataset") == "vcm" else 4,
        **RECIPES[model],
    }


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="go on with the run in --output, if there is one")
    add("--model", choices=RECIPES, help="default: scrl")
    add("--ablation", choices=ABLATIONS, help="a variant of ScRL")
    add("--backbone", help="any torchvision ResNet (default: resnet50)")
    add("--weights", help="a hub name, a file or 'none' (default: timm/BACKBONE.tv_in1k)")
    add("--seed", type=int)
    add("--compile", action=argparse.BooleanOptionalAction, help="default: for long GPU runs")
    add(
        "--cache-gb", type=float, help="memory for decoded pictures (default: half of what is free)"
    )
    add_dataset_flags(parser, "dataset (default: synthetic)")
    add = parser.add_argument_group("recipe (default: the paper's)").add_argument
    add("--image-size", type=int, nargs=2, metavar=("H", "W"))
    add("--epochs", type=int)
    add("--steps-per-epoch", type=int)
    add("--identities", type=int, help="per batch, over all processes")
    add("--instances", type=int, help="per identity and modality")
    add("--rate", type=float)
    add("--warmup", type=int, help="in epochs")
    add("--milestones", type=int, nargs="*", action="extend", help="where the rate falls tenfold")
    add("--wrt", choices=["paper", "agw"], help="the form of the WRT loss")
    return vars(parser.parse_args(arguments))


def train(run: Run, records: list[Record], world: World) -> None:
    recipe = SimpleNamespace(**run.settings.recipe)
    is_cri, leads = recipe.model == "cri", world.rank == 0
    sampler = IdentitySampler(
        records,
        recipe.identities,
        recipe.instances,
        steps=recipe.steps_per_epoch,
        replacement=not is_cri,
        seed=recipe.seed,
        rank=world.rank,
        world_size=world.size,
    )
    loader = Loader(
        records,
        run.settings.image_size,
        resample=run.settings.resample,
        shapes=recipe.model == "scrl",
        device=world.device,
        cache_bytes=None if recipe.cache_gb is None else int(recipe.cache_gb * 1e9 / world.size),
    )

    torch.manual_seed(recipe.seed)
    torch.backends.cudnn.benchmark = True
    steps = len(sampler.epoch(0)) * (recipe.epochs - run.epoch)
    trainer = Trainer(
        run.settings.build(None if run.is_saved or recipe.weights == "none" else recipe.weights),
        rate=recipe.rate,
        classifier_rate=recipe.rate if is_cri else 2 * recipe.rate,
        compile=worth_compiling(world.device, steps) if recipe.compile is None else recipe.compile,
    )
    if run.is_saved:
        run.restore(trainer)
    elif leads:
        run.save(trainer, epoch=0)

    for epoch in range(run.epoch, recipe.epochs):
        # An epoch's randomness comes from its number, so a resumed run repeats it exactly.
        seed = int(np.random.SeedSequence([recipe.seed, epoch, world.rank]).generate_state(1)[0])
        generator = torch.Generator(world.device).manual_seed(seed)
        trainer.scale_rates(rate_factor(epoch, recipe.warmup, recipe.milestones))
        batches, logged, weights = sampler.epoch(epoch), [], []
        label = f"Epoch {epoch + 1}/{recipe.epochs}"
        bar = tqdm(loader.batches(batches, seed), label, len(batches), disable=not leads)
        for step, batch in enumerate(bar, start=1):
            images, shapes = augment(
                batch.images, batch.shapes, recipe="cri" if is_cri else "scrl", generator=generator
            )
            trainer.step(images, batch.infrared, batch.labels, shapes)
            if step % STEPS_PER_LOG == 0 or step == len(batches):
                logged.append(trainer.summary())
                weights.append(step - sum(weights))
                bar.set_postfix(loss=f"{sum(logged[-1].values()):.2f}")
        if leads:
            with SummaryWriter(str(run.folder / "tensorboard"), purge_step=epoch + 1) as log:
                log.add_scalar("rate", trainer.optimizer.param_groups[0]["lr"], epoch + 1)
                for name in logged[0]:
                    mean = np.average([terms[name] for terms in logged], weights=weights)
                    log.add_scalar(f"loss/{name}", mean, epoch + 1)
            run.save(trainer, epoch + 1)


def main(arguments: Sequence[str] | None = None) -> Report | None:
    flags, world = parse(arguments), join_world()
    folder, resume = flags.pop("output"), flags.pop("resume")
    with start_run(folder, flags, paper_recipe, resume=resume) as (run, dataset):
        if run.epoch < run.settings.recipe["epochs"]:
            train(run, dataset.train, world)
        if world.size > 1:
            torch.distributed.barrier()  # Until the last checkpoint is written.
        reports = score_model(run.folder, dataset) if dataset.test else []
        if world.rank == 0:
            print(f"The run is in {run.folder}", *reports, sep="\n")
            if reports:
                save_reports(run.folder / "report.json", reports, replace=False)
    return reports[0] if reports else None


if __name__ == "__main__":
    run_command(main)
