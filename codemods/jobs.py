"""The parts of a large project are jobs that share nothing. Whoever calls us may run them side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Runner(Protocol):
    """Gives the jobs' results, which can be pickled, in their order. What else a job changes may be lost."""

    def __call__(self, jobs: Sequence[Callable[[], T]]) -> list[T]: ...


def in_turn(jobs: Sequence[Callable[[], T]]) -> list[T]:
    return [job() for job in jobs]


def batches(sized: Iterable[tuple[T, int]], limit: int) -> list[list[T]]:
    """Each but the last just reaches `limit`."""
    found: list[list[T]] = []
    total = limit
    for item, size in sized:
        if total >= limit:
            found.append([])
            total = 0
        found[-1].append(item)
        total += size
    return found
