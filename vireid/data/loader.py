"""From files to uint8 batches on the device, ahead of need."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vireid._checks import check_choice, check_count
from vireid._memory import available_bytes, check_fits
from vireid.data.images import FILTERS, check_image_size, load_image
from vireid.data.records import Record, check_records, class_labels
from vireid.data.sampler import FRAMES_PER_TRACKLET, sample_frames
from vireid.data.shapes import load_shape

__all__ = ["Batch", "Loader", "check_image_size", "in_background"]

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_THREADS = 8  # More only queue for the interpreter lock.
ASSUMED_FREE_BYTES = 8 * 2**30  # Where the system does not say.


class Batch(NamedTuple):
    """What a :class:`Loader` yields, on its device.

    Attributes:
        images: uint8 ``(B, 3, H, W)``, or ``(B, 6, 3, H, W)`` for tracklets.
        shapes: uint8, likewise with one channel; None unless asked for.
        infrared: ``(B,)`` bool.
        labels: ``(B,)`` class numbers: the identities' places in ascending order.
    """

    images: Tensor
    shapes: Tensor | None
    infrared: Tensor
    labels: Tensor


class Loader:
    """Decodes batches in background threads, and each file only once while memory lasts.

    Decoded pictures are kept as uint8 in this object and nowhere else, so no cache outlives it.
    Those that do not fit are decoded again whenever they are needed. A tracklet gives six frames,
    one from each sixth, as in MITML.

    Args:
        records: What to load.
        image_size: ``(height, width)``.
        resample: ``"lanczos"`` or ``"bilinear"``.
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
        check_image_size(image_size)
        check_choice("resample", resample, FILTERS)
        check_records(records)
        for record in records if shapes else ():
            if len(record.shape_paths) != len(record.paths):
                raise ValueError(f"{record.paths[0]} has no shape map: give the reader `shapes`")
        if cache_bytes is None:
            free = available_bytes(torch.device("cpu"))
            free = ASSUMED_FREE_BYTES if free is None else free
            cache_bytes = free // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        check_count("cache_bytes", cache_bytes, minimum=0)
        self._records, self._size, self._resample = records, tuple(map(int, image_size)), resample
        self._device, self._channels = torch.device(device), 4 if shapes else 3
        self.frames = FRAMES_PER_TRACKLET if any(len(r.paths) > 1 for r in records) else 1
        self._labels = class_labels(records)
        self._cache: dict[tuple[int, int], np.ndarray] = {}
        self._capacity = cache_bytes // (self._channels * math.prod(self._size))

    def batches(self, indices: Iterable[Sequence[int]], seed: int | None = None) -> Iterator[Batch]:
        """Yield a batch for each list of record indices, in order.

        With a ``seed``, tracklets give a random frame from each sixth; without, the first.
        """
        pinned = self._device.type == "cuda"
        for tensors in in_background(
            partial(self._assemble, seed), enumerate(indices), self._device
        ):
            pixels, infrared, labels = (t.to(self._device, non_blocking=pinned) for t in tensors)
            shapes = pixels[..., 3:, :, :] if self._channels == 4 else None
            yield Batch(pixels[..., :3, :, :], shapes, infrared, labels)

    def _assemble(self, seed: int | None, job: tuple[int, Sequence[int]]) -> list[Tensor]:
        step, rows = job[0], torch.as_tensor(job[1])
        if rows.ndim != 1 or rows.dtype == torch.bool or rows.is_floating_point():
            raise ValueError(f"each of indices must be a list of record numbers, got {job[1]}")
        indices = rows.tolist()
        rng = None if seed is None else np.random.default_rng([seed, step])
        records = [self._records[index] for index in indices]
        pinned = self._device.type == "cuda"
        layout = (len(records), self.frames, self._channels, *self._size)
        check_fits(f"a batch of {len(records)} at image_size {self._size}", math.prod(layout))
        pixels = torch.empty(layout, dtype=torch.uint8, pin_memory=pinned)
        for slots, index, record in zip(pixels.numpy(), indices, records, strict=True):
            chosen = sample_frames(len(record.paths), self.frames, rng) if self.frames > 1 else [0]
            for slot, frame in zip(slots, chosen, strict=True):
                self._fill(slot, index, frame)
        infrared = [record.modality == "infrared" for record in records]
        labels = [self._labels[record.identity] for record in records]
        columns = [torch.tensor(column, pin_memory=pinned) for column in (infrared, labels)]
        return [pixels.squeeze(1), *columns]

    def _fill(self, slot: np.ndarray, index: int, frame: int) -> None:
        if (cached := self._cache.get((index, frame))) is not None:
            slot[:] = cached
            return
        record, size = self._records[index], slot.shape[1:]
        slot[:3] = load_image(record.paths[frame], size, self._resample).transpose(2, 0, 1)
        if self._channels == 4:
            slot[3] = load_shape(record.shape_paths[frame], size)
        if len(self._cache) < self._capacity:
            self._cache[index, frame] = slot.copy()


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
