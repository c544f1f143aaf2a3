"""The state of a program while we follow it: its clock, its place, and what its slots hold."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, cast

from codemods.index.expectations import LOGIC, expected
from codemods.index.foresight import ELEMENTS, Foresight
from codemods.index.limits import MAX_STEPS, TooComplex
from codemods.index.names import WRAPPERS
from codemods.index.trace import Entry, OptionalItems, Refill, Trace, between
from codemods.index.values import (
    Arguments,
    Choice,
    Const,
    Context,
    Frame,
    Guard,
    Keywords,
    Loop,
    Object,
    Op,
    Place,
    Value,
    Write,
    constant,
    members,
    options,
)

NONE = Const(None)
NO_KEYWORDS: Keywords = {}  # shared by most ops, so the keywords of an op are never changed in place
_FLAGS = LOGIC | {"expected"}
_new_tuple = tuple.__new__  # thrice as fast as a named tuple's own constructor
Slot: TypeAlias = tuple[Value, Hashable]


# The layers of the follower have slots: with this many attributes in a dict, each method call takes twice as long.
@dataclass(eq=False, slots=True, kw_only=True)
class Memory:
    trace: Trace
    place: Place
    foresight: Foresight
    time: int = 0
    context: Context = field(default_factory=Context)
    dormant: bool = False
    facts: dict[Value, bool] = field(default_factory=dict)
    assumed: dict[Value, bool] = field(default_factory=dict)  # of the switches of a DDP branch
    mutable: set[str] = field(default_factory=set)
    optional: set[Slot] = field(default_factory=set)  # keys and attributes that only some ways assign
    assigned_if: dict[Slot, Value] = field(default_factory=dict)  # the test that decides it, for some of those
    # For a call, or the tuple of its `*args`: the values that each stand for any number of arguments.
    spreads: dict[ast.AST | Value, set[Value]] = field(default_factory=dict)
    _carried: dict[Slot, Choice] = field(default_factory=dict)
    _unbound: set[Slot] = field(default_factory=set)  # variables that a loop assigns, and that had no value before it
    _open: set[Object] = field(default_factory=set)  # containers that have an element for their later ones
    _loops: list[Loop] = field(default_factory=list)
    # What the branches and loops around us have changed, of all that was there when the innermost began.
    _undo: list[tuple[Slot, Value | None]] = field(default_factory=list)
    _horizon: int = -1
    # What a run that may stand for later ones reads, decides on and changes: see repeats.py.
    watched: int = -1
    read_slots: list[Slot] = field(default_factory=list)
    decisive: list[Const] = field(default_factory=list)
    oldest_change: int = 0

    def tick(self) -> int:
        self.time += 1
        if self.time > MAX_STEPS:
            raise TooComplex(f"following it takes more than {MAX_STEPS:,} steps")
        return self.time

    def op(self, name: str, args: Arguments, node: ast.AST, kwargs: Keywords = NO_KEYWORDS) -> Op:
        time = self.time = self.time + 1
        made = Op(name, args, kwargs, node, self.place, time)
        self.trace.ops.append(made)
        return made

    def container(self, kind: str, items: Iterable[Value], node: ast.AST, exact: bool = True) -> Object:
        self.time += 1
        made = Object(kind, node, self.place, self.time)
        made.items += items
        made.exact = exact
        return made

    def either(self, values: Sequence[Value | None], conditions: Arguments = ()) -> Value:
        if len(values) == 1 and values[0]:
            return values[0]
        distinct = [*{each: None for each in values if each is not None}]
        if len(distinct) == 1:
            return distinct[0]
        if not distinct:
            return self.op("unknown", (), self.place.statement)
        self.time += 1
        return Choice(distinct, conditions, self.place, self.time)

    def write(self, owner: Value, key: Hashable, value: Value | None, node: ast.AST | None = None) -> None:
        time = self.time = self.time + 1
        slots, age = owner.slots, owner.time
        write = _new_tuple(Write, (owner, key, value, time, self.place, node, slots.get(key)))
        if type(owner) is Frame and owner.outer is not None:
            owner.history.append(write)
        else:
            self.trace.writes.append(write)
            if self._loops and node is not None:
                self.foresight.note_store(self._loops, owner, key if key in slots else ELEMENTS)
        if age <= self._horizon:
            self._undo.append(((owner, key), slots.get(key)))
        if value is None:
            slots.pop(key, None)
            return
        slots[key] = value
        if age < self.oldest_change and node is not None:
            self.oldest_change = age
        if self._carried and (carried := self._carried.get((owner, key))) and value is not carried:
            carried.options.append(value)
            carried.conditions = [*carried.conditions, *self._tests_since(carried.time)] if node else carried.conditions

    def writes_since(self, start: int, scope: Frame | None) -> list[Write]:
        """To the attributes, items and variables of `scope` that were there by then. Each slot's are in order."""
        found = self.trace.writes_between(start, self.time)
        while scope is not None:
            found += between(scope.history, start, self.time)
            scope = scope.outer
        return [each for each in found if each.owner.time <= start]

    def _tests_since(self, time: int) -> list[Value]:
        return [guard.test for guard in self.context.guards if guard.place.time > time]

    def read(self, owner: Value, key: Hashable) -> Value | None:
        """In a loop, a slot that anything may assign also holds whatever is assigned later in that loop."""
        value = owner.slots.get(key)
        if owner.time <= self.watched:
            self.read_slots.append((owner, key))
        if value is None:
            return None
        # What this round is sure to have assigned hides what the last one left.
        if self._loops and (
            type(value) is not Op or value.time < self._loops[-1].start or (owner, key) in self.optional
        ):
            value = self._in_loop(owner, key, value)
        return self.narrowed(value) if type(value) is Choice else value

    def _in_loop(self, owner: Value, key: Hashable, value: Value) -> Value:
        name = key[1] if type(key) is tuple else key
        if name in self.mutable and (name in self.foresight.keys or not self._is_set_by_launch(value)):
            return self._carry(owner, key, value)
        if type(owner) is not Frame:
            self.foresight.reads[owner, key] = self.time
        return value

    def _is_set_by_launch(self, value: Value) -> bool:
        """As `args.distributed` and `args.n_gpu` are. If a loop does change one, foresight finds that."""
        return type(value) is Op and value.name in _FLAGS and expected(value, self.assumed) is not None

    def look_into(self, container: Object) -> None:
        """Comes before elements are taken out. One more stands for those that a loop will put in."""
        if not self._loops or container.kind not in ("list", "dict") or container.time > self._loops[-1].start:
            return
        self.foresight.reads[container, ELEMENTS] = self.time
        if container not in self._open and self.foresight.will_change(self._loops, container):
            self._open.add(container)
            statement, container.exact = self.place.statement, False
            container.items.append(self.op("item", (container, self.op("unknown", (), statement)), statement))

    def first_read(self, owner: Value, key: Hashable, value: Value) -> Value:
        """Of a slot that the program has not assigned yet. Two reads give one value, which a loop may add to."""
        owner.slots[key] = value
        return self._in_loop(owner, key, value) if self._loops else value

    def narrowed(self, value: Value) -> Value:
        """What a value is, given the tests that have been passed on the way here."""
        while type(value) is Choice and value.test in self.facts:
            value = value.options[0 if self.facts[value.test] else 1]
        return value

    def known(self, value: Value | None) -> Const | None:
        """The one constant that `value` is, for a decision that depends on it."""
        found = constant(value)
        if found is not None and self.watched >= 0:
            self.decisive += cast("list[Const]", options(value))
        return found

    def add_items(self, target: Object, items: Arguments) -> None:
        target.items += items
        self.foresight.note_store(self._loops, target, ELEMENTS)
        self.trace.refills.append(Refill(target, self.time))
        self.oldest_change = min(self.oldest_change, target.time)
        self.note_optional(target, items)

    def note_entry(self, target: Object, key: Value | None) -> None:
        if self._loops and target.time < self._loops[-1].start and not self.context.module_calls:
            self.trace.entries.setdefault(target, []).append(Entry(key, self.place))

    def outlasts_round(self, value: Value | None, holder: Value) -> None:
        """An object that the first round makes, and later ones find, is from now on taken to be older than the loop."""
        loop = next((each for each in self._loops if each.start > holder.time), None)
        pending = options(value).copy() if loop and not self.context.wrapper_call else []
        for each in pending:
            if loop and type(each) is Object and each.time > loop.start and each.kind in ("", "list", "dict"):
                each.time = loop.start - 1
                pending += members(each.contents(), depth=0)

    def note_removal(self, target: Object) -> None:
        self.trace.refills.append(Refill(target, self.time))
        self.note_optional(target, target.contents())

    def note_optional(self, target: Value, items: Arguments, *filters: Guard) -> None:
        if self._loops and not self.context.wrapper_call:
            guards = [*filters, *(each for each in self.context.guards if each.place.time > target.time)]
            self.trace.optional_items += [OptionalItems(target, items, guards)] if guards else []

    def _carry(self, owner: Value, key: Hashable, value: Value) -> Value:
        if owner.time > self._loops[-1].start or (owner, key) in self._carried:
            return value
        # Instances are replaced too rarely to be worth blurring. The model asks what took their place.
        if type(value) is Object and (value.cls is not None or value.kind in WRAPPERS):
            if value.kind not in WRAPPERS and (owner, key, value) not in self.trace.instance_reads:
                self.trace.instance_reads[owner, key, value] = self.place
            return value
        owner.slots[key] = self._carried[owner, key] = self._head(value)
        return owner.slots[key]

    def _head(self, first: Value) -> Choice:
        head = Choice([first], (), self.place, self.tick())
        head.is_open = True
        return head
