"""What torch's wrapper and SyncBatchNorm mind about a module, and apex's did not."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Object, Op, Value, is_op, options, origins
from codemods.model.facts import Wrap, library_name
from codemods.model.freezing import grad_settings
from codemods.model.order import Order
from codemods.model.parameters import is_opaque, parts_of, weights_of
from codemods.model.program import Program
from codemods.model.synchrony import Synchrony
from codemods.model.wrap_use import TWO_GRADIENTS

# Their encoders end in a pooler, which most heads leave out.
_WITH_SPARE_LAYERS = ("transformers.", "pytorch_transformers.", "pytorch_pretrained_bert.")


def _is_unseen(part: Value) -> bool:
    return is_opaque(part) or library_name(part).startswith(("torchvision.", "copy."))


def may_have_buffers(wrap: Wrap) -> bool:
    parts = list(parts_of(wrap.module))
    sources = {part.cls.source for part in parts if isinstance(part, Object) and part.cls}
    registers = any(
        word in source.text for source in sources for word in ("register_buffer", "Buffer(", "spectral_norm")
    )
    has_statistics = any(word in library_name(part) for part in parts for word in ("BatchNorm", "InstanceNorm", ".Any"))
    return registers or has_statistics or any(map(_is_unseen, parts)) or not weights_of(wrap.module)


def may_leave_weights_unused(program: Program, wrap: Wrap, is_delayed: bool) -> bool:
    """apex took weights that are never used, and with `delay_allreduce` those that are used only sometimes."""
    use = program.derive(Synchrony).uses.get(wrap)
    if use is None or not use.forwards:
        return is_delayed
    if any(map(_is_unseen, use.weights)):
        return is_delayed or any(library_name(each).startswith(_WITH_SPARE_LAYERS) for each in use.weights)
    return use.unused.reason is not None


def unsynchronised(program: Program, wrap: Wrap) -> Iterator[tuple[Op, str]]:
    """apex averaged after every backward pass. torch does so once for each forward pass through its wrapper."""
    weights, order = weights_of(wrap.module), program.derive(Order)
    spent: set[tuple[Value, Op]] = set()
    for backward in (each for each in program.backwards if each.op.time > wrap.init.time):
        outputs = (each for each in backward.path if isinstance(each, Op) and each.name == "output")
        forwards = {
            each.args[1] for each in outputs if isinstance(call := each.args[1], Op) and call.args[0] is wrap.value
        }
        earlier = {forward for forward, first in spent if not order.exclusive(first.place, backward.op.place)}
        trained = weights & program.trained_weights & backward.path
        is_kept = any(first.kwargs.keys() & {"retain_graph", "create_graph"} for _, first in spent)
        if trained and not forwards and not any(map(_is_unseen, trained)):
            yield (
                backward.op,
                "this trains the wrapped module without calling the wrapper: torch's would not average it",
            )
        elif trained and is_kept and forwards <= earlier:
            yield (
                backward.op,
                "this is a second backward pass for one forward pass: torch's wrapper would not average it",
            )
        spent |= {(forward, backward.op) for forward in forwards}
    use = program.derive(Synchrony).uses.get(wrap)
    if use and use.is_trained and (reason := use.new_weights or TWO_GRADIENTS * use.repeats_a_checkpoint()):
        yield wrap.init, f"{reason}, which torch's wrapper does not follow"
    frozen = _frozen_before(program, wrap.init.time, set(options(wrap.module)))
    if frozen and program.trains and weights.isdisjoint(program.trained_weights):
        yield wrap.init, "torch's wrapper refuses a module whose parameters are all frozen: leave it unwrapped"


def _is_from(value: Value, module: set[Value]) -> bool:
    listings = (each for each in origins(value) if is_op(each, ".parameters", ".named_parameters", ".modules"))
    return any(isinstance(each, Op) and not module.isdisjoint(options(each.args[0])) for each in listings)


def _frozen_before(program: Program, time: int, module: set[Value]) -> bool:
    owners = (each.owner for each in program.derive(grad_settings) if each.time < time and each.freezes)
    return any(owner in module or _is_from(owner, module) for owner in owners)


def used_before_conversion(program: Program, conversion: Op) -> str | None:
    """What was done to the BatchNorm parameters that `convert_syncbn_model` then replaced."""
    module = set(options(conversion.argument(0, "module")))
    if any(each.init.time < conversion.time and _is_from(each.init, module) for each in program.optimizers):
        return "the optimizer is made"
    return "parameters are frozen" if _frozen_before(program, conversion.time, module) else None
