"""How one wrapper is used in training, and what of that DDP cannot take."""

from __future__ import annotations

import ast
import posixpath
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from codemods.index.expectations import implied
from codemods.index.gradients import is_layer
from codemods.index.objects import is_module
from codemods.index.syntax import search
from codemods.index.trace import Exit
from codemods.index.values import (
    Guard,
    Lib,
    Made,
    Object,
    Op,
    Value,
    all_origins,
    is_op,
    key_of,
    members,
    operands,
    options,
    origins,
)
from codemods.model.facts import Backward, Wrap, module_calls, wrapper_call
from codemods.model.parameters import is_opaque, may_have_batchnorm, parts_of, weights_of
from codemods.model.program import Program
from codemods.model.timeline import Timeline, exclusive

# These return extra heads' outputs, which a script may leave out of its loss.
_WITH_SPARE_HEADS = ("inception", "googlenet", "segmentation", "detection")
_REPLACES_WEIGHTS = (".double", ".half", ".bfloat16", ".to", "torch.nn.utils.weight_norm")


@dataclass(frozen=True)
class Freeze:
    time: int
    weights: frozenset[Value]
    freezes: bool
    thaws: bool


class WrapUse:
    """How one wrapper is used in training."""

    def __init__(self, program: Program, wrap: Wrap, freezes: list[Freeze]) -> None:
        self.program, self.wrap = program, wrap
        self.weights = weights_of(wrap.module)
        self.forwards = [op for op in program.training_forwards if op.args[0] is wrap.value]
        self.freezes = [each for each in freezes if not each.weights.isdisjoint(self.weights)]

    @cached_property
    def is_trained(self) -> bool:
        optimizers = [optimizer for step in self.program.steps for optimizer in step.optimizers]
        return bool(self.forwards) and any(
            not each.weights or not each.weights.isdisjoint(self.weights) for each in optimizers
        )

    @cached_property
    def is_hidden(self) -> bool:
        """Whether the wrapper is part of a library's model, which calls it where we cannot see."""
        holders = (write.owner for write in self.program.trace.writes if write.new is self.wrap.value and write.node)
        return not self.forwards and any(type(each) is Op and each in self.program.trained_weights for each in holders)

    @property
    def is_frozen_early(self) -> bool:
        return any(each.freezes and each.time < self.wrap.value.time for each in self.freezes)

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
        return sorted((op for op in found if op.time > self.wrap.value.time), key=lambda op: op.time)

    @cached_property
    def reducer_fails(self) -> str | None:
        """Why DDP would miss some gradients or raise, if it would."""
        trace, made = self.program.trace, self.wrap.value.time
        if self.wrap.kind.endswith("data_parallel"):
            return "the functional form has no wrapper to hold DDP's state"
        if self._is_made_for_each_batch():
            return "it is made anew for each batch"
        if self.bypasses:
            return "its layers are also trained without the wrapper"
        if self.second_backward is not None:
            return "two backward passes follow one forward pass"
        if any(not self.weights.isdisjoint(all_origins([op])) for op in trace.named("torch.autograd.grad")):
            return "the loss holds a gradient of the model"
        if any("inputs" in each.op.kwargs for each in self.backwards):
            return "a backward pass is for some of its weights only"
        if self.is_frozen_early and any(each.thaws and each.time > made for each in self.freezes):
            return "weights are unfrozen after the wrap"
        parts = set(parts_of(self.wrap.module))
        if any(
            w.time > made
            and w.node
            and w.owner in parts
            and w.new is not None
            and is_module(w.new)
            and w.new is not self.wrap.value
            for w in trace.writes
        ):
            return "layers are replaced after the wrap"
        if any(
            op.time > made
            and not parts.isdisjoint(options(op.args[0]) + options(op.args[0].slots.get("module")))
            and _is_module_move(op)
            for op in trace.named(".cpu")
        ):
            return "the model is moved to the CPU and back"
        if any(op.time > made and self._is_recast(op, parts) for op in trace.named(*_REPLACES_WEIGHTS) if op.args):
            return "its weights get a new type or form after the wrap"
        used_outside = self.unused and any(
            is_op(each, ".parameters", ".named_parameters")
            or (each in self.weights and not is_layer(each) and each in self.program.derive(read_outside))
            for each in self.program.gradient_path
        )
        if self.unused and (used_outside or trace.named("torch.utils.checkpoint.*")):
            return "the search for unused weights would count some twice"
        if self.runs_twice and any(is_op(each, ".register_buffer") or self._has_own_buffers(each) for each in parts):
            return "it runs twice before one backward pass, and has buffers to share"
        return None

    def _is_made_for_each_batch(self) -> bool:
        """One that is kept after its first use is made under a test of its own."""
        place = self.wrap.place
        is_sure = any(set(place.guards) <= set(op.place.guards) for op in self.forwards)
        return is_sure and self.program.derive(Timeline).in_batch_loop(place)

    def _is_recast(self, op: Op, parts: set[Value]) -> bool:
        is_cast = op.name != ".to" or "dtype" in op.kwargs or any(map(_is_dtype, op.args[1:]))
        modules = [each for each in options(op.args[0]) if is_module(each)]
        return is_cast and any(each in parts or each is self.wrap.value for each in modules)

    def _has_own_buffers(self, part: Value) -> bool:
        cls = part.cls if type(part) is Object else None
        nodes = search(cls.source, cls.node, "register_buffer") if cls else ()
        return any(getattr(node, "attr", "") == "register_buffer" for node in nodes)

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
        """Before torch 2.12, sharing BatchNorm's buffers between two forward passes makes the backward pass raise."""
        pairs = (pair for backward in self.backwards for pair in pairwise(self._forwards_of(backward)))
        return self.has_buffers and any(not exclusive(one.place, other.place) for one, other in pairs)

    @cached_property
    def has_buffers(self) -> bool:
        return may_have_batchnorm(self.wrap.module)

    @cached_property
    def idle(self) -> list[Made]:
        """The weights that some backward pass is sure not to reach."""
        frozen = {
            w
            for each in self.freezes
            if each.freezes and each.time < self.wrap.value.time and each.weights != self.weights
            for w in each.weights
        }
        # A layer that is put into a library's model is called from code that we do not see.
        inserted = {
            part
            for each in self.weights & self.program.gradient_path
            if type(each) is Op
            for part in parts_of(each)
            if part is not each
        }
        known = [each for each in self.weights - frozen - inserted if type(each) is Op and not is_opaque(each)]
        return sorted(
            (each for each in known if any(each not in backward.path for backward in self.backwards)),
            key=lambda each: each.time,
        )

    @cached_property
    def unused(self) -> str | None:
        """Why some weights may get no gradient, if any may."""
        if self.idle:
            return f"a layer in {_file(self.idle[0])} takes no part in the loss"
        if any(each.freezes and each.time > self.wrap.value.time for each in self.freezes):
            return "weights are frozen after the wrap"
        for each in self.program.derive(_selections):
            if wrapper_call(each.place) in self.forwards:
                return f"only some of a list of layers in {_file(each)} may run"
        calls: dict[Value, list[Op]] = {}
        for op, _ in self.program.derive(calls_in_training):
            if op.name == "call":
                calls.setdefault(op.args[0], []).append(op)
        for weight in sorted((each for each in self.weights if isinstance(each, Made)), key=lambda each: each.time):
            name = getattr(weight, "name", "")
            is_whole_model = (
                name.startswith("torchvision.")
                and weight in calls
                and not any(each in name for each in _WITH_SPARE_HEADS)
            )
            if (name.startswith("torchvision.") and not is_whole_model) or (
                is_opaque(weight) and self._may_be_module(weight)
            ):
                return f"we cannot see which weights of a model in {_file(weight)} are used"
            if weight in calls and all(self._is_optional(weight, op) for op in calls[weight]):
                return f"a layer in {_file(weight)} is used only on some conditions"
        return None

    def _may_be_module(self, value: Value) -> bool:
        calls = self.program.derive(calls_in_training)
        return value in options(self.wrap.module) or any(op.name == "call" and owner is value for op, owner in calls)

    def _is_optional(self, weight: Made, call: Op) -> bool:
        """Whether a layer that is always built is used under a test that has nothing to do with it."""
        outer = module_calls(call.place)
        inside: list[Guard] = [
            g
            for g in call.place.guards
            if outer and g.place.time > outer[0].time and not isinstance(g.node, ast.Call) and not _asks_if_training(g)
        ]
        built_under = {
            g.test for g in weight.place.guards if g not in self.wrap.place.guards and not isinstance(g.node, ast.Call)
        }
        held = [weight, *(each.args[0] for each in outer)]
        return (
            bool(inside)
            and not built_under
            and not any(each in origins(g.test, stop=is_layer) for g in inside for each in held[:1])
            and not self._is_presence_test(inside, held)
        )

    def _is_presence_test(self, guards: list[Guard], modules: list[Value]) -> bool:
        return all(
            any(each in modules for argument in getattr(guard.test, "args", [guard.test]) for each in options(argument))
            and not is_op(guard.test, "attr")
            for guard in guards
        )


