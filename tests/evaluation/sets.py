"""Small test sets, and each benchmark's trials written out as loops."""

import random

import numpy as np
from scipy.io import savemat

from tests.metrics.oracle import plain_scores
from vireid.features import FeatureSet


def people(dataset, seed=0):
    """Seven people in uneven folders, some missing, in the order identity, camera, file name."""
    rng = np.random.default_rng(seed)
    if dataset == "sysu":
        sensors = [
            (camera, "infrared" if camera in (3, 6) else "visible") for camera in range(1, 7)
        ]
    else:
        sensors = [(1, "visible"), (1, "infrared"), (2, "visible"), (2, "infrared"), (3, "visible")]
    rows = [
        (person, camera, modality, f"{modality}/cam{camera}/{person:04}/{number:04}.jpg")
        for person in (2, 6, 10, 11, 17, 20, 21)
        for camera, modality in sensors
        if rng.random() < 0.8
        for number in range(rng.integers(10, 13) if modality == "visible" else rng.integers(1, 5))
    ]
    ids, cameras, modalities, paths = map(np.array, zip(*rows, strict=True))
    features = rng.normal(size=(22, 12))[ids] + rng.normal(0, 1.2, (len(ids), 12))
    return FeatureSet(features, ids, cameras, modalities, paths, dataset=dataset)


def folder(items, person, camera, modality="visible"):
    labels = zip(items.identities, items.cameras, items.modalities, strict=True)
    return [row for row, label in enumerate(labels) if label == (person, camera, modality)]


def cells(values):
    column = np.empty((len(values), 1), object)
    for row, value in enumerate(values):
        column[row, 0] = value
    return column


def write_permutations(items, path):
    """Write a rand_perm_cam.mat, and return its matrices as [camera - 1][identity - 1]."""
    rng = np.random.default_rng(0)
    table = [
        [
            np.array(
                [rng.permutation(len(folder(items, person, camera))) + 1 for _ in range(10)], "u1"
            )
            for person in range(1, 22)
        ]
        for camera in range(1, 7)
    ]
    savemat(path, {"rand_perm_cam": cells([cells(camera) for camera in table])})
    return table


def seeded_gallery(items, cameras, trial, modality="visible"):
    draw, rows = random.Random(trial), []
    for person in sorted(set(items.identities)):
        for camera in cameras:
            if images := folder(items, person, camera, modality):
                rows.append(draw.choice(images))
    return rows


def official_gallery(items, cameras, trial, table, shots):
    return [
        folder(items, person, camera)[number - 1]
        for camera in cameras
        for person in sorted(set(items.identities))
        for number in table[camera - 1][person - 1][trial, :shots]
    ]


def plain_mean(items, trials, rule, use_cameras=True, distance=lambda q, g: 1 - q @ g.T):
    unit = items.features / np.linalg.norm(items.features, axis=1, keepdims=True)
    results = []
    for query, gallery in trials:
        cameras = (items.cameras[query], items.cameras[gallery]) if use_cameras else (None, None)
        ids = items.identities[query], items.identities[gallery]
        results.append(plain_scores(distance(unit[query], unit[gallery]), *ids, *cameras, rule)[0])
    return np.mean(results, axis=0)
