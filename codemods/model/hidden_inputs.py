"""What an operation that we do not follow may read besides its arguments."""

from __future__ import annotations

import ast

from codemods.index.libraries import is_third_party
from codemods.index.outline import assigned_slots
from codemods.index.syntax import assigned_names
from codemods.index.trace import Trace
from codemods.index.values import (
    Bound,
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
    options,
)
from codemods.model.unfollowed import names_read
from codemods.model.wholes import LISTINGS

_UNFOLLOWED_METHODS = (
    *("__float__", "__int__", "__index__", "__abs__", "__round__", "__neg__", "__bool__", "__eq__", "__ne__"),
    *("__str__", "__repr__", "__format__", "__contains__", "__missing__", "__getattr__", "__getitem__", "__iter__"),
)


def hidden_inputs(trace: Trace, op: Op) -> list[Value]:
    if op.name == "attr":
        return _behind_attribute(trace, op)
    if op.name == "item":
        return _behind_item(trace, op)
    if op.name in ("builtins.eval", "builtins.locals", "builtins.globals"):
        return _figures(*trace.variables(op.place).values())
    if "computed" in op.kwargs and op.name != "builtins.len":
        return []  # its function was followed
    found: list[Value] = []
    for each in operands(op):
        if _is_instance(each) or op.name == "builtins.vars":
            found += _contents(each) + _read_by_special_methods(each)
        elif type(each) is Function or type(each) is Bound:
            found += carried_by(each)
        elif type(each) is Object and each.kind == "list" and op.result is None:
            found += filter(_is_instance, members(each.items, depth=0))
        elif op.name in (".values", ".items"):
            found += stored_items(each)
        elif type(each) is Op and each.slots and is_third_party(each.name):
            found += assigned_slots(each, {}).values()
    return _figures(*found) if found else found


def stored_items(value: Value) -> list[Value]:
    """What the program put under text keys of a dict that a library made."""
    slots = assigned_slots(value, {}) if type(value) is Op and value.slots else {}
    return [each for key, each in slots.items() if type(key) is tuple]


def _behind_attribute(trace: Trace, op: Op) -> list[Value]:
    owner, key = op.args[0], key_of(op)
    if type(owner) is Op and owner.name == "each" and is_op(owner.args[0], *LISTINGS) and key not in ("data", "grad"):
        return [write.new for write in trace.writes_to(key) if write.new]  # as in `layer.penalty` for every layer
    found = [each for name, each in owner.slots.items() if is_computed_key(name) or name == ("[]", key)]
    if type(owner) is not Object or owner.cls is None or not _is_instance(owner):
        return _figures(*found) if found else found
    if attributes := owner.slots.get("__dict__"):
        found += (value for each in trace.named(".update") if each.args[0] is attributes for value in inputs(each))
    is_open = found or attributes or owner.kind or _given_to_base(owner) or owner.cls.member("__getattr__")
    return _figures(*found, owner, *_read_by_special_methods(owner)) if is_open else []


def _behind_item(trace: Trace, op: Op) -> list[Value]:
    owner, key = op.args[0], key_of(op)
    if type(owner) is Object and owner.cls is None:  # one that a loop puts in later
        return _figures(*filter(_is_instance, members([owner], depth=1)))
    if type(owner) is not Op:
        return _figures(owner, *_read_by_special_methods(owner)) if _is_instance(owner) else []
    if holders := attributes_listed_by(owner):
        writes = trace.writes_to(key) if key else trace.writes
        return _figures(*(each.new for each in writes if each.new and each.owner in holders))
    found = stored_items(owner) if key is None else [owner.slots[key]] if key in owner.slots else []
    return _figures(*found) if found else found


def attributes_listed_by(mapping: Value) -> list[Value]:
    """The objects that `mapping` is the `vars` or the `__dict__` of."""
    is_listing = is_op(mapping, "builtins.vars") or (type(mapping) is Op and key_of(mapping) == "__dict__")
    return options(mapping.argument(0)) if type(mapping) is Op and is_listing else []


def _read_by_special_methods(value: Value) -> list[Value]:
    """The variables outside it that `float`, `in`, `str` and their kin may read through an instance."""
    cls = value.cls if type(value) is Object else None
    methods = map(cls.member, _UNFOLLOWED_METHODS) if cls else ()
    return [each for method in methods if type(method) is Function for each in _closure(method)]


def _given_to_base(instance: Object) -> list[Value]:
    """The arguments of a constructor that we do not follow, as that of a dict or of a class of attrs."""
    return list(inputs(instance.init)) if instance.init and instance.cls else []


def _is_instance(value: Value) -> bool:
    return type(value) is Object and value.cls is not None and _is_plain(value)


def _is_plain(value: Object) -> bool:
    return value.kind != "iterator" and not value.kind.startswith(("torch", "apex.", "helper."))


def _contents(value: Value) -> list[Value]:
    return [*value.contents(), *_given_to_base(value)] if type(value) is Object else [*value.slots.values()]


def carried_by(callee: Value) -> list[Value]:
    if type(callee) is Bound:
        return [*callee.args, *callee.kwargs.values(), *carried_by(callee.callee)]
    return _closure(callee) if type(callee) is Function else []


def _closure(function: Function) -> list[Value]:
    own = {each.arg for each in function.nodes if type(each) is ast.arg}
    own |= set() if isinstance(function.node, ast.Lambda) else assigned_names(function.node.body)
    scopes = ((name, function.scope.scope_of(name)) for name in names_read(function.node) - own)
    return [scope.slots[name] for name, scope in scopes if scope]


def _figures(*values: Value) -> list[Value]:
    """The results of operations among some values, and in the instances and containers that those hold."""
    found, opened = members(values, depth=0), set()
    for each in found:
        if type(each) is Object and _is_plain(each) and each not in opened:
            opened.add(each)
            found += members(_contents(each), depth=0)
    return [each for each in found if type(each) is Op]
