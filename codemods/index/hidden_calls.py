"""Modules of the project that run where the source does not name them, as in `for layer in self.children()`.

Each that may be meant is followed for what it does. The call's result stays unknown, since we cannot tell which ran.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from codemods.index.libraries import is_third_party
from codemods.index.names import HOLDS_LAYERS, READS, WRAPPERS
from codemods.index.objects import is_module
from codemods.index.repeats import Repeats
from codemods.index.texts import ANYTHING, matching, patterns
from codemods.index.values import (
    Arguments,
    Choice,
    Keywords,
    Object,
    Op,
    Value,
    is_computed_key,
    operands,
    options,
    reached,
)

_WAYS_TO_A_PART = READS | {
    *(".children", ".named_children", ".modules", ".named_modules", ".values", ".items"),
    *("each", "builtins.list", "builtins.tuple"),
}
_CALL_WHAT_THEY_GET = (
    *("torch.vmap", "torch.func.", "torch.autograd.functional.", "torch.nn.utils.stateless."),
    *("torch.nn.Transformer", "torch.nn.parallel.parallel_apply"),
)


@cache
def calls_modules(name: str) -> bool:
    """Whether a library function of this name may run a module that it is given."""
    return is_third_party(name) or name.startswith(_CALL_WHAT_THEY_GET)


@dataclass(eq=False, slots=True, kw_only=True)
class HiddenCalls(Repeats):
    skips_models: bool

    def follow_hidden_call(self, call: Op) -> None:
        """`call` is of something that is no object of the project's, or of a method of that."""
        callee, args = call.args[0], call.args[1:]
        if type(callee) is not Op or self.skips_models:
            return
        if callee.name in _WAYS_TO_A_PART:
            parts = _parts_meant(callee)
            if call.name != "call":
                parts = [method for each in parts if (method := self.special(each, call.name[1:]))]
            self._follow_each(parts, args, call.kwargs, call)
        elif call.name == "call" and calls_modules(callee.name):
            self.follow_given_modules(callee, call)

    def follow_given_modules(self, taker: Op, call: Op) -> None:
        """Only in a model. Elsewhere a library takes one to count, save or average its weights."""
        if self.context.module_calls and (given := _callable(operands(taker, depth=1))):
            self._follow_each(given, (), {"**": self.op("unknown", (call,), call.node)}, call)

    def _follow_each(self, callees: Sequence[Value], args: Arguments, kwargs: Keywords, call: Op) -> None:
        running = {each.args[0] for each in self.context.module_calls}
        if fresh := [each for each in callees if each not in running]:
            self.alternatives(call.node, partial(self.call, args=args, kwargs=kwargs, node=call.node), fresh, ())


def _parts_meant(callee: Op) -> list[Value]:
    spelled = patterns(callee.args[1]) if callee.name in READS and callee.args[1:] else [ANYTHING]
    holders = (each for each in reached([callee], _taken_from) if type(each) is Object and is_module(each))
    return _callable(part for holder in holders for part in _parts_like(holder, spelled, callee.name != "each"))


def _taken_from(value: Value) -> Iterable[Value]:
    if type(value) is Choice:
        return options(value)
    return value.args[:1] if type(value) is Op and value.name in _WAYS_TO_A_PART else ()


def _parts_like(holder: Object, spelled: list[str], is_by_name: bool) -> list[Value]:
    """A name that is computed is that of a part whose name was computed too, if there is one."""
    unnamed = [*holder.items, *(each for key, each in holder.slots.items() if is_computed_key(key))]
    if spelled == [ANYTHING]:
        return unnamed if unnamed and is_by_name else holder.contents()
    return [holder.slots[key] for key in matching(holder.slots, spelled)] or unnamed


def _callable(values: Iterable[Value]) -> list[Value]:
    """The project's modules among them, and in the lists of layers among them."""
    return [each for each in reached(values, _layers_in) if type(each) is Object and _has_code(each)]


def _layers_in(value: Value) -> Iterator[Value]:
    if type(value) is Choice:
        yield from options(value)
    elif type(value) is Object and value.kind in HOLDS_LAYERS and not _has_code(value):
        yield from value.contents()


def _has_code(module: Object) -> bool:
    return bool(module.cls and is_module(module) and module.kind not in WRAPPERS and module.cls.member("forward"))
