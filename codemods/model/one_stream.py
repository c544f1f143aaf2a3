"""Random numbers that a step takes for all its samples, and that cannot be sent from rank 0 where they are drawn."""

from __future__ import annotations

import re
from collections.abc import Iterator

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.objects import is_module
from codemods.index.values import Object, Op, Value, is_op, key_of, members, options, origins
from codemods.model.batch_flow import BatchFlow, unchanged_flow
from codemods.model.facts import is_statement, library_name, wrapper_call
from codemods.model.known_tensors import is_known_tensor
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.randomness import may_seed
from codemods.model.shares import SAME, ZERO, Kind, operand_node
from codemods.model.tensor_ops import generator_of, random_library
from codemods.model.timeline import Timeline, directly_in
from codemods.model.unfollowed import calls_in, classes_of
from codemods.model.weight_changes import is_random, weight_changes
from codemods.model.wholes import TENSOR_LISTINGS

# Functions and layers that draw, and that gradients pass through.
_NOISY = re.compile(r"\.rsample$|torch(vision)?\..*(dropout|gumbel_softmax|rrelu|stochastic_?depth|drop_?block)", re.I)
_GIVE_NO_MEMBER = ("builtins.len", "builtins.range", "output", "call", "each")


def common_draws(program: Program) -> Iterator[tuple[Op, str]]:
    """Each with what it is for."""
    yield from _in_updates(program)
    yield from _in_losses(program)
    for op in program.trace.named("torch.nn.Lazy*"):
        if op in program.gradient_path and all(op not in weights_of(wrap.module) for wrap in program.wraps):
            yield op, "this layer draws its weights in the first step"
    yield from ((op, "the step seeds some of its draws") for op in _passing_seeds(program))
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
    timeline = program.derive(Timeline)
    ops = [*program.trace.named("call"), *program.trace.where(_NOISY.match), *program.trace.where(_may_fill)]
    for op in (each for each in ops if wrapper_call(each.place) is None and timeline.is_training(each)):
        if _may_fill(op.name) and is_statement(op) and timeline.in_batch_loop(op.place):
            filled = op.kwargs.get("out") or op.argument(0)
            if Object in map(type, options(filled)) or _is_common(program, filled, op):
                yield op, "all samples share what this fills or shuffles"
        elif op.name == "call" and any(is_op(each, "random.choice") for each in options(op.args[0])):
            yield op, "chance picks what this calls"
        elif is_noisy(op) and _is_common(program, _given(op), op):
            yield op, "all samples share this noise"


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
    trace, timeline = program.trace, program.derive(Timeline)
    for op in (each for each in trace.where(may_seed) if wrapper_call(each.place) is None):
        for loop in timeline.batch_loops.intersection(op.place.loops):
            later = trace.between(op.time, trace.end_of(directly_in(program, loop, op.place)))
            if any(random_library(each) or is_noisy(each) for each in later if each in program.training_inputs):
                yield op


def _may_fill(name: str) -> bool:
    return generator_of(name) is not None or name.startswith("torch.nn.init.")


def is_noisy(op: Op) -> bool:
    name = library_name(op.args[0]) if op.name == "call" else op.name
    return bool(_NOISY.match(name)) and not is_module(op)


def _given(noise: Op) -> Value | None:
    return noise.argument(int(noise.name == "call"))


def noise_on_joined(program: Program, flow: BatchFlow) -> Op | None:
    """Noise on what the changes in `flow` have made the whole batch's. Each rank would draw its own for all of it."""
    if flow is program.derive(unchanged_flow):
        return None
    path = (each for each in program.gradient_path if type(each) is Op and wrapper_call(each.place) is None)
    for op in sorted(filter(is_noisy, path), key=lambda op: op.time):
        if (given := _given(op)) and not flow.seen_from(op, given, operand_node(op, int(op.name == "call"))).is_local:
            return op
    return None


def carries_gradient(program: Program, draw: Value | None) -> bool:
    """Whether training goes through a random value to some weights. A copy from rank 0 would cut that off."""
    if type(draw) is not Op or draw not in program.gradient_path:
        return False
    is_plain = random_library(draw) == "torch" and not is_noisy(draw)
    return not is_plain and any(
        is_layer(each) or is_parameter(each) or is_op(each, "output") for each in program.path_of(draw)
    )


def _is_common(program: Program, value: Value | None, draw: Op) -> bool:
    """Whether it is the same for all samples and ranks, but for what this draw left in it a step before."""
    share = program.derive(unchanged_flow).of(value) if value else None
    return share in (SAME, ZERO) or (share is not None and share.drawn is draw and share.kind is Kind.SAME)
