"""Where a program sets `requires_grad`."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property

from codemods.index.gradients import is_layer
from codemods.index.objects import is_module
from codemods.index.values import Place, Value, constant, options
from codemods.model.parameters import weights_listed, weights_of
from codemods.model.program import Program


@dataclass(frozen=True)
class GradSetting:
    """`owner` is a weight, a module, or an element of a listing. `to` is `...` if only a run can tell."""

    node: ast.AST
    place: Place
    time: int
    owner: Value
    to: object

    @cached_property
    def weights(self) -> frozenset[Value]:
        is_whole = any(map(is_module, options(self.owner))) or is_layer(self.owner)
        return frozenset(weights_of(self.owner) if is_whole else weights_listed(self.owner))

    @property
    def freezes(self) -> bool:
        return self.to is not True

    @property
    def thaws(self) -> bool:
        return self.to is not False


def grad_settings(program: Program) -> list[GradSetting]:
    """In running order, without the dormant ones."""
    trace = program.trace
    found = [
        GradSetting(write.node, write.place, write.time, write.owner, _flag(write.new))
        for write in trace.writes_to("requires_grad")
        if write.node and not write.place.dormant
    ]
    found += [
        GradSetting(op.node, op.place, op.time, op.args[0], _flag(op.argument(1, "requires_grad")))
        for op in trace.named(".requires_grad_")
    ]
    return sorted(found, key=lambda each: each.time)


def _flag(value: Value | None) -> object:
    return True if value is None else getattr(constant(value), "value", ...)
