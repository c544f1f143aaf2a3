"""Numbers and switches that only some ranks keep up to date, as a count of epochs without progress on rank 0."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from codemods.index.memory import NONE
from codemods.index.objects import is_loader, is_module
from codemods.index.values import (
    Choice,
    Const,
    Guard,
    Made,
    Op,
    Value,
    Write,
    constant,
    inputs,
    is_op,
    options,
    reached,
)
from codemods.model.facts import module_calls
from codemods.model.launch import among_ranks
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.timeline import Timeline

_WALKS = ("each", "count")


class LoneFigures:
    def __init__(self, program: Program) -> None:
        self.program, self.ranks = program, program.derive(Ranks)
        self._timeline = program.derive(Timeline)
        self._batches = {each.op for each in program.passes}
        self._run_by_all: dict[ast.AST, bool] = {}
        self._fruitless: set[Value] = set()

    @cached_property
    def _tests(self) -> dict[Value, Guard]:
        """Those before the end of training that are sure to part the ranks."""
        program, end = self.program, max((loop.end for loop in self._timeline.training_loops), default=0)
        inside = (guard for guard in program.trace.guards if guard.place.time < end)
        outside_models = (guard for guard in inside if not module_calls(guard.place) and not guard.dormant)
        parting = among_ranks(program, outside_models)
        return {guard.test: guard for guard in parting if self.ranks.side_of([guard]) != "some"}

    def behind(self, value: Value) -> Guard | None:
        """The test of the rank under which something changes that `value` depends on."""
        sources = reached([value], self._sources) if self._tests else ()
        guard = next(filter(None, (self.changed_under(each) for each in sources if each not in self._sent)), None)
        self._fruitless.update(() if guard else sources)
        return guard

    def _sources(self, value: Value) -> Iterable[Value]:
        if value in self._fruitless:
            return ()
        is_shared = value in self._sent or (type(value) is Op and value.name.startswith("helper."))
        is_built = is_module(value) or is_loader(value) or value in self._wrapped or is_op(value, "builtins.len")
        if is_shared or is_built or value in self._batches or self._is_alike(value):
            return ()
        return (*value.options, *value.conditions) if type(value) is Choice else inputs(value)

    @cached_property
    def _wrapped(self) -> set[Value]:
        """However rank 0 made these, the wrapper copies them."""
        return {part for wrap in self.program.wraps for part in parts_of(wrap.module)}

    @cached_property
    def _sent(self) -> set[Value]:
        """Collectives work in place, on a tensor or a list."""
        given = [each for op in self.ranks.collectives for each in inputs(op)]
        return {*given, *(part for each in given for option in options(each) for part in (option, *inputs(option)))}

    def _is_alike(self, value: Value) -> bool:
        """A progress bar around the loader, a switch that is put back, or what a model keeps of an evaluation."""
        if type(value) is Op:
            return self._is_lone(value) and (value.name in _WALKS or self._is_made_by_all(value))
        if type(value) is not Choice or self._tests.keys().isdisjoint(value.conditions):
            return False
        start = min(self._tests[test].place.time for test in value.conditions if test in self._tests)
        made = [each for each in value.options if isinstance(each, Made) and each.time > start]
        is_bar = any(is_op(each, *_WALKS) or getattr(each, "kind", "") == "iterator" for each in made)
        is_kept = any(module_calls(each.place) or self._is_made_by_all(each) for each in made)
        return is_bar or is_kept or self._is_made_in_turns(value) or not self._put_back.isdisjoint(value.options)

    def _is_made_in_turns(self, choice: Choice) -> bool:
        """As when rank 0 builds a cache, and the other ranks then read it."""
        given = [each for each in options(choice) if each is not NONE]
        sides = {self.ranks.side(each.place) if isinstance(each, Made) else "all" for each in given}
        return sides == {"first", "others"} and not self._timeline.in_training_loop(choice.place)

    def _is_lone(self, made: Made | Write) -> bool:
        return any(each.test in self._tests for each in made.place.guards)

    def _is_made_by_all(self, made: Made) -> bool:
        """As what a function caches, when all ranks call it too."""
        if made.node not in self._run_by_all:
            self._run_by_all[made.node] = not all(map(self._is_lone, self.program.trace.by_node.get(made.node, ())))
        return self._run_by_all[made.node]

    @cached_property
    def _put_back(self) -> set[Value | None]:
        """The second of two constants that one block assigns to an attribute."""
        writes = [each for each in self.program.trace.writes if each.node and type(each.new) is Const]
        slots = [(each.owner, each.key, each.place.guards) for each in writes]
        counts = Counter(slots)
        return {write.new for write, slot in zip(writes, slots, strict=True) if counts[slot] > 1}

    def _is_only_read(self, op: Op) -> bool:
        """The first read of an option or of `self.training` stands for all later ones, wherever it is."""
        return op.name in ("attr", "item") and op not in self._assigned

    @cached_property
    def _assigned(self) -> set[Value | None]:
        return {each.new for each in self.program.trace.writes if each.node and self._is_lone(each)}

    def changed_under(self, value: Value) -> Guard | None:
        tests: Iterable[Value] = ()
        if type(value) is Choice and not constant(value):
            tests = value.conditions
        elif type(value) is Op and self._timeline.in_training_loop(value.place) and not self._is_only_read(value):
            tests = [guard.test for guard in value.place.guards]  # after an early return, no choice shows
        guard = next((self._tests[test] for test in tests if test in self._tests), None)
        return guard if guard and not self._is_alike(value) else None
