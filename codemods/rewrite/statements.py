"""Rewrites statements and blocks. Those with no edit inside are not visited."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence

import libcst as cst

from codemods import edits as e
from codemods.rewrite import EditError, layout
from codemods.rewrite.commas import with_aliases, with_parameter
from codemods.rewrite.enclosures import Enclosures, Piece
from codemods.rewrite.expressions import HOLE, Expressions
from codemods.rewrite.graft import text_of
from codemods.rewrite.layout import Gap, Item, Statement
from codemods.rewrite.survey import Survey, kept_fields, uses_it


class Statements:
    def __init__(
        self,
        survey: Survey,
        expressions: Expressions,
        indent: str,
        extended: Mapping[ast.stmt, Sequence[str]],
    ) -> None:
        """`extended` has the names to add to `from` imports."""
        self._survey, self._expressions = survey, expressions
        self._indent, self._extended = indent, extended
        self._enclosures = Enclosures(survey, expressions, indent)
        self._touched = survey.with_ancestors([*survey.by_node, *extended])

    def module(self, module: cst.Module, added: Mapping[int, Sequence[Item]]) -> cst.Module:
        """`added` has new top-level code, by the number of the file's statements that precede it."""
        items = self._block(self._survey.source.tree.body, layout.statements_of(module), added)
        statements, rest = layout.fold(items)
        return module.with_changes(body=statements, footer=[*rest, *module.footer])

    def _block(
        self, nodes: Sequence[ast.stmt], lines: Sequence[Statement], added: Mapping[int, Sequence[Item]]
    ) -> list[Item]:
        spans = self._enclosures.spans(nodes)
        edges = {nodes[span.last] for span in spans} | {nodes[index - 1] for index in added if index}
        pieces: list[Piece] = []
        for line in lines:
            count = len(line.body) if isinstance(line, cst.SimpleStatementLine) else 1
            here = nodes[len(pieces) : len(pieces) + count]
            if not isinstance(line, cst.SimpleStatementLine) or count == 1:
                pieces.append(self._piece(here[0], line))
            elif any(node in edges or self._is_edited(node) for node in here):
                pieces += map(self._piece, here, layout.one_per_line(line))
            else:
                pieces += [Piece(self._simple(here, line)), *(Piece([]) for _ in here[1:])]
        for index, items in added.items():
            if index:
                pieces[index - 1].after[:0] = items
        return [*added.get(0, ()), *self._enclosures.around(pieces, spans)]

    def _is_edited(self, node: ast.stmt) -> bool:
        return node in self._survey.by_node or node in self._extended

    def _piece(self, node: ast.stmt, line: Statement) -> Piece:
        if node not in self._touched:
            return Piece([line])
        piece = Piece(self._substituted(node, line))
        present = {empty.comment.value for empty in line.leading_lines if empty.comment}
        comments = [f"# {' '.join(edit.text.splitlines())}" for edit in self._survey.on(node, e.Comment)]
        piece.items = layout.below_comments([layout.comment_line(c) for c in comments if c not in present], piece.items)
        for edit in sorted(self._survey.on(node, e.Insert), key=lambda edit: edit.order):
            side = piece.after if edit.after or self._is_docstring(node) else piece.before
            side += self._code(edit, self._own(node, line) if uses_it(edit) else [])
        return piece

    def _is_docstring(self, node: ast.stmt) -> bool:
        owner = self._survey.source.parents[node]
        return (
            isinstance(owner, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            and owner.body[0] is node
            and ast.get_docstring(owner, clean=False) is not None
        )

    def _substituted(self, node: ast.stmt, line: Statement) -> list[Item]:
        edits = self._survey.nested(self._survey.on(node, e.ReplaceStatement))
        if not edits:
            return self._own(node, line)
        bare = line.with_changes(leading_lines=())
        items = self._own(node, bare) if uses_it(edits[0]) else []
        for edit in edits:
            items = self._code(edit, items)
        if isinstance(line, cst.SimpleStatementLine) and not uses_it(edits[0]):
            for index, item in enumerate(items):
                if isinstance(item, cst.SimpleStatementLine) and not item.trailing_whitespace.comment:
                    items[index] = item.with_changes(trailing_whitespace=line.trailing_whitespace)
                    break
        return layout.with_comments_of(line, [Gap(line.leading_lines), *items])

    def _code(self, edit: e.Insert | e.ReplaceStatement, it: list[Item]) -> list[Item]:
        if not edit.code.strip():
            return []
        module = self._expressions.parse(edit, edit.code)
        if uses_it(edit):
            module = module.visit(_FillStatement(layout.fold(it)[0]))
            if HOLE in module.code:
                raise EditError.at(self._survey.source, edit.node, "`$it` is a statement here, and needs its own line")
        statements = layout.statements_of(module)
        if statements and module.header:
            statements[0] = statements[0].with_changes(leading_lines=module.header)
        rest = module.footer if statements else module.header
        return [*statements, Gap(rest)] if rest else [*statements]

    def _own(self, node: ast.stmt, line: Statement) -> list[Item]:
        if isinstance(line, cst.SimpleStatementLine):
            return self._simple([node], line)
        if block := self._survey.kept_block(node):
            fields = kept_fields(node, block)
            kept = [item for name in fields for item in self._kept(getattr(node, name), getattr(line, name, None))]
            return layout.with_comments_of(line, [Gap(line.leading_lines), *kept])
        header = self._expressions.with_operands(node, line)
        for edit in self._survey.on(node, e.AddParameter):
            name = self._expressions.parse(edit, edit.code).code.strip()
            header = with_parameter(cst.ensure_type(header, cst.FunctionDef), name)
        for decoration in self._survey.on(node, e.Decorate):
            decorator = cst.Decorator(cst.parse_expression(self._expressions.parse(decoration, decoration.code).code))
            header = header.with_changes(decorators=[*cst.ensure_type(header, cst.FunctionDef).decorators, decorator])
        new = header.with_changes(**dict(self._blocks(node, header)))
        lost_else = getattr(line, "orelse", None) is not None and getattr(new, "orelse", None) is None
        may_lose = lost_else or (header is not line and self._may_have_comment(node, _end_of_header(node)))
        return layout.with_comments_of(line, [new]) if may_lose else [new]

    def _may_have_comment(self, first: ast.stmt, last_line: int | None) -> bool:
        """A look at the text is far quicker than a walk through libcst's tree."""
        return any("#" in each for each in self._survey.source.lines[first.lineno - 1 : last_line])

    def _kept(self, nodes: list[ast.stmt], clause: cst.CSTNode | None) -> list[Item]:
        if clause is None:
            return []
        if isinstance(clause, cst.If):
            return self._block(nodes, [clause], {})
        suite = clause.body if isinstance(clause, cst.Else | cst.Finally) else clause
        assert isinstance(suite, cst.BaseSuite)
        block = layout.indented(suite)
        statements, rest = layout.fold(self._block(nodes, layout.statements_of(block), {}))
        return layout.lifted(block.with_changes(body=statements, footer=[*rest, *block.footer]), self._indent)

    def _simple(self, nodes: Sequence[ast.stmt], line: cst.SimpleStatementLine) -> list[Item]:
        if not any(node in self._touched for node in nodes):
            return [line]
        body = [small for small in map(self._small, nodes, line.body) if small]
        items: list[Item] = [line.with_changes(body=body) if body else Gap(line.leading_lines)]
        return layout.with_comments_of(line, items) if self._may_have_comment(nodes[0], nodes[-1].end_lineno) else items

    def _small(self, node: ast.stmt, small: cst.BaseSmallStatement) -> cst.BaseSmallStatement | None:
        if isinstance(node, ast.Import | ast.ImportFrom) and isinstance(small, cst.Import | cst.ImportFrom):
            dropped = {node.names.index(edit.alias) for edit in self._survey.on(node, e.DropImport)}
            added = self._extended.get(node, ())
            return with_aliases(small, dropped, added) if dropped or added else small
        return self._expressions.with_operands(node, small)

    def _blocks(self, node: ast.AST, twin: cst.CSTNode) -> Iterator[tuple[str, object]]:
        """The new value of each field of `twin` that holds statements."""
        if hasattr(node, "body"):
            yield "body", self._suite(node.body, twin.body)  # type: ignore[attr-defined]
        for name in ("handlers", "cases"):
            if hasattr(node, name):
                clauses = zip(getattr(node, name), getattr(twin, name), strict=True)
                yield name, [clause.with_changes(body=self._suite(n.body, clause.body)) for n, clause in clauses]
        if final := getattr(twin, "finalbody", None):
            yield "finalbody", final.with_changes(body=self._suite(getattr(node, "finalbody", []), final.body))
        if orelse := getattr(twin, "orelse", None):
            yield "orelse", self._else(getattr(node, "orelse", []), orelse)

    def _else(self, nodes: list[ast.stmt], clause: cst.If | cst.Else) -> cst.If | cst.Else | None:
        if isinstance(clause, cst.Else):
            suite = self._suite(nodes, clause.body)
            return clause.with_changes(body=suite) if suite.body else None
        statements, rest = layout.fold(self._block(nodes, [clause], {}))
        if len(statements) == 1 and isinstance(statements[0], cst.If) and not rest:
            return statements[0]
        return cst.Else(cst.IndentedBlock(statements, footer=rest)) if statements else None

    def _suite(self, nodes: list[ast.stmt], suite: cst.BaseSuite) -> cst.BaseSuite:
        """libcst writes `pass` for a block that is left empty."""
        if not any(node in self._touched for node in nodes):
            return suite
        block = layout.indented(suite)
        statements, rest = layout.fold(self._block(nodes, layout.statements_of(block), {}))
        match suite, statements:
            case cst.SimpleStatementSuite(), [cst.SimpleStatementLine() as line] if not (line.leading_lines or rest):
                return suite.with_changes(body=line.body, trailing_whitespace=line.trailing_whitespace)
        return block.with_changes(body=statements, footer=[*rest, *block.footer])


class _FillStatement(cst.CSTTransformer):
    def __init__(self, statements: list[Statement]) -> None:
        self._statements = statements

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement | cst.FlattenSentinel[cst.BaseStatement]:
        is_hole = text_of(updated_node.body[0]) == HOLE + "it"
        return cst.FlattenSentinel(self._statements) if is_hole else updated_node


def _end_of_header(node: ast.stmt) -> int | None:
    """A line at or after it. Other statements have later headers too, such as `except` and `case`."""
    return node.body[0].lineno if isinstance(node, ast.If | ast.For | ast.While | ast.With) else node.end_lineno
