"""State dicts that a program's DDP branch takes from the wrapper and DataParallel's from the model, or the reverse."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.index.values import Place, Value, is_wrapper, options
from codemods.model.forks import Forks
from codemods.model.program import Program
from codemods.model.shares import operand_node


class OtherKeys(NamedTuple):
    """`node` gives the model, and comes to `written` under torchrun, if that can be said there."""

    node: ast.expr
    place: Place
    is_wrapped: bool
    written: ast.expr | None


def other_keys(program: Program) -> Iterator[OtherKeys]:
    forks = program.derive(Forks)
    wrapping = {guard.node for wrap in program.all_wraps for guard in wrap.place.guards}
    for op in program.trace.named(".state_dict", ".load_state_dict") if forks.by_node else ():
        receiver, node = op.args[0], operand_node(op, 0)
        twin, rival = forks.twin(op), forks.rival(receiver, op.time)
        if node is None:
            continue
        if twin and _differ(receiver, twin.args[0]):
            yield OtherKeys(node, op.place, is_wrapper(receiver), node)
        elif rival and rival.fork not in wrapping and _differ(receiver, rival.value):
            if rival.fork is node and isinstance(node, ast.IfExp):
                taken = node.body if forks.by_node[node].decided else node.orelse
                yield OtherKeys(node, op.place, is_wrapper(receiver), taken)
            elif _is_set_by(forks.by_node[rival.fork].place.statement, node):
                yield OtherKeys(node, op.place, is_wrapper(receiver), None)


def _differ(one: Value, other: Value) -> bool:
    pairs = ((one, other), (other, one))
    return any(is_wrapper(outer) and options(outer.slots.get("module")) == options(inner) for outer, inner in pairs)


def _is_set_by(statement: ast.stmt, variable: ast.expr) -> bool:
    """Other names for the same model did not pass through the fork."""
    stored = (each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store))
    return ast.unparse(variable) in map(ast.unparse, stored)
