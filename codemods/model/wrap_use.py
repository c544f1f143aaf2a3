"""How one wrapper is used in training, and what of that DDP cannot take."""

from __future__ import annotations

import ast
from collections import Counter
from functools import cached_property
from itertools import pairwise

from codemods.index.gradients import is_layer
from codemods.index.names import APEX_DDP
from codemods.index.objects import is_module
from codemods.index.syntax import search
from codemods.index.values import (
    Object,
    Op,
    Value,
    all_origins,
    constant,
    is_op,
    key_of,
    members,
    options,
    root_of,
)
from codemods.model.backward_paths import calls_in_training, path_with_listed, read_outside
from codemods.model.facts import Backward, Wrap, wrapper_call
from codemods.model.freezing import grad_settings
from codemods.model.parameters import is_opaque, may_have_batchnorm, parts_of, weights_of
from codemods.model.part_wraps import inserted_wraps, is_in_library
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.rebuilding import Rebuilding
from codemods.model.tensor_ops import short_name
from codemods.model.timeline import Timeline, exclusive
from codemods.model.unseen_calls import unseen_calls
from codemods.model.unused_weights import UnusedWeights
from codemods.model.wholes import wholes_of
from codemods.model.wrap_tests import picked_wraps

# Those of transformers, diffusers, timm, torchvision, MONAI and OpenMMLab.
_CHECKPOINT_METHODS = (".gradient_checkpointing_enable", ".enable_gradient_checkpointing", ".set_grad_checkpointing")
_CHECKPOINT_OPTIONS = ("gradient_checkpointing", "memory_efficient", "use_checkpoint", "with_cp")
_OF_DDP = ("logger", "reducer", "process_group", "static_graph", "device_type")
TWO_GRADIENTS = "a re-entrant checkpoint gives a weight two gradients in one backward pass"


