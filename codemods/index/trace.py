"""The record of one program, in the order in which it would run."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from codemods.index.values import Frame, Function, Guard, Loop, Object, Op, Place, Value
from codemods.source import Source


class Write(NamedTuple):
    """A slot changes. `node` is None where branches or loops merge, and the program assigns nothing."""

    owner: Value
    key: Hashable
    new: Value | None
    time: int
    place: Place
    node: ast.AST | None


class Exit(NamedTuple):
    """A `break`, `continue`, `return` or `raise`."""

    node: ast.stmt
    place: Place


class Import(NamedTuple):
    """A name imported from outside the project."""

    node: ast.Import | ast.ImportFrom
    alias: ast.alias
    name: str
    place: Place


@dataclass(eq=False)
class Trace:
    entry: Source
    ops: list[Op] = field(default_factory=list)
    objects: list[Object] = field(default_factory=list)  # instances and wrappers
    frames: list[Frame] = field(default_factory=list)  # calls of project functions
    precedents: dict[Op, Op] = field(default_factory=dict)  # for a module call that was not followed, one like it
    places: list[Place] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)
    device_texts: list[tuple[ast.Constant, Place]] = field(default_factory=list)  # literals like "cuda:0"
    functions: list[Function] = field(default_factory=list)
    modules: dict[str, Frame] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=dict)  # for each module, the folder that it was imported from
    unreadable: list[tuple[str, Place]] = field(default_factory=list)  # imported files that do not parse
    gave_up: tuple[str, Place] | None = None
    is_open: bool = False  # nothing in the file calls its functions, so we did

    @cached_property
    def _by_name(self) -> dict[str, list[Op]]:
        found: dict[str, list[Op]] = defaultdict(list)
        for op in self.ops:
            found[op.name].append(op)
        return found

    def named(self, *names: str, dormant: bool = False) -> list[Op]:
        """The ops with any of these names, in order. A name that ends in `*` is a prefix."""
        exact = {name for name in names if name in self._by_name}
        if prefixes := tuple(name[:-1] for name in names if name.endswith("*") and len(name) > 2):
            exact.update(name for name in self._by_name if name.startswith(prefixes))
        ops = [op for name in exact for op in self._by_name[name] if dormant or not op.place.dormant]
        return sorted(ops, key=lambda op: op.time)

    @cached_property
    def by_node(self) -> dict[ast.AST, list[Op]]:
        found: dict[ast.AST, list[Op]] = defaultdict(list)
        for op in self.ops:
            found[op.node].append(op)
        return found

    @cached_property
    def runs(self) -> dict[ast.stmt, list[Place]]:
        found: dict[ast.stmt, list[Place]] = defaultdict(list)
        for place in self.places:
            found[place.statement].append(place)
        return found

    def between(self, start: int, end: int) -> list[Op]:
        first, last = (bisect_right(self.ops, time, key=lambda op: op.time) for time in (start, end))
        return self.ops[first:last]

    def stands_for_others(self, place: Place) -> bool:
        """Whether the statement has later runs that were not followed."""
        return any(call in self.precedents.values() for call in place.context.module_calls)

    def end_of(self, place: Place) -> int:
        """The time at which the statement, with all that it contains and calls, is over."""
        return self.ends.get(place.time, place.time)

    @cached_property
    def _history(self) -> dict[Value, list[Write]]:
        found: dict[Value, list[Write]] = defaultdict(list)
        for write in self.writes:
            found[write.owner].append(write)
        return found

    def slots_at(self, owner: Value, time: int) -> dict[Hashable, Value]:
        slots = {write.key: write.new for write in self._history.get(owner, ()) if write.time <= time}
        return {key: value for key, value in slots.items() if value is not None}

    def variables(self, place: Place, time: int | None = None) -> dict[str, Value]:
        """The variables that a statement can see as it starts (or at `time`), innermost first."""
        visible: dict[str, Value] = {}
        frame: Frame | None = place.frame
        while frame is not None:
            for name, value in self.slots_at(frame, place.time if time is None else time).items():
                visible.setdefault(str(name), value)
            frame = frame.outer
        return visible

    def spellings(self, place: Place, time: int | None = None) -> Iterator[tuple[str, Value]]:
        """Expressions that can be written before a statement, with their values, shortest first."""
        level = list(self.variables(place, time).items())
        for _ in range(3):
            yield from level
            level = [
                (f"{text}[{key[1]!r}]" if isinstance(key, tuple) else f"{text}.{key}", value)
                for text, owner in level
                if isinstance(owner, (Object, Op))
                for key, value in self.slots_at(owner, place.time if time is None else time).items()
            ]

    def value_of(self, node: ast.expr, place: Place) -> Value | None:
        """The value that a name, an attribute or a recorded operation had in this run of its statement."""
        if isinstance(node, ast.Name):
            return self.variables(place).get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self.value_of(node.value, place)) is not None:
            stored = self.slots_at(owner, place.time).get(node.attr) or owner.slots.get(node.attr)
            if stored is not None:
                return stored
        ops = [op for op in self.by_node.get(node, ()) if place.time <= op.time <= self.end_of(place)]
        return ops[-1] if ops else None
