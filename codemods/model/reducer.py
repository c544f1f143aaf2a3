"""Uses of a program's own DDP wrapper that are sure to raise, or to leave gradients unaveraged.

`synchrony` asks what may go wrong, to choose a safe migration. This asks what must.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from codemods.index.gradients import is_layer
from codemods.index.memory import NONE
from codemods.index.names import DDP, MODULE
from codemods.index.objects import is_module
from codemods.index.syntax import last_name, search
from codemods.index.values import (
    Made,
    Object,
    Op,
    Place,
    Value,
    all_origins,
    inputs,
    is_op,
    members,
    origins,
    without_grad,
)
from codemods.model.facts import Backward, may_be, module_calls, wrapper_call
from codemods.model.freezing import grad_settings
from codemods.model.library_calls import is_library
from codemods.model.parameters import is_opaque, parts_of, weights_listed, weights_of
from codemods.model.program import Program
from codemods.model.ranks import Ranks, always_with, is_world_size, may_tell_ranks_apart, numbers_behind, setting
from codemods.model.rebuilding import Rebuilding
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import exclusive
from codemods.model.wholes import LISTINGS
from codemods.model.wrap_use import WrapUse, reentrant_checkpoints

_WALKS_LAYERS = {"children", "named_children", "_modules", "getattr", "__dict__", "__getattr__", "eval", "exec"}
_ALWAYS_WEIGHTED = ("torch.nn.Linear", "torch.nn.Conv", "torch.nn.Embedding", "torch.nn.LSTM", "torch.nn.GRU")
_WITH_BATCHNORM = ("resnet", "resnext", "densenet", "mobilenet", "efficientnet", "regnet", "shufflenet", "_bn")


@dataclass(frozen=True)
class Switch:
    """`requires_grad` is set. `is_whole`: for each of `weights`, with no test that picks some."""

    node: ast.AST
    place: Place
    weights: frozenset[Value]
    to: object
    is_whole: bool


def switches(program: Program) -> list[Switch]:
    found = []
    for change in program.derive(grad_settings):
        owner, place = change.owner, change.place
        listing = owner.args[0] if type(owner) is Op and owner.name == "each" else None
        is_module = type(owner) is Object or is_layer(owner)
        loop = place.loops[-1].start if place.loops else 0
        is_picked = not is_module and any(guard.place.time > loop for guard in place.guards)
        is_whole = is_module or (is_op(listing, ".parameters") and not is_picked)
        built = frozenset(each for each in change.weights if each.time < program.trace.end_of(place))
        found.append(Switch(change.node, place, built, change.to, is_whole))
    return found


def reducers(program: Program) -> list[Reducer]:
    uses = program.derive(Synchrony).uses
    return [Reducer(program, uses[wrap]) for wrap in program.derive(Ranks).wraps]


class Reducer:
    def __init__(self, program: Program, use: WrapUse) -> None:
        self.program, self.trace, self.use, self.wrap = program, program.trace, use, use.wrap
        self.is_native = self.wrap.kind == DDP
        self.calls = use.calls
        own = [each for each in program.derive(switches) if each.weights & use.weights]
        self.before = [each for each in own if each.place.time < self.wrap.value.time]
        self.after = [each for each in own if each not in self.before]

    def lacks(self, option: str) -> bool:
        return self.is_native and not setting(self.wrap.init, option) and len(self.wrap.init.args) <= 3

    @property
    def needs_every_gradient(self) -> bool:
        return self.lacks("find_unused_parameters") and self.lacks("static_graph")

    @cached_property
    def is_frozen(self) -> bool:
        if not self.is_native or not self.use.weights or any(each.to is not False for each in self.before):
            return False
        sure = (each for each in self.before if each.is_whole and always_with(each.place, self.wrap.place))
        return self.use.weights <= frozenset().union(*(each.weights for each in sure))

    @cached_property
    def unused_layer(self) -> Made | None:
        """A layer that is always built and trainable, and that nothing ever mentions again."""
        if not self.needs_every_gradient or not self.use.forwards or self.before or self.after:
            return None
        calls = [op for op in self.trace.named("call") if wrapper_call(op.place) in self.use.forwards]
        unfollowed = (part for op in calls if op in self.trace.precedents for part in parts_of(op.args[0]))
        ran = {op.args[0] for op in calls} | {part for part in unfollowed if isinstance(part, Object)}
        idle = set(self.use.unused.idle)
        holders = [each for each in parts_of(self.wrap.module) if isinstance(each, Object) and each in ran]
        spare = (
            layer
            for holder in holders
            if holder.kind == MODULE and not _walks_layers(holder)
            for name, layer in holder.slots.items()
            if isinstance(layer, Op) and layer in idle - ran and layer.name.startswith(_ALWAYS_WEIGHTED)
            if always_with(layer.place, self.wrap.place) and name not in self._attributes_read
        )
        return next(filter(self._is_held_once, spare), None)

    @cached_property
    def _attributes_read(self) -> set[object]:
        nodes = (node for frame in self.trace.modules.values() for node in frame.source.parents)
        return {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}

    def _is_held_once(self, layer: Op) -> bool:
        nodes = [write.node for write in self.trace.writes if write.new is layer]
        nodes += [write.node for frame in self.trace.frames for write in frame.history if write.new is layer]
        return sum(node is not None for node in nodes) == 1

    @cached_property
    def bypass(self) -> Op | None:
        """A training call of the wrapped layers, where none goes through the wrapper."""
        called = {op.args[0] for op in self.program.forwards if not without_grad(op.place)}
        if any(use.wrap.value in called for use in self._wraps_of_model) or not self.is_native:
            return None
        trained = [op for op in self.use.bypasses if op.args[0] in self.program.trained_weights]
        if not trained or exclusive(self.wrap.place, trained[0].place):
            return None
        parts = set(parts_of(self.wrap.module))
        return next((op for op in trained[0].place.context.module_calls if op.args[0] in parts), trained[0])

    @cached_property
    def second_backward(self) -> Backward | None:
        for first, second in pairwise(self.use.backwards if self.is_native and self.use.is_trained else ()):
            is_rearmed = any(first.op.time < op.time < second.op.time for op in self.calls)
            both_run = always_with(first.op.place, second.op.place) or always_with(second.op.place, first.op.place)
            shared = set(self._outputs(first)) & set(self._outputs(second))
            is_kept = any(setting(first.op, name) is True for name in ("retain_graph", "create_graph"))
            same_step = first.op.place.loops == second.op.place.loops and not self._is_unsynced(second.op)
            # Without `retain_graph` a shared pass would raise at once, so there we have followed too much.
            if both_run and same_step and not is_rearmed and (is_kept or not shared) and self._is_applied(second):
                return second
        return None

    def _outputs(self, backward: Backward) -> Iterator[Value]:
        reached = (each.args[1] for each in backward.path if isinstance(each, Op) and each.name == "output")
        return (each for each in reached if each in self.calls)

    def _is_applied(self, backward: Backward) -> bool:
        later = (step for step in self.program.steps if step.op.time > backward.op.time)
        return any(each.weights & self.use.weights for step in later for each in step.optimizers)

    @cached_property
    def late_switch(self) -> Switch | None:
        """Weights that thaw after the wrap and get no averaging, or freeze and keep DDP waiting."""
        if not self.is_native or not self.use.is_trained or len(self._wraps_of_model) > 1:
            return None
        if self.before and all(each.to is False for each in self.before):
            for thaw in (each for each in self.after if each.to is True):
                for freeze in (each for each in self.before if each.is_whole or thaw.is_whole):
                    is_sure = always_with(freeze.place, thaw.place)
                    if is_sure and freeze.weights & thaw.weights & self.program.trained_weights:
                        return thaw
        if self.needs_every_gradient and not self.before and all(each.to is False for each in self.after):
            first = self.use.forwards[0].place
            for freeze in self.after:
                is_in_use = freeze.place.time < first.time or set(freeze.place.loops) & set(first.loops)
                if freeze.is_whole and freeze.weights < self.use.weights and is_in_use:
                    return freeze
        return None

    @cached_property
    def late_layer(self) -> Made | None:
        """One that is put into the model after the wrap, as a new head is, and that an optimizer then gets."""
        later = (each for each in self.use.added_later if isinstance(each, Op) and not module_calls(each.place))
        listings = [op.time for op in self.trace.named(*LISTINGS)] if len(self._wraps_of_model) == 1 else []
        used = self.use.weights if is_layer(self.wrap.module) else self.program.gradient_path  # a library's is unseen
        trained = (each for each in later if each in self.program.trained_weights and each in used)
        sure = (each for each in trained if not exclusive(each.place, self.wrap.place))
        return min(
            (each for each in sure if each.time < max(listings, default=0)), key=attrgetter("time"), default=None
        )

    @cached_property
    def late_change(self) -> Op | None:
        """A cast or a load that makes new weights, and after which training goes on."""
        if not self.is_native or not self.use.is_trained or len(self._wraps_of_model) > 1:
            return None
        last = self.use.forwards[-1].place
        changes = (op for op in Rebuilding(self.program, self.wrap).sure_changes() if not exclusive(op.place, last))
        return next((op for op in changes if op.time < last.time or set(op.place.loops) & set(last.loops)), None)

    @cached_property
    def taken_gradients(self) -> Op | None:
        """A call of `autograd.grad`, which DDP does not see, whose results become the weights' gradients."""
        calls = self.trace.named("torch.autograd.grad") if not self.use.backwards else []
        stored = all_origins(each.new for each in self.trace.writes_to("grad") if each.new and each.node and calls)
        of_weights = (op for op in calls if weights_listed(op.argument(1, "inputs") or NONE) & self.use.weights)
        return next((op for op in of_weights if op in stored), None)

    @property
    def _wraps_of_model(self) -> list[WrapUse]:
        return [use for use in self.program.derive(Synchrony).uses.values() if use.weights & self.use.weights]

    @cached_property
    def reentrant_checkpoint(self) -> Op | None:
        if setting(self.wrap.init, "find_unused_parameters") is not True or not self.lacks("static_graph"):
            return None
        for op in reentrant_checkpoints(self.program):
            if setting(op, "use_reentrant") is not ... and self._is_in_every_step(op):
                inside = self.trace.between(op.time, self.trace.end_of(op.place))
                called = (each.args[0] for each in inside if each.name == "call" and _is_in(each, op))
                if any(is_layer(part) or part in self.use.weights for each in called for part in parts_of(each)):
                    return op
        return None

    def _is_in_every_step(self, op: Op) -> bool:
        """Whether a training forward pass is sure to run the op, or a block like the one that holds it."""
        call = wrapper_call(op.place)
        if call and call in self.use.forwards and always_with(op.place, call.place):
            return True
        sure = {each for each in op.place.context.module_calls if always_with(op.place, each.place)}
        return any(self._is_in_every_step(twin) for twin, first in self.trace.precedents.items() if first in sure)

    @cached_property
    def _no_syncs(self) -> list[Op]:
        return [op for op in self.trace.named(".no_sync") if may_be(op.args[0], self.wrap.value)]

    def _is_unsynced(self, op: Op) -> bool:
        return any(_is_in(op, each) for each in self._no_syncs)

    @cached_property
    def idle_no_sync(self) -> Op | None:
        """One around a backward pass, with no forward pass in it."""
        for op in self._no_syncs:
            has_backward = any(_is_in(each.op, op) for each in self.use.backwards)
            if has_backward and not any(_is_in(call, op) for call in self.calls):
                return op
        return None

    @cached_property
    def endless_no_sync(self) -> Op | None:
        """One that every training forward pass is sure to be in."""
        for op in self._no_syncs:
            if self.use.forwards and all(call.place.is_within(op) for call in self.use.forwards):
                return op
        return None

    @cached_property
    def shares_buffers(self) -> bool:
        """Whether a forward pass after a training step starts with a broadcast."""
        init = self.wrap.init
        if not self.is_native or len(init.args) > 4:
            return False
        if any(setting(init, name) not in (None, True) for name in ("broadcast_buffers", "forward_sync_buffers")):
            return False
        return any(isinstance(each, Op) and _has_buffers(each) for each in self.use.weights)


