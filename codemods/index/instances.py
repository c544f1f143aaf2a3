"""Makes instances of the project's classes, and copies of them."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import partial

from codemods.index.binding import Binding
from codemods.index.blueprint import blueprint, clone, same_module
from codemods.index.builtins import means
from codemods.index.libraries import gives_unseen
from codemods.index.memory import NONE
from codemods.index.names import MODULE, is_torch_module
from codemods.index.objects import is_module
from codemods.index.outline import Outline, assigned_slots, is_size
from codemods.index.syntax import field_names, init_only_fields
from codemods.index.values import (
    Arguments,
    Class,
    Const,
    Function,
    Keywords,
    Lib,
    Made,
    Object,
    Op,
    Value,
    is_wrapper,
    members,
    options,
    reached,
)


def _has_parts(given: Arguments) -> bool:
    return any(is_module(each) or type(each) is Object for value in given for each in options(value))


def _switch(argument: Value) -> object:
    """Sizes do not change what a block does, but flags, axes and functions may."""
    if type(argument) is Const:
        return ... if is_size(argument) else argument.value
    return argument if type(argument) in (Lib, Class) else argument.node if type(argument) is Function else ...


def _is_plain_module(value: Object | Op) -> bool:
    return is_module(value) and not is_wrapper(value) and getattr(value, "name", "torch.nn.").startswith("torch.nn.")


def _is_record(value: Value, own_method: str) -> bool:
    return type(value) is Object and value.cls is not None and not value.kind and not value.cls.member(own_method)


def _held(value: Value) -> list[Value]:
    return members(value.contents(), depth=0) if type(value) is Object else []


def _is_only_data(value: Value) -> bool:
    """A copy of a model, an optimizer or anything else of a library's stays the op that the rules look for."""
    if type(value) is Object:
        return value.kind in ("", "list", "tuple", "dict")
    return type(value) is not Op or not (value.name.startswith("torch.") or gives_unseen(value.name))


def _is_constructor(function: Function) -> bool:
    return getattr(function.node, "name", "") == "__init__"


def _is_argument(op: Op) -> bool:
    return isinstance(op.place.source.parents.get(op.node), (ast.Call, ast.keyword))


