"""Random numbers that a step takes for all its samples, and that cannot be sent from rank 0 where they are drawn."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Object, Op, Value, is_op, key_of, members, options, origins
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import is_statement, wrapper_call
from codemods.model.known_tensors import is_known_tensor
from codemods.model.noise import outer_noise
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.randomness import Randomness, may_seed
from codemods.model.self_training import SelfTraining
from codemods.model.shares import SAME, ZERO, Kind
from codemods.model.tensor_ops import generator_of, random_library
from codemods.model.timeline import Timeline, directly_in
from codemods.model.unfollowed import calls_in, classes_of
from codemods.model.weight_changes import is_random, weight_changes
from codemods.model.wholes import TENSOR_LISTINGS

_GIVE_NO_MEMBER = ("builtins.len", "builtins.range", "output", "call", "each")


def common_draws(program: Program) -> Iterator[tuple[Op, str]]:
    """Each with what it is for."""
    yield from _in_updates(program)
    yield from _in_losses(program)
    yield from ((op, "this layer draws its weights in the first step") for op in _lazy_layers(program))
    yield from ((op, "the step seeds some of its draws") for op in _passing_seeds(program))
    yield from ((op, "this seeds or draws in the statement that walks the batches") for op in _in_headers(program))
    fits = (op for op in program.derive(SelfTraining).fits if program.derive(Timeline).in_batch_loop(op.place))
    yield from ((op, "a library draws as it fits this") for op in fits)
    yield from ((op, "chance picks among tensors") for op in _picks_of_tensors(program))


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
    timeline, noise = program.derive(Timeline), program.derive(outer_noise)
    ops = [*program.trace.named("call"), *noise, *program.trace.where(_may_fill)]
    for op in (each for each in ops if wrapper_call(each.place) is None and timeline.is_training(each)):
        if _may_fill(op.name) and is_statement(op) and timeline.in_batch_loop(op.place):
            filled = op.kwargs.get("out") or op.argument(0)
            if Object in map(type, options(filled)) or _is_common(program, filled, op):
                yield op, "all samples share what this fills or shuffles"
        elif op.name == "call" and any(is_op(each, "random.choice") for each in options(op.args[0])):
            yield op, "chance picks what this calls"
        elif op in noise and _is_common(program, op.argument(noise[op]), op):
            yield op, "all samples share this noise"


def _lazy_layers(program: Program) -> Iterator[Op]:
    used = (op for op in program.trace.named("torch.nn.Lazy*") if op in program.gradient_path)
    return (op for op in used if all(op not in weights_of(wrap.module) for wrap in program.wraps))


def _picks_of_tensors(program: Program) -> Iterator[Op]:
    """What rank 0 sends is a copy, on its own GPU, and a change of it would be lost."""
    for op in program.trace.named("random.choice", "random.choices", "random.sample"):
        if op.args and wrapper_call(op.place) is None and program.derive(Timeline).in_training_loop(op.place):
            behind = (each for each in origins(op.args[0], ends=_GIVE_NO_MEMBER) if type(each) is Op)
            has_weights = any(each.name in TENSOR_LISTINGS or key_of(each) == "param_groups" for each in behind)
            used = (each for each in members(op.args[:1], depth=2) if each in program.training_inputs)
            if has_weights or any(is_known_tensor(program, each) for each in used):
                yield op


def _passing_seeds(program: Program) -> Iterator[Op]:
    """The ranks are set apart after the step's statement that seeds, which is too late for that statement's draws."""
    trace, timeline, noise = program.trace, program.derive(Timeline), program.derive(outer_noise)
    for op in (each for each in trace.where(may_seed) if wrapper_call(each.place) is None):
        for loop in timeline.batch_loops.intersection(op.place.loops):
            later = trace.between(op.time, trace.end_of(directly_in(program, loop, op.place)))
            if any(random_library(each) or each in noise for each in later if each in program.training_inputs):
                yield op


def _in_headers(program: Program) -> Iterator[Op]:
    """As in `for batch in new_subset():`. No statement after that, and before the pass, could set the ranks apart."""
    randomness, timeline = program.derive(Randomness), program.derive(Timeline)
    for op in (each for each in (*randomness.seeds, *randomness.reorderings) if timeline.in_training_loop(each.place)):
        if any(each.place.time < op.time < each.end and each not in op.place.loops for each in timeline.batch_loops):
            yield op


def _may_fill(name: str) -> bool:
    return generator_of(name) is not None or name.startswith("torch.nn.init.")


def _is_common(program: Program, value: Value | None, draw: Op) -> bool:
    """Whether it is the same for all samples and ranks, but for what this draw left in it a step before."""
    share = program.derive(unchanged_flow).of(value) if value else None
    return share in (SAME, ZERO) or (share is not None and share.drawn is draw and share.kind is Kind.SAME)
