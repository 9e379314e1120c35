"""How much memory is left, and working in blocks that fit."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

UNCHECKED_BYTES = 2**26  # Asking the system takes longer than allocating this little.
BLOCK = {"cpu": 2**24, "cuda": 2**28}  # The most float32 values in a block: 64 MiB and 1 GiB.
# For cgroups 2 and 1: where they are mounted, the file with the limit, and the fields of memory
# that is really held. A group's own usage figure counts file caches, which would be given up.
CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon|shmem"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss|total_shmem"),
}


def available_bytes(device: torch.device) -> int | None:
    """Bytes that can still be allocated on ``device``, or None where the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if sys.platform == "win32":
        return None
    if sys.platform != "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    known = [*_kibibytes("meminfo", "MemAvailable"), *_left_in_cgroups(), *_left_under_ulimits()]
    return max(0, min(known)) if known else None


def check_fits(
    what: object, needed: int, device: torch.device | str = "cpu", advice: str = ""
) -> None:
    """Refuse work before it starts: beyond a cgroup's limit, the process is killed unannounced."""
    free = available_bytes(torch.device(device)) if needed > UNCHECKED_BYTES else None
    if free is not None and needed > free:
        raise MemoryError(
            f"{what} would take {needed / 1e9:,.2f} GB of memory, "
            f"but {free / 1e9:,.2f} GB is free on {device}{advice}"
        )


def _left_under_ulimits() -> Iterator[int]:
    import resource  # Windows has none.

    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - sum(_kibibytes("self/status", usage))


def _left_in_cgroups() -> Iterator[int]:
    """What each limit on this process's cgroup, or on one above it, leaves."""
    own = sum(_kibibytes("self/status", "VmRSS"))
    for kind, group in re.findall(r"^\d+:(|memory):/(.*)", _read("/proc/self/cgroup"), re.M):
        mount, limit_file, held = CGROUPS[kind]
        for level in (Path(group), *Path(group).parents):
            if (limit := _read(mount, level, limit_file).strip()).isdigit():
                used = re.findall(rf"^(?:{held}) (\d+)", _read(mount, level, "memory.stat"), re.M)
                yield int(limit) - max(own, sum(map(int, used)))


def usable_cores() -> int:
    """This process's share of the cores that its job may use, and at most 16."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    files = ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")  # As docker --cpus sets.
    if quota := re.match(r"(\d+)\s+(\d+)", "".join(_read("/sys/fs/cgroup", f) for f in files)):
        cores = min(cores, -(-int(quota[1]) // int(quota[2])))
    return min(16, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _kibibytes(file: str, field: str) -> list[int]:
    """A field that /proc gives in KiB, in bytes; nothing if it is absent."""
    return [int(n) * 1024 for n in re.findall(rf"{field}:\s*(\d+)", _read("/proc", file))]


def _read(*path: str | Path) -> str:
    try:
        return os.fsdecode(Path(*path).read_bytes())
    except OSError:
        return ""


def block_size(device: torch.device) -> int:
    """How many float32 values one block of work may hold."""
    if device.type == "cuda":
        return min(BLOCK["cuda"], torch.cuda.get_device_properties(device).total_memory // 128)
    return BLOCK["cpu"]


def spans(length: int, step: int) -> Iterator[slice]:
    """Cut ``range(length)`` into nearly equal slices of at most ``step``."""
    count = -(-length // max(step, 1))
    return (slice(i * length // count, (i + 1) * length // count) for i in range(count))


def row_blocks(rows: int, columns: int, elements: int = 2**23) -> Iterator[slice]:
    """Cut a matrix into runs of rows that hold about ``elements`` each."""
    return spans(rows, elements // columns)


def row_spans(height: int, width: int, device: torch.device) -> Iterator[slice]:
    """Row blocks for element-wise work with temporaries; on a CPU they stay in the cache."""
    return spans(height, block_size(device) // (width * (64 if device.type == "cpu" else 8)))


def column_spans(height: int, width: int, device: torch.device) -> Iterator[slice]:
    """Column blocks of a tall matrix; on a CPU, narrow enough to stay in the cache."""
    step = block_size(device) // height
    return spans(width, min(step, 160) if device.type == "cpu" else step)


def empty(rows: int, columns: int, device: torch.device) -> Tensor:
    """An uninitialised float32 matrix."""
    if device.type == "cpu":  # NumPy asks for huge pages, which are far cheaper to touch.
        return torch.from_numpy(np.empty((rows, columns), np.float32))
    return torch.empty(rows, columns, dtype=torch.float32, device=device)
