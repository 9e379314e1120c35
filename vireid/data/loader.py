"""From files to uint8 batches on the device, ahead of need."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vireid._checks import check_count
from vireid._memory import available_bytes, check_fits
from vireid.data._decoder import Decoder
from vireid.data.batch import Batch
from vireid.data.images import check_image_size
from vireid.data.records import Record

__all__ = ["Batch", "Loader", "check_image_size", "in_background"]

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_THREADS = 8  # More only queue for the interpreter lock.
ASSUMED_FREE_BYTES = 8 * 2**30  # Where the system does not say.


class Loader:
    """Decodes batches in background threads, and each file only once while memory lasts.

    Decoded pictures are kept as uint8 in this object and nowhere else, so no cache outlives it.
    Those that do not fit are decoded again whenever they are needed. A tracklet gives six frames,
    one from each sixth, as in MITML.

    Args:
        records: What to load.
        image_size: ``(height, width)``.
        resample: ``"lanczos"``, ``"bilinear"`` or ``"bicubic"``.
        shapes: Also load the shape maps.
        device: Where the batches go.
        cache_bytes: Memory for decoded pictures. By default half of what is free within the job's
            limits (cgroups and ``ulimit``), shared among this machine's ``torchrun`` processes.

    Example:
        >>> from vireid.data import synthetic_dataset
        >>> records = synthetic_dataset(train_identities=2, test_identities=1).train
        >>> (batch,) = Loader(records, (64, 32), shapes=True).batches([[0, 5, 9]])
        >>> batch.images.shape, batch.shapes.shape
        (torch.Size([3, 3, 64, 32]), torch.Size([3, 1, 64, 32]))
    """

    def __init__(
        self,
        records: Sequence[Record],
        image_size: tuple[int, int],
        *,
        resample: str = "lanczos",
        shapes: bool = False,
        device: torch.device | str = "cpu",
        cache_bytes: int | None = None,
    ) -> None:
        if cache_bytes is None:
            free = available_bytes(torch.device("cpu"))
            free = ASSUMED_FREE_BYTES if free is None else free
            cache_bytes = free // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        check_count("cache_bytes", cache_bytes, minimum=0)
        self._decoder = Decoder(records, image_size, resample, shapes, cache_bytes)
        self._device, self.frames = torch.device(device), self._decoder.frames

    def batches(self, indices: Iterable[Sequence[int]], seed: int | None = None) -> Iterator[Batch]:
        """Yield a batch for each list of record indices, in order.

        With a ``seed``, tracklets give a random frame from each sixth; without, the first.
        """
        pinned = self._device.type == "cuda"
        for tensors in in_background(
            partial(self._assemble, seed), enumerate(indices), self._device
        ):
            pixels, infrared, labels = (t.to(self._device, non_blocking=pinned) for t in tensors)
            shapes = pixels[..., 3:, :, :] if self._decoder.shapes else None
            yield Batch(pixels[..., :3, :, :], shapes, infrared, labels)

    def _assemble(self, seed: int | None, job: tuple[int, Sequence[int]]) -> list[Tensor]:
        step, rows = job[0], torch.as_tensor(job[1])
        if rows.ndim != 1 or rows.dtype == torch.bool or rows.is_floating_point():
            raise ValueError(f"each of indices must be a list of record numbers, got {job[1]}")
        indices = rows.tolist()
        rng = None if seed is None else np.random.default_rng([seed, step])
        decoder, pinned = self._decoder, self._device.type == "cuda"
        layout = (len(indices), *decoder.layout)
        check_fits(f"a batch of {len(indices)} at image_size {decoder.size}", math.prod(layout))
        pixels = torch.empty(layout, dtype=torch.uint8, pin_memory=pinned)
        for slots, index in zip(pixels.numpy(), indices, strict=True):
            decoder.fill(slots, index, rng)
        infrared, labels = (
            list(map(decoder.is_infrared, indices)),
            list(map(decoder.label, indices)),
        )
        columns = [torch.tensor(column, pin_memory=pinned) for column in (infrared, labels)]
        return [pixels.squeeze(1), *columns]


def in_background(
    work: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device
) -> Iterator[Result]:
    """``map(work, jobs)``, a few jobs ahead. Pillow and NumPy release the interpreter lock."""
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    # A new thread would otherwise pin memory through GPU 0, whichever GPU this process uses.
    select = (
        partial(torch.cuda.set_device, device) if device.type == "cuda" and device.index else None
    )
    pool = ThreadPoolExecutor(threads, initializer=select)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
