"""Train ScRL, its baseline or CRI with the paper's recipe, then score the last epoch.

For several GPUs or machines, start it with torchrun instead of python.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import evaluate
import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from vireid.data import READERS, IdentitySampler, Loader, Record, augment
from vireid.evaluation import Report
from vireid.models import ABLATIONS
from vireid.training import (
    Run,
    RunSettings,
    Trainer,
    World,
    join_world,
    rate_factor,
    worth_compiling,
)

SCRL = {"image_size": [384, 144], "identities": 8, "epochs": 120, "milestones": [40, 60]}
CRI = {"image_size": [288, 144], "identities": 10, "epochs": 160, "milestones": [80, 120]}
FREE_ON_RESUME = ("output", "resume", "epochs", "root", "shapes", "compile")
LEAST = {
    "epochs": 1,
    "steps_per_epoch": 1,
    "identities": 2,
    "warmup": 0,
    "milestones": 1,
    "seed": 0,
}
STEPS_PER_LOG = 50


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The flags, filled in from the run that is resumed, or else from the paper's recipe."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dataset", choices=[*READERS, "synthetic"], help="default: synthetic")
    add("--root", type=absolute, help="the dataset's folder, or for 'folder' a CSV file")
    add("--shapes", type=absolute, help="the folder of shape maps, which ScRL trains with")
    add("--split", type=int, help="RegDB's split (default: 1)")
    add("--output", type=absolute, help="the run's folder (default: a new one in runs/)")
    add("--resume", action="store_true", help="go on with the run in --output, if there is one")
    add("--model", choices=["scrl", "baseline", "cri"], default="scrl")
    add("--ablation", choices=ABLATIONS, help="a variant of ScRL")
    add("--backbone", default="resnet50", help="any torchvision ResNet")
    add("--weights", help="a hub name, a file or 'none' (default: timm/BACKBONE.tv_in1k)")
    add("--seed", type=int, default=0)
    add("--compile", action=argparse.BooleanOptionalAction, help="default: for long GPU runs")
    add = parser.add_argument_group("recipe (default: the paper's)").add_argument
    add("--image-size", type=int, nargs=2, metavar=("H", "W"))
    add("--epochs", type=int)
    add("--steps-per-epoch", type=int)
    add("--identities", type=int, help="per batch, over all processes")
    add("--instances", type=int, help="per identity and modality")
    add("--rate", type=float, default=3.5e-4)
    add("--warmup", type=int, default=10, help="in epochs")
    add("--milestones", type=int, nargs="*", help="the epochs at which the rate falls tenfold")
    add("--wrt", choices=["paper", "agw"], default="paper", help="the form of the WRT loss")

    flags = parser.parse_args(arguments)
    if (flags.resume or join_world().size > 1) and not flags.output:
        parser.error("--resume and torchrun need --output")
    if flags.resume and Path(flags.output, "checkpoint.pt").exists():
        stored = Run.open(flags.output).settings.recipe
        flags = parser.parse_args(arguments, argparse.Namespace(**stored))
        for name in sorted(stored.keys() - FREE_ON_RESUME):
            if (given := getattr(flags, name)) != stored[name]:
                parser.error(f"the run has {name} {stored[name]}, so it cannot resume with {given}")
        return flags
    if flags.resume and not flags.dataset:
        parser.error(f"{flags.output} holds no run to resume; to start one there, give --dataset")
    dataset = flags.dataset or "synthetic"
    parser.set_defaults(
        dataset=dataset,
        **(CRI if flags.model == "cri" else SCRL),
        instances=2 if flags.dataset == "vcm" else 4,
        weights=f"timm/{flags.backbone}.tv_in1k",
        output=f"runs/{dataset}-{flags.model}-{time.strftime('%Y%m%d-%H%M%S')}",
    )
    flags = parser.parse_args(arguments)
    flags.resume = False
    for name, least in LEAST.items():
        if (value := getattr(flags, name)) is not None and np.any(np.less(value, least)):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}, got {value}")
    return flags


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def open_run(flags: argparse.Namespace, records: list[Record], world: World) -> Run:
    names: dict[str, Any] = {n: getattr(flags, n) for n in ("model", "backbone", "ablation", "wrt")}
    settings = RunSettings(
        identities=sorted({record.identity for record in records}),
        image_size=flags.image_size,
        resample="bilinear" if flags.model == "cri" else "lanczos",
        recipe={**vars(flags), "processes": world.size},
        **names,
    )
    if not flags.resume:
        return Run.create(flags.output, settings)
    run = Run.open(flags.output)
    if run.settings.identities != settings.identities:
        raise ValueError(f"{flags.root} no longer has the training identities that the run had")
    run.settings = settings
    return run


def train(flags: argparse.Namespace, records: list[Record], world: World) -> None:
    is_cri, leads = flags.model == "cri", world.rank == 0
    run = open_run(flags, records, world)
    if run.epoch > flags.epochs:
        raise ValueError(f"--epochs is {flags.epochs}, but the run has finished {run.epoch}")
    if run.epoch == flags.epochs:
        return
    sampler = IdentitySampler(
        records,
        flags.identities,
        flags.instances,
        steps=flags.steps_per_epoch,
        replacement=not is_cri,
        seed=flags.seed,
        rank=world.rank,
        world_size=world.size,
    )
    size, resample = run.settings.image_size, run.settings.resample
    loader = Loader(
        records, size, resample=resample, shapes=flags.model == "scrl", device=world.device
    )

    torch.manual_seed(flags.seed)
    torch.backends.cudnn.benchmark = True
    steps = len(sampler.epoch(0)) * (flags.epochs - run.epoch)
    trainer = Trainer(
        run.settings.build(None if flags.resume or flags.weights == "none" else flags.weights),
        rate=flags.rate,
        classifier_rate=flags.rate if is_cri else 2 * flags.rate,
        compile=worth_compiling(world.device, steps) if flags.compile is None else flags.compile,
    )
    if flags.resume:
        run.restore(trainer)
    elif leads:
        run.save(trainer, epoch=0)

    for epoch in range(run.epoch, flags.epochs):
        # An epoch's randomness comes from its number, so a resumed run repeats it exactly.
        seed = int(np.random.SeedSequence([flags.seed, epoch, world.rank]).generate_state(1)[0])
        generator = torch.Generator(world.device).manual_seed(seed)
        trainer.scale_rates(rate_factor(epoch, flags.warmup, flags.milestones))
        batches, logged, weights = sampler.epoch(epoch), [], []
        label = f"Epoch {epoch + 1}/{flags.epochs}"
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


def main(arguments: Sequence[str] | None = None) -> Report:
    flags, world = parse(arguments), join_world()
    dataset = evaluate.read_dataset(flags.dataset, flags.root, flags.shapes, flags.split)
    if flags.model == "scrl" and not dataset.train[0].shape_paths:
        raise ValueError("ScRL trains with shape maps: give --shapes (make_shapes.py makes them)")
    dataset.protocol()  # A test set that cannot be scored should fail now, not after training.
    train(flags, dataset.train, world)
    if world.size > 1:
        torch.distributed.barrier()  # Until the last checkpoint is written.
    if world.rank == 0:
        print(f"The run is in {flags.output}")
    moved = ["--root", flags.root] if flags.root else []
    return evaluate.main([flags.output, *moved, "--json", f"{flags.output}/report.json"])[0]


if __name__ == "__main__":
    evaluate.run_command(main)
