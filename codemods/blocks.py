"""Walks over statements alone, which is much quicker than `ast.walk`."""

from __future__ import annotations

import ast
from collections.abc import Iterable

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "orelse", "finalbody")
SIMPLE = frozenset({ast.Assign, ast.Expr, ast.Return, ast.AugAssign, ast.Import, ast.ImportFrom, ast.Assert})


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    if type(statement) is ast.FunctionDef:
        return [statement.body]
    if type(statement) is ast.If or type(statement) is ast.For:
        return [statement.body, statement.orelse] if statement.orelse else [statement.body]
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    return [block for node in (statement, *clauses) for name in _BLOCKS if (block := getattr(node, name, None))]


def statements(body: Iterable[ast.stmt], into_scopes: bool = True) -> list[ast.stmt]:
    """Every statement in `body`, in no special order."""
    found = list(body)
    for statement in found:
        if type(statement) not in SIMPLE and (into_scopes or not isinstance(statement, _SCOPES)):
            for block in blocks(statement):
                found += block
    return found
