"""What only some ranks do to the course of the training, so that the others wait for ever or drift away."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.index.names import STOPS
from codemods.index.trace import Exit
from codemods.index.values import Loop, Op, Place, is_op, options
from codemods.model.launch import rank_guards
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.timeline import Timeline


class LoneChange(NamedTuple):
    node: ast.AST
    place: Place
    what: str


def lone_changes(program: Program) -> Iterator[LoneChange]:
    ranks, loops = program.derive(Ranks), program.derive(Timeline).training_loops
    if not loops:
        return
    found = [*_exits(program), *_rates(program), *_loads(program)]
    found = [each for each in found if each.place.time < loops[-1].end and rank_guards(program, each.place)]
    sent = [op for op in ranks.collectives if op.name.startswith("torch.distributed.broadcast")]
    for each in found:
        has_partner = any(other.what == each.what and ranks.side(other.place) != "first" for other in found)
        is_sent = any(op.time > each.place.time for op in sent) and not isinstance(each.node, ast.stmt)
        if ranks.side(each.place) == "first" and not (has_partner or is_sent or each.place.dormant):
            yield each


def lone_evaluations(program: Program) -> list[Op]:
    """Calls of a `DataParallel` on rank 0 alone, where the wrapper that takes its place talks to the other ranks."""
    wraps = {wrap.value: wrap for wrap in program.wraps if wrap.is_data_parallel}
    calls = [op for op in program.forwards if op.args[0] in wraps and rank_guards(program, op.place)]
    return [op for op in calls if op not in program.training_forwards and program.derive(Ranks).side(op.place) != "all"]


def left_loop(leaving: Exit) -> Loop | None:
    own = [loop for loop in leaving.place.loops if loop.place.frame is leaving.place.frame]
    if isinstance(leaving.node, ast.Raise) or leaving.place.dormant or not own:
        return None
    return own[0] if isinstance(leaving.node, ast.Return) else own[-1]


def skips_training(program: Program, leaving: Exit) -> bool:
    """Whether a `break`, `continue` or `return` jumps past a backward pass."""
    left, after = left_loop(leaving), leaving.place.time if isinstance(leaving.node, ast.Continue) else 0
    return any(left in each.op.place.loops and each.op.time > after for each in program.backwards)


def _exits(program: Program) -> Iterator[LoneChange]:
    for leaving in program.trace.exits:
        if leaving.place.loops and skips_training(program, leaving):
            yield LoneChange(leaving.node, leaving.place, "leaves the loop")
    for op in program.trace.named(*STOPS):
        is_on_error = any(isinstance(guard.node, ast.ExceptHandler) for guard in op.place.guards)
        if program.derive(Timeline).in_training_loop(op.place) and not is_on_error and not _is_failure(op):
            yield LoneChange(op.place.statement, op.place, "leaves the loop")


def _is_failure(stop: Op) -> bool:
    """torchrun ends all ranks when one fails."""
    return bool(stop.args) and bool(getattr(stop.args[0], "value", True))


def _rates(program: Program) -> Iterator[LoneChange]:
    optimizers = {each.value for each in program.optimizers if each.weights}
    schedulers = program.trace.named("torch.optim.lr_scheduler.*")
    steering = optimizers | {op.result or op for op in schedulers if not optimizers.isdisjoint(options(op.argument(0)))}
    for op in program.trace.named(".step", ".load_state_dict"):
        if not steering.isdisjoint(options(op.args[0])):
            yield LoneChange(op.node, op.place, "changes an optimizer or its schedule")
    for write in program.trace.writes_to(("[]", "lr")):
        group = write.owner
        if write.node and type(group) is Op and is_op(group, "each", "item") and _lists_groups(group.args[0]):
            yield LoneChange(write.node, write.place, "changes an optimizer or its schedule")


def _lists_groups(value: object) -> bool:
    return type(value) is Op and value.name == "attr" and getattr(value.args[1], "value", "") == "param_groups"


def _loads(program: Program) -> Iterator[LoneChange]:
    """DDP copies what rank 0 loads before the wrap. Of two loads under one test, the second puts the weights back."""
    wrapped = min((wrap.value.time for wrap in program.wraps), default=0)
    loads = [op for op in program.trace.named(".load_state_dict") if op.time > wrapped]
    loads = [op for op in loads if rank_guards(program, op.place)]
    loads = [op for op in loads if not program.trained_weights.isdisjoint(weights_of(op.args[0]))]
    guards = [rank_guards(program, op.place)[0] for op in loads]
    for op, guard in zip(loads, guards, strict=True):
        if guards.count(guard) == 1:
            yield LoneChange(op.node, op.place, "loads weights into the model")