@dataclass(eq=False, slots=True, kw_only=True)
class Instances(Binding):
    _building: dict[object, Value] | None = None  # the parts of the module whose constructor is running

    def construct(self, cls: Class, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        """Parts of one module that are built alike at one line are one part, as a loop's would be."""
        given = [*args, *kwargs.values()]
        key, siblings = (cls, node, *kwargs, *map(_switch, given)), self._building
        if siblings and key in siblings and not _has_parts(given):
            self.merged_parts.add(siblings[key])
            return siblings[key]
        self._building = {} if cls.base == MODULE else None
        build = partial(self._instantiate, cls, args, kwargs, node)
        if is_torch_module(cls.base):
            learn = same_module if self.skips_models else blueprint
            made = self.once((cls, len(args), *kwargs), Outline(given, self.facts), build, learn)
        else:
            made = build()
        self._building = siblings
        if siblings is not None and cls.base == MODULE:
            siblings[key] = made
        return made

    def _instantiate(self, cls: Class, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if cls.is_tuple and Function not in map(type, cls.slots.values()):
            return self._named_tuple(cls, args, kwargs, node)
        if type(factory := cls.member("__new__")) is not Function:
            return self._set_up(self.blank(cls, node), cls, args, kwargs, node)
        chosen = [each for each in options(self.call(factory, (cls, *args), kwargs, node)) if each is not NONE]
        if not chosen or not all(type(each) is Object or is_module(each) for each in chosen):
            return self._set_up(self.blank(cls, node), cls, args, kwargs, node)
        for each in chosen:
            if type(each) is Object and each.cls and cls in each.cls.lineage:
                self._set_up(each, each.cls, args, kwargs, node)
        return self.either(chosen)

    def blank(self, cls: Class, node: ast.AST) -> Object:
        made = self.container(cls.base, (), node)
        made.cls = cls
        self.trace.objects.append(made)
        return made

    def _set_up(self, made: Object, cls: Class, args: Arguments, kwargs: Keywords, node: ast.AST) -> Object:
        has_own_fields = bool(cls.node.decorator_list and field_names(cls.node)) and "__init__" not in cls.slots
        if (constructor := cls.member("__init__")) is not None and not has_own_fields:
            self.call(constructor, (made, *args), kwargs, node)
        elif cls.fields:
            self.override_by_keywords(made, kwargs, node)
            fields = self._fields(cls, args, kwargs, node)
            for name, value in fields.items():
                self.write(made, name, value, node)
            if finish := self.special(made, "__post_init__"):
                passed_on = (name for each in cls.lineage[::-1] for name in init_only_fields(each.node))
                self.call(finish, [fields.get(name) or cls.member(name) or NONE for name in passed_on], {}, node)
        else:
            self.initialise(made, args, kwargs, node)
        return made

    @means("builtins.object.__new__")
    def _new(self, op: Op) -> Value | None:
        return self.blank(cls, op.node) if type(cls := op.argument(0)) is Class else None

    @means("builtins.type.__call__")
    def _call_class(self, op: Op) -> Value | None:
        return self.construct(cls, op.args[1:], op.kwargs, op.node) if type(cls := op.argument(0)) is Class else None

    @means("copy.copy")
    def _copy(self, op: Op) -> Value | None:
        if type(copied := op.argument(0)) is not Object:
            return None
        if copied.cls is None:
            return self.copy_of(copied, op.node) if copied.kind in ("list", "dict") else None
        return self._twin(copied, op.node, depth=0) if _is_record(copied, "__copy__") else None

    @means("dataclasses.replace", "attr.evolve", "attrs.evolve")
    def _replace_fields(self, op: Op) -> Value | None:
        if len(op.args) != 1 or "**" in op.kwargs or not _is_record(op.args[0], "__post_init__"):
            return None
        made = self._twin(op.args[0], op.node, depth=0)
        for name, value in op.kwargs.items():
            self.write(made, name, value, op.node)
        return made

    @means("._replace")
    def _replace_items(self, op: Op) -> Value | None:
        if type(old := op.args[0]) is not Object or old.kind != "tuple" or "**" in op.kwargs:
            return None
        fields = {name: op.kwargs.get(str(name), value) for name, value in assigned_slots(old, {}).items()}
        made = self.container("tuple", fields.values(), op.node)
        made.slots.update(fields)
        return made

    def _twin(self, original: Value, node: ast.AST, depth: int) -> Value:
        """A copy of an instance, and of the instances, lists and dicts that it holds down to `depth`."""
        if type(original) is not Object or original.cls is None or depth < 0:
            return self.copy_of(original, node, depth) if type(original) is Object and depth >= 0 else original
        made = self.blank(original.cls, node)
        for key, value in assigned_slots(original, {}).items():
            self.write(made, key, self._twin(self.read(original, key) or value, node, depth - 1), node)
        return made

    @means("copy.deepcopy")
    def _deepcopy(self, op: Op) -> Value | None:
        copied = op.argument(0)
        if type(copied) is Object and copied.kind == "dict":
            return self.copy_of(copied, op.node, depth=3)
        if copied and _is_record(copied, "__deepcopy__") and all(map(_is_only_data, reached([copied], _held))):
            return self._twin(copied, op.node, depth=3)
        blocks = [each for each in options(copied) if isinstance(each, (Object, Op)) and _is_plain_module(each)]
        if blocks and blocks == options(copied) and all(self._becomes_a_part(each, op) for each in blocks):
            return self.either([each if self.skips_models else clone(self, each) for each in blocks])
        return None

    def _becomes_a_part(self, block: Made, copying: Op) -> bool:
        """A copy of a whole model, such as its average or its best state, stays the op that the rules look for."""
        if block.time < max(self.last_wrap, self.last_patch):
            return False
        frames = (place.frame for place in self.place.stack())
        builders = (each.receiver for each in frames if each.function and _is_constructor(each.function))
        return any(each and is_module(each) for each in builders) or _is_argument(copying)

    def _fields(self, cls: Class, args: Arguments, kwargs: Keywords, node: ast.AST) -> Keywords:
        defaults = {name: value for name in cls.fields if (value := cls.member(name))}
        given = self.spread_over([name for name in cls.fields if name not in kwargs], defaults, args, node)
        return dict(zip(cls.fields, given, strict=False)) | kwargs

    def _named_tuple(self, cls: Class, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        given = self._fields(cls, args, kwargs, node)
        defaults = {} if "**" in given else {name: cls.member(name) for name in cls.fields}
        items = [given.get(name) or defaults.get(name) or self.op("unknown", args, node, kwargs) for name in cls.fields]
        made = self.container("tuple", items, node)
        made.slots.update(zip(cls.fields, items, strict=True))
        return made
