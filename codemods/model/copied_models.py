"""The call of a copy of a model, such as a teacher, is not followed. Its original shows whether it compares samples."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator

from codemods.index.syntax import last_name
from codemods.index.values import (
    Op,
    Value,
    constant,
    fed_by,
    inputs,
    is_op,
    is_wrapper,
    key_of,
    options,
    reached,
    root_of,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import library_name, wrapper_call
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.tensor_ops import CLASS_LOSSES, ELEMENT_LOSSES, REDUCING, short_name
from codemods.model.timeline import Timeline
from codemods.model.transfer.operands import literal
from codemods.model.unfollowed import classes_of, code_run
from codemods.model.unsplit_batches import keeps_no_statistics

# Where each takes its axis.
_ALONG = {**REDUCING, "softmax": 1, "log_softmax": 1, "cumsum": 1, "flip": 1, "sort": 1, "normalize": 2, "roll": 2}
_ALWAYS = {*CLASS_LOSSES, *ELEMENT_LOSSES, "cdist", "pdist"}


def comparing_copies(program: Program) -> Iterator[Op]:
    """Training's calls of them. They got the whole batch, and would now get a rank's part."""
    trace, flow = program.trace, program.derive(unchanged_flow)
    copies = {op for op in trace.named("copy.deepcopy") if not any(map(is_wrapper, _originals(op)))}
    for op in _calls_in_steps(program) if copies else ():
        used = copies.intersection(map(root_of, options(op.args[0]))) if wrapper_call(op.place) is None else ()
        if any(_may_compare(program, each, op) for each in used) and any(flow.of(each).is_local for each in inputs(op)):
            yield op


def _calls_in_steps(program: Program) -> list[Op]:
    return [op for op in program.trace.named("call") if program.derive(Timeline).in_batch_loop(op.place)]


def _originals(copy: Op) -> list[Value]:
    """With the copy itself, which may have been given other layers."""
    return reached([copy], _copied)


def _copied(value: Value) -> list[Value]:
    return options(value.argument(0)) if type(value) is Op and value.name == "copy.deepcopy" else []


def _may_compare(program: Program, copy: Op, call: Op) -> bool:
    models = _originals(copy)
    parts = [part for model in models for part in parts_of(model)]
    if any(keeps_no_statistics(each) or _is_softmax_of_samples(each) for each in parts if type(each) is Op):
        return True
    alike = (op for op in program.derive(_calls_in_steps) if op.args[0] in models and _form(op) == _form(call))
    if followed := next((op for op in alike if op.result), None):
        return _compares(followed)
    code = (each for cls in classes_of(*parts) for each in code_run(cls, "forward"))
    return any(_is_written_across(node) for each in code for node in each.nodes)


def _is_softmax_of_samples(layer: Op) -> bool:
    return layer.name.endswith("Softmax") and literal(layer.argument(0, "dim")) == 0


def _form(call: Op) -> list[tuple[int | str, object]]:
    """What of a call may take `forward` another way."""
    return [(at, getattr(constant(each), "value", ...)) for at, each in call.arguments()]


def _compares(call: Op) -> bool:
    """Any layer that the flow does not know would hide the rest from it, so this goes by the arguments alone."""
    given = {each for each in inputs(call) if not constant(each)} - {call.args[0]}
    samples = fed_by(given.__contains__, options(call.result), lambda each: () if each in given else inputs(each))
    return any(_is_across(op, samples) for op in samples if type(op) is Op and op.time > call.time)


def _is_across(op: Op, samples: Container[Value]) -> bool:
    name, fed = short_name(op), [each for each in op.args if each in samples]
    if name in _ALONG and not is_op(op.argument(0), "torch.stack") and not op.name.startswith("builtins."):
        axes = literal(op.argument(_ALONG[name], "dim") or op.kwargs.get("dims"))
        return 0 in axes if type(axes) is tuple else axes == 0 or (axes is None and name in REDUCING)
    if name in ("@", "matmul", "mm"):
        return len(fed) == 2 and any(map(_is_transposed, fed))
    if name == "einsum":
        terms, _, result = str(literal(op.argument(0))).replace(" ", "").partition("->")
        return len(fed) == 2 and len({term[:1] for term in terms.split(",")} & {*result}) == 2
    if op.name == "item":
        return op.args[0] in samples and is_op(op.args[1], "torch.randperm", "torch.arange")
    return (library_name(op.args[0]).rpartition(".")[2] if op.name == "call" else name) in _ALWAYS


def _is_transposed(value: Value) -> bool:
    is_swapped = type(value) is Op and short_name(value) == "transpose" and 0 in map(literal, value.args[1:])
    return is_swapped or is_op(value, ".t") or (type(value) is Op and key_of(value) == "T")


def _is_written_across(node: ast.AST) -> bool:
    """For code that was not followed with these arguments."""
    if type(node) is not ast.Call or type(node.func) is not ast.Attribute:
        return type(node) is ast.Attribute and node.attr == "T"
    name, given = last_name(node.func), (*node.args, *(each.value for each in node.keywords))
    if name in _ALONG:
        return not given or any(type(each) is ast.Constant and each.value == 0 for each in given)
    return name == "t" or name in _ALWAYS
