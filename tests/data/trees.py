"""Tiny datasets in the four benchmarks' layouts.

Each ``write_*`` fills ``folder/images`` and ``folder/shapes`` and returns those two paths.
"""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

SIZE = (32, 16)
TRAIN_IDS = (1, 2, 7, 12)
TEST_IDS = (4, 6, 10)


def picture(identity, infrared, noise):
    """An image and its silhouette. Build and stripes depend on the identity alone."""
    person = np.random.default_rng(identity)
    top, margin = person.integers(1, 8), person.integers(2, 6)
    stripes = person.uniform(40, 255, (8, 1, 3)).repeat(SIZE[0] // 8, axis=0)
    body = np.zeros(SIZE, bool)
    body[top:-1, margin:-margin] = True
    image = np.where(body[..., None], stripes, 20) + noise.normal(0, 6, (*SIZE, 3))
    if infrared:
        image[:] = image.mean(axis=2, keepdims=True)
    return image.clip(0, 255).astype(np.uint8), body * np.uint8(255)


def add(folder, name, identity, infrared):
    image, shape = picture(identity, infrared, np.random.default_rng(zlib.crc32(name.encode())))
    paths = Path(folder, "images", name), Path(folder, "shapes", name).with_suffix(".png")
    for path, pixels in zip(paths, (image, shape), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return name


def write_lines(folder, name, lines):
    path = Path(folder, "images", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def both(folder):
    return Path(folder, "images"), Path(folder, "shapes")


def sysu_folder_size(identity, camera):
    if (identity, camera) in {(6, 1), (6, 2), (10, 5), (2, 3)}:  # 6 is never seen indoors
        return 0
    if identity in TEST_IDS and camera not in (3, 6):
        return 10 + (identity + camera) % 3  # enough for multi-shot galleries
    return 2 + identity % 2


def write_sysu(folder):
    """Identity 3 has images but belongs to no split."""
    rng = np.random.default_rng(0)
    orders = np.empty((6, 1), object)
    for camera in range(1, 7):
        orders[camera - 1, 0] = np.empty((12, 1), object)
        for identity in range(1, 13):
            size = sysu_folder_size(identity, camera) * (identity in (*TRAIN_IDS, *TEST_IDS, 3))
            numbers = np.tile(np.arange(1, size + 1, dtype=np.uint8), (10, 1))
            orders[camera - 1, 0][identity - 1, 0] = rng.permuted(numbers, axis=1)
            for number in numbers[0]:
                name = f"cam{camera}/{identity:04d}/{number:04d}.jpg"
                add(folder, name, identity, camera in (3, 6))
    for part, ids in {"train": TRAIN_IDS[:3], "val": TRAIN_IDS[3:], "test": TEST_IDS}.items():
        write_lines(folder, f"exp/{part}_id.txt", [",".join(map(str, ids))])
    savemat(Path(folder, "images/exp/rand_perm_cam.mat"), {"rand_perm_cam": orders})
    return both(folder)


def regdb_identities(split):
    """The training and the test identities of a split."""
    people = np.roll(TRAIN_IDS + TEST_IDS, split - 1).tolist()
    return people[:4], people[4:]


def write_regdb(folder):
    for kind, count in (("visible", 4), ("thermal", 3)):
        names = {
            identity: [
                add(folder, name, identity, kind == "thermal")
                for n in range(count)
                for name in [f"{kind.title()}/{identity}/male_{kind[0]}_{n:05d}_{identity}.bmp"]
            ]
            for identity in TRAIN_IDS + TEST_IDS
        }
        for split in range(1, 11):
            for part, ids in zip(("train", "test"), regdb_identities(split), strict=True):
                lines = [f"{name} {label}" for label, i in enumerate(ids) for name in names[i]]
                write_lines(folder, f"idx/{part}_{kind}_{split}.txt", lines)
    return both(folder)


def write_llcm(folder):
    for kind, cameras, count in (("vis", (1, 3, 9), 3), ("nir", (1, 4), 2)):
        lines = {"train": [], "test": []}
        for label, identity in enumerate(TRAIN_IDS + TEST_IDS):
            part = "train" if identity in TRAIN_IDS else "test"
            for camera in cameras[identity == 6 :]:
                for frame in range(count):
                    name = f"{identity:04d}/{identity:04d}_c{camera:02d}_s1_f{frame:04d}_{kind}.jpg"
                    home = kind if part == "train" else f"test_{kind}/cam{camera}"
                    add(folder, f"{home}/{name}", identity, kind == "nir")
                    lines[part].append(f"{home}/{name} {label}")
        for part, listed in lines.items():
            write_lines(folder, f"idx/{part}_{kind}.txt", listed)
    write_lines(folder, "idx/test_id.txt", [",".join(f"{i:04d}" for i in reversed(TEST_IDS))])
    return both(folder)


# Modality code, camera and length. The first is too short to be used.
VCM_TRACKS = ((1, 5, 11), (2, 1, 12), (1, 1, 13), (2, 2, 14), (1, 3, 12), (2, 11, 12))


def write_vcm(folder, people=("", ""), lists="info/"):
    """``people`` prefixes the training and the test folders, and ``lists`` the index files."""
    for part, ids, prefix in zip(("train", "test"), (TRAIN_IDS, TEST_IDS), people, strict=True):
        names, tracks = [], []
        for identity in ids:
            for code, camera, length in VCM_TRACKS:
                tracks.append(f"{code} {len(names) + 1} {len(names) + length} {identity} {camera}")
                home = f"{prefix}{identity:04d}/{'ir' if code == 1 else 'rgb'}/D{camera}"
                for frame in range(1, 5 * length, 5):
                    add(folder, f"{home}/{frame}.jpg", identity, code == 1)
                    names.append(f"{identity:04d}M{code}D{camera}T1F{frame}.jpg")
        write_lines(folder, f"{lists}{part}_name.txt", names)
        write_lines(folder, f"{lists}track_{part}_info.txt", tracks)
    rows = [str(row) for row, track in enumerate(tracks, 1) if track.startswith("1")]
    write_lines(folder, f"{lists}query_IDX.txt", [" ".join(rows)])
    return both(folder)


def write_folder(folder, pattern="{modality}/{identity}/{number}.jpg"):
    """Eight people with text names, three visible and two infrared images each."""
    for seed, identity in enumerate(("007", "7", "Ana María", "Bo", "Ir", "Zoë", "a,b", "李")):
        for modality, count in (("visible", 3), ("infrared", 2)):
            for number in range(count):
                name = pattern.format(modality=modality, identity=identity, number=number)
                add(folder, name, seed, modality == "infrared")
    return both(folder)


def write_site(folder, people=range(1, 13), pattern="{modality}/{identity}/{number}.jpg", site=0):
    """Numbered people with two images in each modality. Each ``site`` has its own people."""
    for identity in people:
        for modality in ("visible", "infrared"):
            for number in range(2):
                name = pattern.format(modality=modality, identity=identity, number=number)
                add(folder, name, 1000 * site + identity, modality == "infrared")
    return both(folder)
