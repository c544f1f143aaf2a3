"""Puts runs of statements under the headers that `Enclose` edits ask for."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import libcst as cst

from codemods import edits as e
from codemods.rewrite import EditError, layout
from codemods.rewrite.expressions import Expressions
from codemods.rewrite.layout import Item
from codemods.rewrite.survey import Survey, meaning


@dataclass(frozen=True)
class Span:
    first: int
    last: int
    edit: e.Enclose


@dataclass
class Piece:
    """One statement, or one enclosure, with what is inserted around it."""

    items: list[Item]
    before: list[Item] = field(default_factory=list)
    after: list[Item] = field(default_factory=list)
    enclose: e.Enclose | None = None


class Enclosures:
    def __init__(self, survey: Survey, expressions: Expressions, indent: str) -> None:
        self._survey, self._expressions, self._indent = survey, expressions, indent

    def around(self, pieces: list[Piece], spans: list[Span]) -> list[Item]:
        """`pieces` has one entry for each statement of a block."""
        return self._flattened(self._nested(pieces, 0, spans))

    def spans(self, nodes: Sequence[ast.stmt]) -> list[Span]:
        """Outermost first. Overlapping spans with one header are joined."""
        spans: list[Span] = []
        for first, node in enumerate(nodes):
            for edit in self._survey.on(node, e.Enclose):
                if edit.last not in nodes[first:]:
                    raise EditError.at(self._survey.source, node, f"`{edit.header}` does not end in the same block")
                last = nodes.index(edit.last)
                for index, other in enumerate(spans):
                    if other.last >= first and meaning(other.edit) == meaning(edit):
                        spans[index] = replace(other, last=max(last, other.last))
                        break
                else:
                    spans.append(Span(first, last, edit))
        return sorted(reversed(spans), key=lambda span: (span.first, -span.last))

    def _nested(self, pieces: list[Piece], offset: int, spans: list[Span]) -> list[Piece]:
        """Fold `pieces`, of which the first is statement `offset`, into their outermost spans."""
        result: list[Piece] = []
        position = offset
        while spans:
            outer = spans[0]
            inner = [span for span in spans[1:] if span.first <= outer.last]
            spans = spans[1 + len(inner) :]
            for span in inner:
                if span.last > outer.last:
                    problem = f"`{span.edit.header}` and `{outer.edit.header}` overlap"
                    raise EditError.at(self._survey.source, span.edit.node, problem)
            result += pieces[position - offset : outer.first - offset]
            members = pieces[outer.first - offset : outer.last + 1 - offset]
            piece = Piece([], members[0].before, members[-1].after, outer.edit)
            members[0].before, members[-1].after = [], []
            piece.items = self._flattened(self._nested(members, outer.first, inner))
            if result and _continues(result[-1], piece):
                result[-1].items += piece.items
                result[-1].after = piece.after
            else:
                result.append(piece)
            position = outer.last + 1
        return result + pieces[position - offset :]

    def _flattened(self, pieces: list[Piece]) -> list[Item]:
        flat: list[Item] = []
        for piece in pieces:
            items = piece.items
            if piece.enclose and layout.fold(items)[0]:
                header = self._expressions.parse(piece.enclose, piece.enclose.header + " pass").body[0]
                assert isinstance(header, cst.BaseCompoundStatement)
                items = layout.enclosed(header, items, self._indent)
            flat += [*layout.insert_before(piece.before, items), *piece.after]
        return flat


def _continues(previous: Piece, piece: Piece) -> bool:
    if not (previous.enclose and piece.enclose) or previous.after or piece.before:
        return False
    return meaning(previous.enclose) == meaning(piece.enclose)
