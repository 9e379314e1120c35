"""Decoding in other processes. Threads cannot share it: small pictures are mostly Python's work."""

import math
import mmap
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import numpy as np

Decode = Callable[[Sequence[np.ndarray], Sequence[Any]], None]
MOST_WORKERS = 16
SHARED_BYTES = 2**23  # For each worker.


def usable_cores() -> int:
    """This process's share of the cores that its job may use."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(MOST_WORKERS, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def can_fork() -> bool:
    """Elsewhere a worker would import torch and the user's script afresh, so threads decode."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


@contextmanager
def in_processes(decode: Decode, layout: tuple[int, ...], count: int) -> Iterator[Decode]:
    """``decode(slots, keys)``, which fills uint8 arrays of ``layout``, run by ``count`` workers.

    Pixels come back in anonymous shared memory, which a container's small /dev/shm does not limit.
    """
    context, size = multiprocessing.get_context("fork"), math.prod(layout)
    room = max(1, SHARED_BYTES // size)
    idle: SimpleQueue[tuple[Connection, np.ndarray]] = SimpleQueue()
    pipes, processes = [], []

    def remotely(slots: Sequence[np.ndarray], keys: Sequence[Any]) -> None:
        pipe, shared = worker = idle.get()
        try:
            for start in range(0, len(keys), room):
                if error := _ask(pipe, keys[start : start + room]):
                    raise error
                for slot, pixels in zip(slots[start : start + room], shared, strict=False):
                    slot[:] = pixels
        finally:
            idle.put(worker)

    try:
        for _ in range(count):
            shared = np.frombuffer(mmap.mmap(-1, room * size), np.uint8).reshape(room, *layout)
            ours, theirs = context.Pipe()
            pipes.append(ours)
            process = context.Process(
                target=_serve, args=(decode, shared, theirs, pipes), daemon=True
            )
            process.start()
            processes.append(process)
            theirs.close()
            idle.put((ours, shared))
        yield remotely
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _ask(pipe: Connection, keys: Sequence[Any]) -> Exception | None:
    try:
        pipe.send(keys)
        return pipe.recv()
    except (EOFError, ConnectionError):
        return OSError("a process that decodes pictures was killed, perhaps for lack of memory")


def _serve(decode: Decode, shared: Any, pipe: Connection, inherited: list[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    for other in inherited:  # Or this worker would not notice that its parent has died.
        other.close()
    with suppress(EOFError, ConnectionError):
        while True:
            keys = pipe.recv()
            try:
                decode(shared[: len(keys)], keys)
            except Exception as error:
                pipe.send(error)
            else:
                pipe.send(None)
