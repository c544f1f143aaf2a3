"""Settings that have a default in the code, and that a run may replace by name: from a file or the command line."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.builtins import means
from codemods.index.callbacks import Callbacks
from codemods.index.values import Choice, Class, Const, Object, Op, Package, Value, key_of, options


@dataclass(eq=False, slots=True, kw_only=True)
class Overrides(Callbacks):
    def override(self, owner: Value, given: Value, node: ast.AST) -> None:
        """Each constant attribute or global may now be `given`."""
        holder = (owner.frame or owner) if type(owner) is Package else owner
        cls = owner.cls if type(owner) is Object else owner if type(owner) is Class else None
        defaults = {key: value for each in (cls.lineage[::-1] if cls else ()) for key, value in each.slots.items()}
        for key, value in {**defaults, **holder.slots}.items():
            if isinstance(key, str) and not key.startswith("__") and is_setting(value):
                self.write(holder, key, self.either([value, given]), node)

    def namespace_of(self, mapping: Value) -> list[Value]:
        """Whose attributes or globals a dict holds."""
        if type(mapping) is Choice:
            return [owner for each in options(mapping) for owner in self.namespace_of(each)]
        if type(mapping) is not Op:
            return []
        if mapping.name == "builtins.globals":
            return [self.trace.modules[mapping.place.source.path]]
        is_attributes = mapping.name == "builtins.vars" or (mapping.name == "attr" and key_of(mapping) == "__dict__")
        return options(mapping.argument(0)) if is_attributes else []

    @means(".update")
    def _update_namespace(self, op: Op) -> None:
        for owner in self.namespace_of(op.args[0]):
            self.override(owner, self.op("unknown", (*op.args[1:], *op.kwargs.values()), op.node), op.node)

    @means(".parse_args", ".parse_known_args")
    def _parse_into(self, op: Op) -> None:
        for owner in options(op.argument(2, "namespace")):
            if type(owner) is not Const:
                self.override(owner, self.op("unknown", (), op.node), op.node)

    @means("builtins.exec")
    def _exec(self, op: Op) -> None:
        """With no namespace of its own, it assigns globals if it stands outside any function."""
        own = [self.place.frame] if self.place.frame.function is None else []
        for owner in self.namespace_of(op.args[1]) if len(op.args) > 1 else own:
            self.override(owner, self.op("unknown", op.args[:1], op.node), op.node)


def is_setting(value: Value) -> bool:
    return all(type(each) is Const for each in options(value))
