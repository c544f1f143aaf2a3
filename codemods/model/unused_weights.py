"""The weights in a wrapper that a backward pass may leave without a gradient. DDP would wait for them."""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from codemods.index.gradients import gradient_path, is_layer
from codemods.index.objects import is_module
from codemods.index.trace import Exit
from codemods.index.values import Choice, Guard, Made, Op, Value, constant, inputs, is_op, members, options, origins
from codemods.model.backward_paths import calls_in_training, handed_over, sure_outputs
from codemods.model.facts import asks_if_training, library_name, module_calls, wrapper_call
from codemods.model.layer_lists import partial_uses
from codemods.model.modes import modes
from codemods.model.order import Order
from codemods.model.parameters import is_opaque, parts_of, weights_of
from codemods.model.program import Program

if TYPE_CHECKING:
    from codemods.model.wrap_use import WrapUse

# torchvision's other models return the outputs of extra heads, which a script may leave out of its loss.
_ONE_HEADED = re.compile(r"torchvision\.models\.(?!inception|googlenet)[a-z]\w*$")
_BIAS_POSITIONS = {"torch.nn.Linear": 2, "torch.nn.Conv1d": 7, "torch.nn.Conv2d": 7, "torch.nn.Conv3d": 7}


class Reason(NamedTuple):
    text: str
    is_seen: bool = True


