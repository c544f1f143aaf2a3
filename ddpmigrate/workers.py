"""Runs jobs on several cores, each in a copy of this process that ends with it.

A job leaves millions of objects that point at each other. Ending its process frees them at no cost, where the
collector would add a quarter to the time. Neither pool of the standard library will do: one keeps a forked worker for
the next job, and the other waits for ever if a worker is killed.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from codemods.jobs import in_turn

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")
MAX_WORKERS = 3  # each may take 200 MB, and a million lines must fit in 1 GB
_FIRST_PROCESS = os.getpid()


def in_workers(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """A job whose worker fails, or is killed, is run again here, so its error is raised as without workers."""
    if len(jobs) < 2 or not hasattr(os, "fork"):
        return in_turn(jobs)
    from multiprocessing.connection import wait

    results: dict[int, T] = {}
    waiting = list(enumerate(jobs))[::-1]
    running: dict[Connection, tuple[int, int]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < _width():
                number, job = waiting.pop()
                with suppress(OSError):  # no process is to be had
                    pipe, pid = _start(job)
                    running[pipe] = number, pid
            for ready in wait(running) if running else ():
                pipe = next(each for each in running if each is ready)
                with suppress(EOFError, OSError):
                    results[running[pipe][0]] = pipe.recv()
                _stop(pipe, running.pop(pipe)[1])
    finally:
        for pipe, (_, pid) in running.items():
            _stop(pipe, pid)
    failed = [number for number in range(len(jobs)) if number not in results]
    results.update(zip(failed, in_turn([jobs[number] for number in failed]), strict=True))
    return [results[number] for number in range(len(jobs))]


def _width() -> int:
    """A worker gives its own jobs one core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_WORKERS) if os.getpid() == _FIRST_PROCESS else 1


def _start(job: Callable[[], object]) -> tuple[Connection, int]:
    from multiprocessing.connection import Pipe

    receiver, sender = Pipe(duplex=False)
    with sender:
        if pid := os.fork():
            return receiver, pid
        try:
            receiver.close()
            sender.send(job())
        finally:
            os._exit(0)  # the clean-ups above us, and what waits in the output buffers, are the parent's


def _stop(pipe: Connection, pid: int) -> None:
    pipe.close()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
