"""Time training, embedding, loading and ISR against the same networks run paper-style.

With a GPU everything runs at the papers' size. Without one, the training rows shrink to ResNet-18
at 96×48. Give a SYSU-MM01 tree to use its files and to add the evaluation and accuracy rows.
"""

import argparse
import contextlib
import copy
import gc
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from paper_style import PaperTrainer, paper_style
from timing import DEVICE, hardware, measure, peak_bytes

from vireid.data import IdentitySampler, Loader, augment
from vireid.models import InferenceNetwork, ScRL
from vireid.modules import ISR
from vireid.training import Run, RunSettings, Trainer

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import evaluate
import train

GPU = DEVICE.type == "cuda"
SIZE = (384, 144)
TRAINED_BACKBONE, TRAINED_SIZE, STEPS = (
    ("resnet50", SIZE, 696) if GPU else ("resnet18", (96, 48), 3)
)


@contextlib.contextmanager
def scratch_run(flags: argparse.Namespace, *extra: str) -> Iterator[list[str]]:
    """Arguments for train.py, whose run and output are thrown away."""
    data = ["--dataset=sysu", "--root", flags.root, "--shapes", flags.shapes] if flags.root else []
    network = ["--backbone", TRAINED_BACKBONE, "--image-size", *map(str, TRAINED_SIZE)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield [*data, *network, "--identities=8", *extra, "--output", folder]


def forget_peak() -> None:
    """Leave compiling and cuDNN's trials out of the memory figure."""
    if GPU:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def paper_step(model: str) -> tuple[float, int]:
    trainer = PaperTrainer(RunSettings(list(range(395)), model, TRAINED_BACKBONE).build())
    images, rows = torch.randn(64, 3, *TRAINED_SIZE, device=DEVICE), torch.arange(64, device=DEVICE)
    step = partial(
        trainer.step, images, rows % 8 > 3, rows // 8, images if model == "scrl" else None
    )
    step()
    forget_peak()
    repeats = 20 if GPU else 1
    seconds = measure(lambda: [step() for _ in range(repeats)], repeats=3).median / repeats
    return seconds, torch.cuda.max_memory_reserved() if GPU else 0


def our_step(model: str, flags: argparse.Namespace) -> tuple[float, int]:
    """The last of three epochs of train.py: loading, augmenting, logging and, on a GPU, saving."""
    saves, save = [], Run.save

    def timed_save(*arguments: object, **keywords: object) -> None:
        if GPU:  # Three steps on the CPU are no epoch to charge a checkpoint to.
            save(*arguments, **keywords)
        if len(saves) == 1:
            forget_peak()
        saves.append(time.perf_counter())

    options = ["--model", model, "--weights=none", "--epochs=3", f"--steps-per-epoch={STEPS}"]
    with scratch_run(flags, *options, *["--compile"] * GPU) as arguments:
        with mock.patch.object(Run, "save", timed_save):
            train.train(train.parse(arguments), flags.dataset.train, train.join_world())
        return (saves[-1] - saves[-2]) / STEPS, torch.cuda.max_memory_reserved() if GPU else 0


def training(flags: argparse.Namespace) -> None:
    print(f"Training {TRAINED_BACKBONE} at {TRAINED_SIZE}, batch 64, on {DEVICE.type}")
    for model in ("scrl", "baseline", "cri"):
        results = []
        for work in (partial(paper_step, model), partial(our_step, model, flags)):
            torch.compiler.reset()
            forget_peak()
            results.append(work())
        (slow, large), (fast, small) = results
        memory = (
            f", {small / 1e9:.1f} GB against {large / 1e9:.1f} ({small / large:.0%})" if GPU else ""
        )
        print(
            f"  {model}: {1e3 * fast:.0f} ms against {1e3 * slow:.0f}: {slow / fast:.2f}×{memory}"
        )


def embedding(_: argparse.Namespace) -> None:
    model = ScRL(395)
    with torch.no_grad():  # Fit the statistics, and wake the attention, as training would.
        for attention in (model.afe.fuse, *model.afe.enhance):
            attention.norm.weight.fill_(0.1)
        for norm in model.modules():
            if hasattr(norm, "momentum"):
                norm.momentum = 1.0
        model(torch.randn(8, 3, *SIZE), torch.arange(8) % 2 == 0)
    for device, batch in [(DEVICE, 256)] * GPU + [(torch.device("cpu"), n) for n in (2, 64)]:
        plain, fast = paper_style(copy.deepcopy(model)).to(device), InferenceNetwork(model, device)
        inputs = torch.randn(batch, 3, *SIZE).to(device), (torch.arange(batch) % 2 == 0).to(device)
        slow, quick = (measure(partial(f, *inputs), repeats=3) for f in (plain.embed, fast))
        few = [tensor[:8] for tensor in inputs]
        cosine = (plain.embed(*few) * fast(*few)).sum(1).min()
        print(
            f"Embedding ScRL, batch {batch}, on {device.type}: {quick} against {slow}: "
            f"{slow.median / quick.median:.2f}×, {batch / quick.median:.1f} images/s, "
            f"least cosine {cosine:.6f}"
        )


def loading(flags: argparse.Namespace) -> None:
    people = sorted({record.identity for record in flags.dataset.train})[:30]
    records = [record for record in flags.dataset.train if record.identity in people]
    batches = IdentitySampler(records, steps=30, replacement=False).epoch(0)
    make = partial(Loader, records, SIZE, shapes=True, device=DEVICE)
    streamed, cached = make(cache_bytes=0), make()
    for label, work in {
        "decoding": lambda: [None for _ in streamed.batches(batches)],
        "from memory": lambda: [None for _ in cached.batches(batches)],
        "and augmenting": lambda: [
            augment(*batch[:2]) and None for batch in cached.batches(batches)
        ],
    }.items():
        rate = 64 * len(batches) / measure(work, repeats=3).median
        print(f"Loading images with shape maps at {SIZE}, {label}: {rate:,.0f} a second")


def isr(_: argparse.Namespace) -> None:
    block = ISR(256).to(DEVICE)
    for height in (96, 960):
        maps = torch.randn(8, 256, height, 36, device=DEVICE, requires_grad=True)
        maps = maps.contiguous(memory_format=torch.channels_last)

        def work(maps: torch.Tensor = maps) -> None:
            torch.autograd.grad(block(maps, maps).sum(), [maps, *block.parameters()])

        seconds, memory = measure(work), peak_bytes(work) / 1e6
        print(f"ISR forward and backward, {height * 36:,} positions: {seconds}, {memory:.0f} MB")


def evaluation(flags: argparse.Namespace) -> None:
    with scratch_run(flags, "--weights=none", "--epochs=1", "--steps-per-epoch=2") as arguments:
        train.train(train.parse(arguments), flags.dataset.train, train.join_world())
        whole = partial(evaluate.main, [arguments[-1], "--all", "--rerank=hhcr"])
        seconds = measure(whole, repeats=1, warm_ups=0).median
    print(f"SYSU-MM01's whole evaluation, {TRAINED_BACKBONE} at {TRAINED_SIZE}: {seconds:.1f} s")


def accuracy(flags: argparse.Namespace) -> None:
    recipe = [
        "--epochs=4",
        "--warmup=1",
        "--milestones=3",
        f"--steps-per-epoch={100 if GPU else 3}",
    ]
    for label, trainer in (("fast", Trainer), ("paper-style", PaperTrainer)):
        scores = []
        for seed in range(3):
            with (
                scratch_run(flags, *recipe, f"--seed={seed}", *["--compile"] * GPU) as arguments,
                mock.patch.object(train, "Trainer", trainer),
                # The plain layers compute the same, so their run may reload as ours.
                mock.patch("vireid.training.run._layers", return_value=set()),
            ):
                scores.append(100 * train.main(arguments).plain.mean_ap)
        mean, spread = statistics.mean(scores), statistics.stdev(scores)
        print(f"mAP after a short {label} run, three seeds: {mean:.1f} ± {spread:.1f}")


def main() -> None:
    rows = {row.__name__: row for row in (training, embedding, loading, isr, evaluation, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="a tree in SYSU-MM01's layout")
    parser.add_argument("--shapes", help="its shape maps")
    parser.add_argument("--rows", nargs="+", choices=rows, help="default: all that the data allows")
    flags = parser.parse_args()
    allowed = list(rows) if flags.root else list(rows)[:4]
    if bool(flags.root) != bool(flags.shapes) or set(flags.rows or ()) - set(allowed):
        parser.error("--root and --shapes go together, and evaluation and accuracy need them")
    name = "sysu" if flags.root else "synthetic"
    flags.dataset = evaluate.read_dataset(name, flags.root, flags.shapes, None)
    torch.backends.cudnn.benchmark = True  # As train.py sets it, so for the baselines too.
    print(hardware())
    for row in flags.rows or allowed:
        rows[row](flags)


if __name__ == "__main__":
    main()
