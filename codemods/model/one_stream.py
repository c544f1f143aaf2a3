"""Random numbers that a step takes for all its samples, and that cannot be sent from rank 0 where they are drawn."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, Value, is_op, options
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import is_statement, library_name, wrapper_call
from codemods.model.program import Program
from codemods.model.shares import SAME, ZERO, Kind
from codemods.model.tensor_ops import generator_of, random_library
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_in, classes_of
from codemods.model.weight_changes import is_random, weight_changes

# Gradients pass through these.
_NOISY = (".rsample", *(f"torch.nn.functional.{name}" for name in ("gumbel_softmax", "dropout", "dropout2d")))


def common_draws(program: Program) -> Iterator[tuple[Op, str]]:
    """Each with what it is for."""
    yield from _in_updates(program)
    yield from _in_losses(program)


def _in_updates(program: Program) -> Iterator[tuple[Op, str]]:
    for op in program.derive(weight_changes):
        if program.derive(Timeline).in_training_loop(op.place) and is_random(program, op):
            yield op, "weights or gradients get random numbers during training"
    for step in program.steps:
        classes = classes_of(*(each.value for each in step.optimizers))
        if any(generator_of(call.name) for cls in classes for call in calls_in(cls, "step")):
            yield step.op, "the optimizer draws random numbers"
    for op in program.trace.named("rate"):
        if any(map(random_library, program.trace.between(op.args[0].time, op.time))):
            yield op, "the learning rate is random"


def _in_losses(program: Program) -> Iterator[tuple[Op, str]]:
    timeline = program.derive(Timeline)
    ops = [*program.trace.named("call", *_NOISY), *program.trace.where(_may_fill)]
    for op in (each for each in ops if wrapper_call(each.place) is None and timeline.is_training(each)):
        if _may_fill(op.name) and is_statement(op) and timeline.in_batch_loop(op.place):
            if _is_common(program, op.kwargs.get("out") or op.argument(0), op):
                yield op, "all samples share what this fills or shuffles"
        elif op.name == "call" and any(is_op(each, "random.choice") for each in options(op.args[0])):
            yield op, "chance picks what this calls"
        elif _is_noisy(op) and _is_common(program, op.argument(int(op.name == "call")), op):
            yield op, "all samples share this noise"


def _may_fill(name: str) -> bool:
    return generator_of(name) is not None or name.startswith("torch.nn.init.")


def _is_noisy(op: Op) -> bool:
    return library_name(op.args[0]).startswith("torch.nn.Dropout") if op.name == "call" else op.name in _NOISY


def _is_common(program: Program, value: Value | None, draw: Op) -> bool:
    """Whether it is the same for all samples and ranks, but for what this draw left in it a step before."""
    share = program.derive(unchanged_flow).of(value) if value else None
    return share in (SAME, ZERO) or (share is not None and share.drawn is draw and share.kind is Kind.SAME)
