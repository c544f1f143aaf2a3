"""Where training starts and ends, and which loops it runs in."""

from __future__ import annotations

import ast
from functools import cached_property

from codemods.index.values import Guard, Loop, Made, Place
from codemods.model.program import Program


class Timeline:
    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def training_loops(self) -> list[Loop]:
        """For each backward pass, the outermost loop around it that does not build the model as well."""
        built = [wrap.value.time for wrap in self.program.wraps]
        found: dict[Loop, None] = {}
        for backward in self.program.backwards:
            earlier = [time for time in built if time < backward.op.time]
            first = min(earlier, default=0)
            loops = [loop for loop in backward.op.place.loops if loop.start > first]
            found.update(dict.fromkeys(loops[:1]))
        return list(found)

    @cached_property
    def batch_loops(self) -> set[Loop]:
        """The innermost loop around each training step."""
        return {loop for step in self.program.steps for loop in step.op.place.loops[-1:]}

    def is_training(self, value: Made) -> bool:
        """Whether `value` is made once training has begun."""
        return bool(self.training_loops) and value.time > self.training_loops[0].start

    def in_training_loop(self, place: Place) -> bool:
        return any(loop in self.training_loops for loop in place.loops)

    def in_batch_loop(self, place: Place) -> bool:
        return any(loop in self.batch_loops for loop in place.loops)


def same_test(one: Guard, other: Guard) -> bool:
    return one.node is other.node and one.place.time == other.place.time and one.test is other.test


def exclusive(one: Place, other: Place) -> bool:
    """Whether no run passes both places."""
    for mine in one.guards:
        for theirs in other.guards:
            if mine.test is theirs.test and (
                mine.taken != theirs.taken or (mine is not theirs and isinstance(mine.node, ast.Call))
            ):
                return True
    return False


def parting(one: Place, other: Place) -> int:
    """How many calls two places have in common: the index in their stacks at which they part."""
    pairs = list(zip(one.stack(), other.stack(), strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a.time != b.time), len(pairs) - 1)
