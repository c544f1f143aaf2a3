"""The life of gradients: backward passes, reads, steps and resets, in running order."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from codemods.index.memory import NONE
from codemods.index.names import GRADIENT
from codemods.index.objects import is_module
from codemods.index.syntax import argument_node
from codemods.index.values import (
    Object,
    Op,
    Place,
    Value,
    Write,
    fed_by,
    is_op,
    key_of,
    operands,
    options,
    origins,
    reached,
)
from codemods.model.amp_guards import availability
from codemods.model.amp_setup import FP16_OPTIMIZERS, setups
from codemods.model.library_calls import is_applied, may_read_gradients
from codemods.model.order import Order
from codemods.model.parameters import is_opaque
from codemods.model.program import SCALERS, Program
from codemods.model.timeline import exclusive
from codemods.model.wholes import LOOKUPS, TENSOR_LISTINGS, is_view, wholes_of

SCALE_LOSS = ("apex.amp.scale_loss", ".scale_loss")
_WRAPPERS = (*FP16_OPTIMIZERS, "apex.parallel.LARC")
_LISTINGS = (".parameters", ".named_parameters", "apex.amp.master_params", "helper.optimizer_parameters")
_CLIPS = ("torch.nn.utils.clip_grad*", "apex.fp16_utils.clip_grad_norm", ".clip_master_grads")
_NO_READS = ("builtins.", "torch.optim.", "apex.", "itertools.", "copy.", "logging.", "tqdm.", "helper.", "torch.save")
Optimizers = frozenset[Value]


@dataclass(eq=False, frozen=True)
class Event:
    node: ast.AST
    place: Place
    time: int


@dataclass(eq=False, frozen=True)
class Backward(Event):
    """`scaled_by` is `scale_loss`, `FP16_Optimizer.backward` or `scaler.scale`. Only apex lists optimizers."""

    op: Op
    loss: Value | None
    scaled_by: Op | None
    listed: Optimizers


@dataclass(eq=False, frozen=True)
class Step(Event):
    op: Op
    optimizers: Optimizers
    written: ast.expr | None
    is_scaled: bool


@dataclass(eq=False, frozen=True)
class Reset(Event):
    optimizers: Optimizers | None  # None where we cannot tell whose gradients go


@dataclass(eq=False, frozen=True)
class Read(Event):
    """Something looks at or changes the gradients of parameters: of `optimizers` alone, if there are any."""

    op: Op | None
    optimizers: Optimizers
    is_clip: bool = False


class Gradients:
    def __init__(self, program: Program) -> None:
        self.program, self.order = program, program.derive(Order)

    def ops(self, *names: str) -> list[Op]:
        """Dormant ones too, as they run under plain python, but none that need apex to be missing."""
        guards = self.program.derive(availability)
        named = self.program.trace.named(*names, dormant=True)
        return [op for op in named if not (op.place.dormant and guards.is_dead(op.place.source, op.node))]

    def members_used(self, *kinds: str) -> list[Op]:
        """The reads of attributes, and calls of methods, of what one of these calls has made."""
        trace = self.program.trace
        if not trace.named(*kinds, dormant=True):
            return []
        members = trace.where(lambda name: name == "attr" or name.startswith("."), dormant=True)
        return [op for op in members if is_kind(op.args[0], *kinds)]

    def optimizers_in(self, value: Value | None) -> Optimizers:
        found: set[Value] = set()
        for each in reached(options(value), lambda outer: _wrapped_in(outer) or ()):
            if _wrapped_in(each) is None and isinstance(each, Op | Object):
                held = self._held_by(each) if type(each) is Object and each.cls and not each.kind else None
                found |= held or {each}
        return frozenset(found)

    def _held_by(self, wrapper: Object) -> set[Value]:
        """The optimizers in a plain class of the project, whose `step` we follow."""
        held = {each for value in wrapper.slots.values() for each in options(value)}
        return {optimizer.value for optimizer in self.program.optimizers if optimizer.value in held}

    @cached_property
    def scalings(self) -> dict[Op, tuple[Value | None, Optimizers]]:
        """The loss and the optimizers of each `scale_loss`."""
        found = {}
        for op in self.ops(*SCALE_LOSS):
            if op.name == "apex.amp.scale_loss":
                found[op] = op.argument(0, "loss"), self.optimizers_in(op.argument(1, "optimizers"))
            elif is_kind(op.args[0], "apex.amp.init"):
                found[op] = op.argument(1, "loss"), self.optimizers_in(op.argument(2, "optimizer"))
            elif is_kind(op.args[0], ".wrap_optimizer"):
                found[op] = op.argument(1, "loss"), self.optimizers_in(op.args[0])
        return found

    @cached_property
    def optimizers(self) -> Optimizers:
        given = [
            value
            for setup in self.program.derive(setups)
            for n in ("optimizers", "init_optimizer")
            for value in setup.values(n)
        ]
        known = frozenset(each.value for each in self.program.optimizers)
        dormant = {op.result or op for op in self.ops("torch.optim.*") if op.place.dormant and op.name.count(".") == 2}
        return known.union(dormant, *map(self.optimizers_in, given), *(listed for _, listed in self.scalings.values()))

    @cached_property
    def backwards(self) -> list[Backward]:
        return [self._backward(op) for op in self.ops(".backward", "torch.autograd.backward")]

    def _backward(self, op: Op) -> Backward:
        at, loss = (op.node, op.place, op.time, op), op.argument(0, "tensors")
        if op.name == ".backward" and is_kind(loss, *FP16_OPTIMIZERS):
            return Backward(*at, op.argument(1, "loss"), op, self.optimizers_in(loss))

        def is_far(value: Value) -> bool:
            return type(value) is Op and value.name not in ("+", "-", "*", "/", "neg", ".mean", ".sum")

        for each in origins(loss, stop=is_far) if loss else ():
            if type(each) is Op and each in self.scalings:
                return Backward(*at, self.scalings[each][0], each, self.scalings[each][1])
            if type(each) is Op and each.name == ".scale" and each.args[1:]:
                return Backward(*at, each.args[1], each, frozenset())
        return Backward(*at, loss, None, frozenset())

    def written_loss(self, backward: Backward) -> ast.expr | None:
        if scaling := backward.scaled_by:
            return argument_node(scaling.node, 0, "outputs" if scaling.name == ".scale" else "loss")
        if backward.op.name == "torch.autograd.backward":
            return argument_node(backward.node, 0, "tensors")
        return getattr(getattr(backward.node, "func", None), "value", None)

    @cached_property
    def steps(self) -> list[Step]:
        found = []
        for op in self.ops(".step"):
            at = op.node, op.place, op.time, op
            if is_scaler(op.args[0]):
                stepped = self.optimizers_in(op.argument(1, "optimizer"))
                found.append(Step(*at, stepped, argument_node(op.node, 0, "optimizer"), True))
            elif stepped := self.optimizers_in(op.args[0]) & self.optimizers:
                found.append(Step(*at, stepped, getattr(getattr(op.node, "func", None), "value", None), False))
        return found

    @cached_property
    def resets(self) -> list[Reset]:
        found = [
            Reset(op.node, op.place, op.time, self.optimizers_in(op.args[0]) & self.optimizers or None)
            for op in self.ops(".zero_grad")
        ]
        return sorted(found, key=lambda reset: reset.time)

    @cached_property
    def manual_resets(self) -> list[Event]:
        """`p.grad = None` and `p.grad.zero_()`, which may leave some parameters out."""
        of_gradients = fed_by(_is_grad, zeroings := self.ops(".zero_"))
        zeroed = [Event(op.node, op.place, op.time) for op in zeroings if op in of_gradients]
        writes = (each for each in self.program.trace.writes_to("grad") if not takes_gradient(each))
        return zeroed + [Event(write.node, write.place, write.time) for write in writes if write.node]

    @cached_property
    def grads(self) -> list[Op]:
        """Reads of `.grad` that care about its size."""
        return [op for op in self.ops("attr") if _is_grad(op) and not _ignores_size(op)]

    @cached_property
    def reads(self) -> list[Read]:
        found = [Read(op.node, op.place, op.time, op, self._owners(op), is_clip=True) for op in self.ops(*_CLIPS)]
        views: set[Value] = {op for op in self.grads if is_parameter(op.args[0])}
        found += [Read(op.node, op.place, op.time, op, frozenset()) for op in self.grads if op in views]
        given = (w for w in self.program.trace.writes_to("grad") if w.new is not NONE and is_parameter(w.owner))
        found += [Read(each.node, each.place, each.time, None, frozenset()) for each in given if each.node]
        if self.backwards and self.steps:
            found += self._indirect_reads(views, {read.op for read in found})
        return sorted(found, key=lambda read: read.time)

    def _indirect_reads(self, views: set[Value], seen: set[Op | None]) -> Iterator[Read]:
        start = min([self.backwards[0].time, *(loop.start for loop in self.backwards[0].place.loops)])
        first = min((each.place.loops[0].start if each.place.loops else each.time for each in self.grads), default=0)
        stepped = {each for op in self.ops(".step") for each in options(op.args[0])}  # as a scheduler, when it is made
        for op in self.program.trace.between(start, self.program.trace.ops[-1].time):
            is_unseen = op.result is None and _may_read_what_it_gets(op.name) and op not in stepped
            if is_applied(op.name) and op not in seen and may_read_gradients(op, self.optimizers):
                yield Read(op.node, op.place, op.time, op, frozenset())
                continue
            if not (is_unseen or (views and op.time > first)) or op in seen:
                continue
            given = operands(op, 1)
            if not views.isdisjoint(given) and not _ignores_size(op) and op.name not in ("is", "is not"):
                if op.name == "each" or is_view(op):
                    views.add(op)
                if op.name != ".zero_":
                    yield Read(op.node, op.place, op.time, op, frozenset())
            elif is_unseen and any(v in self.optimizers or is_op(v, *_LISTINGS) or is_module(v) for v in given):
                yield Read(op.node, op.place, op.time, op, frozenset())

    def _owners(self, clip: Op) -> Optimizers:
        first = clip.argument(0, "parameters")
        if clip.name == ".clip_master_grads":
            return self.optimizers_in(first)
        if type(first) is Op and first.name in _LISTINGS[2:]:
            return self.optimizers_in(first.argument(0, "optimizer"))
        if type(first) is Op and first.name == ".parameters":
            return frozenset(each for each in self.optimizers if holds_exactly(each, first.args[0]))
        groups = (each for each in (wholes_of(first) if first else ()) if type(each) is Op)
        listed = [self.optimizers_in(each.args[0]) for each in groups if key_of(each) == "param_groups"]
        return listed[0] if is_op(first, "item") and len(listed) == 1 else frozenset()

    def reaches(self, backward: Event, later: Event, optimizers: Optimizers) -> bool:
        """Whether what `backward` adds to the optimizers' gradients may still be there, unused, at `later`."""
        if backward.time > later.time or self.order.exclusive(backward.place, later.place):
            return False
        return not self.order.surely(self._ends(optimizers, backward.time, later.time), backward.place, later.place)

    def may_show(self, backward: Backward, read: Event, optimizers: Optimizers) -> bool:
        """Like `reaches`, but also through the end of a loop, to a read at the start of its next round."""
        made = max((each.time for each in optimizers), default=0)
        shared = [loop for loop in read.place.loops if loop in backward.place.loops and loop.start > made]
        if backward.time < read.time or not shared:
            return self.reaches(backward, read, optimizers)
        is_over = self.order.surely(self._ends(optimizers, backward.time, shared[-1].end), backward.place)
        return not is_over and not self.order.surely(self._ends(optimizers, shared[-1].start, read.time), read.place)

    def _ends(self, optimizers: Optimizers, start: int, end: int) -> list[Place]:
        ends: list[Event] = [each for each in self.resets if each.optimizers is None or each.optimizers & optimizers]
        ends += [step for step in self.steps if step.optimizers & optimizers]
        return [each.place for each in ends if start < each.time < end]

    def repeated(self) -> Iterator[tuple[Backward, Backward]]:
        """Two backward passes of one loss, where the first frees the graph."""
        for index, second in enumerate(self.backwards):
            for first in self.backwards[:index]:
                keeps_graph = first.op.args[2:] or first.op.kwargs.keys() & {"retain_graph", "create_graph", "**"}
                is_same = first.loss is second.loss and first.node is not second.node
                is_both = self.order.surely([first.place], second.place) and not exclusive(first.place, second.place)
                if is_same and not keeps_graph and is_both:
                    yield first, second


