"""Models are most of a program, and are made of a few blocks many times over. Each kind of block is followed once.

A run of a constructor or a `forward` is remembered if it only computed, and changed nothing that was there before.
It stands for a later one that gets values of the same outline, and would read the same from elsewhere.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeAlias

from codemods.index.by_name import ByName
from codemods.index.gradients import is_layer
from codemods.index.memory import Memory
from codemods.index.outline import Outline, is_only_read
from codemods.index.values import Object, Value

# The rules ask when and where each of these runs. For anything else, one run of its statement is enough.
_HAS_CONSEQUENCES = re.compile(
    r"(helper|apex|horovod|os|shutil|sys|subprocess|torch\.(distributed|multiprocessing|optim|hub|jit|amp))\."
    r"|torch\.(cuda\.(?!is_available)|utils\.(?!checkpoint\.checkpoint$)|autograd\.grad)"
    r"|(?!\.save_for_backward$).*(Parallel|parallel$|save|load|seed|open|write|dump|mkdir|exit|backward|requires_grad|zero_grad|\.step$"
    r"|BCELoss|binary_cross_entropy$)"
)


@cache
def _has_consequences(name: str) -> bool:
    return bool(_HAS_CONSEQUENCES.match(name))


class Recipe(Protocol):
    def again(self, memory: Memory, values: list[Value]) -> Value | None:
        """The result for other `values` of the same outline, or None if they must be followed after all."""


class Run(NamedTuple):
    """`given` are the outline's values. All that is newer than `start` was made in the run."""

    given: list[Value]
    start: int
    names: set[str]  # of its ops
    result: Value
    calls_a_wrapper: bool


@dataclass(slots=True)
class Held:
    """What a value held as a run ended. The program may change it afterwards."""

    items: list[Value]
    slots: dict[Hashable, Value]
    exact: bool = True


Reading: TypeAlias = tuple[Value | int, Hashable, object]  # an owner or its place in the outline, a key, what was there


class Precedent(NamedTuple):
    with_grad: bool
    sizes: list[tuple[int, object]]  # the numbers in the outline that decided something
    readings: list[Reading]
    recipe: Recipe | None


@dataclass(eq=False, slots=True, kw_only=True)
class Repeats(ByName):
    precedents: dict[Hashable, list[Precedent]] = field(default_factory=dict)
    last_wrapper_call: int = 0

    def once(
        self, what: Hashable, outline: Outline, follow: Callable[[], Value], learn: Callable[[Run], Recipe | None]
    ) -> Value:
        context = self.context
        precedents = self.precedents.setdefault((what, self.dormant, bool(context.loops), outline.shape), [])
        for each in precedents:
            if (each.with_grad or context.without_grad) and self._fits(each, outline.values):
                return (each.recipe and each.recipe.again(self, outline.values)) or follow()
        start, read_before, decided_before = self.time, len(self.read_slots), len(self.decisive)
        run, is_plain = self._watched(outline.values, follow)
        index = dict(zip(run.given, count()))
        sizes = [(index[each], each.value) for each in dict.fromkeys(self.decisive[decided_before:]) if each in index]
        readings = [
            (index.get(owner, owner), name, self._found(owner, name))
            for owner, name in dict.fromkeys(self.read_slots[read_before:])
            if owner.time <= start and not (type(owner) is Object and owner in index)
        ]
        precedents.append(Precedent(not context.without_grad, sizes, readings, learn(run) if is_plain else None))
        return run.result

    def _watched(self, given: list[Value], follow: Callable[[], Value]) -> tuple[Run, bool]:
        """The run, and whether it only computed."""
        trace, start, watched, oldest_change = self.trace, self.time, self.watched, self.oldest_change
        ops, writes, functions = len(trace.ops), len(trace.writes), len(trace.functions)
        self.watched, self.oldest_change = start, start + 1
        result = follow()
        run = Run(given, start, set(map(attrgetter("name"), trace.ops[ops:])), result, self.last_wrapper_call > start)
        # A layer with code of its own, such as a BatchNorm, keeps statistics that nothing else looks at.
        if given and is_layer(given[0]) and self.oldest_change >= given[0].time:
            self.oldest_change = start + 1
        is_plain = (
            self.oldest_change > start
            and len(trace.functions) == functions
            and not any(map(_has_consequences, run.names))
            and "requires_grad" not in map(attrgetter("key"), trace.writes[writes:])
        )
        self.watched, self.oldest_change = watched, min(oldest_change, self.oldest_change)
        return run, is_plain

    def _fits(self, precedent: Precedent, values: list[Value]) -> bool:
        for at, size in precedent.sizes:
            if getattr(self.known(values[at]), "value", None) != size:
                return False
        for owner, name, found in precedent.readings:
            if self._found(values[owner] if isinstance(owner, int) else owner, name) != found:
                return False
        return True

    def _found(self, owner: Value, name: Hashable) -> object:
        value = self.read(owner, name)
        if value is None or is_only_read(owner, value, self.facts):
            return None
        return value, self.facts.get(value), len(value.items) if type(value) is Object else 0
