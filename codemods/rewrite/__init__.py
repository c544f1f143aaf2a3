"""Applies edits to a file. Importing this package alone does not import libcst."""

from __future__ import annotations

import ast

from codemods.source import Source


class EditError(Exception):
    """An edit found no node, or conflicts with another. The message names the file and line."""

    @classmethod
    def at(cls, source: Source, node: ast.AST, problem: str) -> EditError:
        return cls(f"{source.path}:{getattr(node, 'lineno', 1)}: {problem}")