class WrapUse:
    """How one wrapper is used in training."""

    def __init__(self, program: Program, wrap: Wrap) -> None:
        self.program, self.wrap = program, wrap
        self.weights = weights_of(wrap.module)
        self.calls = [op for op in program.forwards if op.args[0] is wrap.value]
        self.forwards = [op for op in program.training_forwards if op.args[0] is wrap.value]
        self.freezes = [each for each in program.derive(grad_settings) if not each.weights.isdisjoint(self.weights)]

    @cached_property
    def is_trained(self) -> bool:
        optimizers = [optimizer for step in self.program.steps for optimizer in step.optimizers]
        return bool(self.forwards) and any(
            not each.weights or not each.weights.isdisjoint(self.weights) for each in optimizers
        )

    @cached_property
    def is_hidden(self) -> bool:
        """Whether the wrapper is called only where we cannot see."""
        return self.is_hosted or (not self.forwards and self._is_called_unseen)

    @property
    def is_hosted(self) -> bool:
        """Whether it is part of a model that calls it unseen, as a library's does."""
        is_inside = is_in_library(self.program, self.wrap) or self.wrap in self.program.derive(inserted_wraps)
        return is_inside and not self.forwards

    @property
    def _is_called_unseen(self) -> bool:
        return any(wrap is self.wrap for _, wrap in self.program.derive(unseen_calls))

    def is_assigned(self, attribute: str) -> bool:
        """On the wrapper, once it is made."""
        trace, made = self.program.trace, self.wrap.value
        writes = (each for each in trace.writes_to(attribute) if each.owner is made and each.node)
        return any(each.time > trace.end_of(made.place) for each in writes)

    @property
    def is_frozen_early(self) -> bool:
        return any(each.freezes and each.time < self.wrap.value.time for each in self.freezes)

    @property
    def may_be_weightless(self) -> bool:
        """DDP refuses such a module, which a loop over a model's layers may well come to."""
        models = (each for each in options(self.wrap.module) if is_module(each) or is_op(each, "each"))
        owners = (owner for each in models for owner in (_layers_of(each) if is_op(each, "each") else [each]))
        return any(all(is_module(part) and not is_layer(part) for part in weights_of(each)) for each in owners)

    @cached_property
    def backwards(self) -> list[Backward]:
        return [each for each in self.program.backwards if self._forwards_of(each)]

    def _forwards_of(self, backward: Backward) -> list[Op]:
        return [op for op in self.forwards if op in backward.forwards]

    @cached_property
    def bypasses(self) -> list[Op]:
        """Training calls of the wrapped layers that do not go through any wrapper."""
        found = [
            op
            for op, owner in self.program.derive(calls_in_training)
            if owner in self.weights and wrapper_call(op.place) is None
            if op.name == "call" or (is_opaque(owner) and "parameters" not in op.name)
        ]
        made = self.wrap.value
        earlier = (each for each in self.program.backwards if each.op.time < made.time)
        warm_ups = [each for each in earlier if not exclusive(each.op.place, made.place)]
        found = [op for op in found if op.time > made.time or any(op in each.path for each in warm_ups)]
        return sorted(found, key=lambda op: op.time)

    @property
    def may_be_bare(self) -> bool:
        """Whether another branch trains the model with only a part of it wrapped."""
        parts = (each for each in self.program.wraps if weights_of(each.module) < self.weights)
        return bool(self.bypasses) and any(exclusive(each.place, self.wrap.place) for each in parts)

    @property
    def added_later(self) -> list[Value]:
        return [each for each in self.weights if each.time > self.wrap.value.time and is_layer(each)]

    @property
    def is_trained_before(self) -> bool:
        return bool(self.bypasses) and self.bypasses[0].time < self.wrap.value.time

    @cached_property
    def reducer_fails(self) -> str | None:
        """Why DDP would miss some gradients or raise, if it would."""
        trace = self.program.trace
        if self.wrap.kind.endswith("data_parallel"):
            return "the functional form has no wrapper to hold DDP's state"
        if self._is_made_for_each_batch():
            return "it is made anew for each batch"
        if name := next(filter(self.is_assigned, _OF_DDP), None):
            return f"the script sets its `{name}`, which DDP needs for itself"
        if self._is_called_unseen:
            return "code that we do not follow calls it"
        if self.wrap in self.program.derive(picked_wraps):
            return "a test decides which models are wrapped"
        if self.weights and self.wrap.place.loops and self.may_be_weightless:
            return "it may be given a layer without weights"
        if self.bypasses:
            return "its layers are also trained without the wrapper"
        if self.missed_gradients:
            return self.missed_gradients
        if any(not self.weights.isdisjoint(all_origins([op])) for op in trace.named("torch.autograd.grad")):
            return "the loss holds a gradient of the model"
        if any(setting(each.op, "create_graph") is True for each in self.backwards):
            return "a backward pass builds a graph of its gradients"
        if any(map(self._may_reach_no_weight, self.backwards)):
            return "a rank's loss may be a constant, and DDP would wait for its gradients"
        if self.unused.reason and self.search_counts_twice:
            return "the search for unused weights would count some twice"
        if self.repeats_a_checkpoint():
            return TWO_GRADIENTS
        if any(setting(each, "sparse") for each in self.weights if type(each) is Op and "sparse" in each.kwargs):
            return "NCCL cannot average sparse gradients"
        if self.runs_twice and self.has_buffers and self._registers_buffers:
            return "it runs twice before one backward pass, and has buffers to share"
        return None

    @cached_property
    def missed_gradients(self) -> str | None:
        """Why DDP may leave some gradients unaveraged, and say nothing."""
        if self.second_backward is not None:
            return "two backward passes follow one forward pass"
        later = (each for each in self.program.backwards if each.op.time > self.wrap.value.time)
        if any(not self.weights.isdisjoint(path_with_listed(each)) for each in filter(self._is_apart, later)):
            return "a backward pass of its own reaches its weights"
        if any("inputs" in each.op.kwargs for each in self.backwards):
            return "a backward pass is for some of its weights only"
        return self.new_weights or Rebuilding(self.program, self.wrap).reason

    def _is_apart(self, backward: Backward) -> bool:
        """Whether it goes through no wrapper that has these weights."""
        called = {op.args[0] for op in backward.forwards if type(op) is Op}
        models = (each.module for each in self.program.wraps if each.value in called)
        return all(self.weights.isdisjoint(weights_of(each)) for each in models)

    @property
    def search_counts_twice(self) -> bool:
        """Whether `find_unused_parameters` may give up on a weight that gets a gradient after all."""
        is_also_outside = self._is_read_outside() or self._gives_a_weight()
        return is_also_outside or _may_checkpoint(self.program) or self.unused.differ_between_passes

    @property
    def new_weights(self) -> str | None:
        """Why there are weights to train that DDP did not find when it was made."""
        if self.is_frozen_early and any(each.thaws and each.time > self.wrap.value.time for each in self.freezes):
            return "weights are unfrozen after the wrap"
        return "layers are added after the wrap" if self.added_later else None

    def repeats_a_checkpoint(self) -> bool:
        """Each re-entrant checkpoint runs a backward pass of its own, and DDP takes a weight from only one."""
        checkpoints = reentrant_checkpoints(self.program)
        calls = [op for op, _ in self.program.derive(calls_in_training) if op.name == "call"] if checkpoints else []
        calls = [op for op in calls if op.args[0] in self.weights]
        inside = [op for op in calls if any(map(op.place.is_within, checkpoints))]
        if inside and (self._has_two_forwards or self._is_read_outside()):
            return True
        # A block's twin is not followed, so its layers are known by where they are built.
        built = {getattr(op.args[0], "node", None) for op in inside}
        uses = Counter(op.args[0] for op in calls if getattr(op.args[0], "node", None) in built)
        return max(uses.values(), default=0) > 1 or any(map(_is_called_in_turns, inside))

    def _is_read_outside(self) -> bool:
        """Whether the loss takes weights itself, as a penalty or a table of class centres does."""
        path = self.program.gradient_path
        read = (each for each in self.program.derive(read_outside) & path if not is_layer(each))
        owners = (root_of(each) if type(each) is Op and key_of(each) in ("weight", "bias") else each for each in read)
        return not self.weights.isdisjoint(owners) or any(is_op(v, ".parameters", ".named_parameters") for v in path)

    def _outputs(self, backward: Backward) -> list[Op]:
        return [op for op in self.program.trace.named("output") if op in backward.path and op.args[1] in self.forwards]

    def _gives_a_weight(self) -> bool:
        given = (each for backward in self.backwards for op in self._outputs(backward) for each in options(op.args[0]))
        return any(type(each) is Op and root_of(each) in self.weights for each in given)

    def _may_reach_no_weight(self, backward: Backward) -> bool:
        """As where `forward` returns a zero if its part of the batch has no targets."""
        results = [[each for each in options(op.args[0]) if type(each) is Op] for op in self._outputs(backward)]
        return bool(results) and all(len(ops) > 1 and any(map(_is_constant, ops)) for ops in results)

    def _is_made_for_each_batch(self) -> bool:
        """One that is kept after its first use is made under a test of its own."""
        place = self.wrap.place
        is_sure = any(set(place.guards) <= set(op.place.guards) for op in self.forwards)
        return is_sure and self.program.derive(Timeline).in_batch_loop(place)

    @cached_property
    def _registers_buffers(self) -> bool:
        parts = parts_of(self.wrap.module)
        classes = {each.cls for each in parts if type(each) is Object and each.cls}
        nodes = (node for cls in classes for node in search(cls.source, cls.node, "register_buffer"))
        is_written = any(getattr(node, "attr", "") == "register_buffer" for node in nodes)
        return is_written or any(is_op(each, ".register_buffer") for each in parts)

    @cached_property
    def second_backward(self) -> Backward | None:
        """DDP averages only the first backward pass after a forward pass."""
        for index, later in enumerate(self.backwards):
            loops = later.op.place.loops
            if loops and all(loops[-1] not in op.place.loops for op in self._forwards_of(later)):
                return later
            for earlier in self.backwards[:index]:
                between = any(earlier.op.time < op.time < later.op.time for op in self._forwards_of(later))
                if not between and not exclusive(earlier.op.place, later.op.place):
                    return later
        return None

    @cached_property
    def runs_twice(self) -> bool:
        """Before torch 2.12, sharing buffers between two forward passes makes the backward pass raise."""
        return self._has_two_forwards and (self.has_buffers or self._registers_buffers)

    @property
    def keeps_buffers_apart(self) -> bool:
        """Whether a DDP in its place never sends rank 0's buffers, not even at the start."""
        if self.wrap.is_data_parallel:
            return self.runs_twice
        return self.wrap.kind == APEX_DDP or setting(self.wrap.init, "broadcast_buffers") not in (None, True)

    @property
    def _has_two_forwards(self) -> bool:
        return any(map(self.pairs_of_forwards, self.backwards))

    def pairs_of_forwards(self, backward: Backward) -> list[tuple[Op, Op]]:
        """Neighbours that both run before one backward pass."""
        pairs = pairwise(self._forwards_of(backward))
        return [(one, other) for one, other in pairs if not exclusive(one.place, other.place)]

    @cached_property
    def has_buffers(self) -> bool:
        return may_have_batchnorm(self.wrap.module)

    @cached_property
    def unused(self) -> UnusedWeights:
        return UnusedWeights(self)


