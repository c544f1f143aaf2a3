"""Signs that a program trains its wrapped model in a way that we do not follow."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from codemods.index.libraries import gives_unseen
from codemods.index.names import GRADIENT
from codemods.index.objects import is_module
from codemods.index.syntax import last_name
from codemods.index.values import (
    Const,
    Function,
    Op,
    Value,
    all_origins,
    is_op,
    key_of,
    operands,
    options,
    origins,
    root_of,
    without_grad,
)
from codemods.model.facts import library_name
from codemods.model.library_calls import calls_for_effect, is_applied, is_given, is_library, library_has, makers
from codemods.model.parameters import is_opaque, weights_of
from codemods.model.program import Program
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import Timeline
from codemods.model.unreached import left_to_libraries
from codemods.model.weight_changes import changes_of_weights

_LISTINGS = (".parameters", ".named_parameters")
# Only a name tells a framework's `fit` from its `predict`. It never leads to more than asking a person.
_FITS = re.compile(r"(.*[._])?(fit|train|learn|fine_?tune|minimize)(_\w+)?$")


class UnseenTraining:
    """For a program in which we found no backward pass with a step."""

    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._optimizers = {each.value for each in program.optimizers}
        self._listings = set(self.trace.named(*_LISTINGS))
        self._loops = {loop for op in program.forwards for loop in op.place.loops}

    def is_likely(self) -> bool:
        return (
            bool(self.program.steps)
            or any(map(self._is_in_the_loop, changes_of_weights(self.program)))
            or (bool(self.program.backwards) and self._uses_gradients())
            or self._hands_loss_on()
            or self._is_run_elsewhere()
            or any(map(_fits, self._library_calls))
            or any(map(_has_a_backward_pass, left_to_libraries(self.program)))
        )

    def _is_in_the_loop(self, op: Op) -> bool:
        return not self._loops.isdisjoint(op.place.loops)

    def _uses_gradients(self) -> bool:
        """An attack on a model runs a backward pass too, but leaves the weights' gradients alone."""
        trace = self.trace
        reads = (op for op in trace.named("attr") if key_of(op) in GRADIENT)
        hooks = trace.named(".register_post_accumulate_grad_hook")
        return (
            bool(self._listings and trace.named(".zero_grad", ".step", ".zero_"))
            or any(_is_from_a_listing(op.args[0]) for op in (*reads, *hooks))
            or any(is_opaque(root_of(each)) for op in trace.named(".step") for each in options(op.args[0]))
            or any(not self._optimizers.isdisjoint(operands(op)) for op in trace.named("builtins.getattr"))
            or any(self._is_in_the_loop(op) for op in self._library_calls if op.name != "call")
        )

    def _hands_loss_on(self) -> bool:
        """As in `loss_scaler(loss, optimizer)`, where a library runs the backward pass and the step."""
        updaters = {*self._optimizers, *self._listings}
        given = {*updaters, *self._made_for_the_model}
        takers = (op for op in self._library_calls if is_given(op, given) or library_has(op, updaters))
        return any(is_op(each, "output") and not without_grad(op.place) for op in takers for each in all_origins([op]))

    def _is_run_elsewhere(self) -> bool:
        """A tool that converts a checkpoint builds an optimizer too, but loads no data and hands nothing on."""
        program = self.program
        if program.forwards:
            return False
        if self._optimizers:
            return bool(program.loaders or self._library_calls)
        unseen = {op for op in self._made_for_the_model if is_given(op, self._listings)}
        return bool(program.loaders) and any(is_given(op, unseen) for op in self._library_calls)

    @cached_property
    def _made_for_the_model(self) -> set[Op]:
        """What a library makes of a model or its weights before the loop may be an optimizer."""
        models = {part for wrap in self.program.wraps for part in (wrap.value, *options(wrap.module))}
        given = {*models, *self._listings}
        made = (op for op in self.trace.where(is_library) if op.result is None and not op.is_called)
        return {op for op in made if is_given(op, given) and not self._is_in_the_loop(op)}

    @cached_property
    def _library_calls(self) -> list[Op]:
        """Those that are given a wrapper, its weights or an optimizer, and the methods of what holds one of these."""
        program, trace = self.program, self.trace
        built = {*self._optimizers, *(each.value for each in program.wraps), *self._listings}
        given = {*built, *self._made_for_the_model}
        methods = [op for op in trace.where(is_applied) if op not in built and makers(op)]
        takers = [op for op in (*trace.where(gives_unseen), *methods) if op.result is None and is_given(op, given)]
        holders = {*takers, *(each for op in takers for each in makers(op))}.union(*program.hosts.values())
        return [*takers, *(op for op in methods if not holders.isdisjoint(makers(op)))]


