"""Batches that DataParallel split, and that every rank now gives whole to a BatchNorm in training mode."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op
from codemods.model.batch_flow import unchanged_flow
from codemods.model.exactness import Exactness
from codemods.model.facts import library_name, module_calls
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.timeline import Timeline


def unsplit_in_training_mode(program: Program) -> Iterator[Op]:
    """The outermost module calls."""
    if program.derive(Exactness).whole_batch:
        return
    timeline, training = program.derive(Timeline), set(program.training_forwards)
    for op in (each for each in program.forwards if each not in training and timeline.in_training_loop(each.place)):
        shares = (program.derive(unchanged_flow).of(each) for each in op.args[1:])
        if _normalises_by_batch(program, op) and not any(each.may_differ for each in shares):
            yield next(iter(module_calls(op.place)), op)


def _normalises_by_batch(program: Program, forward: Op) -> bool:
    weights = weights_of(forward.args[0])
    earlier = (each for each in program.trace.named(".eval", ".train") if each.time < forward.time)
    switches = [each for each in earlier if not weights.isdisjoint(weights_of(each.args[0]))]
    is_training = all(last.name == ".train" and len(last.args) == 1 and not last.kwargs for last in switches[-1:])
    return is_training and any("BatchNorm" in library_name(each) for each in weights)
