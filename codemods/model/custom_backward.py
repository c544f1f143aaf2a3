"""What the `backward` of an autograd function does. On N ranks its gradient is N times as large as it was."""

from __future__ import annotations

import ast
import builtins
import re

from codemods.blocks import blocks, statements
from codemods.index.syntax import last_name, targets
from codemods.index.values import Class, Function
from codemods.model.amp_operations import KEEPS_TYPE
from codemods.model.unfollowed import names_read
from codemods.source import Source

_NONLINEAR = (
    *("clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "tanh", "sign", "normalize"),
    *("sqrt", "square", "pow", "exp", "sigmoid", "round"),
)
_MEASURING = ("len", "size", "shape", "numel", "mean", "sum", "std", "var", "norm", "max", "min", "t", "T")
_TAKES_ANY_TYPE = re.compile(
    r"size|numel|dim|contiguous|to$|type|float|(new_)?(zero|one|empty)|copy_|fill_|[lg][te]$|get_(rank|world)|all_reduce"
)
_BLANK = re.compile(r"^(0|0\.0|None)$|zero|empty|\.new\(")


def learns(cls: Class) -> bool:
    """Whether it updates a table."""
    method = _backward(cls)
    assigned = (target for each in statements(method.body if method else []) for target in targets(each))
    return any(not isinstance(target, ast.Name) for target in assigned)


def measures(cls: Class) -> bool:
    """Whether it may count the samples, or take a statistic of them."""
    method = _backward(cls)
    return any(last_name(node) in _MEASURING for node in ast.walk(method)) if method else False


def passes_of_two_types(cls: Class) -> list[tuple[Source, ast.FunctionDef]]:
    """`forward` and `backward`, if the latter may need autocast: it has a product, or calls what we do not know."""
    own = [each for each in map(cls.member, ("forward", "backward")) if type(each) is Function]
    passes = [(each.scope.source, each.node) for each in own if isinstance(each.node, ast.FunctionDef)]
    decorators = (getattr(decorator, "name", "") for each in own for decorator in each.decorators)
    if len(passes) != 2 or any(name.endswith(("custom_fwd", "custom_bwd")) for name in decorators):
        return []
    return passes if any(map(_may_need_casts, ast.walk(passes[1][1]))) else []


def _may_need_casts(node: ast.AST) -> bool:
    if type(node) is not ast.Call:
        return type(node) is ast.MatMult
    if type(node.func) is ast.Attribute:
        return not (KEEPS_TYPE.match(f".{node.func.attr}") or _TAKES_ANY_TYPE.match(node.func.attr))
    return not hasattr(builtins, getattr(node.func, "id", ""))


def is_nonlinear(cls: Class) -> bool:
    """Whether it bounds, normalises or adds to the gradient that it gets, or gives one without it."""
    if (method := _backward(cls)) is None:
        return False
    given = {each.arg for each in ast.walk(method.args) if type(each) is ast.arg} - {
        each.arg for each in method.args.args[:1]
    }
    if not _reads(method, given):
        results = (each.value for each in statements(method.body) if isinstance(each, ast.Return) and each.value)
        return any(names_read(each) and "zero" not in ast.unparse(method) for each in results)
    zeros: set[str] = set()
    for statement in statements(method.body):
        for node in ast.walk(statement) if not any(blocks(statement)) else ():
            if any(_reads(operand, given) for operand in _nonlinear_operands(node)):
                return True
            terms = [_reads(each, given) for each in _terms(node) if not _is_zero(each, zeros - given)]
            if any(terms) and not all(terms):
                return True
        value = getattr(statement, "value", None) or getattr(statement, "iter", None)
        changed = {each.id for each in targets(statement) if type(each) is ast.Name}
        if value and _reads(value, given):
            given |= changed
        elif value and _is_zero(value, zeros):
            zeros |= changed
    return False


def _terms(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.AugAssign(left, ast.Add() | ast.Sub(), right):
            return [left, right] if not any(isinstance(each, (ast.Tuple, ast.List)) for each in ast.walk(node)) else []
        case ast.Call(ast.Attribute(left, "add" | "add_" | "sub" | "sub_"), [right]):
            return [left, right]
    return []


def _is_zero(node: ast.expr, zeros: set[str]) -> bool:
    """Or an empty tensor, for a kernel to fill."""
    return _reads(node, zeros) or bool(_BLANK.search(ast.unparse(node)))


def _backward(cls: Class) -> ast.FunctionDef | None:
    method = cls.member("backward") if cls.base.endswith(".Function") else None
    return method.node if type(method) is Function and isinstance(method.node, ast.FunctionDef) else None


def _nonlinear_operands(node: ast.AST) -> list[ast.expr]:
    if type(node) is ast.BinOp and type(node.op) is ast.Div:
        return [node.right]
    if type(node) is ast.BinOp and type(node.op) is ast.Pow:
        return [node.left]
    if type(node) is ast.Call and type(node.func) is ast.Attribute and node.func.attr.removesuffix("_") in _NONLINEAR:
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
    if type(node) is ast.Call and type(node.func) is ast.Attribute and node.func.attr.endswith(("_as", "_like")):
        return _reads(node.func, gradients)
    return any(_reads(each, gradients) for each in ast.iter_child_nodes(node))
