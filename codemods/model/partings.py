"""Decisions in a program that already uses DDP, which its ranks take from figures of their own."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

from codemods.index.expectations import simple_tests
from codemods.index.syntax import goes_on
from codemods.index.values import Const, Guard, Loop, Object, Op, Place, Value, Within, fed_by, is_op, options
from codemods.model.launch import rank_guards
from codemods.model.local_values import LocalValues
from codemods.model.lone_changes import loop_exits
from codemods.model.lone_state import LoneState
from codemods.model.order import condition, is_condition
from codemods.model.program import Program
from codemods.model.sharding import Sharding
from codemods.model.state_changes import StateChange, state_changes
from codemods.model.tensor_ops import CLOCKS, random_library
from codemods.model.timeline import Timeline

_Parting: TypeAlias = tuple[Guard | Loop, str]
_TO_ONE_RANK = ("torch.distributed.reduce", "torch.distributed.gather", "torch.distributed.gather_object")


class Partings(LocalValues):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.timeline = program.derive(Timeline)
        self._answers: dict[Value, bool] = {}

    @cached_property
    def _sending(self) -> list[Op]:
        return [op for op in self.ranks.collectives if op.name not in _TO_ONE_RANK]

    def plateau_steps(self) -> Iterator[Op]:
        for op in self.trace.named(".step"):
            metric = op.argument(1, "metrics")
            is_plateau = any(is_op(each, "torch.optim.lr_scheduler.ReduceLROnPlateau") for each in options(op.args[0]))
            if is_plateau and metric is not None and self.source(metric):
                yield op

    def own_rates(self) -> Iterator[StateChange]:
        """Settings of an optimizer that training computes from a shard's results."""
        for change in self.program.derive(state_changes):
            is_assigned = change.sets_rate and isinstance(change.node, (ast.Assign, ast.AugAssign))
            if is_assigned and any(self.source(value) for value, _ in change.given):
                yield change

    def decisions(self) -> Iterator[_Parting]:
        """The tests that may come out differently on the ranks, each with the first thing that then goes wrong."""
        found: dict[ast.AST, _Parting] = {}
        for test, message in [*self._jumps(), *self._rounds(), *self._omissions()]:
            found.setdefault(test.node, (test, message))
        yield from found.values()

    def _jumps(self) -> Iterator[_Parting]:
        for leaving in loop_exits(self.program):
            what = "skip this step" if isinstance(leaving.node, ast.Continue) else "stop training here"
            own = (each for each in self._own_tests(leaving.place) if not each.early)
            if guard := next(own, None):
                yield guard, f"one process may {what} while the others go on"

    def _rounds(self) -> Iterator[_Parting]:
        for loop in self.program.backward_loops:
            if isinstance(loop.node, ast.While) and loop.over and self._differs(loop.over):
                yield loop, "one process may stop training here while the others go on"

    def _omissions(self) -> Iterator[_Parting]:
        """What all ranks must do together, where the other outcome of the test does nothing like it."""
        events = [(each.op.place, "runs the backward pass") for each in self.program.backwards if each.forwards]
        events += [(op.place, f"calls `{op.name.rpartition('.')[2]}`") for op in self.ranks.collectives]
        changes = LoneState(self.program, self._own_tests).changes() if self._suspects else ()
        events += [(each.place, each.what) for each in changes if each.place.time < self._end]
        asked = [(guard, place, what) for place, what in events for guard in self._own_tests(place)]
        arms = {(*condition(guard), what) for guard, _, what in asked}
        for guard, place, what in asked:
            test, taken = condition(guard)
            if (test, not taken, what) not in arms:
                yield guard, f"each process decides for itself whether it {what} ({place})"

    @cached_property
    def _end(self) -> int:
        return max((loop.end for loop in self.timeline.training_loops), default=0)

    @cached_property
    def _suspects(self) -> set[Value]:
        """The tests in training that a rank's own figure flows into. One search rules out all others."""
        tests = {each.test for each in self.trace.guards if self.timeline.in_training_loop(each.place)}
        return tests & fed_by(lambda value: is_op(value, "output") or self._is_own(value), tests, self._behind)

    def _own_tests(self, place: Place) -> list[Guard]:
        suspects = [each for each in place.guards if each.test in self._suspects and _is_open(each)]
        if not suspects or place.dormant or rank_guards(self.program, place):
            return []
        return [each for each in suspects if self._differs(each.test)]

    def _differs(self, test: Value) -> bool:
        """By a model's results, the samples themselves, the clock, or chance."""
        if test not in self._answers:
            terms = filter(_asks_for_a_figure, simple_tests(test)) if self.unshared_origins(test) else ()
            behind = [each for term in terms for each in self.unshared_origins(term)]
            self._answers[test] = bool(self._source_among(behind)) or any(map(self._is_own, behind))
        return self._answers[test]

    def _is_own(self, value: Value) -> bool:
        if type(value) is not Op or not self.timeline.is_training(value):
            return False
        is_chance = bool(random_library(value)) and self.program.derive(Sharding).draws_apart
        return value in self.shards or value.name in CLOCKS or is_chance


def _is_open(guard: Guard) -> bool:
    """Not a check that ends the program with an error, on which torchrun ends all ranks."""
    other = getattr(guard.node, "orelse" if guard.taken else "body", None)
    is_fatal = guard.early and isinstance(other, list) and bool(other) and isinstance(other[-1], ast.Expr)
    return is_condition(guard) and not guard.decided and not is_fatal


def _asks_for_a_figure(term: Value) -> bool:
    """And not whether a container is empty, or for the name of one of its entries."""
    given = term.args if type(term) is Op else ()
    is_name = any(type(each) is Const and isinstance(each.value, str) for each in given[1:])
    return Object not in map(type, options(term)) and (not is_name or is_op(term, "attr", "item"))


def catchers(program: Program) -> Iterator[tuple[Within, str]]:
    """The blocks that go on after an error in a step, each with what catches it."""
    timeline = program.derive(Timeline)
    for op in (*program.training_forwards, *(each.op for each in program.backwards)):
        for block in (each for each in op.place.context.blocks if timeline.in_training_loop(each.place)):
            if is_op(block.value, "contextlib.suppress"):
                yield block, "this"
            for handler in filter(goes_on, block.node.handlers) if isinstance(block.node, ast.Try) else ():
                yield block, f"the handler at line {handler.lineno}"
