"""Where the ranks could see different things on the disk, and so must wait for rank 0 or ask it."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from codemods.index.names import LOADER, STOPS
from codemods.index.values import (
    Const,
    Op,
    Place,
    Sources,
    Value,
    all_origins,
    constant,
    is_op,
    options,
    origins,
    root_of,
)
from codemods.model import file_calls as calls
from codemods.model.access import (
    Access,
    access_of,
    is_same_text,
    is_text,
    mode_of,
    overlap,
)
from codemods.model.effects import Effects
from codemods.model.facts import is_statement, module_calls
from codemods.model.launch import all_ranks_meet
from codemods.model.parameters import gives_unseen
from codemods.model.preparing import is_awaited, shared_outcomes
from codemods.model.program import Program
from codemods.model.pruning import Pruning, prunings
from codemods.model.tensor_ops import CLOCKS
from codemods.model.timeline import exclusive

_READINGS_END = frozenset({"call", "output", LOADER, *CLOCKS, *calls.PROBES})


class FileRaces:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.effects = program, program.trace, program.derive(Effects)

    @cached_property
    def overtaken(self) -> list[tuple[Access, Access]]:
        """Reads of a file that rank 0 goes on to change or remove before the ranks next meet, each with that change."""
        waits = self.trace.named("torch.distributed.barrier", "helper.wait_for_main_process")
        meetings = [*self.program.lockstep, *waits, *(read.op for _, read in self.rereads)]
        found = []
        for read in self.effects.reads:
            later = (op for op in meetings if op.time > read.op.time and {*op.place.guards} <= {*read.place.guards})
            end = min((op.time for op in later), default=math.inf)
            changes = (each for each in self.effects.changes if read.op.time < each.op.time < end)
            change = next((each for each in changes if self._spoils(each, read)), None)
            found += [(read, change)] if change and all_ranks_meet(self.program, read.place) else []
        return found

    @cached_property
    def early_removals(self) -> list[Pruning]:
        """Of files that a slower rank may yet inspect."""
        waiting = {change for _, change in self.overtaken}
        return [each for each in self.program.derive(prunings) if each.inspections and each.removal not in waiting]

    def _spoils(self, change: Access, read: Access) -> bool:
        is_same = change.path is read.path or (bool(read.pieces) and change.pieces == read.pieces)
        if not is_same or "a" in mode_of(change.op) or read.op in all_origins(options(change.path)):
            return False
        is_trained_between = any(read.op.time < each.op.time < change.op.time for each in self.program.backwards)
        return not is_trained_between and not exclusive(read.place, change.place)

    @cached_property
    def rereads(self) -> list[tuple[Access, Access]]:
        """Each read of a file that this run may have written, with the last write before it."""
        found = []
        for read in (*self.effects.reads, *self._other_readers()):
            if (earlier := self.feeding(read)) and all_ranks_meet(self.program, read.place):
                found.append((max(earlier, key=lambda write: write.op.time), read))
        return found

    def _other_readers(self) -> Iterator[Access]:
        """Assertions, commands whose result is used, and unseen calls that get a written file's path."""
        effects = self.effects
        yield from (each for each in effects.probes if isinstance(each.place.statement, ast.Assert))
        yield from (access_of(op, 0, "args") for op in self.trace.named(*calls.SHELLS) if not is_statement(op))
        paths = {_spelling(each.path) for each in effects.changes if each.path and not each.op.name.startswith("os.")}
        known = {each.op for each in (*effects.changes, *effects.reads, *effects.probes)}
        for op in self.trace.where(_may_read) if paths else ():
            positions = range(op.name[0] == ".", len(op.args)) if op not in known and op.result is None else ()
            yield from (access_of(op, at) for at in positions if _spelling(op.args[at]) in paths)

    def feeding(self, read: Access) -> list[Access]:
        writes = () if self.effects.is_private(read) else self.effects.changes
        return [write for write in writes if self._feeds(write, read)]

    def _feeds(self, write: Access, read: Access) -> bool:
        shares_loop = any(loop in read.place.loops for loop in write.place.loops)
        if not shares_loop and (write.op.time > read.op.time or exclusive(write.place, read.place)):
            return False
        if read.op.name in ("torch.load", "torch.jit.load", "os.listdir", "glob.glob") and is_text(write.op):
            return False  # a log or a dump of the options is not what these look for
        first, second = constant(write.path), constant(read.path)
        if first and second and read.op.name not in calls.SHELLS:
            return is_same_text(first.value, second.value)
        if read.path in write.renamed_paths:
            return False  # a converted copy
        is_checkpoint = read.op.name in calls.LOADS and write.op.name in calls.CHECKPOINTS
        return overlap(write, read) or (is_checkpoint and bool(write.place.loops) and write.op.time < read.op.time)

    @cached_property
    def unstable_names(self) -> list[Op]:
        """Readings of the clock or the disk that name or decide what is written, and that ranks may get differently."""
        changes = [*self.effects.folders, *self.effects.writes, *self.effects.opened, *self.effects.preparations]
        probes = {each.op: each for each in self.effects.probes}
        found = [op for op in self._naming(self.effects.folders) if op.name in CLOCKS or op in probes]
        found += self._before_waits(set(probes))
        probes = {op: each for op, each in probes.items() if op.name not in calls.WALKS}  # the others list a dataset
        found += [op for op in self._naming(read for _, read in self.rereads) if op.name in CLOCKS or op in probes]
        found += [op for op in self.trace.named("tempfile.mkdtemp") if "dir" in op.kwargs]
        found += [op for op in self.trace.named(".get_logdir") if is_op(_maker(op.args[0]), *calls.LOGGERS)]
        found += [op for each in self.program.derive(prunings) for op in each.listings]
        later = {op: self._changes_after(probe, changes) for op, probe in probes.items()}
        outdated = Sources({op for op in probes if later[op]}, _READINGS_END)
        for guard in self.trace.guards:
            if isinstance(guard.node, (ast.If, ast.IfExp)) and not module_calls(guard.place):
                found += [op for op in outdated.behind(guard.test) if self._matters(guard.node, guard.place, later[op])]
        for check in self.trace.named("assert"):
            # No write makes `assert exists(path)` fail.
            for op in (each for each in outdated.behind(check) if each is not check.args[0]):
                inside = [each for each in later[op] if each.pieces >= probes[op].pieces]
                found += [op] * self._comes_first(check.place, inside)
        searches = Sources(set(probes), _READINGS_END)  # `while os.path.exists(name)`
        for loop in self.trace.loops:
            found += searches.behind(loop.over) if loop.over and isinstance(loop.node, ast.While) else []
        return [op for op in dict.fromkeys(found) if all_ranks_meet(self.program, op.place) and not self._is_shared(op)]

    def _naming(self, accesses: Iterable[Access]) -> list[Op]:
        paths = (each.path for each in accesses if each.path and self.effects.on_every_rank(each))
        return [op for op in origins(*paths, ends=_READINGS_END) if type(op) is Op]

    @cached_property
    def _awaited(self) -> list[Access]:
        preparations = (each for each in self.effects.preparations if is_awaited(self.program, each))
        return [*preparations, *self.program.derive(shared_outcomes)]

    def _before_waits(self, probes: set[Op]) -> list[Op]:
        """Those that decide whether the ranks come to a barrier. Rank 0 may be done before a slow one looks."""
        shared = [each.op for each in self._awaited if self.effects.on_every_rank(each)]
        tests = {guard.test for op in (*shared, *self.effects.downloads) for guard in op.place.guards}
        deciding = all_origins(tests, _READINGS_END)
        deciding |= all_origins((test for each in deciding for test in getattr(each, "conditions", ())), _READINGS_END)
        return sorted(probes & deciding, key=lambda op: op.time)

    def _changes_after(self, probe: Access, changes: list[Access]) -> list[Access]:
        return [each for each in changes if each.op.time > probe.op.time and overlap(each, probe)]

    def _matters(self, test: ast.AST, place: Place, later: list[Access]) -> bool:
        """Whether a test of the disk that rank 0 goes on to change decides more than making a folder."""
        if not isinstance(test, ast.If):
            return self._comes_first(place, later)
        inside = [each for each in later if each.op.time <= self.trace.end_of(place)]
        if inside:
            is_folder_alone = all(each in self.effects.folders for each in inside) and len(test.body) == len(
                {each.node for each in inside}
            )
            return not (is_folder_alone and not test.orelse)
        if any(guard.node is test for each in later for guard in each.place.guards):
            return True  # as in `if exists(cache): return load(cache)`
        stops = (op for op in self.trace.named(*STOPS) if op.place.statement in test.body)
        is_refusal = any(stops) or any(isinstance(each, ast.Raise) for each in test.body)
        return is_refusal and self._comes_first(place, later)

    def _comes_first(self, place: Place, later: list[Access]) -> bool:
        """Whether rank 0 may make a change before the next step holds it up."""
        steps = [step.op.time for step in self.program.steps if step.op.time > place.time]
        return any(each.op.time < min(steps, default=0) for each in later)

    @cached_property
    def meetings(self) -> list[Op]:
        """The operations at which the ranks will have to wait for each other."""
        refusing = [each for each in self.effects.folders if self.effects.refuses_reuse(each)]
        accesses = (
            *self._awaited,
            *refusing,
            *(read for _, read in self.rereads),
            *(read for read, _ in self.overtaken),
            *(each.removal for each in self.early_removals),
        )
        asking = [*self.effects.questions, *self.logger_folders, *self.used_results]
        return [*self.unstable_names, *self.effects.downloads, *asking, *(each.op for each in accesses)]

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

    def _is_shared(self, op: Op) -> bool:
        sent = [each for call in self.trace.named("helper.from_rank_zero") for each in call.args]
        return op in origins(*sent, stop=lambda each: not is_op(each, "builtins.list"))


def _spelling(path: Value) -> object:
    return path.value if type(path) is Const and type(path.value) is str else path


@cache
def _may_read(name: str) -> bool:
    if name.startswith("."):
        return name.startswith(calls.READING_METHODS)
    return "." in name and gives_unseen(name) and not name.startswith(calls.ONLY_NAME_A_FILE)


def _maker(value: Value) -> Value | None:
    return next(iter(options(root_of(value))), None)
