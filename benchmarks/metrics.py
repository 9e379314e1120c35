"""Time `evaluate` under the SYSU rule against `numpy.argsort` of the same matrix.

Run: python benchmarks/metrics.py
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from timing import DEVICE, hardware, measure, sized

from vireid.metrics import evaluate

QUERIES = sized(3803)
TARGETS = {301: 4.0, 3010: 1.2}  # Gallery size: the largest acceptable ratio.


def cases(size: int) -> Iterator[tuple[str, np.ndarray, tuple[np.ndarray, ...]]]:
    """Yield a name, distances and the four label arrays."""
    rng = np.random.default_rng(0)
    cameras = rng.choice([3, 6], QUERIES), rng.choice([1, 2, 4, 5], size)

    def draw(identities: int, separation: float) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        ids = rng.integers(identities, size=QUERIES), rng.integers(identities, size=size)
        distances = rng.normal(1, 0.1, (QUERIES, size)) - separation * (ids[0][:, None] == ids[1])
        return distances, (*ids, *cameras)

    good, labels = draw(96, 0.3)
    yield "good features", good.astype(np.float32), labels
    yield "negative distances", (good - 1).astype(np.float32), labels
    yield "float64", good, labels
    yield "ties (steps of 0.01)", good.round(2).astype(np.float32), labels
    yield "ties in float64", good.round(2), labels
    yield "ties (steps of 0.1)", good.round(1).astype(np.float32), labels
    yield "ties (two values)", (good > 1).astype(np.float32), labels
    for name, identities, separation in (("poor features", 96, 0), ("many positives", 3, 0.1)):
        distances, labels = draw(identities, separation)
        yield name, distances.astype(np.float32), labels


def table(most_cases: int | None = None) -> None:
    line = "{:14}{:22}{:>20}{:>20}{:>7}{:>8}" + ("{:>20}" if DEVICE.type == "cuda" else "")
    print(line.format("size", "case", "numpy.argsort", "evaluate", "ratio", "target", "on the GPU"))
    for size, target in TARGETS.items():
        for name, distances, labels in islice(cases(size), most_cases):
            baseline = measure(partial(np.argsort, distances, axis=1))
            ours = measure(partial(evaluate, distances, *labels, protocol="sysu"))
            cells = [str(baseline), str(ours), f"{ours.median / baseline.median:.2f}", target]
            if DEVICE.type == "cuda":
                on_gpu = torch.from_numpy(distances).to(DEVICE)
                cells.append(str(measure(partial(evaluate, on_gpu, *labels, protocol="sysu"))))
            print(line.format(f"{QUERIES} × {size}", name, *cells), flush=True)


def main() -> None:
    print(f"evaluate, SYSU rule; {hardware()}")
    table()


if __name__ == "__main__":
    main()
