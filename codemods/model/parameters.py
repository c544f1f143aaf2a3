"""Which weights a module or an optimizer holds, and which of them a loss depends on."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import cache

from codemods.index.expectations import is_parsed_arguments
from codemods.index.gradients import is_layer, is_parameter
from codemods.index.libraries import gives_unseen, is_standard
from codemods.index.names import MODULE
from codemods.index.objects import is_module
from codemods.index.trace import Trace
from codemods.index.values import (
    Choice,
    Class,
    Object,
    Op,
    Value,
    fed_by,
    inputs,
    is_op,
    key_of,
    members,
    options,
    origins,
    reached,
    root_of,
)
from codemods.model.wholes import LISTINGS, taken_from, wholes_of

_ADDING = (".add_param_group", ".add_module", ".append", ".extend", ".insert", ".update", ".add", "+", ".__init__")
_COPYING = ("copy.deepcopy", "torch.nn.TransformerEncoder", "torch.nn.TransformerDecoder")
_BORROWING = ("each", "builtins.list", "builtins.tuple", "copy.deepcopy")
_SEEN_THROUGH: set[Value] = set()  # calls with no opaque receiver: a buffer that is changed in place has thousands


def is_opaque(value: Value) -> bool:
    """Something that may be a module, made by code that we cannot see."""
    if type(value) is Object:
        return (
            value.cls is not None and bool(value.kind) and not value.kind.startswith("torch.") and value.kind != "dict"
        )
    if type(value) is Class:  # as in `Tagger.from_pretrained(...)`
        return bool(value.base) and not value.base.startswith("torch.") and value.base not in ("dict", "list")
    if type(value) is not Op:
        return False
    if value.name[0] == ".":
        return value not in _SEEN_THROUGH and _has_opaque_receiver(value)
    return gives_unseen(value.name)


def _has_opaque_receiver(call: Op) -> bool:
    """At the start of a chain of calls. In a loop, a variable also holds what is computed from it later."""
    seen: set[Value] = set()
    pending = [call]
    for op in pending:
        for each in options(op.args[0]):
            if each.time < op.time and each not in seen and each not in _SEEN_THROUGH:
                seen.add(each)
                if type(each) is Op and each.name[0] == ".":
                    pending.append(each)
                elif is_opaque(each):
                    return True
    _SEEN_THROUGH.update(pending)
    return False


@cache
def parts_of(module: Value) -> tuple[Value, ...]:
    """The module and every module, parameter or unknown thing that is registered in it."""
    found: list[Value] = []
    seen, pending = {module}, [module]
    while pending:
        current = pending.pop()
        children: Sequence[Value] = ()
        if type(current) is Op:
            children = _held_by(current, current is module)
            found.append(current)
        elif type(current) is Choice:
            children = options(current)
        elif type(current) is Object and (current is module or current.kind not in ("", "list", "tuple", "dict")):
            children = current.contents()
            found.append(current)
        for child in children:
            if child not in seen:
                seen.add(child)
                pending.append(child)
    return tuple(found)


def _held_by(op: Op, is_root: bool) -> Sequence[Value]:
    if op.name in ("attr", "item") and any(_lends_parts(each, op) for each in options(root_of(op))):
        return options(root_of(op)) if is_root else op.args[:1]
    if not is_layer(op) and (not is_root or is_parameter(op)):
        return ()
    held = [each for each in op.slots.values() if not is_op(each, "attr")] if op.slots else []
    for each in () if op.name in _COPYING else inputs(op):
        if type(each) is Object or (type(each) is Op and is_layer(each)):
            held.append(each)
    return held


def _lends_parts(whole: Value, part: Op) -> bool:
    if part.name == "item" and not (type(whole) is Op and whole.is_called and whole.name != "torch.load"):
        return False
    return is_layer(whole) or is_opaque(whole) or _is_borrowed(whole)


def _is_borrowed(value: Value) -> bool:
    """Layers that are taken or copied out of a library's model, as in `Sequential(*list(net.children())[:-1])`."""
    if type(value) is not Op or value.name not in _BORROWING or not value.args:
        return False
    if not value.is_called:
        return value.name == "copy.deepcopy" and any(is_layer(root_of(each)) for each in options(value.args[0]))
    return any(is_op(each, *LISTINGS) or is_module(each) or _is_foreign(each) for each in wholes_of(value.args[0]))