class UnusedWeights:
    def __init__(self, use: WrapUse) -> None:
        self.use, self.program, self.wrap = use, use.program, use.wrap

    @cached_property
    def idle(self) -> list[Made]:
        """Those that some backward pass is sure not to reach."""
        return [each for each in self._known if any(each not in backward.path for backward in self.use.backwards)]

    @cached_property
    def reason(self) -> str | None:
        return next((each.text for each in self._reasons()), None)

    @property
    def seen_reason(self) -> str | None:
        """One that does not rest on code that we cannot see."""
        return next((each.text for each in self._reasons() if each.is_seen), None)

    @cached_property
    def differ_between_passes(self) -> bool:
        """Whether a weight may get a gradient from a forward pass, and none from the last one before the backward."""
        is_unseen = any(map(is_opaque, options(self.wrap.module)))
        for backward in self.use.backwards:
            for first, last in self.use.pairs_of_forwards(backward):
                results = (op for op in self.program.trace.named("output") if op.args[1] is last)
                missed = self.use.weights.intersection(backward.path) - gradient_path(*results)
                if missed or self._vary or (is_unseen and _options_given(first) != _options_given(last)):
                    return True
        return False

    @cached_property
    def _vary(self) -> bool:
        choices = (*self.program.derive(partial_uses), *self.program.derive(_optional_cuts))
        is_chosen = any(wrapper_call(each.place) in self.use.forwards for each in choices)
        return is_chosen or any(self._is_optional(each) for each in self.use.weights if isinstance(each, Made))

    def _reasons(self) -> Iterator[Reason]:
        for weight in self.idle:
            if any(weight in weights_of(each) for each in self.program.derive(handed_over)):
                yield _unseen(weight)
            else:
                yield Reason(f"a layer in {_file(weight)} takes no part in the loss")
        if any(each.freezes and each.time > self.wrap.value.time for each in self.use.freezes):
            yield Reason("weights are frozen after the wrap")
        for each in self.program.derive(partial_uses):
            if wrapper_call(each.place) in self.use.forwards:
                yield Reason(f"only some of a list of layers in {_file(each)} may run")
        for weight in sorted((each for each in self.use.weights if isinstance(each, Made)), key=lambda w: w.time):
            if self._is_unseen(weight):
                yield _unseen(weight)
            elif self._is_optional(weight):
                yield Reason(f"a layer in {_file(weight)} is used only on some conditions")
            elif self._leaves_bias(weight):
                yield Reason(f"a layer's weight or bias in {_file(weight)} takes no part in the loss")
        for cut in self.program.derive(_optional_cuts):
            if wrapper_call(cut.place) in self.use.forwards:
                yield Reason(f"{_file(cut)} cuts off the gradient on some conditions")
        for weight in self._behind_optional_outputs():
            yield Reason(f"the loss does not always take the output of a layer in {_file(weight)}")
        for weight in self._only_for_the_next_block():
            yield Reason(f"the last of a list of blocks has a layer in {_file(weight)} that takes no part in the loss")

    @cached_property
    def _known(self) -> list[Op]:
        """The trainable weights whose every use we see."""
        weights, made = self.use.weights, self.wrap.value.time
        early = (each for each in self.use.freezes if each.freezes and each.time < made and each.weights != weights)
        frozen = {weight for each in early for weight in each.weights}
        # A layer that is put into a library's model is called from code that we do not see.
        hosts = (each for each in weights & self.program.gradient_path if type(each) is Op)
        inserted = {part for host in hosts for part in parts_of(host) if part is not host}
        known = [each for each in weights - frozen - inserted if type(each) is Op and not is_opaque(each)]
        return sorted(known, key=lambda each: each.time)

    def _is_unseen(self, weight: Made) -> bool:
        if not is_opaque(weight):
            return False
        if (name := library_name(weight)).startswith("torchvision."):
            is_whole = weight in self.program.derive(_uses) and len(parts_of(weight)) == 1
            return not (is_whole and _ONE_HEADED.match(name))
        calls = self.program.derive(calls_in_training)
        return weight in options(self.wrap.module) or any(op.name == "call" and owner is weight for op, owner in calls)

    def _is_optional(self, weight: Made) -> bool:
        """Whether a weight that is always built is used under tests that have nothing to do with it."""
        uses = self.program.derive(_uses).get(weight)
        if not uses or _is_built_on_a_condition(weight):
            return False
        by_call: dict[Op | None, list[Op]] = {}
        for op in uses:
            by_call.setdefault(wrapper_call(op.place), []).append(op)
        return any(self._may_all_be_skipped(weight, each) for each in by_call.values())

    def _may_all_be_skipped(self, weight: Made, uses: list[Op]) -> bool:
        if all(_is_one_of_several(self.program, op) or _may_have_no_round(op) for op in uses):
            return True
        is_for_training = all(any(map(asks_if_training, op.place.guards)) for op in uses)
        if is_for_training and any(False in modes(self.program, each) for each in self.use.forwards):
            return True
        if not all(_is_under_test(weight, op) for op in uses):
            return False
        entered = (module_calls(op.place)[0].place for op in uses)
        return not self.program.derive(Order).surely((op.place for op in uses), *entered)

    def _leaves_bias(self, layer: Made) -> bool:
        """Or takes it alone. As in `F.linear(x, F.normalize(self.fc.weight))`."""
        if type(layer) is not Op or layer.name not in _BIAS_POSITIONS or layer in self.program.derive(_uses):
            return False
        has_bias = getattr(constant(layer.argument(_BIAS_POSITIONS[layer.name], "bias")), "value", True)
        path = self.program.gradient_path
        return has_bias and (layer.slots.get("weight") in path) != (layer.slots.get("bias") in path)

    def _behind_optional_outputs(self) -> Iterator[Op]:
        outputs = self.program.trace.named("output")
        for backward in self.use.backwards:
            taken = [op for op in outputs if op in backward.path and op.args[1] in self.use.forwards]
            forwards = {op.args[1] for op in taken if type(op.args[1]) is Op}
            sure = {each for forward in forwards for each in sure_outputs(self.program, backward, forward)}
            if not sure.issuperset(taken):
                reached = gradient_path(*sure)
                yield from (w for w in self._known if w not in reached and not _is_built_on_a_condition(w))

    def _only_for_the_next_block(self) -> Iterator[Op]:
        """As in `for block in blocks: text, image = block(text, image)`, where only `text` is returned."""
        for backward in self.use.backwards:
            carried = [each for each in backward.path if type(each) is Choice and each.place.context.wrapper_call]
            heads = {each for each in carried if _is_loop_head(each)}
            if len(heads) > len({each.place for each in heads}):
                reached, starts = set[Value](), [backward.loss]
                while starts:
                    reached |= gradient_path(*starts, ends=heads)
                    starts = [each.options[0] for each in heads & reached if each.options[0] not in reached]
                    reached.update(starts)
                yield from (each for each in self._known if each.place.loops and each not in reached)