def calls_in_training(program: Program) -> list[tuple[Op, Value]]:
    """Calls and methods that a backward pass goes through, each with what it is a call of."""
    ops = (each for each in program.gradient_path if type(each) is Op)
    return [(op, owner_of(op.args[0])) for op in ops if op.name == "call" or op.name[0] == "."]


def _selections(program: Program) -> list[Op | Exit]:
    """Where layers are picked by anything but the counter of a model's own loop, or their loop may stop early."""
    counters = {op for op in program.trace.named("count", "each") if wrapper_call(op.place)}
    found: list[Op | Exit] = [op for op in program.trace.named("pick") if counters.isdisjoint(origins(op.args[1]))]
    for leaving in (each for each in program.trace.exits if isinstance(each.node, ast.Break) and each.place.loops):
        found += [leaving] if any(map(is_module, members(options(leaving.place.loops[-1].element), depth=1))) else []
    return found


def read_outside(program: Program) -> set[Value]:
    """What a backward pass gets to through an operation that is in no wrapper."""
    ops = (each for each in program.gradient_path if type(each) is Op and each.name != "output")
    return {given for op in ops if wrapper_call(op.place) is None for given in operands(op, depth=1)}


def _file(made: Made | Exit) -> str:
    """The reason ends up in a comment, where a line number would be stale at once."""
    return posixpath.basename(made.place.source.path)


def _asks_if_training(guard: Guard) -> bool:
    return any(
        type(test) is Op and key_of(test) == "training" and taken
        for test, taken in implied(guard.test, guard.taken).items()
    )


def owner_of(value: Value) -> Value:
    """Like `root_of`, but short of the project's own objects, whose members we would have seen."""
    while type(value) is Op and value.name in ("attr", "item") and type(value.args[0]) is not Object:
        value = value.args[0]
    return value


def _is_dtype(value: Value) -> bool:
    return type(value) is Lib and value.name.startswith("torch.")


def _is_module_move(op: Op) -> bool:
    """`torch.save(net.cpu())` is rewritten to move a copy, but a statement `net.cpu()` moves the model itself."""
    return getattr(op.place.statement, "value", None) is op.node
