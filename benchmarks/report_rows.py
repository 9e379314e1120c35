"""The rows of report.py. Each prints its results, raises if they are wrong, and gets a folder."""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from functools import cache, partial
from importlib import metadata
from pathlib import Path

import metrics
import rerank
import torch
import training as networks
from rerank_baselines import dense_gnn, dense_k_reciprocal
from timing import DEVICE, SMALL, hardware

import vireid
from vireid.data import read_dataset, synthetic_dataset
from vireid.metrics import evaluate
from vireid.rerank import RERANKERS, PreparedGallery, gnn, hhcr, hhcr_topk, k_reciprocal

ON_GPU = DEVICE.type == "cuda"
# Rounding may swap two neighbours that all but tie, which moves a few distances far.
TOLERANCE, MOST_BEYOND = 1e-4, 0.01
# For each camera of the synthetic dataset, those of SYSU-MM01 that share its pictures.
SYSU_CAMERAS = {1: (1, 4), 2: (2, 5), 3: (3,), 4: (6,)}


def versions(_: Path) -> None:
    print(f"vireid {vireid.__version__} on {platform.platform()}")
    print(f"{hardware()}; {torch.get_num_threads()} threads")
    packages = "torchvision", "numpy", "scipy", "pillow"
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))
    if ON_GPU:
        gpu = torch.cuda.get_device_properties(DEVICE)
        print(
            f"{torch.cuda.device_count()} × {gpu.total_memory / 1e9:.0f} GB, compute capability "
            f"{gpu.major}.{gpu.minor}, CUDA {torch.version.cuda}, "
            f"cuDNN {torch.backends.cudnn.version()}"
        )
    if SMALL:
        print("Run with --small: the timings mean nothing.")


def agreement(_: Path) -> None:
    """Each fast result on this device, against a plain one on the CPU."""
    pair = rerank.features("clustered", 96, 900, 301, width=512)
    on_cpu = [side.cpu() for side in pair]
    cameras = {
        "query_cameras": torch.arange(len(pair[0])) % 2,
        "gallery_cameras": torch.arange(len(pair[1])) % 4 + 2,
    }
    methods = RERANKERS | {
        name: partial(RERANKERS[name], **cameras) for name in ("ca_jaccard", "camera_gnn", "gcr")
    }
    methods["PreparedGallery"] = lambda query, gallery: PreparedGallery(gallery).distances(query)
    results = {f"{name} and the CPU's": (f(*pair), f(*on_cpu)) for name, f in methods.items()}
    results["gnn and its dense form"] = gnn(*pair), dense_gnn(*on_cpu)
    results["k_reciprocal and its dense form"] = k_reciprocal(*pair), dense_k_reciprocal(*on_cpu)
    results["hhcr_topk and hhcr"] = hhcr_topk(*pair, 10)[0], hhcr(*on_cpu).sort().values[:, :10]
    torch.set_float32_matmul_precision("medium")
    allowed_less = hhcr(*pair)
    torch.set_float32_matmul_precision("highest")
    results['hhcr at "medium" and "highest"'] = allowed_less, hhcr(*pair)
    _, distances, labels = next(metrics.cases(301))
    scores = [
        evaluate(matrix, *labels, protocol="sysu")
        for matrix in (torch.from_numpy(distances).to(DEVICE), distances)
    ]
    results["evaluate and NumPy's"] = [[*s.cmc.tolist(), s.mean_ap, s.mean_inp] for s in scores]

    wrong = []
    for name, both in results.items():
        fast, plain = (torch.as_tensor(each).cpu() for each in both)
        gaps = (fast - plain).abs()
        beyond = float((~(gaps <= TOLERANCE)).float().mean())
        print(f"{name:36} differ by at most {gaps.max():.1e}; {beyond:.2%} by over {TOLERANCE}")
        if beyond > MOST_BEYOND or gaps.isnan().any():
            wrong.append(name)
    if wrong:
        raise AssertionError(f"these disagree: {'; '.join(wrong)}")


def tests(folder: Path) -> None:
    """Those that take a device. Without a GPU they skip themselves."""
    chosen = "tests/rerank/test_search.py" if SMALL else "tests"
    command = [sys.executable, "-m", "pytest", chosen, "-k", "cuda or stored_run", "-q"]
    command += ["--tb=short", "--disable-warnings", "--continue-on-collection-errors"]
    command += ["-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    # If this row is stopped, pytest ends too, when it next writes to the closed pipe.
    with subprocess.Popen(
        command,
        cwd=Path(__file__).resolve().parents[1],
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as pytest:
        for line in pytest.stdout:
            print(line, end="")
    if pytest.returncode:
        raise AssertionError(f"pytest ended with {pytest.returncode}; it needs vireid[test]")


def reranking(_: Path) -> None:
    rerank.heading()
    rerank.sysu("clustered")
    rerank.trials()
    rerank.market("clustered")
    rerank.single()


def large_reranking(_: Path) -> None:
    rerank.heading()
    rerank.large()
    rerank.topk()


def scoring(_: Path) -> None:
    metrics.table(most_cases=1)


def embedding(_: Path) -> None:
    torch.backends.cudnn.benchmark = True  # As train.py sets it, so for the baseline too.
    kinds = (True, False) if ON_GPU else (True,)
    cosines = [networks.time_embedding(DEVICE, 256 if ON_GPU else 2, steady) for steady in kinds]
    if not all(cosine >= 0.999 for cosine in cosines):
        raise AssertionError(f"expected cosines of 0.999 with the plain model, got {cosines}")


def loading(folder: Path) -> None:
    networks.loading(generated_sysu(folder))


def evaluation(folder: Path) -> None:
    networks.evaluation(generated_sysu(folder), shots=[1])


def training(folder: Path) -> None:
    torch.backends.cudnn.benchmark = True
    networks.training(generated_sysu(folder), ["scrl"], steps=min(networks.STEPS, 100))


@cache
def generated_sysu(parent: Path) -> argparse.Namespace:
    """Drawn figures in SYSU-MM01's layout and about its test set's size, as training.py's flags."""
    folder = parent / "sysu"
    shutil.rmtree(folder, ignore_errors=True)  # A row that was stopped may have left half of it.
    train, test, pictures = (2, 3, 2) if SMALL else (30, 96, 20)
    drawn = synthetic_dataset(
        folder / "drawn", train_identities=train, test_identities=test, images_per_camera=pictures
    )
    root, shapes = folder / "images", folder / "shapes"
    for index, record in enumerate([*drawn.train, *drawn.test]):
        cameras = SYSU_CAMERAS[record.camera]
        place = Path(f"cam{cameras[index % len(cameras)]}", f"{record.identity + 1:04d}")
        for tree, file in (root, record.paths[0]), (shapes, record.shape_paths[0]):
            (tree / place).mkdir(parents=True, exist_ok=True)
            file.rename(tree / place / f"{index:04d}{file.suffix}")
    people = [str(number) for number in range(1, test + train + 1)]
    (root / "exp").mkdir()
    for part, ids in ("test", people[:test]), ("train", people[test:-1]), ("val", people[-1:]):
        (root / "exp" / f"{part}_id.txt").write_text(",".join(ids), "utf-8")
    print(f"On generated pictures of 96 × 48 pixels; {len(drawn.test):,} are for testing")
    return argparse.Namespace(root=root, shapes=shapes, dataset=read_dataset("sysu", root, shapes))
