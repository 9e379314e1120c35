"""CMC, mAP and mINP under each benchmark's rule."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vireid._utils import check_choice, check_count
from vireid._utils.arrays import Array, as_matrix
from vireid._utils.benchmarks import RULES, refuse_benchmark_cameras
from vireid._utils.labels import as_labels, camera_codes, correct_and_excluded, shared_codes
from vireid._utils.memory import row_blocks
from vireid.metrics._ranks import rank_with_numpy, rank_with_torch

CPU_BLOCK = 2**17  # Its sort keys stay in the cache.
GPU_BLOCK = 2**23


@dataclass(frozen=True, eq=False)
class Scores:
    """Retrieval scores, as fractions.

    Attributes:
        cmc: (max_rank,) ``cmc[k - 1]`` is Rank-k. A tensor if the distances were one.
        mean_ap: Mean average precision.
        mean_inp: Mean inverse negative penalty.
        scored: The number of queries behind these means.
        skipped: The number of queries left out because no correct item remained for them.
    """

    cmc: Any
    mean_ap: float
    mean_inp: float
    scored: int
    skipped: int


def evaluate(
    distances: Array,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    protocol: str | None = None,
    max_rank: int = 20,
) -> Scores:
    r"""Score a distance matrix.

    Each query sorts the gallery by ascending distance, ties in gallery order, and drops the items
    that the rule excludes. With its :math:`n` correct items at ranks :math:`r_1 < \dots < r_n`,

    .. math::
        \mathrm{AP} = \frac{1}{n} \sum_{i=1}^{n} \frac{i}{r_i}, \qquad \mathrm{INP} = \frac{n}{r_n}.

    ==============  ====================================================  ==================
    ``protocol``    Excluded                                              CMC counts
    ==============  ====================================================  ==================
    ``"standard"``  same identity and camera, if cameras are given        items
    ``"llcm"``      the same                                              each identity once
    ``"sysu"``      every camera-2 item, for a camera-3 query             each identity once
    ==============  ====================================================  ==================

    The work is done in blocks of rows, and on the GPU for a CUDA tensor.

    Args:
        distances: (Q, G), smaller is closer. Infinity is allowed; NaN is not.
        query_ids: (Q,) numbers or strings.
        gallery_ids: (G,) labels of the same kind.
        query_cameras: (Q,) numbers or strings. The SYSU rule needs its camera numbers, 1 to 6.
        gallery_cameras: (G,) likewise.
        protocol: The rule; by default ``"standard"``. With SYSU-MM01's or LLCM's cameras it must
            be named, since those benchmarks have rules of their own.
        max_rank: The length of the CMC curve, which stays level past the gallery's end.

    Example:
        >>> scores = evaluate([[0.1, 0.5, 0.6], [0.4, 0.3, 0.7]], ["a", "b"], ["a", "b", "b"])
        >>> float(scores.cmc[0]), round(scores.mean_ap, 4), scores.skipped
        (1.0, 0.9167, 0)
    """
    check_choice("protocol", protocol, (*RULES, None))
    check_count("max_rank", max_rank)
    # An array is converted block by block, so that a memory map is never copied whole.
    is_array = isinstance(distances, np.ndarray) and distances.ndim == 2 and distances.size
    matrix: Any = distances if is_array else as_matrix("distances", distances)
    shape = tuple(matrix.shape)
    if protocol is None and query_cameras is not None and gallery_cameras is not None:
        query = as_labels("query_cameras", query_cameras, shape[0]).tolist()
        gallery = as_labels("gallery_cameras", gallery_cameras, shape[1]).tolist()
        refuse_benchmark_cameras(query, gallery, "set protocol to {}, or else to 'standard'")
    ids, cameras = (query_ids, gallery_ids), (query_cameras, gallery_cameras)
    scores = evaluate_rows([matrix], shape, ids, cameras, protocol or "standard", max_rank)
    if isinstance(distances, Tensor):
        # Apple's MPS has no float64.
        dtype = torch.float32 if distances.device.type == "mps" else torch.float64
        return replace(scores, cmc=torch.from_numpy(scores.cmc).to(distances.device, dtype))
    return scores


def evaluate_rows(
    blocks: Iterable[Any],
    shape: tuple[int, ...],
    ids: tuple[Any, ...],
    cameras: tuple[Any, ...],
    rule: str,
    max_rank: int = 20,
) -> Scores:
    """Score a matrix that comes as runs of rows, and so need never exist whole."""
    ids = shared_codes("ids", ids[0], ids[1], shape)
    cameras = camera_codes(cameras[0], cameras[1], shape, rule)
    parts, start = [], 0
    for block in blocks:
        codes: tuple[Any, ...] = (*ids, *cameras)
        rank: Any = rank_with_numpy
        size = CPU_BLOCK
        if _is_on_gpu(block):
            rank, size = rank_with_torch, GPU_BLOCK
            codes = tuple(torch.from_numpy(side).to(block.device) for side in codes)
        counted_once = None if rule == "standard" else codes[1]  # The gallery's identities.
        for rows in row_blocks(len(block), shape[1], size):
            queries = slice(start + rows.start, start + rows.stop)
            masks = correct_and_excluded(queries, codes[:2], codes[2:], rule)
            parts.append(rank(as_matrix("distances", block[rows]), *masks, counted_once, max_rank))
        start += len(block)
    first, precision, penalty = np.concatenate(parts, axis=1)
    if len(first) == 0:
        raise ValueError(
            f"no query can be scored: the {rule!r} rule's camera filter removed every correct "
            "gallery item. If the cameras are placeholders, leave them out"
            if np.isin(*ids).any()
            else "no query can be scored: none of query_ids occurs in gallery_ids"
        )
    found_at = np.bincount(first.astype(np.int64), minlength=max_rank + 1)
    cmc = found_at[1 : max_rank + 1].cumsum() / len(first)
    mean_ap, mean_inp = float(precision.mean()), float(penalty.mean())
    return Scores(cmc, mean_ap, mean_inp, scored=len(first), skipped=shape[0] - len(first))


def _is_on_gpu(matrix: Tensor | np.ndarray) -> bool:
    return isinstance(matrix, Tensor) and matrix.is_cuda