def _is_in(op: Op, manager: Op) -> bool:
    return any(may_be(each.value, manager) for each in op.place.context.blocks)


def _has_buffers(layer: Op) -> bool:
    if layer.name.startswith("torchvision.models."):
        return any(each in layer.name for each in _WITH_BATCHNORM) and "norm_layer" not in layer.kwargs
    return "BatchNorm" in layer.name and setting(layer, "track_running_stats") in (None, True)


def _walks_layers(holder: Object) -> bool:
    classes = holder.cls.lineage if holder.cls else ()
    nodes = (node for cls in classes for node in search(cls.source, cls.node, *_WALKS_LAYERS))
    return any(last_name(node) in _WALKS_LAYERS for node in nodes)


def weights_outside(program: Program) -> Iterator[Op]:
    """For each optimizer, a trained layer or parameter that no wrapper holds and no collective is given."""
    synchrony = program.derive(Synchrony)
    if not synchrony.reduced:
        return
    held = {each for wrap in program.all_wraps for each in weights_of(wrap.module)}
    # A model that we cannot see into may hold whatever it was given.
    unseen = set(origins(*(each for each in held if isinstance(each, Op) and is_opaque(each))))
    held |= unseen | {weight for each in unseen if isinstance(each, Object) for weight in weights_of(each)}
    held |= {weight for each in program.derive(switches) if each.to is not True for weight in each.weights}
    sent = (each for op in program.derive(Ranks).collectives for each in op.args[:1])
    held |= set(origins(*sent, stop=lambda value: isinstance(value, Op) and value.name != "attr"))
    first = program.training_forwards[0].time
    for optimizer in dict.fromkeys(each for step in program.steps for each in step.optimizers):
        left = (each for each in synchrony.left_out(optimizer) if isinstance(each, Op) and each not in held)
        yield from [each for each in left if each.time < first and _is_meant_to_be_alike(each)][:1]


