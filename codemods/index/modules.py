"""The files of a project, and which of them an import means."""

from __future__ import annotations

import ast
import posixpath
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

from codemods.index.folding import fold
from codemods.index.names import KNOWN_LIBRARIES
from codemods.index.syntax import mutable_keys
from codemods.jobs import Runner, batches, in_turn, is_large
from codemods.source import Source

# A program that mentions none of these has nothing to migrate or check.
_RELEVANT = (b"DataParallel", b"data_parallel", b"apex", b"DistributedSampler", b"init_process_group", b"GradScaler")
_PASSIVE = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Located:
    """`file` is None for a folder with no `__init__.py`. `root` is the folder on `sys.path`."""

    file: str | None
    folder: str | None
    root: str


@dataclass(frozen=True)
class _Summary:
    imports: tuple[tuple[int, str], ...]  # relative level and dotted name
    has_main_guard: bool
    acts: bool  # it has a loop or a bare call at the top level


def is_main_guard(statement: ast.AST) -> bool:
    test = statement.test if isinstance(statement, ast.If) else None
    return isinstance(test, ast.Compare) and any(
        isinstance(side, ast.Name) and side.id == "__name__" for side in (test.left, *test.comparators)
    )


class Project:
    def __init__(self, files: Mapping[str, bytes], run: Runner = in_turn) -> None:
        self.files = files
        self.relevant = {path for path, data in files.items() if any(map(data.__contains__, _RELEVANT))}
        self.is_large, self.is_folded = is_large(files.values()), False
        self._sources: dict[str, Source] = {}
        self._folders: set[str] = set()
        self._roots_of: dict[str, set[str]] = defaultdict(set)
        self._imported: dict[tuple[str, str], list[str]] = {}
        self._mutable: dict[str, set[str]] = {}
        for path in files:
            self._register(path)
        parts = batches((path, len(files[path])) for path in files) if self.is_large else [list(files)]
        read = [each for found in run([partial(self._survey, part) for part in parts]) for each in found.items()]
        self.errors = {path: each for path, each in read if isinstance(each, SyntaxError)}
        self._summaries = {path: each for path, each in read if isinstance(each, _Summary)}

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

    def _register(self, path: str) -> None:
        folder, name = posixpath.split(path.removesuffix(".py"))
        self._roots_of[name].add(folder)
        while folder and folder not in self._folders:
            self._folders.add(folder)
            folder, name = posixpath.split(folder)
            self._roots_of[name].add(folder)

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

    def inside(self, folder: str, name: str, root: str) -> Located | None:
        stem = posixpath.join(folder, name)
        if f"{stem}/__init__.py" in self.files:
            return Located(f"{stem}/__init__.py", stem, root)
        if f"{stem}.py" in self.files:
            return Located(f"{stem}.py", None, root)
        return Located(None, stem, root) if stem in self._folders else None

    def locate(self, dotted: str, level: int, importer: str, home: str) -> list[Located] | None:
        """Each package on the way to a module, and the module. `home` is the entry script's folder."""
        first, *rest = dotted.split(".")
        if not level and first not in self._roots_of:
            return None
        if level:
            folder = importer
            for _ in range(level):
                folder = posixpath.dirname(folder)
            init = posixpath.join(folder, "__init__.py")
            start = Located(init if init in self.files else None, folder, home)
            return self._descend(start, dotted.split(".") if dotted else [])
        if first in KNOWN_LIBRARIES or first in sys.builtin_module_names:
            return None
        for root in self._search_path(first, importer, home):
            top = self.inside(root, first, root)
            if top is not None and (chain := self._descend(top, rest)) is not None:
                return chain
        return None

    def _search_path(self, name: str, importer: str, home: str) -> list[str]:
        """Scripts extend `sys.path` in too many ways to follow, so the nearest folder that has the name wins."""
        roots = self._roots_of[name]
        if name in sys.stdlib_module_names:
            return [home] if home in roots else []

        def distance(root: str) -> tuple[bool, bool, int, int, str]:
            is_package = posixpath.join(root, "__init__.py") in self.files
            shared = len(PurePosixPath(posixpath.commonpath([root, home])).parts)
            return root != home, is_package and root != posixpath.dirname(importer), -shared, root.count("/"), root

        return sorted(roots, key=distance) if len(roots) > 1 else list(roots)

    def _descend(self, start: Located, names: list[str]) -> list[Located] | None:
        chain = [start]
        for name in names:
            folder = chain[-1].folder
            if folder is None or (found := self.inside(folder, name, start.root)) is None:
                return None
            chain.append(found)
        return chain

    def imports_of(self, path: str, home: str) -> list[str]:
        if (path, home) not in self._imported:
            summary = self._summaries.get(path)
            chains = [self.locate(name, level, path, home) for level, name in summary.imports] if summary else []
            self._imported[path, home] = [each.file for chain in chains for each in chain or () if each.file]
        return self._imported[path, home]

    def closure(self, entry: str) -> set[str]:
        """The entry script and every project file that it may import."""
        found, pending = {entry}, [entry]
        while pending:
            fresh = set(self.imports_of(pending.pop(), posixpath.dirname(entry))) - found
            found |= fresh
            pending.extend(fresh)
        return found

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
        importers: dict[str, set[str]] = defaultdict(set)
        for path in self._summaries:
            for imported in self.imports_of(path, posixpath.dirname(path)):
                importers[imported].add(path)
        reaching, pending = set(self.relevant), list(self.relevant)
        while pending:
            fresh = importers[pending.pop()] - reaching
            reaching |= fresh
            pending.extend(fresh)
        for path in sorted(reaching & self._summaries.keys()):
            summary, (folder, name) = self._summaries[path], posixpath.split(path)
            users = importers[path] - {path}
            in_package = posixpath.join(folder, "__init__.py") in self.files and name != "__main__.py"
            # A script may be imported back by its own modules, as in `from train import args`.
            is_script = summary.acts and name != "__init__.py" and (not users or users <= self.closure(path))
            is_command = not users and (not in_package or b"def main(" in self.files[path])
            if summary.has_main_guard or is_script or is_command:
                yield path


def does_something(tree: ast.Module) -> bool:
    """Whether running the file calls anything at all."""
    active = (statement for statement in tree.body if not isinstance(statement, _PASSIVE))
    return any(isinstance(node, ast.Call) for statement in active for node in ast.walk(statement))


def _acts(statement: ast.stmt) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call or isinstance(statement, (ast.For, ast.While, ast.With))


def _summarise(source: Source) -> _Summary:
    tree = source.tree
    imports: list[tuple[int, str]] = []
    for statement in source.imports:
        if isinstance(statement, ast.Import):
            imports += [(0, alias.name) for alias in statement.names]
        else:
            prefix = f"{statement.module}." if statement.module else ""
            imports.append((statement.level, statement.module or ""))
            imports += [(statement.level, prefix + alias.name) for alias in statement.names]
    return _Summary(tuple(dict.fromkeys(imports)), any(map(is_main_guard, tree.body)), any(map(_acts, tree.body)))
