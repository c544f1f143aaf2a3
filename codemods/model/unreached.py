"""Wraps in a program's files that no program gets to."""

from __future__ import annotations

import ast
import re

from codemods.index.syntax import statement_of
from codemods.model.program import Program
from codemods.source import Source

_WRAP = re.compile(r"\bDataParallel\(")


def unreached_wraps(program: Program) -> list[tuple[Source, ast.Call]]:
    """Only for a program in which we found no wrap at all: it may call the code in a way that we do not follow."""
    sources = [frame.source for frame in program.trace.modules.values()] if not program.all_wraps else []
    return [
        (source, node)
        for source in sources
        if "DataParallel(" in source.text and _WRAP.search(source.text)
        for node in source.parents
        if type(node) is ast.Call
        and getattr(node.func, "attr", getattr(node.func, "id", "")) == "DataParallel"
        and statement_of(source, node) not in program.runners
    ]
