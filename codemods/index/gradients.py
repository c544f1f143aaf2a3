"""Which values are weights, and through which operations a gradient passes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from codemods.index.limits import begin_search
from codemods.index.names import MODULE, WRAPPERS, is_torch_module
from codemods.index.values import Const, Object, Op, Value, constant, inputs, key_of

_WEIGHTLESS = re.compile(
    r"torch\.nn\.(?!PReLU|AdaptiveLogSoftmaxWithLoss|LinearCrossEntropyLoss)"
    r"(\w*(LU|LU6|Pool\dd|Unpool\dd|Pad\dd|Loss|Dropout(\dd)?|Softmax(2d)?|Sigmoid|Tanh|shrink|Shuffle)"
    r"|Identity|Flatten|Unflatten|Upsampl\w+|Softplus|Softsign|Softmin|Mish|Hard\w+|Threshold|Fold|Unfold"
    r"|PixelUnshuffle|CosineSimilarity|PairwiseDistance|LocalResponseNorm)$"
)
_DETACHING = frozenset(
    {"==", "!=", "<", "<=", ">", ">=", "builtins.len", "builtins.float", "builtins.int"}
    | {".item", ".numpy", ".tolist", ".size", ".numel", ".long", ".int", ".short", ".byte", ".bool"}
    | {"torch.zeros_like", "torch.ones_like", "torch.randn_like", "torch.rand_like", "torch.full_like"}
    | {".new_zeros", ".new_ones", ".new_full"}
    | {
        f"{owner}.{name}"
        for name in (
            *("detach", "argmax", "argmin", "argsort", "nonzero", "multinomial", "isnan", "isinf", "isfinite"),
            *("eq", "ne", "gt", "ge", "lt", "le"),
        )
        for owner in ("", "torch")
    }
)
# New tensors, which may be given a gradient of their own.
_LEAVES = frozenset({"copy.deepcopy", "torch.tensor", "torch.autograd.Variable", "torch.empty_like", ".new_tensor"})
_TAKE_A_FORM = (".type_as", ".view_as", ".expand_as", ".reshape_as")
_WITH_POSITIONS = frozenset(f"{owner}.{name}" for owner in ("", "torch") for name in ("max", "min", "topk", "sort"))
DESCRIPTIONS = frozenset({"shape", "ndim", "dtype", "device", "is_cuda"})
_WITHOUT_GRADIENT = (*DESCRIPTIONS, "data", "running_mean", "running_var", "indices")


def is_parameter(value: Value) -> bool:
    if type(value) is not Op:
        return False
    if value.name == "torch.nn.Parameter":
        return True
    return "requires_grad" in value.kwargs and getattr(constant(value.kwargs["requires_grad"]), "value", None) is True


def is_layer(value: Value) -> bool:
    """A library module with weights of its own."""
    if type(value) is Op:
        return has_weights(value.name)
    return type(value) is Object and value.cls is not None and has_weights(value.kind)


@cache
def has_weights(name: str) -> bool:
    is_container = name in WRAPPERS or name == MODULE or name.endswith(("Sequential", "List", "Dict"))
    return is_torch_module(name) and not is_container and not _WEIGHTLESS.match(name)


def is_distribution(value: Value) -> bool:
    return getattr(value, "name", "").startswith("torch.distributions.")


def gradient_path(*losses: Value, ends: Iterable[Value] = ()) -> set[Value]:
    """Every value that a backward pass from these losses may go through, going no further than `ends`."""
    path: set[Value] = set()
    seen, pending, ends = set(losses), list(losses), set(ends)
    while pending:
        value = pending.pop()
        behind: Iterable[Value]
        if value in ends:
            behind = ()
        elif type(value) is not Op:
            behind = inputs(value)
        elif has_weights(name := value.name) or is_parameter(value) or name in _LEAVES:
            behind = ()
        elif (
            name in _DETACHING
            or (name == ".sample" and is_distribution(value.args[0]))
            or value.place.context.without_grad
            or (name == "attr" and key_of(value) in _WITHOUT_GRADIENT)
            or (name == "item" and key_of(value) == 1 and getattr(value.args[0], "name", "") in _WITH_POSITIONS)
        ):
            continue
        elif name == "output":
            behind = value.args[:1]  # through a wrapper's result, and not through the record of its call
        elif name in _TAKE_A_FORM:
            behind = value.args[:1]
        elif name == "alike":
            behind = value.args[1:]
        else:
            behind = inputs(value)
        path.add(value)
        for each in behind:
            if type(each) is not Const and each not in seen:
                seen.add(each)
                pending.append(each)
    begin_search().values_seen += len(path)
    return path
