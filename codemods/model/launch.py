"""How a program starts its processes, and which of them run a statement."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.index.expectations import (
    environment_variable,
    is_local_rank_option,
    is_switch,
    under_torchrun,
)
from codemods.index.names import DISTRIBUTED_SAMPLER, INIT_GROUP, LOADER, POOL_MAPS, SPAWNS, WORKERS
from codemods.index.values import Choice, Guard, Op, Place, Value, all_origins, is_op, origins
from codemods.model.program import Program

_RANKS = ("torch.distributed.get_rank", "helper.is_main_process", *SPAWNS)
# Each rank calls back at a time of its own.
_RUN_ASIDE = (LOADER, ".submit", *POOL_MAPS, "atexit.register", "signal.signal")
MAY_BE_RANKS = frozenset({*_RANKS, "attr", "item", "os.environ.get", "os.getenv"})
HIDES_RANK = frozenset({"call", "each", "output", "torch.load", "expected", DISTRIBUTED_SAMPLER})


def is_rank(value: Value) -> bool:
    if type(value) is not Op or value.name not in MAY_BE_RANKS:
        return False
    if value.name == "attr":
        return is_local_rank_option(value)
    return value.name in _RANKS or environment_variable(value) in ("RANK", "LOCAL_RANK")


def depends_on_rank(value: Value) -> bool:
    return _has_rank(all_origins([value], HIDES_RANK))


def _has_rank(values: set[Value]) -> bool:
    return any(is_rank(each) for each in values if type(each) is Op and each.name in MAY_BE_RANKS)


def rank_guards(program: Program, place: Place) -> list[Guard]:
    """The tests around `place` that some ranks pass and others do not."""
    return among_ranks(program, place.guards)


def among_ranks(program: Program, guards: Iterable[Guard]) -> list[Guard]:
    parts_ranks = program.derive(_RankTests)
    return [guard for guard in guards if not guard.decided and parts_ranks[guard.test]]


def asks_for_rank(program: Program, test: Value) -> bool:
    return program.derive(_RankTests)[test]


class _RankTests(dict[Value, bool]):
    """Whether the ranks disagree on a test. What has no rank behind it is searched once for all tests."""

    def __init__(self, _: Program) -> None:
        self._rankless: set[Value] = set()

    def __missing__(self, test: Value) -> bool:
        if outcomes := under_torchrun(test, {}):
            return self.setdefault(test, len({bool(each) for each in outcomes}) > 1)
        parts = origins(test, stop=lambda each: not is_op(each, "not", "and", "or", "is", "is not"))
        if any(self[each.test] for each in parts if type(each) is Choice and each.test and is_switch(each)):
            return self.setdefault(test, True)
        behind = all_origins([test], HIDES_RANK, self._rankless)
        self[test] = _has_rank(behind)
        self._rankless.update(() if self[test] else behind)
        return self[test]


def all_ranks_meet(program: Program, place: Place) -> bool:
    """Whether every run of a statement under torchrun is one that all ranks' main processes make together."""
    others = (run for run in program.trace.runs.get(place.statement, ()) if not run.dormant)
    return all(is_common_run(program, run) for run in dict.fromkeys([place, *others]))  # a callback has its own place


def is_common_run(program: Program, run: Place) -> bool:
    frames = [step.frame for step in run.stack()]
    barriers = program.derive(_lone_barriers)
    takes_turns = any(
        op.place.frame in frames and op.time < run.time for op in barriers if _is_pending(op, barriers, run)
    )
    managers = {block.node for block in run.context.blocks if isinstance(block.node, ast.With)}
    is_in_turn = any(step.statement in managers for op in barriers for step in op.place.stack())
    loads = any(getattr(frame.function and frame.function.node, "name", "") == "__getitem__" for frame in frames)
    is_aside = any(_runs_aside(program, entry.value) for entry in run.context.blocks)
    return not (rank_guards(program, run) or takes_turns or is_in_turn or loads or is_aside)


def _lone_barriers(program: Program) -> list[Op]:
    return [op for op in program.trace.named("torch.distributed.barrier") if rank_guards(program, op.place)]


def trains_in(program: Program, starter: Op) -> bool:
    """Whether a process or thread that the program starts is one of its ranks."""
    ranks = [*program.trace.named(INIT_GROUP), *(each.op for each in program.backwards)]
    return any(op.place.is_within(starter) for op in ranks)


def _runs_aside(program: Program, block: Value | None) -> bool:
    is_started = type(block) is Op and block.name in (*SPAWNS, *WORKERS) and not trains_in(program, block)
    return is_started or is_op(block, *_RUN_ASIDE)


def _is_pending(barrier: Op, barriers: list[Op], run: Place) -> bool:
    """Whether some ranks wait at `barrier` until the others reach its twin, after `run`."""
    before = [op for op in barriers if op.place.frame is barrier.place.frame and op.time < run.time]
    return len(before) % 2 == 1
