"""Every place where a program's files name apex, whether or not it runs."""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from codemods.blocks import statements
from codemods.helpers import imported_names
from codemods.index.names import STAR_NAMES
from codemods.index.syntax import enclosing, statement_of
from codemods.model.program import Program
from codemods.source import Source

T = TypeVar("T")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_STAR = re.compile(r"import[\s\\]*\*")
_PACKAGES = ("amp", "parallel", "optimizers", "normalization", "fp16_utils")
_SUBMODULES = frozenset(
    {"amp", "frontend", "handle", "distributed", "optimized_sync_batchnorm", "sync_batchnorm", "fp16util"}
    | {"fp16_optimizer", "loss_scaler", "fused_layer_norm", "fused_adam", "fused_sgd", "fused_adagrad"}
    | {"fused_lamb", "fused_novograd"}
)


@dataclass(frozen=True)
class Binding:
    """An import that gives a name to something of apex's."""

    source: Source
    statement: ast.Import | ast.ImportFrom
    alias: ast.alias
    name: str
    dotted: str


@dataclass(frozen=True)
class Use:
    """`name` is like `apex.amp.initialize`, whichever submodule it was taken from."""

    source: Source
    node: ast.expr
    name: str
    bindings: tuple[Binding, ...]

    @property
    def call(self) -> ast.Call | None:
        parent = self.source.parents[self.node]
        return parent if isinstance(parent, ast.Call) and parent.func is self.node else None

    @property
    def statement(self) -> ast.stmt:
        return statement_of(self.source, self.node)

    @property
    def member(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass
class ApexNames:
    bindings: list[Binding] = field(default_factory=list)
    relays: list[Binding] = field(default_factory=list)  # imports of those from another file of the project
    uses: list[Use] = field(default_factory=list)

    def named(self, *names: str) -> list[Use]:
        return [use for use in self.uses if use.name in names]


@dataclass
class Names(Generic[T]):
    """Follows some variables of interest to their reads, also in the files that import them."""

    program: Program
    bound: dict[tuple[ast.AST, str], list[T]] = field(default_factory=dict)
    relays: list[tuple[Source, ast.ImportFrom, ast.alias, T]] = field(default_factory=list)

    def bind(self, source: Source, statement: ast.stmt, name: str, meaning: T) -> bool:
        meanings = self.bound.setdefault((_scope_of(source, statement, name), name), [])
        if meaning in meanings:
            return False
        meanings.append(meaning)
        return True

    def reads(self) -> Iterator[tuple[Source, ast.Name, list[T]]]:
        sources = [frame.source for frame in self.program.trace.modules.values()]
        while self.bound and any([self._relay(source) for source in sources]):
            pass
        for source in sources:
            names = {name for scope, name in self.bound if source.has_word(name) and _is_in(source, scope)}
            for name in sorted(names):
                mentions = source.mentions.get(name, [])
                reads = [each for each in mentions if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)]
                rebinding = {scope for each in mentions if each not in reads for scope in enclosing(source, each)}
                yield from ((source, each, found) for each in reads if (found := self._lookup(source, each, rebinding)))

    def _relay(self, source: Source) -> bool:
        trace, grew = self.program.trace, False
        names = {"*", *(name for _, name in self.bound)}
        # Asking a folded file for its imports unfolds all of it.
        is_spared = not _STAR.search(source.text) and not any(map(source.has_word, names - {"*"}))
        for node in () if is_spared else source.imports:
            if not isinstance(node, ast.ImportFrom) or names.isdisjoint(alias.name for alias in node.names):
                continue
            home = posixpath.dirname(trace.entry.path)
            chain = self.program.project.locate(node.module or "", node.level, source.path, home)
            module = trace.modules.get(chain[-1].file or "") if chain else None
            offered = [
                (n, m) for (scope, n), ms in self.bound.items() if module and scope is module.source.tree for m in ms
            ]
            for alias in node.names:
                for name, meaning in offered:
                    if alias.name in (name, "*") and self.bind(source, node, alias.asname or name, meaning):
                        self.relays.append((source, node, alias, meaning))
                        grew = True
        return grew

    def _lookup(self, source: Source, node: ast.Name, rebinding: set[ast.AST]) -> list[T]:
        for scope in enclosing(source, node):
            if (scope, node.id) in self.bound:
                return self.bound[scope, node.id]
            if isinstance(scope, _FUNCTIONS) and scope in rebinding and not _is_global(scope, node.id):
                break
        return []


def apex_names(program: Program) -> ApexNames:
    found, names = ApexNames(), Names[tuple[Binding, str]](program)
    for frame in program.trace.modules.values():
        for binding in bindings_in(frame.source) if "apex" in frame.source.text else ():
            found.bindings.append(binding)
            package = binding.dotted.removesuffix(".*")
            starred = [(name, f"{package}.{name}") for name in STAR_NAMES.get(package, ())]
            for name, dotted in starred if binding.name == "*" else [(binding.name, binding.dotted)]:
                names.bind(binding.source, binding.statement, name, (binding, dotted))
    for source, node, meanings in names.reads():
        found.uses.append(_use(source, node, meanings[0][1], tuple(binding for binding, _ in meanings)))
    for source, statement, alias, (binding, _) in names.relays:
        if alias.name != "*":
            found.relays.append(Binding(source, statement, alias, alias.asname or alias.name, binding.dotted))
    found.uses.sort(key=lambda use: (use.source.path, use.node.lineno, use.node.col_offset))
    return found


def public_name(dotted: str) -> str:
    first, *rest = dotted.split(".")
    if not rest or rest[0] not in _PACKAGES:
        return dotted
    members = dict.fromkeys(rest[2:] if rest[1:] and rest[1] in _SUBMODULES else rest[1:])
    return ".".join([first, rest[0], *members])


def bindings_in(source: Source) -> Iterator[Binding]:
    for node in source.imports:
        for alias, name, dotted in imported_names(node):
            if dotted.partition(".")[0] == "apex":
                yield Binding(source, node, alias, name, dotted)


def _use(source: Source, node: ast.expr, dotted: str, bindings: tuple[Binding, ...]) -> Use:
    """Go along `apex.amp.initialize` as far as the first name that is no package."""
    while isinstance(parent := source.parents[node], ast.Attribute):
        name, longer = public_name(dotted), public_name(f"{dotted}.{parent.attr}")
        if name.count(".") >= 2 and name.split(".")[1] in _PACKAGES and longer != name:
            break
        node, dotted = parent, f"{dotted}.{parent.attr}"
    return Use(source, node, public_name(dotted), bindings)


def _scope_of(source: Source, statement: ast.stmt, name: str) -> ast.AST:
    function = next((each for each in enclosing(source, statement) if isinstance(each, _FUNCTIONS)), None)
    return source.tree if function is None or _is_global(function, name) else function


def _is_in(source: Source, scope: ast.AST) -> bool:
    return scope is source.tree or (not isinstance(scope, ast.Module) and scope in source.parents)


def _is_global(function: ast.AST, name: str) -> bool:
    body = function.body if isinstance(function, (ast.FunctionDef, ast.AsyncFunctionDef)) else []
    return any(isinstance(node, ast.Global) and name in node.names for node in statements(body))
