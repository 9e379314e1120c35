"""Timing and reporting shared by the benchmarks."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Timing(NamedTuple):
    median: float
    spread: float

    def __str__(self) -> str:
        return f"{self.median:.3g} s ± {self.spread:.1g}"


def measure(work: Callable[[], object], repeats: int = 5, warm_ups: int = 1) -> Timing:
    """Median seconds of ``work``, and half the range."""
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
    """The most memory that ``work`` adds: on the GPU if there is one, else resident (Linux)."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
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
