"""Limits on memory, and files that ask for more than there is."""

import io
import re
import struct
import sys
import zipfile
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from vireid._utils import memory
from vireid.data import Loader, check_dataset, load_image, load_shape, synthetic_dataset
from vireid.features import load_features

GB = 2**30
V2 = ("0::/slurm/job/step", "/sys/fs/cgroup", "memory.max")
V1 = ("5:cpu:/x\n4:memory:/slurm/job/step\n0::/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def dataset(tmp_path):
    return synthetic_dataset(tmp_path / "people", train_identities=2, test_identities=2)


@pytest.fixture
def proc(monkeypatch):
    """Files that stand in for those under /proc."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    files, read = {}, Path.read_bytes

    def read_bytes(path):
        is_system = str(path).startswith(("/proc", "/sys"))
        return files.get(str(path), "").encode() if is_system else read(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    return files


@pytest.fixture
def node(proc):
    """Describes a node with 512 GB free, on which this process holds 1 GB."""

    def describe(groups, mount, files):
        proc["/proc/meminfo"] = f"MemAvailable: {512 * 2**20} kB"
        proc["/proc/self/status"] = f"VmRSS:\t{2**20} kB"
        proc["/proc/self/cgroup"] = groups
        proc.update({str(Path(mount, name)): f"{text}\n" for name, text in files.items()})

    return describe


def write_800_gb(file, version="5", dtype=float):
    savemat(file, {"query_f": np.ones((3, 7), dtype)}, format=version)
    sizes = struct.pack("2i", 3, 7), struct.pack("2i", 10**6, 10**5)
    file.write_bytes(file.read_bytes().replace(*sizes))
    return file


def free_gibibytes(folder):
    """As the refusal of a huge file gives them."""
    with pytest.raises(ValueError, match="is free") as refusal:
        load_features(write_800_gb(folder / "huge.mat"))
    return round(float(re.search(r"but (\S+) GB", str(refusal.value))[1]) * 1e9 / GB, 2)


@contextmanager
def room_for(size, limit="RLIMIT_AS", usage="VmSize:"):
    import resource

    kind = getattr(resource, limit)
    before = resource.getrlimit(kind)
    used = 1024 * int(Path("/proc/self/status").read_text().split(usage)[1].split()[0])
    resource.setrlimit(kind, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("layout", [V2, V1])
@pytest.mark.parametrize("level", [".", "slurm/job", "slurm/job/step"])
def test_the_tightest_cgroup_above_the_process_decides(node, layout, level, tmp_path):
    groups, mount, name = layout
    limits = {".": "max", "slurm": 64 * GB, "slurm/job/step": "max", "other": GB, level: 32 * GB}
    node(groups, mount, {f"{folder}/{name}": limit for folder, limit in limits.items()})
    assert free_gibibytes(tmp_path) == 31


@pytest.mark.parametrize(("layout", "held"), [(V2, "anon"), (V1, "total_rss")])
def test_the_other_processes_of_a_job_count_but_file_caches_do_not(node, layout, held, tmp_path):
    groups, mount, name = layout
    usage = f"{held} {10 * GB}\nfile {20 * GB}\ntotal_cache {20 * GB}\n{held}_huge {GB}"
    node(groups, mount, {f"slurm/job/{name}": 32 * GB, "slurm/job/memory.stat": usage})
    assert free_gibibytes(tmp_path) == 22


@on_linux
@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize:"), ("RLIMIT_DATA", "VmData:")])
def test_ulimit_counts(limit, tmp_path):
    with room_for(GB // 8, *limit):
        assert 1 / 16 < free_gibibytes(tmp_path) < 1 / 7


def test_nothing_is_cached_when_nothing_is_free(dataset, proc):
    proc["/proc/meminfo"] = "MemAvailable: 0 kB"
    loader = Loader(dataset.train, (8, 4))
    assert next(loader.batches([[0]])).images.any()
    Image.new("RGB", (4, 8)).save(dataset.train[0].paths[0])
    assert not next(loader.batches([[0]])).images.any()


def header_of_800_gb():
    file = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**5)}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def test_a_map_that_declares_800_gb_is_named_and_listed(dataset, tmp_path):
    (huge := tmp_path / "huge.npy").write_bytes(header_of_800_gb())
    with pytest.raises(ValueError, match=r"huge\.npy.*greater than file size"):
        load_shape(huge)
    dataset.train[0] = replace(dataset.train[0], shape_paths=(huge,))
    assert check_dataset(dataset).faults["unreadable shape maps"] == [huge]


def test_a_feature_file_that_declares_800_gb_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("features.npy", header_of_800_gb())
    with pytest.raises(ValueError, match=r"huge\.npz is damaged, too large"):
        load_features(tmp_path / "huge.npz")


@pytest.mark.parametrize(("version", "dtype"), [("4", float), ("5", float), ("5", object)])
def test_a_matlab_file_that_declares_800_gb_is_named(node, version, dtype, tmp_path):
    node(*V2[:2], {})
    with pytest.raises(ValueError, match=r"huge\.mat.*would take 800\.00 GB"):
        load_features(write_800_gb(tmp_path / "huge.mat", version, dtype))


def save_matlab(path, values):
    savemat(path, {"query_f": values}, do_compression=True)


@pytest.mark.parametrize(
    ("name", "save"),
    [("big.npz", lambda path, x: np.savez_compressed(path, x)), ("big.mat", save_matlab)],
)
def test_a_whole_file_that_does_not_fit_is_named(name, save, tmp_path, proc):
    save(tmp_path / name, np.zeros((5000, 2500)))
    proc["/proc/meminfo"] = "MemAvailable: 10000 kB"
    with pytest.raises(ValueError, match=f"{name}.*0.10 GB of memory, but 0.01 GB is free"):
        load_features(tmp_path / name)


def test_a_picture_that_declares_an_absurd_size_is_refused_with_the_limit(tmp_path):
    Image.new("L", (1, 1)).save(file := tmp_path / "huge.png")
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">2I", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(ValueError, match=r"huge\.png.*exceeds limit of \d+"):
        load_image(file)


@on_linux
def test_an_absurd_image_size_is_refused_with_the_limit(dataset):
    record, size = dataset.train[0], (100_000, 100_000)
    for use, source in (
        (Loader, [record]),
        (load_image, record.paths[0]),
        (load_shape, record.shape_paths[0]),
    ):
        with pytest.raises(ValueError, match="at most 8,192, got 100,000"), room_for(GB // 4):
            use(source, size)


def test_a_batch_that_does_not_fit_names_its_size(dataset, proc):
    proc["/proc/meminfo"] = "MemAvailable: 10000 kB"
    with pytest.raises(MemoryError, match=r"batch of 2 at image_size \(4000, 4000\).* 0\.10 GB"):
        next(Loader(dataset.train, (4000, 4000)).batches([[0, 1]]))


@pytest.mark.parametrize(
    "quota",
    [
        {"cpu.max": "250000 100000\n"},
        {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_decoders_keep_to_a_containers_cpu_quota(quota, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(memory, "_read", lambda _, name: quota.get(name, ""))
    assert memory.usable_cores() == 3
