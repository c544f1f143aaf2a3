"""Follows each arm of a branch, and the body of a loop once, and merges what they leave in the slots."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from codemods.index.expectations import expected, implied, truth
from codemods.index.memory import NONE, Memory, Slot
from codemods.index.names import WRAPPERS
from codemods.index.values import (
    Arguments,
    Choice,
    Const,
    Frame,
    Guard,
    Lib,
    Loop,
    Object,
    Op,
    Place,
    Value,
    Within,
    options,
)

Changes: TypeAlias = dict[Slot, Value | None]


@dataclass(slots=True)
class Arm:
    """How one way through a branch ended. `left` is `return`, `jump`, `raise`, or '' if it ran to its end."""

    value: Value | None = None
    left: str = ""
    changes: Changes = field(default_factory=dict)


@dataclass(eq=False, slots=True, kw_only=True)
class Branches(Memory):
    assumptions: Mapping[ast.AST, bool]
    assumed: dict[Value, bool] = field(default_factory=dict)
    last_wrap: int = 0
    _jumps: list[Changes] = field(default_factory=list)

    def branch(self, node: ast.AST, test: Value, arms: Sequence[Callable[[], Arm]], expect: bool | None = None) -> Arm:
        """Follow the true and the false arm from the same state, and merge what they leave behind."""
        known = truth(test, self.facts)
        if known is not None:
            return arms[0 if known else 1]()
        if node in self.assumptions:
            self.assumed[test] = self.assumptions[node]
        expect = expected(test, self.assumed) if expect is None else expect
        start = self.time
        guards = [
            Guard(node, test, taken, self.place, expect == (not taken), decided=expect == taken)
            for taken in (True, False)
        ]
        self.trace.guards.append(guards[0])
        results = [self._follow(arm, guard) for arm, guard in zip(arms, guards, strict=True)]
        live = [arm for arm, guard in zip(results, guards, strict=True) if not guard.dormant and arm.left != "raise"]
        if expect is not None and not isinstance(node, ast.ExceptHandler):
            self._blur_constants(results[not expect], results[expect], node)
        merged = self._merge(live or results, test, start)
        if not merged.left and bool(results[0].left) != bool(results[1].left):
            staying = guards[bool(results[0].left)]
            context = self.context
            self._assume(Guard(node, test, staying.taken, self.place, early=True, decided=staying.decided))
            if "raise" in (results[0].left, results[1].left):
                self.context = context  # a check that stops the program guards nothing
                staying.decided = True
        elif merged.left and len(live) == 1 and not all(arm.left for arm in results):
            # What follows is not reached under torchrun, but still is under plain python.
            self.dormant, merged.left = True, ""
        return merged

    def _blur_constants(self, live: Arm, dormant: Arm, node: ast.AST) -> None:
        """A constant that holds only under torchrun must not hide the code that it switches off."""
        for slot, other in dormant.changes.items():
            value = live.changes.get(slot, slot[0].slots.get(slot[1]))
            if isinstance(value, Const) and other is not None:
                live.changes[slot] = self.op("expected", (value, other), node)
        if isinstance(live.value, Const) and dormant.value is not None:
            live.value = self.op("expected", (live.value, dormant.value), node)

    def alternatives(self, node: ast.AST, arms: Sequence[Callable[[], Value]], tests: Arguments) -> Value:
        """Follow several things of which one happens, such as the classes that a name may stand for."""
        test = self.op("unknown", tests, node)
        start = self.time
        results = [self._follow(lambda a=arm: Arm(a()), Guard(node, test, True, self.place)) for arm in arms]  # type: ignore[misc]
        return self._merge(results, test, start).value or NONE

    def _assume(self, guard: Guard) -> None:
        self.context = self.context.plus(guard)
        self.dormant = self.dormant or guard.dormant
        self.facts = {**self.facts, **implied(guard.test, guard.taken)}

    def _follow(self, run: Callable[[], Arm], guard: Guard) -> Arm:
        if run is Arm:
            return Arm()
        saved = self.context, self.dormant, self.facts, self.place
        mark, horizon, self._horizon = len(self._undo), self._horizon, self.time
        self._assume(guard)
        self._renew_place()
        arm = run()
        self.context, self.dormant, self.facts, self.place = saved
        for (owner, key), old in self._overwritten(mark).items():
            arm.changes[owner, key] = owner.slots.get(key)
            self.write(owner, key, old)
        del self._undo[mark:]
        self._horizon = horizon
        return arm

    def _renew_place(self) -> None:
        self.place = Place(self.place.statement, self.place.frame, self.context, self.place.time, self.dormant)

    @contextmanager
    def inside(self, *entries: Loop | Within) -> Iterator[None]:
        saved = self.context, self.place
        self.context = self.context.plus(*entries)
        self._renew_place()
        yield
        # An early exit in a `with` still guards what follows it.
        early = self.context.guards[len(saved[0].guards) :]
        self.context, self.place = saved[0].plus(*early) if early else saved[0], saved[1]

    def _overwritten(self, mark: int) -> Changes:
        """What was in the slots that have changed in the innermost branch or loop, of things older than that."""
        old: Changes = {}
        for slot, value in self._undo[mark:]:
            if slot[0].time <= self._horizon:
                old.setdefault(slot, value)
        return old and {slot: value for slot, value in old.items() if slot[0].slots.get(slot[1]) is not value}

    def _merge(self, arms: list[Arm], test: Value, start: int) -> Arm:
        if not any(arm.changes or arm.left or arm.value for arm in arms):
            return arms[0]
        staying = [arm for arm in arms if not arm.left] or arms
        for slot in dict.fromkeys(slot for arm in arms for slot in arm.changes):
            owner, key = slot
            relevant = staying if owner is self.place.frame else arms
            values = [arm.changes.get(slot, owner.slots.get(key)) for arm in relevant]
            if any(value is not None for value in values):
                values = [value or self._unassigned(owner, key) for value in values]
                self.write(owner, key, self._join(values, test, start))
        for arm in arms:
            if arm.left == "jump" and self._jumps and arm not in staying:
                for slot, value in arm.changes.items():
                    self._jumps[-1][slot] = self.either(
                        [self._jumps[-1].get(slot), value, slot[0].slots.get(slot[1])], [test]
                    )
        lefts = [arm.left for arm in arms]
        left = "" if "" in lefts else next((each for each in ("jump", "return") if each in lefts), "raise")
        values = [arm.value for arm in arms]
        return Arm(self._join(values, test, start) if any(values) else None, left)

    def _unassigned(self, owner: Value, key: Hashable) -> Value | None:
        """What a slot holds where the program has not assigned it: an option's own value, or the class's."""
        if isinstance(owner, Object) and owner.cls and isinstance(key, str):
            return owner.cls.member(key)
        if isinstance(owner, (Op, Lib)) or (isinstance(owner, Object) and owner.items):
            name, label = ("item", key[1]) if isinstance(key, tuple) else ("attr", key)
            return self.op(name, (owner, Const(label)), self.place.statement)
        return None

    def _join(self, values: list[Value | None], test: Value, start: int) -> Value:
        values = self.without_wrapped(values, start)
        joined = self.either(values, [test])
        if isinstance(joined, Choice) and joined not in values and len(values) == 2:
            joined.test = test
        return joined

    def repeat(self, loop: Loop, frame: Frame, names: Iterable[str], body: Callable[[], object]) -> None:
        """Follow a loop's body once, with each variable that it assigns standing for all its values."""
        saved = self.context, self.dormant, self.facts, self.place
        mark, horizon, self._horizon = len(self._undo), self._horizon, loop.start
        self.trace.loops.append(loop)
        heads = {name: self._head(frame.slots[name]) for name in names if name in frame.slots}
        for name, head in heads.items():
            self.write(frame, name, head)
        self.context = self.context.plus(loop)
        self._renew_place()
        self._jumps.append({})
        self._loops.append(loop)
        body()
        self._loops.pop()
        jumped = self._jumps.pop()
        self.context, self.dormant, self.facts, self.place = saved
        before = self._overwritten(mark)
        self._horizon = horizon
        for slot in {**before, **jumped}:
            owner, key = slot
            now = self.either([owner.slots.get(key), jumped.get(slot)])
            if owner is frame and key in heads:
                heads[str(key)].options.append(now)
            self.write(owner, key, now)
        for head in (*heads.values(), *(() if self._loops else self._carried.values())):
            head.is_open = False
        if not self._loops:
            self._carried.clear()
        loop.end = self.tick()

    def without_wrapped(self, values: Sequence[Value | None], start: int) -> list[Value | None]:
        """A wrap that one path made since `start` is taken as made on all: the rules see to that under torchrun."""
        if self.last_wrap <= start:
            return list(values)
        made = (each for value in values for each in options(value) if each.time > start)
        wrapped = [each.slots.get("module") for each in made if isinstance(each, Object) and each.kind in WRAPPERS]
        return [value for value in values if value not in wrapped]
