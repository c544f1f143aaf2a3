"""Works out, before anything is rewritten, which nodes and which edits reach the new file."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

from codemods import edits as e
from codemods.rewrite import EditError
from codemods.rewrite.placeholders import fill, placeholders
from codemods.source import Source

CodeEdit: TypeAlias = (
    e.Replace | e.SetArgument | e.Insert | e.ReplaceStatement | e.Enclose | e.AddParameter | e.Decorate
)
NodeEdit: TypeAlias = CodeEdit | e.DropArgument | e.KeepBlock | e.DropImport | e.Comment
_Kind = TypeVar("_Kind", bound=NodeEdit)
_Substitute = TypeVar("_Substitute", e.Replace, e.SetArgument, e.ReplaceStatement)


def code_of(edit: CodeEdit) -> str:
    return edit.header if isinstance(edit, e.Enclose) else edit.code


def uses_it(edit: CodeEdit) -> bool:
    return "$it" in placeholders(code_of(edit))


def meaning(edit: CodeEdit) -> str:
    """Equal for edits whose code reads the same, wherever their parts were taken from."""
    parts = {f"${name}": ast.dump(node) for name, node in edit.parts}
    return fill(code_of(edit), lambda placeholder: parts.get(placeholder, placeholder))


def existing_argument(edit: e.SetArgument) -> ast.expr | None:
    call, position = edit.node, edit.position
    if position is not None and position < len(call.args):
        if any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1]):
            raise EditError.at(edit.source, call, f"`*` hides which argument is `{edit.name}`")
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == edit.name), None)


def kept_fields(node: ast.AST, block: str) -> tuple[str, ...]:
    return ("body", "orelse", "finalbody") if isinstance(node, ast.Try) and block == "body" else (block,)


class Survey:
    def __init__(self, source: Source, edits: Sequence[e.Edit]) -> None:
        self.source = source
        self.by_node: dict[ast.AST, list[NodeEdit]] = defaultdict(list)
        for edit in dict.fromkeys(edits):
            if not isinstance(edit, e.Respell):
                self.add(edit)
        self.parts = [part for here in self.by_node.values() for edit in here for _, part in edit.parts]
        self._lost: set[ast.AST] = set()
        self._written: set[CodeEdit] = set()
        self._walk()
        # The edits whose code is in the new file.
        self.written = [
            edit
            for edits_here in self.by_node.values()
            for edit in edits_here
            if isinstance(edit, CodeEdit) and edit in self._written
        ]

    def add(self, edit: NodeEdit) -> None:
        for node in (edit.node, *(part for _, part in edit.parts)):
            if node not in self.source.parents:
                raise EditError.at(self.source, node, f"{type(edit).__name__} names a node that is not in this file")
        if isinstance(edit, e.Replace):
            itself = {f"${name}" for name, part in edit.parts if part is edit.node}
            edit = replace(edit, code=fill(edit.code, lambda name: "$it" if name in itself else name))
        if isinstance(edit, e.DropImport) and edit.alias not in edit.node.names:
            raise EditError.at(self.source, edit.node, f"`{edit.alias.name}` is not imported here")
        self.by_node[edit.node].append(edit)

    def on(self, node: ast.AST, kind: type[_Kind]) -> list[_Kind]:
        return [edit for edit in self.by_node.get(node, ()) if isinstance(edit, kind)]

    def keeps(self, node: ast.AST) -> bool:
        return node not in self._lost

    def with_ancestors(self, nodes: Iterable[ast.AST]) -> set[ast.AST]:
        found: set[ast.AST] = set()
        for node in nodes:
            above: ast.AST | None = node
            while above and above not in found:
                found.add(above)
                above = self.source.parents.get(above)
        return found

    def nested(self, edits: list[_Substitute]) -> list[_Substitute]:
        """Substitutes for one node, innermost first."""
        distinct = list({meaning(edit): edit for edit in edits}.values())
        cores = [edit for edit in distinct if not uses_it(edit)]
        if len(cores) > 1:
            raise EditError.at(self.source, cores[0].node, f"`{cores[0].code}` conflicts with `{cores[1].code}`")
        return cores + [edit for edit in distinct if uses_it(edit)]

    def kept_block(self, node: ast.AST) -> str | None:
        blocks = {edit.block for edit in self.on(node, e.KeepBlock)}
        if len(blocks) > 1:
            raise EditError.at(self.source, node, "one edit keeps the body and another the `else`")
        if blocks and not hasattr(node, next(iter(blocks))):
            raise EditError.at(self.source, node, "this statement has no such block to keep")
        return blocks.pop() if blocks else None

    def _walk(self) -> None:
        """Goes only where the edits are: any other subtree stays or goes whole."""
        opened = self.with_ancestors([*self.by_node, *self.parts])
        pending: list[ast.AST] = [self.source.tree]
        reached: set[ast.AST] = set()
        while pending:
            node = pending.pop()
            if node in reached:
                continue
            reached.add(node)
            if node in self.by_node:
                pending += self._through_edits(node)
            elif node in opened:
                pending += ast.iter_child_nodes(node)
        self._lost |= opened - reached
        for child in {child for node in opened for child in ast.iter_child_nodes(node)} - opened - reached:
            self._lost.update(ast.walk(child))

    def _through_edits(self, node: ast.AST) -> Iterator[ast.AST]:
        substitutes: list[CodeEdit] = [*self.on(node, e.Replace), *self.on(node, e.ReplaceStatement)]
        removed = any(not code_of(edit).strip() for edit in substitutes)
        enclosures = [edit for edit in self.on(node, e.Enclose) if not (removed and edit.last is node)]
        in_header: list[CodeEdit] = [*self.on(node, e.AddParameter), *self.on(node, e.Decorate)]
        for edit in (*substitutes, *enclosures, *self.on(node, e.Insert), *in_header):
            yield from self._write(edit)
        if not all(map(uses_it, substitutes)):
            if self.kept_block(node):
                raise EditError.at(self.source, node, "one edit replaces this statement and another keeps its block")
            self._lost.add(node)
            return
        if block := self.kept_block(node):
            self._lost.add(node)
            for name in kept_fields(node, block):
                yield from getattr(node, name)
            return
        gone: set[ast.AST | None] = {edit.argument for edit in self.on(node, e.DropArgument)}
        gone |= {edit.alias for edit in self.on(node, e.DropImport)}
        for setting in self.on(node, e.SetArgument):
            yield from self._write(setting)
            old = existing_argument(setting)
            if not uses_it(setting):
                gone.add(old)
            elif old and old in {edit.argument for edit in self.on(node, e.DropArgument)}:
                yield old
        for child in ast.iter_child_nodes(node):
            if (child.value if isinstance(child, ast.keyword) else child) not in gone:
                yield child

    def _write(self, edit: CodeEdit) -> list[ast.expr]:
        self._written.add(edit)
        used = placeholders(code_of(edit))
        return [part for name, part in edit.parts if f"${name}" in used]
