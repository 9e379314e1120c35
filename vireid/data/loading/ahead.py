"""Doing jobs ahead of need, in threads or in the workers of torch's DataLoader."""

import gc
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils import data

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_WORKERS = 16


def usable_cores() -> int:
    """This process's share of the cores that its job may use."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(MOST_WORKERS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def can_fork() -> bool:
    """Elsewhere a worker would import torch and the user's script afresh, so threads decode."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def in_threads(
    work: Callable[[Job], Result], jobs: Iterable[Job], device: torch.device | None = None
) -> Generator[Result, None, None]:
    """``map(work, jobs)``, a few jobs ahead. Pillow and NumPy release the interpreter lock."""
    threads = usable_cores()
    # A new thread would otherwise pin memory through GPU 0, whichever GPU this process uses.
    is_other_gpu = device is not None and device.type == "cuda" and device.index
    select = partial(torch.cuda.set_device, device) if is_other_gpu else None
    pool = ThreadPoolExecutor(threads, initializer=select)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_processes(
    work: Callable[[Job], Result], jobs: Iterable[Job], count: int
) -> Generator[Result, None, None]:
    """``map(work, jobs)`` in ``count`` workers, for work that is mostly Python's own.

    Arrays come back through a pipe, which a container's small /dev/shm does not limit.
    """

    class Jobs(data.Dataset[Any]):
        def __getitem__(self, job: Any) -> Any:
            try:
                return work(job)
            except (OSError, ValueError, MemoryError) as error:
                return error  # Raised here, its one line would become a traceback.

    workers = data.DataLoader(
        Jobs(),
        batch_size=None,
        sampler=jobs,
        num_workers=count,
        collate_fn=lambda result: result,
        worker_init_fn=lambda _: gc.freeze(),  # Freeing the parent's CUDA garbage kills a worker.
        multiprocessing_context="fork",
        generator=torch.Generator(),  # Or it would draw a seed from the global one.
    )
    for result in workers:
        if isinstance(result, Exception):
            raise result
        yield result
