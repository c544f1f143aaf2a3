"""What a loop stores into a dict or a list that a library has just given it, such as a loader's batch.

Only a read of the same key shows the new value in the trace. Any other use shows the container as it came.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from codemods.index.trace import Trace
from codemods.index.values import Const, Made, Op, Place, Value, inputs, is_op, key_of, operands, options, reached
from codemods.model.facts import wrapper_call

STORING = (".update", ".setdefault", ".append", ".extend", ".insert")
_NESTING = 2


@dataclass
class Store:
    """`call` is the method that stores, if any. After one, no read shows the value."""

    owner: Op
    value: Value
    place: Place
    time: int
    call: Op | None = None

    @cached_property
    def holders(self) -> set[Value]:
        """The owner, and the containers that it was taken from."""
        return set(reached([self.owner], _taken_from))

    def blind_uses(self, ops: Iterable[Value]) -> Iterator[Op]:
        for op in (each for each in ops if type(each) is Op and each.time > self.time):
            is_blind = self.call or not isinstance(key_of(op), str)
            if is_blind and not self.holders.isdisjoint(operands(op, _NESTING)):
                yield op


def stores(trace: Trace) -> list[Store]:
    written = (each for each in trace.writes if type(each.owner) is Op and each.node and each.place.loops)
    found = [Store(w.owner, w.new, w.place, w.time) for w in written if w.new and type(w.owner) is Op]
    for op in (each for each in trace.named(*STORING) if each.place.loops):
        owners = [each for each in options(op.args[0]) if type(each) is Op]
        found += (Store(owner, value, op.place, op.time, op) for owner in owners for value in [*inputs(op)][1:])
    return [each for each in found if type(each.value) is not Const and _is_new(each.owner, each.place)]


def with_stored(known: list[Store], start: list[Value], behind: Callable[[list[Value]], set[Value]]) -> set[Value]:
    """All that is `behind` some values, and behind what was stored into the containers among that."""
    found = behind(start)
    users: dict[Value, list[Op]] = {holder: [] for store in known for holder in store.holders}
    unsearched = found.copy()
    for store in (each for each in reversed(known) if each.value not in found and not found.isdisjoint(each.holders)):
        for op in (each for each in unsearched if type(each) is Op):
            for holder in users.keys() & operands(op, _NESTING):
                users[holder].append(op)
        is_used = any(store.blind_uses(op for holder in store.holders for op in users[holder]))
        unsearched = behind([store.value]) - found if is_used else set()
        found |= unsearched
    return found


def _is_new(owner: Made, place: Place) -> bool:
    return owner.time > place.loops[0].start and wrapper_call(place) is None


def _taken_from(part: Value) -> list[Value]:
    return options(part.args[0]) if type(part) is Op and is_op(part, "item", "attr") else []
