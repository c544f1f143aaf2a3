"""Library calls that replace attributes or globals by names that only a run knows."""

from __future__ import annotations

import ast
import re
from abc import abstractmethod
from dataclasses import dataclass

from codemods.index.builtins import means
from codemods.index.callbacks import Callbacks
from codemods.index.expectations import NO_LAUNCHER
from codemods.index.memory import NONE
from codemods.index.objects import has_identity
from codemods.index.texts import patterns
from codemods.index.values import Choice, Const, Keywords, Object, Op, Value, constant, is_op, key_of, options

_STARTS_WITH_A_PART = re.compile(r"(\w+)[.[]")


@dataclass(eq=False, slots=True, kw_only=True)
class Overrides(Callbacks):
    @abstractmethod
    def variable(self, name: str) -> Value: ...

    def namespace_of(self, mapping: Value) -> list[Value]:
        """Whose attributes or globals a dict holds."""
        if type(mapping) is Choice:
            return [owner for each in options(mapping) for owner in self.namespace_of(each)]
        if type(mapping) is not Op:
            return []
        is_local = mapping.name in ("builtins.locals", "builtins.vars") and not mapping.args
        if mapping.name == "builtins.globals" or (is_local and mapping.place.frame.function is None):
            return [self.trace.modules[mapping.place.source.path]]
        is_attributes = mapping.name == "builtins.vars" or (mapping.name == "attr" and key_of(mapping) == "__dict__")
        return self.attribute_holders(mapping.args[0]) if is_attributes and mapping.args else []

    def attribute_holders(self, owner: Value) -> list[Value]:
        """Its options, with a module's variables in the place of `sys.modules[__name__]`."""
        return [self._module_named(each) or each for each in options(owner)]

    def _module_named(self, value: Value) -> Value | None:
        if type(value) is not Op or value.name != "item" or getattr(value.args[0], "name", "") != "sys.modules":
            return None
        return next((each for each in self.trace.modules.values() if each.slots["__name__"] is value.args[1]), None)

    @means(".__setitem__", "builtins.dict.__setitem__", "operator.setitem")
    def _set_item(self, op: Op) -> None:
        if len(op.args) == 3:
            self.store_item(op.args[0], op.args[1], op.args[2], op.node)

    @means(".update")
    def _update_namespace(self, op: Op) -> None:
        for owner in self.namespace_of(op.args[0]):
            self.override(owner, self.op("unknown", (*op.args[1:], *op.kwargs.values()), op.node), op.node)
            self.take_objects(
                owner, {k: v for each in op.args[1:] for k, v in self._named_in(each).items()} | op.kwargs, op.node
            )

    def _named_in(self, mapping: Value) -> Keywords:
        if is_op(mapping, "builtins.locals"):
            return {str(name): value for name, value in self.scope.slots.items()}
        is_dict = type(mapping) is Object and mapping.kind == "dict"
        return (
            {str(name): value for name, value in self.entries(mapping)} if type(mapping) is Object and is_dict else {}
        )

    def take_objects(self, owner: Value, named: Keywords, node: ast.AST) -> None:
        """Models, loaders and code that are assigned through `__dict__` or `globals()`. Settings stay unknown."""
        for name, value in named.items() if type(owner) is not Const else ():
            if name != "**" and value is not owner and any(map(has_identity, options(value))):
                self.write(owner, name, value, node)

    def take_namespace(self, owner: Value, mapping: Value, node: ast.AST) -> None:
        for each in options(owner) if mapping is not owner else ():
            self.take_objects(each, self._named_in(mapping), node)

    def object_named(self, mapping: Value, key: Value) -> Value | None:
        """The model, loader or code that `vars(self)["name"]` stands for."""
        owners, known = self.namespace_of(mapping), constant(key)
        found = self.read(owners[0], known.value) if known and len(owners) == 1 else None
        return found if any(map(has_identity, options(found))) else None

    @means(".parse_args", ".parse_known_args")
    def _parse_into(self, op: Op) -> None:
        if op.node in self.assumptions:
            op.slots[NO_LAUNCHER] = NONE
        for owner in options(op.argument(2, "namespace")):
            if type(owner) is not Const:
                self.override(owner, self.op("unknown", (), op.node), op.node)

    @means("builtins.exec")
    def _exec(self, op: Op) -> None:
        """With no namespace of its own, it assigns globals if it stands outside any function."""
        own = [self.place.frame] if self.place.frame.function is None else []
        for owner in [*(self.namespace_of(op.args[1]) if len(op.args) > 1 else own), *self._assigned_by(op)]:
            self.override(owner, self.op("unknown", op.args[:1], op.node), op.node)

    def _assigned_by(self, run: Op) -> list[Value]:
        """The `options` of `exec(f"options.{name} = value")`."""
        starts = (_STARTS_WITH_A_PART.match(each) for each in patterns(run.argument(0) or NONE))
        return [each for start in starts if start for each in options(self.variable(start[1]))]