def _is_foreign(value: Value) -> bool:
    return type(value) is Op and gives_unseen(value.name) and not _is_plain(value)


def _is_plain(op: Op) -> bool:
    return is_standard(op.name) or is_parsed_arguments(op)


def _may_be_model(value: Value) -> bool:
    """Models hold options and other foreign things too."""
    return type(value) is not Op or (value.is_called and not _is_plain(value))


@cache
def weights_of(module: Value) -> frozenset[Value]:
    """The layers and parameters of a module. Where we cannot see them, the unknown thing stands for them."""
    roots = options(module)
    return frozenset(
        part
        for part in parts_of(module)
        if is_layer(part)
        or is_op(part, "torch.nn.Parameter")
        or _is_borrowed(part)
        or (_may_be_model(part) and is_opaque(part))
        or (part in roots and type(part) is Op)
    )


def forget_modules() -> None:
    """One remembered module keeps its whole program in memory."""
    _SEEN_THROUGH.clear()
    parts_of.cache_clear()
    weights_of.cache_clear()


def may_have_batchnorm(module: Value) -> bool:
    names = (getattr(each, "name", None) or getattr(each, "kind", "") for each in weights_of(module))
    return any("BatchNorm" in name or not name.startswith("torch.nn.") for name in names)


def _is_computed(value: Value) -> bool:
    """The result of a model or a layer is a tensor like any other, and lists none of the weights that made it."""
    if type(value) is not Op:
        return False
    if value.name == "call":
        return is_module(value.args[0])
    return value.name in ("output", "alike") or value.name.startswith("torch.nn.functional.")


def weights_listed(listing: Value) -> set[Value]:
    """The weights in something like `[{"params": net.parameters()}, {"params": [scale]}]`."""
    found: set[Value] = set()

    def is_end(value: Value) -> bool:
        if type(value) is Op and value.name in LISTINGS:
            return not any(is_op(root_of(each), "each") for each in options(value.args[0]))  # a part of another listing
        return is_layer(value) or is_parameter(value)

    for value in origins(listing, stop=lambda each: is_end(each) or _is_computed(each)):
        if type(value) is Op and value.name in LISTINGS:
            found |= weights_of(value.args[0]) if is_end(value) else set()
        elif is_end(value):
            found.add(value)
        elif type(value) is Op and (value.name == "builtins.vars" or key_of(value) == "__dict__"):
            held = members((each for owner in options(value.argument(0)) for each in owner.slots.values()), depth=0)
            found = found.union(*(weights_of(each) for each in held if is_module(each)))
        elif type(value) is Object and value.cls is not None:
            found |= weights_of(value) if value.kind == MODULE else set()
        elif (
            type(value) is Op
            and value.name.startswith(".")
            and is_opaque(value)
            and any(type(each) is Op and each.is_called for each in options(root_of(value.args[0])))
        ):
            found |= weights_of(root_of(value.args[0]))
    return found


def added_later(trace: Trace, optimizer: Value, listings: Sequence[Value]) -> list[Value]:
    """What is put into the optimizer's groups, or into a library's list or module that the optimizer is given."""
    ops = [op for op in trace.named(*_ADDING) if op.name != "+" or type(op.node) is ast.AugAssign]
    parts = fed_by(lambda each: each is optimizer, (op.args[0] for op in ops), taken_from)
    added = [each for op in ops if op.args[0] in parts for each in (*op.args[1:], *op.kwargs.values())]
    writes = (*trace.writes_to(("[]", "params")), *trace.writes_to("param_groups"))
    stores = (each for each in writes if each.node and type(each.owner) is Op)
    added += (each.new for each in stores if each.new and optimizer in reached([each.owner], taken_from))
    pending = [*listings, *added]
    while pending:
        lists = {each for each in origins(*pending, stop=_is_computed) if type(each) is Op}
        joining = [op for op in ops if not lists.isdisjoint(options(op.args[0]))]
        ops = [op for op in ops if op not in joining]
        pending = [each for op in joining for each in (*op.args[1:], *op.kwargs.values())]
        added += pending
    return added
