"""Follows each arm of a branch, and merges what they leave in the slots."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from codemods.index.expectations import by_settings, expected, implied, is_as_before, is_for_ranks
from codemods.index.memory import NONE, Memory, Slot
from codemods.index.names import WRAPPERS
from codemods.index.trace import Rival
from codemods.index.values import (
    Arguments,
    Bound,
    Choice,
    Const,
    Context,
    Frame,
    Function,
    Guard,
    Lib,
    Loop,
    Object,
    Op,
    Place,
    Value,
    Within,
    Write,
    inputs,
    is_op,
    options,
)

T = TypeVar("T")
_SCALINGS = ("*", "/", "//", "builtins.int")
Changes: TypeAlias = dict[Slot, Value | None]
ArmRunner: TypeAlias = Callable[[T], str | Value]  # gives how a block was left, or the value of an expression


@dataclass(slots=True)
class Arm:
    """How one way through a branch ended. `left` is `return`, `jump`, `raise`, or '' if it ran to its end."""

    value: Value | None
    left: str
    changes: Changes


@dataclass(slots=True)
class _Inside:
    """Goes back to where a block was entered."""

    memory: Memory
    context: Context
    place: Place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:  # an error is reported at the place where it arose
            memory = self.memory
            early = memory.context.guards[len(self.context.guards) :]  # an early exit still guards what follows
            memory.context, memory.place = self.context.plus(*early) if early else self.context, self.place


@dataclass(eq=False, slots=True, kw_only=True)
class Branches(Memory):
    assumptions: Mapping[ast.AST, bool]
    _as_before: dict[Value, Any] = field(default_factory=dict)  # what is assumed of the DataParallel run too
    last_wrap: int = 0

    def branch(
        self, node: ast.AST, test: Value, run: ArmRunner[T], arms: tuple[T, T], expect: bool | None = None
    ) -> Arm:
        """Follow the true and the false arm of an undecided test from the same state, and merge what they leave."""
        if node in self.assumptions:
            self.assumed |= (known := implied(test, self.assumptions[node]))
            self._as_before |= {} if is_for_ranks(test) else known
        expect = expected(test, self.assumed) if expect is None else expect
        start, place = self.time, self.place
        passed = Guard(node, test, True, place, dormant=expect is False, decided=expect is True)
        failed = Guard(node, test, False, place, dormant=expect is True, decided=expect is False)
        self.trace.guards.append(passed)
        yes, no = results = [self._follow(run, arms[0], passed), self._follow(run, arms[1], failed)]
        if expect is None and not yes.left and not no.left:
            return self._merge(results, test, start)
        live = [arm for arm, guard in ((yes, passed), (no, failed)) if not guard.dormant and arm.left != "raise"]
        if expect is not None and not is_for_imports(passed):
            is_alike = by_settings(test, self._as_before) is not None or is_as_before(test, expect)
            passed.as_before = failed.as_before = is_alike
            self.note_dormant(results[not expect], results[expect], passed)
        merged = self._merge(live or results, test, start)
        if not merged.left and bool(yes.left) != bool(no.left):
            staying, context = failed if yes.left else passed, self.context
            self._assume(Guard(node, test, staying.taken, place, False, staying.decided, True, staying.as_before))
            if "raise" in (yes.left, no.left):
                self.context = context  # a check that stops the program guards nothing
                staying.decided = True
        elif merged.left and len(live) == 1 and not (yes.left and no.left):
            # What follows is not reached under torchrun, but still is under plain python.
            self.dormant, merged.left = True, ""
        return merged

    def note_dormant(self, live: Arm, dormant: Arm, guard: Guard) -> None:
        if not guard.as_before:
            self._note_rivals(live, dormant, guard)
        self._blur_constants(live, dormant, guard)

    def _note_rivals(self, live: Arm, dormant: Arm, guard: Guard) -> None:
        if self.dormant or dormant.left == "raise":
            return
        live.value = self._with_rival(live.value, dormant.value, guard)
        for slot in live.changes | dormant.changes:
            before = slot[0].slots.get(slot[1])
            value = live.changes.get(slot, before)
            if (noted := self._with_rival(value, dormant.changes.get(slot, before), guard)) is not value:
                live.changes[slot] = noted

    def _with_rival(self, value: Value | None, other: Value | None, guard: Guard) -> Value | None:
        if value is None or other is None or other is value or type(value) is Const:
            return value
        is_older = is_op(value, "attr", "item") or (type(value) in (Op, Choice) and value.time < guard.place.time)
        if is_older and is_op(other, *_SCALINGS):
            value = Choice([value], (), self.place, self.tick())  # other names for the number have no rival
        self.trace.rivals.setdefault(value, []).append(Rival(other, self.tick(), guard.node))
        return value

    def _blur_constants(self, live: Arm, dormant: Arm, guard: Guard) -> None:
        """A constant that holds only under torchrun must not hide the code that it switches off."""

        def blurred(value: Const, other: Value) -> Op:
            made = self.op("expected", (value, value if guard.as_before else other), guard.node)
            self._as_before |= {made: value.value} if guard.as_before else {}
            return made

        for slot, other in dormant.changes.items():
            value = live.changes.get(slot, slot[0].slots.get(slot[1]))
            if type(value) is Const and other is not None:
                live.changes[slot] = blurred(value, other)
        if type(live.value) is Const and dormant.value is not None:
            live.value = blurred(live.value, dormant.value)

    def alternatives(self, node: ast.AST, run: Callable[[Value], Value], arms: Arguments, tests: Arguments) -> Value:
        """Follow several things of which one happens, such as the classes that a name may stand for."""
        test = self.op("unknown", tests, node)
        start = self.time
        results = [self._follow(run, arm, Guard(node, test, True, self.place)) for arm in arms]
        return self._merge(results, test, start).value or NONE

    def only_if(self, guard: Guard) -> None:
        """For the rest of an expression. The caller puts back the context and the place."""
        self.context = self.context.plus(guard)
        self._renew_place()

    def _assume(self, guard: Guard) -> None:
        self.context = self.context.plus(guard)
        self.dormant = self.dormant or guard.dormant
        self.facts = self.facts | implied(guard.test, guard.taken)

    def _follow(self, run: ArmRunner[T], arm: T, guard: Guard) -> Arm:
        if not arm:
            return Arm(None, "", {})
        saved = self.context, self.dormant, self.facts, self.place
        mark, horizon, self._horizon = len(self._undo), self._horizon, self.time
        self._assume(guard)
        if type(arm) is not list:  # statements get places of their own
            self._renew_place()
        outcome = run(arm)
        self.context, self.dormant, self.facts, self.place = saved
        changes = self._overwritten(mark) if len(self._undo) > mark else {}
        for slot, old in changes.items():
            owner, key = slot
            changes[slot] = owner.slots.get(key)
            self.write(owner, key, old)
        del self._undo[mark:]
        self._horizon = horizon
        return Arm(None, outcome, changes) if isinstance(outcome, str) else Arm(outcome, "", changes)

    def _renew_place(self) -> None:
        self.place = Place(self.place.statement, self.place.frame, self.context, self.place.time, self.dormant)

    def inside(self, *entries: Loop | Within) -> _Inside:
        block = _Inside(self, self.context, self.place)
        self.context = self.context.plus(*entries)
        self._renew_place()
        return block

    def _overwritten(self, mark: int) -> Changes:
        """What was in the slots that have changed in the innermost branch or loop, of things older than that."""
        old: Changes = {}
        seen = set()
        for slot, value in self._undo[mark:]:
            owner, key = slot
            if owner.time <= self._horizon and slot not in seen:
                seen.add(slot)
                if owner.slots.get(key) is not value:
                    old[slot] = value
        return old

    def _merge(self, arms: list[Arm], test: Value, start: int) -> Arm:
        changed: Changes = {}
        staying, results, lefts = [], [], []
        for arm in arms:
            changed |= arm.changes
            results.append(arm.value)
            lefts.append(arm.left)
            if not arm.left:
                staying.append(arm)
        staying = staying or arms
        for slot in changed:
            owner, key = slot
            before, values = owner.slots.get(key), []
            for arm in staying if owner is self.place.frame else arms:
                values.append(arm.changes.get(slot, before))
            if any(values):
                if None in values and type(owner) is not Frame:
                    if (otherwise := self._unassigned(owner, key)) is None:
                        self.optional.add(slot)
                        self.assigned_if[slot] = test
                        otherwise = self._set_by_name(owner, key, values)
                    values = [value or otherwise for value in values]
                self.write(owner, key, joined := self._join(values, test, start))
                if self._loops and _starts_empty(owner, before, test):
                    self.outlasts_round(joined, owner)
        left = "" if "" in lefts else "jump" if "jump" in lefts else "return" if "return" in lefts else "raise"
        return Arm(self._join(results, test, start) if any(results) else None, left, {})

    def blur_since(self, start: int, frame: Frame | None) -> None:
        """After code that may have been skipped or cut short, a constant that it assigned is not certain."""
        held: dict[Slot, list[Value | None]] = {}
        for write in self.writes_since(start, frame):
            held.setdefault((write.owner, write.key), []).append(write.old)
        for (owner, key), earlier in held.items():
            if type(now := owner.slots.get(key)) is Const:
                self.write(owner, key, self.either([now, *(each or self._unassigned(owner, key) for each in earlier)]))

    def _unassigned(self, owner: Value, key: Hashable) -> Value | None:
        """What a slot holds where the program has not assigned it: an option's own value, or the class's."""
        if type(owner) is Object and owner.cls and isinstance(key, str):
            member = owner.cls.member(key)
            return Bound(member, (owner,)) if type(member) is Function and not member.decorators else member
        if isinstance(owner, (Op, Lib)) or (type(owner) is Object and owner.items):
            name, label = ("item", key[1]) if isinstance(key, tuple) else ("attr", key)
            return self.op(name, (owner, Const(label)), self.place.statement)
        return None

    def _set_by_name(self, owner: Value, key: Hashable, assigned: list[Value | None]) -> Value | None:
        """An instance's setting that only one arm assigns may have come from a file, under a computed name."""
        is_setting = all(type(each) is Const for value in assigned for each in options(value))
        if is_setting and type(owner) is Object and owner.cls and not owner.kind.startswith("torch."):
            return self.op("attr", (owner, Const(key)), self.place.statement) if isinstance(key, str) else None
        return None

    def _join(self, values: list[Value | None], test: Value, start: int) -> Value:
        values = self.without_wrapped(values, start)
        joined = self.either(values, [test])
        if type(joined) is Choice and joined not in values and len(values) == 2:
            joined.test = test
        return joined

    def without_wrapped(self, values: Sequence[Value | None], start: int) -> list[Value | None]:
        """A wrap that one path made since `start` is taken as made on all: the rules see to that under torchrun."""
        if self.last_wrap <= start:
            return list(values)
        made = (each for value in values for each in options(value) if each.time > start)
        wrappers = [each for each in made if type(each) is Object and each.kind in WRAPPERS]
        # A method that gives back its model makes a new choice of the same ones.
        wrapped = [{*options(each.slots.get("module"))} for each in wrappers]
        is_bare = (value for value in values if {*options(value)} in wrapped)
        bare = [value for value in is_bare if not self._has_wrapped_part(value, wrappers, start)]
        return [value for value in values if value not in bare]

    def _has_wrapped_part(self, model: Value | None, wrappers: list[Object], start: int) -> bool:
        """As when one arm wraps `model`, and the other `model.features`, of a model that we see to have them."""
        seen = {each for each in options(model) if type(each) is Object}
        writes = (each for each in self.writes_since(start, None) if each.owner in seen and each.node)
        own = (each.new for each in writes if each.old and not is_op(each.old, "attr"))
        parts = [each for each in own if type(each) is Object and each.kind in WRAPPERS]
        other_arms = {(guard.test, not guard.taken) for each in wrappers for guard in each.place.guards}
        return any((guard.test, guard.taken) in other_arms for each in parts for guard in each.place.guards)


def _starts_empty(owner: Value, before: Value | None, test: Value) -> bool:
    """Whether a branch may fill a slot only the first time, as `if meter is None` and `if name not in meters` do."""
    if before is None:
        return type(owner) is not Frame
    return before in (test, *inputs(test)) and NONE in options(before)[:1]


def is_for_imports(guard: Guard) -> bool:
    """Whether a dormant handler is so because a library is there, as it was beside DataParallel."""
    return isinstance(guard.node, ast.ExceptHandler) and not inputs(guard.test)


def held_before(writes: list[Write]) -> Changes:
    return {(write.owner, write.key): write.old for write in reversed(writes)}
