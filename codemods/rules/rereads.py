"""The other ranks wait before they read a file that rank 0 writes."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.edits import Enclose, Insert
from codemods.findings import Code
from codemods.index.values import Op, Place
from codemods.model.access import Access
from codemods.model.effects import Effects
from codemods.model.file_races import FileRaces
from codemods.model.launch import all_ranks_meet, depends_on_rank
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_on_ranks
from codemods.model.turns import turns
from codemods.rules.base import Proposal, propose

READ_RACE = Code(
    "DDP172",
    "read-race",
    "warning",
    "The other processes get here while rank 0 is still writing, and read a missing, partial or older file.",
    "Put a barrier before the read, where every process reaches it.",
)
CODES = (READ_RACE,)


def races(program: Program) -> Iterator[Proposal]:
    if not program.runs_on_ranks:
        return
    on_disk, trace = program.derive(FileRaces), program.trace
    barriers = trace.named("torch.distributed.barrier", "helper.wait_for_main_process", "helper.main_process_first")
    planned: list[Place] = []
    for write, read in sorted(on_disk.rereads, key=lambda pair: pair[1].op.time):
        if (
            is_on_ranks(program, write.op)
            and not program.derive(Ranks).may_differ(read.place, read.path)
            and not any(_is_between(op, write.op, read.op) for op in barriers)
            and not (write.path and depends_on_rank(write.path))
        ):
            own, writes = _before_read(program, write.place, read.place), on_disk.feeding(read)
            loops = (loop.place for loop in own.loops if all_ranks_meet(program, loop.place))
            place = next((each for each in (*planned, *loops) if _covers(each, own, writes)), own)
            edits = []
            # Ranks are made to agree on such tests only in a program that we take off DataParallel.
            is_agreed = program.leaves_data_parallel or not any(guard.place.loops for guard in place.guards)
            if is_agreed and not place.time < write.op.time < read.op.time:  # as in `load(save(model))`
                edits.append(Insert(place.source, place.statement, "@wait_for_main_process()", order=-2))
                planned.append(place)
            yield propose(READ_RACE, read, f"this reads what {write.place} writes", *edits)


def in_turns(program: Program) -> Iterator[Proposal]:
    for op, place in turns(program) if program.has_ddp_branch else ():
        first = "with @main_process_first():"
        edits = [Enclose(place.source, place.statement, place.statement, first)] if place else []
        yield propose(READ_RACE, op, "rank 0 may be writing what this looks for", *edits)


def _covers(barrier: Place, read: Place, writes: list[Access]) -> bool:
    """Whether every run of the read comes after a barrier there, with none of the writes in between."""
    is_on_the_way = {*barrier.context.entries} <= {*read.context.entries}
    end = max((loop.end for loop in read.loops if loop not in barrier.loops), default=read.time)
    return is_on_the_way and barrier.time <= read.time and not any(barrier.time < w.op.time <= end for w in writes)


def _is_between(barrier: Op, write: Op, read: Op) -> bool:
    return write.time < barrier.time < read.time or (
        read.time < write.time and not read.time < barrier.time < write.time
    )


def _before_read(program: Program, write: Place, read: Place) -> Place:
    """The read's statement, or the test of the disk that it is under."""
    probes = {probe.op for probe in program.derive(Effects).probes}
    tests = [
        g.place
        for g in read.guards
        if g not in write.guards and not probes.isdisjoint((g.test, *getattr(g.test, "args", ())))
    ]
    return tests[0] if tests else read
