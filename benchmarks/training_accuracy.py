"""What ScRL's blocks and each recipe give on a folder dataset, over several seeds.

Run: python benchmarks/training_accuracy.py ROOT --shapes DIR --output DIR

blocks   ScRL against its baseline, at equal steps.
parts    The paper's Table 5 with two controls: shuffled maps, and a second head with no maps.
recipes  Every recipe at equal training time, in a short run and in one four times as long.
         AGW and CAJ need a torchvision ResNet, so other backbones do not get this table.

Each run has ten epochs, with a warm-up first and a tenth of the rate in the last two. All else is
the recipe's own. Run the command again to go on after an interruption.
"""

import argparse
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timing import DEVICE, hardware, measure
from torchvision.models import list_models

from vireid.cli import run_command
from vireid.data import Batch, augment_batch, read_dataset
from vireid.evaluation import results_table
from vireid.models import backbone_defaults
from vireid.training import RunSettings, Trainer

HERE = Path(__file__).resolve().parent
TRAIN = HERE.parent / "examples/train.py"
EPOCHS = 10
RESNETS = list_models(include="*resne*")
THREADS = torch.get_num_threads()
BACKBONES = [
    ("resnet18", "64", "32"),
    ("convnext_atto", "128", "64"),
    ("vit_small_patch14_dinov2", "112", "56"),
]
RECIPES = {"Baseline": "baseline", "ScRL": "scrl", "CRI": "cri", "AGW": "agw", "CAJ": "caj"}
RECIPES |= {"Striped (ours)": "striped"}
PARTS = {"Baseline": "baseline", "+SFP": "sfp", "+ISR": "sfp-isr", "+AFE": "scrl"}
PARTS |= {"+AFE, maps shuffled": "shuffled", "Second head, no maps": "second-head"}


class Row(NamedTuple):
    backbone: tuple[str, str, str]  # Its name, and the pictures' height and width.
    variant: str
    epoch_steps: int

    def folder(self, output: Path, seed: int) -> Path:
        steps = EPOCHS * self.epoch_steps
        return output / "-".join(self.backbone) / f"{self.variant}-{steps}-seed{seed}"


