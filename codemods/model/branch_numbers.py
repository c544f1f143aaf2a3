"""Rates, schedules and losses that a program's DDP branch scales otherwise than its DataParallel branch did."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from codemods.index.expectations import COMPARISONS, simple_tests
from codemods.index.libraries import gives_unseen
from codemods.index.names import LOADER
from codemods.index.objects import is_module
from codemods.index.syntax import assigned_value
from codemods.index.trace import Rival
from codemods.index.values import (
    Choice,
    Object,
    Op,
    Place,
    Value,
    all_origins,
    inputs,
    operands,
    options,
    reached,
)
from codemods.model.data import Data
from codemods.model.forks import Forks
from codemods.model.launch import among_ranks
from codemods.model.powers import OF_SAME_SIZE, PRODUCTS, QUOTIENTS, SUMS, Powers, counts_processes
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.state_changes import sets_rate
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import weight_changes
from codemods.model.wholes import is_gradient

_SCALING = (*PRODUCTS, *QUOTIENTS, *OF_SAME_SIZE)
NO_SETTINGS = frozenset({LOADER, "each", "count", "call", "output", "expected", "builtins.len", ".parameters"})


class Use(NamedTuple):
    value: Value
    written: ast.expr | None
    place: Place
    time: int
    old: Rival | None = None  # what a twin of its user was given


class Correction(NamedTuple):
    """`factor` is the argument of `node` that must go. With none, a `small` number must be multiplied by the ranks."""

    node: ast.AST
    place: Place
    factor: int | None = None
    small: bool = False

    @property
    def is_known(self) -> bool:
        return self.small or self.factor is not None


def corrections(program: Program) -> list[Correction]:
    """What gives each such number its old value."""
    counts = program.trace.named("torch.distributed.get_world_size", "item", "os.environ.get", "os.getenv")
    if not program.is_distributed and not any(map(counts_processes, counts)):
        return []
    numbers = program.derive(Numbers)
    return list(dict.fromkeys(each for use in numbers.uses for each in numbers.corrected(use)))


def _uses_in(op: Op) -> list[Use]:
    return [Use(value, operand_node(op, at), op.place, op.time) for at, value in op.arguments()]


def _held_numbers(value: Value) -> list[Value]:
    """Those in a group's dict, or in a schedule of the project's own."""
    if type(value) is not Object or is_module(value):
        return []
    return [*value.slots.values(), *value.items]


class Numbers:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.powers = program, program.trace, program.derive(Powers)
        self.forks, data = program.derive(Forks), program.derive(Data)
        self._unsharded = [each for each in data.training_loaders if not data.is_split(each)]
        makers = (data.batch_maker(each) for each in data.training_loaders if each not in self._unsharded)
        sizes = (each.argument(1, "batch_size") for each in makers)
        self._batch_sizes = all_origins(filter(None, sizes), NO_SETTINGS)  # these are rightly one rank's
        self._found: dict[Value, list[Correction]] = {}

    @cached_property
    def uses(self) -> list[Use]:
        """Each whole product of numbers that steers the training."""
        return list(self._uses())

    def _uses(self) -> Iterator[Use]:
        for backward in self.program.backwards:
            yield Use(backward.loss, None, backward.op.place, backward.op.time)
        for loader in self._unsharded:
            if size := loader.argument("batch_size"):
                old = self.forks.old_argument(loader.init, 1, "batch_size")
                yield Use(size, loader.written("batch_size"), loader.init.place, loader.init.time, old)
        settings = [*self._rates(), *self._updates(), *self._lengths()]
        yield from settings
        behind = (op for op in all_origins((each.value for each in settings), NO_SETTINGS) if type(op) is Op)
        for op in sorted(behind, key=lambda each: each.time):
            if op.name not in _SCALING and op.name not in NO_SETTINGS and op not in self._batch_sizes:
                yield from _uses_in(op)

    def _rates(self) -> Iterator[Use]:
        optimizers = {each.value for each in self.program.optimizers}
        takers = [*self.trace.named("torch.optim.*"), *self.trace.where(gives_unseen)]
        takers = [op for op in takers if op.name[0] != "." and not optimizers.isdisjoint(operands(op))]
        for op in (*(each.init for each in self.program.optimizers), *takers, *self.trace.named("rate")):
            for use in (each for each in self._settings_of(op) if each.value not in optimizers):
                yield use
                yield from (Use(each, None, op.place, op.time) for each in reached([use.value], _held_numbers)[1:])
        for write in self.trace.writes:
            is_item = type(write.key) is tuple and write.node and not write.place.dormant
            if is_item and write.new and (write.key == ("[]", "lr") or sets_rate(write.owner)):
                statement = write.place.statement
                written = assigned_value(statement)
                if written or isinstance(statement, ast.AugAssign):
                    yield Use(write.new, written, write.place, write.time + 1)

    def _settings_of(self, op: Op) -> Iterator[Use]:
        """The second argument may be named in one twin and not in the other."""
        for at, use in zip([*range(len(op.args)), *op.kwargs], _uses_in(op), strict=True):
            is_second = at in (1, "lr", "max_norm")
            keywords = ("lr", "max_norm") if at == 1 else (str(at),)
            position = 1 if is_second else at if isinstance(at, int) else None
            olds = (self.forks.old_argument(op, position, each) for each in keywords)
            yield use._replace(old=next(filter(None, olds), None))

    def _updates(self) -> Iterator[Use]:
        """Limits of clipping, and the numbers that change weights by hand. Gradients may be averaged by hand."""
        for op in self.trace.named("torch.nn.utils.clip_grad*"):
            yield from list(self._settings_of(op))[1:]
        for op in self.program.derive(weight_changes):
            if op.args and not is_gradient(op.args[0]) and self.program.derive(Timeline).in_training_loop(op.place):
                yield from _uses_in(op)[1:]

    def _lengths(self) -> Iterator[Use]:
        """What ends the training or times its updates."""
        program, timeline = self.program, self.program.derive(Timeline)
        batches = {each.op for each in program.passes}
        ends = [(loop.over, loop.place) for loop in program.backward_loops if loop.over]
        exits = (each.place for each in self.trace.exits if isinstance(each.node, (ast.Break, ast.Continue)))
        rates = (each.place for each in self.trace.writes_to(("[]", "lr")) if each.node)
        timed = (*exits, *rates, *(op.place for op in self.trace.named(".step")))
        guards = {
            g: None for each in timed if timeline.in_training_loop(each) and not each.dormant for g in each.guards
        }
        parting = among_ranks(program, guards)
        ends += [(guard.test, guard.place) for guard in guards if not guard.decided and guard not in parting]
        for value, place in ends:
            if batches.isdisjoint(all_origins([value], ("count",))):
                yield Use(value, None, place, place.time)
            else:  # the batch's own length is made the whole batch's, so what it is compared with must be too
                tests = simple_tests(value)
                sides = (use for op in tests if type(op) is Op and op.name in COMPARISONS for use in _uses_in(op))
                yield from (each for each in sides if batches.isdisjoint(all_origins([each.value], ("count",))))

    def corrected(self, use: Use) -> list[Correction]:
        if not (drift := self.powers.drift(use.value, use.time, use.old)):
            return []
        at_source = self._at_source(use)
        is_small = drift == -1 and use.written is not None
        if at_source is not None and (all(each.is_known for each in at_source) or not is_small):
            return at_source
        return [Correction(use.written or use.place.statement, use.place, small=is_small)]

    def _at_source(self, use: Use) -> list[Correction] | None:
        """Where the number is computed, if it may be changed for all who use it."""
        value, rival = use.value, use.old or self.trace.rival(use.value, use.time)
        if value in self._batch_sizes:
            return None
        if type(value) is Op and (factor := self._world_factor(value)) is not None:
            kept = _uses_in(value)[1 - factor]._replace(old=use.old)
            is_all = rival is None or rival is use.old or rival.value is kept.value
            return [Correction(value.node, value.place, factor), *self.corrected(kept)] if is_all else None
        if rival is not None or not (parts := self._parts(use)):
            return None
        if value not in self._found:
            self._found[value] = []  # a loop may compute it from itself
            self._found[value] = [each for part in parts for each in self.corrected(part)]
        return self._found[value]

    def _world_factor(self, op: Op) -> int | None:
        is_operator = isinstance(op.node, (ast.BinOp, ast.AugAssign))
        if is_operator and op.name in (*PRODUCTS, *QUOTIENTS):
            for at in (1, 0) if op.name in PRODUCTS and isinstance(op.node, ast.BinOp) else (1,):
                if all(map(counts_processes, options(op.args[at]))) and self.powers.drift(op.args[at], op.time):
                    return at
        return None

    def _parts(self, use: Use) -> list[Use]:
        value = use.value
        if type(value) is Choice:
            return [Use(each, None, use.place, value.time + 1) for each in inputs(value)]
        is_computed = type(value) is Op and value.name in (*_SCALING, *SUMS) and not counts_processes(value)
        return _uses_in(value) if type(value) is Op and is_computed else []
