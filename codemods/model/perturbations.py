"""Tensors that a step trains for its own samples, as an attack does. Their gradients are each rank's own."""

from __future__ import annotations

from codemods.index.gradients import is_layer
from codemods.index.values import Op, Value, options, origins
from codemods.model.amp_gradients import is_parameter
from codemods.model.exactness import Exactness
from codemods.model.facts import Optimizer
from codemods.model.program import Program
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import Timeline
from codemods.model.wholes import is_in_place


def is_input(program: Program, tensor: Value, weights: set[Value]) -> bool:
    """Whether a tensor whose gradient is read is sure to be none of an optimizer's `weights`."""
    made = [each for each in options(tensor) if not (type(each) is Op and is_in_place(each.name))] or [tensor]
    may_be_weight = is_parameter(tensor) and not all(_is_perturbation(program, each) for each in made)
    return bool(weights) and not may_be_weight and weights.isdisjoint(origins(tensor, ends=("call", "output")))


def moves_samples(program: Program, optimizer: Optimizer) -> bool:
    """In the whole-batch loop, every rank has the whole gradient of such an optimizer's tensors already."""
    is_attack = bool(optimizer.listed) and all(_is_perturbation(program, each) for each in optimizer.listed)
    return is_attack and program.derive(Exactness).whole_batch is not None


def _is_perturbation(program: Program, value: Value) -> bool:
    """A tensor that a step makes for itself, and no wrapped model holds."""
    if type(value) is not Op or not value.name.startswith("torch.") or is_layer(value):
        return False
    is_held = any(value in use.weights for use in program.derive(Synchrony).uses.values())
    timeline = program.derive(Timeline)
    is_in_attack = any(loop in program.backward_loops for loop in value.place.loops[1:])  # of an evaluation too
    is_for_a_step = timeline.in_batch_loop(value.place) or (is_in_attack and timeline.in_training_loop(value.place))
    return is_for_a_step and not is_held
