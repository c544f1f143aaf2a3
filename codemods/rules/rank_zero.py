"""One rank writes files and logs, and the others wait where they need the result."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import cast

from codemods.blocks import statements
from codemods.edits import Edit, Enclose, Insert, Replace
from codemods.findings import Code
from codemods.index.syntax import end_of_run
from codemods.index.values import Op, Place
from codemods.model.access import Access
from codemods.model.datasets import cache_writes
from codemods.model.effects import Effects
from codemods.model.exactness import Exactness
from codemods.model.facts import is_statement
from codemods.model.file_calls import LAZY_LISTINGS, LOG_FILES, WALKS
from codemods.model.file_races import FileRaces
from codemods.model.launch import all_ranks_meet
from codemods.model.leaks import leaked_writes
from codemods.model.preparing import attempt_around, is_awaited, may_undo_its_cause, shared_outcomes, survives_errors
from codemods.model.program import Program
from codemods.model.ranks import is_on_ranks
from codemods.model.skipping import Skipping
from codemods.model.unfollowed_writes import unfollowed_writes
from codemods.model.unseen_writes import unseen_writes
from codemods.rules.base import Proposal, propose

EVERY_RANK_WRITES = Code(
    "DDP170",
    "every-rank-writes",
    "warning",
    "Processes that write one file at the same time can corrupt it, and a log gets every line once for each of them.",
    "Write on rank 0 only.",
)
UNSTABLE_NAME = Code(
    "DDP173",
    "unstable-name",
    "warning",
    "Each process reads the clock or the disk at its own moment, so they disagree on the run's folder.",
    "Let rank 0 look, and send its answer to the others.",
)
DOWNLOAD_RACE = Code(
    "DDP174",
    "download-race",
    "warning",
    "Processes that download into one folder at the same time break each other's files.",
    "Let rank 0 go first.",
)
EVERY_RANK_ASKS = Code(
    "DDP175",
    "every-rank-asks",
    "warning",
    "Every process waits for a line of its own from the keyboard. The job seems to hang, or goes on with different "
    "answers.",
    "Let rank 0 ask, and send the answer to the others.",
)
OVERTAKEN_READ = Code(
    "DDP176",
    "overtaken-read",
    "warning",
    "Rank 0 may be the first to finish reading, and then changes or removes the file while the others still need it.",
    "Put a barrier after the read.",
)
CODES = (EVERY_RANK_WRITES, UNSTABLE_NAME, DOWNLOAD_RACE, EVERY_RANK_ASKS, OVERTAKEN_READ)
ON_MAIN = "if @is_main_process():"


def writes(program: Program) -> Iterator[Proposal]:
    if not program.runs_on_ranks:
        return
    effects = program.derive(Effects)
    shared = [each for each in (*effects.writes, *effects.preparations, *effects.opened) if effects.on_every_rank(each)]
    shared = [each for each in shared if is_on_ranks(program, each.op)]
    sent = {each.node for each in program.derive(shared_outcomes)}
    guarded = {each.place.statement for each in shared if _can_guard(program, each)}
    guarded -= {each.place.statement for each in shared if each.node in sent}
    awaited = [each for each in effects.preparations if is_awaited(program, each)]
    preparing = guarded.intersection(each.place.statement for each in awaited)
    with_barrier = preparing | {each.removal.place.statement for each in program.derive(FileRaces).early_removals}
    for each in shared:
        source, statement = each.place.source, each.place.statement
        if each.node in sent:
            edits = for_all_ranks(each)
        elif statement in guarded:
            outer = _widest(program, each.place, guarded - with_barrier)
            edits = [Enclose(source, outer, outer, ON_MAIN)]
        else:
            edits = _without_a_guard(program, each)
        if each in awaited and may_undo_its_cause(program, each):
            edits.append(Insert(source, statement, "@wait_for_main_process()", order=-3))
        if each in awaited and each.node not in sent:
            last = end_of_run(source, statement, preparing)
            edits.append(Insert(source, last, "@wait_for_main_process()", after=True))
        yield propose(EVERY_RANK_WRITES, each, "every process writes this", *edits)


def leaks(program: Program) -> Iterator[Proposal]:
    for write, guard in leaked_writes(program):
        source, statement = write.place.source, write.place.statement
        edits = [Enclose(source, statement, statement, ON_MAIN)] * _can_guard(program, write)
        yield propose(EVERY_RANK_WRITES, write, f"the `or` at {guard.place} lets every process write this", *edits)


def for_all_ranks(access: Access) -> list[Edit]:
    return [Replace(access.place.source, cast("ast.Call", access.node).func, "@once_for_all($it)")]


def _without_a_guard(program: Program, access: Access) -> list[Edit]:
    source, call = access.place.source, access.node
    if access in program.derive(Effects).opened:
        if access.written is None or not access.can_be_redirected:
            return []
        path = "@scratch_off_main($it)" if access.needs_real_file else "@path_on_main($it)"
        return [Replace(source, access.written, f"@pathlib.Path({path})" if access.op.name == ".open" else path)]
    if not isinstance(call, ast.expr):
        return []
    is_used = access.op in program.derive(FileRaces).used_results
    skipped = Replace(source, call.func if isinstance(call, ast.Call) else call, "@main_only($it)")
    return [skipped, Replace(source, call, "@from_rank_zero($it)")] if is_used else [skipped]


def caches(program: Program) -> Iterator[Proposal]:
    for source, call, _ in cache_writes(program) if program.leaves_data_parallel else ():
        message = "processes that load one sample, as in evaluation, write this at once: fill the cache beforehand"
        yield Proposal(EVERY_RANK_WRITES, source, call, message)


def unknown_writers(program: Program) -> Iterator[Proposal]:
    for op in unseen_writes(program) if program.leaves_data_parallel else ():
        yield propose(EVERY_RANK_WRITES, op, "we cannot see into this call. If it writes a file, every process does")
    for source, call, _ in unfollowed_writes(program) if program.leaves_data_parallel else ():
        yield Proposal(EVERY_RANK_WRITES, source, call, "if a library calls this back, every process writes this")


def _can_guard(program: Program, access: Access) -> bool:
    """Whether the other ranks can skip the whole statement, and miss nothing."""
    statement = access.place.statement
    if isinstance(statement, ast.With):
        # A longer block keeps its indentation, if another path will do.
        is_short = all(isinstance(each, (ast.Expr, ast.For, ast.If)) for each in statements(statement.body))
        is_plain = is_short or (access.ends_with_statement and not access.can_be_redirected)
    else:
        # Logging is set up on every rank, so that all have the same levels and handlers.
        is_plain = is_statement(access.op) and not (access.op.name in LOG_FILES and access.written)
    return is_plain and program.derive(Skipping).is_skippable(access.op)


def _widest(program: Program, place: Place, guarded: set[ast.stmt]) -> ast.stmt:
    """An `if` that does nothing but write is guarded as a whole."""
    statement, source = place.statement, place.source
    asks_ranks = {each.place.statement for each in program.derive(Exactness).reductions}
    asks_ranks |= {op.place.statement for op in program.derive(FileRaces).unstable_names}
    while isinstance(parent := source.parents[statement], ast.If) and not parent.orelse and parent not in asks_ranks:
        is_elif = getattr(source.parents[parent], "orelse", None) == [parent]
        calls = any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(parent.test))
        if is_elif or calls or not all(each in guarded for each in parent.body) or program.is_shared(parent):
            break
        statement = parent
    return statement


def in_turn(program: Program) -> Iterator[Proposal]:
    """What one process did for itself, and rank 0 must now do for all, or before them."""
    if not program.leaves_data_parallel:
        return
    effects = program.derive(Effects)
    started = _group_start(program)
    for op in effects.questions:
        if isinstance(op.node, ast.expr):
            asking = Replace(op.place.source, op.node, "@from_rank_zero($it if @is_main_process() else None)")
            if isinstance(op.node, ast.Call) and attempt_around(op.place):  # the input may be at its end
                asking = Replace(op.place.source, op.node.func, "@once_for_all($it)")
            yield propose(EVERY_RANK_ASKS, op, "every process would ask this", *[asking] * (op.time > started))
    for read, change in program.derive(FileRaces).overtaken:
        yield propose(OVERTAKEN_READ, read, f"{change.place} changes this file", *_barrier_between(read, change))
    for removal, _, inspections in program.derive(FileRaces).early_removals:
        wait = Insert(removal.place.source, removal.place.statement, "@wait_for_main_process()", order=-2)
        yield propose(OVERTAKEN_READ, inspections[0], f"{removal.place} removes one of these files", wait)
    for op in effects.downloads:
        statement = op.place.statement
        if all_ranks_meet(program, op.place):
            first = Enclose(op.place.source, statement, statement, "with @main_process_first():")
            others = (each for each in program.derive(FileRaces).meetings if each not in effects.downloads)
            is_alone = not any(program.is_within(each, op) for each in others)
            yield propose(DOWNLOAD_RACE, op, "every process downloads this", *[first] * is_alone)


def readings(program: Program) -> Iterator[Proposal]:
    started = _group_start(program)
    for op in program.derive(FileRaces).unstable_names if program.runs_on_ranks else ():
        if isinstance(op.node, ast.expr) and op.time > started:
            edits = [] if op.name in WALKS else [_asked_of_rank_zero(program, op, op.node)]
            yield propose(UNSTABLE_NAME, op, "the processes may get different answers", *edits)


def _group_start(program: Program) -> int:
    return program.group_starts[0].time if program.group_starts else 0


def _asked_of_rank_zero(program: Program, op: Op, node: ast.expr) -> Edit:
    source = op.place.source
    if op.name == "os.listdir" and isinstance(node, ast.Call) and survives_errors(op.place):
        return Replace(source, node.func, "@once_for_all($it)")
    if op.name not in LAZY_LISTINGS:
        return Replace(source, node, "@from_rank_zero($it)")
    outer = source.parents[node]
    users = {each.name for each in program.trace.by_node.get(outer, ())}
    if isinstance(outer, ast.Call) and "builtins.list" in users:
        return Replace(source, outer, "@from_rank_zero($it)")
    is_walked = "builtins.sorted" in users or isinstance(outer, (ast.For, ast.comprehension))
    return Replace(source, node, "@from_rank_zero(list($it))" if is_walked else "iter(@from_rank_zero(list($it)))")


def _barrier_between(read: Access, change: Access) -> Iterator[Edit]:
    """A read that fails skips what follows it, so the ranks then meet in the handler."""
    source, tried = read.place.source, {block.node for block in read.place.context.blocks}
    for guard in change.place.guards:
        if isinstance(guard.node, ast.ExceptHandler) and guard.place.source.parents[guard.node] in tried:
            yield Insert(guard.place.source, guard.node.body[0], "@wait_for_main_process()", order=-3)
            return
    if read.ends_with_statement:
        yield Insert(source, read.place.statement, "@wait_for_main_process()", after=True)
