"""What the last operations in a model tell about its result."""

from __future__ import annotations

import re
from collections.abc import Iterable

from codemods.index.memory import NONE
from codemods.index.shortcut import as_computed
from codemods.index.values import Choice, Object, Op, Value, constant, inputs, is_op, members, options, reached
from codemods.model import tensor_ops as table

_ACTIVATIONS = ("torch.nn.Sigmoid", "torch.nn.Tanh", "torch.nn.ReLU", "torch.nn.Softplus")
_REDUCE = frozenset({"mean", *table.CLASS_LOSSES, *table.ELEMENT_LOSSES})
_GIVES_FEATURES = re.compile(
    r"torch\.nn\.(?!\w*Loss|Identity|Flatten)[A-Z]|.*\.((log_)?softmax|normalize|interpolate|linear|conv\dd|\w+_pool\dd)$"
)
_REARRANGING = {"view", "reshape", "@", "matmul", "squeeze", "unsqueeze", "flatten", "transpose", "cat", "stack"}
_HOW_TO_REDUCE = ("reduction", "reduce", "size_average", "dim", "axis", "**")


def is_tensor(result: Value) -> bool:
    """Whether it is sure not to be a tuple or a dict."""
    return all(map(_is_tensor, as_computed(result)))


def _is_tensor(value: Value) -> bool:
    if type(value) is Op and value.name == "item":
        return value.args[1] is NONE  # as in `loss[None]`
    if type(value) is not Op or value.name in ("unknown", "attr", "each"):
        return False
    layer = getattr(value.args[0], "name", "") if value.name == "call" else "torch.nn."
    return layer.startswith("torch.nn.") and not layer.endswith(("RNN", "LSTM", "GRU", "Attention", "Cell"))


def is_reduced(value: Value) -> bool:
    """Whether it is a loss that the model has already reduced."""
    return bool(_reductions(value))


def is_mean(value: Value) -> bool:
    """The same, and sure to be an average."""
    made = (op.args[0] if op.name == "call" else op for op in _reductions(value))
    return any(type(op) is Op and op.kwargs.keys().isdisjoint(_HOW_TO_REDUCE) for op in made)


def _reductions(value: Value) -> list[Op]:
    ops = (each for each in reached([value], _terms) if type(each) is Op)
    named = (op for op in ops if _name(op).rpartition(".")[2] in _REDUCE)
    return [op for op in named if len(op.args) == 1 or "mean" not in op.name]


def _name(op: Op) -> str:
    """For the call of a layer, that of its class."""
    return getattr(op.args[0], "name", "") if op.name == "call" else op.name


def _terms(value: Value) -> Iterable[Value]:
    if type(value) is Op and value.name == "alike":
        return options(value.result)
    return inputs(value) if type(value) is Choice or is_op(value, "+", "-", "*", "/") else ()


def ends_in_layer(result: Value) -> bool:
    """Whether it is made of layers' outputs, with a row for each sample still, and so is no loss."""
    ops = reached(_shaping_ops(result), _rearranged)
    last = [op for op in ops if type(op) is Op and not _rearranged(op)]
    return bool(last) and all(_GIVES_FEATURES.match(_name(op)) for op in last)


def _rearranged(value: Value) -> list[Op]:
    """What an operation that keeps the rows takes them from."""
    if type(value) is not Op:
        return []
    name, axis = table.short_name(value), getattr(constant(value.argument(1, "dim")), "value", 0)
    is_within_rows = name in ("mean", "sum") and type(axis) is int and axis > 0
    takes_columns = value.name == "item" and is_op(next(iter(inputs(value.args[1])), None), "slice")
    given = members(value.args[:1], depth=1) if name in _REARRANGING or is_within_rows or takes_columns else []
    return [op for each in given for op in _shaping_ops(each)]


def is_masked(result: Value) -> bool:
    """Whether the data decide how many elements it has."""
    ops = [each for each in as_computed(result) if type(each) is Op]
    return any(
        op.name in (".masked_select", "torch.masked_select")
        or (op.name == "item" and is_op(op.args[1], "==", "!=", "<", ">", "<=", ">="))
        for op in ops
    )


def is_flat(result: Value) -> bool:
    """Whether it may have no axis but the batch's."""
    return any(map(_may_flatten, _shaping_ops(result)))


def is_column(result: Value) -> bool:
    """Whether it comes from a linear layer with one output."""
    ops = _shaping_ops(result)
    layers = [op.args[0] for op in ops if op.name == "call" and is_op(op.args[0], "torch.nn.Linear")]
    sizes = [constant(each.argument(1, "out_features")) for each in layers if type(each) is Op]
    return len(sizes) == len(ops) > 0 and all(size is not None and size.value == 1 for size in sizes)


def _shaping_ops(result: Value) -> list[Op]:
    """The last operations that do more than work on each element."""
    found: list[Op] = []
    pending, seen = as_computed(result), set()
    for op in pending:
        if type(op) is not Op or op in seen:
            continue
        seen.add(op)
        is_activation = op.name == "call" and is_op(op.args[0], *_ACTIVATIONS)
        if is_activation or table.short_name(op) in table.ELEMENTWISE:
            pending += [each for given in op.args[is_activation:] if type(given) is Op for each in as_computed(given)]
        else:
            found.append(op)
    return found


def _may_flatten(op: Op) -> bool:
    name = table.short_name(op)
    if op.name == "item" and type(key := op.args[1]) is Object:
        return [is_op(each, "slice") for each in key.items] == [True, False] and key.items[1] is not NONE
    if name in ("view", "reshape"):
        return len(op.args) == 2 and type(op.args[1]) is not Object
    is_one_score = name in ("sum", "norm", "cosine_similarity", "pairwise_distance") and "keepdim" not in op.kwargs
    return is_one_score or name == "squeeze" or (name in ("flatten", "ravel") and len(op.args) == 1 and not op.kwargs)
