"""Time training, embedding, loading and ISR against the same networks run paper-style.

With a GPU everything runs at the papers' size. Without one, the training rows shrink to ResNet-18
at 96×48. Give a SYSU-MM01 tree to use its files and to add the evaluation and accuracy rows.
"""

import argparse
import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from paper_style import PaperTrainer, paper_style
from timing import DEVICE, hardware, measure, peak_bytes

from vireid.data import IdentitySampler, Loader, Record, augment, read_dataset
from vireid.embedding import Embedder, load_embedder
from vireid.evaluation import score
from vireid.models import InferenceNetwork, ScRL
from vireid.modules import ISR
from vireid.training import Run, RunSettings, Trainer, rate_factor

GPU = DEVICE.type == "cuda"
SIZE = (384, 144)
TRAINED_BACKBONE, TRAINED_SIZE, STEPS = (
    ("resnet50", SIZE, 696) if GPU else ("resnet18", (96, 48), 3)
)
WEIGHTS = f"timm/{TRAINED_BACKBONE}.tv_in1k"
STEPS_PER_LOG = 50


def settings_for(records: list[Record], model: str = "scrl") -> RunSettings:
    people = sorted({record.identity for record in records})
    resample = "bilinear" if model == "cri" else "lanczos"
    return RunSettings(people, model, TRAINED_BACKBONE, image_size=TRAINED_SIZE, resample=resample)


def train_epochs(
    trainer: Trainer | PaperTrainer,
    settings: RunSettings,
    records: list[Record],
    *,
    epochs: int,
    steps: int,
    seed: int = 0,
    milestones: Sequence[int] = (),
) -> Iterator[int]:
    """Train on batches of 64, and yield the number of finished epochs after each."""
    is_cri, has_shapes = settings.model == "cri", settings.model == "scrl"
    sampler = IdentitySampler(records, 8, 4, steps=steps, replacement=not is_cri, seed=seed)
    loader = Loader(
        records, settings.image_size, resample=settings.resample, shapes=has_shapes, device=DEVICE
    )
    recipe, generator = "cri" if is_cri else "scrl", torch.Generator(DEVICE).manual_seed(seed)
    for epoch in range(epochs):
        trainer.scale_rates(rate_factor(epoch, warmup=1, milestones=milestones))
        for step, batch in enumerate(loader.batches(sampler.epoch(epoch)), start=1):
            images, shapes = augment(batch.images, batch.shapes, recipe=recipe, generator=generator)
            trainer.step(images, batch.infrared, batch.labels, shapes)
            if step % STEPS_PER_LOG == 0 or step == steps:
                trainer.summary()
        yield epoch + 1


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
    """The last of three epochs: loading, augmenting, reading the losses and, on a GPU, saving."""
    records = flags.dataset.train
    settings = settings_for(records, model)
    trainer, ends = Trainer(settings.build(), compile=GPU), []
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(folder, settings)
        for epoch in train_epochs(trainer, settings, records, epochs=3, steps=STEPS):
            if GPU:  # Three steps on the CPU are no epoch to charge a checkpoint to.
                run.save(trainer, epoch)
            if epoch == 1:
                forget_peak()
            ends.append(time.perf_counter())
    return (ends[-1] - ends[-2]) / STEPS, torch.cuda.max_memory_reserved() if GPU else 0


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


def score_every_setting(run_folder: str, flags: argparse.Namespace) -> None:
    dataset = read_dataset("sysu", flags.root)
    features = load_embedder(run_folder).embed_records(dataset.test, progress=False)
    for mode in ("all", "indoor"):
        for shots in (1, 10):
            score(features, dataset.protocol(mode=mode, shots=shots), rerank="hhcr", device=DEVICE)


def evaluation(flags: argparse.Namespace) -> None:
    records = flags.dataset.train
    settings = settings_for(records)
    trainer = Trainer(settings.build())
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(folder, settings)
        for epoch in train_epochs(trainer, settings, records, epochs=1, steps=2):
            run.save(trainer, epoch)
        seconds = measure(partial(score_every_setting, folder, flags), repeats=1, warm_ups=0).median
    print(f"SYSU-MM01's whole evaluation, {TRAINED_BACKBONE} at {TRAINED_SIZE}: {seconds:.1f} s")


def accuracy(flags: argparse.Namespace) -> None:
    dataset = flags.dataset
    settings = settings_for(dataset.train)
    recipe = {"epochs": 4, "milestones": [3], "steps": 100 if GPU else 3}
    for label, make in (("fast", partial(Trainer, compile=GPU)), ("paper-style", PaperTrainer)):
        scores = []
        for seed in range(3):
            torch.manual_seed(seed)
            trainer = make(settings.build(WEIGHTS))
            for _ in train_epochs(trainer, settings, dataset.train, seed=seed, **recipe):
                pass
            model = settings.build()  # The plain layers keep their weights' names.
            model.load_state_dict(trainer.model.state_dict())
            features = Embedder(model, TRAINED_SIZE).embed_records(dataset.test, progress=False)
            scores.append(100 * score(features, dataset.protocol(), device=DEVICE).plain.mean_ap)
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
    flags.dataset = read_dataset(name, flags.root, flags.shapes)
    torch.backends.cudnn.benchmark = True  # As train.py sets it, so for the baselines too.
    print(hardware())
    for row in flags.rows or allowed:
        rows[row](flags)


if __name__ == "__main__":
    main()
