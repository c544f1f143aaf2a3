"""Constants in the source that switch code off. We take them as they stand, and so never read that code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from codemods.index.memory import NONE
from codemods.index.objects import is_module
from codemods.index.syntax import last_name, slot_of, targets
from codemods.index.values import Class, Const, Object, Place, Value, Write
from codemods.model.program import Program

_REPORTS = ("print", "format", "debug", "info", "warn", "warning", "error", "exit")
_STEERS = (ast.Break, ast.Continue, ast.Return, ast.AugAssign)


class Switch(NamedTuple):
    node: ast.expr  # where a test reads it
    place: Place
    set_at: str  # a file and a line


class Switches:
    def __init__(self, program: Program) -> None:
        self.trace = program.trace

    def find(self) -> list[Switch]:
        """Each with the first test that it decides."""
        found: dict[object, Switch] = {}
        for statement, (place, *_) in self.trace.runs.items():
            if type(statement) is ast.If and any(map(self._is_passed_over, (statement.body, statement.orelse))):
                for switch in self._read_by(statement.test, place):
                    found.setdefault((switch.set_at, slot_of(switch.node)), switch)
        return list(found.values())

    def _is_passed_over(self, arm: list[ast.stmt]) -> bool:
        if not arm or not self.trace.runs.keys().isdisjoint(arm) or type(arm[-1]) is ast.Raise:
            return False
        return any(_may_matter(node) for statement in arm for node in ast.walk(statement))

    def _read_by(self, test: ast.expr, place: Place) -> Iterator[Switch]:
        for node in (each for each in ast.walk(test) if isinstance(each, (ast.Name, ast.Attribute, ast.Subscript))):
            if set_at := self._assignment(node, place) or self._class_variable(node, place):
                yield Switch(node, place, set_at)

    def _assignment(self, node: ast.expr, place: Place) -> str:
        value = self.trace.value_of(node, place)
        if value is None or value is NONE:  # an item, also of a dict that has its keys as attributes, goes by its key
            key = ("[]", node.attr) if value is None and type(node) is ast.Attribute else slot_of(node)
            earlier = (each for each in self.trace.writes_to(key) if each.time < place.time)
            write = next((each for each in earlier if value in (None, each.new) and _spells_out(each)), None)
        else:
            write = self._spelled_out.get(value)
        if write is None:
            return ""
        # What a file also assigns elsewhere is the program's state, and not the user's choice.
        rivals = (each for each in self.trace.writes_to(write.key) if each.place.source is write.place.source)
        return str(write.place) if all(each.node in (None, write.node) for each in rivals) else ""

    @cached_property
    def _spelled_out(self) -> dict[Value | None, Write]:
        return {each.new: each for each in self.trace.writes[::-1] if _spells_out(each)}

    def _class_variable(self, node: ast.expr, place: Place) -> str:
        if type(node) is not ast.Attribute or self.trace.writes_to(node.attr):
            return ""
        owner = self.trace.value_of(node.value, place)
        cls = owner.cls if type(owner) is Object and not is_module(owner) else owner
        if type(cls) is not Class or cls.base.startswith("enum.") or type(cls.member(node.attr)) is not Const:
            return ""
        lines = ((each.source.path, statement) for each in cls.lineage for statement in each.node.body)
        return next((f"{path}:{s.lineno}" for path, s in lines if node.attr in map(last_name, targets(s))), "")


def _may_matter(node: ast.AST) -> bool:
    return isinstance(node, _STEERS) or (type(node) is ast.Call and last_name(node.func) not in _REPORTS)


def _spells_out(write: Write) -> bool:
    if type(write.new) is not Const or write.node is None or write.place.loops or is_module(write.owner):
        return False
    return isinstance(getattr(write.place.statement, "value", None), (ast.Constant, ast.Dict))
