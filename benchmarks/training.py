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
from itertools import pairwise

import torch
from paper_style import PaperTrainer, paper_style
from timing import DEVICE, SMALL, hardware, measure, peak_bytes

from vireid.data import IdentitySampler, Loader, Record, augment, read_dataset
from vireid.embedding import Embedder, load_embedder
from vireid.evaluation import score
from vireid.models import InferenceNetwork, ScRL
from vireid.modules import ISR
from vireid.training import Run, RunSettings, Trainer, rate_factor

GPU = DEVICE.type == "cuda"
SIZE = (32, 16) if SMALL else (384, 144)
TRAINED_BACKBONE, TRAINED_SIZE, STEPS = (
    ("resnet50", SIZE, 696) if GPU else ("resnet18", (96, 48), 3)
)
if SMALL:
    TRAINED_SIZE, STEPS = SIZE, 1
PEOPLE_PER_BATCH = 2 if SMALL else 8
BATCH = 8 * PEOPLE_PER_BATCH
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
    """Train, and yield the number of finished epochs after each."""
    is_cri, has_shapes = settings.model == "cri", settings.model == "scrl"
    sampler = IdentitySampler(
        records, PEOPLE_PER_BATCH, 4, steps=steps, replacement=not is_cri, seed=seed
    )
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
    images, rows = (
        torch.randn(BATCH, 3, *TRAINED_SIZE, device=DEVICE),
        torch.arange(BATCH, device=DEVICE),
    )
    step = partial(
        trainer.step, images, rows % 8 > 3, rows // 8, images if model == "scrl" else None
    )
    step()
    forget_peak()
    repeats = 20 if GPU else 1
    seconds = measure(lambda: [step() for _ in range(repeats)], repeats=3).median / repeats
    return seconds, torch.cuda.max_memory_reserved() if GPU else 0


def our_step(model: str, flags: argparse.Namespace, steps: int) -> tuple[float, int]:
    """The last of three epochs: loading, augmenting, reading the losses and, on a GPU, saving."""
    records = flags.dataset.train
    settings = settings_for(records, model)
    trainer, ends = Trainer(settings.build(), compile=GPU), [time.perf_counter()]
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(folder, settings)
        for epoch in train_epochs(trainer, settings, records, epochs=3, steps=steps):
            if GPU and steps == STEPS:  # Fewer steps are no epoch to charge a checkpoint to.
                run.save(trainer, epoch)
            if epoch == 1:
                forget_peak()
            ends.append(time.perf_counter())
    first, _, last = (end - start for start, end in pairwise(ends))
    print(f"  {model}: compiling and filling the cache took {max(0, first - last):.0f} s")
    return last / steps, torch.cuda.max_memory_reserved() if GPU else 0


def training(
    flags: argparse.Namespace,
    models: Sequence[str] = ("scrl", "baseline", "cri"),
    steps: int = STEPS,
) -> None:
    print(f"Training {TRAINED_BACKBONE} at {TRAINED_SIZE}, batch {BATCH}, on {DEVICE.type}")
    for model in models:
        results = []
        for work in (partial(paper_step, model), partial(our_step, model, flags, steps)):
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


def fitted_model(steady: bool) -> ScRL:
    """An untrained ScRL with fitted statistics and its attention awake, as training leaves them.

    Untrained blocks magnify rounding, which rules out half precision. A steady model's blocks each
    add little to their input, so that it can be timed without downloading trained weights.
    """
    torch.manual_seed(0)
    model = ScRL(395, "resnet18" if SMALL else "resnet50")
    with torch.no_grad():
        for attention in (model.afe.fuse, *model.afe.enhance):
            attention.norm.weight.fill_(0.1)
        for layer in model.modules():
            if hasattr(layer, "momentum"):
                layer.momentum = 1.0
            if steady and hasattr(layer, "bn2"):
                getattr(layer, "bn3", layer.bn2).weight.fill_(0.1)
        model(torch.randn(8, 3, *SIZE), torch.arange(8) % 2 == 0)
    return model


def time_embedding(device: torch.device, batch: int, steady: bool = True) -> float:
    """Print the speed, and return the least cosine with the plain model on the CPU."""
    model = fitted_model(steady)
    plain, fast = paper_style(copy.deepcopy(model)).to(device), InferenceNetwork(model, device)
    inputs = torch.randn(batch, 3, *SIZE).to(device), (torch.arange(batch) % 2 == 0).to(device)
    # On a GPU, enough batches to include the regular comparison with float32.
    count = 1 if device.type == "cpu" else 8
    slow, quick = (
        measure(lambda f=f: [f(*inputs) for _ in range(count)], repeats=3).median / count
        for f in (plain.embed, fast)
    )
    expected = model.embed(*(tensor[-8:].cpu() for tensor in inputs))
    cosine = float((expected * fast(*inputs)[-8:].cpu()).sum(1).min())
    print(
        f"Embedding {'a steady' if steady else 'an untrained'} ScRL, batch {batch}, on "
        f"{device.type} in {fast.precision}: {quick:.3g} s against {slow:.3g}: "
        f"{slow / quick:.2f}×, {batch / quick:,.1f} images/s, least cosine {cosine:.6f}"
    )
    return cosine


def embedding(_: argparse.Namespace) -> None:
    for device, batch in [(DEVICE, 256)] * GPU + [(torch.device("cpu"), n) for n in (2, 64)]:
        time_embedding(device, batch)


def loading(flags: argparse.Namespace) -> None:
    people = sorted({record.identity for record in flags.dataset.train})[:30]
    records = [record for record in flags.dataset.train if record.identity in people]
    batches = IdentitySampler(
        records, PEOPLE_PER_BATCH, steps=2 if SMALL else 30, replacement=False
    ).epoch(0)
    make = partial(Loader, records, SIZE, shapes=True, device=DEVICE)
    streamed, cached = make(cache_bytes=0), make()
    for label, work in {
        "decoding": lambda: [None for _ in streamed.batches(batches)],
        "from memory": lambda: [None for _ in cached.batches(batches)],
        "and augmenting": lambda: [
            augment(*batch[:2]) and None for batch in cached.batches(batches)
        ],
    }.items():
        rate = BATCH * len(batches) / measure(work, repeats=3).median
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


def score_every_setting(run_folder: str, flags: argparse.Namespace, shots: Sequence[int]) -> None:
    dataset = read_dataset("sysu", flags.root)
    features = load_embedder(run_folder).embed_records(dataset.test, progress=False)
    for mode in ("all", "indoor"):
        for count in shots:
            score(features, dataset.protocol(mode=mode, shots=count), rerank="hhcr", device=DEVICE)


def evaluation(flags: argparse.Namespace, shots: Sequence[int] = (1, 10)) -> None:
    records = flags.dataset.train
    settings = settings_for(records)
    trainer = Trainer(settings.build())
    with tempfile.TemporaryDirectory() as folder:
        run = Run.create(folder, settings)
        for epoch in train_epochs(trainer, settings, records, epochs=1, steps=2):
            run.save(trainer, epoch)
        seconds = measure(
            partial(score_every_setting, folder, flags, shots), repeats=1, warm_ups=0
        ).median
    print(
        f"SYSU-MM01's evaluation with hhcr, both modes, shots {list(shots)}, "
        f"{TRAINED_BACKBONE} at {TRAINED_SIZE}: {seconds:.1f} s"
    )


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
