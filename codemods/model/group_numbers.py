"""The rank and the number of ranks, where they shape the data, a model or a loss. DataParallel ran with 0 and 1."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.expectations import COMPARISONS
from codemods.index.libraries import is_third_party
from codemods.index.values import Choice, Const, Object, Op, Value, inputs, is_op, options, reached
from codemods.model.branch_numbers import corrections
from codemods.model.data import Data
from codemods.model.facts import wrapper_call
from codemods.model.forks import Forks
from codemods.model.launch import MAY_BE_RANKS, is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program
from codemods.model.shaping import GIVES_SAMPLES, Shaping, read_for_samples, shaping_operands
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_in
from codemods.source import Source

_RANK, _SIZE = ("torch.distributed.get_rank", "torch.distributed.get_world_size")
_PASSES_ON = ("builtins.int", "expected")
_MAKE_TENSORS = ("torch.zeros", "torch.ones", "torch.empty", "torch.full", "torch.rand", "torch.randn")


class GroupNumbers:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._exchanges = self.trace.named("torch.distributed.all_*", "torch.distributed.gather*")

    def uses(self) -> list[Op]:
        """Those outside the branch that the script keeps for its ranks, and that no edit gives their old value."""
        if not any(map(_is_number, self.trace.named(*MAY_BE_RANKS, _SIZE))):
            return []
        used = filter(self._computes_with_one, self.program.derive(Shaping).ops_behind(self._shaped()))
        forks, corrected = self.program.derive(Forks), {each.node for each in self.program.derive(corrections)}
        exchanging = {op.place.frame for op in self._exchanges if op.place.frame.function}
        own = (op for op in used if not (op.place.dormant or forks.around(op.place) or op.place.frame in exchanging))
        return [op for op in own if op.node not in corrected]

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
            *forwards,
            *(each.loss for each in program.backwards),
            *(guard.test for each in program.backwards for guard in each.op.place.guards),
            *(loop.over for loop in program.derive(Timeline).batch_loops if loop.over),
        ]

    def _computes_with_one(self, op: Op) -> bool:
        if op.name in (*_PASSES_ON, "not", "and", "or") or (op.name in COMPARISONS and _has_constant(op)):
            return False  # a test of the rank has rules of its own
        if is_third_party(op.name):
            return False  # it may only be told its GPU
        if op.name in _MAKE_TENSORS and any(map(counts_processes, reached(op.args, _factors))):
            return True
        # A DDP branch rightly divides its own sums and sizes by the number of ranks.
        is_branch_code = self.program.is_distributed and wrapper_call(op.place) is None
        return any(map(is_rank if is_branch_code else _is_number, reached(shaping_operands(op), _passed_on)))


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
