"""The text that libcst gets: the file, with a bare name in the place of each statement that no edit concerns.

libcst costs many times what `ast` does. A name is a statement too, so the two trees still match by shape.
"""

from __future__ import annotations

import ast
import io
import re
from collections.abc import Iterable, Iterator

from codemods.edits import Enclose
from codemods.rewrite.locate import inner_statements
from codemods.rewrite.survey import Survey

_NO_CODE = re.compile(r"(\s*)(?:#.*)?")


class Outline:
    def __init__(self, text: str, survey: Survey, also_edited: Iterable[ast.stmt]) -> None:
        """`text` is the source with its own line ends."""
        self._source = survey.source
        # Edited statements may move to another depth, so they are shown with all that is in them.
        self._whole = {*survey.by_node, *also_edited, *_enclosed(survey)}
        self._opened = survey.with_ancestors([*self._whole, *survey.parts])
        self._name = "_ddpmigrate_statement_"
        while self._name in text:
            self._name += "x_"
        self._hidden: list[str] = []
        lines = dict(enumerate(io.StringIO(text, newline="").readlines(), 1))
        for first, last, column in self._hideable(self._source.tree):
            whole = lines[first] + "".join(lines.pop(number) for number in range(first + 1, last + 1))
            code = whole.rstrip("\r\n")
            lines[first] = f"{whole[:column]}{self._name}{len(self._hidden)}{whole[len(code) :]}"
            self._hidden.append(code[column:])
        self.text = "".join(lines.values())
        self._numbers = list(lines)

    def filled_in(self, code: str) -> str:
        return re.sub(rf"{self._name}(\d+)", lambda match: self._hidden[int(match[1])], code)

    def line_in_file(self, line: int) -> int:
        return self._numbers[min(line, len(self._numbers)) - 1]

    def _hideable(self, owner: ast.AST) -> Iterator[tuple[int, int, int]]:
        """The first line, the last line and the column of each statement to hide."""
        for node in inner_statements(owner):
            if node in self._whole:
                continue
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            last = node.end_lineno or first
            if node in self._opened or not self._stands_alone(node, first, last):
                yield from self._hideable(node)
            else:
                yield first, last, node.col_offset

    def _stands_alone(self, node: ast.stmt, first: int, last: int) -> bool:
        """Whether `node` has these lines to itself, and owns no other."""
        lines = self._source.lines
        before, start = lines[first - 1][: node.col_offset], lines[first - 1][node.col_offset :]
        after = lines[last - 1].encode()[node.end_col_offset :].decode()
        if before.strip(" \t") or not _NO_CODE.fullmatch(after) or (first > 1 and lines[first - 2].endswith("\\")):
            return False
        if start.startswith("elif") or (first < node.lineno and not start.startswith("@")):
            return False
        # libcst takes the comments and blank lines that are indented below a block for its end.
        while last < len(lines) and (below := _NO_CODE.fullmatch(lines[last])):
            if len(below[1]) > node.col_offset and any(inner_statements(node)):
                return False
            last += 1
        return True


def _enclosed(survey: Survey) -> Iterator[ast.stmt]:
    for node in survey.by_node:
        for edit in survey.on(node, Enclose):
            siblings = inner_statements(survey.source.parents[node])
            yield from (each for each in siblings if edit.node.lineno <= each.lineno <= edit.last.lineno)
