"""A seed of None is no seed: numpy and Python then ask the system, and scikit-learn takes numpy's global generator."""

from __future__ import annotations

from functools import cached_property

from codemods.index.expectations import is_parsed_arguments, option_name
from codemods.index.memory import NONE
from codemods.index.values import Op, Value, all_origins, key_of, options
from codemods.model.program import Program


class AbsentSeeds:
    def __init__(self, program: Program) -> None:
        self.trace = program.trace

    def may_lack(self, call: Op, seed: Value) -> bool:
        if seed is NONE:
            return True
        if not any(map(self._may_be_none, options(seed))):
            return False
        is_tested = seed in all_origins(guard.test for guard in call.place.guards)
        return not is_tested and not any(seed in op.args for op in self.trace.named("torch.manual_seed"))  # it raises

    def _may_be_none(self, value: Value) -> bool:
        if type(value) is Op and value.name == "attr" and is_parsed_arguments(value.args[0]):
            return key_of(value) in self._without_default
        return value is NONE

    @cached_property
    def _without_default(self) -> set[str]:
        flags = (op for op in self.trace.named(".add_argument") if op.kwargs.keys().isdisjoint(("required", "action")))
        optional = (op for op in flags if str(getattr(op.argument(1), "value", "")).startswith("-"))
        return {option_name(op) for op in optional if op.kwargs.get("default", NONE) is NONE}
