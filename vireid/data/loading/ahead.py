"""Doing jobs ahead of need, in threads or in the workers of torch's DataLoader."""

import gc
import math
import mmap
import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from vireid._utils.memory import usable_cores


def can_fork() -> bool:
    """Elsewhere a worker would import torch and the user's script afresh, so threads decode."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def in_threads[Job, Result](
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


def in_processes[Job](
    fill: Callable[[list[Job], np.ndarray], object],
    jobs: Iterable[list[Job]],
    layout: tuple[int, ...],
    count: int,
) -> Generator[dict[Job, np.ndarray], None, None]:
    """Run ``fill(keys, rows)`` in ``count`` workers, and yield each key's row of uint8 pixels.

    Threads cannot share this work, as small pictures are mostly Python's. Pixels come back in
    anonymous shared memory: a pipe is slower, and a container's /dev/shm too small. Its blocks of
    ``layout`` are reused, so a result lasts only while :func:`in_threads` may hold it.
    """
    blocks = 2 * count + usable_cores() + 3
    shared = np.frombuffer(mmap.mmap(-1, blocks * math.prod(layout)), np.uint8).reshape(-1, *layout)

    class Jobs(data.Dataset[Any]):
        def __getitem__(self, job: Any) -> Any:
            try:
                fill(job[1], shared[job[0] % blocks])
            except (OSError, ValueError, MemoryError) as error:
                return error  # Raised here, its one line would become a traceback.
            return job[1]

    workers = data.DataLoader(
        Jobs(),
        batch_size=None,
        sampler=enumerate(keys[: layout[0]] for keys in jobs),
        num_workers=count,
        collate_fn=lambda result: result,
        worker_init_fn=lambda _: gc.freeze(),  # Freeing the parent's CUDA garbage kills a worker.
        multiprocessing_context="fork",
        generator=torch.Generator(),  # Or it would draw a seed from the global one.
    )
    for step, keys in enumerate(workers):
        if isinstance(keys, Exception):
            raise keys
        yield dict(zip(keys, shared[step % blocks], strict=False))
