"""Readings of the clock or the disk that name or decide what is written, and that ranks may get differently."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from codemods.index.names import LOADER, STOPS
from codemods.index.values import (
    Op,
    Place,
    Sources,
    Value,
    all_origins,
    inputs,
    is_op,
    options,
    origins,
    root_of,
)
from codemods.model import file_calls as calls
from codemods.model.access import (
    Access,
    overlap,
)
from codemods.model.effects import Effects
from codemods.model.facts import module_calls
from codemods.model.launch import all_ranks_meet
from codemods.model.preparing import awaited
from codemods.model.program import Program
from codemods.model.pruning import prunings
from codemods.model.ranks import Ranks
from codemods.model.tensor_ops import CLOCKS

_READINGS_END = frozenset({"call", "output", LOADER, *CLOCKS, *calls.PROBES})


class UnstableNames:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.effects = program, program.trace, program.derive(Effects)

    def find(self, rereads: list[Access]) -> list[Op]:
        """The readings that rank 0 can make for all."""
        return [op for op in self.readings(rereads) if all_ranks_meet(self.program, op.place)]

    def before_barriers(self, rereads: list[Access]) -> list[Op]:
        """Those of them that a barrier of ours depends on."""
        probes = (op for op in self._before_waits(rereads, ()) if not self._is_shared(op))
        return [op for op in probes if all_ranks_meet(self.program, op.place)]

    def named_apart(self) -> Iterator[tuple[Op, Access]]:
        """Readings that name a file which rank 0 alone writes, each with where all ranks look for it."""
        ranks = self.program.derive(Ranks)
        clocks = [op for op in self.trace.named(*CLOCKS) if ranks.run(op.place)]
        reads = [(op, read) for read in self.effects.reads for op in clocks if op in read.pieces]
        for op, read in (pair for pair in reads if ranks.side(pair[1].place) == "all" and _is_fine(pair[1])):
            writers = {
                ranks.side(each.place) for each in self.effects.writes if op in each.pieces and overlap(each, read)
            }
            sent = all_origins((each for call in ranks.exchanges for each in inputs(call)), _READINGS_END)
            if writers == {"first"} and op not in sent and not self._is_shared(op):
                yield op, read

    def readings(self, rereads: list[Access]) -> list[Op]:
        changes = [*self.effects.folders, *self.effects.writes, *self.effects.opened, *self.effects.preparations]
        probes = {each.op: each for each in self.effects.probes}
        found = [op for op in self._naming(self.effects.folders) if op.name in CLOCKS or op in probes]
        found += self._before_waits(rereads, self.effects.downloads)
        probes = {op: each for op, each in probes.items() if op.name not in calls.WALKS}  # the others list a dataset
        found += [op for op in self._naming(rereads) if op.name in CLOCKS or op in probes]
        found += [op for op in self.trace.named("tempfile.mkdtemp") if "dir" in op.kwargs]
        found += [op for op in self.trace.named(".get_logdir") if is_op(_maker(op.args[0]), *calls.LOGGERS)]
        found += [op for each in self.program.derive(prunings) for op in each.listings]
        later = {op: self._changes_after(probe, changes) for op, probe in probes.items()}
        outdated = Sources({op for op in probes if later[op]}, _READINGS_END)
        found += self._deciding(outdated, later)
        for check in self.trace.named("assert"):
            # No write makes `assert exists(path)` fail.
            for op in (each for each in outdated.behind(check) if each is not check.args[0]):
                inside = [each for each in later[op] if each.pieces >= probes[op].pieces]
                found += [op] * self._comes_first(check.place, inside)
        searches = Sources(set(probes), _READINGS_END)  # `while os.path.exists(name)`
        for loop in self.trace.loops:
            found += searches.behind(loop.over) if loop.over and isinstance(loop.node, ast.While) else []
        return [op for op in dict.fromkeys(found) if not self._is_shared(op)]

    def _deciding(self, remaining: Sources, later: dict[Op, list[Access]]) -> list[Op]:
        """The probes that decide a test which matters. Once found, one is no longer searched for."""
        found: list[Op] = []
        for guard in self.trace.guards:
            if isinstance(guard.node, (ast.If, ast.IfExp)) and not module_calls(guard.place):
                new = [op for op in remaining.behind(guard.test) if self._matters(guard.node, guard.place, later[op])]
                remaining.wanted.difference_update(new)
                found += new
        return found

    def _naming(self, accesses: list[Access]) -> list[Op]:
        paths = (each.path for each in accesses if each.path and self.effects.on_every_rank(each))
        return [op for op in origins(*paths, ends=_READINGS_END) if type(op) is Op]

    def _before_waits(self, rereads: list[Access], downloads: Sequence[Op]) -> list[Op]:
        """Those that decide whether the ranks come to a barrier. Rank 0 may be done before a slow one looks."""
        shared = [each.op for each in self.program.derive(awaited) if self.effects.on_every_rank(each)]
        tests = {guard.test for op in (*shared, *downloads) for guard in op.place.guards}
        tests |= self._ways_out([*shared, *downloads, *(each.op for each in rereads)])
        deciding = all_origins(tests, _READINGS_END)
        deciding |= all_origins((test for each in deciding for test in getattr(each, "conditions", ())), _READINGS_END)
        return [each.op for each in self.effects.probes if each.op in deciding]

    def _ways_out(self, waits: list[Op]) -> set[Value]:
        """The tests that end a function before such a call, as in `if exists(path): if is_whole(path): return`."""
        last = {place.frame: op.time for op in sorted(waits, key=lambda op: op.time) for place in op.place.stack()}
        exits = (each.place for each in (self.trace.exits if last else ()) if isinstance(each.node, ast.Return))
        earlier = (place for place in exits if place.time < last.get(place.frame, 0) and not place.dormant)
        return {guard.test for place in earlier for guard in place.guards if guard.place.frame is place.frame}

    def _changes_after(self, probe: Access, changes: list[Access]) -> list[Access]:
        return [each for each in changes if each.op.time > probe.op.time and overlap(each, probe)]

    def _matters(self, test: ast.AST, place: Place, later: list[Access]) -> bool:
        """Whether a test of the disk that rank 0 goes on to change decides more than making a folder."""
        if not isinstance(test, ast.If):
            return self._comes_first(place, later)
        end = self.trace.end_of(place)
        inside = [each for each in later if each.op.time <= end]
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

    def _is_shared(self, op: Op) -> bool:
        sent = [each for call in self.trace.named("helper.from_rank_zero") for each in call.args]
        return self.effects.is_handed_on(op) or op in origins(*sent, stop=lambda each: not is_op(each, "builtins.list"))


def _is_fine(read: Access) -> bool:
    """Whether a time in its path may change while the ranks start. The day and the hour hardly do."""
    formats = [each for each in read.pieces if isinstance(each, str) and re.search("%[YymdH]", each)]
    return not formats or any(re.search("%[MSfTXcs]", each) for each in formats)


def _maker(value: Value) -> Value | None:
    return next(iter(options(root_of(value))), None)
