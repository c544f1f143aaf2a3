"""Gradients that are there before a backward pass.

apex sets them aside, where DDP cannot see them, and adds them afterwards. A scaler takes them to be scaled.
"""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.gradients import is_layer
from codemods.index.memory import NONE
from codemods.index.names import DDP
from codemods.index.objects import is_module
from codemods.index.values import Op, Write, is_op, key_of, options
from codemods.model.amp_gradients import Event, Gradients, Step, is_parameter, is_zeros
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.ranks import setting


def unsynchronised_stashes(program: Program) -> list[Op]:
    """The first use of `no_sync`, unless `delay_unscale` leaves the gradients in their place."""
    trace = program.trace
    stashes = any(not setting(op, "delay_unscale", 4) for op in trace.named("apex.amp.scale_loss"))
    if not stashes or not any(wrap.kind == DDP for wrap in program.wraps):
        return []
    return [op for op in trace.named(".no_sync", "attr") if op.name != "attr" or key_of(op) == "no_sync"][:1]


def presets(program: Program) -> Iterator[Write]:
    """Assignments to a weight's gradient that a scaled backward pass then adds to."""
    gradients = program.derive(Gradients)
    scaled = [each for each in gradients.backwards if each.listed]
    for write in program.trace.writes_to("grad"):
        is_zero = all(each is NONE or is_zeros(each) for each in options(write.new))
        if write.node is None or is_zero or not is_parameter(write.owner):
            continue
        event = Event(write.node, write.place, write.time)
        is_first = not any(gradients.may_show(each, event, each.listed) for each in scaled)
        if is_first and any(gradients.reaches(event, each, each.listed) for each in scaled):
            yield write


def never_zeroed(program: Program, step: Step) -> bool:
    """Whether only a module's `zero_grad` serves the step, and its optimizer has trained layers outside those."""
    gradients = program.derive(Gradients)
    resets = [op for op in gradients.ops(".zero_grad") if not set(op.place.loops).isdisjoint(step.place.loops)]
    owners = [each for op in resets for each in options(op.args[0])]
    is_seen = all(is_module(each) or each in gradients.optimizers for each in owners)
    if not owners or not is_seen or gradients.manual_resets or not step.optimizers.isdisjoint(owners):
        return False
    zeroed = frozenset().union(*map(weights_of, filter(is_module, owners)))
    held = {weight for each in program.optimizers if each.value in step.optimizers for weight in each.weights}
    return any(is_layer(each) or is_op(each, "torch.nn.Parameter") for each in (held & program.gradient_path) - zeroed)
