"""Whether a program's own `DistributedSampler` learns of each new pass, and where it could be told."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from codemods.index.names import DISTRIBUTED_SAMPLER
from codemods.index.objects import is_loader
from codemods.index.values import Const, Function, Loop, Made, Object, Op, Place, Value, constant, is_op, options
from codemods.model.branch_samplers import old_orders
from codemods.model.data import Data
from codemods.model.epochs import is_counter, is_deferred, repeating_loop
from codemods.model.facts import Loader, Pass, may_be
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.ranks import Ranks

_BATCH_SAMPLER = "torch.utils.data.BatchSampler"


@dataclass(frozen=True)
class Telling:
    """A call of `set_epoch`, or an assignment to `epoch`."""

    receiver: Value
    epoch: Value | None
    node: ast.AST
    place: Place


@dataclass(frozen=True)
class Site:
    """Before this statement, `sampler` spells the sampler. Unless `is_certain`, it may be one of another class."""

    place: Place
    sampler: str
    counter: str | None
    is_certain: bool


def tellings(program: Program) -> list[Telling]:
    trace = program.trace
    found = [
        Telling(op.args[0], op.argument(1, "epoch"), op.node, op.place)
        for op in trace.named(".set_epoch", dormant=True)
    ]
    for write in trace.writes_to("epoch"):
        is_built = isinstance(write.owner, Made) and write.time <= trace.end_of(write.owner.place)
        if write.node and _is_sampler(write.owner) and not is_built:
            found.append(Telling(write.owner, write.new, write.node, write.place))
    return found


def _is_sampler(value: Value) -> bool:
    return is_op(value, DISTRIBUTED_SAMPLER) or (isinstance(value, Object) and value.kind == DISTRIBUTED_SAMPLER)


class Reshuffle:
    """A training pass that is made again and again, over a sampler that shuffles by its epoch."""

    def __init__(self, program: Program, walk: Pass, init: Op, loop: Loop) -> None:
        self.program, self.walk, self.init, self.loop = program, walk, init, loop
        self.sampler: Value = init.result or init

    @cached_property
    def own(self) -> list[Telling]:
        """Those that reach this sampler, or may: we do not know every receiver."""

        def may_reach(value: Value) -> bool:
            return value is self.sampler or not (_is_sampler(value) or isinstance(value, Const))

        return [each for each in self.program.derive(tellings) if any(map(may_reach, options(each.receiver)))]

    @cached_property
    def repeated(self) -> list[Telling]:
        loops = set(self.walk.op.place.loops)
        return [each for each in self.own if not loops.isdisjoint(each.place.loops)]

    @property
    def fixed(self) -> list[Telling]:
        """The repeated calls, if all of them give a constant."""
        return self.repeated if all(constant(each.epoch) for each in self.repeated) else []

    @property
    def on_one_rank(self) -> list[Telling]:
        ranks = self.program.derive(Ranks)
        is_lone = {ranks.side(each.place) for each in self.repeated} == {"first"} != {ranks.side(self.walk.op.place)}
        return self.repeated if is_lone else []

    @property
    def misdirected(self) -> list[Telling]:
        """The calls in the loop on a sampler that no loader draws from."""
        data = self.program.derive(Data)
        used = {op.result or op for loader in self.program.loaders for op in data.distributed_samplers(loader)}
        return [
            each
            for each in self.program.derive(tellings)
            if self.loop in each.place.loops and all(_is_sampler(o) and o not in used for o in options(each.receiver))
        ]

    def site(self) -> Site | None:
        """The outermost statement in the loop that leads to the pass and sees the sampler."""
        # Rank 0 alone may have a progress bar, but all must be told.
        tests = [each for each in rank_guards(self.program, self.walk.op.place) if self.loop in each.place.loops][:1]
        common = [each for each in self.walk.op.place.stack() if set(tests).isdisjoint(each.guards)]
        places = [place for place in (*common, *(each.place for each in tests)) if self.loop in place.loops]
        fit = (p for p in places if not isinstance(p.statement, ast.While) and not is_deferred(p, self.walk.op))
        return next(filter(None, map(self.site_at, fit)), None)

    def site_at(self, place: Place) -> Site | None:
        runs = [
            dict(each.trace.spellings(run))
            for each in (self.program, *self.program.others_at(place.statement))
            for run in each.trace.runs[place.statement]
        ]
        is_always_made = all(guard in place.guards for guard in self.init.place.guards)
        spelled = list(self.program.trace.spellings(place))
        for text, value in spelled if is_always_made else ():
            if value is self.sampler and all(_is_sampler(run.get(text, Const(None))) for run in runs):
                return Site(place, text, self._counter(place), True)
        for text, value in spelled:
            loaders = [each for run in runs for each in options(run.get(text)) or [Const(None)]]
            if may_be(value, self.walk.loader.value) and all(map(is_loader, loaders)) and (path := self._path()):
                held = [_follow(each, path) for each in loaders]
                is_certain = is_always_made and all(each and all(map(_is_sampler, each)) for each in held)
                return Site(place, ".".join([text, *path]), self._counter(place), is_certain)
        return None

    def _path(self) -> list[str]:
        """The attributes that lead from the loader to the sampler, whichever way the program was started."""
        loader = self.walk.loader
        if may_be(loader.argument("sampler"), self.sampler):
            return ["sampler"]
        for holder in options(loader.argument("batch_sampler")):
            is_always = isinstance(holder, Made) and set(holder.place.guards) <= set(loader.init.place.guards)
            if is_op(holder, _BATCH_SAMPLER) and self.sampler in _follow(holder, ["sampler"]):
                return ["batch_sampler", "sampler"]
            for name, value in holder.slots.items() if is_always else ():
                if isinstance(name, str) and may_be(value, self.sampler):
                    return ["batch_sampler", name]
        return []

    def _counter(self, place: Place) -> str | None:
        passes = [each for each in _distinct_passes(self.program) if each.loader is self.walk.loader]
        if len({each.op.node for each in passes if self.loop in each.op.place.loops}) > 1:
            return None  # two passes with one number would have one order
        spelled = dict(self.program.trace.spellings(place))
        for text, value in spelled.items():
            if is_counter(value, self.loop) and not text.startswith("_"):
                return text
        for statement in getattr(self.loop.node, "body", ()) if place.frame is self.loop.place.frame else ():
            is_step = isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add)
            if is_step and ast.unparse(statement.value) == "1" and ast.unparse(statement.target) in spelled:
                return ast.unparse(statement.target)
        return None


def _follow(value: Value, path: list[str]) -> list[Value]:
    found = [value]
    for name in path:
        held = [
            each.argument(0, name) if isinstance(each, Op) and each.name == _BATCH_SAMPLER else each.slots.get(name)
            for each in found
        ]
        found = [option for each in held for option in options(each)]
    return found


def _distinct_passes(program: Program) -> Iterator[Pass]:
    """Where a test of the rank starts a pass, the next one is what the other ranks do instead."""
    lone: set[tuple[Loader, Loop | None]] = set()
    for walk in program.derive(Ranks).training_passes:
        key = walk.loader, repeating_loop(walk)
        if key in lone:
            lone.remove(key)
            continue
        if any(key[1] in guard.place.loops for guard in rank_guards(program, walk.op.place)):
            lone.add(key)
        yield walk


def reshuffles(program: Program) -> Iterator[Reshuffle]:
    for walk in _distinct_passes(program):
        loop = repeating_loop(walk)
        if loop is None or walk.through or walk.loader.init.place.dormant:
            continue
        for init in program.derive(Data).distributed_samplers(walk.loader):
            will_shuffle = program.has_ddp_branch and old_orders(program, walk.loader, init) == {True}
            shuffles = _shuffles_by_epoch(init) or (will_shuffle and init.result is None)
            if program.derive(Ranks).run(init.place) and shuffles and not _is_new_each_time(init, loop):
                yield Reshuffle(program, walk, init, loop)


def _shuffles_by_epoch(init: Op) -> bool:
    shuffle = constant(init.argument(3, "shuffle"))
    own = init.result.cls.member("__iter__") if isinstance(init.result, Object) and init.result.cls else None
    if isinstance(own, Function):
        uses = {type(node.ctx) for node in own.nodes if isinstance(node, ast.Attribute) and node.attr == "epoch"}
        if uses != {ast.Load}:
            return False
    return shuffle is None or bool(shuffle.value)


def _is_new_each_time(init: Op, loop: Loop) -> bool:
    """Whether the loop gives each pass other samples, or another seed."""
    given = (init.argument(0, "dataset"), init.argument(4, "seed"))
    return any(getattr(each, "time", 0) > loop.start for value in given for each in options(value))
