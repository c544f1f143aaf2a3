"""Which weights a module or an optimizer holds, and which of them a loss depends on."""

from __future__ import annotations

import re
from collections.abc import Iterator

from codemods.index.names import MODULE, WRAPPERS, is_torch_module
from codemods.index.values import (
    Choice,
    Const,
    Object,
    Op,
    Place,
    Value,
    constant,
    inputs,
    is_op,
    key_of,
    options,
    origins,
)

_WEIGHTLESS = re.compile(
    r"torch\.nn\.(?!PReLU)(\w*(LU|LU6|Pool\dd|Unpool\dd|Pad\dd|Loss|Dropout(\dd)?|Softmax(2d)?|Sigmoid|Tanh|shrink|Shuffle)"
    r"|Identity|Flatten|Unflatten|Upsampl\w+|Softplus|Softsign|Softmin|Mish|Hard\w+|Threshold|Fold|Unfold"
    r"|PixelUnshuffle|CosineSimilarity|PairwiseDistance|LocalResponseNorm)$"
)
_LISTINGS = (".parameters", ".named_parameters", ".modules", ".named_modules", ".children", ".named_children")
# Gradients do not pass through these.
_DETACHING = frozenset(
    {
        ".detach",
        ".item",
        ".numpy",
        ".tolist",
        ".size",
        ".long",
        ".int",
        ".bool",
        ".argmax",
        "torch.argmax",
        "builtins.len",
    }
    | {"==", "!=", "<", "<=", ">", ">=", ".eq", ".ne", "torch.zeros_like", "torch.ones_like", "torch.randn_like"}
)
_NO_GRAD = ("torch.no_grad", "torch.inference_mode")


def is_parameter(value: Value) -> bool:
    if not isinstance(value, Op):
        return False
    wanted = constant(value.kwargs.get("requires_grad"))
    return value.name == "torch.nn.Parameter" or (wanted is not None and wanted.value is True)


def is_layer(value: Value) -> bool:
    """A library module with weights of its own."""
    name = value.name if isinstance(value, Op) else value.kind if isinstance(value, Object) and value.cls else ""
    is_container = name in WRAPPERS or name == MODULE or name.endswith(("Sequential", "List", "Dict"))
    return is_torch_module(name) and not is_container and not _WEIGHTLESS.match(name)


def is_opaque(value: Value) -> bool:
    """Something that may be a module, made by code that we cannot see."""
    if isinstance(value, Object):
        return (
            value.cls is not None and bool(value.kind) and not value.kind.startswith("torch.") and value.kind != "dict"
        )
    if not isinstance(value, Op):
        return False
    is_foreign = "." in value.name[1:] and not value.name.startswith(
        ("torch.", "numpy.", "math.", "builtins.", "os.", "apex.")
    )
    return (
        is_foreign
        or value.name in ("call", "unknown", "torch.load", "torch.hub.load", "torch.jit.load")
        or (value.name.startswith(".") and any(is_opaque(o) for o in options(value.args[0]) if _is_older(o, value)))
    )


def _is_older(value: Value, op: Op) -> bool:
    """In a loop, a variable also holds what is computed from it later."""
    return getattr(value, "time", 0) < op.time


def parts_of(module: Value) -> Iterator[Value]:
    """The module and every module, parameter or unknown thing that is registered in it."""
    seen, pending = {module}, [module]
    while pending:
        current = pending.pop()
        children: list[Value] = []
        if isinstance(current, Choice):
            children = options(current)
        elif isinstance(current, Object) and (current is module or current.kind not in ("", "list", "tuple", "dict")):
            children = current.contents()
            yield current
        elif isinstance(current, Op):
            if current.name == "attr" and any(is_layer(o) or is_opaque(o) for o in options(root_of(current))):
                children = [current.args[0]] if current is not module else options(root_of(current))
            elif is_layer(current) or (current is module and not is_parameter(current)):
                children = [each for each in current.slots.values() if not is_op(each, "attr")]
                given = () if current.name == "copy.deepcopy" else inputs(current)
                children += [each for each in given if is_layer(each) or isinstance(each, Object)]
            yield current
        pending += [child for child in children if child not in seen]
        seen.update(children)


def root_of(value: Value) -> Value:
    while isinstance(value, Op) and value.name in ("attr", "item"):
        value = value.args[0]
    return value


def weights_of(module: Value) -> set[Value]:
    """The layers and parameters of a module. Where we cannot see them, the unknown thing stands for them."""
    roots = options(module)
    return {
        part
        for part in parts_of(module)
        if is_layer(part)
        or is_op(part, "torch.nn.Parameter")
        or is_opaque(part)
        or (part in roots and isinstance(part, Op))
    }


def weights_listed(listing: Value) -> set[Value]:
    """The weights in something like `[{"params": net.parameters()}, {"params": [scale]}]`."""
    found: set[Value] = set()

    def is_end(value: Value) -> bool:
        if isinstance(value, Op) and value.name in _LISTINGS:
            return not any(is_op(root_of(each), "each") for each in options(value.args[0]))  # a part of another listing
        return is_parameter(value) or is_layer(value)

    for value in origins(listing, stop=is_end):
        if isinstance(value, Op) and value.name in _LISTINGS:
            found |= weights_of(value.args[0]) if is_end(value) else set()
        elif is_end(value):
            found.add(value)
        elif isinstance(value, Object) and value.cls is not None:
            found |= weights_of(value) if value.kind == MODULE else set()
        elif isinstance(value, Op) and value.name.startswith(".") and is_opaque(value) and value.args[0] not in found:
            found |= weights_of(root_of(value.args[0]))
    return found


def without_grad(at: Op | Place) -> bool:
    for entry in (at.place if isinstance(at, Op) else at).context:
        manager = getattr(entry, "value", None)
        name = getattr(manager, "name", "")
        if name in _NO_GRAD:
            return True
        if isinstance(manager, Op) and name.endswith("set_grad_enabled"):
            enabled = constant(manager.argument(0, "mode"))
            if enabled is not None and not enabled.value:
                return True
    return False


def gradient_path(*losses: Value) -> set[Value]:
    """Every value that a backward pass from these losses may go through."""

    def is_cut(value: Value) -> bool:
        if not isinstance(value, Op):
            return False
        if value.name in _DETACHING or (value.name == "attr" and key_of(value) in ("data", "shape")):
            return True
        return is_layer(value) or is_parameter(value) or without_grad(value)

    path = {value for value in origins(*losses, stop=lambda v: is_cut(v) or is_op(v, "output"))}
    pending = [value for value in path if isinstance(value, Op) and value.name == "output" and not is_cut(value)]
    while pending:  # through a wrapper's result, and not through the record of its call
        fresh = set(origins(pending.pop().args[0], stop=lambda v: v in path or is_cut(v) or is_op(v, "output"))) - path
        path |= fresh
        pending += [value for value in fresh if isinstance(value, Op) and value.name == "output" and not is_cut(value)]
    return {v for v in path if not isinstance(v, Const) and (is_layer(v) or is_parameter(v) or not is_cut(v))}
