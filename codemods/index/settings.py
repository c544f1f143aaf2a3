"""Settings that have a default in the code, and that a run may replace by name: from a file or the command line."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from codemods.index.expectations import is_parsed_arguments
from codemods.index.limits import begin_search
from codemods.index.loops import Loops
from codemods.index.texts import ANYTHING, matching, patterns
from codemods.index.values import (
    Class,
    Const,
    Keywords,
    Object,
    Op,
    Package,
    Value,
    is_computed_key,
    options,
    reached,
    root_of,
    slot_name,
)

_WAYS_IN = ("attr", "item", "each", "builtins.getattr", ".items", ".values", ".get", ".setdefault")
_FILLING = re.compile(r"_?(merge|update|parse|load|read|override|configure$|connect$|DEFINE_config)")
_ONLY_READ = ("torch.", "numpy.", "wandb.", "pandas.", "helper.", "apex.")
_MANY_SETTINGS = 20


@dataclass(eq=False, slots=True, kw_only=True)
class Settings(Loops):
    def override(self, owner: Value, given: Value, node: ast.AST, name: Value | None = None) -> None:
        """Each constant of `owner` that `name` may stand for may now be `given`. So may those of its sections."""
        spelled = patterns(name) if name else [ANYTHING]
        sections = self._replace(owner, given, node, spelled)
        if sections and any(type(each) is Op for each in options(given)):
            reached(sections, partial(self._replace, given=self.op("unknown", (given,), node), node=node))

    def override_part(self, part: Value, given: Value, node: ast.AST, name: Value | None = None) -> None:
        for each in filter(_may_hold_defaults, options(part)):
            self.override(each, given, node, name)
        self.override_wholes(part, given, node)

    def override_wholes(self, part: Value, given: Value, node: ast.AST) -> None:
        """A library's object may have been taken from a larger one by a computed name."""
        parts = options(part)
        for whole in filter(_may_hold_defaults, reached(parts, _taken_from)[len(parts) :]):
            self.override(whole, given, node)

    def note_filling(self, call: Op) -> None:
        """The name of a call that we cannot see into may say that it fills in its receiver, or what it is given."""
        if not _may_fill_in(call.name):
            return
        is_method = call.name.startswith(".") and call.name != ".connect"
        for part in call.args[:1] if is_method else call.args:
            self.override_part(part, call, call.node)

    def override_by_keywords(self, made: Object, kwargs: Keywords, node: ast.AST) -> None:
        """A constructor that we do not follow may keep each of `**kwargs` as an attribute."""
        if "**" in kwargs and _is_section(made):
            self.override(made, self.op("unknown", (kwargs["**"],), node), node)
        elif made.kind.endswith(".BaseSettings"):  # pydantic's reads the environment
            self.override(made, self.op("unknown", (), node), node)

    def _replace(self, owner: Value, given: Value, node: ast.AST, spelled: Sequence[str] = (ANYTHING,)) -> list[Value]:
        """Gives the sections among the entries that fit."""
        sections: list[Value] = []
        searches = begin_search()
        for key, value in entries_of(owner).items():
            if is_computed_key(key) or not (ANYTHING in spelled or matching([slot_name(key)], spelled)):
                continue
            held = options(value)
            searches.values_seen += len(held)
            sections += filter(_is_section, held)
            if any(map(_is_default, held)):
                earlier = self._in_short(value, node) if len(held) > _MANY_SETTINGS else [value]
                self.write(_holder(owner), key, self.either([*earlier, given]), node)
        return sections

    def _in_short(self, value: Value, node: ast.AST) -> list[Value]:
        """Each entry of a registry may replace all the others, which would take the square of their number."""
        constants = {repr(each): each for each in options(value) if type(each) is Const}
        others = [each for each in options(value) if type(each) is not Const and not _is_mere_reading(each)]
        return [*constants.values(), *others, self.op("unknown", (value,), node)]


@cache
def _may_fill_in(name: str) -> bool:
    return bool(_FILLING.match(name.rpartition(".")[2])) and not name.startswith(_ONLY_READ)


def holds_settings(value: Value) -> bool:
    """Parsed arguments, or what a library other than torch has made. Its `data` is a setting like any other."""
    roots = [root_of(each) for each in options(value)]
    return all(is_parsed_arguments(each) or (type(each) is Op and _is_section(each)) for each in roots)


def _taken_from(part: Value) -> list[Value]:
    return options(part.args[0]) if type(part) is Op and part.name in _WAYS_IN else []


def fills_in_settings(decorator: Value) -> bool:
    """gin and sacred replace the defaults of a function's parameters."""
    if type(decorator) is Op and decorator.name in ("attr", ".capture"):
        return getattr(decorator.args[0], "name", "").startswith("sacred.")
    return getattr(decorator, "name", "").startswith("gin.")


def _is_default(value: Value) -> bool:
    """A constant, or a list of them."""
    if type(value) is Object and value.kind in ("list", "tuple"):
        return value.exact and all(type(each) is Const for each in value.items)
    return type(value) is Const


def _holder(owner: Value) -> Value:
    return (owner.frame or owner) if type(owner) is Package else owner


def entries_of(owner: Value) -> dict[Hashable, Value]:
    """Its attributes and items, with those that its class gives it."""
    cls = owner.cls if type(owner) is Object else owner if type(owner) is Class else None
    inherited = {key: value for each in (cls.lineage[::-1] if cls else ()) for key, value in each.slots.items()}
    return {key: value for key, value in (inherited | _holder(owner).slots).items() if not str(key).startswith("__")}


def _is_mere_reading(value: Value) -> bool:
    return type(value) is Op and not value.slots and value.name.startswith((".", "attr", "item", "each", "unknown"))


def _may_hold_defaults(value: Value) -> bool:
    return _is_section(value) and (type(value) is not Op or bool(value.slots))


def _is_section(value: Value) -> bool:
    """A dict, or an object that may be there just to hold settings."""
    if type(value) is Object and value.cls is None:
        return value.kind == "dict"
    if type(value) is Object:
        return not value.kind.startswith("torch.")
    while type(value) is Op and value.name == "setitem":  # what a variable holds after `value[key] = ...`
        value = options(value.args[0])[0]
    if type(value) is Op:
        return "." in value.name and not value.name.startswith((".", "torch.", "numpy."))
    return type(value) is Class and not value.base.startswith("torch.")
