"""Time and memory of re-ranking, beside the usual dense forms.

Run: python benchmarks/rerank.py [ROW ...] [--features FILE]

Features are generated. "Clustered" ones have an identity, a camera-dependent pose and full-rank
noise; "noisy" ones have identities that barely show; "structureless" ones are noise alone.
With --features, the rows of a file are timed too: mapped to 2,048 wide, and repeated with a little
noise if there are too few.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import metrics
import torch
from rerank_baselines import cosine_search, dense_gnn, dense_k_reciprocal
from rerank_groups import stored_case
from timing import DEVICE, SMALL, Timing, hardware, measure, peak_bytes, sized
from torch import Tensor
from torch.nn.functional import normalize

from vireid.rerank import PreparedGallery, hhcr, hhcr_topk, hhcr_trials, k_reciprocal

ON_GPU = DEVICE.type == "cuda"
NOISE = {"clustered": 1.0, "noisy": 4.0, "structureless": 1e3}
LINE = "{:52}{:>19}{:>9}{:>19}{:>9}{:>8}  {}"
STORED: list[Tensor] = []
Work = Callable[[], object]


def features(kind: str, identities: int, *sizes: int, width: int = 2048) -> list[Tensor]:
    """One set of images for each size, all of the same people; the first is the queries."""
    torch.manual_seed(0)
    identities, sizes = sized(identities), tuple(map(sized, sizes))
    if kind == "stored":
        return resampled(sizes, width)
    people, poses = (torch.randn(n, width, device=DEVICE) for n in (identities, 4 * identities))
    sets = []
    for index, size in enumerate(sizes):
        ids = torch.randperm(size, device=DEVICE) % identities
        walks = 4 * ids + 2 * (index > 0) + torch.randint(2, (size,), device=DEVICE)
        rows = torch.randn(size, width, device=DEVICE).mul_(NOISE[kind])
        sets.append(rows.add_(people[ids]).add_(poses[walks], alpha=0.7))
    return sets


def resampled(sizes: tuple[int, ...], width: int) -> list[Tensor]:
    pool = normalize(STORED[0].to(DEVICE))
    pool = pool @ torch.linalg.qr(torch.randn(width, pool.shape[1], device=DEVICE)).Q.T
    rows = pool[torch.randperm(max(sum(sizes), len(pool)), device=DEVICE)[: sum(sizes)] % len(pool)]
    return list(rows.add_(torch.randn_like(rows), alpha=0.2 / width**0.5).split(sizes))


def shape(query: Tensor, gallery: Tensor) -> str:
    return f"{len(query):,} × {len(gallery):,}"


def cost(work: Work) -> tuple[Timing, int]:
    """Time and added memory. Work that takes many seconds runs only once."""
    start = time.perf_counter()
    memory = peak_bytes(work)
    seconds = time.perf_counter() - start
    if seconds > 10 and not ON_GPU:
        return Timing(seconds, 0), memory
    return measure(
        work, repeats=1 if seconds > 3 else 25 if seconds < 0.1 else 3, warm_ups=0
    ), memory


def report(name: str, ours: Work, baseline: Work | None, target: str) -> None:
    timing, memory = cost(ours)
    cells = ["", "", ""]
    if baseline:
        try:
            theirs, their_memory = cost(baseline)
            ratio = theirs.median / timing.median
            cells = [str(theirs), f"{their_memory / 1e9:.2f} GB", f"{ratio:.2f}×"]
        except torch.OutOfMemoryError:
            cells[0] = "does not fit"
    print(LINE.format(name, str(timing), f"{memory / 1e9:.2f} GB", *cells, target), flush=True)


def against_gnn(identities: int, queries: int, items: int, target: str, *kinds: str) -> None:
    for kind in kinds or [*NOISE, *["stored"] * len(STORED)]:
        pair = features(kind, identities, queries, items)
        goal = target if kind in ("clustered", "stored") else "" if ON_GPU else "1×"
        name = f"hhcr {shape(*pair)}, {kind}"
        report(name, partial(hhcr, *pair), partial(dense_gnn, *pair), goal)


def sysu(*kinds: str) -> None:
    for items in (301, 3010):
        against_gnn(96, 3803, items, "1×" if ON_GPU else "3×", *kinds)


def trials() -> None:
    for kind in ["clustered", *["stored"] * len(STORED)]:
        query, *galleries = features(kind, 96, 3803, *[301] * 10)
        report(
            f"hhcr_trials, ten of {shape(query, galleries[0])}, {kind}",
            partial(lambda q, gs: list(hhcr_trials(q, gs)), query, galleries),
            partial(lambda q, gs: [dense_gnn(q, g) for g in gs], query, galleries),
            "2×" if ON_GPU else "6×",
        )


def published() -> None:
    pair = features("clustered", 96, 3803, 301)
    ours, theirs = partial(hhcr, *pair, published=True), partial(dense_gnn, *pair)
    report(f"hhcr_published {shape(*pair)}", ours, theirs, "2×")


def market(*kinds: str) -> None:
    against_gnn(750, 3368, 15913, "2×" if ON_GPU else "8×", *kinds)


def large() -> None:
    if ON_GPU:
        against_gnn(2000, 10_000, 40_000, "5×", "clustered")
    else:
        pair = features("clustered", 2000, 10_000, 40_000)
        report(f"hhcr {shape(*pair)}, clustered", partial(hhcr, *pair), None, "must fit")


def reciprocal() -> None:
    pair = features("clustered", 96, 3803, 301)
    ours, theirs = partial(k_reciprocal, *pair), partial(dense_k_reciprocal, *pair)
    report(f"k_reciprocal {shape(*pair)}", ours, theirs, "5×")


def topk() -> None:
    pair = features("clustered", 2000, 5000, 45_000)
    report(f"hhcr_topk {shape(*pair)}", partial(hhcr_topk, *pair, 100), None, "under 2 GB")
    if ON_GPU or SMALL:
        pair = features("clustered", 50_000, 10_000, 1_000_000, width=512)
        name = f"hhcr_topk {shape(*pair)}, width 512"
        report(name, partial(hhcr_topk, *pair, 100), None, "under 60 s")


def single() -> None:
    query, gallery = features("clustered", 5000, 1, 100_000, width=256)
    report(
        f"PreparedGallery, one query in {len(gallery):,}, width 256",
        partial(PreparedGallery(gallery).topk, query, 10),
        partial(cosine_search, query, normalize(gallery), 10),
        "0.5×",
    )


ROWS = {
    row.__name__: row for row in (sysu, trials, published, market, large, reciprocal, topk, single)
}


def heading() -> None:
    print("Width 2,048 unless stated; ratio is baseline time over ours")
    print(LINE.format("work", "vireid", "memory", "baseline", "memory", "ratio", "target"))


def main() -> None:
    names = [*ROWS, "evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}")
    parser.add_argument("--features", type=Path, metavar="FILE", help="as for rerank_accuracy.py")
    flags = parser.parse_args()
    chosen = flags.rows or names
    if flags.features:
        STORED.append(torch.as_tensor(stored_case(flags.features).features.features))
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(names)}")
    print(hardware())
    heading()
    for name, row in ROWS.items():
        if name in chosen:
            row()
    if "evaluate" in chosen:
        print()
        metrics.main()


if __name__ == "__main__":
    main()
