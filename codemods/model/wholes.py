"""What a value is a part of: a weight of its layer, an element of its listing, a view of its tensor."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from functools import cache

from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.objects import is_loader
from codemods.index.values import Choice, Op, Value, inputs, is_op, key_of, options, reached

LISTINGS = (".parameters", ".named_parameters", ".modules", ".named_modules", ".children", ".named_children")
TENSOR_LISTINGS = (*LISTINGS, ".state_dict", ".buffers", ".named_buffers")
LOOKUPS = (".get_submodule", ".get_parameter", ".get_buffer")
_GATHERING = ("builtins.list", "builtins.tuple", "builtins.set", "builtins.dict", "builtins.filter")
_COLLECTING = frozenset({*TENSOR_LISTINGS, *_GATHERING, ".values", ".items"})
_TAKING = _COLLECTING | {*LOOKUPS, "attr", "item", "each", "builtins.getattr"}
_IN_PLACE = re.compile(r"((torch(\.nn\.init)?)?\.\w*[^_]_|setitem)$")
_MAKES_AN_ARRAY = re.compile(r"(torch|numpy)\.[a-z_]+$")
_VIEWING = """detach view view_as reshape flatten ravel contiguous t transpose permute squeeze unsqueeze expand
    narrow select diagonal chunk split unbind numpy from_numpy as_tensor asarray"""
VIEWS = frozenset({"item", *(f"{owner}.{name}" for owner in ("", "torch", "numpy") for name in _VIEWING.split())})


def wholes_of(value: Value) -> list[Value]:
    """A value, and all that it is taken out of."""
    return reached([value], taken_from)


def taken_from(value: Value) -> Iterable[Value]:
    if type(value) is Op and (value.name in _TAKING or is_collection(value)):
        return inputs(value)
    return shares_memory_with(value)


def shares_memory_with(value: Value) -> Sequence[Value]:
    """A tensor that was changed in place is still that tensor."""
    if type(value) is not Op:
        return options(value) if type(value) is Choice else ()
    is_same = is_in_place(value.name) or (type(value.node) is ast.AugAssign and value.name in OPERATOR_NAMES)
    return value.args[:1] if is_same or is_view(value) else ()


def is_view(op: Op) -> bool:
    if op.name == "each":
        return any(map(is_array, options(op.args[0])))
    return op.name in VIEWS or (op.name == "attr" and key_of(op) in ("data", "T"))


def is_array(value: Value) -> bool:
    """Whether it is known to be a tensor or an array, or a part of a batch."""
    root = value
    while type(root) is Op and root.name == "item":
        root = root.args[0]
    if type(root) is not Op:
        return False
    if root.name == "each":
        return root is not value and any(map(is_loader, options(root.args[0])))
    return root.name in VIEWS or root.name == "output" or bool(_MAKES_AN_ARRAY.match(root.name))


@cache
def is_in_place(name: str) -> bool:
    return bool(_IN_PLACE.match(name))


def is_collection(value: Value) -> bool:
    """A list or a dict that a library made. To add to it changes none of its tensors."""
    terms = value.args if type(value) is Op and value.name == "+" else [value]
    return any(is_op(each, *_COLLECTING) for each in terms)
