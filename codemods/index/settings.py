"""Settings that have a default in the code, and that a run may replace by name: from a file or the command line."""

from __future__ import annotations

import ast
import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache

from codemods.index.expectations import is_parsed_arguments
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
    options,
    reached,
    root_of,
    slot_name,
)

_WAYS_IN = ("attr", "item", "each", "builtins.getattr", ".items", ".values", ".get", ".setdefault")
_FILLING = re.compile(r"_?(merge|update|parse|load|read|override|configure$|connect$|DEFINE_config)")
_ONLY_READ = ("torch.", "numpy.", "wandb.", "pandas.", "helper.", "apex.")


@dataclass(eq=False, slots=True, kw_only=True)
class Settings(Loops):
    def override(self, owner: Value, given: Value, node: ast.AST, name: Value | None = None) -> None:
        """Each constant of `owner` that `name` may stand for may now be `given`. So may those of its sections."""
        spelled = patterns(name) if name else [ANYTHING]
        named = {key: value for key, value in entries_of(owner).items() if _fits(key, spelled)}
        self._replace(owner, named, given, node)
        sections = [each for value in named.values() for each in options(value) if _is_section(each)]
        if sections and any(type(each) is Op for each in options(given)):
            part = self.op("unknown", (given,), node)
            for section in reached(sections, _sections_of):
                self._replace(section, entries_of(section), part, node)

    def override_part(self, part: Value, given: Value, node: ast.AST, name: Value | None = None) -> None:
        """For a library's object, which may have been taken from a larger one by a computed name."""
        for whole in reached(options(part), _taken_from):
            if _is_section(whole) and (whole.slots or type(whole) is not Op):
                self.override(whole, given, node, name if whole in options(part) else None)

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

    def _replace(self, owner: Value, entries: dict[Hashable, Value], given: Value, node: ast.AST) -> None:
        for key, value in entries.items():
            if any(map(_is_default, options(value))):
                self.write(_holder(owner), key, self.either([value, given]), node)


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


def _fits(key: Hashable, spelled: list[str]) -> bool:
    return spelled == [ANYTHING] or bool(matching([slot_name(key)], spelled))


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


def _sections_of(owner: Value) -> list[Value]:
    return [each for value in entries_of(owner).values() for each in options(value) if _is_section(each)]
