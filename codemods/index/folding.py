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
    """Our helpers stay whole, since they are known by their docstrings."""
    vars(source).pop("imports", None)  # it holds nodes of the bodies
    starts = [0, 0, *accumulate(len(line) + 1 for line in source.text.split("\n"))]
    members = (each for node in source.tree.body for each in (node.body if isinstance(node, ast.ClassDef) else [node]))
    for node in (each for each in members if isinstance(each, ast.FunctionDef)):
        text = source.text[starts[node.lineno] : starts[(node.end_lineno or 0) + 1]]
        if text.lstrip(" \t").startswith("def") and not recognise(node):
            del node.body
            node.__class__ = Folded
            vars(node)["text"] = text
