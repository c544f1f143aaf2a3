"""Computes a property of values that, in a loop, depend on themselves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from codemods.index.limits import TooComplex
from codemods.index.values import Value

T = TypeVar("T")
_MAX_ROUNDS = 50
_MAX_NESTING = 200


class _TooDeep(Exception):
    """Empties Python's stack. The open values are taken up again, the last one first."""


class FixedPoint(ABC, Generic[T]):
    def __init__(self, first_guess: T) -> None:
        self._first_guess = first_guess
        self._final: dict[Value, T] = {}
        # What depends on a way round a loop may still change. Each comes after all else that it is computed from.
        self._guesses: dict[Value, T] = {}
        self._readers: dict[Value, list[Value | None]] = defaultdict(list)  # of guesses
        self._guessing: set[Value | None] = set()  # all that has read a guess
        self._stale: set[Value | None] = set()
        self._reader: Value | None = None
        self._begun: set[Value] = set()
        self._open: list[Value] = []  # each waits for the next
        self._set_aside = 0  # how many of those are no longer on Python's stack

    @abstractmethod
    def _compute(self, value: Value) -> T: ...

    def of(self, value: Value) -> T:
        """Settled, unless it is asked for in order to compute another."""
        if value in self._final:
            return self._final[value]
        if self._reader is None and not self._open:
            self.settle([value])
        return self.first_round(value)

    def first_round(self, value: Value) -> T:
        """What is known so far, which leaves out what comes round a loop."""
        if value in self._final:
            return self._final[value]
        if value not in self._begun:
            self._begun.add(value)
            self._open.append(value)
            reader, nesting = self._reader, len(self._open)
            if nesting == 1:
                self._close_all()
            elif nesting - self._set_aside > _MAX_NESTING:
                raise _TooDeep
            else:
                self._close_last()
            self._reader = reader
            if value in self._final:
                return self._final[value]
        self._readers[value].append(self._reader)
        self._guessing.add(self._reader)
        return self._guesses.get(value, self._first_guess)

    def _close_all(self) -> None:
        while self._open:
            self._set_aside = len(self._open) - 1
            try:
                self._close_last()
            except _TooDeep:
                continue

    def _close_last(self) -> None:
        value = self._reader = self._open[-1]
        found = self._compute(value)
        self._open.pop()
        if value in self._guessing:
            self._revise(value, found)
        else:
            self._final[value] = found

    def settle(self, values: Iterable[Value]) -> None:
        """Go round until nothing changes, computing again only what has a changed input."""
        for value in values:
            self.first_round(value)
        for _ in range(_MAX_ROUNDS):
            self._stale.discard(None)
            if not self._stale:
                return
            for value in self._from_first_stale():
                if value in self._stale:
                    self._stale.remove(value)
                    self._reader = value
                    self._revise(value, self._compute(value))
                    self._reader = None
        raise TooComplex("what its loops do with the batch does not settle")

    def _from_first_stale(self) -> list[Value]:
        """Most guesses were settled long ago."""
        latest, missing = [], len(self._stale)
        for value in reversed(self._guesses):
            latest.append(value)
            if not (missing := missing - (value in self._stale)):
                break
        return latest[::-1]

    def _revise(self, value: Value, found: T) -> None:
        if found != self._guesses.get(value, self._first_guess):
            self._stale.update(self._readers.pop(value, ()))
        self._guesses[value] = found
