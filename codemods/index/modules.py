"""The files of a project, and which of them make up each program."""

from __future__ import annotations

import ast
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from codemods.blocks import statements
from codemods.index.folding import fold
from codemods.index.locating import Addition, ComputedImports, Located, Locator, imports_by_name, path_additions
from codemods.index.syntax import last_name, mutable_keys
from codemods.jobs import Runner, batches, in_turn, is_large
from codemods.source import Source

# A program that mentions none of these has nothing to migrate or check.
_RELEVANT = (
    b"DataParallel",
    b"data_parallel",
    b"parallel_apply",
    b"apex",
    b"DistributedSampler",
    b"init_process_group",
    b"GradScaler",
)
_Import: TypeAlias = tuple[int, str, tuple[str, ...]]  # the relative level, the module, and what is taken from it
_PASSIVE = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class _Summary:
    imports: tuple[_Import, ...]
    imports_by_name: ComputedImports
    path_additions: list[Addition]
    bases: list[tuple[str, str]]  # each class, with the name of a class that it derives from
    has_main_guard: bool
    acts: bool  # it has a loop or a bare call at the top level


def is_main_guard(statement: ast.AST) -> bool:
    test = statement.test if isinstance(statement, ast.If) else None
    return isinstance(test, ast.Compare) and any(
        isinstance(side, ast.Name) and side.id == "__name__" for side in (test.left, *test.comparators)
    )


def names_data_parallel(data: bytes) -> bool:
    return b"data_parallel" in data or data.count(b"DataParallel") > data.count(b"DistributedDataParallel")


