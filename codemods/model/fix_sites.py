"""Where the fix for a problem can be written."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.syntax import argument_node, last_name
from codemods.index.values import Made, Object, Op, Place, Value, is_op, members, options
from codemods.model.batch_flow import BatchFlow, Reduction, can_be_fixed_in_place
from codemods.model.called_aside import is_called_aside
from codemods.model.data import Data
from codemods.model.facts import wrapper_call
from codemods.model.launch import rank_guards
from codemods.model.noise import carries_gradient
from codemods.model.read_back import may_be_read_back
from codemods.model.shares import WEIGHING, Fix, Kind, Problem, operand_node
from codemods.model.sink import Sink
from codemods.model.wholes import is_in_place, is_view

# These leave a value that all ranks share as it is, so they are right in evaluation too.
HARMLESS = (Fix.MEAN, Fix.SHARE, *WEIGHING)
_WHERE_MADE = (Fix.SUM, Fix.MEAN, Fix.SHARE)


class FixSites:
    def __init__(self, flow: BatchFlow, sinks: list[Sink]) -> None:
        self.flow, self.sinks, self.program = flow, sinks, flow.program
        self.trace, self.timeline = flow.program.trace, flow.timeline

    def of(self, problem: Problem) -> Iterator[Reduction]:
        """The places where a fix may go, best first."""
        fix, operand, at = problem.fix, problem.operand, problem.at
        sites: list[tuple[ast.AST | None, Place]] = []
        if fix in WEIGHING:
            sites = [(at.node, at.place)] if can_be_weighed(at, fix) else []
        elif fix in (Fix.SUM, Fix.MEAN) and any(type(each) is Object for each in options(operand)):
            held = (each for each in members(options(operand), depth=2) if type(each) is Op)
            made = [(op.node, op.place) for op in held if can_be_fixed_in_place(op)]  # a list cannot be added up
            sites = [*self._elements_read_from_afar(fix, operand), *made]
        elif fix is not Fix.GATHER and not (fix is Fix.SHARE and carries_gradient(self.program, operand)):
            is_changed = type(at) is Op and is_in_place(at.name) and operand in at.args[:1]
            is_read_back = is_op(at, "element") and self._is_read_back(fix, operand, problem.node, at)
            sites = [] if is_changed or is_read_back else [(problem.node, at.place)]  # a reduction gives a copy
            can_be_copied = type(operand) is Op and not (is_changed and is_view(operand))
            if type(operand) is Op and can_be_copied and can_be_fixed_in_place(operand) and fix in _WHERE_MADE:
                # Where it is made, one reduction serves every use. But not once for each step, or for each caller.
                is_near = operand.place.frame is at.place.frame or not self.timeline.in_batch_loop(operand.place)
                is_near = is_near and len(operand.place.loops) <= len(at.place.loops)
                sites.insert(0 if is_near else 1, (operand.node, operand.place))
            sites += self._terms(operand) if fix in (Fix.SUM, Fix.MEAN) and (is_read_back or not problem.node) else []
        for node, place in sites:
            if fix not in HARMLESS and node is problem.node and self._has_other_callee(at):
                continue
            if node is None or is_called_aside(self.program, place.source, node):
                continue
            if fix is not Fix.SHARE and _computes_by_recursion(place):
                continue
            if isinstance(node, ast.expr) and not rank_guards(self.program, place) and wrapper_call(place) is None:
                is_size = fix is Fix.SIZE and self.program.derive(Data).is_uneven
                yield Reduction(Fix.SUM if is_size else fix, node, place)

    def _has_other_callee(self, call: Made) -> bool:
        """A function of the project's that may be called here would get the changed argument, and change it again."""
        is_library = type(call) is Op and call.result is None and type(call.node) is ast.Call
        return is_library and any(frame.call is call.node for frame in self.trace.frames)

    def _elements_read_from_afar(self, fix: Fix, listed: Value | None) -> Iterator[tuple[ast.AST, Place]]:
        """As the `meter.avg` of a list. Where that is made, each step of each meter would pay for an exchange."""
        for each in (each for each in options(listed) if type(each) is Object):
            for value, node in each.written:
                is_figure = self.flow.of(value).kind in (Kind.SUM, Kind.MEAN)
                is_afar = any(type(op) is Op and op.place.frame is not each.place.frame for op in options(value))
                is_fit = is_figure and is_afar and type(node) is ast.Attribute
                if is_fit and not self._is_read_back(fix, value, node, each):
                    yield node, each.place

    def _is_read_back(self, fix: Fix, value: Value | None, node: ast.AST | None, container: Made) -> bool:
        return fix not in HARMLESS and bool(value and node and may_be_read_back(self.sinks, value, node, container))

    def _terms(self, total: Value | None) -> list[tuple[ast.AST | None, Place]]:
        """What `total += term` adds, for a total that cannot be reduced where it is used."""
        ops = (each for each in options(total) if isinstance(each, Op))
        additions = (op for op in ops if op.name == ".add_" or (op.name == "+" and isinstance(op.node, ast.AugAssign)))
        return [(operand_node(op, 1), op.place) for op in additions]


def can_be_weighed(made: Made, fix: Fix) -> bool:
    """The helpers take the output and the target by position, and do not see what a `partial` holds."""
    call = made.node
    if not isinstance(call, ast.Call) or (fix is not Fix.WEIGH_MEAN and argument_node(call, 1) is None):
        return False
    is_written = type(made) is Op and made.kwargs.keys() <= {each.arg for each in call.keywords}
    return fix is not Fix.WEIGH_CLASSES or (is_written and argument_node(call, 3) is None)


def _computes_by_recursion(place: Place) -> bool:
    """We follow only the first call. The deeper ones would add up what has been added up already."""
    definition = place.frame.function and place.frame.function.node
    calls = (each for each in ast.walk(definition) if type(each) is ast.Call) if definition else ()
    own = (each for each in calls if last_name(each.func) == getattr(definition, "name", None))
    return any(type(given) is ast.BinOp for each in own for given in each.args)
