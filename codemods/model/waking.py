"""Code that asks for a process group or its size. It slept beside DataParallel, and our group wakes it."""

from __future__ import annotations

from codemods.index.values import Op
from codemods.model.forks import Forks, deciding
from codemods.model.program import Program


def woken(program: Program, *names: str) -> list[Op]:
    """The ops of these names that now run, in a program with no DDP branch."""
    ops = program.trace.named(*names) if not program.is_distributed else []
    forks = program.derive(Forks)
    return [op for op in ops if any(map(forks.asks_for_launcher, deciding(*(g.test for g in op.place.guards))))]