def lacks_wrapper(program: Program) -> bool:
    """Whether the ranks train on shards, and no code, seen or unseen, could average their gradients."""
    ranks, trace = program.derive(Ranks), program.trace
    if program.all_wraps or not program.trains or not any(map(ranks.is_sharded, program.training_passes)):
        return False
    if not ranks.are_several or not program.group_starts or ranks.average_by_hand or not program.trained_weights:
        return False
    sources = (frame.source for frame in trace.modules.values())
    nodes = (node for source in sources for node in source.parents if type(node) is ast.Call)
    if any(node not in trace.by_node and "reduce" in last_name(node.func) for node in nodes):
        return False
    unseen = [*trace.where(is_library), *trace.named("torch.distributed.*", "torch.nn.parallel.*", "apex.*")]
    taken = members((each for op in unseen for each in inputs(op)), depth=1)
    is_lent = any(is_module(each) or is_op(each, *LISTINGS) or is_opaque(each) for each in taken)
    return not is_lent and all(each.value is each.init and not is_opaque(each.init) for each in program.optimizers)


def _is_meant_to_be_alike(weight: Op) -> bool:
    """One that is sized by the rank is a part of a layer that is split between the ranks."""
    if weight.place.dormant or is_opaque(weight):
        return False
    sizes = numbers_behind(*weight.args, *(value for name, value in weight.kwargs.items() if name != "device"))
    is_trainable = weight.name != "torch.nn.Parameter" or setting(weight, "requires_grad", 1) in (None, True)
    return is_trainable and not any(is_world_size(each) or may_tell_ranks_apart(each) for each in sizes)
