"""Hooks. One that changes a gradient linearly gives the same before and after the ranks average their gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator

from codemods.index.memory import NONE
from codemods.index.values import (
    Choice,
    Class,
    Op,
    Value,
    all_origins,
    inputs,
    is_op,
    key_of,
    members,
    options,
    origins,
    reached,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.custom_backward import is_nonlinear
from codemods.model.facts import wrapper_call
from codemods.model.hidden_inputs import hidden_inputs
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.read_aside import read_by_steps
from codemods.model.sink import Sink
from codemods.model.tensor_ops import is_structural, short_name
from codemods.model.timeline import Timeline
from codemods.model.wholes import wholes_of, written_by

_PRODUCTS = ("*", "mul", "@", "matmul", "mm")  # linear in any one of their operands
_LINEAR_IN_THE_FIRST = (
    *("/", "div", "neg", "clone", "detach", "item", "each", "view", "view_as", "reshape", "t"),
    *("zero", "setitem", "masked_fill", "index_fill", "zeros_like", "size", "tuple", "list"),
)
_AT_EACH_STEP = (".register_step_*", "torch.optim.optimizer.register_optimizer_step_*")
_RETURN_NOTHING = ("builtins.print", "builtins.setattr", ".append", ".extend", ".update", ".__setitem__")


def nonlinear_hooks(program: Program) -> list[Op]:
    trace = program.trace
    found = [hook for hook in trace.named("hook") if not _is_linear(program, hook)]
    return found + trace.named(".register_post_accumulate_grad_hook")


def steering_hooks(program: Program, sinks: list[Sink]) -> list[Op]:
    """Those that note something of a gradient, which a loss, a rate or a decision later takes."""
    hooks = program.trace.named("hook")
    used = _steering(program, sinks) if hooks else set()
    return [hook for hook in hooks if hook.args[0] in used]


def steering_forward_hooks(program: Program, sinks: list[Sink]) -> list[Op]:
    """The same for a layer in a wrapper, which sees one rank's samples also in the whole-batch loop."""
    hooks = [op for op in program.trace.named("hooked") if _runs_in_training(program, op)]
    hooks = [op for op in hooks if not program.wrapped_parts.isdisjoint(wholes_of(op.args[0]))]
    used = _steering(program, sinks) if hooks else set()
    return [op for op in hooks if not used.isdisjoint(_notes(program, op))]


def _runs_in_training(program: Program, hooked: Op) -> bool:
    """As opposed to one that is set for a look at the model, and removed again."""
    removals = (op for op in program.trace.named(".remove") if op.time > hooked.time)
    own = (op for op in removals if any(getattr(each, "node", None) is hooked.node for each in origins(op.args[0])))
    end = next((op.time for op in own), math.inf)
    stays = end == math.inf and program.derive(Timeline).in_training_loop(hooked.place)
    return stays or any(hooked.time < op.time < end for op in program.training_forwards)


def _notes(program: Program, hooked: Op) -> list[Value]:
    """What a hook is given, and the older tensors that it adds that to."""
    changes = (op for op in program.trace.between(hooked.time, program.trace.end_of(hooked.place)) if written_by(op))
    noting = (op for op in changes if hooked in origins(op))
    changed = members((each for op in noting for each in written_by(op)), depth=0)
    return [hooked, *(each for each in changed if each.time < hooked.time)]


def _steering(program: Program, sinks: list[Sink]) -> set[Value]:
    def behind(value: Value) -> list[Value]:
        if type(value) is Op:
            return [] if is_structural(value) else [*inputs(value), *hidden_inputs(program.trace, value)]
        return [*inputs(value), *(value.conditions if type(value) is Choice else ())]

    deciding = [each.value for each in sinks if each.role != "saved"]
    return set(reached([*deciding, *program.derive(read_by_steps)], behind))


def nonlinear_functions(program: Program) -> list[Op]:
    """Autograd functions inside a wrapper, where nothing can be gathered for them."""
    inside = [op for op in program.trace.named("autograd") if wrapper_call(op.place) in program.training_forwards]
    return [op for op in inside if type(cls := op.args[0]) is Class and is_nonlinear(cls)]


def outer_hooks(program: Program) -> Iterator[tuple[Op, str]]:
    """Those that ran once for the whole batch, and change a result or a step. Each with what it does."""
    inner = {part for wrap in program.wraps for part in parts_of(wrap.module)}
    for op in program.trace.named("replaces"):
        module, result = op.args
        gives_back = any(each is not NONE and not is_op(each, *_RETURN_NOTHING) for each in options(result))
        if gives_back and inner.isdisjoint(wholes_of(module)):
            yield op, "this hook changes a module's input or output"
    for op in (each for each in program.trace.named("hook") if wrapper_call(each.place) is None):
        share = program.derive(unchanged_flow).of(op.args[1])
        if share.may_differ:
            yield op, "this hook scales a gradient by a figure of the batch"
    for op in program.trace.named(*_AT_EACH_STEP):
        yield op, "this hook runs at each step"
    for op in program.trace.named("torch.nn.modules.module.register_module_forward_*"):
        yield op, "this hook runs for every module"


def _is_linear(program: Program, hook: Op) -> bool:
    gradient, result = hook.args
    inside = program.trace.between(gradient.time, hook.time - 1)
    given_back = [each for each in options(result) if not is_op(each, *_RETURN_NOTHING)]
    effects = all_origins([*given_back, *(op for op in inside if op.name.endswith("_"))])
    for op in filter(effects.__contains__, inside):
        given = [at for at, each in enumerate(inputs(op)) if gradient in all_origins([each])]
        is_free = not given or is_structural(op) or key_of(op) in ("data", "shape", "T")
        is_product = short_name(op) in _PRODUCTS and len(given) == 1
        if not (is_free or is_product or (short_name(op) in _LINEAR_IN_THE_FIRST and given == [0])):
            return False
    return True
