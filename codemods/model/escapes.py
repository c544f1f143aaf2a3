"""A gather makes copies, and the trace knows a copy and its original as one value. Where might they be confused?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from codemods.index.trace import Trace, between
from codemods.index.values import Bound, Choice, Const, Frame, Function, Object, Op, Value, Write, options, reached
from codemods.model.unfollowed import names_read
from codemods.model.wholes import shares_memory_with


@dataclass(frozen=True)
class Escapes:
    """What becomes of the copies, besides being read while the gather lasts."""

    keepers: frozenset[Value]  # containers that get copies, and no originals
    mixed: frozenset[Value]  # containers, and what a loop carries into its next round, that may have either
    lasting: frozenset[Value]  # the values whose copies can still be read afterwards


@dataclass(frozen=True)
class Copies:
    """Code that runs in `frame`, or is called from there, has copies of `values` from `start` to `end`."""

    trace: Trace
    frame: Frame
    values: frozenset[Value]
    start: int
    end: int

    def escapes(self, *handed_on: Value | None) -> Escapes:
        trace, born = self.trace, self._born()
        writes = [each for each in self._lasting_writes(self.start) if self._held_by(each.new)]
        containers = (each for each in changed(trace, self.start, self.end) if type(each) is Object and not each.cls)
        holders: set[Value] = {each for each in containers if each not in self.values and self._held_by(each)}
        mixed = holders & (changed(trace, born, self.start) | changed(trace, self.end, trace.ops[-1].time))
        slots = {(each.owner, each.key) for each in writes if each.node}
        carried = (each.old for each in self._lasting_writes(born) if (each.owner, each.key) in slots)
        mixed |= {each for each in carried if type(each) is Choice} - self.values
        lasting = self._held_by(*handed_on, *holders, *(each.new for each in writes))
        return Escapes(frozenset(holders - mixed), frozenset(mixed), lasting)

    def lose_a_change(self, in_place: Mapping[Value, list[Op]], since: int) -> bool:
        """Whether a copy is changed whose original is shared: with another copy, or with code from before `since`."""
        memory = Counter(each for value in self.values for each in reached([value], shares_memory_with))
        written = {each for each in memory if any(self.start < op.time <= self.end for op in in_place.get(each, ()))}
        written |= self.values & changed(self.trace, self.start, self.end)
        return any(each.time < since or memory[each] > 1 for each in written)

    def meet_originals(self, others: Iterable[Value], names: Container[str] = ()) -> bool:
        """Whether the code also gets to an original: through `others` that it is given, or through a variable."""
        outer = list(self._outer_variables(names))
        if not self.values.isdisjoint(each for each in outer if type(each) is not Const):
            return True
        born = self._born()
        stores = changed(self.trace, born, self.start)
        holders = (each for each in reached({*others, *outer} - self.values, _parts) if each.time <= self.start)
        possible = (each for each in holders if type(each) is not Object or each.time > born or each in stores)
        return any(self._held_by(*_parts(each), deep=False) for each in possible if each not in self.values)

    def _outer_variables(self, gathered: Container[str]) -> Iterator[Value]:
        """What the functions that run meanwhile read from the scopes around them."""
        slots = cache(lambda scope: self.trace.slots_at(scope, self.start))
        running = between(self.trace.frames, self.start - 1, self.end) + [self.frame] * bool(gathered)
        for frame in running:
            for name in names_read(frame.function.node) - frame.slots.keys() if frame.function else ():
                scope = frame.scope_of(name)
                if scope is not None and name in slots(scope) and not (scope is self.frame and name in gathered):
                    yield slots(scope)[name]

    def _born(self) -> int:
        return min(each.time for each in self.values if type(each) is not Const)

    def _lasting_writes(self, since: int) -> Iterator[Write]:
        """All but those to the variables of a call that is over by the end."""
        yield from self.trace.writes_between(since, self.end)
        scope: Frame | None = self.frame
        while scope is not None:
            yield from between(scope.history, since, self.end) if scope.end > self.end else ()
            scope = scope.outer

    def _held_by(self, *holders: Value | None, deep: bool = True) -> frozenset[Value]:
        held = reached(filter(None, holders), _parts if deep else options)
        return self.values.intersection(each for each in held if type(each) is not Const)


def changed(trace: Trace, start: int, end: int) -> set[Value]:
    """The containers and instances that the script writes to."""
    owners = (each.owner for each in trace.writes_between(start, end) if each.node and type(each.owner) is not Frame)
    return {*owners, *trace.containers_changed(start, end)}


def _parts(value: Value) -> list[Value]:
    if type(value) is Bound:
        return [value.callee, *value.args, *value.kwargs.values()]
    if type(value) is Function:
        return [*value.defaults.values()]
    return value.contents() if type(value) is Object else [*options(value), *value.slots.values()]
