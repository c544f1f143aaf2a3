"""Statements and the flow of control."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard, cast

from codemods.helpers import recognise
from codemods.index.expectations import truth
from codemods.index.expressions import OPERATORS
from codemods.index.folding import Folded
from codemods.index.libraries import is_third_party
from codemods.index.memory import NONE
from codemods.index.names import INIT_GROUP, WRAPPERS
from codemods.index.objects import SEQUENCES, decorated_with, has_identity
from codemods.index.returns import Returned, Returns
from codemods.index.syntax import (
    assigned_names,
    captured_names,
    changed_in_place,
    field_names,
    goes_on,
    last_name,
    search,
    statement_of,
)
from codemods.index.trace import Exit
from codemods.index.values import (
    Bound,
    Choice,
    Class,
    Const,
    Frame,
    Function,
    Guard,
    Lib,
    Loop,
    Object,
    Op,
    Place,
    Value,
    Within,
    is_op,
    key_of,
    members,
    options,
)

_APEX_CALL = re.compile(r"(amp\.initialize|\bscale_loss|FP16_Optimizer)\(")
_GROW_IN_PLACE = SEQUENCES - {"tuple"}
_PLAIN_BASES = ("builtins.object", "abc.ABC", "typing.")
_KEEP_THEIR_DATA = {"collections.UserDict": "dict", "collections.UserList": "list"}
_CONTAINER_BASES = {
    "builtins.dict": "dict",
    "builtins.list": "list",
    "collections.OrderedDict": "dict",
    **_KEEP_THEIR_DATA,
}


@dataclass(eq=False, slots=True, kw_only=True)
class Statements(Returns):
    """Each statement answers with how it left its block: `return`, `jump`, `raise`, or not at all."""

    frame: Frame
    may_use_apex: bool
    returned: list[Returned] = field(default_factory=list)
    runners: dict[type[ast.AST], Callable[[Any], str | None] | None] = field(default_factory=dict)
    _assigned: dict[ast.stmt, list[str]] = field(default_factory=dict)
    _thrown: dict[ast.ExceptHandler, list[Value]] = field(default_factory=dict)
    _switches: dict[Value, Value] = field(default_factory=dict)

    def run_block(self, body: list[ast.stmt]) -> str:
        trace = self.trace
        for statement in body:
            runner = self.runners[type(statement)]
            if runner is None:
                continue
            time = self.time = self.time + 1
            place = self.place = Place(statement, self.frame, self.context, time, self.dormant)
            trace.places.append(place)
            left = runner(statement)
            trace.ends[time] = self.time
            if left:
                return left
        return ""

    def run_function(self, function: Function, frame: Frame) -> Value:
        saved = self.frame, self.returned, self.yielded
        self.frame = self.scope = frame
        self.returned, self.yielded = [], []
        if isinstance(function.node, ast.Lambda):
            self.frame = saved[0]  # a lambda has no statements, so its place stays its caller's
            if frame.source is not self.place.source:
                self.place = Place(
                    statement_of(frame.source, function.node), frame, self.context, self.tick(), self.dormant
                )
            result = self.evaluate(function.node.body)
        else:
            if not self.run_block(function.node.body):
                self.returned.append(Returned(NONE, (), self.dormant, self.time))
            result = self.result_of(frame, self.returned)
            if self.yielded:
                self.blur_since(frame.start, frame.outer)  # its user runs between the yields
                result = self.container("iterator", self.yielded, function.node, exact=False)
        self.frame, self.returned, self.yielded = saved
        return result

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if type(target) is ast.Attribute:
                self.op("builtins.delattr", (self.evaluate(target.value), Const(target.attr)), target)
            elif type(target) is ast.Subscript:
                for owner in options(self.evaluate(target.value)):
                    if type(owner) is Object:
                        self.remove(owner, self.evaluate(target.slice))
                    elif type(owner) is Op:
                        self.op("delitem", (owner,), target)

    def _Expr(self, node: ast.Expr) -> None:
        if type(node.value) is ast.Constant:
            return
        value = self.evaluate(node.value)
        if type(value) is Op and value.name[-1] == "_" and (receiver := changed_in_place(node)):
            self.change(receiver, value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            if type(target) is ast.Name and not self.scope.redirected:
                self.write(self.scope, target.id, value, target)
            else:
                self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        current, change = self.evaluate(node.target), self.evaluate(node.value)
        lists = [each for each in options(current) if type(each) is Object and each.kind in _GROW_IN_PLACE]
        if lists and lists == options(current) and isinstance(node.op, ast.Add):
            items, exact = self.elements(change, node.value)
            for each in lists:
                self.extend(each, items, exact and each is current)
        else:
            self.assign(node.target, self.operate(OPERATORS[type(node.op)], current, change, node))

    def _Assert(self, node: ast.Assert) -> None:
        self.op("assert", (self.evaluate(node.test),), node)

    def _Return(self, node: ast.Return) -> str:
        value = self.evaluate(node.value) if node.value else NONE
        self.returned.append(Returned(value, self.context.guards, self.dormant, self.time))
        self.trace.exits.append(Exit(node, self.place))
        return "return"

    def _Raise(self, node: ast.Raise) -> str:
        if handler := _catcher(node, self.context.blocks):
            self._thrown.setdefault(handler, []).append(self.evaluate(cast("ast.expr", node.exc)))
        self.trace.exits.append(Exit(node, self.place))
        return "raise"

    def _Break(self, node: ast.Break | ast.Continue) -> str:
        self.trace.exits.append(Exit(node, self.place))
        for jumps in self.jumps[-1:]:
            jumps.append(self.place)
        return "jump"

    _Continue = _Break

    def _If(self, node: ast.If) -> str:
        test = self.test_of(node.test)
        if type(test) is Const:
            test = self._undecided(node, test)
        if _is_set_up_already(node, test):
            return ""
        if (known := truth(test, self.facts)) is not None:
            return self.run_block(node.body if known else node.orelse)
        return self.branch(node, test, self.run_block, (node.body, node.orelse)).left

    def _undecided(self, node: ast.If, test: Const) -> Value:
        """A setting such as `FP16 = False` is there to be changed, so the apex code behind it is followed too."""
        if not test.value and test not in self._switches and self.may_use_apex:
            is_setting = isinstance(node.test, (ast.Name, ast.Attribute, ast.Subscript))
            body = self.frame.source.lines[node.lineno - 1 : node.body[-1].end_lineno]
            if is_setting and any(map(_APEX_CALL.search, body)) and not _switches_training(node):
                self._switches[test] = self.op("unknown", (test,), node.test)
        return self._switches.get(test, test) if test is not NONE else test

    def _Match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)
        for case in node.cases:
            for name in captured_names(case.pattern):
                self._capture(name, subject, case)
            for pattern in (each for each in ast.walk(case.pattern) if type(each) is ast.MatchClass):
                self.op("==", (subject, self.evaluate(pattern.cls)), pattern)
            guards = [self.evaluate(case.guard)] if case.guard else []
            self.branch(case, self.op("unknown", (subject, *guards), node), self.run_block, (case.body, []))

    def _capture(self, name: str, subject: Value, case: ast.match_case) -> None:
        """A pattern that fails may have bound some of its names, or none."""
        part = self.op("unknown", (subject,), self.place.statement)
        objects = filter(has_identity, members([subject], depth=2))
        self.write(self.scope, name, self.either([self.scope.slots.get(name), part, *objects]), case.pattern)

    def _assigned_in(self, loop: ast.For | ast.While) -> list[str]:
        if loop not in self._assigned:
            inner = search(self.frame.source, loop, ":=")
            named = {each.target.id for each in inner if type(each) is ast.NamedExpr}
            self._assigned[loop] = sorted(assigned_names(loop.body) | named)
        return self._assigned[loop]

    def _For(self, node: ast.For) -> str:
        place, exits = self.place, len(self.trace.exits)
        self.each_of(node, node.iter, node.target, partial(self.run_block, node.body), self._assigned_in(node))
        self._run_else(node, place, exits)
        return ""

    def _run_else(self, loop: ast.For | ast.While, place: Place, earlier_exits: int) -> None:
        """A `break` skips it."""
        exits = self.trace.exits[earlier_exits:] if loop.orelse else []
        breaks = [each.place for each in exits if type(each.node) is ast.Break and each.place.frame is place.frame]
        if not breaks:
            self.run_block(loop.orelse)
            return
        self.place = place
        tests = [guard.test for each in breaks for guard in each.guards if guard.place.time > place.time]
        self.branch(loop, self.op("unknown", tests, loop), self.run_block, (loop.orelse, []))

    def _While(self, node: ast.While) -> None:
        loop, exits = Loop(node, self.place, self.tick()), len(self.trace.exits)

        def once() -> None:
            loop.over = self.test_of(node.test)
            self.run_block(node.body)

        self.repeat(loop, self.scope, self._assigned_in(node), once)
        self._run_else(node, loop.place, exits)

    def _With(self, node: ast.With) -> str:
        entries = []
        for item in node.items:
            manager = self.evaluate(item.context_expr)
            entries.append(Within(node, manager, self.place))
            entered = self.enter(manager, item.context_expr)
            if item.optional_vars is not None:
                self.assign(item.optional_vars, entered)
        with self.inside(*entries):
            left = self.run_block(node.body)
        if any(is_op(entry.value, "contextlib.suppress") for entry in entries):
            self.blur_since(entries[0].place.time, self.scope)
            left = ""
        for entry in entries[::-1]:
            self.leave(entry.value or NONE, node)
        return left

    def _Try(self, node: ast.Try) -> str:
        place, imported = self.place, len(self.trace.imports)
        only_imports = any(isinstance(each, (ast.Import, ast.ImportFrom)) for each in node.body)
        with self.inside(Within(node, None, place)):
            left = self.run_block(node.body)
        start = self._only_starts_group(place)
        left = left or self.run_block(node.orelse)
        if not (only_imports or start) and any(map(goes_on, node.handlers)):
            self.blur_since(place.time, self.scope)
        libraries = [each.name for each in self.trace.imports[imported:] if each.node in node.body]
        is_sure = bool(start) or (only_imports and _are_installed(libraries))
        ways_on = [way for handler in node.handlers if (way := self._handle(handler, place, is_sure, start))]
        if left in ("return", "jump") and ways_on:  # only an error gets to what follows
            self._assume(ways_on[0])
            left = ""
        return self.run_block(node.finalbody) or ("" if left == "raise" and node.handlers else left)

    def _only_starts_group(self, attempt: Place) -> list[Op]:
        """The start of a process group that a `try` guards alone. It succeeds under torchrun."""
        ops = self.trace.between(attempt.time, self.time) if self.last_wrap < attempt.time else []
        starts = [op for op in ops if op.name == INIT_GROUP and not op.place.dormant]
        return [] if starts and any(op.name == ".backward" for op in ops) else starts

    def _handle(self, handler: ast.ExceptHandler, place: Place, is_dormant: bool, start: list[Op]) -> Guard | None:
        """The way through the handler, if it leads on to the next statement."""
        self.place = place
        raised, endings = self.op("raised", start, handler), []
        if handler.name:
            self.write(self.scope, handler.name, self.either([raised, *self._thrown.pop(handler, ())]))

        def run(body: list[ast.stmt]) -> str:
            endings.append(self.run_block(body))
            return endings[0]

        saved = self.context, self.facts
        self.branch(handler, raised, run, (handler.body, []), False if is_dormant else None)
        self.context, self.facts = saved
        return None if endings[0] else Guard(handler, raised, True, place, dormant=is_dormant, early=True)

    _TryStar = _Try

    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        for name in node.names:
            frame = self.scope.outer or self.scope
            while frame.outer is not None and (isinstance(node, ast.Global) or name not in frame.slots):
                frame = frame.outer
            self.scope.redirected[name] = frame

    _Nonlocal = _Global

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self._Lambda(node)
        function.helper = None if type(node) is Folded else recognise(node)
        if self.scope is not self.frame:
            function.scope = self.scope.outer or self.scope  # a method does not see its class's variables
        self.trace.functions.append(function)
        value: Value = function
        for written in node.decorator_list[::-1]:
            if isinstance(written, ast.Attribute) and written.attr in ("setter", "deleter"):
                self.write(self.scope, f"{node.name}.{written.attr}", function, node)
                return
            decorator = self.evaluate(written)
            if self._is_own_callable(decorator) and self._is_own_callable(
                result := self.call(decorator, (value,), {}, written)
            ):
                value = result
            else:
                function.decorators.append(decorator)
            if type(decorator) is Op and decorator.name == ".command":
                self.commands.setdefault(decorator.args[0], []).append(function)
            self._add_variant(decorator, function)
        self.write(self.scope, node.name, value, node)

    def _is_own_callable(self, value: Value) -> bool:
        """A descriptor is not: it gives something else where it is a method."""
        if type(value) is Choice:
            return all(map(self._is_own_callable, options(value)))
        if type(value) is Bound:
            return self._is_own_callable(value.callee)
        if type(value) is Object:
            return bool(self.special(value, "__call__")) and not self.special(value, "__get__")
        return type(value) is Function or type(value) is Class

    def _add_variant(self, decorator: Value, variant: Function) -> None:
        """After `@general.register`, the name of a `singledispatch` function stands for any of its variants."""
        if type(decorator) is not Op or (decorator.name != ".register" and key_of(decorator) != "register"):
            return
        general = options(decorator.args[0])[0]
        if type(general) is Function and decorated_with(general, "functools.singledispatch"):
            name = getattr(general.node, "name", "")
            self.write(general.scope, name, self.either([decorator.args[0], variant]), variant.node)

    def _ClassDef(self, node: ast.ClassDef) -> None:
        if (helper := recognise(node)) is not None:
            self.write(self.scope, node.name, self.library(f"helper.{helper}"), node)
            return
        bases = [self.evaluate(each) for each in node.bases]
        varying = next((each for each in bases if _is_one_of_several_classes(each)), None)

        def define(chosen: Value) -> Value:
            return self._define_class(node, [chosen if each is varying else each for each in bases])

        defined = self.alternatives(node, define, options(varying), varying.conditions) if varying else define(NONE)
        self.write(self.scope, node.name, defined, node)

    def _define_class(self, node: ast.ClassDef, bases: list[Value]) -> Value:
        cls = Class(node, self.scope.source)
        for base in members(bases, depth=0):
            if type(base) is Class:
                cls.lineage = [each for each in cls.lineage if each not in base.lineage] + base.lineage
                cls.base = base.base if base.base in WRAPPERS else cls.base or base.base
                cls.fields, cls.meta = cls.fields + base.fields, cls.meta or base.meta
                cls.is_own_data |= base.is_own_data
            elif type(base) is Lib and base.name == "typing.NamedTuple":
                cls.is_tuple = True
            elif type(base) is Lib and not base.name.startswith(_PLAIN_BASES):
                cls.is_own_data |= base.name in _KEEP_THEIR_DATA
                cls.base = (
                    base.name if base.name in WRAPPERS else cls.base or _CONTAINER_BASES.get(base.name, base.name)
                )
        wrappers = [at for at, base in enumerate(bases) if type(base) is Lib and base.name in WRAPPERS]
        cls.wrapper_base = node.bases[wrappers[0]] if wrappers else None
        for meta in (self.evaluate(each.value) for each in node.keywords if each.arg == "metaclass"):
            cls.meta = meta if type(meta) is Class else cls.meta
        cls.fields = list(dict.fromkeys([*cls.fields, *field_names(node)]))
        outer, place, defined = self.scope, self.place, len(self.trace.functions)
        self.scope = Frame(outer.source, outer)
        self.scope.time = self.tick()
        self.run_block(node.body)
        cls.slots, self.scope, self.place = self.scope.slots, outer, place
        for function in self.trace.functions[defined:]:
            function.owner = function.owner or cls
        for name, member in list(cls.slots.items()):
            if naming := self.special(member, "__set_name__"):
                self.call(naming, (cls, Const(name)), {}, node)
        hooks = (each.slots.get("__init_subclass__") for each in cls.lineage[1:])
        if type(hook := next(filter(None, hooks), None)) is Function:
            self.call(hook, (cls,), {each.arg: self.evaluate(each.value) for each in node.keywords if each.arg}, node)
        value: Value = cls
        for written in node.decorator_list[::-1]:
            if self._is_own_callable(decorator := self.evaluate(written)):
                result = self.call(decorator, (value,), {}, written)
                value = result if type(result) is Class or type(result) is Function else value
        return value


def _is_one_of_several_classes(base: Value) -> TypeGuard[Choice]:
    return type(base) is Choice and sum(type(each) is Class for each in options(base)) > 1


def _catcher(node: ast.Raise, blocks: tuple[Within, ...]) -> ast.ExceptHandler | None:
    """The handler that names this very error, and so may read what it carries."""
    name = last_name(node.exc.func) if type(node.exc) is ast.Call else ""
    handlers = (each for block in blocks[::-1] for each in getattr(block.node, "handlers", ()) if each.name)
    own = (each for each in handlers if name in map(last_name, ast.walk(each.type)))
    return next(own, None) if name not in ("", "Exception") else None


def _are_installed(names: list[str]) -> bool:
    """apex was. Any library that we know nothing of may be missing, and its stand-in then runs."""
    packages = {name.partition(".")[0] for name in names}
    return "apex" in packages or not any(is_third_party(f"{each}.") for each in packages)


def _is_set_up_already(node: ast.If, test: Value) -> bool:
    """Whether this is an `if self.x is None: self.x = ...` that has run before. What it made then will do."""
    if type(test) is not Op or test.name != "is" or test.args[1] is not NONE or node.orelse:
        return False
    made = (each for each in options(test.args[0]) if type(each) is Object and each.cls)
    is_kept = isinstance(node.test, ast.Compare) and isinstance(node.test.left, ast.Attribute)
    return is_kept and any(guard.node is node for each in made for guard in each.place.guards)


def _switches_training(node: ast.If) -> bool:
    """As `if is_training:` does. A switch of precision has a backward pass on either side."""
    body, orelse = (
        {getattr(each, "attr", "") for line in arm for each in ast.walk(line)} for arm in (node.body, node.orelse)
    )
    return "backward" in body - orelse and "initialize" not in body
