"""How much memory is left."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import torch

PROC = Path("/proc")
UNCHECKED_BYTES = 2**26  # Asking the system takes longer than reading a small file.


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


def check_fits(what: object, needed: int) -> None:
    """Refuse work before it starts: beyond a cgroup's limit, the process is killed unannounced."""
    free = available_bytes(torch.device("cpu")) if needed > UNCHECKED_BYTES else None
    if free is not None and needed > free:
        raise ValueError(
            f"{what} needs {needed / 1e9:,.2f} GB of memory, but {free / 1e9:,.2f} GB is free"
        )


@contextmanager
def naming_memory_errors(what: object) -> Iterator[None]:
    """Say what was being read when an allocation fails all the same."""
    try:
        yield
    except MemoryError as error:
        raise ValueError(f"{what} needs more memory than is free") from error


def _left_under_ulimits() -> Iterator[int]:
    import resource  # Windows has none.

    for kind, usage in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - sum(_kibibytes("self/status", usage))


def _left_in_cgroups() -> Iterator[int]:
    own = sum(_kibibytes("self/status", "VmRSS"))
    for folder, is_v2 in _cgroups():
        limit = _read(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            # A group's own usage figure counts file caches, which would be given up.
            held = "anon|shmem" if is_v2 else "total_rss|total_shmem"
            used = re.findall(rf"^(?:{held}) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            yield int(limit) - max(own, sum(map(int, used)))


def _cgroups() -> Iterator[tuple[Path, bool]]:
    """The folder of this process's memory cgroup and of each ancestor, and whether it is v2."""
    groups = re.findall(r"^\d+:([^:]*):(.*)", _read(PROC / "self/cgroup"), re.MULTILINE)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)",
        _read(PROC / "self/mountinfo"),
        re.MULTILINE,
    )
    for controllers, group in groups:
        for root, mount, kind, options in mounts:
            is_v2 = kind == "cgroup2" and not controllers
            if is_v2 or "memory" in set(controllers.split(",")) & set(options.split(",")):
                # A container mounts only its own branch of the hierarchy.
                path = PurePosixPath(group)
                below = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from ((Path(mount, level), is_v2) for level in (below, *below.parents))


def _kibibytes(file: str, field: str) -> list[int]:
    """A field that /proc gives in KiB, in bytes; nothing if it is absent."""
    return [int(n) * 1024 for n in re.findall(rf"{field}:\s*(\d+)", _read(PROC / file))]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
