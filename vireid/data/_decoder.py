"""From a record to its pixels, modality and class number."""

import math
from collections.abc import Sequence

import numpy as np

from vireid._checks import check_choice
from vireid.data._workers import Decode
from vireid.data.images import FILTERS, check_image_size, load_image
from vireid.data.records import Record, check_records, class_labels
from vireid.data.sampler import FRAMES_PER_TRACKLET, sample_frames
from vireid.data.shapes import load_shape

Frame = tuple[int, int]  # A record's index, and one of its frames.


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
        self._cache: dict[Frame, np.ndarray] = {}
        self._capacity = cache_bytes // math.prod(self.layout[1:])

    def is_infrared(self, index: int) -> bool:
        return self.records[index].modality == "infrared"

    def label(self, index: int) -> int:
        return self._labels[self.records[index].identity]

    @property
    def uncached(self) -> int:
        """How many pictures would have to be decoded."""
        return sum(len(record.paths) for record in self.records) - len(self._cache)

    def fill(
        self,
        slots: np.ndarray,
        indices: Sequence[int],
        rng: np.random.Generator | None,
        decode: Decode | None = None,
    ) -> None:
        """Write records into ``slots``, each of :attr:`layout`. ``rng`` draws their frames."""
        missing: dict[Frame, np.ndarray] = {}
        repeats = []
        for record_slots, index in zip(slots, indices, strict=True):
            length = len(self.records[index].paths)
            chosen = sample_frames(length, self.frames, rng) if self.frames > 1 else [0]
            for slot, key in zip(record_slots, ((index, frame) for frame in chosen), strict=True):
                if (known := self._cache.get(key, missing.get(key))) is None:
                    missing[key] = slot
                else:
                    repeats.append((slot, known))
        if missing:
            (decode or self.decode)(list(missing.values()), list(missing))
        for slot, known in repeats:
            slot[:] = known
        for key, slot in missing.items():
            if len(self._cache) < self._capacity:
                self._cache[key] = slot.copy()

    def decode(self, slots: Sequence[np.ndarray], frames: Sequence[Frame]) -> None:
        for slot, (index, frame) in zip(slots, frames, strict=True):
            record = self.records[index]
            slot[:3] = load_image(record.paths[frame], self.size, self._resample).transpose(2, 0, 1)
            if self.shapes:
                slot[3] = load_shape(record.shape_paths[frame], self.size)
