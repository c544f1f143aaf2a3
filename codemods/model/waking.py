"""Code that asks for a process group or its size. It slept beside DataParallel, and our group wakes it."""

from __future__ import annotations

import ast

from codemods.index.names import INIT_GROUP
from codemods.index.values import Choice, Guard, Op, Value, inputs, is_op, reached
from codemods.model.launch import is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program


def woken(program: Program, *names: str) -> list[Op]:
    """The ops of these names that now run, in a program with no DDP branch."""
    ops = program.trace.named(*names) if not program.is_distributed else []
    starts = program.trace.named(INIT_GROUP, dormant=True) if ops else []
    switches = {_spelled(guard) for op in starts for guard in op.place.guards if guard.dormant}
    ops = [op for op in ops if switches.isdisjoint(map(_spelled, op.place.guards))]
    return [op for op in ops if any(map(_tells_of_ranks, reached((g.test for g in op.place.guards), _deciding)))]


def _spelled(guard: Guard) -> tuple[str, bool]:
    """A setting that some branch may assign is a new value at each test, but it is the same switch."""
    return ast.unparse(getattr(guard.node, "test", guard.node)), guard.taken


def _tells_of_ranks(value: Value) -> bool:
    return is_op(value, "torch.distributed.is_initialized") or counts_processes(value) or is_rank(value)


def _deciding(value: Value) -> list[Value]:
    if type(value) is Choice:
        return [*value.options, *value.conditions]
    return [] if is_op(value, "call", "output", "each") else list(inputs(value))
