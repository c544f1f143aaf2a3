"""Where training starts and ends, and which loops it runs in."""

from __future__ import annotations

import ast
from functools import cached_property

from codemods.index.expectations import contradicts, implied
from codemods.index.names import FUNCTIONAL_PARALLEL
from codemods.index.syntax import enclosing
from codemods.index.values import Loop, Op, Place, Value, origins
from codemods.model.facts import Wrap, module_calls
from codemods.model.parameters import weights_of
from codemods.model.program import Program


class Timeline:
    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def training_loops(self) -> list[Loop]:
        """For each backward pass, the outermost loop around it that does not build the model as well."""
        found: dict[Loop, None] = {}
        for backward in self.program.backwards:
            earlier = [wrap for wrap in self.program.wraps if wrap.value.time < backward.op.time]
            called = {op.args[0] for op in backward.forwards if type(op) is Op}
            trained = [wrap for wrap in earlier if wrap.value in called]
            first = min((_built_at(wrap, backward.op.place) for wrap in trained or earlier), default=0)
            loops = [loop for loop in backward.op.place.loops if loop.start > first]
            found.update(dict.fromkeys(loops[:1]))
        return list(found)

    @cached_property
    def batch_loops(self) -> set[Loop]:
        """Those that take batches for a backward pass, and the innermost around each step.

        That is neither a walk over the optimizers, nor the epochs' loop if it steps on what a pass has left over.
        """
        program, taking = self.program, self._taking_batches()
        own = {loop for each in program.backwards for loop in each.op.place.loops[-1:]}
        outer = {each for loop in taking for each in loop.place.loops} - own
        stepping = (step.op.place.loops for step in program.steps)
        inner = ([each for each in loops if each in program.backward_loops][-1:] or loops[-1:] for loops in stepping)
        return taking.union(*({*loops} - outer for loops in inner))

    def _taking_batches(self) -> set[Loop]:
        program, batches = self.program, {each.op for each in self.program.training_passes}
        asking = (op for op in program.trace.named("builtins.next", ".__next__", ".next") if op.place.loops and op.args)
        found = {op.place.loops[-1] for op in asking if not batches.isdisjoint(origins(op.args[0], ends=("each",)))}
        found.update(loop for each in program.training_passes for loop in program.walks(each))
        return found.intersection(program.backward_loops)

    def is_training(self, value: Value) -> bool:
        """Whether `value` is made once training has begun."""
        return bool(self.training_loops) and value.time > self.training_loops[0].start

    def in_training_loop(self, place: Place) -> bool:
        return any(loop in self.training_loops for loop in place.loops)

    def in_batch_loop(self, place: Place) -> bool:
        return any(loop in self.batch_loops for loop in place.loops)


def exclusive(one: Place, other: Place) -> bool:
    """Whether no run passes both places."""
    facts = {test: taken for guard in one.guards for test, taken in implied(guard.test, guard.taken).items()}
    callees = [guard for guard in one.guards if isinstance(guard.node, ast.Call)]
    is_other_callee = any(
        mine.test is theirs.test and mine is not theirs for mine in callees for theirs in other.guards
    )
    return is_other_callee or contradicts(other, facts)


def _built_at(wrap: Wrap, backward: Place) -> int:
    """A wrapper that is made anew for each call or step says nothing of when its model was."""
    is_per_call = wrap.kind == FUNCTIONAL_PARALLEL or bool(module_calls(wrap.place))
    is_passing = is_per_call or any(loop in wrap.place.loops for loop in backward.loops[-1:])
    return min((each.time for each in weights_of(wrap.module)), default=0) if is_passing else wrap.value.time


def directly_in(program: Program, loop: Loop, place: Place) -> Place:
    """The statement of the loop's own body in which `place` runs."""
    own = next(step for step in reversed(place.stack()) if step.frame is loop.place.frame)
    statement = next(
        (node for node in enclosing(own.source, own.statement) if own.source.parents.get(node) is loop.node),
        own.statement,
    )
    runs = program.trace.runs.get(statement, [own]) if isinstance(statement, ast.stmt) else [own]
    return max((run for run in runs if run.time <= own.time), key=lambda run: run.time, default=own)
