"""Batches that DataParallel split, and that every rank now gives whole to a BatchNorm in training mode."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, options, origins
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import library_name, module_calls
from codemods.model.modes import modes
from codemods.model.parameters import may_have_batchnorm, weights_of
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def unsplit_in_training_mode(program: Program) -> Iterator[Op]:
    """The outermost module calls. The whole-batch loop would split them."""
    wrappers = {wrap.value for wrap in program.data_parallel_wraps if may_have_batchnorm(wrap.module)}
    for op in program.trace.named("torch.optim.swa_utils.update_bn"):
        if not wrappers.isdisjoint(origins(*options(op.argument(1, "model")), ends=("attr",))):
            yield op
    timeline, training = program.derive(Timeline), set(program.training_forwards)
    for op in (each for each in program.forwards if each not in training and timeline.is_training(each)):
        shares = (program.derive(unchanged_flow).of(each) for each in op.args[1:])
        if _normalises_by_batch(program, op) and not any(each.may_differ for each in shares):
            yield next(iter(module_calls(op.place)), op)


def trained_on_unsplit(program: Program) -> Iterator[Op]:
    """Those whose results go into the loss, as pseudo-labels or a prior do."""
    calls = (op for op in program.forwards if op not in program.training_forwards and op in program.training_inputs)
    if any(_normalises_by_batch(program, op) for op in calls):
        yield from filter(program.training_inputs.__contains__, unsplit_in_training_mode(program))


def _normalises_by_batch(program: Program, forward: Op) -> bool:
    has_norm = any("BatchNorm" in library_name(each) for each in weights_of(forward.args[0]))
    return has_norm and modes(program, forward) == {True}
