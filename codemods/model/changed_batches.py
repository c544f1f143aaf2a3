"""What a step stores into its batch. The trace does not show that to code which takes the batch as a whole."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, Value, Write, inputs, is_op, key_of, operands, options, reached
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import wrapper_call
from codemods.model.known_tensors import is_known_tensor
from codemods.model.program import Program
from codemods.model.shares import Kind
from codemods.model.timeline import Timeline

STORING = (".update", ".setdefault", ".append", ".extend", ".insert")
_WALKS = (".items", ".values")


def unseen_entries(program: Program) -> Iterator[Op]:
    """The uses of a batch that no longer holds plain rows alone, and the methods that make it so."""
    trace = program.trace
    for loop in program.derive(Timeline).batch_loops:
        ops = [op for op in trace.between(loop.start, loop.end) if wrapper_call(op.place) is None]
        for op in (each for each in ops if each.name in STORING):
            is_used = any(each in program.training_inputs and _is_rows(program, each) for each in options(op.args[0]))
            if is_used and any(_is_odd(program, each) for each in [*inputs(op)][1:]):
                yield op
        for write in trace.writes_between(loop.start, loop.end):
            if write.node and wrapper_call(write.place) is None and _is_rows(program, write.owner):
                yield from _blind_uses(program, write, ops)


def _blind_uses(program: Program, write: Write, step: list[Op]) -> Iterator[Op]:
    """A walk over the batch is taken to give rows, so it must not come to what all ranks have either."""
    if write.new is None:
        return
    is_odd = _is_odd(program, write.new)
    if is_odd or (type(write.new) is Op and not program.derive(unchanged_flow).of(write.new).may_differ):
        holders = set(reached([write.owner], _taken_from))
        for op in (each for each in step if each.time > write.time and each in program.training_inputs):
            is_named_entry = isinstance(key_of(op), str)
            if (is_odd or op.name in _WALKS) and not is_named_entry and not holders.isdisjoint(operands(op, depth=2)):
                yield op


def _taken_from(part: Value) -> list[Value]:
    return options(part.args[0]) if type(part) is Op and is_op(part, "item", "attr") else []


def _is_rows(program: Program, value: Value) -> bool:
    return type(value) is Op and program.derive(unchanged_flow).of(value).kind is Kind.ROWS


def _is_odd(program: Program, value: Value) -> bool:
    share = program.derive(unchanged_flow).of(value)
    if share.kind is Kind.SAME and not share.problem:
        return is_known_tensor(program, value)  # which DataParallel would split
    return share.kind is not Kind.ROWS or bool(share.problem or share.positions or share.axis != 0 or share.ragged)
