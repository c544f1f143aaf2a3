"""The rank and the number of ranks, where they shape the data, a model or a loss. DataParallel ran with 0 and 1."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from functools import cached_property

from codemods.index.expectations import COMPARISONS
from codemods.index.libraries import is_third_party
from codemods.index.values import Choice, Const, Guard, Object, Op, Value, inputs, is_op, operands, options, reached
from codemods.model.branch_numbers import Numbers, corrections
from codemods.model.data import Data
from codemods.model.facts import wrapper_call
from codemods.model.forks import Forks, deciding
from codemods.model.formulas import Formulas
from codemods.model.launch import MAY_BE_RANKS, is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program
from codemods.model.shaping import GIVES_SAMPLES, Shaping, read_for_samples, shaping_operands
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_in
from codemods.source import Source

_RANK, _SIZE = ("torch.distributed.get_rank", "torch.distributed.get_world_size")
_PASSES_ON = ("builtins.int", "expected")
_PLAIN_SAMPLERS = ("torch.utils.data.RandomSampler", "torch.utils.data.WeightedRandomSampler")
_MAKE_TENSORS = ("torch.zeros", "torch.ones", "torch.empty", "torch.full", "torch.rand", "torch.randn")


class GroupNumbers:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._exchanges = self.trace.named("torch.distributed.all_*", "torch.distributed.gather*")

    def uses(self) -> list[Op]:
        """Those outside the branch that the script keeps for its ranks, and that no edit gives their old value."""
        numbers = [op for op in self.trace.named(*MAY_BE_RANKS, _SIZE) if _is_number(op)]
        if not numbers:
            return []
        carriers = {*numbers, *self.trace.named(*_PASSES_ON)}
        # A DDP branch rightly divides its own sums and sizes by the number of ranks.
        near = [op for op in self._shaping if not carriers.isdisjoint(operands(op))]
        used = [op for op in near if _computes_with(op, is_rank if self._is_branch_code(op) else _is_number)]
        used += [op for op in self._shaping if op.name in _MAKE_TENSORS and _is_sized_by_ranks(op)]
        used += [op for op in self.program.derive(Shaping).ops_behind(self._settings()) if _computes_with(op, is_rank)]
        forks, corrected = self.program.derive(Forks), {each.node for each in self.program.derive(corrections)}
        own = (op for op in used if not (op.place.dormant or forks.around(op.place) or self._is_exchanging(op)))
        return [op for op in dict.fromkeys(own) if op.node not in corrected]

    def woken_forks(self) -> Iterator[Guard]:
        """Tests for a group that now give the data or a model another value, and not by an exchange."""
        forks, formulas = self.program.derive(Forks), self.program.derive(Formulas)
        loaders = [] if self.program.is_distributed else self.program.derive(Data).training_loaders
        users = [*self._shaping, *(each.init for each in loaders)] if forks.by_node else []
        for user in (op for op in users if not self._is_branch_code(op)):
            for value in shaping_operands(user):
                rival = forks.rival(value, user.time)
                if rival is None or formulas.are_alike(value, rival.value) or self._is_explained(value):
                    continue
                yield forks.by_node[rival.fork]

    def woken_settings(self) -> Iterator[Op]:
        """Loaders whose order or last batch a test for a group decides, in a script with no DDP branch."""
        forks = self.program.derive(Forks)
        for loader in () if self.program.is_distributed else self.program.derive(Data).training_loaders:
            given = filter(None, map(loader.argument, ("shuffle", "drop_last")))
            if any(map(forks.asks_for_launcher, deciding(*given))):
                yield loader.init

    def uses_in_datasets(self) -> Iterator[tuple[Source, ast.AST]]:
        """The methods that give samples are not followed. One that reads both numbers takes its rank's part."""
        for dataset in self._datasets():
            if type(dataset) is not Object or dataset.cls is None:
                continue
            calls = {each.name for name in GIVES_SAMPLES for each in calls_in(dataset.cls, name)}
            numbers = reached(read_for_samples(dataset), _passed_on)
            knows_rank = _RANK in calls or any(map(is_rank, numbers))
            if knows_rank and (_SIZE in calls or any(map(counts_processes, numbers))):
                yield dataset.place.source, dataset.node

    def _datasets(self) -> list[Value]:
        data = self.program.derive(Data)
        loaders = data.training_loaders if self.program.is_distributed or self._exchanges else self.program.loaders
        return [each for loader in loaders if not data.is_split(loader) for each in options(loader.argument("dataset"))]

    def _shaped(self) -> list[Value]:
        program = self.program
        forwards = program.training_forwards if self._exchanges else program.forwards  # it may join the results
        return [
            *self._datasets(),
            *(op for op in self.trace.named(*_PLAIN_SAMPLERS) if not program.is_distributed),
            *forwards,
            *(each.loss for each in program.backwards),
            *(guard.test for each in program.backwards for guard in each.op.place.guards),
            *(loop.over for loop in program.derive(Timeline).batch_loops if loop.over),
        ]

    @cached_property
    def _shaping(self) -> list[Op]:
        return self.program.derive(Shaping).ops_behind(self._shaped())

    def _settings(self) -> list[Value]:
        program = self.program
        return [
            *(each.value for each in program.derive(Numbers).uses),
            *self.trace.named("torch.optim.*", "torch.nn.init.*", "torch.nn.utils.clip_grad*"),
            *(guard.test for each in program.steps for guard in each.op.place.guards),
        ]

    def _is_branch_code(self, op: Op) -> bool:
        return self.program.is_distributed and wrapper_call(op.place) is None

    def _is_exchanging(self, op: Op) -> bool:
        frame = op.place.frame
        return frame.function is not None and any(each.place.frame is frame for each in self._exchanges)

    def _is_explained(self, value: Value) -> bool:
        """By a finding on the number or on the exchange."""
        made = reached([value], _passed_on)
        return any(_is_number(each) or (type(each) is Op and self._is_exchanging(each)) for each in made)


def _computes_with(op: Op, is_number: Callable[[Value], bool]) -> bool:
    """A test of the rank has rules of its own, and a library may only be told its GPU."""
    is_test = op.name in ("not", "and", "or") or (op.name in COMPARISONS and _has_constant(op))
    if is_test or op.name in _PASSES_ON or is_third_party(op.name):
        return False
    return any(map(is_number, reached(shaping_operands(op), _passed_on)))


def _is_sized_by_ranks(tensor: Op) -> bool:
    return any(map(counts_processes, reached(tensor.args, _factors)))


def _is_number(value: Value) -> bool:
    return is_rank(value) or counts_processes(value)


def _factors(size: Value) -> list[Value]:
    return [*inputs(size)] if type(size) is Object or is_op(size, "*", "//") else _passed_on(size)


def _has_constant(test: Op) -> bool:
    """As `rank == 0` and `rank in [-1, 0]` do."""
    sides = (side.items if type(side) is Object else options(side) for side in test.args)
    return any(all(type(each) is Const for each in side) for side in sides)


def _passed_on(value: Value) -> list[Value]:
    if type(value) is Choice:
        return options(value)
    return [*value.args[:1]] if type(value) is Op and value.name in _PASSES_ON else []
