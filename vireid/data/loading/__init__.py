"""From records to uint8 batches: for torch's DataLoader, or cached and on the device."""

import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, tee
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from vireid._utils import check_count
from vireid._utils.memory import available_bytes, check_fits, usable_cores
from vireid.data.datasets.records import Record, check_records, class_labels
from vireid.data.images import Range, check_preprocessing, load_image
from vireid.data.images.maps import load_shape
from vireid.data.loading.ahead import can_fork, in_processes, in_threads
from vireid.data.loading.sampler import FRAMES_PER_TRACKLET, SeededIndex, sample_frames

Frame = tuple[int, int]  # A record's index, and one of its frames.
Decoded = dict[Frame, np.ndarray]
PICTURES_PER_WORKER = 200  # Fewer take less time to decode than a process takes to start.
ASSUMED_FREE_BYTES = 8 * 2**30  # Where the system does not say.


class Batch(NamedTuple):
    """What a :class:`Loader` or an :class:`ImageDataset` yields.

    :func:`augment_batch` returns one too, with normalised float32 RGB images and shapes.

    Attributes:
        images: uint8 ``(B, 3, H, W)``, or ``(B, frames, 3, H, W)`` for tracklets.
        shapes: uint8, likewise with one channel; None unless they were loaded.
        infrared: ``(B,)`` bool.
        labels: ``(B,)`` class numbers: the identities' places in ascending order.
    """

    images: Tensor
    shapes: Tensor | None
    infrared: Tensor
    labels: Tensor


class BatchWithoutShapes(NamedTuple):
    """Reads as a :class:`Batch` does, but holds no None, which torch's collation refuses."""

    images: Tensor
    infrared: Tensor
    labels: Tensor

    @property
    def shapes(self) -> None:
        return None


class ImageDataset(data.Dataset[Batch | BatchWithoutShapes]):
    """Records as a torch dataset, whose collated batches go straight to :func:`augment_batch`.

    An item is one row of a :class:`Batch`, in uint8 and not augmented. Without shape maps it is the
    named tuple ``(images, infrared, labels)``, whose ``shapes`` attribute is None. Nothing is
    cached; :class:`Loader` decodes each file only once.

    A tracklet gives one frame from each of its equal parts. Under an :class:`IdentitySampler` they
    are random, and follow its seed and epoch whatever the workers; otherwise each is the first.

    Args:
        records: What to load.
        image_size: ``(height, width)``.
        resample, value_range: As for :func:`load_image`.
        shapes: Also load the shape maps. By default, if every record has them.
        frames: How many to take of each tracklet; by default six, as in MITML.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> records = synthetic_dataset(train_identities=2, test_identities=1).train
        >>> sampler = IdentitySampler(records, identities=2, instances=2)
        >>> loader = DataLoader(ImageDataset(records, (64, 32)), batch_sampler=sampler)
        >>> images, shapes, infrared, labels = augment_batch(next(iter(loader)))
        >>> len(loader), images.shape, shapes.shape
        (5, torch.Size([8, 3, 64, 32]), torch.Size([8, 3, 64, 32]))
    """

    def __init__(
        self,
        records: Sequence[Record],
        image_size: tuple[int, int],
        *,
        resample: str = "lanczos",
        value_range: Range | None = None,
        shapes: bool | None = None,
        frames: int | None = None,
    ) -> None:
        check_preprocessing(image_size, resample, value_range, frames)
        check_records(records)
        lacking = [record for record in records if len(record.shape_paths) != len(record.paths)]
        if shapes and lacking:
            raise ValueError(f"{lacking[0].paths[0]} has no shape map: give the reader `shapes`")
        self._records, self._labels = records, class_labels(records)
        self._size, self._resample, self._range = image_size, resample, value_range
        has_shapes = not lacking if shapes is None else shapes
        self._layout = (4 if has_shapes else 3, *map(int, image_size))
        self._is_video = any(len(record.paths) > 1 for record in records)
        self._frames = (frames or FRAMES_PER_TRACKLET) if self._is_video else 1

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Batch | BatchWithoutShapes:
        rng = np.random.default_rng(index.seed) if isinstance(index, SeededIndex) else None
        pixels = torch.empty(self._frames, *self._layout, dtype=torch.uint8)
        self._decode(self._frames_of([index], rng), pixels.numpy())
        images, *shapes = pixels.squeeze(0).split(3, dim=-3)
        infrared, label = map(torch.tensor, self._modality_and_label(index))
        if shapes:
            return Batch(images, shapes[0], infrared, label)
        return BatchWithoutShapes(images, infrared, label)

    def _frames_of(self, indices: list[int], rng: np.random.Generator | None) -> list[Frame]:
        if not self._is_video:
            return [(index, 0) for index in indices]
        drawn = (sample_frames(len(self._records[i].paths), self._frames, rng) for i in indices)
        return [(index, n) for index, own in zip(indices, drawn, strict=True) for n in own]

    def _modality_and_label(self, index: int) -> tuple[bool, int]:
        record = self._records[index]
        return record.modality == "infrared", self._labels[record.identity]

    def _decode(self, frames: list[Frame], rows: Iterable[np.ndarray]) -> None:
        """Fill a ``(channels, H, W)`` row for each frame. A shape map is the fourth channel."""
        for (index, frame), pixels in zip(frames, rows, strict=False):
            record = self._records[index]
            image = load_image(record.paths[frame], self._size, self._resample, self._range)
            pixels[:3] = image.transpose(2, 0, 1)
            if len(pixels) == 4:
                pixels[3] = load_shape(record.shape_paths[frame], self._size)


