"""Autograd functions whose `backward` needs the gradient as it was. On N ranks it is N times as large."""

from __future__ import annotations

import ast

from codemods.blocks import statements
from codemods.index.syntax import targets, unannotated
from codemods.index.values import Class, Function
from codemods.model.unfollowed import names_read

_BOUNDING = ("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "tanh", "sign", "normalize")


def learns(cls: Class) -> bool:
    """Whether it updates a table."""
    method = _backward(cls)
    assigned = (target for each in statements(method.body if method else []) for target in targets(each))
    return any(not isinstance(target, ast.Name) for target in assigned)


def is_nonlinear(cls: Class) -> bool:
    """Whether it bounds or normalises the gradient that it gets, or gives one without it."""
    if (method := _backward(cls)) is None:
        return False
    given = {each.arg for each in ast.walk(method.args) if type(each) is ast.arg} - {
        each.arg for each in method.args.args[:1]
    }
    if given.isdisjoint(names_read(method)):
        results = (each.value for each in statements(method.body) if isinstance(each, ast.Return) and each.value)
        return any(names_read(each) and "zero" not in ast.unparse(method) for each in results)
    for statement in statements(method.body):
        if any(_reads(operand, given) for node in ast.walk(statement) for operand in _nonlinear_operands(node)):
            return True
        if type(plain := unannotated(statement)) is ast.Assign and _reads(plain.value, given):
            given.update(each.id for each in plain.targets if type(each) is ast.Name)
    return False


def _backward(cls: Class) -> ast.FunctionDef | None:
    method = cls.member("backward") if cls.base.endswith(".Function") else None
    return method.node if type(method) is Function and isinstance(method.node, ast.FunctionDef) else None


def _nonlinear_operands(node: ast.AST) -> list[ast.expr]:
    if type(node) is ast.BinOp and type(node.op) is ast.Div:
        return [node.right]
    if type(node) is ast.Call and type(node.func) is ast.Attribute and node.func.attr.removesuffix("_") in _BOUNDING:
        return [node.func.value, *node.args[:1]]
    return []


def _reads(node: ast.AST, gradients: set[str]) -> bool:
    """Whether it takes the numbers of one of them, and not just its shape or type."""
    if type(node) is ast.Attribute and node.attr.startswith(
        ("size", "shape", "numel", "new", "dtype", "device", "dim")
    ):
        return False
    if type(node) is ast.Name:
        return node.id in gradients
    return any(_reads(each, gradients) for each in ast.iter_child_nodes(node))
