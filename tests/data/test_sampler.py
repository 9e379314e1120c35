import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from vireid.data import IdentitySampler, Record
from vireid.data.datasets.records import class_labels
from vireid.data.loading.sampler import sample_frames


def people(count, visible=9, infrared=5, frames=1):
    sides = ["visible"] * visible + ["infrared"] * infrared
    return [Record(("",) * frames, f"p{n}", side) for side in sides for n in range(count)]


@pytest.mark.parametrize("replacement", [True, False])
def test_ranks_split_balanced_batches(replacement):
    records = people(9)
    samplers = [
        IdentitySampler(records, 2, 4, replacement=replacement, rank=rank, world_size=2)
        for rank in (0, 1)
    ]
    for pair in zip(*(sampler.epoch(0) for sampler in samplers), strict=True):
        for batch in pair:
            counts = Counter((records[i].identity, records[i].modality) for i in batch)
            assert list(counts.values()) == [2] * 4
        assert len({records[i].identity for batch in pair for i in batch}) == 2
        assert pair[0] != pair[1]
    assert samplers[0].epoch(0) == samplers[0].epoch(0) != samplers[0].epoch(1)


@pytest.mark.parametrize(("ranks", "seen"), [(2, 8), (4, 8), (8, 4), (16, 2)])
def test_ranks_together_draw_what_one_process_would(ranks, seen):
    records = people(9)
    shares = [IdentitySampler(records, rank=r, world_size=ranks).epoch(3) for r in range(ranks)]
    assert (np.sort(np.hstack(shares)) == np.sort(IdentitySampler(records).epoch(3))).all()
    assert {len({records[i].identity for i in share[0]}) for share in shares} == {seen}


@pytest.mark.parametrize("ranks", [3, 32])
def test_a_batch_that_does_not_split_is_refused(ranks):
    with pytest.raises(ValueError, match=f"among {ranks} processes"):
        IdentitySampler(people(9), world_size=ranks)


def uneven_people():
    return [record for n in range(2, 9) for record in people(n, 2, 2)]


@pytest.mark.parametrize("replacement", [True, False])
def test_passes_differ_and_keep_one_length_when_no_epoch_is_set(replacement):
    sampler = IdentitySampler(uneven_people(), 3, 2, replacement=replacement)
    length = len(sampler)
    assert replacement or len({len(sampler.epoch(n)) for n in range(8)}) > 1
    for number in range(8):
        iter(sampler)  # As a DataLoader with workers does.
        batches, epoch = list(sampler), sampler.epoch(number)
        assert len(batches) == len(sampler) == length and batches[: len(epoch)] == epoch[:length]


@pytest.mark.parametrize("replacement", [True, False])
def test_set_epoch_chooses_the_batches_and_their_count(replacement):
    sampler = IdentitySampler(uneven_people(), 3, 2, replacement=replacement)
    for number in (5, 0, 1, 2, 3, 4, 5):
        sampler.set_epoch(number)
        assert list(sampler) == list(sampler) == sampler.epoch(number)
        assert len(sampler) == len(sampler.epoch(number))
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        sampler.set_epoch(-1)


@pytest.mark.parametrize("launcher", ["torchrun", "process group"])
def test_ranks_that_start_after_the_sampler_is_built_get_their_own_share(launcher, monkeypatch):
    records = people(9)
    expected = [IdentitySampler(records, rank=1, world_size=2), IdentitySampler(records)]
    expected = [sampler.epoch(0) for sampler in expected]
    samplers = IdentitySampler(records), IdentitySampler(records, world_size=1)
    if launcher == "torchrun":
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
    else:
        for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            monkeypatch.setattr(f"torch.distributed.{name}", lambda value=value: value)
    assert list(map(list, samplers)) == expected


def test_epoch_lengths_follow_the_papers():
    assert len(IdentitySampler(people(206, 10, 10)).epoch(0)) == 65
    assert len(IdentitySampler(people(16, frames=24), 8, 2).epoch(0)) == 16 * 5 // 16
    assert len(IdentitySampler(people(9), replacement=False, steps=7).epoch(0)) == 7


def test_without_replacement_nothing_repeats_and_small_identities_are_kept():
    drawn = np.ravel(IdentitySampler(people(4), 4, 2, replacement=False).epoch(0))
    assert len(drawn) == len(set(drawn)) == 4 * 2 * 4
    assert np.shape(IdentitySampler(people(2, 1, 1), 2, replacement=False).epoch(0)) == (1, 16)


def test_an_identity_in_one_modality_is_reported_and_left_out():
    records = [*people(2), Record((), "lone", "visible")]
    with pytest.warns(UserWarning, match="'lone'"):
        assert len(records) - 1 not in np.ravel(IdentitySampler(records, 2, steps=20).epoch(0))
    with pytest.raises(ValueError, match=r"needs 8 identities .* hold 2"):
        IdentitySampler(people(2))


def test_class_labels_ascend():
    assert class_labels(Record((), n, "visible") for n in (769, 1, 7, 1)) == {1: 0, 7: 1, 769: 2}


def test_class_labels_do_not_depend_on_the_hash_seed():
    code = "from vireid.data.datasets.records import Record, class_labels\n"
    code += "print(*class_labels(Record((), name, 'visible') for name in 'bac'))"
    for seed in "12":
        variables = os.environ | {"PYTHONHASHSEED": seed}
        assert subprocess.check_output([sys.executable, "-c", code], env=variables).split() == [
            b"a",
            b"b",
            b"c",
        ]


@pytest.mark.parametrize("length", [1, 12, 13, 24, 29])
def test_frames_come_one_from_each_padded_chunk(length):
    padded = list(range(length))
    while len(padded) % 6:
        padded.append(length - 1)
    chunks, rng = np.reshape(padded, (6, -1)), np.random.default_rng(0)
    assert sample_frames(length, 6) == chunks[:, 0].tolist()
    draws = np.array([sample_frames(length, 6, rng) for _ in range(100)])
    assert [set(column) for column in draws.T] == [set(chunk) for chunk in chunks]
