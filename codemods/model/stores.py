"""What a loop stores into a dict or a list that a library has just given it, such as a loader's batch.

Only a read of the same key shows the new value in the trace. Any other use shows the container as it came.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from codemods.index.trace import Trace
from codemods.index.values import Const, Made, Op, Place, Value, inputs, is_op, key_of, operands, options, reached
from codemods.model.facts import wrapper_call

STORING = (".update", ".setdefault", ".append", ".extend", ".insert")


class Store(NamedTuple):
    """`call` is the method that stores, if any. After one, no read shows the value."""

    owner: Op
    value: Value
    place: Place
    time: int
    call: Op | None = None

    def blind_uses(self, ops: Iterable[Value]) -> Iterator[Op]:
        holders = set(reached([self.owner], _taken_from))
        for op in ops:
            is_blind = type(op) is Op and op.time > self.time and (self.call or not isinstance(key_of(op), str))
            if is_blind and type(op) is Op and not holders.isdisjoint(operands(op, depth=2)):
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
    for store in reversed(known):
        if store.value not in found and not found.isdisjoint(reached([store.owner], _taken_from)):
            found |= behind([store.value]) if any(store.blind_uses(found)) else set()
    return found


def _is_new(owner: Made, place: Place) -> bool:
    return owner.time > place.loops[0].start and wrapper_call(place) is None


def _taken_from(part: Value) -> list[Value]:
    return options(part.args[0]) if type(part) is Op and is_op(part, "item", "attr") else []
