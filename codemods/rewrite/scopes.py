"""What each name of the new file is bound to."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from codemods.helpers import imported_names
from codemods.rewrite.placeholders import plain_names
from codemods.rewrite.survey import Survey, code_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Module)
_IMPORTS = (ast.Import, ast.ImportFrom)
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)
_WITH_NAMES = {*_IMPORTS, *_NAMED, ast.Name, ast.arg, ast.Global, ast.Constant}


@dataclass(frozen=True)
class Imported:
    statement: ast.Import | ast.ImportFrom
    alias: ast.alias
    name: str
    dotted: str


@dataclass(frozen=True)
class Outside:
    """What other files do to this one's names."""

    exported: Collection[str] = ()  # they take these from it, so their imports stay
    starred: Collection[str] = ()  # its `import *` may bind these


class Scopes:
    def __init__(self, survey: Survey, outside: Outside) -> None:
        self._survey, self._parents = survey, survey.source.parents
        self.imports: list[Imported] = []
        self.read_before: set[str] = set()
        self.read_after = {name for edit in survey.written for name in plain_names(code_of(edit))}
        # By name and scope. None stands for a binding that is no import.
        self.bindings: dict[str, dict[ast.AST, list[Imported | None]]] = defaultdict(lambda: defaultdict(list))
        self._dropped: set[str] = set()
        for node in self._parents:
            if type(node) in _WITH_NAMES:
                self._record(node)
        self.read_after.update(outside.exported)
        for name in outside.starred:
            self.bindings[name][survey.source.tree].append(None)
        self.imports.sort(key=lambda imported: imported.statement.lineno)

    def _record(self, node: ast.AST) -> None:
        kept = self._survey.keeps(node)
        if isinstance(node, _IMPORTS):
            for alias, name, dotted in imported_names(node):
                if self._survey.keeps(alias):
                    self.imports.append(Imported(node, alias, name, dotted))
                    self.bindings[name][next(self.around(node))].append(self.imports[-1])
                else:
                    self._dropped.add(name)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            self.read_before.add(node.id)
            if kept:
                self.read_after.add(node.id)
        elif not kept:
            return
        elif isinstance(node, ast.Global):
            for name in node.names:
                self.bindings[name][self._survey.source.tree].append(None)
        elif isinstance(node, ast.Constant):
            self._record_quoted(node)
        elif bound := _bound_by(node):
            self.bindings[bound][next(self.around(node))].append(None)

    def _record_quoted(self, node: ast.Constant) -> None:
        """`__all__` and annotations read names from strings."""
        if not isinstance(node.value, str):
            return
        top: ast.AST = node
        while isinstance(self._parents[top], ast.expr):
            top = self._parents[top]
        owner = self._parents[top]
        targets = [*getattr(owner, "targets", ()), getattr(owner, "target", None)]
        is_export = any(isinstance(target, ast.Name) and target.id == "__all__" for target in targets)
        if is_export or top in (getattr(owner, "annotation", None), getattr(owner, "returns", None)):
            self.read_after |= plain_names(node.value)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The scopes that `node` sees, innermost first."""
        innermost = True
        while node in self._parents:
            node = self._parents[node]
            if isinstance(node, _SCOPES):
                if innermost or not isinstance(node, ast.ClassDef):
                    yield node
                innermost = False

    def is_orphan(self, imported: Imported) -> bool:
        return imported.name in self.read_before and imported.name not in self.read_after

    def is_free(self, name: str, dotted: str, removable: bool) -> bool:
        """Whether a new import may bind `name` to `dotted`. With `removable`, orphaned imports make way."""
        bindings = [binding for in_scope in self.bindings.get(name, {}).values() for binding in in_scope]
        if not bindings:
            return name not in self.read_after or name in self._dropped or name == dotted
        return all(b and (b.dotted == dotted or (removable and self.is_orphan(b))) for b in bindings)

    def reaches(self, imported: Imported, site: ast.AST, line: int) -> bool:
        """Whether the name surely means this import in code that is added at `site`, below `line`."""
        in_scopes = self.bindings[imported.name]
        scope = next((scope for scope in self.around(site) if scope in in_scopes), None)
        if scope is None or imported not in in_scopes[scope]:
            return False
        if any(other is None or other.dotted != imported.dotted for other in in_scopes[scope]):
            return False
        statement: ast.AST = imported.statement
        while self._survey.kept_block(self._parents[statement]):
            statement = self._parents[statement]
        owner = self._parents[statement]
        block = next(value for _, value in ast.iter_fields(owner) if isinstance(value, list) and statement in value)
        deferred = False
        while site in self._parents and self._parents[site] is not owner:
            site = self._parents[site]
            deferred |= isinstance(site, _FUNCTIONS)
        return site in block and (deferred or imported.statement.lineno <= line)


def _bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, _NAMED) else None