def _layers_of(element: Value) -> list[Value]:
    """All that a walk over a library's container of modules may give."""
    containers = (each for each in wholes_of(element) if type(each) is Op and is_module(each))
    return [part for each in containers for part in members(each.args, depth=1) if is_module(part)]


def _is_constant(op: Op) -> bool:
    """A new tensor that is returned as it is."""
    is_new = short_name(op) in ("zeros", "new_zeros") or (short_name(op) == "tensor" and bool(constant(op.argument(0))))
    return is_new and isinstance(op.place.statement, ast.Return)


def reentrant_checkpoints(program: Program) -> list[Op]:
    ops = program.trace.named("torch.utils.checkpoint.checkpoint", "torch.utils.checkpoint.checkpoint_sequential")
    return [op for op in ops if setting(op, "use_reentrant") is not False]


def _may_checkpoint(program: Program) -> bool:
    """Itself, or by telling a library's model to."""
    trace = program.trace
    asked = (op for op in trace.named_or_given((), *_CHECKPOINT_OPTIONS) if op.result is None and is_opaque(op))
    return (
        bool(trace.named("torch.utils.checkpoint.*", *_CHECKPOINT_METHODS))
        or any(setting(op, name) not in (None, False) for op in asked for name in _CHECKPOINT_OPTIONS)
        or any(type(each.owner) is Op and each.node for each in trace.writes_to("gradient_checkpointing"))
    )


def _is_called_in_turns(call: Op) -> bool:
    """Whether a model's loop runs one and the same layer, and not each of those that a loop has built."""
    layer, outer = call.args[0], wrapper_call(call.place)
    is_looping = outer is not None and len(call.place.loops) > len(outer.place.loops)
    return is_looping and type(layer) is Op and all(loop in call.place.loops for loop in layer.place.loops)
