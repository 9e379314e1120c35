"""Timing and reporting shared by the benchmarks."""

import math
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMALL = bool(os.environ.get("VIREID_SMALL_BENCHMARKS"))  # Set by report.py --small.


def sized(count: int) -> int:
    """``count``, or far fewer when the benchmarks are only being tried."""
    return min(count, 2 * math.isqrt(count)) if SMALL else count


class Timing(NamedTuple):
    median: float
    spread: float

    def __str__(self) -> str:
        return f"{self.median:.3g} s ± {self.spread:.1g}"


def measure(work: Callable[[], object], repeats: int = 5, warm_ups: int = 1) -> Timing:
    """Median seconds of ``work``, and half the range."""
    repeats, warm_ups = (1, 0) if SMALL else (repeats, warm_ups)
    seconds = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    kept = seconds[warm_ups:]
    return Timing(statistics.median(kept), (max(kept) - min(kept)) / 2)


def peak_bytes(work: Callable[[], object]) -> int:
    """The most memory that ``work`` adds: on the GPU, or else resident, which only Linux tells."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        work()
        return 0
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that the allocator keeps would hide growth.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def hardware() -> str:
    """One line that says where the figures come from."""
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    cpu = names[0] if names else platform.processor()
    gpu = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU"
    return (
        f"{cpu} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores, {gpu}; "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )
