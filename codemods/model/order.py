"""Which statements are running at a time, and whether one event is sure to come with another."""

from __future__ import annotations

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import TypeAlias

from codemods.index.values import Const, Guard, Op, Place, Value
from codemods.model.program import Program

Conditions: TypeAlias = frozenset[tuple[Hashable, bool]]


class Order:
    def __init__(self, program: Program) -> None:
        self._trace = program.trace
        self._conditions: dict[Place, Conditions] = {}

    @cached_property
    def _parents(self) -> dict[Place, Place | None]:
        found: dict[Place, Place | None] = {}
        ends, outer = self._trace.ends, None
        for place in self._trace.places:
            while outer is not None and ends[outer.time] < place.time:
                outer = found[outer]
            found[place], outer = outer, place
        return found

    def running(self, time: int) -> list[Place]:
        """The statements under way, through blocks and calls, outermost first."""
        places = self._trace.places
        place: Place | None = places[bisect_right(places, time, key=attrgetter("time")) - 1]
        found = []
        while place is not None:
            if self._trace.end_of(place) >= time:
                found.append(place)
            place = self._parents[place]
        return found[::-1]

    def spans(self, place: Place, times: Sequence[int]) -> bool:
        """Whether any of the sorted `times` falls within the statement."""
        index = bisect_left(times, place.time)
        return index < len(times) and times[index] <= self._trace.end_of(place)

    def conditions(self, place: Place) -> Conditions:
        if place not in self._conditions:
            self._conditions[place] = frozenset(map(condition, filter(is_condition, place.guards)))
        return self._conditions[place]

    def exclusive(self, first: Place, second: Place) -> bool:
        others = self.conditions(second)
        return any((key, not taken) in others for key, taken in self.conditions(first))

    def surely(self, places: Iterable[Place], *given: Place) -> bool:
        """Whether one of `places` runs whenever all of `given` do. Loops are taken to run."""
        known = frozenset().union(*map(self.conditions, given))
        return _covers([self.conditions(place) - known for place in places])


def is_condition(guard: Guard) -> bool:
    return not _is_check(guard) and not _is_dispatch(guard)


def condition(guard: Guard) -> tuple[Hashable, bool]:
    test, taken = guard.test, guard.taken
    while isinstance(test, Op) and test.name == "not":
        test, taken = test.args[0], not taken
    return _meaning(test), taken


def _meaning(value: Value, depth: int = 0) -> Hashable:
    """Equal for two evaluations of one expression."""
    if isinstance(value, Const):
        return repr(value)
    is_operator = isinstance(value, Op) and (
        value.name in ("and", "or", "not", "is", "is not") or value.name[0] in "+-*/%<>=!"
    )
    if isinstance(value, Op) and is_operator and depth < 6:
        return value.name, *(_meaning(each, depth + 1) for each in value.args)
    return value


def _is_dispatch(guard: Guard) -> bool:
    """One of the things that a call may mean. The others do the like."""
    return isinstance(guard.node, ast.Call)


def _is_check(guard: Guard) -> bool:
    """A test whose other outcome ends the program."""
    if not guard.early or not isinstance(guard.node, ast.If):
        return False
    other = guard.node.orelse if guard.taken else guard.node.body
    return bool(other) and isinstance(other[-1], ast.Raise)


def _covers(alternatives: list[Conditions]) -> bool:
    if not all(alternatives):
        return True
    every = frozenset().union(*alternatives)
    key = next((key for key, taken in every if (key, not taken) in every), None)
    return key is not None and all(
        _covers([each - {(key, taken)} for each in alternatives if (key, not taken) not in each])
        for taken in (True, False)
    )
