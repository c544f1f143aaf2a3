"""How much work one program may take. All of it is counted, so a refusal is the same on every machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

MAX_STEPS = 1_500_000
MAX_DEPTH = 200
MAX_CALLS = 10_000
MAX_SEARCHED = 20_000_000
MAX_REFUSALS = 3  # each takes seconds, and a framework has hundreds of scripts


class TooComplex(Exception):
    pass


@dataclass(slots=True)
class Searches:
    """Of the graph of values. One for each of many values takes the square of a program's size."""

    values_seen: int = 0


_counted: ContextVar[Searches | None] = ContextVar("searches", default=None)


def begin_search() -> Searches:
    """The count to which the search adds what it has seen."""
    searches = _counted.get() or Searches()
    if searches.values_seen > MAX_SEARCHED:
        raise TooComplex(f"its analysis looks at more than {MAX_SEARCHED:,} values")
    return searches


@contextmanager
def limited_searches() -> Iterator[Searches]:
    token = _counted.set(searches := Searches())
    try:
        yield searches
    finally:
        _counted.reset(token)
