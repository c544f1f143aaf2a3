"""Hooks that change a gradient. A linear one gives the same before and after the ranks average their gradients."""

from __future__ import annotations

from codemods.index.values import Op, all_origins, inputs, is_op, key_of, options
from codemods.model.program import Program
from codemods.model.tensor_ops import is_structural, short_name

_PRODUCTS = ("*", "mul", "@", "matmul", "mm")  # linear in any one of their operands
_LINEAR_IN_THE_FIRST = (
    *("/", "div", "neg", "clone", "detach", "item", "each", "view", "view_as", "reshape", "t"),
    *("zero", "setitem", "masked_fill", "index_fill", "zeros_like", "size", "tuple", "list"),
)
_RETURN_NOTHING = ("builtins.print", "builtins.setattr", ".append", ".extend", ".update", ".__setitem__")


def nonlinear_hooks(program: Program) -> list[Op]:
    return [hook for hook in program.trace.named("hook") if not _is_linear(program, hook)]


def _is_linear(program: Program, hook: Op) -> bool:
    gradient, result = hook.args
    inside = program.trace.between(gradient.time, hook.time - 1)
    given_back = [each for each in options(result) if not is_op(each, *_RETURN_NOTHING)]
    effects = all_origins([*given_back, *(op for op in inside if op.name.endswith("_"))])
    for op in filter(effects.__contains__, inside):
        given = [at for at, each in enumerate(inputs(op)) if gradient in all_origins([each])]
        is_free = not given or is_structural(op) or key_of(op) in ("data", "shape", "T")
        is_product = short_name(op) in _PRODUCTS and len(given) == 1
        if not (is_free or is_product or (short_name(op) in _LINEAR_IN_THE_FIRST and given == [0])):
            return False
    return True
