"""Where the ranks could see different things on the disk, and so must wait for rank 0 or ask it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import islice

from codemods.index.libraries import gives_unseen
from codemods.index.trace import between
from codemods.index.values import (
    Object,
    Op,
    Value,
    all_origins,
    constant,
    inputs,
    is_op,
    options,
)
from codemods.model import file_calls as calls
from codemods.model.access import (
    Access,
    access_of,
    have_one_name,
    is_built_path,
    is_same_text,
    is_text,
    made_from,
    mode_of,
    overlap,
    spelling,
)
from codemods.model.datasets import paths_read
from codemods.model.effects import Effects
from codemods.model.facts import is_statement
from codemods.model.launch import all_ranks_meet
from codemods.model.preparing import awaited
from codemods.model.program import Program
from codemods.model.pruning import Pruning, prunings
from codemods.model.timeline import exclusive
from codemods.model.trackers import answers
from codemods.model.unstable_names import UnstableNames


class FileRaces:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.effects = program, program.trace, program.derive(Effects)

    @cached_property
    def overtaken(self) -> list[tuple[Access, Access]]:
        """Reads of a file that rank 0 goes on to change or remove before the ranks next meet, each with that change."""
        waits = self.trace.named("torch.distributed.barrier", "helper.wait_for_main_process")
        meetings = [*self.program.lockstep, *waits, *(read.op for _, read in self.rereads)]
        found = []
        removals = [each for each in self.effects.preparations if each.op.name in calls.FOLDER_REMOVALS]
        removals += [access_of(each.op, 0, "src") for each in self.effects.writes if each.op.name in calls.MOVES]
        for read in dict.fromkeys([*self.effects.reads, *(read for _, read in self.rereads)]):
            later = (op for op in meetings if op.time > read.op.time and {*op.place.guards} <= {*read.place.guards})
            end = min((op.time for op in later), default=math.inf)
            changes = (each for each in (*self.effects.changes, *removals) if read.op.time < each.op.time < end)
            change = next((each for each in changes if self._spoils(each, read)), None)
            found += [(read, change)] if change and all_ranks_meet(self.program, read.place) else []
        return found

    @cached_property
    def early_removals(self) -> list[Pruning]:
        """Of files that a slower rank may yet inspect."""
        waiting = {change for _, change in self.overtaken}
        return [each for each in self.program.derive(prunings) if each.inspections and each.removal not in waiting]

    @cached_property
    def _listings(self) -> set[Op]:
        """Those that rank 0 makes for all."""
        return {op for each in self.program.derive(prunings) for op in each.listings}

    def _spoils(self, change: Access, read: Access) -> bool:
        if not _is_same_file(change, read) or "a" in mode_of(change.op) or read.op in self._listings:
            return False
        if self.effects.is_private(read) or read.op in all_origins(options(change.path)):
            return False
        is_trained_between = any(read.op.time < each.op.time < change.op.time for each in self.program.backwards)
        return not is_trained_between and not exclusive(read.place, change.place)

    @cached_property
    def rereads(self) -> list[tuple[Access, Access]]:
        """Each read of a file that this run may have written, with the last write before it."""
        found = []
        for read in (*self.effects.reads, *self._other_readers(), *self._dataset_reads()):
            if (earlier := self.feeding(read)) and all_ranks_meet(self.program, read.place):
                found.append((max(earlier, key=lambda write: write.op.time), read))
        return found

    def _other_readers(self) -> Iterator[Access]:
        """Assertions, commands whose result is used, and unseen calls that get a written file's path."""
        effects = self.effects
        yield from (each for each in effects.probes if isinstance(each.place.statement, ast.Assert))
        yield from (access_of(op, 0, "args") for op in self.trace.named(*calls.SHELLS) if not is_statement(op))
        written = [each for each in effects.changes if each.path and not each.op.name.startswith("os.")]
        paths = {spelling(each.path) for each in written}.union(*(each.folders for each in written))
        known = {each.op for each in (*effects.changes, *effects.preparations, *effects.reads, *effects.probes)}
        for op in self.trace.where(_may_read) if paths else ():
            given = [*op.args[op.name[0] == "." :], *op.kwargs.values()] if op not in known and not op.result else []
            yield from (
                Access(op, each, None) for value in given for each in _paths_in(value) if spelling(each) in paths
            )

    def _dataset_reads(self) -> Iterator[Access]:
        """The passes whose samples may come from files that a model's results went to, as pseudo-labels do."""
        passes = self.program.passes
        if not passes or not (results := self._written_results):
            return
        paths = {each: paths_read(each) for each in {walk.loader for walk in passes}}
        for walk in passes:
            reads = (Access(walk.op, path, None) for path in paths[walk.loader])
            yield from islice((each for each in reads if any(_holds(each, write) for write in results)), 1)

    @cached_property
    def _written_results(self) -> list[Access]:
        writes = (each for each in self.effects.writes if each.path is not None)
        given = ((each, all_origins(inputs(each.op), ends=("output",))) for each in writes)
        fed = [(each, ops) for each, ops in given if any(is_op(op, "output") for op in ops)]
        return [each for each, ops in fed if not any(is_op(op, ".state_dict") for op in ops)]

    @cached_property
    def _behind_loads(self) -> set[Value]:
        """What their paths come from, such as a listing that finds the latest checkpoint."""
        return set().union(*(made_from(each) for each in self.effects.reads if each.op.name in calls.LOADS))

    def feeding(self, read: Access) -> list[Access]:
        flushes = (each for each in self.effects.flushes if _is_same_file(each, read))
        writes = () if self.effects.is_private(read) else (*self.effects.changes, *flushes)
        loops, time = set(read.place.loops), read.op.time
        looping = {each for each in writes if not loops.isdisjoint(each.op.place.loops)} if loops else set()
        near = (each for each in writes if (each.op.time <= time or each in looping) and self._feeds(each, read))
        return [each for each in near if each in looping or not exclusive(each.place, read.place)]

    def _feeds(self, write: Access, read: Access) -> bool:
        if read.op.name in ("torch.load", "torch.jit.load", "os.listdir", "glob.glob") and is_text(write.op):
            return False  # a log or a dump of the options is not what these look for
        if _may_read(read.op.name) and spelling(read.path) in write.folders:
            return True
        if read.op.name == "each":
            return write in self._written_results and _holds(read, write)
        if read.op.name in calls.LISTINGS and _holds(read, write):
            is_picked = write.op.name in calls.CHECKPOINTS and read.op in self._behind_loads
            if is_picked or write in self._written_results:
                return True
        first, second = constant(write.path), constant(read.path)
        if first and second and read.op.name not in calls.SHELLS:
            return is_same_text(first.value, second.value)
        if read.path in write.renamed_paths:
            return False  # a converted copy
        is_checkpoint = read.op.name in calls.LOADS and write.op.name in calls.CHECKPOINTS
        is_trained = bool(write.place.loops) or any(each.op.time < write.op.time for each in self.program.backwards)
        if is_checkpoint and is_trained and write.op.time < read.op.time:
            return True
        if self.program.leaves_data_parallel:
            return overlap(write, read)
        return _is_same_file(write, read) or have_one_name(write, read)  # a script that runs is given no mere guess

    @cached_property
    def unstable_names(self) -> list[Op]:
        names = UnstableNames(self.program)
        if self.program.leaves_data_parallel:
            return names.find([read for _, read in self.rereads])
        return names.before_barriers([read for write, read in self.rereads if self.effects.on_every_rank(write)])

    @cached_property
    def meetings(self) -> list[Op]:
        """The operations at which the ranks will have to wait for each other."""
        refusing = [each for each in self.effects.folders if self.effects.refuses_reuse(each)]
        accesses = (
            *self.program.derive(awaited),
            *refusing,
            *(read for _, read in self.rereads),
            *(read for read, _ in self.overtaken),
            *(each.removal for each in self.early_removals),
        )
        asking = [*self.effects.questions, *self.logger_folders, *self.used_results, *self.program.derive(answers)]
        return [*self.unstable_names, *self.effects.downloads, *asking, *(each.op for each in accesses)]

    def meetings_in(self, start: int, end: int) -> list[Op]:
        return between(self._meetings_in_order, start - 1, end)

    @cached_property
    def _meetings_in_order(self) -> list[Op]:
        return sorted(self.meetings, key=lambda op: op.time)

    @cached_property
    def logger_folders(self) -> dict[Op, list[str]]:
        """The loggers that are asked for their folder, each with the attributes that are read."""
        loggers = (op for op in self.trace.named(*calls.LOGGERS) if all_ranks_meet(self.program, op.place))
        read = {op: [key for key in calls.LOGGER_FOLDERS if key in op.slots] for op in loggers}
        return {op: keys for op, keys in read.items() if keys}

    @cached_property
    def used_results(self) -> list[Op]:
        """The writes whose result the program goes on with."""
        ops = (each.op for each in self.effects.writes if each.op.name.startswith(calls.WRITES_WITH_RESULT))
        kept = (op for op in ops if isinstance(op.node, ast.Call) and not is_statement(op))
        return [op for op in kept if all_ranks_meet(self.program, op.place)]


def _is_same_file(change: Access, read: Access) -> bool:
    """Or the folder that holds it, or one that a command names."""
    is_named = change.pieces <= read.pieces if read.op.name in calls.SHELLS else change.pieces == read.pieces
    return spelling(change.path) in (spelling(read.path), *read.folders) or (bool(change.pieces) and is_named)


def _holds(read: Access, write: Access) -> bool:
    """Whether a path is that of the written file, or lies in or names its folder."""
    if spelling(read.path) == spelling(write.path):
        return True
    return not write.folders.isdisjoint({spelling(read.path), *read.folders})


def _paths_in(argument: Value) -> Sequence[Value]:
    given = argument.items if type(argument) is Object and argument.kind in ("list", "tuple") else [argument]
    return list(dict.fromkeys([*given, *(each for path in given for each in options(path) if is_built_path(each))]))


@cache
def _may_read(name: str) -> bool:
    if name.startswith("."):
        return name.startswith(calls.READING_METHODS)
    return "." in name and gives_unseen(name) and not name.startswith((*calls.ONLY_NAME_A_FILE, *calls.LOGGERS))
