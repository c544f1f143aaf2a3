"""Batches that DataParallel split, and that every rank now gives whole to a BatchNorm in training mode."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, options, origins
from codemods.model.batch_flow import unchanged_flow
from codemods.model.exactness import Exactness
from codemods.model.facts import library_name, module_calls
from codemods.model.modes import modes
from codemods.model.parameters import may_have_batchnorm, weights_of
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def unsplit_in_training_mode(program: Program) -> Iterator[Op]:
    """The outermost module calls."""
    if program.derive(Exactness).whole_batch:
        return
    wrappers = {wrap.value for wrap in program.data_parallel_wraps if may_have_batchnorm(wrap.module)}
    for op in program.trace.named("torch.optim.swa_utils.update_bn"):
        if not wrappers.isdisjoint(origins(*options(op.argument(1, "model")), ends=("attr",))):
            yield op
    timeline, training = program.derive(Timeline), set(program.training_forwards)
    for op in (each for each in program.forwards if each not in training and timeline.is_training(each)):
        shares = (program.derive(unchanged_flow).of(each) for each in op.args[1:])
        if _normalises_by_batch(program, op) and not any(each.may_differ for each in shares):
            yield next(iter(module_calls(op.place)), op)


def _normalises_by_batch(program: Program, forward: Op) -> bool:
    has_norm = any("BatchNorm" in library_name(each) for each in weights_of(forward.args[0]))
    return has_norm and modes(program, forward) == {True}
