"""What an operation that we do not follow may read besides its arguments."""

from __future__ import annotations

import ast

from codemods.index.outline import assigned_slots
from codemods.index.syntax import assigned_names
from codemods.index.trace import Trace
from codemods.index.values import (
    Bound,
    Frame,
    Function,
    Object,
    Op,
    Value,
    inputs,
    is_computed_key,
    is_op,
    key_of,
    members,
    operands,
)
from codemods.model.unfollowed import names_read
from codemods.model.wholes import LISTINGS

_PLAIN = ("", "list", "tuple", "dict")


def hidden_inputs(trace: Trace, op: Op) -> list[Value]:
    if op.name == "attr":
        return _behind_attribute(trace, op)
    if op.name in ("builtins.eval", "builtins.locals", "builtins.globals"):
        return _figures(*trace.variables(op.place).values())
    if op.name == "item" and type(op.args[0]) is Object and op.args[0].cls is None:  # one that a loop puts in later
        return _figures(*filter(_is_instance, members(op.args[:1], depth=1)))
    if op.name == "item" and type(op.args[0]) is Object:
        return _figures(*_filled_with(op.args[0]), *(_contents(op.args[0]) if _is_instance(op.args[0]) else ()))
    if "computed" in op.kwargs and op.name != "builtins.len":
        return []  # its function was followed
    found: list[Value] = []
    for each in operands(op):
        if _is_instance(each) or op.name == "builtins.vars":
            found += _contents(each)
        elif op.name in (".values", ".items"):
            found += stored_items(each)
        elif type(each) is Function or type(each) is Bound:
            found += _carried_by(each)
    return _figures(*found) if found else found


def stored_items(value: Value) -> list[Value]:
    """What the program put under text keys of a dict that a library made."""
    slots = assigned_slots(value, {}) if type(value) is Op and value.slots else {}
    return [each for key, each in slots.items() if type(key) is tuple]


def _behind_attribute(trace: Trace, op: Op) -> list[Value]:
    owner, key = op.args[0], key_of(op)
    if type(owner) is Op and owner.name == "each" and is_op(owner.args[0], *LISTINGS) and key not in ("data", "grad"):
        return [write.new for write in trace.writes_to(key) if write.new]  # as in `layer.penalty` for every layer
    if unlisted := [each for name, each in owner.slots.items() if is_computed_key(name)]:
        return _figures(*unlisted, *(_contents(owner) if _is_instance(owner) else ()))
    if type(owner) is not Object or owner.cls is None or owner.kind not in _PLAIN:
        return []
    if given := _filled_with(owner):
        return _figures(*given, *owner.contents())
    if attributes := owner.slots.get("__dict__"):
        updates = (each for each in trace.named(".update") if each.args[0] is attributes)
        return _figures(*owner.contents(), *(value for each in updates for value in inputs(each)))
    return _figures(*owner.contents()) if owner.cls.member("__getattr__") else []


def _filled_with(instance: Object) -> list[Value]:
    """What a subclass of a list or a dict gave to the constructor of that."""
    return list(inputs(instance.init)) if instance.init and instance.kind and instance.kind in _PLAIN else []


def _is_instance(value: Value) -> bool:
    return type(value) is Object and value.cls is not None and value.kind in _PLAIN


def _contents(value: Value) -> list[Value]:
    return value.contents() if type(value) is Object else [*value.slots.values()]


def _carried_by(callee: Value) -> list[Value]:
    if type(callee) is Bound:
        return [*callee.args, *callee.kwargs.values(), *_carried_by(callee.callee)]
    return _closure(callee) if type(callee) is Function else []


def _closure(function: Function) -> list[Value]:
    own = {each.arg for each in ast.walk(function.node) if type(each) is ast.arg}
    own |= set() if isinstance(function.node, ast.Lambda) else assigned_names(function.node.body)
    found = []
    for name in names_read(function.node) - own:
        scope: Frame | None = function.scope
        while scope is not None and name not in scope.slots:
            scope = scope.outer
        found += [scope.slots[name]] if scope else []
    return found


def _figures(*values: Value) -> list[Value]:
    """The results of operations among some values, and in the instances and containers that those hold."""
    found, opened = members(values, depth=0), set()
    for each in found:
        if type(each) is Object and each.kind in _PLAIN and each not in opened:
            opened.add(each)
            found += members(each.contents(), depth=0)
    return [each for each in found if type(each) is Op]
