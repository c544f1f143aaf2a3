"""Computes a property of values that, in a loop, depend on themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from codemods.index.memory import TooComplex
from codemods.index.values import Value

T = TypeVar("T")
_MAX_ROUNDS = 50


class FixedPoint(ABC, Generic[T]):
    def __init__(self, first_guess: T) -> None:
        self._first_guess = first_guess
        self._known: dict[Value, T] = {}  # each after all that it is computed from, but for the way round a loop
        self._readers: dict[Value, list[Value | None]] = defaultdict(list)
        self._stale: set[Value | None] = set()
        self._reader: Value | None = None
        self._open: set[Value] = set()

    @abstractmethod
    def _compute(self, value: Value) -> T: ...

    def of(self, value: Value) -> T:
        found = self._known.get(value)
        if found is None:
            found = self._first_guess if value in self._open else self._refresh(value)
        self._readers[value].append(self._reader)
        return found

    __call__ = of  # calling an object takes three times as long as calling its method

    def settle(self, values: Iterable[Value]) -> None:
        """Go round until nothing changes, computing again only what has a changed input."""
        for value in values:
            self(value)
        for _ in range(_MAX_ROUNDS):
            self._stale.discard(None)
            if not self._stale:
                return
            for value in list(self._known):
                if value in self._stale:
                    self._stale.remove(value)
                    self._refresh(value)
        raise TooComplex("what its loops do with the batch does not settle")

    def _refresh(self, value: Value) -> T:
        reader, self._reader = self._reader, value
        self._open.add(value)
        found = self._compute(value)
        self._open.remove(value)
        self._reader = reader
        if value in self._readers and found != self._known.get(value, self._first_guess):
            self._stale.update(self._readers.pop(value))
        self._known[value] = found
        return found
