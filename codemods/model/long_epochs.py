"""Schedules in a program that already uses DDP, which count an epoch's steps as if one process took them all."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, Value, all_origins, inputs, is_op, origins
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.ranks import Ranks, may_count_ranks
from codemods.model.state_changes import state_changes

_ARITHMETIC = ("+", "-", "*", "builtins.int", "builtins.float")


def long_epochs(program: Program) -> Iterator[Op]:
    """Divisions of the dataset's length by one process's batch size."""
    ranks = program.derive(Ranks)
    loaders = {walk.loader for walk in program.training_passes if ranks.is_sharded(walk) and not walk.through}
    counts = [op for op in program.trace.named("/", "//") if any(_counts_batches(op, each) for each in loaders)]
    sizes = {size for each in loaders if (size := each.argument("batch_size"))}
    for given in _given_to_schedules(program) if counts else ():
        behind = all_origins(given, ends=("each", "output", "builtins.len"), last=sizes)
        if not any(map(may_count_ranks, behind - sizes)):
            yield from filter(behind.__contains__, counts)


def _counts_batches(quotient: Op, loader: Loader) -> bool:
    dataset, size = loader.argument("dataset"), loader.argument("batch_size")
    if dataset is None or size is None:
        return False

    def terms(value: Value) -> Iterator[Value]:
        return origins(value, stop=lambda each: not is_op(each, *_ARITHMETIC))

    lengths = (each for each in terms(quotient.args[0]) if is_op(each, "builtins.len"))
    return any(dataset in inputs(each) for each in lengths) and size in terms(quotient.args[1])


def _given_to_schedules(program: Program) -> Iterator[list[Value]]:
    optimizers = {each.value for each in program.optimizers}
    for op in program.trace.where(lambda name: name == "rate" or "sched" in name.lower()):
        yield [each for each in inputs(op) if each not in optimizers]
    yield from ([value for value, _ in each.given] for each in program.derive(state_changes) if each.sets_rate)
