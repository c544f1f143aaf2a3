"""What torch's wrapper and SyncBatchNorm mind about a module, and apex's did not."""

from __future__ import annotations

from codemods.index.values import Object, Op, Value, is_op, options, origins
from codemods.model.facts import Wrap
from codemods.model.parameters import is_opaque, parts_of, weights_of
from codemods.model.program import Program


def _name(part: Value) -> str:
    return part.name if isinstance(part, Op) else part.kind if isinstance(part, Object) else ""


def _is_unseen(part: Value) -> bool:
    return is_opaque(part) or _name(part).startswith(("torchvision.", "copy."))


def may_have_buffers(program: Program, wrap: Wrap) -> bool:
    parts = list(parts_of(wrap.module))
    sources = {part.cls.source for part in parts if isinstance(part, Object) and part.cls}
    registers = any(
        word in source.text for source in sources for word in ("register_buffer", "Buffer(", "spectral_norm")
    )
    has_statistics = any(word in _name(part) for part in parts for word in ("BatchNorm", "InstanceNorm", ".Any"))
    return registers or has_statistics or any(map(_is_unseen, parts)) or not weights_of(wrap.module)


def may_leave_weights_unused(program: Program, wrap: Wrap, is_delayed: bool) -> bool:
    """apex took weights that are never used, and with `delay_allreduce` those that are used only sometimes."""
    weights = weights_of(wrap.module)
    forwards = [op for op in program.training_forwards if wrap.value in options(op.args[0])]
    if not forwards or any(map(_is_unseen, weights)):
        return is_delayed
    if any(weight not in program.gradient_path for weight in weights):
        return True
    calls = (op for op in program.gradient_path if isinstance(op, Op) and op.name == "call" and op.args[0] in weights)
    return is_delayed and any(len(op.place.guards) > len(forwards[0].place.guards) for op in calls)


def used_before_conversion(program: Program, conversion: Op) -> str | None:
    """What was done to the BatchNorm parameters that `convert_syncbn_model` then replaced."""
    module = set(options(conversion.argument(0, "module")))

    def is_from_module(value: Value) -> bool:
        listings = (each for each in origins(value) if is_op(each, ".parameters", ".named_parameters", ".modules"))
        return any(isinstance(each, Op) and not module.isdisjoint(options(each.args[0])) for each in listings)

    if any(each.init.time < conversion.time and is_from_module(each.init) for each in program.optimizers):
        return "the optimizer is made"
    frozen = (
        write.owner for write in program.trace.writes if write.key == "requires_grad" and write.time < conversion.time
    )
    return "parameters are frozen" if any(map(is_from_module, frozen)) else None
