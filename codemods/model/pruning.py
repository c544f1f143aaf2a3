"""Old files that a program lists and then removes, as it does to keep its last few checkpoints."""

from __future__ import annotations

from typing import NamedTuple

from codemods.index.values import Lib, Op, Value, all_origins, options
from codemods.model import file_calls as calls
from codemods.model.access import Access
from codemods.model.effects import Effects
from codemods.model.launch import all_ranks_meet
from codemods.model.program import Program

_ENDS = ("call", "output")


class Pruning(NamedTuple):
    """`inspections` look at the listed files, and fail if rank 0 has removed one meanwhile."""

    removal: Access
    listings: list[Op]
    inspections: list[Op]


def prunings(program: Program) -> list[Pruning]:
    """Those in which the ranks must agree on the listing: they inspect its files, or wait for each removal."""
    effects, listings = program.derive(Effects), program.trace.named(*calls.LISTINGS)
    removals = [*effects.preparations, *(each for each in effects.writes if each.op.name in calls.REMOVALS)]
    found = []
    for removal in removals if listings else ():
        behind = all_origins(options(removal.path), _ENDS)
        listed = [op for op in listings if op in behind]
        if listed and effects.on_every_rank(removal) and all_ranks_meet(program, removal.place):
            earlier = (op for op in _inspections(program) if listed[0].time < op.time < removal.op.time)
            inspections = [op for op in earlier if not all_origins(op.args[:1], _ENDS).isdisjoint(listed)]
            found += [Pruning(removal, listed, inspections)] * bool(inspections or removal in effects.preparations)
    return found


def _inspections(program: Program) -> list[Op]:
    ordering = program.trace.named("builtins.sorted", ".sort", "builtins.min", "builtins.max")
    return [*program.trace.named(*calls.INSPECTIONS), *(op for op in ordering if _inspects(op.kwargs.get("key")))]


def _inspects(function: Value | None) -> bool:
    return type(function) is Lib and function.name in calls.INSPECTIONS