def is_kind(value: Value | None, *names: str) -> bool:
    return any(is_op(each, *names) for each in options(value))


def is_scaler(value: Value) -> bool:
    shared = any(getattr(each, "name", "") == "helper.MixedPrecision.scaler" for each in options(value))
    return shared or is_kind(value, *SCALERS)


def is_inside(place: Place, *names: str) -> bool:
    return any(is_op(entry.value, *names) for entry in place.context.blocks)


def holds_exactly(optimizer: Value, module: Value) -> bool:
    """Whether the optimizer was given `module.parameters()`, and so nothing else."""
    made = optimizer.init if type(optimizer) is Object else optimizer
    given = made.argument(0, "params") if type(made) is Op else None
    if type(given) is not Op or given.name != ".parameters" or given.args[1:] or given.kwargs:
        return False
    return _unwrapped(given.args[0]) == _unwrapped(module)


def _unwrapped(module: Value) -> set[Value]:
    def inside(each: Value) -> list[Value]:
        return options(each.slots.get("module")) if type(each) is Object and each.cls is None else []

    return {each for each in reached(options(module), inside) if not inside(each)}


def _wrapped_in(value: Value) -> list[Value] | None:
    """None unless it is a list, or one of apex's wrappers of an optimizer. A loop may wrap that again and again."""
    inner: Iterable[Value | None]
    if type(value) is Op and value.name in _WRAPPERS:
        inner = [*value.args, *value.kwargs.values()][:1]
    elif type(value) is Op and value.name == ".wrap_optimizer":
        inner = [value.argument(1, "optimizer")]
    elif type(value) is Op and key_of(value) == "optimizer" and is_kind(value.args[0], *FP16_OPTIMIZERS):
        inner = value.args[:1]
    elif type(value) is Object and value.kind in ("list", "tuple"):
        inner = value.items
    else:
        return None
    return [option for each in inner for option in options(each)]


