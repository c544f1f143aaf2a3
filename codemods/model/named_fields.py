"""Whether `batch["name"]` has an element for each sample, or holds several tensors. Only its use can tell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from codemods.index.values import Op, Value, constant, is_op, key_of, options
from codemods.model import tensor_ops as table
from codemods.model.fields import Fields
from codemods.model.program import Program

_ELEMENTWISE = table.ELEMENTWISE - {"+", "*", "==", "!="}  # lists have those too
_FOR_TENSORS = {*_ELEMENTWISE, *table.REDUCING, *table.RESHAPING, "cuda", "to", "size", "float", "long"}
_FOR_ONE_SAMPLE = (".item", "builtins.int", "builtins.float", ".startswith", ".endswith", ".lower", ".upper")
_FOR_DICTS = (".get", ".pop", ".keys", ".items", ".values")

Entry = tuple[Value, str]


class NamedFields:
    def __init__(self, program: Program) -> None:
        self.program = program

    def is_per_sample(self, value: Value) -> bool:
        """Whether an index into it is sure to pick samples: it is used as a tensor, or an item as a text or number."""
        return any(entry in self._per_sample for entry in _entries(options(value)))

    def may_hold_texts(self, value: Value) -> bool:
        """Whether `"a" in value` may look at the samples: it is an entry, and nothing shows that it is a dict."""
        entries = _entries(options(value))
        return bool(entries) and not any(_is_for_dicts(use) for entry in entries for _, use in self._uses[entry])

    @cached_property
    def _uses(self) -> dict[Entry, list[tuple[Op, Op]]]:
        """Each read of an entry, with an op that takes it as its first operand."""
        found: dict[Entry, list[tuple[Op, Op]]] = defaultdict(list)
        for read in self.program.trace.named("item"):
            if entry := _entry(read):
                found[entry] += ((read, use) for use in self._users[read])
        return found

    @cached_property
    def _users(self) -> dict[Value, list[Op]]:
        found: dict[Value, list[Op]] = defaultdict(list)
        for op in self.program.trace.ops:
            if op.args and is_op(op.args[0], "item"):
                found[op.args[0]].append(op)
        return found

    @cached_property
    def _per_sample(self) -> set[Entry]:
        shown = {entry for entry, uses in self._uses.items() if any(self._shows_samples(*each) for each in uses)}
        return shown | _entries(self.program.derive(Fields).classes)

    def _shows_samples(self, read: Op, use: Op) -> bool:
        if use.name == "item":
            return not _is_for_dicts(use) and any(map(_is_for_one_sample, self._users[use]))
        if any(guard.place.time > read.time for guard in use.place.guards):
            return False  # a test of its type may come first
        return key_of(use) == "shape" or table.short_name(use) in _FOR_TENSORS


def _entries(values: Iterable[Value]) -> set[Entry]:
    return set(filter(None, map(_entry, values)))


def _entry(read: Value) -> Entry | None:
    if type(read) is not Op or read.name != "item" or not isinstance(name := key_of(read), str):
        return None
    holder = read.args[0]
    while type(holder) is Op and holder.name == "setitem":
        holder = holder.args[0]
    return holder, name


def _is_for_one_sample(use: Op) -> bool:
    is_text = use.name in ("==", "!=") and isinstance(getattr(constant(use.args[1]), "value", None), str)
    return is_text or use.name in _FOR_ONE_SAMPLE


def _is_for_dicts(use: Op) -> bool:
    return use.name in _FOR_DICTS or (use.name == "item" and isinstance(key_of(use), str))
