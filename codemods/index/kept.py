"""The standard library's containers and iterators, which give back the very objects that they were given.

They stay ops, and so does each element. It gains as options the instances, dicts and functions that it may be, so that
a call of it is followed and a change of it is seen.
"""

from __future__ import annotations

from dataclasses import dataclass

from codemods.index.builtins import Builtins, means
from codemods.index.objects import has_identity, is_actor
from codemods.index.values import Arguments, Bound, Object, Op, Value, members, options, reached

_HOLD_ELEMENTS = (
    *(
        "builtins.set",
        "builtins.frozenset",
        "collections.deque",
        "weakref.WeakSet",
        "heapq.nsmallest",
        "heapq.nlargest",
    ),
    *("itertools.takewhile", "itertools.dropwhile", "itertools.filterfalse", "itertools.compress"),
    *("random.sample", "random.choices"),
)


@dataclass(eq=False, slots=True, kw_only=True)
class Kept(Builtins):
    def _held_by(self, given: Arguments) -> list[Value]:
        """Without the ops that a walk would record."""
        holders = [each for value in given for each in options(value)]
        own = [each for one in holders if type(one) is Object and one.kind != "dict" for each in one.items]
        return [*own, *(each for one in holders for each in self.kept.get(one, ()))]

    @means(*_HOLD_ELEMENTS)
    def hold_elements(self, op: Op) -> None:
        self.keep(op, self._held_by(op.args))
        self._note_pick(op, self.kept.get(op, ()))

    def _note_pick(self, op: Op, objects: Arguments) -> None:
        """All ranks must take the same model, loader or optimizer, and none of those can be sent."""
        if any(map(is_actor, reached(objects, _parts))):
            self.op("picked", (op,), op.node)

    @means("itertools.chain.from_iterable", "builtins.sum")
    def _hold_inner_elements(self, op: Op) -> None:
        self.keep(op, self._held_by(self._held_by(op.args[:1])))

    @means("itertools.product")
    def _hold_rows(self, op: Op) -> None:
        columns = [self._held_by([each]) for each in op.args]
        if not op.kwargs and any(has_identity(each) for column in columns for one in column for each in options(one)):
            row = [self.either(column or [self.op("unknown", (op,), op.node)]) for column in columns]
            self.keep(op, [self.container("tuple", row, op.node)])

    @means("random.choice", "heapq.heappop")
    def pick_one(self, op: Op) -> Value | None:
        given = op.args if len(op.args) > 1 else self._held_by(op.args)
        found = [each for value in given for each in options(value) if has_identity(each)]
        self._note_pick(op, found)
        return self.either([op, *found], [op]) if found else None

    @means(".add", ".append", ".appendleft", ".put", ".put_nowait")
    def _put(self, op: Op) -> None:
        for holder in filter(_is_standard_container, options(op.args[0])):
            self.keep(holder, op.args[1:2])

    @means(".get", ".get_nowait", ".pop", ".popleft")
    def _take(self, op: Op) -> Value | None:
        return None if (taken := self.taken_from(op.args[0], op)) is op else taken

    @means("weakref.ref")
    def _weak_reference(self, op: Op) -> Value | None:
        return Bound(self.library("weakref.proxy"), op.args[:1]) if op.args else None


def _parts(holder: Value) -> list[Value]:
    return members(holder.contents(), depth=0) if type(holder) is Object and not is_actor(holder) else []


def _is_standard_container(value: Value) -> bool:
    return type(value) is Op and (
        value.name in _HOLD_ELEMENTS or value.name.startswith(("queue.", "dataclasses.field"))
    )
