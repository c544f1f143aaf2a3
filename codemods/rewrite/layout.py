"""Blank lines, comments and indentation around statements that come, go or move."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

import libcst as cst

from codemods.rewrite.graft import fits_beside_and

Statement: TypeAlias = cst.SimpleStatementLine | cst.BaseCompoundStatement
BLANK = cst.EmptyLine(indent=False)
_PRAGMA = re.compile(r"#\s*(noqa|type:|pylint:|pyright:|pragma:|isort:)", re.IGNORECASE)


@dataclass(frozen=True)
class Gap:
    """Lines without a statement. Blank lines that meet others are not added up."""

    lines: Sequence[cst.EmptyLine]


Item: TypeAlias = Statement | Gap


def fold(items: Sequence[Item]) -> tuple[list[Statement], list[cst.EmptyLine]]:
    """The statements, each with the gaps before it, and the comments left over at the end."""
    statements: list[Statement] = []
    pending: list[cst.EmptyLine] | None = None
    for item in items:
        lines = list(item.lines if isinstance(item, Gap) else item.leading_lines)
        if pending is not None:
            opens_block = not statements and not any(line.comment for line in pending)
            shared = len(lines) if opens_block else _blanks(pending[::-1])
            lines = pending + lines[min(shared, _blanks(lines)) :]
        if isinstance(item, Gap):
            pending = lines
        else:
            statements.append(item if pending is None else item.with_changes(leading_lines=lines))
            pending = None
    rest = pending or []
    return statements, rest[: len(rest) - _blanks(rest[::-1])]


def _blanks(lines: Sequence[cst.EmptyLine]) -> int:
    return len(list(takewhile(lambda line: not line.comment, lines)))


def comment_line(text: str) -> cst.EmptyLine:
    return cst.EmptyLine(comment=cst.Comment(text))


def insert_before(inserted: Sequence[Item], items: Sequence[Item]) -> list[Item]:
    """`inserted` goes below the blank lines that open `items`, and above the comment that describes them."""
    if not inserted:
        return list(items)
    statements, rest = fold(items)
    if not statements:
        return [*items, *inserted]
    first = statements[0]
    lines = list(first.leading_lines)
    cut = max((index + 1 for index, line in enumerate(lines) if not line.comment), default=0)
    stands_apart = isinstance(first, cst.FunctionDef | cst.ClassDef)
    own = [BLANK] * (_blanks(lines[:cut][::-1]) if stands_apart else 0) + lines[cut:]
    return [Gap(lines[:cut]), *inserted, first.with_changes(leading_lines=own), *statements[1:], Gap(rest)]


def enclosed(header: cst.BaseCompoundStatement, items: Sequence[Item], indent: str) -> list[Item]:
    statements, rest = fold(items)
    if not statements:
        return list(items)
    if len(statements) == 1 and (joined := _with_both_tests(header, statements[0])):
        return [joined, Gap(rest)]
    above = statements[0].leading_lines
    statements[0] = statements[0].with_changes(leading_lines=())
    block = cst.IndentedBlock(statements).visit(_Shift(indent, ""))
    return [header.with_changes(body=block, leading_lines=above), Gap(rest)]


def _with_both_tests(outer: Statement, inner: Statement) -> cst.If | None:
    """One `if` for two, whose block keeps its indentation."""
    if not isinstance(outer, cst.If) or not isinstance(inner, cst.If) or inner.orelse:
        return None
    if not all(map(fits_beside_and, (outer.test, inner.test))):
        return None
    return inner.with_changes(test=cst.BooleanOperation(outer.test, cst.And(), inner.test))


def lifted(block: cst.IndentedBlock, indent: str) -> list[Item]:
    """The statements of `block`, one level further out."""
    block = cst.ensure_type(block.visit(_Shift("", block.indent or indent)), cst.IndentedBlock)
    return [*statements_of(block), Gap(block.footer)]


def statements_of(block: cst.IndentedBlock | cst.Module) -> list[Statement]:
    return [line for line in block.body if isinstance(line, Statement)]


class _Shift(cst.CSTTransformer):
    """libcst indents moved code by itself, but for these two cases."""

    def __init__(self, added: str, removed: str) -> None:
        self._added, self._removed = added, removed

    def leave_EmptyLine(self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine) -> cst.EmptyLine:
        return updated_node if updated_node.comment else BLANK.with_changes(newline=updated_node.newline)

    def leave_SimpleWhitespace(
        self, original_node: cst.SimpleWhitespace, updated_node: cst.SimpleWhitespace
    ) -> cst.SimpleWhitespace:
        if "\\" not in updated_node.value:
            return updated_node
        return cst.SimpleWhitespace(
            re.sub(rf"(\\(?:\r\n?|\n)){self._removed}", rf"\1{self._added}", updated_node.value)
        )


def with_comments_of(original: Statement, items: Sequence[Item]) -> list[Item]:
    """`items` replace `original`: put the comments that they lack above them."""
    had = _comments([original])
    lost = had and had - _comments(items)
    lines = [comment_line(text) for text in lost.elements() if not _PRAGMA.match(text)]
    return below_comments(lines, items)


def below_comments(lines: Sequence[cst.EmptyLine], items: Sequence[Item]) -> list[Item]:
    if not lines:
        return list(items)
    statements, rest = fold(items)
    if not statements:
        return [*items, Gap(lines)]
    first = statements[0]
    return [first.with_changes(leading_lines=[*first.leading_lines, *lines]), *statements[1:], Gap(rest)]


def _comments(items: Sequence[Item]) -> Counter[str]:
    finder = _CommentFinder()
    for item in items:
        for node in item.lines if isinstance(item, Gap) else [item]:
            node.visit(finder)
    return finder.found


class _CommentFinder(cst.CSTVisitor):
    def __init__(self) -> None:
        self.found: Counter[str] = Counter()

    def visit_Comment(self, node: cst.Comment) -> None:
        self.found[node.value] += 1


def one_per_line(line: cst.SimpleStatementLine) -> list[cst.SimpleStatementLine]:
    """Split a line at its semicolons."""
    if len(line.body) == 1:
        return [line]
    lines = [cst.SimpleStatementLine([small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]) for small in line.body]
    lines[0] = lines[0].with_changes(leading_lines=line.leading_lines)
    lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
    return lines


def indented(suite: cst.BaseSuite) -> cst.IndentedBlock:
    if isinstance(suite, cst.SimpleStatementSuite):
        return cst.IndentedBlock([cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)])
    return cst.ensure_type(suite, cst.IndentedBlock)
