"""Maps `ast` nodes to libcst nodes.

The two trees are matched by shape, one level at a time and only on the way to an edit. Columns,
which differ in unit, around parentheses and inside f-strings, are never compared.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import libcst as cst

from codemods.rewrite import EditError
from codemods.source import Source

_STRINGS = (cst.SimpleString, cst.FormattedString, cst.ConcatenatedString)


class Locator:
    def __init__(self, source: Source, module: cst.Module) -> None:
        self._source = source
        self._twins: dict[ast.AST, cst.CSTNode] = {source.tree: module}
        self._operands: dict[ast.AST, list[ast.expr]] = {}

    def find(self, node: ast.AST) -> cst.CSTNode:
        """An expression, a compound statement or a small statement."""
        ancestors: list[ast.AST] = []
        above = node
        while above not in self._twins:
            above = self._source.parents[above]
            ancestors.append(above)
        for ancestor in reversed(ancestors):
            if ancestor in self._twins:
                self.operands(ancestor)
        if node not in self._twins:
            raise EditError.at(self._source, node, f"this {type(node).__name__} cannot be edited by itself")
        return self._twins[node]

    def operands(self, node: ast.AST) -> list[ast.expr]:
        """The nearest expressions below `node` that have a twin, outside its blocks."""
        if node not in self._operands:
            twin = self.find(node)
            operands = list(_ast_operands(node, twin))
            if not isinstance(node, ast.JoinedStr):
                operands.sort(key=lambda operand: (operand.lineno, operand.col_offset))
            self._pair(node, operands, list(_cst_operands(twin)))
            self._pair(node, list(inner_statements(node)), list(_cst_statements(twin)))
            self._operands[node] = operands
        return self._operands[node]

    def _pair(self, parent: ast.AST, nodes: Sequence[ast.AST], twins: Sequence[cst.CSTNode]) -> None:
        if len(nodes) != len(twins):
            raise EditError.at(self._source, parent, "ast and libcst read this code differently")
        self._twins.update(zip(nodes, twins, strict=True))


def _ast_operands(node: ast.AST, twin: cst.CSTNode | None = None) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        is_text = isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)
        if is_text or isinstance(child, ast.stmt | ast.pattern) or child in getattr(node, "type_params", ()):
            continue
        is_format = isinstance(node, ast.FormattedValue) and child is node.format_spec
        is_index_list = (
            isinstance(node, ast.Subscript)
            and child is node.slice
            and isinstance(twin, cst.Subscript)
            and _is_index_list(twin)
        )
        if is_format or is_index_list or isinstance(child, ast.Slice | ast.Starred | ast.FormattedValue):
            yield from _ast_operands(child)
        elif isinstance(child, ast.expr):
            yield child
        else:
            yield from _ast_operands(child)


def _is_index_list(subscript: cst.Subscript) -> bool:
    first = subscript.slice[0]
    return isinstance(first.comma, cst.Comma) or bool(getattr(first.slice, "star", None))


def _cst_operands(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if isinstance(node, cst.Module | cst.Import | cst.ImportFrom | cst.Global | cst.Nonlocal):
        return
    identifier = _identifier(node)
    for child in node.children:
        if child is identifier or isinstance(child, cst.BaseSuite | cst.If | cst.MatchPattern | cst.TypeParameters):
            continue
        if isinstance(child, cst.BaseExpression) and not _is_piece_of(node, child):
            yield child
        else:
            yield from _cst_operands(child)


def _identifier(node: cst.CSTNode) -> cst.CSTNode | None:
    """The child that is a plain string in `ast`."""
    if isinstance(node, cst.Attribute):
        return node.attr
    if isinstance(node, cst.Arg):
        return node.keyword
    if isinstance(node, cst.Param | cst.FunctionDef | cst.ClassDef | cst.ExceptHandler | cst.ExceptStarHandler):
        return node.name
    return None


def _is_piece_of(parent: cst.CSTNode, child: cst.BaseExpression) -> bool:
    """Whether `ast` has no node of its own for `child`."""
    if isinstance(parent, cst.BooleanOperation) and isinstance(child, cst.BooleanOperation):
        return child is parent.left and not child.lpar and type(child.operator) is type(parent.operator)
    if isinstance(parent, cst.Del):
        return isinstance(child, cst.Tuple) and not child.lpar
    return isinstance(child, cst.StarredElement) or (
        isinstance(parent, cst.ConcatenatedString) and isinstance(child, _STRINGS)
    )


def inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements of all the blocks of `node`, in order."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def _cst_statements(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if isinstance(node, cst.BaseExpression | cst.BaseSmallStatement):
        return
    is_block = isinstance(node, cst.Module | cst.IndentedBlock | cst.SimpleStatementSuite | cst.SimpleStatementLine)
    for child in node.body if is_block else node.children:  # type: ignore[attr-defined]
        if isinstance(child, cst.BaseCompoundStatement | cst.BaseSmallStatement):
            yield child
        else:
            yield from _cst_statements(child)
