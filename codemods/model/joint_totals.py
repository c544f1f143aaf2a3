"""Totals that can be added up over the ranks in one exchange."""

from __future__ import annotations

import ast
from itertools import pairwise

from codemods.index.syntax import block_of
from codemods.model.batch_flow import Reduction
from codemods.model.program import Program
from codemods.model.shares import Fix


def joint_totals(program: Program, reductions: list[Reduction]) -> dict[Reduction, list[Reduction]]:
    """Each sum of a variable, with all those in its statement and the next ones, where there are several."""
    groups: list[list[Reduction]] = []
    fit = [each for each in reductions if _can_move_up(program, each)]
    for each in sorted(fit, key=lambda each: each.place.time):
        if groups and _can_join(groups[-1], each):
            groups[-1].append(each)
        else:
            groups.append([each])
    return {each: group for group in groups if len({ast.unparse(one.node) for one in group}) > 1 for each in group}


def _can_move_up(program: Program, each: Reduction) -> bool:
    """Whether the variable is read once in each run of a statement that does nothing but arithmetic."""
    statement = each.place.statement
    if each.fix is not Fix.SUM or not isinstance(each.node, ast.Name) or not isinstance(statement, ast.Assign):
        return False
    is_arithmetic = all(
        _is_arithmetic(node) for node in ast.walk(statement.value) if isinstance(node, ast.expr)
    ) and all(isinstance(target, ast.Name) for target in statement.targets)
    return is_arithmetic and not program.is_shared(statement)


def _is_arithmetic(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in ("len", "float", "int")
    return isinstance(node, (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript))


def _can_join(group: list[Reduction], each: Reduction) -> bool:
    last, own = group[-1].place.statement, each.place.statement
    if each.place.source is not group[-1].place.source or each.only_if != group[-1].only_if:
        return False
    is_next = own is last or (last, own) in pairwise(block_of(each.place.source, own))
    earlier = [other.place.statement for other in group if other.place.statement is not own]
    assigned = {ast.unparse(target) for statement in earlier for target in getattr(statement, "targets", ())}
    return is_next and ast.unparse(each.node) not in assigned
