"""Whether a script relies on the casts that apex put around a model: any float in, float32 out."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from codemods.index.values import (
    Lib,
    Object,
    Op,
    Value,
    all_origins,
    constant,
    key_of,
    operands,
)
from codemods.model.amp_regions import regions
from codemods.model.program import Program

_FLOAT16_MAX = 65504
_CALCULATES = re.compile(
    r"[-+*/]$|.*\.(masked_fill|sigmoid|tanh|mean|add|sub|mul|div|where|lerp|dot|cat|stack|clamp)_?$|setitem$"
)
_NUMPY_FLOATS = ("rand", "randn", "random", "normal", "standard_normal", "uniform", "loadtxt", "genfromtxt", "linspace")
_NEW_TYPE = ("call", ".astype")
_NARROWS = re.compile(r"float32|\.float\b|FloatTensor|torch\.Tensor\(|transform|ToTensor|\.long\b|LongTensor")


def _users_of_outputs(program: Program) -> list[tuple[Op, Sequence[Value]]]:
    found = program.derive(regions)
    upcast = {op.args[0] for op in program.trace.named(".float")}
    half = found.half - upcast
    return [(op, given) for op in found.outer if not half.isdisjoint(given := operands(op))]


def calculates_with_outputs(program: Program) -> bool:
    """Whether a model's output meets an operation that autocast leaves in float16, or code that we cannot see."""
    for op, _ in _users_of_outputs(program):
        is_unseen = "." in op.name[1:] and not op.name.startswith(("torch.", "builtins.", "apex.", "logging."))
        if is_unseen or _CALCULATES.match(op.name) or key_of(op) == "dtype":
            return True
    return False


def outputs_meet_huge_numbers(program: Program) -> bool:
    numbers = (constant(each) for _, given in _users_of_outputs(program) for each in given)
    sizes = (abs(each.value) for each in numbers if each and isinstance(each.value, int | float))
    return any(_FLOAT16_MAX < size < float("inf") for size in sizes)


def has_float64_inputs(program: Program, if_unsure: bool) -> bool:
    """Autocast leaves float64 alone, and the first layer then raises."""
    narrowed = {op.args[0] for op in program.trace.named(".float", ".long")}
    widened = {op.args[0] for op in program.trace.named(".double")}

    datasets = set()
    given = [each for op in program.derive(regions).forwards for each in (*op.args[1:], *op.kwargs.values())]
    for value in all_origins(given, _NEW_TYPE, narrowed) - narrowed:
        if value in widened or (type(value) is Lib and value.name in ("torch.float64", "torch.double")):
            return True
        if type(value) is Op and value.name in ("torch.from_numpy", "torch.tensor", "torch.as_tensor"):
            sources = () if "dtype" in value.kwargs else all_origins([value], _NEW_TYPE, narrowed)
            if any(map(_is_numpy_float, sources)):
                return True
        elif if_unsure and type(value) is Object and value.cls and value.cls.member("__getitem__"):
            datasets.add(value.cls.node)
    return any(re.search(r"\b(np|numpy)\.", text) and not _NARROWS.search(text) for text in map(ast.unparse, datasets))


def _is_numpy_float(value: Value) -> bool:
    is_named = isinstance(value, Op) and value.name.rpartition(".")[2] in _NUMPY_FLOATS
    return is_named and not getattr(value, "name", "").startswith(("torch.", "random."))
