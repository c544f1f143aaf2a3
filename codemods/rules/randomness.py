"""One split of the data on all ranks, and different noise on each."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from codemods.edits import Edit, Insert, Replace
from codemods.findings import Code
from codemods.index.syntax import block_of, end_of_run
from codemods.index.values import Loop, Op, Place, all_origins
from codemods.model.augmenters import augmenters_alike
from codemods.model.called_aside import is_called_aside
from codemods.model.dataset_state import carried_state, loading_code
from codemods.model.exactness import Exactness
from codemods.model.file_races import FileRaces
from codemods.model.launch import all_ranks_meet
from codemods.model.own_readings import may_run_in_worker
from codemods.model.placement import Placement
from codemods.model.program import Program
from codemods.model.randomness import ALL, Randomness
from codemods.model.set_order import LISTS, set_walks
from codemods.model.startup import Startup
from codemods.model.timeline import Timeline, directly_in
from codemods.model.unfollowed import calls_of
from codemods.model.worker_seeds import fresh_seeds, workers_alike
from codemods.rules.base import PARALLEL, At, Proposal, propose
from codemods.rules.process_group import at_start

UNSHARED_DRAW = Code(
    "DDP150",
    "unshared-draw",
    "warning",
    "Without a common seed each process makes its own data split and its own copy of any weights outside the "
    "wrapper. One's validation samples are then another's training samples.",
    "Give all processes rank 0's random state while the program sets itself up.",
)
SAME_NOISE = Code(
    "DDP151",
    "same-noise",
    "warning",
    "With one seed, all processes draw the same dropout masks, noise and augmentation, so a batch is less varied "
    "than it was.",
    "Seed each process differently once the data is split and the model is built.",
)
DATASET_STATE = Code(
    "DDP152",
    "dataset-state",
    "warning",
    "Each process loads only its part of the samples. A dataset that counts them, numbers new labels as it meets "
    "them, or reshuffles at some index now does so more slowly, or in one process alone.",
    "Do it before each pass, or leave the order to the loader's `shuffle`. If it is only for a log, ignore this.",
)
CODES = (UNSHARED_DRAW, SAME_NOISE, DATASET_STATE)
_UNSEEDABLE = "no seed makes this the same on all processes: the data must not depend on it"
_FRESH_SEED = "all processes must make the same batch, so take this seed from torch's generator"
_SHARE, _APART = "@share_random_state()", "@seed_ranks_apart()"


def seeds(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    randomness = program.derive(Randomness)
    is_whole = program.derive(Exactness).whole_batch is not None
    shares = list(_sharing(program, randomness, is_whole))
    starts_alike = bool(shares or randomness.seeds)
    partings = _parting(program, randomness) if starts_alike and not is_whole else ()
    for op in randomness.unseedable:
        yield propose(UNSHARED_DRAW, op, _UNSEEDABLE)
    for op in (*randomness.draws_of_replicas, *randomness.augmenting_alike):
        yield propose(SAME_NOISE, op, "each process has its own copy of this generator, and all draw the same numbers")
    for op in augmenters_alike(program, starts_alike):
        yield propose(SAME_NOISE, op, "this library has its own generator, so all processes augment alike")
    for op in workers_alike(program):
        yield propose(SAME_NOISE, op, "its workers get the same seeds in every process, and augment alike")
    yield from (each for each in (*shares, *partings) if not any(_is_there(program, edit) for edit in each.edits))


def datasets(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    for source, node in carried_state(program):
        yield Proposal(DATASET_STATE, source, node, "this lasts from one sample to the next, in each process apart")
    for code in program.derive(loading_code):
        for source, node, _ in (each for each in calls_of(code) if each.name == "builtins.hash"):
            yield Proposal(UNSHARED_DRAW, source, node, _UNSEEDABLE)
    for source, node, _ in fresh_seeds(program) if program.derive(Exactness).whole_batch else ():
        yield Proposal(UNSHARED_DRAW, source, node, _FRESH_SEED)


def _is_there(program: Program, edit: Edit) -> bool:
    """Whether a run with `--partial` has put this call beside the statement already."""
    if not isinstance(edit, Insert) or not (calls := program.trace.named(f"helper.{edit.code.strip('@()')}")):
        return False
    block = block_of(edit.source, edit.node)
    at = block.index(edit.node)
    return any(op.place.statement in (block[at + 1 : at + 3] if edit.after else block[:at][-2:]) for op in calls)


def _share(at: Op, place: Place, after: bool = False) -> Proposal:
    return _sharing_by(at, Insert(place.source, place.statement, _SHARE, after, order=-8))


def _sharing_by(at: Op, edit: Edit) -> Proposal:
    return propose(UNSHARED_DRAW, at, "the processes would each draw their own", edit, group=PARALLEL)


def _sharing(program: Program, randomness: Randomness, is_whole: bool) -> Iterator[Proposal]:
    loops, first = program.derive(Timeline).training_loops, program.backwards[0].op
    draws = randomness.setup_draws + [(first, library) for library in sorted(ALL) if is_whole]
    unseeded = [op for op, library in draws if not randomness.is_seeded(library, op.time)]
    started = program.group_starts[0].time if program.group_starts else 0
    if late := [op for op in unseeded if op.time > started]:
        yield _at_start(program, late[0])
    unsteady = [op for op in randomness.seeds if randomness.is_unsteady(op)] if draws else []
    reseeding = {op.place.statement for op in unsteady if all_ranks_meet(program, op.place)}
    for op in unsteady:
        if isinstance(op.place.statement, ast.Expr) and op.place.statement in reseeding:
            last = end_of_run(op.place.source, op.place.statement, reseeding)
            yield _share(op, replace(op.place, statement=last), after=True)
    for op in randomness.own_generators:
        if isinstance(op.node, ast.expr):
            edit = Replace(op.place.source, op.node, "@from_rank_zero($it)")
            yield propose(UNSHARED_DRAW, op, "each process would seed this generator for itself", edit, group=PARALLEL)
    for op in randomness.readings:
        if isinstance(op.node, ast.expr) and op not in program.derive(FileRaces).unstable_names:
            edits = [Replace(op.place.source, op.node, "@from_rank_zero($it)")]
            can_ask = op.time > started and all_ranks_meet(program, op.place) and not may_run_in_worker(program, op)
            message = "this differs between the processes, and decides the data or a rate"
            yield propose(UNSHARED_DRAW, op, message, *edits * can_ask, group=PARALLEL)
    for node, op in program.derive(set_walks) if not program.is_resumed else ():
        outer = op.place.source.parents[node]
        if isinstance(outer, ast.Call) and any(each.name in LISTS for each in program.trace.by_node.get(outer, ())):
            edit = Replace(op.place.source, outer, "@from_rank_zero($it)")
        else:
            edit = Replace(op.place.source, node, "@from_rank_zero(list($it))")
        message = "each process would get this set in an order of its own"
        can_ask = op.time > started and not is_called_aside(program, op.place.source, node)
        yield propose(UNSHARED_DRAW, op, message, *[edit] * can_ask, group=PARALLEL)
    yield from _after_lone_draws(program, randomness, is_whole)
    if is_whole:
        return
    for op in randomness.reorderings:
        loop = next(loop for loop in op.place.loops if loop in loops)
        yield _share(op, directly_in(program, loop, op.place))
    for loop in loops:
        rounds = all_origins(filter(None, (each.element for each in loop.place.loops)), ends=("each",))
        later = [
            op
            for op, _ in randomness.setup_draws
            if op.time > loop.end or op in rounds or set(op.place.loops) & set(loop.place.loops)
        ]
        if later:
            yield _share(later[0], loop.place, after=True)


def _at_start(program: Program, at: Op) -> Proposal:
    if program.group_starts:
        return _share(at, program.derive(Placement).ready, after=True)
    return _sharing_by(at, at_start(program.derive(Startup), _SHARE, -8))


def _after_lone_draws(program: Program, randomness: Randomness, is_whole: bool) -> Iterator[Proposal]:
    for guard, op in randomness.lone_draws(is_whole).items():
        start = program.group_starts[0] if program.group_starts else program.derive(Startup)
        if op.time < start.place.time:
            yield _at_start(program, op)
        elif isinstance(guard.node, ast.If) and not guard.early and all_ranks_meet(program, guard.place):
            yield _share(op, guard.place, after=True)
        else:
            yield propose(UNSHARED_DRAW, op, "not all processes get here, so their later draws differ")


def _parting(program: Program, randomness: Randomness) -> Iterator[Proposal]:
    timeline = program.derive(Timeline)
    sites: list[tuple[Place, bool]] = [
        (_start_of(program, randomness, loop), False) for loop in timeline.training_loops
    ]
    for op in (*randomness.seeds, *randomness.reorderings):
        around = [loop for loop in op.place.loops if loop in timeline.training_loops or loop in timeline.batch_loops]
        following = [loop for loop in timeline.batch_loops if around and around[-1] in loop.place.loops]
        if following:
            sites += [(loop.place, False) for loop in following if {*following}.isdisjoint(loop.place.loops)]
        elif around:
            sites.append((directly_in(program, around[-1], op.place), True))
    for place, after in sites:
        edit = Insert(place.source, place.statement, _APART, after, order=-7)
        yield propose(
            SAME_NOISE,
            At(place.statement, place),
            "the processes would all draw the same numbers from here on",
            edit,
            group=PARALLEL,
        )


def _start_of(program: Program, randomness: Randomness, loop: Loop) -> Place:
    """Loader workers take their seeds when a pass begins, which may be before the loop."""
    passes = [
        each.op
        for each in program.training_passes
        if each.op.time < loop.start and each.op.place.frame is loop.place.frame
    ]
    last_shared = max(
        (op.time for op in (*randomness.seeds, *(op for op, _ in randomness.setup_draws)) if op.time < loop.start),
        default=0,
    )
    early = [
        op.place for op in passes if op.time > last_shared and op.place.context.entries == loop.place.context.entries
    ]
    return early[0] if early else loop.place
