"""What only some ranks do to the course of the training, so that the others wait for ever or drift away."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import partial

from codemods.index.memory import NONE
from codemods.index.names import STOPS
from codemods.index.trace import Exit
from codemods.index.values import Loop, Op, Place, Value, is_op
from codemods.model.data import Data
from codemods.model.launch import among_ranks, rank_guards
from codemods.model.lone_figures import LoneFigures
from codemods.model.lone_state import LoneChange, LoneState
from codemods.model.needs import Needs
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.timeline import Timeline


def lone_changes(program: Program) -> Iterator[LoneChange]:
    ranks, loops = program.derive(Ranks), program.derive(Timeline).training_loops
    if not loops or not among_ranks(program, program.trace.guards):
        return
    yield from _stale_figures(program)
    found = [*loop_exits(program), *LoneState(program, partial(rank_guards, program)).changes()]
    found = [each for each in found if each.place.time < loops[-1].end and rank_guards(program, each.place)]
    for each in found:
        has_partner = any(other.what == each.what and ranks.side(other.place) != "first" for other in found)
        if ranks.side(each.place) == "first" and not (has_partner or each.place.dormant):
            yield each


def _stale_figures(program: Program) -> Iterator[LoneChange]:
    """Where we migrate, rank 0 gets to decide what a test does with them."""
    figures = program.derive(LoneFigures)
    used: list[tuple[Value | None, Place, str]] = [(each.loss, each.op.place, "the loss") for each in program.backwards]
    counted = (loop for loop in program.backward_loops if is_op(loop.over, "builtins.range"))
    used += [(loop.over, loop.place, "the loop's length") for loop in counted]
    used += [(each.init.argument(1, "lr"), each.init.place, "the rate") for each in program.optimizers]
    if program.leaves_data_parallel:
        sinks = (each for each in program.derive(Needs).sinks if each.must_agree or each.role in ("state", "loop"))
        used += [(each.value, each.user.place, "the training") for each in sinks if not (each.must_agree and each.node)]
        for loader in program.derive(Data).training_loaders:
            if guard := figures.changed_under(loader.argument("dataset") or NONE):
                yield LoneChange(guard.node, guard.place, "replaces the training data here")
    else:
        exits = (each for each in loop_exits(program) if not rank_guards(program, each.place))
        used += [(guard.test, each.place, "the loop's end") for each in exits for guard in each.place.guards]
    for value, place, what in used:
        if value and not rank_guards(program, place) and (guard := figures.behind(value)):
            yield LoneChange(guard.node, guard.place, f"sets something here that {what} depends on ({place})")


def lone_evaluations(program: Program) -> list[Op]:
    """Calls of a `DataParallel` on rank 0 alone, where the wrapper that takes its place talks to the other ranks."""
    wraps = {wrap.value: wrap for wrap in program.wraps if wrap.is_data_parallel}
    calls = [op for op in program.forwards if op.args[0] in wraps and rank_guards(program, op.place)]
    return [op for op in calls if op not in program.training_forwards and program.derive(Ranks).side(op.place) != "all"]


def _left_loop(leaving: Exit) -> Loop | None:
    own = [loop for loop in leaving.place.loops if loop.place.frame is leaving.place.frame]
    if isinstance(leaving.node, ast.Raise) or leaving.place.dormant or not own:
        return None
    return own[0] if isinstance(leaving.node, ast.Return) else own[-1]


def _skips_training(program: Program, leaving: Exit) -> bool:
    """Whether a `break`, `continue` or `return` jumps past a backward pass."""
    left, after = _left_loop(leaving), leaving.place.time if isinstance(leaving.node, ast.Continue) else 0
    return any(left in each.op.place.loops and each.op.time > after for each in program.backwards)


def loop_exits(program: Program) -> Iterator[LoneChange]:
    for leaving in program.trace.exits:
        if leaving.place.loops and _skips_training(program, leaving):
            yield LoneChange(leaving.node, leaving.place, "leaves the loop")
    for op in program.trace.named(*STOPS):
        is_on_error = any(isinstance(guard.node, ast.ExceptHandler) for guard in op.place.guards)
        if program.derive(Timeline).in_training_loop(op.place) and not is_on_error and not _is_failure(op):
            yield LoneChange(op.place.statement, op.place, "leaves the loop")


def _is_failure(stop: Op) -> bool:
    """torchrun ends all ranks when one fails."""
    return bool(stop.args) and bool(getattr(stop.args[0], "value", True))