def is_parameter(value: Value) -> bool:
    """As opposed to an input whose gradient is asked for."""

    def is_computed(each: Value) -> bool:
        return (
            type(each) is Op
            and each.name not in ("each", "item", "attr", "unknown", ".items", ".values", "setitem")
            and not each.name.startswith("builtins.")
            and not each.name.endswith("_")
        )

    return any(
        is_op(each, *_LISTINGS, *TENSOR_LISTINGS, *LOOKUPS, "torch.nn.Parameter")
        or is_module(each)
        or (is_opaque(each) and not is_op(each, "call", "unknown"))
        or (type(each) is Op and key_of(each) in ("param_groups", "weight", "bias"))
        for each in origins(value, stop=is_computed)
    )


@cache
def _may_read_what_it_gets(name: str) -> bool:
    return "." in name[1:] and not name.startswith(_NO_READS)


def _is_grad(value: Value) -> bool:
    return type(value) is Op and value.name == "attr" and key_of(value) in GRADIENT


def takes_gradient(write: Write) -> bool:
    """Whether what is assigned comes from a gradient, as in `p.grad /= n`."""
    behind = origins(*options(write.new), stop=is_zeros)
    return any(map(_is_grad, behind))


def is_zeros(value: Value) -> bool:
    return type(value) is Op and "zero" in value.name.rpartition(".")[2]


def _ignores_size(op: Op) -> bool:
    parent = op.place.source.parents.get(op.node)
    while isinstance(parent, ast.Attribute) and parent.attr == "data":
        parent = op.place.source.parents[parent]
    if isinstance(parent, ast.Compare):
        return isinstance(parent.ops[0], ast.Is | ast.IsNot)
    return isinstance(parent, ast.Attribute) and parent.attr in ("zero_", "detach_", "shape", "size", "is_sparse")
