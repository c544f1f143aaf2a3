"""How the one loss scaler, and the fact that mixed precision is on, reach each statement that needs them.

In order of preference: a variable, an attribute of `self`, a few new parameters, or one object for the whole process.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from codemods.blocks import blocks, statements
from codemods.index.modules import is_main_guard
from codemods.index.syntax import enclosing, last_name, targets
from codemods.index.values import Const, Frame, Op, Place, Value, key_of
from codemods.model.amp_guards import availability
from codemods.model.amp_setup import Setup, setups
from codemods.model.order import Order
from codemods.model.program import Program
from codemods.source import Source

Site = tuple[Source, ast.stmt]
SHARED = "@MixedPrecision.scaler"
_MAX_NEW_PARAMETERS = 4


@dataclass
class Route:
    """Texts are code for edits. A flag of '' means always on."""

    leading: list[Setup]  # those that make a scaler
    home: str = SHARED  # empty if nothing needs a scaler
    anchor: ast.stmt | None = None  # the scaler is made above this statement, if not where the setup is
    lifted: list[ast.expr] | None = None  # the tests between the two, if one assignment can stand for both
    scalers: dict[ast.stmt, str] = field(default_factory=dict)
    flags: dict[ast.stmt, str] = field(default_factory=dict)
    parameters: dict[ast.FunctionDef, Source] = field(default_factory=dict)
    arguments: dict[ast.Call, tuple[Source, str]] = field(default_factory=dict)


class _NoWay(Exception):
    pass


def conjunction(terms: list[ast.expr]) -> str:
    distinct = list({ast.dump(term): term for term in terms}.values())
    if any(isinstance(term, ast.Constant) and not term.value for term in distinct):
        return "False"
    loose = (ast.BoolOp, ast.IfExp, ast.Lambda) if distinct[1:] else ()
    return " and ".join(f"({ast.unparse(term)})" if isinstance(term, loose) else ast.unparse(term) for term in distinct)


def find_route(program: Program, scalers: Collection[Site], flags: Collection[Site], private: bool = True) -> Route:
    """Without `private`, the route is the one through the object that the whole process shares."""
    order = program.derive(Order)
    leading: list[Setup] = []
    for setup in program.derive(setups):
        if not any(
            order.surely([earlier.place], *(run.place for run in setup.runs[:1]))
            and earlier.place.frame is setup.place.frame
            for earlier in leading
        ):
            leading.append(setup)
    if private and leading:
        try:
            return _Router(program, leading).route(scalers, flags)
        except _NoWay:
            pass
    found = Route(leading)
    found.scalers = {statement: SHARED for _, statement in scalers}
    found.flags = {statement: f"{SHARED}.is_enabled()" for _, statement in flags}
    return found


class _Router:
    def __init__(self, program: Program, leading: list[Setup]) -> None:
        self._program, self._trace, self._order = program, program.trace, program.derive(Order)
        self._found, self._setup = Route(leading, "%scaler"), leading[0]
        self._owners: list[Value] = []

    def route(self, scalers: Collection[Site], flags: Collection[Site]) -> Route:
        found = self._found
        if any(self._is_foreign(*site) for site in (*scalers, *flags)):
            raise _NoWay
        spelled = {statement: self._flag(statement) for _, statement in flags}
        needing = [statement for _, statement in scalers] + [each for each, text in spelled.items() if text is None]
        found.flags = {statement: text for statement, text in spelled.items() if text is not None}
        if not needing:
            found.home = ""
            return found
        self._settle([run for statement in needing for run in self._trace.runs[statement]])
        for statement in needing:
            found.scalers[statement] = self._reach(statement, may_thread=True)
        for statement, text in spelled.items():
            try:
                if text is None or " and " in text or "!=" in text:
                    found.flags[statement] = f"{self._reach(statement, may_thread=False)}.is_enabled()"
            except _NoWay:
                pass
        return found

    def _is_foreign(self, source: Source, statement: ast.stmt) -> bool:
        """Whether something that does not run our setup may run the statement."""
        if statement not in self._trace.runs:
            return True
        program, setup = self._program, self._setup.place.statement
        if any(statement in other.trace.runs and setup not in other.trace.runs for other in program.others):
            return True
        if source is program.entry or source is self._setup.source:
            return False
        known = {path for each in (program, *program.others) for path in each.trace.modules}
        function = next((each for each in enclosing(source, statement) if isinstance(each, ast.FunctionDef)), None)
        name = function.name.encode() if function and not function.name.startswith("__") else b""
        return any(name in program.project.files[path] for path in program.project.importers[source.path] - known)

    def _tests_around(self, place: Place) -> Iterator[tuple[Place, ast.expr]]:
        """The `if` statements that lead to `place`, even those that a constant decides: people change those."""
        running = self._order.running(place.time)
        for outer, inner in pairwise(running):
            node = outer.statement
            if isinstance(node, ast.If) and inner.frame is outer.frame and not is_main_guard(node):
                for term in self._terms(node.test, inner.statement in node.body):
                    yield outer, term

    def _terms(self, test: ast.expr, taken: bool) -> list[ast.expr]:
        if self._program.derive(availability).truth(test) is not None:
            return []
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return self._terms(test.operand, not taken)
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And if taken else ast.Or):
            return [term for each in test.values for term in self._terms(each, taken)]
        return [test if taken else ast.UnaryOp(ast.Not(), test)]

    def _flag(self, statement: ast.stmt) -> str | None:
        """The script's own test for mixed precision, written with the names that `statement` can see."""
        if self._found.leading[1:]:
            return None
        texts, runs = set(), self._trace.runs[statement]
        known = set.intersection(
            *({(place.statement, ast.dump(term)) for place, term in self._tests_around(run)} for run in runs)
        )
        for run in runs:
            start = next((each.place for each in reversed(self._setup.runs) if each.time < run.time), None)
            if start is None or any(
                guard.early for guard in set(start.guards) - set(run.guards) if self._returns(guard.node)
            ):
                return None
            terms = [
                (place, term)
                for place, term in self._tests_around(start)
                if (place.statement, ast.dump(term)) not in known
            ]
            moved = [
                self._moved(term, place, run) for place, term in (*terms, *((start, t) for t in self._setup.terms))
            ]
            texts.add(None if None in moved else conjunction([term for term in moved if term]))
        return texts.pop() if len(texts) == 1 else None

    @staticmethod
    def _returns(node: ast.AST) -> bool:
        inner = statements(each for block in blocks(node) for each in block) if not isinstance(node, ast.expr) else ()
        return any(isinstance(each, ast.Return | ast.Continue) for each in inner)

    def _moved(self, term: ast.expr, origin: Place, to: Place) -> ast.expr | None:
        term, visible = copy.deepcopy(term), self._trace.variables(origin)
        for node in ast.walk(term):
            if isinstance(node, ast.Call):
                return None
            key = node.attr if isinstance(node, ast.Attribute) else None
            if key and any(write.node and write.time > origin.time for write in self._trace.writes_to(key)):
                return None
            if isinstance(node, ast.Name):
                text = self._spelled(visible[node.id], to, node.id) if node.id in visible else None
                if text is None:
                    return None
                node.id = text
        return term

    def _spelled(self, value: Value, place: Place, usual: str = "") -> str | None:
        if self._trace.variables(place).get(usual) is value:
            return usual
        text = next((text for text, each in self._trace.spellings(place) if each is value), None)
        if text is None and isinstance(value, Op) and value.name == "attr" and not isinstance(value, Const):
            owner = self._spelled(value.args[0], place)
            return owner and f"{owner}.{key_of(value)}"
        return text

    def _settle(self, uses: list[Place]) -> None:
        """Choose the statement above which the scaler is made: the innermost one that comes before every use."""
        found, source = self._found, self._setup.source
        self._homes = {run.place.frame for setup in found.leading for run in setup.runs}
        if len({frame.function.node if frame.function else frame for frame in self._homes}) > 1:
            raise _NoWay
        own = self._setup.place.statement
        candidates = [
            each for each in enclosing(source, own) if isinstance(each, ast.stmt) and self._trace.runs.get(each)
        ]
        candidates = [each for each in candidates if self._trace.runs[each][0].frame in self._homes]
        starts = [run.place for setup in found.leading for run in setup.runs]
        for anchor in candidates:
            self._anchors = self._trace.runs[anchor]
            if all(self._is_after_anchor(place) for place in (*uses, *starts)):
                break
        else:
            raise _NoWay
        found.anchor = None if anchor is own else anchor
        frame = self._setup.place.frame
        if frame.receiver is not None and frame.function and any(self._home_of(use.frame) is None for use in uses):
            self._owners = [each.receiver for each in self._homes if each.receiver]
            found.home = f"{frame.function.node.args.args[0].arg}.%scaler"
        if found.anchor and not found.leading[1:]:
            found.lifted = self._lifted(anchor)

    def _is_after_anchor(self, use: Place) -> bool:
        known = {(place, ast.dump(term)) for place, term in self._tests_around(use)}
        return any(
            anchor.time <= use.time
            and self._order.surely([anchor], use)
            and all((place, ast.dump(term)) in known for place, term in self._tests_around(anchor))
            for anchor in self._anchors
        )

    def _lifted(self, anchor: ast.stmt) -> list[ast.expr] | None:
        setup, start = self._setup, self._trace.runs[anchor][0].time
        tests = [term for place, term in self._tests_around(setup.place) if place.time >= start]
        between = (
            each for each in enclosing(setup.source, setup.place.statement) if anchor in enclosing(setup.source, each)
        )
        if any(isinstance(each, ast.For | ast.While | ast.ExceptHandler) for each in between):
            return None
        earlier = [each for each in statements([anchor]) if each.lineno < setup.place.statement.lineno]
        changed = {ast.unparse(target) for each in earlier for target in targets(each)}
        read = {
            ast.unparse(node)
            for term in (*tests, *setup.terms)
            for node in ast.walk(term)
            if isinstance(node, ast.expr)
        }
        has_effects = any(isinstance(node, ast.NamedExpr) for term in tests for node in ast.walk(term))
        is_stale = any(text == each or text.startswith(f"{each}[") for text in changed for each in read)
        return None if has_effects or is_stale or ("get(" in conjunction(setup.terms) and changed) else tests

    def _home_of(self, frame: Frame | None) -> Frame | None:
        while frame is not None and frame not in self._homes:
            frame = frame.outer
        return frame

    def _reach(self, statement: ast.stmt, may_thread: bool) -> str:
        runs = self._trace.runs.get(statement, [])
        if not runs or not all(map(self._is_after_anchor, runs)):
            raise _NoWay
        function = runs[0].frame.function
        if function and function.node in self._found.parameters:
            return "%scaler"
        if not self._owners and all(self._home_of(run.frame) for run in runs):
            return "%scaler"
        texts = {next(filter(None, (self._spelled(each, run, "self") for each in self._owners)), None) for run in runs}
        if len(texts) == 1 and None not in texts:
            return f"{texts.pop()}.%scaler"
        if not may_thread or function is None or not isinstance(function.node, ast.FunctionDef):
            raise _NoWay
        self._thread(runs[0].source, function.node)
        return "%scaler"

    def _thread(self, source: Source, function: ast.FunctionDef) -> None:
        found = self._found
        found.parameters[function] = source
        frames = [frame for frame in self._trace.frames if frame.function and frame.function.node is function]
        calls = {frame.call: frame.caller for frame in frames}
        wrapped = any(not ast.unparse(each).startswith(("torch.", "staticmethod")) for each in function.decorator_list)
        if wrapped or len(found.parameters) > _MAX_NEW_PARAMETERS or set(self._mentions(function)) != set(calls):
            raise _NoWay
        if any(frame.call in calls for frame in self._trace.frames if frame not in frames):
            raise _NoWay
        for call, caller in calls.items():
            if not isinstance(call, ast.Call) or caller is None or self._is_foreign(caller.source, caller.statement):
                raise _NoWay
            found.arguments[call] = caller.source, self._reach(caller.statement, may_thread=True)

    def _mentions(self, function: ast.FunctionDef) -> Iterator[ast.AST]:
        """The calls, and any other expressions, that may mean this function."""
        sources = {
            frame.source for each in (self._program, *self._program.others) for frame in each.trace.modules.values()
        }
        followed = {frame.call for frame in self._trace.frames if frame.function and frame.function.node is function}
        own = self._found.parameters[function]
        for source in (each for each in sources if function.name in each.text):
            if source.path not in self._trace.modules and own.path not in self._program.project.closure(source.path):
                continue
            for node, parent in source.parents.items():
                if last_name(node) != function.name:
                    continue
                call = parent if isinstance(parent, ast.Call) and parent.func is node else node
                is_method = isinstance(own.parents[function], ast.ClassDef)
                is_other = call in self._trace.by_node or (
                    isinstance(node, ast.Attribute) != is_method and (is_method or not _is_module_name(source, node))
                )
                if call in followed or not is_other:
                    yield call


def _is_module_name(source: Source, node: ast.AST) -> bool:
    """Whether `node` is like `engine.train`, with `engine` imported."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return any(
        (alias.asname or alias.name.partition(".")[0]) == getattr(node, "id", "")
        for each in source.imports
        for alias in each.names
    )
