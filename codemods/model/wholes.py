"""What a value is a part of: a weight of its layer, an element of its listing, a view of its tensor."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Sequence
from functools import cache

from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.objects import is_loader
from codemods.index.values import Choice, Op, Value, inputs, key_of, members, options, reached

LISTINGS = (".parameters", ".named_parameters", ".modules", ".named_modules", ".children", ".named_children")
TENSOR_LISTINGS = (*LISTINGS, ".state_dict", ".buffers", ".named_buffers")
LOOKUPS = (".get_submodule", ".get_parameter", ".get_buffer")
_GATHERING = ("builtins.list", "builtins.tuple", "builtins.set", "builtins.dict", "builtins.filter")
_COLLECTING = frozenset({*TENSOR_LISTINGS, *_GATHERING, ".values", ".items"})
_PICKING = ("random.choice", "random.choices", "random.sample", "numpy.random.choice", "builtins.max", "builtins.min")
_TAKING = _COLLECTING | {*LOOKUPS, *_PICKING, "attr", "item", "each", "builtins.getattr"}
_IN_PLACE = re.compile(r"((torch(\.nn\.init)?)?\.\w*[^_]_|setitem)$")
_OF_TWO = """add subtract multiply divide true_divide floor_divide power maximum minimum fmax fmin logaddexp
    logical_and logical_or bitwise_and bitwise_or bitwise_xor matmul dot"""
_OF_ONE = "abs negative exp log sqrt square sign tanh"
_WRITTEN_ARGUMENT = {
    **{f"numpy.{name}": (2, "out") for name in _OF_TWO.split()},
    **{f"numpy.{name}": (1, "out") for name in _OF_ONE.split()},
    **{f"numpy.{name}.at": (0, "a") for name in f"{_OF_ONE} {_OF_TWO}".split()},
    **dict.fromkeys(("numpy.put", "numpy.putmask"), (0, "a")),
    **dict.fromkeys(("numpy.place", "numpy.put_along_axis"), (0, "arr")),
    "numpy.copyto": (0, "dst"),
    "numpy.clip": (3, "out"),
    "torch.nn.utils.vector_to_parameters": (1, "parameters"),
}
_MAKES_AN_ARRAY = re.compile(r"(torch|numpy)\.[a-z_]+$")
_VIEWING = """detach view view_as reshape flatten ravel contiguous t transpose permute squeeze unsqueeze expand
    narrow select diagonal chunk split unbind numpy from_numpy as_tensor asarray"""
VIEWS = frozenset({"item", *(f"{owner}.{name}" for owner in ("", "torch", "numpy") for name in _VIEWING.split())})


def wholes_of(value: Value) -> list[Value]:
    """A value, and all that it is taken out of."""
    return reached([value], taken_from)


def taken_from(value: Value) -> Iterable[Value]:
    if type(value) is Op and (value.name in _TAKING or is_collection(value)):
        return members(value.args[:1], depth=1) if value.name in _PICKING else inputs(value)
    return shares_memory_with(value)


def shares_memory_with(value: Value) -> Sequence[Value]:
    """A tensor that was changed in place is still that tensor."""
    if type(value) is not Op:
        return options(value) if type(value) is Choice else ()
    return value.args[:1] if _changes_its_first(value) or is_view(value) else ()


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


def may_write(name: str) -> bool:
    """Whether a call of this name can change an argument with no `out=`."""
    return is_in_place(name) or name in _WRITTEN_ARGUMENT or name in OPERATOR_NAMES


def written_by(op: Op) -> list[Value]:
    """The arguments that a call or an augmented assignment changes in place."""
    if "out" in op.kwargs or op.name in _WRITTEN_ARGUMENT:
        return options(op.kwargs.get("out") or op.argument(*_WRITTEN_ARGUMENT[op.name]))
    if not _changes_its_first(op):
        return []
    return members(op.args[:1], depth=1) if op.name.startswith("torch._foreach_") else list(op.args[:1])


def _changes_its_first(op: Op) -> bool:
    is_asked_to = "inplace" in op.kwargs and op.name.startswith("torch.nn.functional.")
    return is_asked_to or is_in_place(op.name) or (type(op.node) is ast.AugAssign and op.name in OPERATOR_NAMES)


def is_collection(value: Value) -> bool:
    """A list or a dict that a library made. To add to it changes none of its tensors."""
    if type(value) is not Op or value.name != "+":
        return type(value) is Op and value.name in _COLLECTING
    return any(type(each) is Op and each.name in _COLLECTING for each in value.args)


def is_gradient(value: Value) -> bool:
    return any(type(each) is Op and key_of(each) == "grad" for each in wholes_of(value))
