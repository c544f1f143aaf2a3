"""Rewrites expressions, and turns the code of edits into libcst nodes."""

from __future__ import annotations

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import libcst as cst

from codemods import edits as e
from codemods.rewrite import EditError
from codemods.rewrite.commas import with_arguments
from codemods.rewrite.graft import graft, graft_names, text_of, without_parentheses
from codemods.rewrite.locate import Locator
from codemods.rewrite.placeholders import fill, placeholders, requote
from codemods.rewrite.survey import CodeEdit, Survey, code_of, existing_argument, uses_it

_Node = TypeVar("_Node", bound=cst.CSTNode)
HOLE = "_ddpmigrate_hole_"


@dataclass(frozen=True)
class Style:
    indent: str
    newline: str
    quote: str

    def parse(self, code: str) -> cst.Module:
        """`code` is indented by four spaces."""
        code = requote(textwrap.dedent(code).strip("\n") + "\n", self.quote)
        code = re.sub(r"(?m)^(?: {4})+", lambda match: self.indent * (len(match[0]) // 4), code)
        return cst.parse_module(code.replace("\n", self.newline))


class Expressions:
    def __init__(
        self, survey: Survey, locator: Locator, style: Style, spellings: Mapping[tuple[ast.AST, str], str]
    ) -> None:
        """`spellings` has the text of each `@` and `%` placeholder, by the node of its edit."""
        self._survey, self._locator, self._style, self._spellings = survey, locator, style, spellings
        self._source = survey.source
        self._done: dict[ast.expr, cst.BaseExpression | None] = {}
        self._touched = survey.with_ancestors(survey.by_node)
        for node in survey.by_node:
            if survey.keeps(node) or survey.on(node, e.Replace):
                locator.find(node)

    def with_operands(self, node: ast.AST, twin: _Node, skipped: frozenset[ast.expr] = frozenset()) -> _Node:
        """`twin` with the edits made below `node`, outside its blocks. The same object if there are none."""
        swaps = {
            self._locator.find(operand): self.rewritten(operand)
            for operand in self._locator.operands(node)
            if operand in self._touched and operand not in skipped
        }
        return graft(twin, swaps) if swaps else twin

    def rewritten(self, node: ast.expr) -> cst.BaseExpression:
        if isinstance(node, ast.Starred):
            return cst.StarredElement(self.rewritten(node.value))
        if node not in self._done:
            self._done[node] = None
            self._done[node] = self._substituted(self._survey.nested(self._survey.on(node, e.Replace)), node, self._own)
        done = self._done[node]
        if done is None:
            raise EditError.at(self._source, node, "two edits each use the other's result")
        return done

    def parse(self, edit: CodeEdit, code: str, it: cst.BaseExpression | None = None) -> cst.Module:
        """`code` with its placeholders filled. Without `it`, `$it` is left as the name `HOLE + "it"`."""
        values = {HOLE + "it": without_parentheses(it)} if it else {}
        parts = {f"${name}": part for name, part in edit.parts}
        for name in placeholders(code):
            if name in parts:
                values[HOLE + name[1:]] = without_parentheses(self.rewritten(parts[name]))
            elif name.startswith("$") and name != "$it":
                raise EditError.at(self._source, edit.node, f"`{code_of(edit)}` has no part `{name}`")
        text = fill(code, lambda name: HOLE + name[1:] if name[0] == "$" else self._spellings[edit.node, name])
        try:
            return graft_names(self._style_at(edit.node).parse(text), values)
        except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
            raise EditError.at(self._source, edit.node, f"`{code_of(edit)}` is not valid here") from error

    def _keyword(self, edit: e.SetArgument) -> str:
        return fill(edit.name, lambda name: self._spellings[edit.node, name])

    def _style_at(self, node: ast.AST) -> Style:
        """Before Python 3.12 a field of an f-string cannot hold the string's own quote."""
        while isinstance(node := self._source.parents[node], ast.expr | ast.keyword | ast.comprehension):
            if isinstance(node, ast.JoinedStr) and not isinstance(self._source.parents[node], ast.FormattedValue):
                closing = text_of(self._locator.find(node)).rstrip(") \t\r\n")[-1]
                return Style(self._style.indent, self._style.newline, "'" if closing == '"' else '"')
        return self._style

    def _substituted(
        self,
        edits: list[e.Replace] | list[e.SetArgument],
        node: ast.expr | None,
        original: Callable[[ast.expr], cst.BaseExpression],
    ) -> cst.BaseExpression:
        value = original(node) if node and all(map(uses_it, edits)) else None
        for edit in edits:
            if value is None and uses_it(edit):
                raise EditError.at(self._source, edit.node, f"`{edit.code}` needs an argument that is not there")
            match self.parse(edit, edit.code, value).body:
                case [cst.SimpleStatementLine(body=[cst.Expr(value=new)])]:
                    value = new
                case _:
                    raise EditError.at(self._source, edit.node, f"`{edit.code}` is not an expression")
        assert value is not None
        return value

    def _own(self, node: ast.expr) -> cst.BaseExpression:
        twin = self._locator.find(node)
        assert isinstance(twin, cst.BaseExpression)
        if node not in self._touched:
            return twin
        if isinstance(node, ast.Call) and isinstance(twin, cst.Call):
            return self._call(node, twin)
        return self.with_operands(node, twin)

    def _call(self, node: ast.Call, twin: cst.Call) -> cst.Call:
        dropped = {edit.argument for edit in self._survey.on(node, e.DropArgument)}
        values = sorted([*node.args, *(k.value for k in node.keywords)], key=lambda v: (v.lineno, v.col_offset))
        if not dropped <= set(values):
            raise EditError.at(self._source, node, "the argument to drop is not one of this call's")
        settings: dict[ast.expr | str, list[e.SetArgument]] = defaultdict(list)
        for edit in self._survey.on(node, e.SetArgument):
            settings[existing_argument(edit) or edit.name].append(edit)
        call = self.with_operands(node, twin, frozenset(dropped | {k for k in settings if isinstance(k, ast.expr)}))
        added = []
        for key, edits in settings.items():
            old = None if isinstance(key, str) else key
            value = self._substituted(self._survey.nested(edits), old, self.rewritten)
            if old is None or old in dropped:
                holder = cst.Arg(cst.Name(HOLE))
                added.append((self._keyword(edits[0]), graft_names(holder, {HOLE: value}).value))
            else:
                call = graft(call, {call.args[values.index(old)].value: value})
        return with_arguments(call, [values.index(value) for value in dropped], added) if dropped or added else call
