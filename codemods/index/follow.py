"""Follows one entry script, and the project files that it imports."""

from __future__ import annotations

import ast
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field

from codemods.index.folding import Folded
from codemods.index.foresight import Foresight
from codemods.index.limits import TooComplex, limited_searches
from codemods.index.locating import Located
from codemods.index.modules import Project, does_something, names_data_parallel
from codemods.index.names import STAR_NAMES
from codemods.index.statements import Statements
from codemods.index.texts import matching
from codemods.index.trace import Import, Trace, free_traces
from codemods.index.values import Class, Const, Context, Frame, Function, Package, Place, Value
from codemods.source import Source


def follow(
    project: Project,
    entry: Source,
    assumptions: Mapping[ast.AST, bool] | None = None,
    foresight: Foresight | None = None,
) -> Trace:
    """`assumptions` say how some `if` statements go, whose other arm is dormant, and what our own group changes.

    `foresight` keeps what this run learns, and saves a later one of the same entry from learning it again.
    """
    foresight = foresight or Foresight()
    while True:
        follower = _follow_once(project, entry, assumptions or {}, foresight)
        # Stale figures matter only where we split the batch.
        has_learnt = follower.splits_batches and not follower.trace.gave_up and foresight.learn(follower.trace)
        foresight.end_run()
        if not has_learnt:
            return follower.trace
        is_large = follower.trace.is_large
        del follower
        if is_large:
            free_traces()


def _follow_once(
    project: Project, entry: Source, assumptions: Mapping[ast.AST, bool], foresight: Foresight
) -> _Follower:
    # What a model computes matters only to training and to apex.
    closure = project.closure(entry.path)
    files = [project.files[path] for path in closure]
    may_use_apex, outside = any(b"apex" in data for data in files), Frame(entry)
    follower = _Follower(
        project=project,
        home=posixpath.dirname(entry.path),
        readable=closure.difference(project.errors),
        trace=Trace(entry),
        assumptions=assumptions,
        foresight=foresight,
        mutable=foresight.keys.copy(),
        may_use_apex=may_use_apex,
        skips_models=not may_use_apex and not any(b".backward(" in data for data in files),
        splits_batches=any(map(names_data_parallel, files)),
        frame=outside,
        scope=outside,
        place=Place(ast.Pass(lineno=1, col_offset=0), outside, Context(), 0),
    )
    try:
        with limited_searches():
            frame = follower.run_module(entry, "__main__")
            only_prepares = len(follower.trace.modules) == 1 and not follower.trace.frames and not follower.trace.loops
            if not does_something(entry.tree) or only_prepares:
                follower.call_everything(frame)
    except TooComplex as error:
        follower.trace.gave_up = (str(error), follower.place)
    except RecursionError:
        follower.trace.gave_up = ("it is nested too deeply", follower.place)
    if follower.trace.gave_up:
        follower.trace.unfinished = closure
    return follower


def not_followed(project: Project, entry: Source, reason: str) -> Trace:
    start = Place(ast.Pass(lineno=1, col_offset=0), Frame(entry), Context(), 0)
    return Trace(
        entry, modules={entry.path: start.frame}, gave_up=(reason, start), unfinished=project.closure(entry.path)
    )


