"""Changes to a model after its wrap. DDP goes on waiting for the weights that it found, and never averages new ones."""

from __future__ import annotations

import sys
from functools import cached_property

from codemods.index.gradients import is_parameter
from codemods.index.memory import NONE
from codemods.index.objects import is_module
from codemods.index.values import Frame, Lib, Op, Value, Write, is_op, key_of, options
from codemods.model.cpu_moves import cpu_moves, is_only_saved, precedes_training
from codemods.model.facts import Wrap
from codemods.model.parameters import is_opaque, parts_of
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.wholes import wholes_of

_CASTS = (".double", ".half", ".bfloat16", ".to", ".type")
_OTHER_TYPES = (".double", ".half", ".bfloat16", ".float16", ".float64")  # methods, or names in torch
_ON_GPU = "torch.cuda.FloatTensor"
_NEW_FORMS = (
    *("torch.nn.utils.weight_norm", "torch.nn.utils.remove_*", "torch.nn.utils.parametriz*", "builtins.delattr"),
    *("torch.quantization.*", "torch.ao.quantization.*", "peft.*", ".resize_token_embeddings", ".to_empty", ".detach_"),
)
_PLACING = ("builtins.setattr", "setitem", ".add_module", ".register_module", ".register_parameter")
_RESIZING = ("torch.cat", "torch.index_select", ".index_select")


class Rebuilding:
    def __init__(self, program: Program, wrap: Wrap) -> None:
        self.program, self.trace, self.wrap, self.wrapper = program, program.trace, wrap, wrap.value
        self.parts = {wrap.value, *parts_of(wrap.module)}

    @cached_property
    def reason(self) -> str | None:
        writes = self.trace.writes_between(self.trace.end_of(self.wrapper.place), sys.maxsize)
        placed = (op for op in self._later(*_PLACING) if _holds_weights(op.args[-1]))
        if any(map(self._replaces, writes)) or any(placed) or self._assigning_loads():
            return "weights are replaced after the wrap"
        if not all(is_only_saved(self.program, op) for op in cpu_moves(self.program, self.wrap)):
            return "the model is moved to the CPU and back"
        casts = (op for op in self._later(*_CASTS) if precedes_training(self.program, op))
        if any(map(self._casts, casts)) or any(map(_changes_form, self._later(*_NEW_FORMS))):
            return "its weights get a new type or form after the wrap"
        return None

    def sure_changes(self) -> list[Op]:
        """The calls after which no weight is one that DDP knows. A cast to the type that they have changes nothing."""
        loads = [op for op in self._assigning_loads() if setting(op, "assign") is True]
        casts = [op for op in self._later(*_CASTS) if self._is_whole_module(op.args[0]) and _leaves_float32(op)]
        return loads + ([] if not casts or self._may_have_another_type() else casts)

    def _may_have_another_type(self) -> bool:
        casts = (op for op in self.trace.named(*_CASTS) if op.time < self.wrapper.time and op.args)
        return (
            any(self._casts(op) or (op.name == ".to" and len(op.args) > 2) for op in casts)
            or bool(self.trace.named("torch.set_default_dtype", "torch.set_default_tensor_type", "apex.*"))
            or any(type(each) is Op and (is_opaque(each) or "dtype" in each.kwargs) for each in self._own_layers())
        )

    def _own_layers(self) -> list[Value]:
        return [each for each in self.parts if not getattr(each, "name", "").startswith("torchvision.")]

    def _assigning_loads(self) -> list[Op]:
        return [op for op in self._later(".load_state_dict") if "assign" in op.kwargs and setting(op, "assign")]

    def _later(self, *names: str) -> list[Op]:
        """The operations on the model, or on a part of it, that come after the wrap."""
        ops = (op for op in self.trace.named(*names) if op.time > self.wrapper.time and op.args)
        return [op for op in ops if not self.parts.isdisjoint(wholes_of(op.args[0]))]

    def _is_whole_module(self, value: Value) -> bool:
        return any(each in self.parts and is_module(each) for each in options(value))

    def _replaces(self, write: Write) -> bool:
        if write.node is None or write.new is self.wrapper or type(write.owner) is Frame:
            return False
        if write.owner is self.wrapper and write.key == "module":
            return True
        if write.new is None or write.new is NONE:
            held = self.trace.slots_at(write.owner, self.wrapper.time) if write.owner in self.parts else {}
            return _holds_weights(held.get(write.key))
        is_resized = write.key == "data" and any(is_op(each, *_RESIZING) for each in options(write.new))
        return (is_resized or _holds_weights(write.new)) and not self.parts.isdisjoint(wholes_of(write.owner))

    def _casts(self, op: Op) -> bool:
        has_type = op.name != ".to" or "dtype" in op.kwargs or any(map(_is_dtype, op.args[1:]))
        names = {getattr(each, "name", None) for each in options(op.argument(1))}
        is_move = _ON_GPU in names and names <= {_ON_GPU, "torch.FloatTensor"}
        return has_type and not is_move and self._is_whole_module(op.args[0])


def _holds_weights(value: Value | None) -> bool:
    """A layer's `weight` that is assigned to another ties the two."""
    found = options(value)
    return any(is_module(v) or is_parameter(v) or (type(v) is Op and key_of(v) == "weight") for v in found)


def _changes_form(op: Op) -> bool:
    """`weight.grad.detach_()` leaves the weight as it is."""
    return not any(type(each) is Op and key_of(each) == "grad" for each in options(op.args[0]))


def _leaves_float32(cast: Op) -> bool:
    names = (cast.name, *(getattr(each, "name", "") for each in (*cast.args[1:], *cast.kwargs.values())))
    return any(name.removeprefix("torch") in _OTHER_TYPES for name in names)


def _is_dtype(value: Value) -> bool:
    return type(value) is Lib and value.name.startswith("torch.")
