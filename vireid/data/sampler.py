"""Choosing the records of each training batch, and the frames of each tracklet."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from vireid._checks import check_count
from vireid.data.records import Label, Record, check_records

FRAMES_PER_TRACKLET = 6


class IdentitySampler:
    """Batches of P identities with K visible and K infrared records each.

    By default, as in AGW, every batch is drawn afresh with replacement, and an epoch has
    ⌊max(visible, infrared) / PK⌋ + 1 batches, or MITML's ⌊min(visible, infrared) / PK⌋ for
    tracklets. An epoch depends only on the seed and its number, so there is no state to save.
    An identity seen in one modality alone is left out, with a warning that names it.

    Args:
        records: The training set.
        identities: P.
        instances: K.
        steps: Batches per epoch, to override the rule.
        replacement: False is SAAI's scheme, which CRI uses. Each identity's records are shuffled
            into groups of K + K, and an epoch lasts while P identities have a group left.
        seed: The same on every rank.
        rank: This process's number. The ranks split each batch: first its instances, so that
            each sees as many identities as it can, and then its identities.
        world_size: The number of processes.

    Example:
        >>> from vireid.data import Record
        >>> records = [Record((), n // 4, ("visible", "infrared")[n % 2]) for n in range(40)]
        >>> batches = IdentitySampler(records, identities=3, instances=2).epoch(0)
        >>> len(batches), len(batches[0])
        (4, 12)
    """

    def __init__(
        self,
        records: Sequence[Record],
        identities: int = 8,
        instances: int = 4,
        *,
        steps: int | None = None,
        replacement: bool = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        check_records(records)
        check_count("identities", identities)
        check_count("instances", instances)
        check_count("steps", 1 if steps is None else steps)
        check_count("seed", seed, minimum=0)
        check_count("rank", rank, minimum=0)
        check_count("world_size", world_size, minimum=rank + 1)
        self._people = _by_identity_and_modality(records)
        self._width, self._instances = identities, instances
        across = math.gcd(world_size, instances)
        down = world_size // across
        if down > 1 and (identities % down or identities < 2 * down):
            raise ValueError(
                f"{identities} identities with {instances} instances cannot be split evenly among "
                f"{world_size} processes with at least two identities each"
            )
        if len(self._people) < self._width:
            raise ValueError(
                f"a batch needs {self._width} identities seen in both modalities, "
                f"but the records hold {len(self._people)}; ask for fewer identities per batch"
            )
        if steps is None and replacement:
            totals = np.sum([[len(side) for side in person] for person in self._people], axis=0)
            batches = totals // (self._width * instances)
            tracklets = any(len(record.paths) > 1 for record in records)
            steps = max(1, int(batches.min())) if tracklets else int(batches.max()) + 1
        self._steps, self._replacement, self._seed = steps, replacement, seed
        self._share = np.s_[rank // across :: down, :, rank % across :: across]

    def epoch(self, number: int) -> list[list[int]]:
        """This rank's batches for a zero-based epoch, as indices into the records."""
        check_count("number", number, minimum=0)
        rng = np.random.default_rng([self._seed, number])
        draw = self._independent if self._replacement else self._exhaustive
        passes = itertools.repeat(rng, self._steps or 1)
        batches = itertools.islice(itertools.chain.from_iterable(map(draw, passes)), self._steps)
        layout = (self._width, 2, self._instances)
        return [np.reshape(groups, layout)[self._share].ravel().tolist() for groups in batches]

    def _independent(self, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
        chosen = [self._people[n] for n in rng.choice(len(self._people), self._width, False)]
        yield [np.concatenate([rng.choice(side, self._instances) for side in p]) for p in chosen]

    def _exhaustive(self, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
        stacks = []
        for person in self._people:
            # np.resize repeats a side that cannot fill one group, so that nobody is left out.
            shape = (max(1, min(map(len, person)) // self._instances), self._instances)
            stacks.append(list(np.hstack([np.resize(rng.permutation(s), shape) for s in person])))
        while len(stacks) >= self._width:
            yield [stacks[n].pop() for n in rng.choice(len(stacks), self._width, False)]
            stacks = [stack for stack in stacks if stack]


def _by_identity_and_modality(records: Sequence[Record]) -> list[list[np.ndarray]]:
    people: dict[Label, dict[str, list[int]]] = defaultdict(lambda: {"visible": [], "infrared": []})
    for index, record in enumerate(records):
        people[record.identity][record.modality].append(index)
    if partial := [identity for identity, sides in people.items() if not all(sides.values())]:
        warnings.warn(
            f"{len(partial)} identities are seen in one modality only and will not be trained on: "
            f"{', '.join(map(repr, partial[:10]))}{', ...' if len(partial) > 10 else ''}",
            stacklevel=3,
        )
    return [list(map(np.array, sides.values())) for sides in people.values() if all(sides.values())]


def sample_frames(length: int, count: int, rng: np.random.Generator | None = None) -> list[int]:
    """MITML's frames: one from each of ``count`` equal chunks, random with ``rng``, else the first.

    >>> sample_frames(24, 6), sample_frames(13, 6)
    ([0, 4, 8, 12, 16, 20], [0, 3, 6, 9, 12, 12])
    """
    chunk = -(-length // count)
    offsets = 0 if rng is None else rng.integers(chunk, size=count)
    return np.minimum(np.arange(count) * chunk + offsets, length - 1).tolist()
