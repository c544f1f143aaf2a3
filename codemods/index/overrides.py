"""Library calls that replace attributes or globals by names that only a run knows."""

from __future__ import annotations

import re
from abc import abstractmethod
from dataclasses import dataclass

from codemods.index.builtins import means
from codemods.index.callbacks import Callbacks
from codemods.index.expectations import NO_LAUNCHER
from codemods.index.memory import NONE
from codemods.index.texts import patterns
from codemods.index.values import Choice, Const, Op, Value, key_of, options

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
