"""The metrics as plain loops, and the containers that people pass."""

import numpy as np
import torch


def plain_scores(distances, query_ids, gallery_ids, query_cams, gallery_cams, rule, max_rank=20):
    """CMC values, then mAP and mINP; and the number of skipped queries."""
    rows = []
    for q, row in enumerate(np.asarray(distances).tolist()):
        ranked = []
        for g in sorted(range(len(row)), key=row.__getitem__):
            if query_cams is None:
                excluded = False
            elif rule == "sysu":
                excluded = query_cams[q] == 3 and gallery_cams[g] == 2
            else:
                excluded = query_cams[q] == gallery_cams[g] and query_ids[q] == gallery_ids[g]
            if not excluded:
                ranked.append(gallery_ids[g])
        ranks = [rank for rank, person in enumerate(ranked, 1) if person == query_ids[q]]
        if not ranks:
            continue
        first = ranks[0] if rule == "standard" else len(set(ranked[: ranks[0]]))
        precision = sum(found / rank for found, rank in enumerate(ranks, 1)) / len(ranks)
        cmc = [first <= k for k in range(1, max_rank + 1)]
        rows.append([*cmc, precision, len(ranks) / ranks[-1]])
    return np.mean(rows, axis=0), len(query_ids) - len(rows)


def flat(scores):
    return np.array([*scores.cmc.tolist(), scores.mean_ap, scores.mean_inp])


def _read_only(array, folder):
    array = array.copy()
    array.flags.writeable = False
    return array


def _mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


# Each holds whole numbers from -100 to 100 exactly.
CONTAINERS = {
    "float16": lambda array, _: array.astype(np.float16),
    "float64": lambda array, _: array.astype(np.float64),
    "int8": lambda array, _: array.astype(np.int8),
    "int64": lambda array, _: array.astype(np.int64),
    "big-endian": lambda array, _: array.astype(">f4"),
    "list": lambda array, _: array.tolist(),
    "Fortran order": lambda array, _: np.asfortranarray(array),
    "negative strides": lambda array, _: array[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": _read_only,
    "memory map": _mapped,
    "bfloat16 tensor": lambda array, _: torch.tensor(array).bfloat16(),
    "integer tensor": lambda array, _: torch.tensor(array).int(),
    "transposed tensor": lambda array, _: torch.tensor(array.T.copy()).T,
    "tensor with gradients": lambda array, _: torch.tensor(array).float().requires_grad_(),
}
