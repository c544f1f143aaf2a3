"""The record of one program, in the order in which it would run."""

from __future__ import annotations

import ast
import gc
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from codemods.index.values import Choice, Context, Frame, Function, Guard, Loop, Object, Op, Place, Value, Write
from codemods.source import Source

T = TypeVar("T")
_TIME = attrgetter("time")
_MANY_OPS = 20_000  # about 40 MB


@dataclass(slots=True)
class Refill:
    """A container gains or loses elements."""

    container: Object
    time: int


class Entry(NamedTuple):
    """A loop adds to a container, under a `key` that only a run knows or at its end. Its items show neither."""

    key: Value | None
    place: Place


class OptionalItems(NamedTuple):
    """What a loop puts into a container only under some tests. The container's items do not show those."""

    container: Value  # or a generator's frame
    items: Sequence[Value]
    guards: list[Guard]


@dataclass(slots=True)
class Exit:
    """A `break`, `continue`, `return` or `raise`."""

    node: ast.stmt
    place: Place


@dataclass(slots=True)
class Look:
    """A value is called, or looked into, while a loop may still add to the options that were `seen`."""

    choice: Choice
    seen: list[Value]
    place: Place
    is_call: bool
    node: ast.AST | None = None  # None if it may use all that the value has


class Rival(NamedTuple):
    """From `time` on, a variable that holds some value under torchrun holds this one under plain python."""

    value: Value
    time: int
    fork: ast.AST  # the branch that parts them


@dataclass(slots=True)
class Import:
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
    recursive: set[ast.AST] = field(default_factory=set)  # functions that call themselves, and are followed once
    precedents: dict[Op, Op] = field(default_factory=dict)  # for a module call that was not followed, one like it
    places: list[Place] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)  # all but those to local variables
    refills: list[Refill] = field(default_factory=list)
    optional_items: list[OptionalItems] = field(default_factory=list)
    entries: dict[Value, list[Entry]] = field(default_factory=dict)
    exits: list[Exit] = field(default_factory=list)
    looks: list[Look] = field(default_factory=list)
    instance_reads: dict[tuple[Value, Hashable, Value], Place] = field(default_factory=dict)  # the first in a loop
    rivals: dict[Value, list[Rival]] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    device_texts: list[tuple[ast.Constant, Place]] = field(default_factory=list)  # literals like "cuda:0"
    functions: list[Function] = field(default_factory=list)
    modules: dict[str, Frame] = field(default_factory=dict)
    roots: dict[str, str] = field(default_factory=dict)  # for each module, the folder that it was imported from
    unreadable: list[tuple[str, Place]] = field(default_factory=list)  # imported files that do not parse
    guesses: list[tuple[str, str, Place]] = field(default_factory=list)  # an imported file, and its namesake
    gave_up: tuple[str, Place] | None = None
    unfinished: set[str] = field(default_factory=set)  # the files that it may run after we gave up following it
    is_open: bool = False  # nothing in the file calls its functions, so we did
    _asked: dict[object, list[Op]] = field(default_factory=dict)

    @property
    def is_large(self) -> bool:
        """Whether it is worth the time that `free_traces` takes."""
        return len(self.ops) > _MANY_OPS

    def footprint(self) -> Trace:
        """Which files and statements ran, and where we gave up."""
        bare = Trace(self.entry, modules={path: Frame(frame.source) for path, frame in self.modules.items()})
        nowhere = [Place(ast.Pass(lineno=1), Frame(self.entry), Context(), 0)]
        bare.runs, bare.unfinished = dict.fromkeys(self.runs, nowhere), self.unfinished
        if self.gave_up:
            reason, place = self.gave_up
            bare.gave_up = reason, Place(place.statement, Frame(place.source), Context(), 0)
        return bare

    @cached_property
    def _by_name(self) -> dict[str, list[Op]]:
        return _grouped(self.ops, "name")

    def named(self, *names: str, dormant: bool = False) -> list[Op]:
        """The ops with any of these names, in order. A name that ends in `*` is a prefix."""
        if (names, dormant) not in self._asked:
            exact = self._by_name.keys() & names
            if prefixes := tuple(name[:-1] for name in names if name.endswith("*") and len(name) > 2):
                exact.update(name for name in self._by_name if name.startswith(prefixes))
            self._asked[names, dormant] = self._in_order(exact, dormant)
        return self._asked[names, dormant].copy()

    def where(self, test: Callable[[str], object], dormant: bool = False) -> list[Op]:
        """The ops whose name passes a test, in order. There are far fewer names than ops."""
        return self._in_order(filter(test, self._by_name), dormant)

    def _in_order(self, names: Iterable[str], dormant: bool) -> list[Op]:
        ops = [op for name in names for op in self._by_name[name] if dormant or not op.place.dormant]
        return sorted(ops, key=_TIME)

    @cached_property
    def _with_keywords(self) -> list[Op]:
        return [op for op in self.ops if op.kwargs]

    def named_or_given(self, names: Iterable[str], *keywords: str) -> list[Op]:
        """The ops, dormant ones too, that have one of the names or are passed one of the keywords."""
        given = (op for op in self._with_keywords if not op.kwargs.keys().isdisjoint(keywords))
        return sorted({*self.named(*names, dormant=True), *given}, key=_TIME)

    @cached_property
    def _by_key(self) -> dict[Hashable, list[Write]]:
        return _grouped(self.writes, "key")

    def writes_to(self, key: Hashable) -> list[Write]:
        """Changes of an attribute, or of an item if the key is `("[]", name)`."""
        return self._by_key.get(key, [])

    @cached_property
    def by_node(self) -> dict[ast.AST, list[Op]]:
        return _grouped(self.ops, "node")

    @cached_property
    def runs(self) -> dict[ast.stmt, list[Place]]:
        return _grouped(self.places, "statement")

    def between(self, start: int, end: int) -> list[Op]:
        return between(self.ops, start, end)

    def writes_between(self, start: int, end: int) -> list[Write]:
        return between(self.writes, start, end)

    def containers_changed(self, start: int, end: int) -> list[Object]:
        return [each.container for each in between(self.refills, start - 1, end)]

    def rival(self, value: Value, time: int) -> Rival | None:
        """What stood in the place of `value`, where it is used at `time`, if the last dormant arm had been taken."""
        return next((each for each in reversed(self.rivals.get(value, ())) if each.time < time), None)

    def end_of(self, place: Place) -> int:
        """The time at which the statement, with all that it contains and calls, is over."""
        return self.ends.get(place.time, place.time)

    @cached_property
    def _history(self) -> dict[Value, list[Write]]:
        return _grouped(self.writes, "owner")

    def slots_at(self, owner: Value, time: int) -> dict[Hashable, Value]:
        slots: Mapping[Hashable, Value | None]
        if type(owner) is Frame and owner.outer:
            slots = owner.parameters | {write.key: write.new for write in owner.history if write.time <= time}
        else:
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


def free_traces() -> None:
    """With the collector off, as the command has it, its first generation holds just those made since the last call."""
    gc.collect(0)


def _grouped(items: list[T], attribute: str) -> dict[Any, list[T]]:
    key, found = attrgetter(attribute), defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def between(items: list[T], start: int, end: int) -> list[T]:
    """Of things in the order of their `time`, those after `start` and up to `end`."""
    return items[bisect_right(items, start, key=_TIME) : bisect_right(items, end, key=_TIME)]
