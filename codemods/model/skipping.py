"""Whether the other ranks can skip what rank 0 runs, and still be in step with it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.names import STOPS
from codemods.index.syntax import enclosing
from codemods.index.values import Const, Frame, Op, Place, Value
from codemods.model.exactness import Exactness
from codemods.model.facts import is_statement
from codemods.model.file_races import FileRaces
from codemods.model.program import Program
from codemods.model.tensor_ops import random_library
from codemods.model.wholes import wholes_of
from codemods.source import Source

_MOVES_ON = ("builtins.next", "heapq.heappop", *STOPS)
# Methods that are called for their result, and change their receiver too.
_TAKES_OR_SWITCHES = (".pop", ".popleft", ".popitem", ".setdefault", ".get_nowait", ".eval", ".train", ".half")
_REPORTS = (".write", ".flush", ".debug", ".info", ".warning", ".error")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


class Skipping:
    """What the other ranks would miss in any run of a statement, if rank 0 alone made the write in it."""

    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._skippable: dict[tuple[ast.stmt, ast.AST], bool] = {}

    def is_skippable(self, write: Op) -> bool:
        """Whether the statement leaves nothing behind but the file."""
        key = write.place.statement, write.node
        if key not in self._skippable:
            self._skippable[key] = not self._is_missed(write)
        return self._skippable[key]

    def has_skippable_arguments(self, call: Op) -> bool:
        """Whether all that a statement does before a call is to compute."""
        runs = (op for op in self.trace.by_node[call.node] if op.name == call.name)
        return not any(self._leaves_a_mark(op.place, op.time - 1, op) for op in runs)

    def _is_missed(self, write: Op) -> bool:
        runs = self.trace.runs[write.place.statement]
        return (
            any(map(self.program.derive(Exactness).has_collective, runs))
            or any(self._leaves_a_mark(run, self.trace.end_of(run), write) for run in runs)
            or _binds_for_later(write.place.source, write.place.statement)
        )

    def _leaves_a_mark(self, run: Place, end: int, write: Op) -> bool:
        trace, start = self.trace, run.time
        assigned = (each for each in trace.writes_between(start, end) if each.node and _is_older(each.owner, start))
        return (
            any(op.node is not write.node for op in self.program.derive(FileRaces).meetings_in(start, end))
            or any(each.place.frame is not run.frame or type(each.owner) is not Frame for each in assigned)
            or any(each.time < start for each in trace.containers_changed(start, end))
            or any(_changes_state(op, start) for op in trace.between(start, end) if op.node is not write.node)
        )


def _changes_state(op: Op, start: int) -> bool:
    if op.name in _MOVES_ON or random_library(op):
        return True
    is_for_effect = op.name in _TAKES_OR_SWITCHES or op.name.endswith("_") or is_statement(op)
    is_method = op.name.startswith(".") and op.name not in _REPORTS
    return (op.name == "setitem" or (is_method and is_for_effect)) and _is_older(op.args[0], start)


def _is_older(value: Value, start: int) -> bool:
    """Whether it was there before, or is a part of something that was."""
    return any(each.time < start and type(each) is not Const for each in wholes_of(value))


def _binds_for_later(source: Source, statement: ast.stmt) -> bool:
    """Whether code after the statement may read a variable that it sets, such as its loop's or its `as f`."""
    scope = next(each for each in enclosing(source, statement) if isinstance(each, _SCOPES))
    loops = [each for each in enclosing(source, source.parents[statement]) if isinstance(each, (ast.For, ast.While))]
    own, first = set(ast.walk(statement)), (loops[-1] if loops else statement).lineno
    later = (
        each
        for name in set(_bound_in(statement))
        for each in source.mentions[name]
        if type(each) is ast.Name and type(each.ctx) is ast.Load and each.lineno >= first and each not in own
    )
    return any(_reads_from(source, each, scope) for each in later)


def _bound_in(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if type(each) is ast.Name and type(each.ctx) is ast.Store:
            yield each.id
        elif type(each) is ast.arg:
            yield each.arg


def _reads_from(source: Source, name: ast.Name, scope: ast.AST) -> bool:
    """False if the name is in another scope, or in a loop, a `with` or a function that binds it anew."""
    for outer in enclosing(source, name):
        if outer is scope:
            return True
        heads = [*getattr(outer, "generators", ()), *getattr(outer, "items", ())]
        heads += [outer.target] if type(outer) is ast.For else [outer] * isinstance(outer, (*_SCOPES[:2], ast.Lambda))
        if any(name.id in _bound_in(each) for each in heads):
            return False
    return False
