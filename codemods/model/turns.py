"""Races in a function that all ranks run together at one time, and rank 0 alone at another.

No barrier can stand in such a function, so the ranks take turns at the call that all of them make.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.values import Op, Place
from codemods.model.access import overlap
from codemods.model.effects import Effects
from codemods.model.exactness import Exactness
from codemods.model.file_races import FileRaces
from codemods.model.launch import all_ranks_meet, is_common_run
from codemods.model.program import Program
from codemods.model.unstable_names import UnstableNames


def turns(program: Program) -> Iterator[tuple[Op, Place | None]]:
    """One racing op for each common call, with that call if rank 0 can go first there."""
    effects, on_disk = program.derive(Effects), program.derive(FileRaces)

    def is_contested(op: Op) -> bool:
        return is_common_run(program, op.place) and not all_ranks_meet(program, op.place)

    racing = [read.op for read in effects.reads if is_contested(read.op) and on_disk.feeding(read)]
    racing += filter(is_contested, effects.downloads)
    if probes := [probe for probe in effects.probes if is_contested(probe.op)]:
        unstable = UnstableNames(program).readings([])
        caches = (each for each in probes if any(overlap(read, each) for read in effects.reads))
        racing += (each.op for each in caches if each.op in unstable)
    calls = {
        next((each for each in op.place.stack()[::-1] if all_ranks_meet(program, each)), None): op for op in racing
    }
    for place, op in calls.items():
        yield op, place if place and _can_take_turns(program, place) else None


def _can_take_turns(program: Program, place: Place) -> bool:
    end = program.trace.end_of(place)
    waits = program.derive(FileRaces).meetings_in(place.time, end)
    is_simple = isinstance(place.statement, (ast.Assign, ast.AnnAssign, ast.Expr, ast.Return))
    return is_simple and not waits and not program.derive(Exactness).has_collective(place)
