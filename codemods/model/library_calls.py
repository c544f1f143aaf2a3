"""Calls into libraries that we cannot see, and which of the program's objects such a library has."""

from __future__ import annotations

import ast
import re
from collections.abc import Container
from functools import cache

from codemods.index.libraries import is_standard, is_unseen_function
from codemods.index.objects import is_module
from codemods.index.values import Op, Value, is_op, members, options, root_of
from codemods.model.facts import is_statement
from codemods.model.program import Program

# They look at a model, or keep an average of it, and leave its weights and gradients alone.
_ONLY_LOOK = re.compile(r"(helper|wandb|mlflow|thop|torchinfo|torchsummary|torch_ema|ema_pytorch)\.|timm\..*ModelEma")


@cache
def is_library(name: str) -> bool:
    """Whether a function of this name is unseen, and may change a model that it gets."""
    return is_unseen_function(name) and not is_standard(name) and not _ONLY_LOOK.match(name)


def is_applied(name: str) -> bool:
    """Whether an op of this name calls a value, or a method of one."""
    return name[0] == "." or name == "call"


def makers(call: Op) -> list[Op]:
    """The library's functions that made what is called, or whose method is."""
    roots = map(root_of, options(call.args[0])) if is_applied(call.name) else ()
    return [each for each in roots if type(each) is Op and is_library(each.name)]


def arguments(call: Op) -> list[Value]:
    """Without the receiver, and with what the lists and dicts among them hold."""
    return members([*call.args[is_applied(call.name) :], *call.kwargs.values()], depth=1)


def is_given(call: Op, values: Container[Value]) -> bool:
    return any(each in values for each in arguments(call))


def library_has(call: Op, values: Container[Value]) -> bool:
    """Whether this calls into a library that is given one of the values now, or was when it made its object."""
    return _is_unseen(call) and any(is_given(each, values) for each in (call, *makers(call)))


def _is_unseen(call: Op) -> bool:
    return call.result is None and call.name != ".zero_grad" and (is_library(call.name) or bool(makers(call)))


def calls_for_effect(program: Program) -> list[Op]:
    """The statements that do nothing but call into a library."""
    trace = program.trace
    statements = (each for each in trace.runs if type(each) is ast.Expr)
    calls = (op for each in statements for op in trace.by_node.get(each.value, ()) if not op.place.dormant)
    return sorted(filter(_is_unseen, calls), key=lambda op: op.time)


def may_read_gradients(call: Op, optimizers: Container[Value]) -> bool:
    """A scheduler holds an optimizer, but reads none. Nor does a library's model, which is called for its result."""
    if not _is_unseen(call) or any(each in optimizers for each in makers(call)):
        return False
    held = [each for maker in makers(call) for each in arguments(maker)] if is_statement(call) else []
    return is_given(call, optimizers) or any(map(_has_weights, (*arguments(call), *held)))


def _has_weights(value: Value) -> bool:
    return is_module(value) or is_op(value, ".parameters", ".named_parameters")