class Loader:
    """Decodes batches in the background on every core, and each file only once while memory lasts.

    Decoded pictures are kept as uint8 in this object and nowhere else, so no cache outlives it.
    Those that do not fit are decoded again whenever they are needed.

    Args:
        records: What to load.
        image_size: ``(height, width)``.
        shapes: Also load the shape maps.
        device: Where the batches go.
        cache_bytes: Memory for decoded pictures. By default half of what is free within the job's
            limits (cgroups and ``ulimit``), shared among this machine's ``torchrun`` processes.
        **options: ``resample``, ``value_range`` and ``frames``, as for :class:`ImageDataset`.

    Example:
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
        shapes: bool = False,
        device: torch.device | str = "cpu",
        cache_bytes: int | None = None,
        **options: Any,
    ) -> None:
        if cache_bytes is None:
            free = available_bytes(torch.device("cpu"))
            free = ASSUMED_FREE_BYTES if free is None else free
            cache_bytes = free // (2 * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        check_count("cache_bytes", cache_bytes, minimum=0)
        self._pictures = ImageDataset(records, image_size, shapes=shapes, **options)
        self.frames, self._layout = self._pictures._frames, self._pictures._layout
        self._device = torch.device(device)
        self._cache: Decoded = {}
        self._capacity = cache_bytes // math.prod(self._layout)

    def batches(self, indices: Iterable[Sequence[int]], seed: int | None = None) -> Iterator[Batch]:
        """Yield a batch for each list of record indices, in order.

        With a ``seed``, tracklets give a random frame from each part; without, the first.
        """
        uncached = sum(len(record.paths) for record in self._pictures._records) - len(self._cache)
        if isinstance(indices, Sequence):
            uncached = min(uncached, sum(map(length_hint, indices)) * self.frames)
        workers = min(usable_cores(), uncached // PICTURES_PER_WORKER) if can_fork() else 0
        plans, ahead = tee(self._plan(rows, seed, step) for step, rows in enumerate(indices))
        decoded: Generator[Decoded, None, None] = ({} for _ in ahead)
        if workers > 1 and (first := next(ahead, None)):  # Otherwise _assemble's threads decode.
            every = chain([first], ahead)
            wanted = ([frame for frame in set(plan) if frame not in self._cache] for plan in every)
            layout = (len(first), *self._layout)
            decoded = in_processes(self._pictures._decode, wanted, layout, workers)
        device, on_gpu = self._device, self._device.type == "cuda"
        ready = in_threads(self._assemble, zip(plans, decoded, strict=True), device)
        with closing(decoded), closing(ready):
            for tensors in ready:
                pixels, infrared, labels = (t.to(device, non_blocking=on_gpu) for t in tensors)
                images, *shapes = pixels.split(3, dim=-3)
                yield Batch(images, shapes[0] if shapes else None, infrared, labels)

    def _plan(self, indices: Sequence[int], seed: int | None, step: int) -> list[Frame]:
        rows = torch.as_tensor(indices)
        if rows.ndim != 1 or rows.dtype == torch.bool or rows.is_floating_point():
            raise ValueError(f"each of indices must be a list of record numbers, got {indices}")
        size = len(rows) * self.frames * math.prod(self._layout)
        check_fits(f"a batch of {len(rows)} at image_size {self._layout[1:]}", size)
        rng = None if seed is None else np.random.default_rng([seed, step])
        return self._pictures._frames_of(rows.tolist(), rng)

    def _assemble(self, job: tuple[list[Frame], Decoded]) -> list[Tensor]:
        (frames, decoded), pinned = job, self._device.type == "cuda"
        pixels = torch.empty(len(frames), *self._layout, dtype=torch.uint8, pin_memory=pinned)
        for frame, row in zip(frames, pixels.numpy(), strict=True):
            if (known := self._cache.get(frame, decoded.get(frame))) is None:
                self._pictures._decode([frame], [decoded.setdefault(frame, row)])
            else:
                row[:] = known
            if frame not in self._cache and len(self._cache) < self._capacity:
                self._cache[frame] = row.copy()
        rows = [self._pictures._modality_and_label(index) for index, _ in frames[:: self.frames]]
        columns = [torch.tensor(column, pin_memory=pinned) for column in zip(*rows, strict=True)]
        return [pixels.unflatten(0, (-1, self.frames)).squeeze(1), *columns]
