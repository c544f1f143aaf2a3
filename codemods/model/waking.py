"""Code that asks for a process group or its size. It slept beside DataParallel, and our group wakes it."""

from __future__ import annotations

from codemods.index.values import Choice, Op, Value, inputs, is_op, reached
from codemods.model.launch import is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program


def woken(program: Program, *names: str) -> list[Op]:
    """The ops of these names that now run, in a program with no DDP branch."""
    ops = program.trace.named(*names) if not program.is_distributed else []
    return [op for op in ops if any(map(tells_of_ranks, deciding(*(g.test for g in op.place.guards))))]


def tells_of_ranks(value: Value) -> bool:
    return is_op(value, "torch.distributed.is_initialized") or counts_processes(value) or is_rank(value)


def deciding(*tests: Value) -> list[Value]:
    """All that tests are computed from, and the tests that choose between those values."""
    return reached(tests, _behind)


def _behind(value: Value) -> list[Value]:
    if type(value) is Choice:
        return [*value.options, *value.conditions]
    return [] if is_op(value, "call", "output", "each") else list(inputs(value))