@dataclass(eq=False, slots=True, kw_only=True)
class _Follower(Statements):
    project: Project
    home: str
    readable: set[str]  # the files that the program was foreseen to import, and that parse
    _packages: dict[Located, Package] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.evaluators = {kind: getattr(self, f"_{kind.__name__}", self._expr) for kind in ast.expr.__subclasses__()}
        self.runners = {kind: getattr(self, f"_{kind.__name__}", None) for kind in ast.stmt.__subclasses__()}
        self.runners[Folded] = self._FunctionDef

    def run_module(self, source: Source, name: str, package: Package | None = None) -> Frame:
        frame = Frame(source, caller=self.place if package else None)
        frame.slots.update({"__name__": Const(name), "__file__": Const(source.path)})
        frame.time = self.time  # an import in one arm of a branch is not undone for the other
        self.trace.modules[source.path] = frame
        self.mutable |= self.project.mutable_keys(source)
        if package is not None:
            package.frame = frame
        saved = self.frame, self.scope, self.place, self.context, self.facts, self.dormant
        self.frame = self.scope = frame
        self.run_block(source.tree.body)
        self.frame, self.scope, self.place, self.context, self.facts, self.dormant = saved
        return frame

    def call_everything(self, module: Frame) -> None:
        """A file that only defines things is used by code that we do not have: play that part."""
        self.trace.is_open = True
        nodes = module.source.parents
        mentioned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        defined = [s for s in module.source.tree.body if isinstance(s, (ast.FunctionDef, ast.ClassDef))]
        for node in sorted(defined, key=lambda each: each.name in mentioned):
            value = module.slots.get(node.name)
            self.frame = self.scope = module
            self.place = Place(node, module, Context(), self.tick())
            if type(value) is Function and not self._was_called(value):
                self.call(value, (), {}, node)
            elif type(value) is Class and not any(each.cls is value for each in self.trace.objects):
                instance = self.call(value, (), {}, node)
                methods = [each for each in value.slots.values() if type(each) is Function]
                for method in methods:
                    if isinstance(method.node, ast.FunctionDef) and not self._was_called(method):
                        self.call(method, (instance,), {}, node)

    def _was_called(self, function: Function) -> bool:
        return any(frame.function is function for frame in self.trace.frames)

    def _load(self, located: Located) -> Package:
        key = Located(located.file, located.folder, "")
        if located.file == self.trace.entry.path:
            return Package(self.trace.modules[located.file], None)
        if key not in self._packages:
            package = self._packages[key] = Package(None, located.folder)
            package.slots["<root>"] = Const(located.root)
            if located.file is not None and (source := self.project.source(located.file)) is not None:
                self.trace.roots[located.file] = located.root
                self.run_module(source, located.file, package)
            elif located.file is not None:
                self.trace.unreadable.append((located.file, self.place))
        return self._packages[key]

    def submodule(self, package: Package, name: str) -> Value | None:
        root = package.slots.get("<root>")
        if package.folder is None or type(root) is not Const:
            return None
        located = self.project.inside(package.folder, name, root.value)
        return self._load(located) if located else None

    def _import(self, dotted: str, level: int = 0) -> list[Package] | None:
        importer = self.frame.source.path
        chain = self.project.locate(
            dotted, level, importer, self.trace.roots.get(importer, self.home) if level else self.home
        )
        if chain and not level and (twin := self.project.twin(chain, dotted, importer, self.home)):
            self.trace.guesses.append((chain[-1].file or "", twin.file or "", self.place))
        return None if chain is None else [self._load(located) for located in chain]

    def import_module(self, dotted: str) -> Value:
        chain = self._import(dotted)
        return chain[-1] if chain else self.library(dotted)

    def submodules_like(self, package: Package, pattern: str, node: ast.AST) -> list[Value]:
        inside = {} if package.folder is None else self.project.modules_in(package.folder)
        files = {name: each.file for name, each in inside.items()}
        return [
            ((files[name] is None or files[name] in self.readable) and self.submodule(package, name))
            or self.op("unknown", (), node)
            for name in matching(files, [pattern])
        ]

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if chain := self._import(alias.name):
                value: Value = chain[-1 if alias.asname else 0]
            else:
                value = self.library(alias.name if alias.asname else top)
                self.trace.imports.append(Import(node, alias, alias.name, self.place))
            self.write(self.scope, alias.asname or top, value, node)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = node.module or ""
        chain = self._import(module, node.level)
        for alias in node.names:
            found: dict[str, Value] = {}
            if chain is None:
                self.trace.imports.append(Import(node, alias, f"{module}.{alias.name}", self.place))
                for name in STAR_NAMES.get(module, ()) if alias.name == "*" else [alias.name]:
                    found[name] = self.library(f"{module or 'missing'}.{name}")
            elif alias.name == "*":
                members = chain[-1].frame.slots if chain[-1].frame else {}
                found = {str(name): value for name, value in members.items() if not str(name).startswith("_")}
            else:
                found[alias.name] = self.find(chain[-1], alias.name, node) or self.library(f"missing.{alias.name}")
            for name, value in found.items():
                self.write(self.scope, alias.asname or name, value, node)