def tables(flags: argparse.Namespace) -> Iterator[tuple[str, dict[str, Row]]]:
    for backbone in map(tuple, flags.backbone or BACKBONES):
        about, length = "{} at {}×{}".format(*backbone), flags.steps // EPOCHS
        for name, rows in ("blocks", {"Baseline": "baseline", "ScRL": "scrl"}), ("parts", PARTS):
            if name in flags.tables:
                title = f"{name}, {about}, {EPOCHS * length} steps"
                yield title, {label: Row(backbone, one, length) for label, one in rows.items()}
        if "recipes" in flags.tables and backbone[0] in RESNETS:
            seconds = step_times(backbone, flags)
            for steps in (max(1, length // 4), length):
                rows = {}
                for label, model in RECIPES.items():
                    own = max(1, round(steps * seconds["baseline"] / seconds[model]))
                    rows[f"{label}, {EPOCHS * own} steps"] = Row(backbone, model, own)
                yield f"recipes, {about}, the time of {EPOCHS * steps} baseline steps", rows


def step_times(backbone: tuple[str, str, str], flags: argparse.Namespace) -> dict[str, float]:
    """Seconds for a step of each recipe. They are kept, so that a second call plans alike."""
    file = flags.output / "-".join(backbone) / "seconds.json"
    if not file.exists():
        script, size, seconds = runpy.run_path(str(TRAIN)), tuple(map(int, backbone[1:])), {}
        torch.set_num_threads(threads(flags))
        for name, recipe in script["RECIPES"].items():
            model = RunSettings(list(range(250)), name, backbone[0], image_size=size).build()
            trainer = Trainer(model, **script["optimiser"](model, recipe), ema=recipe.get("ema"))
            rows = torch.arange(2 * flags.instances * recipe["identities"], device=DEVICE)
            pixels = torch.randint(256, (len(rows), 4, *size), dtype=torch.uint8, device=DEVICE)
            shapes = pixels[:, 3:] if name == "scrl" else None
            batch = Batch(pixels[:, :3], shapes, rows % 2 == 0, rows // (2 * flags.instances))
            work = partial(step, trainer, batch, recipe["augmentation"])
            seconds[name] = measure(work, warm_ups=2).median
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(seconds))
    return json.loads(file.read_text())


def step(trainer: Trainer, batch: Batch, augmentation: Any) -> None:
    images, shapes, infrared, labels = augment_batch(batch, augmentation)
    trainer.step(images, infrared, labels, shapes)


def threads(flags: argparse.Namespace) -> int:
    return max(1, THREADS // flags.jobs)


def shuffle_maps(flags: argparse.Namespace) -> None:
    """Give each training picture the map of a random one in its modality."""
    records = read_dataset("folder", flags.root, flags.shapes).train
    for modality in ("visible", "infrared"):
        maps = [path for one in records if one.modality == modality for path in one.shape_paths]
        for path, other in zip(maps, random.Random(0).sample(maps, len(maps)), strict=True):
            copy = flags.output / "shuffled-maps" / path.relative_to(flags.shapes)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(other, copy)


def training_flags(row: Row, flags: argparse.Namespace) -> list[Any]:
    name, *size = row.backbone
    if row.variant == "second-head":
        own = backbone_defaults(name)  # A builder brings no weights or filter.
        choice = ["--model", "baseline", "--builder", f"{HERE / 'second_head.py'}:SecondHead"]
        choice += ["--weights", own["weights"], "--resample", own.get("resample", "lanczos")]
    elif row.variant == "shuffled":
        choice = ["--shapes", flags.output / "shuffled-maps"]
    else:
        choice = ["--model" if row.variant in RECIPES.values() else "--ablation", row.variant]
    return [
        *("--dataset", "folder", "--root", flags.root, "--shapes", flags.shapes),
        *("--backbone", name, "--image-size", *size, "--instances", flags.instances),
        *("--epochs", EPOCHS, "--steps-per-epoch", row.epoch_steps, "--milestones", 8),
        *("--warmup", 2 if name in RESNETS else 1),  # The papers' first epoch counts as none.
        *choice,
        *(["--weights", "none"] if flags.untrained else []),
    ]


def train(flags: argparse.Namespace, row: Row, seed: int) -> str | None:
    """Train and score one run, unless that is done. If it fails, say why."""
    folder = row.folder(flags.output, seed)
    if (folder / "report.json").exists():
        return None
    print(f"Training {folder}", file=sys.stderr)
    given = [*training_flags(row, flags), "--seed", seed, "--output", folder, "--resume"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads(flags))}
    command = [sys.executable, *map(str, (TRAIN, *given))]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        return f"{folder} failed: {(done.stderr.splitlines() or ['it was killed'])[-1]}"
    (folder / "checkpoint.pt").unlink()  # Dozens of them would fill a disk.
    return None


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=style)
    add, names = parser.add_argument, ["blocks", "parts", "recipes"]
    add("root", type=full_path, help="a folder tree or a CSV file")
    add("--shapes", type=full_path, required=True, help="the folder of shape maps")
    add("--output", type=full_path, required=True, help="gets each run's report")
    add("--tables", nargs="+", choices=names, default=names)
    add("--backbone", nargs=3, action="append", metavar=("NAME", "H", "W"), help="may be repeated")
    add("--steps", type=int, default=200, help="of each run, and of the baseline's long one")
    add("--instances", type=int, default=2, help="per identity and modality")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--jobs", type=int, default=1, help="runs at a time")
    add("--untrained", action="store_true", help="start from random weights")
    flags = parser.parse_args(arguments)
    if flags.steps < EPOCHS or flags.jobs < 1:
        parser.error(f"--steps must be at least {EPOCHS}, and --jobs at least 1")
    return flags


def full_path(name: str) -> Path:
    return Path(name).expanduser().resolve()


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parse(arguments)
    flags.output.mkdir(parents=True, exist_ok=True)
    record = flags.output / "settings.txt"
    settings = f"{flags.root}, {flags.shapes}, {flags.instances=}, {flags.untrained=}"
    if record.exists() and record.read_text("utf-8") != settings:
        raise ValueError(f"{flags.output} holds runs with other settings; name another folder")
    read_dataset("folder", flags.root, flags.shapes).protocol()  # It needs test people.
    if "parts" in flags.tables:
        shuffle_maps(flags)
    record.write_text(settings, "utf-8")
    print(hardware())
    for title, rows in tables(flags):
        runs = [(row, seed) for seed in flags.seeds for row in rows.values()]
        with ThreadPoolExecutor(flags.jobs) as pool:
            failures = list(filter(None, pool.map(partial(train, flags), *zip(*runs, strict=True))))
        reports = {}
        for label, row in rows.items():
            files = [row.folder(flags.output, seed) / "report.json" for seed in flags.seeds]
            if finished := [file for file in files if file.exists()]:
                reports[label] = finished
        if (baseline := next(iter(rows))) not in reports:
            raise ValueError(failures[0])
        table = results_table(reports, baseline=baseline, notes=False)
        print(f"\n{title}, seeds {flags.seeds}", table, *failures, sep="\n", flush=True)


if __name__ == "__main__":
    run_command(main)
