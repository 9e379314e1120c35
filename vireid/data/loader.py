"""From files to uint8 batches on the device, ahead of need."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from operator import length_hint
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vireid._checks import check_count
from vireid._memory import available_bytes, check_fits
from vireid.data._decoder import Decoder
from vireid.data._workers import Decode, can_fork, in_processes, usable_cores
from vireid.data.batch import Batch
from vireid.data.images import check_image_size
from vireid.data.records import Record

__all__ = ["Batch", "Loader", "check_image_size", "in_background"]

Job = TypeVar("Job")
Result = TypeVar("Result")
PICTURES_PER_WORKER = 200  # Fewer take less time to decode than a process takes to start.
ASSUMED_FREE_BYTES = 8 * 2**30  # Where the system does not say.


class Loader:
    """Decodes batches in the background on every core, and each file only once while memory lasts.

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
        decoder, pinned = self._decoder, self._device.type == "cuda"
        pictures = decoder.uncached
        if isinstance(indices, Sequence):
            pictures = min(pictures, sum(map(length_hint, indices)) * self.frames)
        count = min(usable_cores(), pictures // PICTURES_PER_WORKER) if can_fork() else 0
        workers = in_processes(decoder.decode, decoder.layout[1:], count) if count > 1 else None
        with workers or nullcontext(None) as decode:
            assemble = partial(self._assemble, seed, decode)
            with closing(in_background(assemble, enumerate(indices), self._device)) as ready:
                for tensors in ready:
                    pixels, infrared, labels = (
                        t.to(self._device, non_blocking=pinned) for t in tensors
                    )
                    shapes = pixels[..., 3:, :, :] if decoder.shapes else None
                    yield Batch(pixels[..., :3, :, :], shapes, infrared, labels)

    def _assemble(
        self, seed: int | None, decode: Decode | None, job: tuple[int, Sequence[int]]
    ) -> list[Tensor]:
        step, rows = job[0], torch.as_tensor(job[1])
        if rows.ndim != 1 or rows.dtype == torch.bool or rows.is_floating_point():
            raise ValueError(f"each of indices must be a list of record numbers, got {job[1]}")
        indices = rows.tolist()
        rng = None if seed is None else np.random.default_rng([seed, step])
        decoder, pinned = self._decoder, self._device.type == "cuda"
        layout = (len(indices), *decoder.layout)
        check_fits(f"a batch of {len(indices)} at image_size {decoder.size}", math.prod(layout))
        pixels = torch.empty(layout, dtype=torch.uint8, pin_memory=pinned)
        decoder.fill(pixels.numpy(), indices, rng, decode)
        infrared, labels = (
            list(map(decoder.is_infrared, indices)),
            list(map(decoder.label, indices)),
        )
        columns = [torch.tensor(column, pin_memory=pinned) for column in (infrared, labels)]
        return [pixels.squeeze(1), *columns]


def in_background(
    work: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device
) -> Generator[Result, None, None]:
    """``map(work, jobs)``, a few jobs ahead. Pillow and NumPy release the interpreter lock."""
    threads = usable_cores()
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
