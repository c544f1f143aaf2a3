"""Puts expressions in the place of others, with the parentheses that they need there."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from enum import IntEnum, auto
from typing import TypeVar

import libcst as cst

_Node = TypeVar("_Node", bound=cst.CSTNode)
_EMPTY_MODULE = cst.Module([])


class _Binding(IntEnum):
    TUPLE = auto()
    LAMBDA = auto()
    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    BIT_AND = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    SIGN = auto()
    POWER = auto()
    AWAIT = auto()
    NUMBER = auto()
    ATOM = auto()


_BINDINGS: dict[type[cst.CSTNode], _Binding] = {
    **dict.fromkeys((cst.Tuple, cst.Yield, cst.NamedExpr, cst.GeneratorExp), _Binding.TUPLE),
    cst.Lambda: _Binding.LAMBDA,
    cst.IfExp: _Binding.CONDITIONAL,
    cst.Or: _Binding.OR,
    cst.And: _Binding.AND,
    cst.Not: _Binding.NOT,
    cst.Comparison: _Binding.COMPARISON,
    cst.BitOr: _Binding.BIT_OR,
    cst.BitXor: _Binding.BIT_XOR,
    cst.BitAnd: _Binding.BIT_AND,
    **dict.fromkeys((cst.LeftShift, cst.RightShift), _Binding.SHIFT),
    **dict.fromkeys((cst.Add, cst.Subtract), _Binding.SUM),
    **dict.fromkeys((cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply), _Binding.PRODUCT),
    **dict.fromkeys((cst.Plus, cst.Minus, cst.BitInvert), _Binding.SIGN),
    cst.Power: _Binding.POWER,
    cst.Await: _Binding.AWAIT,
    cst.Integer: _Binding.NUMBER,
}


def graft(root: _Node, swaps: Mapping[cst.CSTNode, cst.BaseExpression]) -> _Node:
    """`root` with each key of `swaps` replaced. Its blocks are left alone."""
    return _with(root, _Swap(swaps))


def graft_names(root: _Node, values: Mapping[str, cst.BaseExpression]) -> _Node:
    """`root` with each variable named in `values` replaced."""
    return _with(root, _SwapNames(values))


def text_of(node: cst.CSTNode) -> str:
    return _EMPTY_MODULE.code_for_node(node)


def without_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    """Drop those that only group, as `graft` puts back what is needed."""
    if not node.lpar or _own_binding(node) is _Binding.TUPLE or _is_broken(node):
        return node
    return node.with_changes(lpar=(), rpar=())


def parenthesised(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def fits_beside_and(test: cst.BaseExpression) -> bool:
    """As it is, on one line."""
    return _own_binding(test) >= _Binding.AND and "\n" not in text_of(test)


def _with(root: _Node, transformer: _Graft) -> _Node:
    return root.visit(transformer)  # type: ignore[return-value]


class _Graft(cst.CSTTransformer):
    def __init__(self) -> None:
        self._path: list[cst.CSTNode] = []

    def substitute(self, node: cst.CSTNode) -> cst.BaseExpression | None:
        raise NotImplementedError

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._path.append(node)
        return self.substitute(node) is None

    def on_leave(self, original_node: _Node, updated_node: _Node) -> _Node:
        self._path.pop()
        new = self.substitute(original_node)
        if new is None:
            return updated_node
        if self._path:
            new = _fitted(new, original_node, self._path[-1])
        return new  # type: ignore[return-value]


class _Swap(_Graft):
    def __init__(self, swaps: Mapping[cst.CSTNode, cst.BaseExpression]) -> None:
        super().__init__()
        self._swaps = swaps

    def substitute(self, node: cst.CSTNode) -> cst.BaseExpression | None:
        return self._swaps.get(node)

    def on_visit(self, node: cst.CSTNode) -> bool:
        return super().on_visit(node) and not isinstance(node, cst.BaseSuite)


class _SwapNames(_Graft):
    def __init__(self, values: Mapping[str, cst.BaseExpression]) -> None:
        super().__init__()
        self._values = values

    def substitute(self, node: cst.CSTNode) -> cst.BaseExpression | None:
        return self._values.get(node.value) if isinstance(node, cst.Name) else None


def _fitted(new: cst.BaseExpression, old: cst.CSTNode, parent: cst.CSTNode) -> cst.BaseExpression:
    if new.lpar or isinstance(new, cst.StarredElement):
        return new
    # `if(x):` and `not(x)` lean on their parentheses.
    only_grouped = isinstance(parent, cst.BinaryOperation | cst.Attribute | cst.Call | cst.Subscript)
    if isinstance(old, cst.BaseExpression) and old.lpar and not only_grouped and not isinstance(old, cst.Tuple):
        return parenthesised(new)
    if isinstance(new, cst.GeneratorExp):
        return new if isinstance(old, cst.GeneratorExp) and not old.lpar else parenthesised(new)
    if isinstance(new, cst.NamedExpr) and _needed(parent, old) == _Binding.TUPLE:
        return parenthesised(new)
    in_brackets = isinstance(parent, cst.Arg | cst.Element | cst.DictElement | cst.Index)
    if _own_binding(new) < _needed(parent, old) or (not in_brackets and _has_bare_line_break(new)):
        return parenthesised(new)
    return new


def _own_binding(node: cst.CSTNode) -> _Binding:
    return _BINDINGS.get(type(getattr(node, "operator", node)), _Binding.ATOM)


def _needed(parent: cst.CSTNode, child: cst.CSTNode) -> int:
    if isinstance(parent, cst.Attribute | cst.Call | cst.Subscript | cst.Await):
        return _Binding.ATOM
    if isinstance(parent, cst.BinaryOperation):
        own = _own_binding(parent)
        return own + ((child is parent.left) == (own is _Binding.POWER))
    if isinstance(parent, cst.BooleanOperation | cst.UnaryOperation):
        return _own_binding(parent)
    if isinstance(parent, cst.Comparison | cst.ComparisonTarget | cst.StarredElement | cst.StarredDictElement):
        return _Binding.BIT_OR
    if isinstance(parent, cst.IfExp):
        return _Binding.LAMBDA if child is parent.orelse else _Binding.OR
    if isinstance(parent, cst.CompFor) and child is parent.target:
        return _Binding.TUPLE
    if isinstance(parent, cst.CompFor | cst.CompIf):
        return _Binding.OR
    if isinstance(parent, cst.FormattedStringExpression):
        return _Binding.CONDITIONAL
    if isinstance(parent, cst.Assign | cst.AssignTarget | cst.AugAssign | cst.Expr | cst.Return | cst.For):
        return _Binding.TUPLE
    return _Binding.LAMBDA


def _is_broken(node: cst.CSTNode) -> bool:
    text = text_of(node)
    return "\n" in text or "\r" in text


def _has_bare_line_break(node: cst.BaseExpression) -> bool:
    """Whether `node` leans on brackets around it to span lines."""
    if not _is_broken(node):
        return False
    try:
        return len(ast.parse(text_of(node)).body) > 1
    except SyntaxError:
        return True
