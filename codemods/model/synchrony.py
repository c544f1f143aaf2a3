"""Whether DDP's own averaging reaches every trained weight, and what it must be told."""

from __future__ import annotations

from functools import cached_property

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.names import DDP
from codemods.index.objects import is_module
from codemods.index.trace import between
from codemods.index.values import Op, Value, is_op, key_of, options, origins
from codemods.model.amp_gradients import takes_gradient
from codemods.model.backward_paths import calls_in_training, handed_over, owner_of
from codemods.model.facts import Optimizer, Step
from codemods.model.freezing import grad_settings
from codemods.model.parameters import is_opaque, weights_listed, weights_of
from codemods.model.program import Program
from codemods.model.wrap_use import WrapUse

_LOOKS_UP = ("each", "item", "builtins.getattr", "builtins.eval")  # these may give any module


class Synchrony:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.uses = {wrap: WrapUse(program, wrap) for wrap in program.wraps}

    @cached_property
    def reduced(self) -> list[WrapUse]:
        """The wraps whose gradients DDP averages."""
        trained = (use for use in self.uses.values() if use.is_trained)
        return [use for use in trained if (self._suits_ddp if use.wrap.is_data_parallel else self._is_enough)(use)]

    def _is_enough(self, use: WrapUse) -> bool:
        """Nothing says that a DDP branch beside DataParallel ever averaged every gradient."""
        return not (self.program.has_ddp_branch and use.wrap.kind == DDP and use.missed_gradients)

    def leader(self, use: WrapUse) -> WrapUse:
        """The run of the same wrap that decides what it becomes: one that trains, if any does."""
        runs = self._own_runs(use)
        return next((each for each in runs if each.is_trained), runs[0])

    def runs_of(self, use: WrapUse) -> list[WrapUse]:
        """Every run of the same wrap, in every program that leaves DataParallel."""
        others = (each for each in self.program.others_at(use.wrap.place.statement) if each.leaves_data_parallel)
        return [each for program in (self.program, *others) for each in program.derive(Synchrony)._own_runs(use)]

    def _own_runs(self, use: WrapUse) -> list[WrapUse]:
        return [each for each in self.uses.values() if each.wrap.node is use.wrap.node]

    def _suits_ddp(self, use: WrapUse) -> bool:
        """A wrap becomes DDP only if that is right for every run of it."""
        alike = self.runs_of(use)
        settings = {(bool(each.unused.reason), each.runs_twice) for each in alike if each.is_trained}
        idle = [each for each in alike if not each.is_trained]
        fits = all(not each.reducer_fails for each in alike if each.is_trained) and not any(
            each.program is not self.program or each.is_frozen_early or each.may_be_weightless for each in idle
        )
        return fits and len(settings) == 1

    def left_out(self, optimizer: Optimizer) -> list[Value]:
        """The weights of an optimizer that get gradients, and that no DDP averages."""
        covered = {weight for use in self.reduced for weight in use.weights}
        by_hand = {
            weight for use in self.uses.values() if use.is_trained and use not in self.reduced for weight in use.weights
        }
        hidden = {weight for use in self.uses.values() if use.is_hidden for weight in use.weights}
        # One option may lead to a wrapper that averages, and another to one that does not.
        found = optimizer.listed - (covered - hidden - by_hand)
        unnamed = {each for each in found if is_op(each, *_LOOKS_UP) and not self._strays <= covered}
        unseen = found if any(use.is_hidden for use in self.uses.values()) else set()
        return sorted(found & (by_hand | self._used | unnamed | unseen), key=lambda each: each.time)

    def clips_strays(self, clip: Op) -> bool:
        """Whether a norm takes in gradients that neither DDP nor the averaging for an optimizer reaches."""
        program, listing = self.program, clip.argument(0, "parameters")
        if listing is None or not all(each.weights for each in program.optimizers):
            return False
        sure = (step.optimizers for step in program.steps if not any(map(self._may_lack_some, step.optimizers)))
        stepped = (frozenset.intersection(*(each.weights for each in optimizers)) for optimizers in sure if optimizers)
        averaged = frozenset().union(*stepped, *(use.weights for use in self.reduced))
        frozen: frozenset[Value] = frozenset()
        for setting in program.derive(grad_settings):
            frozen = frozen - setting.weights if setting.thaws else frozen | setting.weights
        return not self._used.isdisjoint(weights_listed(listing) - averaged - frozen)

    def _may_lack_some(self, optimizer: Optimizer) -> bool:
        """Of those that it is listed to have: a name, a slice or an option picks them, or some are added later."""
        trace = self.program.trace
        behind = set(origins(*options(given := optimizer.init.argument(0, "params")), stop=is_module))
        tests = (guard.test for each in trace.optional_items if each.container in behind for guard in each.guards)
        is_picked = any(type(test) is not Op or key_of(test) != "requires_grad" for test in tests)
        is_cut = len(options(given)) > 1 or any(is_op(each, "slice") for each in behind)
        return is_picked or is_cut or any(optimizer.value in op.args[:1] for op in trace.named(".add_param_group"))

    def gets_local_gradients(self, step: Step) -> bool:
        """Whether the step's gradients are assigned from those of other weights, which DDP has not averaged."""
        earlier = [each for each in self.program.backwards if each.op.time < step.op.time]
        if not earlier or any(each.weights for each in step.optimizers):
            return False
        if any(earlier[-1] in use.backwards for use in self.reduced):
            return False
        writes = between(self.program.trace.writes_to("grad"), earlier[-1].op.time, step.op.time)
        return any(takes_gradient(each) and each.owner not in origins(*options(each.new)) for each in writes)

    @cached_property
    def _strays(self) -> set[Value]:
        """The weights that get gradients, and that we find in no optimizer."""
        listed = {weight for optimizer in self.program.optimizers for weight in optimizer.listed}
        return {each for each in self._used - listed if is_layer(each) or is_parameter(each)}

    @cached_property
    def _used(self) -> set[Value]:
        read = {owner_of(each) for each in self.program.gradient_path if not is_opaque(each)}
        read.update(*map(weights_of, self.program.derive(handed_over)))
        read |= self.program.thawed_tensors & self.program.training_inputs  # also where a `detach` made them
        return read | {owner for _, owner in self.program.derive(calls_in_training)}
