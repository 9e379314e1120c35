"""IoU and speed of the default shape maps, against true masks.

IMAGES is a tree that read_folder can read, and MASKS mirrors it. The time is that of a whole
make_shapes call: loading the model, reading, segmenting and writing. Download the model first.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from vireid.data import load_shape, make_shapes, read_folder


def iou(made: Path, true: Path) -> float:
    body = load_shape(made) > 127
    truth = load_shape(true, (body.shape[0], body.shape[1])) > 127
    union = (body | truth).sum()
    return float((body & truth).sum() / union) if union else 1.0


def summary(scores: list[float]) -> str:
    if len(scores) < 2:
        return f"{len(scores)} crops" + "".join(f", IoU {score:.3f}" for score in scores)
    error = np.std(scores, ddof=1) / np.sqrt(len(scores))
    return f"{len(scores)} crops, IoU {np.mean(scores):.3f} ± {error:.3f} (standard error)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--output", type=Path, help="a new folder in which to keep the maps")
    parser.add_argument("--device", help="default: the GPU, if there is one")
    flags = parser.parse_args()
    if flags.output and flags.output.exists():
        parser.error(f"--output must be new, or kept maps would count as made; got {flags.output}")
    records = read_folder(flags.images, flags.masks, test_fraction=0).records
    if unmasked := [record.paths[0] for record in records if not record.shape_paths]:
        parser.error(f"{flags.masks} must hold a mask for every image, but lacks {unmasked[0]}'s")

    with tempfile.TemporaryDirectory() as scratch:
        wall, cpu = time.perf_counter(), time.process_time()
        made = make_shapes(flags.images, flags.output or scratch, device=flags.device)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        if made.faults:
            parser.error(made.faults[0])
        scores = {r.paths[0]: iou(made.maps[r.paths[0]], r.shape_paths[0]) for r in records}

    groups = {m: [r.paths[0] for r in records if r.modality == m] for m in ("visible", "infrared")}
    unsure = set(made.unsure)
    for modality, images in groups.items():
        print(f"{modality}: {summary([scores[image] for image in images])}")
        print(f"  unsure: {summary([scores[image] for image in images if image in unsure])}")
        print(f"  others: {summary([scores[image] for image in images if image not in unsure])}")
    count = len(made.maps)
    print(
        f"{count / wall:.2f} crops a second on {torch.get_num_threads()} threads; "
        f"{cpu / count:.3f} CPU seconds a crop"
    )


if __name__ == "__main__":
    main()
