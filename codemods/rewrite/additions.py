"""Spells the `@` and `%` placeholders of a file's edits, and writes the imports and helpers that they need."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from codemods.edits import Insert
from codemods.helpers import Helper, catalogue, closure, recognise
from codemods.rewrite import EditError
from codemods.rewrite.expressions import Style
from codemods.rewrite.imports import Imports, Site
from codemods.rewrite.layout import BLANK, Gap, Item, statements_of
from codemods.rewrite.placeholders import placeholders
from codemods.rewrite.scopes import Outside
from codemods.rewrite.survey import CodeEdit, Survey, code_of

OLD_AMP, NEW_AMP = "torch.cuda.amp", "torch.amp"  # `names` may map one to the other, for helpers


class Additions:
    def __init__(self, survey: Survey, style: Style, names: Mapping[str, str], outside: Outside) -> None:
        self._survey, self._style, self._names = survey, style, names
        self._body = survey.source.tree.body
        self._slots = {node: index for index, node in enumerate(self._body)}
        self.imports = Imports(survey, outside)
        self._present = dict(self._helpers_in_file())
        self._wanted: dict[str, int] = {}  # with the slot of the first use
        self._helper_code: dict[int, list[Item]] = defaultdict(list)
        self.spellings: dict[tuple[ast.AST, str], str] = {
            (edit.node, placeholder): self._spell(placeholder, self._site(edit))
            for edit in survey.written
            for placeholder in placeholders(f"{code_of(edit)} {getattr(edit, 'name', '')}")
            if placeholder[0] != "$"
        }

    def provide_helpers(self, module: str | None) -> None:
        """Import the helpers that the edits use from `module`, or with None define them."""
        if not self._wanted:
            return
        first_use = min(self._wanted.values())
        slot = self.imports.leading(first_use)
        if module is None:
            self.define(self._wanted, slot)
        elif statement := self.imports.from_import(module, first_use):
            for helper in self._wanted:
                self.imports.extend(statement, self._name(helper))
        else:
            self._helper_code[slot] += self._import_helpers(module, slot)

    def define(self, helpers: Collection[str], slot: int) -> None:
        line = (self._body[slot - 1].end_lineno or 0) if slot else 0
        site = Site(self._body[0] if self._body else self._survey.source.tree, line, slot)
        missing = [helper for helper in helpers if helper not in self._present]
        for helper in closure(missing):
            if helper not in self._present:
                definition = statements_of(self._style.parse(self._adapted(catalogue()[helper], site)))
                self._helper_code[slot] += [Gap([BLANK] * 2), *definition, Gap([BLANK] * 2)]

    def top_level(self) -> dict[int, list[Item]]:
        """The new code, by the number of the file's top-level statements that precede it."""
        added: dict[int, list[Item]] = defaultdict(list)
        previous_group: dict[int, bool] = {}
        for new in sorted(self.imports.new, key=lambda new: (not _is_standard(new.module), new)):
            slot = self.imports.slot_for(new, self.imports.new[new])
            if previous_group.setdefault(slot, _is_standard(new.module)) != _is_standard(new.module):
                previous_group[slot] = False
                added[slot].append(Gap([BLANK]))
            added[slot] += statements_of(self._style.parse(new.code))
        for slot, ends_standard in previous_group.items():
            if ends_standard and self.imports.starts_a_group(slot):
                added[slot].append(Gap([BLANK]))
        for slot, items in self._helper_code.items():
            added[slot] += items
        if 0 in added and isinstance(added[0][0], Gap):
            del added[0][0]
        if 0 in added and self._body and not isinstance(self._body[0], ast.Import | ast.ImportFrom):
            added[0].append(Gap([BLANK] * (2 if isinstance(self._body[0], ast.FunctionDef | ast.ClassDef) else 1)))
        return added

    def _import_helpers(self, module: str, slot: int) -> list[Item]:
        names = sorted(map(self._name, self._wanted))
        code = f"from {module} import {', '.join(names)}"
        if len(code) > 100:
            code = f"from {module} import (\n" + "".join(f"    {name},\n" for name in names) + ")"
        above = ast.unparse(self._body[slot - 1]).split()[1:2] if slot else []
        ends_libraries = any(_is_standard(name) or name.startswith(("torch", "numpy")) for name in above)
        return [*([Gap([BLANK])] if ends_libraries else []), *statements_of(self._style.parse(code))]

    def _helpers_in_file(self) -> Iterator[tuple[str, str]]:
        by_name = {self._names.get(helper, helper): helper for helper in catalogue()}
        for node in self._body:
            if not self._survey.keeps(node):
                continue
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (helper := recognise(node)):
                yield helper, node.name
            elif isinstance(node, ast.ImportFrom) and not _is_standard(node.module or "."):
                for alias in node.names:
                    if alias.name in by_name and self._survey.keeps(alias):
                        yield by_name[alias.name], alias.asname or alias.name

    def _site(self, edit: CodeEdit) -> Site:
        top: ast.AST = edit.node
        while top not in self._slots:
            top = self._survey.source.parents[top]
        assert isinstance(top, ast.stmt)
        if isinstance(edit, Insert) and edit.after:
            return Site(edit.node, edit.node.end_lineno or 0, self._slots[top] + (top is edit.node))
        return Site(edit.node, edit.node.lineno - 1, self._slots[top])

    def _name(self, helper: str) -> str:
        return self._present.get(helper) or self._names.get(helper, helper)

    def _spell(self, placeholder: str, site: Site) -> str:
        name = placeholder[1:]
        if placeholder[0] == "%":
            return self._names.get(name, name)
        helper, dot, attribute = name.partition(".")
        if helper in catalogue():
            if helper not in self._present:
                self._wanted[helper] = min(site.slot, self._wanted.get(helper, site.slot))
            self.imports.scopes.read_after.add(self._name(helper))
            return self._name(helper) + dot + attribute
        if not dot and name != "torch" and not _is_standard(name):
            raise EditError.at(self._survey.source, site.node, f"there is no helper `{name}`")
        return self.imports.spell(name, site)

    def _adapted(self, helper: Helper, site: Site) -> str:
        """The helper's code, with its global names as this file spells them."""
        code = helper.code
        if OLD_AMP in self._names:
            code = re.sub(rf"{OLD_AMP}\.(\w+)\(", rf'{NEW_AMP}.\1("cuda", ', code)
        tree = ast.parse(code)
        local = {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
        local |= {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        lines = code.split("\n")
        for node in sorted(_dotted_names(tree), key=lambda node: (node.lineno, node.col_offset), reverse=True):
            root, dot, rest = ast.unparse(node).partition(".")
            if root in local:
                continue
            if root in catalogue():
                spelling = self._name(root) + dot + rest
            elif root in helper.imports:
                spelling = self.imports.spell(helper.imports[root] + dot + rest, site)
            elif hasattr(builtins, root) and self._survey.source.tree in self.imports.scopes.bindings.get(root, {}):
                spelling = self.imports.spell(f"builtins.{root}{dot}{rest}", site)
            else:
                continue
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = line[: node.col_offset] + spelling + line[node.end_col_offset :]
        code = "\n".join(lines)
        for keyword in ("def", "class"):
            code = code.replace(f"{keyword} {helper.name}", f"{keyword} {self._name(helper.name)}", 1)
        return code


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _dotted_names(node: ast.AST) -> Iterator[ast.expr]:
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    if isinstance(root, ast.Name) and isinstance(node, ast.expr):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)
