"""Attributes, classes and modules that a program reaches through a name that it computes."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from codemods.index.builtins import means
from codemods.index.memory import NONE
from codemods.index.objects import attributes_like, is_module
from codemods.index.overrides import Overrides
from codemods.index.syntax import argument_node
from codemods.index.texts import ANYTHING, matching, patterns
from codemods.index.values import (
    Choice,
    Class,
    Const,
    Function,
    Lib,
    Object,
    Op,
    Package,
    Value,
    is_op,
    is_unsettled,
    options,
)

_Step: TypeAlias = Callable[[Package, str, ast.AST], list[Value]]


@dataclass(eq=False, slots=True, kw_only=True)
class ByName(Overrides):
    @abstractmethod
    def submodules_like(self, package: Package, pattern: str, node: ast.AST) -> list[Value]: ...

    @abstractmethod
    def import_module(self, dotted: str) -> Value: ...

    @means("builtins.getattr", ".__getattr__", ".__getattribute__", ".get_submodule")
    def _getattr(self, op: Op) -> Value | None:
        if len(op.args) < 2:
            return None
        owners, known = options(op.args[0]), self.known(op.args[1])
        if len(op.args) == 3 and known and isinstance(known.value, str):
            found = [self.find(each, known.value, op.node) or op.args[2] for each in owners]
            is_computed = type(op.args[2]) is Op and op.args[2] not in owners
            may_lack = any((each, known.value) in self.optional for each in owners)
            may_lack = may_lack or (is_computed and any(type(each) is Lib or is_op(each, "attr") for each in found))
            return self.either([*found, op.args[2] if may_lack else None])
        return self.either([self.member_named(each, op.args[1], op.node) for each in owners])

    @means("builtins.setattr", ".__setattr__", "builtins.object.__setattr__")
    def _setattr(self, op: Op) -> Value | None:
        if len(op.args) != 3:
            return None
        for owner in self.attribute_holders(op.args[0]):
            if type(owner) is not Const:
                self._set_named(owner, op.args[1], op.args[2], op.node)
        return NONE

    def _set_named(self, owner: Value, name: Value, value: Value, node: ast.AST) -> None:
        """Where the name is not certain, each attribute that fits it may keep its value."""
        spelled = patterns(name)
        if len(spelled) == 1 and ANYTHING not in spelled[0]:
            self.set_attribute(owner, spelled[0], value, node, owner)
            return
        self.write(owner, f"<{self.time}>", value, node)
        if spelled == [ANYTHING] and not any(type(each) is Object or is_module(each) for each in options(value)):
            self.override(owner, value, node)
            self.override_wholes(owner, value, node)
        for each in attributes_like(owner, spelled):
            self.write(owner, each, self.either([owner.slots.get(each), value], [name]))

    @means("builtins.issubclass")
    def _issubclass(self, op: Op) -> None:
        """Where the test has been passed, a variable holds only the classes that pass it."""
        written, asked = argument_node(op.node, 0), op.argument(1)
        if isinstance(written, ast.Name) and written.id in self.scope.slots and type(asked) is Class:
            given = options(op.args[0])
            passing = [each for each in given if type(each) is Op or (type(each) is Class and asked in each.lineage)]
            if 0 < len(passing) < len(given) and not is_unsettled(op.args[0]):
                split = Choice([self.either(passing), op.args[0]], [op], self.place, self.tick())
                split.test = op
                self.write(self.scope, written.id, split)

    @means("importlib.import_module")
    def _import_by_name(self, op: Op) -> Value | None:
        name, modules = op.argument(0, "name") or NONE, list[Value]()
        # A package that imports all its modules fills registries, whose every combination is too much to follow.
        frame = self.place.frame
        loads_plugins = bool(self._loops) and frame.function is None and frame.source is not self.trace.entry
        package = self.known(op.argument(1, "package"))
        for written in patterns(name):
            is_relative = written.startswith(".") and not written.startswith("..")
            pattern = f"{package.value}{written}" if package and package.value and is_relative else written
            first, *rest = pattern.split(".")
            if ANYTHING not in pattern:
                modules.append(self.import_module(pattern))
            elif first.isidentifier() and not loads_plugins:
                modules += self._along(self.import_module(first), rest, self.submodules_like, op) or [op]
            else:
                modules.append(op)
        return None if modules == [op] else self.either(modules, [name])

    @means("builtins.eval")
    def _eval(self, op: Op) -> Value | None:
        """Only of a name in a package of the project, `eval("models." + name + ".build")`, or of an attribute."""
        (pattern, *others) = patterns(op.argument(0) or NONE)
        first, *rest = pattern.split(".")
        if others or len(op.args) > 1 or not first.isidentifier() or not rest:
            return None
        start = self.variable(first)
        if type(start) is Object and len(rest) == 1 and rest[0].replace(ANYTHING, "_").isidentifier():
            return self.member_named(start, Const(rest[0]), op.node)
        found = self._along(start, rest, self._members_like, op)
        return self.either(found, op.args) if found else None

    def _along(self, start: Value, steps: list[str], step: _Step, op: Op) -> list[Value]:
        """Where the parts of a dotted pattern lead. What is no package of the project stands for all below it."""
        found: list[Value] = [start] if type(start) is Package else []
        for pattern in steps:
            reached = (step(each, pattern, op.node) if type(each) is Package else [op] for each in found)
            found = [value for values in reached for value in values]
        return [each for each in found if type(each) is not Package or each.frame]

    def _members_like(self, package: Package, pattern: str, node: ast.AST) -> list[Value]:
        slots = package.frame.slots if package.frame else {}
        members = [slots[name] for name in matching(slots, [pattern])]
        members += self.submodules_like(package, pattern, node) if pattern not in slots else ()
        return [each for each in members if isinstance(each, (Class, Function, Package))]
