"""From a record to its pixels, modality and class number."""

import math
from collections.abc import Sequence

import numpy as np

from vireid._checks import check_choice
from vireid.data.images import FILTERS, check_image_size, load_image
from vireid.data.records import Record, check_records, class_labels
from vireid.data.sampler import FRAMES_PER_TRACKLET, sample_frames
from vireid.data.shapes import load_shape


class Decoder:
    """Decodes records at one size. A shape map is its image's fourth channel.

    Attributes:
        layout: One record's ``(frames, channels, height, width)``.
    """

    def __init__(
        self,
        records: Sequence[Record],
        image_size: tuple[int, int],
        resample: str,
        shapes: bool | None,
        cache_bytes: int = 0,
    ) -> None:
        check_image_size(image_size)
        check_choice("resample", resample, FILTERS)
        check_records(records)
        lacking = [record for record in records if len(record.shape_paths) != len(record.paths)]
        if shapes and lacking:
            raise ValueError(f"{lacking[0].paths[0]} has no shape map: give the reader `shapes`")
        self.records, self.shapes = records, not lacking if shapes is None else shapes
        self.frames = FRAMES_PER_TRACKLET if any(len(r.paths) > 1 for r in records) else 1
        self.size, self._resample = (int(image_size[0]), int(image_size[1])), resample
        self.layout = (self.frames, 4 if self.shapes else 3, *self.size)
        self._labels = class_labels(records)
        self._cache: dict[tuple[int, int], np.ndarray] = {}
        self._capacity = cache_bytes // math.prod(self.layout[1:])

    def is_infrared(self, index: int) -> bool:
        return self.records[index].modality == "infrared"

    def label(self, index: int) -> int:
        return self._labels[self.records[index].identity]

    def fill(self, slots: np.ndarray, index: int, rng: np.random.Generator | None) -> None:
        """Write a record into ``slots``, which has :attr:`layout`. ``rng`` draws its frames."""
        length = len(self.records[index].paths)
        chosen = sample_frames(length, self.frames, rng) if self.frames > 1 else [0]
        for slot, frame in zip(slots, chosen, strict=True):
            self._fill_frame(slot, index, frame)

    def _fill_frame(self, slot: np.ndarray, index: int, frame: int) -> None:
        if (cached := self._cache.get((index, frame))) is not None:
            slot[:] = cached
            return
        record = self.records[index]
        slot[:3] = load_image(record.paths[frame], self.size, self._resample).transpose(2, 0, 1)
        if self.shapes:
            slot[3] = load_shape(record.shape_paths[frame], self.size)
        if len(self._cache) < self._capacity:
            self._cache[index, frame] = slot.copy()
