"""Spells library names, and decides which imports come and go."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from codemods.edits import DropImport
from codemods.rewrite.scopes import Imported, Outside, Scopes
from codemods.rewrite.survey import Survey

_SAME_OBJECT = {
    "torch.utils.data.distributed.DistributedSampler": "torch.utils.data.DistributedSampler",
    "torch.nn.parallel.distributed.DistributedDataParallel": "torch.nn.parallel.DistributedDataParallel",
}
_USUAL_ALIASES = {"torch.distributed": "dist", "numpy": "np"}
_USUALLY_IMPORTED_FROM = ("torch.nn.parallel", "torch.utils.data")


@dataclass(frozen=True)
class Site:
    """Where new code goes: at `node`, below `line`, and below the first `slot` top-level statements."""

    node: ast.AST
    line: int
    slot: int


@dataclass(frozen=True, order=True)
class NewImport:
    is_from: bool
    module: str
    member: str = ""
    alias: str = ""

    @property
    def name(self) -> str:
        return self.alias or self.member or self.module

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.member}" if self.is_from else self.module

    @property
    def code(self) -> str:
        statement = f"from {self.module} import {self.member}" if self.is_from else f"import {self.module}"
        return f"{statement} as {self.alias}" if self.alias else statement


class Imports:
    def __init__(self, survey: Survey, outside: Outside) -> None:
        self._survey, self._tree = survey, survey.source.tree
        self.scopes = Scopes(survey, outside)
        self._removable = survey.source.path.rpartition("/")[2] != "__init__.py"
        self._used: set[str] = set()
        self._displaced: set[Imported] = set()
        self.new: dict[NewImport, int] = {}  # with the slot of the first use
        self.extended: dict[ast.stmt, list[str]] = defaultdict(list)

    def spell(self, dotted: str, site: Site) -> str:
        dotted = _SAME_OBJECT.get(dotted, dotted)
        usual = _usual_import(dotted)
        known = [
            (imported, imported.name + dotted[len(path) :])
            for imported in self.scopes.imports
            if _is_within(dotted, path := _SAME_OBJECT.get(imported.dotted, imported.dotted))
            and imported not in self._displaced
            and self.scopes.reaches(imported, site.node, site.line)
        ]
        known.sort(key=lambda pair: pair[1].count("."))
        for imported, spelling in known[:1]:
            if len(imported.dotted) >= len(usual.dotted) or self._is_habit(spelling, dotted):
                return self._reuse(imported, spelling)
        if spelling_now := self._extend(dotted, site) or self._add(usual, dotted, site):
            return spelling_now
        if known:
            return self._reuse(*known[0])
        root = dotted.partition(".")[0]
        aliases = ("_" * underscores + root if underscores else "" for underscores in count())
        return next(filter(None, (self._add(NewImport(False, root, alias=alias), dotted, site) for alias in aliases)))

    def extend(self, statement: ast.ImportFrom, name: str) -> None:
        if name not in self.extended[statement]:
            self.extended[statement].append(name)

    def from_import(self, module: str, before: int) -> ast.ImportFrom | None:
        """A top-level import from `module` that can take another name."""
        for node in self._tree.body[:before]:
            if (
                isinstance(node, ast.ImportFrom)
                and "." * node.level + (node.module or "") == module
                and node.names[0].name != "*"
                and self._survey.keeps(node)
            ):
                return node
        return None

    def drop_orphans(self) -> None:
        for imported in self.scopes.imports:
            orphan = self._removable and self.scopes.is_orphan(imported) and imported.name not in self._used
            if orphan or imported in self._displaced:
                self._survey.add(DropImport(self._survey.source, imported.statement, imported.alias))

    def slot_for(self, new: NewImport, limit: int) -> int:
        """How many top-level statements come before `new`: at most `limit`."""
        root = new.module.partition(".")[0]
        standard = root in sys.stdlib_module_names
        leading = self.leading(limit)
        heads = [(index, head) for index, node in enumerate(self._tree.body[:limit]) if (head := _head(node))]
        kin = [(index, head) for index, head in heads if head.module.partition(".")[0] == root]
        if standard:
            kin = [(i, h) for i, h in heads if i < leading and h.module.partition(".")[0] in sys.stdlib_module_names]
        if kin:
            earlier = [index for index, head in kin if (head.is_from, head.module) <= (new.is_from, new.module)]
            return earlier[-1] + 1 if earlier else kin[0][0]
        if standard:
            return self._preamble()
        masks = [i + 1 for i, node in enumerate(self._tree.body[:limit]) if _masks_gpus(node)]
        return max([leading, *masks])

    def leading(self, limit: int) -> int:
        """How many of the first `limit` top-level statements make up the file's opening imports."""
        end = self._preamble()
        for index, node in enumerate(self._tree.body[:limit]):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.For | ast.While):
                break
            if _imports_or_sets_path(node) or (index == end and _masks_gpus(node)):
                end = max(end, index + 1)
        return end

    def starts_a_group(self, slot: int) -> bool:
        """Whether standard imports at `slot` are the first of a file that sets its kinds of import apart."""
        opening = self._tree.body[slot : self.leading(len(self._tree.body))]
        head = _head(opening[0]) if opening and slot == self._preamble() else None
        lines = self._survey.source.lines[opening[0].lineno : opening[-1].lineno] if head else []
        return head is not None and head.module.partition(".")[0] not in sys.stdlib_module_names and "" in lines

    def _preamble(self) -> int:
        futures = [i + 1 for i, n in enumerate(self._tree.body) if getattr(n, "module", None) == "__future__"]
        return max([int(ast.get_docstring(self._tree, clean=False) is not None), *futures])

    def _is_habit(self, spelling: str, dotted: str) -> bool:
        """Whether the file already writes out the module that `spelling` goes through."""
        usual = _usual_import(dotted)
        through = spelling[: len(spelling) - len(dotted) + len(usual.module)]
        return "." not in through or any(chain.startswith(through + ".") for chain in self._chains)

    @cached_property
    def _chains(self) -> set[str]:
        return {ast.unparse(node) for node in self._survey.source.parents if _is_dotted(node)}

    def _reuse(self, imported: Imported, spelling: str) -> str:
        self._used.add(imported.name)
        return spelling

    def _claim(self, name: str, dotted: str, site: Site) -> bool:
        in_scopes = self.scopes.bindings.get(name, {})
        others = [b for bindings in in_scopes.values() for b in bindings if b and b.dotted != dotted]
        shadowed = any(scope in in_scopes and scope is not self._tree for scope in self.scopes.around(site.node))
        if (
            (shadowed and not others)
            or (others and name in self._used)
            or not self.scopes.is_free(name, dotted, self._removable)
            or any(new.name == name and new.dotted != dotted for new in self.new)
        ):
            return False
        self._displaced.update(others)
        return True

    def _extend(self, dotted: str, site: Site) -> str | None:
        module, _, member = dotted.rpartition(".")
        statement = self.from_import(module, site.slot) if "." in module and module not in _USUAL_ALIASES else None
        if statement is None or not self._claim(member, dotted, site):
            return None
        self.extend(statement, member)
        return member

    def _add(self, new: NewImport, dotted: str, site: Site) -> str | None:
        if not self._claim(new.name, new.dotted, site):
            return None
        if new.is_from and (statement := self.from_import(new.module, site.slot)):
            self.extend(statement, new.member)
        else:
            self.new[new] = min(site.slot, self.new.get(new, site.slot))
        return new.name + dotted[len(new.dotted) :]


