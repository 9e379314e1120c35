"""Choosing the records of each training batch, and the frames of each tracklet."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from types import SimpleNamespace

import numpy as np

from vireid._utils import check_count, some
from vireid._utils.distributed import current_world
from vireid.data.datasets.records import Label, Record, check_records

FRAMES_PER_TRACKLET = 6


class SeededIndex(int):
    """A record's number that carries the seed for its frames: only indices reach a worker."""

    seed: tuple[int, ...]


class IdentitySampler:
    """Batches of P identities with K visible and K infrared records each.

    By default, as in AGW, every batch is drawn afresh with replacement, and an epoch has
    ⌊max(visible, infrared) / PK⌋ + 1 batches, or MITML's ⌊min(visible, infrared) / PK⌋ for
    tracklets. An epoch depends only on the seed and its number, so there is no state to save.
    An identity seen in one modality alone is left out, with a warning that names it.

    It is a ``batch_sampler`` for torch's ``DataLoader``. Each pass is the next epoch, from 0, until
    :meth:`set_epoch` is called. :doc:`/training` says how to use it under Lightning.

    Args:
        records: The training set.
        identities: P, the people in a batch.
        instances: K, the records of each in each modality.
        steps: Batches per epoch, to override the rule.
        replacement: False is SAAI's scheme, which CRI uses. Each identity's records are shuffled
            into groups of K + K, and an epoch lasts while P identities have a group left.
        seed: The same on every rank.
        rank: This process's number. The ranks split each batch: first its instances, so that
            each sees as many identities as it can, and then its identities.
        world_size: The number of processes. By default, this and the rank are those of
            ``torch.distributed`` or ``torchrun`` when an epoch is drawn. With 1, every process
            gets whole batches.

    Example:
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
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_records(records)
        check_count("identities", identities)
        check_count("instances", instances)
        check_count("steps", 1 if steps is None else steps)
        check_count("seed", seed, minimum=0)
        self._people = _by_identity_and_modality(records)
        self._width, self._instances = identities, instances
        self._rank, self._world_size = rank, world_size
        self._share()  # Refuses now what cannot be split.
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
        self._chosen: int | None = None
        self._next = 0

    def epoch(self, number: int) -> list[list[int]]:
        """This rank's batches for a zero-based epoch, as indices into the records."""
        check_count("number", number, minimum=0)
        return self._batches(number, self._steps)

    def set_epoch(self, epoch: int) -> None:
        """Make every pass give that :meth:`epoch`, until the next call, as torch's samplers do."""
        check_count("epoch", epoch, minimum=0)
        self._chosen = epoch

    def __len__(self) -> int:
        """The batches in a pass.

        Without replacement, epochs differ by a few batches. Unless :meth:`set_epoch` has chosen
        one, each is cut or topped up to the first's length, which a schedule may have relied on.
        """
        return self._steps or len(self.epoch(self._chosen or 0))

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that the iterator which a DataLoader makes and drops uses up no epoch.
        number = self._next if self._chosen is None else self._chosen
        self._next = number + 1
        rank, _ = self._place()
        for step, batch in enumerate(self._batches(number, len(self))):
            indices = list(map(SeededIndex, batch))
            for row, index in enumerate(indices):
                index.seed = (self._seed, number, step, rank, row)
            yield list(indices)

    @property
    def sampler(self) -> SimpleNamespace:
        """Where Lightning announces each epoch, so that a resumed fit does not start from 0.

        :meta private:
        """
        return SimpleNamespace(set_epoch=lambda epoch: setattr(self, "_next", epoch))

    def _batches(self, number: int, steps: int | None) -> list[list[int]]:
        rng = np.random.default_rng([self._seed, number])
        draw = self._independent if self._replacement else self._exhaustive
        # Each pass gives at least one batch, and is drawn only if it is needed.
        batches = islice((batch for _ in range(steps or 1) for batch in draw(rng)), steps)
        layout, share = (self._width, 2, self._instances), self._share()
        return [np.reshape(groups, layout)[share].ravel().tolist() for groups in batches]

    def _place(self) -> tuple[int, int]:
        """The rank and the world's size. Lightning may start its processes after we are built."""
        rank, size, _ = current_world()
        if size == 1 and "RANK" in os.environ:  # Started by torchrun, and not yet joined.
            rank, size = int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
        size = size if self._world_size is None else self._world_size
        rank = (0 if size == 1 else rank) if self._rank is None else self._rank
        check_count("rank", rank, minimum=0)
        check_count("world_size", size, minimum=rank + 1)
        return rank, size

    def _share(self) -> tuple[slice, ...]:
        """This rank's part of an (identities, 2, instances) batch."""
        rank, size = self._place()
        # The ranks form a grid: its columns share out the instances, and its rows the identities.
        across = math.gcd(size, self._instances)
        down = size // across
        if down > 1 and (self._width % down or self._width < 2 * down):
            raise ValueError(
                f"{self._width} identities with {self._instances} instances cannot be split evenly "
                f"among {size} processes with at least two identities each"
            )
        return np.s_[rank // across :: down, :, rank % across :: across]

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
    if alone := [identity for identity, sides in people.items() if not all(sides.values())]:
        message = f"{len(alone)} identities are seen in one modality only, and not trained on"
        warnings.warn(f"{message}: {some(list(map(repr, alone)), 10)}", stacklevel=3)
    return [list(map(np.array, sides.values())) for sides in people.values() if all(sides.values())]


def sample_frames(length: int, count: int, rng: np.random.Generator | None = None) -> list[int]:
    """MITML's frames: one from each of ``count`` equal chunks; the first, or a random one."""
    chunk = -(-length // count)
    offsets = 0 if rng is None else rng.integers(chunk, size=count)
    return np.minimum(np.arange(count) * chunk + offsets, length - 1).tolist()
