"""Train ScRL, its baseline, CRI, AGW, CAJ or our striped model, then score the last epoch.

For several GPUs or machines, start it with torchrun instead of python.
"""

import argparse
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from torchvision.models import list_models
from tqdm import tqdm

from vireid.cli import add_dataset_flags, add_model_flags, run_command
from vireid.data import Dataset, IdentitySampler, Loader, augment_batch
from vireid.embedding import load_embedder
from vireid.evaluation import Report, save_reports
from vireid.models import ABLATIONS, ReIDModel, ScRL
from vireid.scoring import score_model, validate
from vireid.training import (
    Run,
    Trainer,
    World,
    default_rates,
    join_world,
    rate_factor,
    start_run,
    worth_compiling,
)

COMMON = {"identities": 8, "warmup": 10, "image_size": [288, 144], "replacement": True}
ADAM = COMMON | {"optimizer": "adam", "rate": 3.5e-4}
SGD = COMMON | {"optimizer": "sgd", "rate": 0.01, "head_factor": 10, "milestones": [20, 50]}
SCRL = ADAM | {"image_size": [384, 144], "head_factor": 2, "epochs": 120, "milestones": [40, 60]}
CRI = ADAM | {"identities": 10, "head_factor": 1, "epochs": 160, "milestones": [80, 120]}
RECIPES = {
    "scrl": SCRL | {"augmentation": "scrl"},
    "baseline": SCRL | {"augmentation": "scrl"},
    "cri": CRI | {"augmentation": "cri", "resample": "bilinear", "replacement": False},
    "agw": SGD | {"augmentation": "agw", "epochs": 81},
    "caj": SGD | {"augmentation": "caj", "epochs": 100},
    "striped": SCRL | {"augmentation": "scrl", "image_size": [288, 144], "ema": 0.999},
}
STEPS_PER_LOG = 50


def paper_recipe(chosen: dict[str, Any]) -> dict[str, Any]:
    """The value of each flag that was not given. The backbone brings its own weights."""
    model = chosen.get("model", "scrl")
    return {
        **{"dataset": "synthetic", "model": model, "seed": 0, "label_smoothing": 0.0},
        **dict.fromkeys(["steps_per_epoch", "compile", "cache_gb"]),
        "instances": 2 if chosen.get("dataset") == "vcm" else 4,
        **RECIPES[model],
    }


def parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="go on with the run in --output, if there is one")
    add("--model", choices=RECIPES, help="the model and its recipe (default: scrl)")
    add("--ablation", choices=ABLATIONS, help="a variant of ScRL")
    meaning = "ScRL's form (default: the paper's on a torchvision ResNet, and ours on any other)"
    add("--form", choices=["published", "gated"], help=meaning)
    add("--backbone", help="a torchvision ResNet or a timm model (default: resnet50)")
    add("--weights", help="a hub name, a file, a run to fine-tune, or 'none' (default: pretrained)")
    add_model_flags(parser)
    add("--val-fraction", type=float, help="the share of training people to validate on")
    add("--seed", type=int)
    add("--precision", choices=["float32", "bfloat16", "float16"], help="default: the fastest")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: for long GPU runs")
    add("--cache-gb", type=float, help="memory for decoded pictures (default: half the free)")
    add_dataset_flags(parser, "dataset (default: synthetic)")
    add = parser.add_argument_group("recipe (default: the paper's)").add_argument
    add("--image-size", type=int, nargs=2, metavar=("H", "W"))
    add("--resample", choices=["lanczos", "bilinear", "bicubic"])
    add("--epochs", type=int)
    add("--steps-per-epoch", type=int)
    add("--identities", type=int, help="per batch, over all processes")
    add("--instances", type=int, help="per identity and modality")
    add("--rate", type=float)
    add("--head-factor", type=float, help="the classifiers' rate, as a multiple of --rate")
    add("--warmup", type=int, help="in epochs")
    add("--milestones", type=int, nargs="*", action="extend", help="where the rate falls tenfold")
    add("--label-smoothing", type=float)
    add("--ema", type=float, metavar="DECAY", help="score a moving average of the weights")
    add("--wrt", choices=["paper", "agw", "caj"], help="the form of the WRT loss")
    return vars(parser.parse_args(arguments))


def suit_the_backbone(model: ReIDModel, recipe: dict[str, Any], flags: dict[str, Any]) -> None:
    """Complete a new run's recipe. Only a paper's own, on a torchvision ResNet, stays as it is."""
    if flags["form"] and not isinstance(model, ScRL):
        raise ValueError(f"--form is for ScRL, not for {type(model).__name__}")
    if isinstance(model, ScRL):
        model.published = recipe["form"] == "published" if recipe.get("form") else model.published
        recipe["form"] = None if model.published else "gated"
    if recipe["model"] == "striped" or recipe.get("backbone") not in list_models(include="*resne*"):
        recipe["warms_by_steps"] = True
    rates = default_rates(model)
    if recipe["optimizer"] == "adam" and flags["rate"] is None and rates["rate"] < recipe["rate"]:
        factor = flags["head_factor"] or rates["classifier_rate"] / rates["rate"]
        recipe.update(rate=rates["rate"], head_factor=factor)