def _unseen(weight: Made) -> Reason:
    return Reason(f"we cannot see which weights of a model in {_file(weight)} are used", is_seen=False)


def _options_given(call: Op) -> dict[object, object]:
    return {name: getattr(constant(value), "value", ...) for name, value in call.arguments()}


def _is_loop_head(value: Choice) -> bool:
    return any(each.time > value.time for each in value.options)


def _uses(program: Program) -> dict[Value, list[Op]]:
    """The calls of each layer, and the operations on each parameter, that a backward pass goes through."""
    found: dict[Value, list[Op]] = {}
    for op, _ in program.derive(calls_in_training):
        if op.name == "call":
            found.setdefault(op.args[0], []).append(op)
    parameters = program.gradient_path.intersection(program.trace.named("torch.nn.Parameter"))
    for each in program.gradient_path if parameters else ():
        if type(each) is Op and not parameters.isdisjoint(each.args):
            for parameter in parameters.intersection(each.args):
                found.setdefault(parameter, []).append(each)
    return found


def _is_built_on_a_condition(weight: Made) -> bool:
    """A module that builds a layer for an option is taken to use it for the same option."""
    tests = (guard for guard in weight.place.guards if not isinstance(guard.node, ast.Call))
    frames = (step.frame for guard in tests for step in guard.place.stack())
    return any(frame.receiver is not None and is_module(frame.receiver) for frame in frames)


def _is_under_test(weight: Made, use: Op) -> bool:
    outer = module_calls(use.place)
    inside = [guard for guard in use.place.guards if outer and guard.place.time > outer[0].time]
    tests = [guard for guard in inside if not isinstance(guard.node, ast.Call) and not asks_if_training(guard)]
    holders = [weight, *(each.args[0] for each in outer)]
    if all(_asks_if_there(guard, holders) for guard in tests):
        return False
    return not any(weight in origins(guard.test, stop=is_layer) for guard in tests)


def _may_have_no_round(use: Op) -> bool:
    """Whether it is in a `while` of the model's."""
    loops = (loop for loop in use.place.loops if isinstance(loop.node, ast.While) and module_calls(loop.place))
    return any(constant(loop.over) is None for loop in loops)


def _is_one_of_several(program: Program, use: Op) -> bool:
    """As in `(self.one if flag else self.other)(x)`."""
    choices = (each.test for each in use.place.guards[-1:] if isinstance(each.node, ast.Call))
    return any(not program.derive(_tests_in_models).isdisjoint(inputs(each)) for each in choices)


def _tests_in_models(program: Program) -> set[Value]:
    return {each.test for each in program.trace.guards if wrapper_call(each.place) and not asks_if_training(each)}


def _asks_if_there(guard: Guard, modules: list[Value]) -> bool:
    asked = members(getattr(guard.test, "args", [guard.test]), depth=0)
    return any(each in modules for each in asked) and not is_op(guard.test, "attr")


def _optional_cuts(program: Program) -> list[Made]:
    """`if frozen: x = x.detach()`, and `with torch.set_grad_enabled(not frozen)`."""
    trace = program.trace
    switches = trace.named("torch.set_grad_enabled", "torch.autograd.set_grad_enabled")
    found: list[Made] = [op for op in switches if constant(op.argument(0, "mode")) is None]
    detached = {op for op in trace.named(".detach") if wrapper_call(op.place)}
    for each in program.gradient_path if detached else ():
        if type(each) is Choice and any(op.args[0] in each.options for op in detached.intersection(each.options)):
            found.append(each)
    return sorted(found, key=lambda each: each.time)


def _file(made: Made | Exit) -> str:
    """The reason ends up in a comment, where a line number would be stale at once."""
    return posixpath.basename(made.place.source.path)