def _usual_import(dotted: str) -> NewImport:
    for module, alias in _USUAL_ALIASES.items():
        if _is_within(dotted, module):
            return NewImport(False, module, alias=alias)
    for module in _USUALLY_IMPORTED_FROM:
        member = dotted.removeprefix(module + ".").partition(".")[0]
        if member[0].isupper():
            return NewImport(True, module, member)
    return NewImport(False, dotted.partition(".")[0])


def _is_within(dotted: str, prefix: str) -> bool:
    return f"{dotted}.".startswith(f"{prefix}.")


def _is_dotted(node: ast.AST) -> bool:
    """Whether `node` is a chain of at least three names."""
    depth = 0
    while isinstance(node, ast.Attribute):
        node, depth = node.value, depth + 1
    return depth > 1 and isinstance(node, ast.Name)


def _head(node: ast.stmt) -> NewImport | None:
    if isinstance(node, ast.Import):
        return NewImport(False, node.names[0].name)
    if isinstance(node, ast.ImportFrom) and node.module and not node.level and node.module != "__future__":
        return NewImport(True, node.module)
    return None


def _imports_or_sets_path(node: ast.stmt) -> bool:
    if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
        return False
    return any(
        isinstance(inner, ast.Import | ast.ImportFrom)
        or (isinstance(inner, ast.Attribute) and inner.attr == "path" and ast.unparse(inner.value) == "sys")
        for inner in ast.walk(node)
    )


def _masks_gpus(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign | ast.Expr) and "CUDA_VISIBLE_DEVICES" in ast.unparse(node)
