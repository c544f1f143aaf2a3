"""A tree takes some fifty times the memory of its text. In a large project, functions are kept as text until read."""

from __future__ import annotations

import ast
from itertools import accumulate
from typing import Any

from codemods.helpers import recognise
from codemods.source import Source, parse


class Folded(ast.FunctionDef):
    """Turns back into a plain `FunctionDef` as soon as anything asks for its body."""

    text: str

    def __getattr__(self, name: str) -> Any:
        if name != "body":
            raise AttributeError(name)
        head = "if True:\n" if self.text[0] in " \t" else "\n"  # a method is indented
        parsed = ast.increment_lineno(parse(f"{head}{self.text}\n\n"), self.lineno - 2)
        self.body = next(each for each in ast.walk(parsed) if isinstance(each, ast.FunctionDef)).body
        del self.text
        self.__class__ = ast.FunctionDef  # type: ignore[assignment]
        return self.body


def fold(source: Source) -> None:
    """Functions with imports stay whole, since `Source.imports` holds their nodes, and so do our helpers."""
    starts = [0, 0, *accumulate(len(line) + 1 for line in source.text.split("\n"))]
    importing = [each.lineno for each in source.imports if each.col_offset]
    members = (each for node in source.tree.body for each in (node.body if isinstance(node, ast.ClassDef) else [node]))
    for node in (each for each in members if isinstance(each, ast.FunctionDef)):
        first, last = node.lineno, node.end_lineno or 0
        text = source.text[starts[first] : starts[last + 1]]
        imports = any(first <= line <= last for line in importing)
        if text.lstrip(" \t").startswith("def") and not imports and not recognise(node):
            del node.body
            node.__class__ = Folded
            vars(node)["text"] = text
