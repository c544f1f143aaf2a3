"""The parts of a large project are jobs that share nothing. Whoever calls us may run them side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")
LARGE_BYTES = 2_000_000
JOB_BYTES = 700_000  # of source, which takes about 150 MB to plan


class Runner(Protocol):
    """Gives the jobs' results, which can be pickled, in their order. What else a job changes may be lost."""

    def __call__(self, jobs: Sequence[Callable[[], T]]) -> list[T]: ...


def in_turn(jobs: Sequence[Callable[[], T]]) -> list[T]:
    return [job() for job in jobs]


def is_large(files: Iterable[bytes]) -> bool:
    """Whether their trees, and the traces of their programs, are too much to hold at once."""
    return sum(map(len, files)) > LARGE_BYTES


def batches(sized: Iterable[tuple[T, int]]) -> list[list[T]]:
    """Things with their sizes in bytes, gathered into jobs."""
    found: list[list[T]] = []
    total = JOB_BYTES
    for item, size in sized:
        if total >= JOB_BYTES:
            found.append([])
            total = 0
        found[-1].append(item)
        total += size
    return found