def optimiser(model: ReIDModel, recipe: dict[str, Any]) -> dict[str, Any]:
    rate, head_rate = recipe["rate"], recipe["head_factor"] * recipe["rate"]
    if recipe["optimizer"] == "adam":
        return {"rate": rate, "classifier_rate": head_rate}
    body = [weight for name, weight in model.named_parameters() if not name.startswith("heads.")]
    groups = [{"params": body}, {"params": model.heads.parameters(), "lr": head_rate}]
    sgd = torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
    return {"optimizer": sgd}


def train(run: Run, dataset: Dataset, world: World, flags: dict[str, Any]) -> None:
    stored, leads = run.settings.recipe, world.rank == 0
    recipe = SimpleNamespace(**stored)
    sampler = IdentitySampler(
        dataset.train,
        recipe.identities,
        recipe.instances,
        steps=recipe.steps_per_epoch,
        replacement=recipe.replacement,
        seed=recipe.seed,
        rank=world.rank,
        world_size=world.size,
    )
    torch.manual_seed(recipe.seed)
    torch.backends.cudnn.benchmark = True
    model = run.build(None if run.is_saved else recipe.weights)
    if not run.is_saved:
        suit_the_backbone(model, stored, flags)
    loader = Loader(
        dataset.train,
        **run.settings.preprocessing,
        shapes="shape" in model.heads,
        device=world.device,
        cache_bytes=None if recipe.cache_gb is None else int(recipe.cache_gb * 1e9 / world.size),
    )
    steps = len(sampler) * (recipe.epochs - run.epoch)
    trainer = Trainer(
        model,
        **optimiser(model, stored),
        label_smoothing=recipe.label_smoothing,
        ema=stored.get("ema"),
        precision=stored.get("precision"),
        compile=worth_compiling(world.device, steps) if recipe.compile is None else recipe.compile,
    )
    if run.is_saved:
        run.restore(trainer)
    elif leads:
        run.save(trainer, epoch=0)
    board = SummaryWriter(run.folder / "tensorboard", purge_step=run.epoch + 1) if leads else None

    for epoch in range(run.epoch, recipe.epochs):
        # An epoch's randomness comes from its number, so a resumed run repeats it exactly.
        seed = int(np.random.SeedSequence([recipe.seed, epoch, world.rank]).generate_state(1)[0])
        torch.manual_seed(seed)
        trainer.scale_rates(rate_factor(epoch, recipe.warmup, recipe.milestones))
        batches, losses, counts = sampler.epoch(epoch), [], []
        label = f"Epoch {epoch + 1}/{recipe.epochs}"
        bar = tqdm(loader.batches(batches, seed), label, len(batches), disable=not leads)
        for step, batch in enumerate(bar, start=1):
            if epoch < recipe.warmup and stored.get("warms_by_steps"):
                trainer.scale_rates((epoch + step / len(batches)) / recipe.warmup)
            images, shapes, infrared, labels = augment_batch(batch, recipe.augmentation)
            trainer.step(images, infrared, labels, shapes)
            if step % STEPS_PER_LOG == 0 or step == len(batches):
                losses.append(trainer.summary())
                counts.append(step - sum(counts))
                bar.set_postfix(loss=f"{sum(losses[-1].values()):.2f}")
        log = {f"loss/{n}": np.average([x[n] for x in losses], weights=counts) for n in losses[0]}
        log["rate"] = trainer.optimizer.param_groups[0]["lr"]
        if dataset.val:
            log["validation/mAP"] = validate(trainer.scored, dataset, run.settings).plain.mean_ap
        if board:
            for name, value in log.items():
                board.add_scalar(name, value, epoch + 1)
            board.flush()
            run.save(trainer, epoch + 1, log.get("validation/mAP"))
    if board:
        board.close()


def main(arguments: Sequence[str] | None = None) -> Report | None:
    flags, world = parse(arguments), join_world()
    folder, resume, builder = (flags.pop(name) for name in ("output", "resume", "builder"))
    with start_run(folder, flags, paper_recipe, resume=resume, builder=builder) as (run, dataset):
        if run.epoch < run.settings.recipe["epochs"]:
            train(run, dataset, world, flags)
        if world.size > 1:
            torch.distributed.barrier()  # Until the last checkpoint is written.
        reports = []
        if dataset.test:
            embedder = load_embedder(run.folder, builder, same_people=flags["same_people"])
            reports = score_model(embedder, dataset)
        if world.rank == 0:
            best = f"; best.pt has validation mAP {100 * run.best:.1f}" if run.best else ""
            print(f"The run is in {run.folder}{best}", *reports, sep="\n")
            if reports:
                save_reports(run.folder / "report.json", reports, replace=False)
    return reports[0] if reports else None


if __name__ == "__main__":
    run_command(main)