def hidden_changes(program: Program) -> list[Op]:
    """Calls for no result of a library that has the model in training, or an optimizer and the training data."""
    models = set(filter(is_module, program.wrapped_parts))
    optimizers = {each.value for each in program.optimizers}
    loaders, timeline = {each.loader.value for each in program.training_passes}, program.derive(Timeline)
    calls = [op for op in program.derive(calls_for_effect) if optimizers.isdisjoint(makers(op))]
    in_training = [op for op in calls if timeline.is_training(op) and library_has(op, models)]
    return in_training + [op for op in calls if is_given(op, loaders) and library_has(op, models | optimizers)]


def unfollowed_outputs(program: Program) -> Iterator[Op]:
    """Calls of a wrapper in a loop that steps its weights, though no backward pass that we see there reaches them."""
    timeline = program.derive(Timeline)
    for op in (each for each in program.forwards if each not in program.training_forwards):
        loops = timeline.batch_loops.intersection(op.place.loops) if not without_grad(op.place) else set()
        weights = weights_of(op.args[0]) if loops else frozenset()
        stepped = [(step, each) for step in program.steps for each in step.optimizers if each.listed & weights]
        is_here = any(not loops.isdisjoint(step.op.place.loops) for step, _ in stepped)
        paths = (each.path for each in program.backwards if not loops.isdisjoint(each.op.place.loops))
        is_lost_here = is_here and op not in program.training_inputs and all(map(weights.isdisjoint, paths))
        if is_lost_here or any(not each.weights for _, each in stepped):
            yield op


def without_a_path(program: Program) -> list[Op]:
    """Backward passes whose loss seems to have no gradient, in every run of their line."""
    followed = {each.op.node for each in program.backwards if each.path}
    return [each.op for each in program.backwards if each.op.node not in followed]


def unclear_steps(program: Program) -> Iterator[Op]:
    """What may step an optimizer of which we see no step, where that matters."""
    synchrony = program.derive(Synchrony)
    unreduced = any(use.forwards and use not in synchrony.reduced for use in synchrony.uses.values())
    if unreduced or any(map(synchrony.left_out, program.optimizers)):
        yield from (step.op for step in program.steps if not step.optimizers)  # those of a scaler
    stepped = {optimizer for step in program.steps for optimizer in step.optimizers}
    idle = [each for each in program.optimizers if each not in stepped]
    if not idle:
        return
    values = {each.value for each in idle}
    unaveraged = {each.value for each in idle if synchrony.left_out(each)}
    known = {step.op for step in program.steps}
    for op in (each for each in program.trace.where(lambda name: name.endswith(".step")) if each not in known):
        made_from = origins(*op.args[:1], stop=lambda each: library_name(each).startswith("torch."))
        is_element = is_op(op.argument(0), "each", "item") and not values.isdisjoint(made_from)
        if is_element or (unaveraged and not all(map(_steps_no_weights, options(op.argument(0))))):
            yield op


def _steps_no_weights(receiver: Value) -> bool:
    return type(receiver) is Const or library_name(receiver).startswith("torch.optim.lr_scheduler.")


def _fits(call: Op) -> bool:
    """`train` also sets a module's mode, and a library may give a module for the one that it got."""
    is_mode = call.name == ".train" and any(each.is_called for each in makers(call))
    return bool(_FITS.match(call.name)) and not is_mode


def _is_from_a_listing(tensor: Value) -> bool:
    return any(is_op(each, *_LISTINGS) for each in all_origins([tensor], ends=("call", "output")))


def _has_a_backward_pass(function: Function) -> bool:
    return any(type(node) is ast.Call and last_name(node.func) == "backward" for node in function.nodes)