class Project(Locator):
    files: Mapping[str, bytes]

    def __init__(self, files: Mapping[str, bytes], run: Runner = in_turn) -> None:
        super().__init__(files)
        self.relevant = {path for path, data in files.items() if any(map(data.__contains__, _RELEVANT))}
        self.is_large, self.is_folded = is_large(files.values()), False
        self.followed: set[str] = set()  # the files that the programs planned so far run
        self._sources: dict[str, Source] = {}
        self._imported: dict[tuple[str, str], list[str]] = {}
        self._mutable: dict[str, set[str]] = {}
        parts = batches((path, len(files[path])) for path in files) if self.is_large else [list(files)]
        read = [each for found in run([partial(self._survey, part) for part in parts]) for each in found.items()]
        self.errors = {path: each for path, each in read if isinstance(each, SyntaxError)}
        self._summaries = {path: each for path, each in read if isinstance(each, _Summary)}
        for path, summary in self._summaries.items():
            self.note_additions(path, summary.path_additions)

    def _survey(self, paths: list[str]) -> dict[str, _Summary | SyntaxError]:
        found: dict[str, _Summary | SyntaxError] = {}
        for path in paths:
            try:
                source = Source(path, self.files[path])
            except SyntaxError as error:
                found[path] = error.with_traceback(None)
                continue
            found[path] = _summarise(source)
            if not self.is_large:
                self._sources[path] = source
        return found

    def turn_to(self, entries: list[str]) -> None:
        """Let go of the trees of other programs."""
        needed = set().union(*map(self.closure, entries))
        self._sources, self.is_folded = {}, is_large(self.files[path] for path in needed)

    def source(self, path: str) -> Source | None:
        if path not in self._sources and path not in self.errors:
            source = self._sources[path] = Source(path, self.files[path])
            if self.is_folded:
                self.mutable_keys(source)
                fold(source)
        return self._sources.get(path)

    def mutable_keys(self, source: Source) -> set[str]:
        if source.path not in self._mutable:
            self._mutable[source.path] = mutable_keys(source.tree)
        return self._mutable[source.path]

    def imports_of(self, path: str, home: str) -> list[str]:
        if (path, home) not in self._imported:
            found = self._located(self._summaries[path], path, home) if path in self._summaries else ()
            self._imported[path, home] = [each.file for each in found if each and each.file]
        return self._imported[path, home]

    def _located(self, summary: _Summary, path: str, home: str) -> Iterator[Located | None]:
        for level, dotted, names in summary.imports:
            yield from (chain := self.locate(dotted, level, path, home) or [])
            if chain and (folder := chain[-1].folder) is not None:
                yield from (self.inside(folder, name, chain[-1].root) for name in names)
        for dotted, start in summary.imports_by_name.starts:
            if (chain := self.locate(dotted, 0, path, home) or []) and (folder := chain[-1].folder) is not None:
                for each in (each for name, each in self.modules_in(folder).items() if name.startswith(start)):
                    yield from (*chain, each)
                    yield from (inner for end in summary.imports_by_name.ends for inner in self.below(each, end))

    @cached_property
    def importers(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = defaultdict(set)
        for path in self._summaries:
            for imported in self.imports_of(path, posixpath.dirname(path)):
                found[imported].add(path)
        return found

    def dependants(self, paths: Iterable[str]) -> set[str]:
        """These files, and all that import them, directly or not."""
        return _reached(paths, self.importers.__getitem__)

    @cached_property
    def wrapper_classes(self) -> dict[str, set[str]]:
        """For each file, the names of the project's subclasses of DataParallel that it could import."""
        found: dict[str, set[str]] = defaultdict(set)
        pending = [(set(self._summaries), "DataParallel")]
        for paths, wrapper in pending:
            for path in paths & self._summaries.keys():
                for name in {name for name, base in self._summaries[path].bases if base == wrapper} - found[path]:
                    pending.append((users := self.dependants([path]), name))
                    for user in users:
                        found[user].add(name)
        return found

    def closure(self, entry: str) -> set[str]:
        """The entry script and every project file that it may import."""
        return _reached([entry], partial(self.imports_of, home=posixpath.dirname(entry)))

    def lots(self, targets: Collection[str] | None) -> list[list[str]]:
        """The entries that bear on `targets`, in lots that share no file and, if possible, fit in memory."""
        closures = {entry: self.closure(entry) for entry in self.entries()}
        if targets is not None:
            reach = {path for closure in closures.values() if not closure.isdisjoint(targets) for path in closure}
            closures = {entry: closure for entry, closure in closures.items() if not closure.isdisjoint(reach)}
        if not self.is_large:
            return [list(closures)] if closures else []
        lots = batches(self._groups(closures))
        return [sorted(entry for group in lot for entry in group) for lot in lots]

    def _groups(self, closures: dict[str, set[str]]) -> Iterator[tuple[list[str], int]]:
        """The entries that are tied together by their files, and the size of those."""
        users: dict[str, list[str]] = defaultdict(list)
        for entry, closure in closures.items():
            for path in closure:
                users[path].append(entry)
        while closures:
            group, size, pending = [], 0, [next(iter(closures))]
            for entry in pending:
                group += [entry] if entry in closures else []
                for path in closures.pop(entry, ()):
                    size += len(self.files[path]) if path in users else 0
                    pending += users.pop(path, ())
            yield group, size

    def entries(self) -> Iterator[str]:
        """Files that have a main guard or that nothing imports, and that can reach something of interest."""
        if not self.relevant:
            return
        for path in sorted(self.dependants(self.relevant) & self._summaries.keys()):
            summary, (folder, name) = self._summaries[path], posixpath.split(path)
            users = self.importers[path] - {path}
            in_package = posixpath.join(folder, "__init__.py") in self.files and name != "__main__.py"
            # A script may be imported back by its own modules, as in `from train import args`.
            is_member = posixpath.join(folder, "__init__.py") in users or name == "__init__.py"
            is_script = summary.acts and not is_member and (not users or users <= self.closure(path))
            is_command = not users and (not in_package or b"def main(" in self.files[path])
            if summary.has_main_guard or is_script or is_command:
                yield path


def _reached(paths: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    found, fresh = set[str](), set(paths)
    while fresh:
        found |= fresh
        fresh = set[str]().union(*map(following, fresh)) - found
    return found


def does_something(tree: ast.Module) -> bool:
    """Whether running the file calls anything at all."""
    active = (statement for statement in tree.body if not isinstance(statement, _PASSIVE))
    return any(isinstance(node, ast.Call) for statement in active for node in ast.walk(statement))


def _acts(statement: ast.stmt) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call or isinstance(statement, (ast.For, ast.While, ast.With))


def _bases(source: Source) -> list[tuple[str, str]]:
    originals = {alias.asname: alias.name for each in source.imports for alias in each.names if alias.asname}
    classes = (each for each in statements(source.tree.body, into_scopes=False) if type(each) is ast.ClassDef)
    return [(each.name, originals.get(name := last_name(base), name)) for each in classes for base in each.bases]


def _summarise(source: Source) -> _Summary:
    tree = source.tree
    imports: list[_Import] = []
    for statement in source.imports:
        names = tuple(alias.name for alias in statement.names)
        if isinstance(statement, ast.Import):
            imports += [(0, name, ()) for name in names]
        else:
            imports.append((statement.level, statement.module or "", names))
    return _Summary(
        tuple(dict.fromkeys(imports)),
        imports_by_name(source),
        path_additions(source),
        _bases(source),
        any(map(is_main_guard, tree.body)),
        any(map(_acts, tree.body)),
    )
