"""Attributes, items and iteration."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from codemods.index.expectations import is_parsed_arguments
from codemods.index.gradients import DESCRIPTIONS
from codemods.index.limits import MAX_STEPS, TooComplex
from codemods.index.memory import NO_KEYWORDS, NONE
from codemods.index.names import (
    GRADIENT,
    HOLDS_LAYERS,
    LOADER,
    MODULE_DICTS,
    MODULE_LISTS,
    READS,
    RECORDS,
    WANDB_FACTS,
    WRAPPERS,
    canonical,
    is_torch_module,
)
from codemods.index.outline import assigned_slots
from codemods.index.settings import Settings
from codemods.index.syntax import elements_key
from codemods.index.texts import ANYTHING, matching, patterns
from codemods.index.trace import Look
from codemods.index.values import (
    Arguments,
    Bound,
    Choice,
    Class,
    Const,
    Frame,
    Function,
    Keywords,
    Lib,
    Object,
    Op,
    Package,
    Value,
    is_attempted,
    is_op,
    is_unsettled,
    is_wrapper,
    key_of,
    members,
    options,
)

SEQUENCES = frozenset({"list", "tuple", "iterator", *MODULE_LISTS})
MAPPINGS = frozenset({"dict", *MODULE_DICTS})
MAX_OPTIONS = 200
SETTER = "<setter>"  # the slot of a getter that `property` was called with
_FEW = 4
_MAKE_FIGURES = ("float", "zeros", "ones", "full", "empty", "tensor", "array", "clone", "<", "<=", ">", ">=")


def is_loader(value: Value) -> bool:
    if type(value) is Op:
        return value.name in (LOADER, "helper.shard", "helper.WholeBatches")
    return type(value) is Object and value.kind == LOADER


def is_module(value: Value) -> bool:
    if type(value) is Object:
        return is_torch_module(value.kind)
    return type(value) is Op and is_torch_module(value.name)


def decorated_with(function: Function, *names: str) -> bool:
    return bool(function.decorators) and any(type(each) is Lib and each.name in names for each in function.decorators)


def _is_record(owner: Value) -> bool:
    """Whether it is an experiment tracker's, other than its settings. Each read of that may need an edit."""
    while type(owner) is Op and owner.name in READS and key_of(owner) != "config":
        owner = owner.args[0]
    return type(owner) is Op and owner.name in RECORDS


def _is_open_tensor(owner: Choice, name: str) -> bool:
    return is_tensor_fact(name) and is_unsettled(owner) and Object not in map(type, options(owner))


def _describes_many_tensors(owner: Choice, name: str) -> bool:
    """One op then does for all. The tensors that a variable may hold add up from layer to layer."""
    tensors = options(owner) if name in DESCRIPTIONS else []
    return len(tensors) > _FEW and all(type(each) is Op and not is_parsed_arguments(each) for each in tensors)


def _is_figure(value: Value) -> bool:
    return type(value) is Op and value.name.rpartition(".")[2].removesuffix("_like") in _MAKE_FIGURES


def _is_plain_entry(value: Value) -> bool:
    return type(value) is Const or (type(value) is Op and not is_actor(value) and not is_op(value, "output", "unknown"))


def _holds_actors(container: Object) -> bool:
    return container.cls is None and any(map(is_actor, container.items[:_FEW]))


def is_actor(value: Value) -> bool:
    """A model, an optimizer or a source of batches."""
    is_optimizer = type(value) is Op and value.name.startswith("torch.optim.")
    return is_module(value) or is_loader(value) or is_optimizer or (type(value) is Object and value.kind == "iterator")


def has_identity(value: Value, depth: int = 2) -> bool:
    """Whether it has code or a state, which a stand-in for it would not reach."""
    if (
        type(value) is Function
        or type(value) is Bound
        or (is_actor(value) and getattr(value, "kind", "") != "iterator")
    ):
        return True
    if type(value) is not Object:
        return False
    if value.cls or value.kind == "dict":
        return not value.kind.startswith("torch.")
    parts = members(value.items, depth=0) if depth and value.kind in ("list", "tuple") else ()
    return any(has_identity(each, depth - 1) for each in parts)


def _new_among(items: Arguments, held: Arguments) -> list[Value]:
    known = set(held)
    return [each for each in dict.fromkeys(items) if each not in known]


def attributes_like(owner: Value, spelled: list[str]) -> list[str]:
    """Those of an instance that fit one of the patterns, if these say anything at all."""
    if type(owner) is not Object or owner.cls is None or spelled == [ANYTHING]:
        return []
    return matching([*assigned_slots(owner, {}), *(key for cls in owner.cls.lineage for key in cls.slots)], spelled)


@dataclass(eq=False, slots=True, kw_only=True)
class Objects(Settings, ABC):
    scope: Frame
    option_defaults: dict[str, Value] = field(default_factory=dict)
    kept: dict[Value, list[Value]] = field(default_factory=dict)  # see kept.py
    merged_parts: set[Value] = field(default_factory=set)  # each stands for several that were built alike
    _libraries: dict[str, Lib] = field(default_factory=dict)

    @abstractmethod
    def call(self, callee: Value, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value: ...

    @abstractmethod
    def submodule(self, package: Package, name: str) -> Value | None: ...

    def library(self, name: str) -> Lib:
        if name not in self._libraries:
            self._libraries[name] = self._libraries.setdefault(canonical(name), Lib(canonical(name)))
        return self._libraries[name]

    def library_member(self, owner: Lib, name: str) -> Value:
        if name not in owner.members:
            owner.members[name] = self.library(f"{owner.name}.{name}")
        return (name in owner.slots and self.read(owner, name)) or owner.members[name]

    def to_follow(self, choice: Choice, node: ast.AST, is_call: bool = False) -> list[Value]:
        """Its options. A whole library's worth is taken as unseen code, since a sample would hide the rest."""
        candidates = options(choice)
        if choice.settled is None:
            self.trace.looks.append(Look(choice, candidates, self.place, is_call, node))
        if len(candidates) <= MAX_OPTIONS or sum(type(each) not in (Op, Const) for each in candidates) <= MAX_OPTIONS:
            return candidates
        return [self.op("unknown", candidates, node)]

    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        if type(owner) is Choice and name not in owner.slots and not _is_open_tensor(owner, name):
            if _describes_many_tensors(owner, name):
                return self.op("attr", (owner, Const(name)), node)
            found = [self.find(each, name, node) for each in self.to_follow(owner, node)]
            if any(found):
                return self.either(found, owner.conditions)
        return self.find(owner, name, node) or self.op("attr", (owner, Const(name)), node)

    def find(self, owner: Value, name: str, node: ast.AST) -> Value | None:
        """The attribute, or None if `owner` is known not to have it."""
        if type(owner) is Lib:
            if owner.name == "wandb.run" and name in WANDB_FACTS:
                return self.op("attr", (owner, Const(name)), node)
            return self.library_member(owner, name)
        if type(owner) is Package:
            if name == "__dict__":
                return owner
            return (owner.frame and self.read(owner.frame, name)) or self.submodule(owner, name)
        if type(owner) is Class:
            if owner.meta and not owner.member(name):
                return self._bind(self._member(owner.meta, name), owner, owner.meta, node)
            return self._bind(self._member(owner, name), None, owner, node)
        if name in ("batch_size", "sampler", "batch_sampler", "generator") and is_loader(owner):
            self.op("setting", (owner, Const(name)), node)  # these change when a loader is rebuilt for one rank
        if type(owner) is Object and owner.kind in MAPPINGS and ("[]", name) in owner.slots:
            return self.read(owner, ("[]", name))
        if (stored := self.read(owner, name)) is not None:
            return stored
        if type(owner) is Object:
            return self._find_on_object(owner, name, node)
        if type(owner) is Const or (name == "module" and is_module(owner)):
            return None
        is_option = is_parsed_arguments(owner)
        default = self.option_defaults.get(name) if is_option else None
        made = self.op("attr", (owner, Const(name)), node, {"default": default} if default else NO_KEYWORDS)
        is_read_anew = not is_option and (is_tensor_fact(name) or _is_record(owner))
        return made if is_read_anew else self.first_read(owner, name, made)

    def _find_on_object(self, owner: Object, name: str, node: ast.AST) -> Value | None:
        if owner.cls is not None and (member := self._member(owner.cls, name)) is not None:
            if type(member) in (Const, Choice) and self._loops and name in self.mutable:
                return self.first_read(owner, name, member)
            return self._bind(member, owner, owner.cls, node)
        if name == "__class__":
            return owner.cls
        if name == "data" and owner.cls and owner.cls.is_own_data:
            return owner
        if owner.kind in WRAPPERS and "module" in owner.slots:
            return owner if name == "forward" else self.attribute(self.inside_of(owner), name, node)
        if name == "module" and is_module(owner):
            return None
        unknown = self.first_read(owner, name, self.op("attr", (owner, Const(name)), node))
        finder = None if owner.kind else self.special(owner, "__getattr__")
        given = options(self.call(finder, (Const(name),), {}, self.place.statement)) if finder else ()
        if objects := [each for each in given if has_identity(each)]:
            unknown = owner.slots[name] = self.either([unknown, *objects])
        return unknown

    def inside_of(self, wrapper: Object) -> Value:
        """A loop that wraps its own variable makes the wrapper one of the options of what it holds."""
        module = wrapper.slots.get("module", NONE)
        held = options(module)
        older = [each for each in held if each.time < wrapper.time or not is_wrapper(each)]
        return module if len(older) == len(held) else self.either(older)

    def _member(self, cls: Class, name: str) -> Value | None:
        """A class's own variables may change in a loop, as an instance's do."""
        member = cls.member(name)
        if member is None or type(member) is Function or name not in self.mutable:
            return member
        return self.read(next(each for each in cls.lineage if name in each.slots), name)

    def _bind(self, member: Value | None, instance: Value | None, cls: Class, node: ast.AST) -> Value | None:
        if type(member) is Function and instance is not None and not member.decorators:
            return Bound(member, (instance,))
        if type(member) is Object and (getter := self.special(member, "__get__")):
            return self.call(getter, (instance or NONE, cls), {}, node)
        if type(member) is Choice and Function in map(type, options(member)):
            return self.either([self._bind(each, instance, cls, node) for each in options(member)], member.conditions)
        if type(member) is not Function or decorated_with(member, "builtins.staticmethod"):
            return member
        if decorated_with(member, "builtins.classmethod"):
            return Bound(member, (cls,))
        if instance is None:
            return member
        if decorated_with(member, "builtins.property", "functools.cached_property"):
            return self.call(member, (instance,), {}, node)
        return Bound(member, (instance,))

    def special(self, owner: Value, name: str) -> Value | None:
        """A method that the project defines for this instance."""
        member = owner.cls.member(name) if type(owner) is Object and owner.cls else None
        return Bound(member, (owner,)) if type(member) is Function else None

    def set_attribute(self, one: Value, name: str, value: Value, node: ast.AST, owner: Value) -> None:
        """`one` is among the options of `owner`."""
        if type(one) is not Object:
            if type(one) is not Const:
                self.write(getattr(one, "frame", None) or one, name, value, node)
        elif setter := one.cls and self._setter(one, one.cls, name):
            self.call(setter, (value,), {}, node)
        else:
            key = ("[]", name) if one.kind == "dict" else name
            self.write(one, key, self.unless_spared(one, key, value, owner), node)

    def _setter(self, instance: Object, cls: Class, name: str) -> Value | None:
        """That of a property, or of a descriptor."""
        member = cls.member(name)
        own = member and (member.slots.get(SETTER) if type(member) is Function else self.special(member, "__set__"))
        return Bound(own, (instance,)) if own else self.special(instance, f"{name}.setter")

    def item(self, owner: Value, key: Value, node: ast.AST) -> Value:
        if type(owner) is Choice and any(not isinstance(each, (Op, Const)) for each in options(owner)):
            found = [self.item(each, key, node) for each in self.to_follow(owner, node) if each is not NONE]
            return self.either(found, owner.conditions)
        if type(owner) is Package:
            return self.member_named(owner, key, node)
        if type(owner) is Lib and owner.name.endswith(".__dict__"):
            return self.member_named(self.library(owner.name.removesuffix(".__dict__")), key, node)
        known = self.known(key)
        if known is not None and (stored := self.read(owner, ("[]", known.value))) is not None:
            return stored
        if type(owner) is Object and owner.kind in HOLDS_LAYERS:
            if known is None and not self._is_fixed_slice(key):
                self.op("pick", (owner, key), node)
            else:
                self._note_part(owner, key, node)
        elif type(owner) is Object and known is None and not self.context.wrapper_call and _holds_actors(owner):
            self.op("choose", (owner, key), node)  # those that one loop has made are one value, which shows no key
        if method := self.special(owner, "__getitem__"):
            return self.call(method, (key,), {}, node)
        if type(owner) is Object and (known is None or owner.items or type(known.value) is not str):
            self.look_into(owner)  # a text key that is missing gets a slot of its own below
        if type(owner) is Object and owner.kind in SEQUENCES and owner.items:
            return self._element(owner, key, node)
        is_unlisted = type(owner) is Object and owner.kind in MAPPINGS and owner.contents()
        if type(owner) is Object and is_unlisted and (known is None or owner.items):
            return self.looked_up(owner, owner.items if known else self.values_in(owner), key, node)
        made = self.op("item", (owner, key), node)
        if self.kept and type(owner) is not Object and (taken := self.taken_from(owner, made)) is not made:
            return taken
        if known is not None and isinstance(known.value, str) and not isinstance(owner, (Const, Lib)):
            return made if _is_record(owner) else self.first_read(owner, ("[]", known.value), made)
        return made

    def taken_from(self, holder: Value, element: Value) -> Value:
        """An element that we cannot tell may be any of the program's objects that were put in."""
        kept = [each for one in options(holder) for each in self.kept.get(one, ())] if self.kept else ()
        return self.either([element, *kept]) if kept else element

    def keep(self, holder: Value, given: Arguments) -> None:
        if found := [each for value in given for each in options(value) if has_identity(each)]:
            self.kept[holder] = [*self.kept.get(holder, ()), *found]

    def entries(self, mapping: Object) -> list[tuple[Hashable, Value]]:
        """Its known keys, with their values."""
        keys = [key for key in mapping.slots if isinstance(key, tuple)]
        return [(key[1], self.read(mapping, key) or NONE) for key in keys]

    def values_in(self, mapping: Object) -> list[Value]:
        return [*mapping.items, *(self.read(mapping, key) or NONE for key in list(mapping.slots))]

    def walk(self, sequence: Object, node: ast.AST) -> list[Value]:
        self._note_part(sequence, NONE, node)
        self.look_into(sequence)
        return list(sequence.items)

    def _note_part(self, layers: Object, key: Value, node: ast.AST) -> None:
        if layers.kind in MODULE_LISTS and not layers.exact and self.context.wrapper_call:
            self.op("part", (layers, key), node)

    def _is_fixed_slice(self, key: Value) -> bool:
        return type(key) is Op and key.name == "slice" and all(map(self.known, key.args))

    def _element(self, owner: Object, key: Value, node: ast.AST) -> Value:
        if type(key) is Op and key.name == "slice":
            bounds = [self.known(each) for each in key.args]
            numbers = [each.value for each in bounds if each and isinstance(each.value, (int, type(None)))]
            if owner.exact and len(numbers) == 3 and numbers[2] != 0:
                return self.container(owner.kind, owner.items[slice(*numbers)], node)
            self.note_lookup(owner, key, node)
            part = self.container(owner.kind, owner.items, node, exact=False)
            part.init = key if owner.kind in ("list", "tuple") else None
            return part
        index = known.value if (known := self.known(key)) else None
        if owner.exact and isinstance(index, int) and -len(owner.items) <= index < len(owner.items):
            return owner.items[index]
        if len(owner.items) == 1 and is_op(owner.items[0], "output"):
            return Choice(owner.items.copy(), [key], self.place, self.tick())  # it stands for several
        return self.looked_up(owner, owner.items, key, node)

    def looked_up(self, table: Object, entries: Sequence[Value], key: Value, node: ast.AST) -> Value:
        """A table that a loop has filled holds one value for all its entries. The key still decides which it is."""
        found = self.either(entries, [key])
        if self._loops and is_attempted(self.place, since=self._loops[-1].start):
            self.note_lookup(table, key, node)  # and whether there is one
        if Const in (type(key), type(found)) or len(entries) > 1 or not self._loops or self.context.wrapper_call:
            return found
        is_counter = is_op(key, "count") or (type(key) is Op and is_op(key.argument(0), "builtins.range"))
        if is_counter or not all(map(_is_plain_entry, options(found))):
            self.note_lookup(table, key, node)
            return found
        return Choice([found], [key], self.place, self.tick())

    def note_lookup(self, table: Object, key: Value, node: ast.AST) -> None:
        """For a key that the value which it finds does not show."""
        if self._loops and type(key) is not Const and not self.context.wrapper_call:
            self.op("lookup", (table, key), node)

    def with_later_items(self, found: Value, owner: Value, written: ast.expr, node: ast.AST) -> Value:
        """In a loop, a container of figures also holds what the loop puts into it later."""
        if not self._loops or elements_key(written) not in self.mutable:
            return found
        plain = (each for each in options(owner) if type(each) is Object and each.cls is None and not is_module(each))
        is_older = any(each.time < self._loops[-1].start for each in plain)
        if is_older and all(type(each) is Const or _is_figure(each) for each in options(found)):
            return self.either([found, self.op("item", (owner, self.op("unknown", (), node)), node)])
        return found

    def member_named(self, owner: Value, name: Value, node: ast.AST) -> Value:
        """`getattr`, with a name that may be known only at run time."""
        spelled = patterns(name)
        if ANYTHING not in "".join(spelled):
            return self.either([self.attribute(owner, each, node) for each in spelled], [name])
        if type(owner) is Lib:
            return self.library(f"{owner.name}.Any")
        if type(owner) is Package and owner.frame is not None:
            members = [each for each in owner.frame.slots.values() if isinstance(each, (Class, Function))]
            return self.either(members, [name])
        fitting = [self.find(owner, each, node) for each in attributes_like(owner, spelled)]
        return self.either([*fitting, self.op("builtins.getattr", (owner, name), node)], [name])

    def store_item(self, owner: Value, key: Value, value: Value, node: ast.AST) -> bool:
        """False if `owner` is no container that we know."""
        known = self.known(key)
        containers: list[Value] = [each for each in options(owner) if isinstance(each, (Object, Lib))]
        if known is not None and isinstance(known.value, str):
            containers = [each for each in options(owner) if type(each) is not Const]
        for each in containers:
            if type(each) is Object and each.kind in SEQUENCES:
                if each.exact and known and known.value in range(len(each.items)) and self.is_beside(each):
                    each.items[known.value] = value
                    self.add_items(each, ())
                else:
                    self.note_lookup(each, key, node)
                    is_part = is_op(key, "slice") and type(value) is Object
                    self.extend(each, self.elements(value, node)[0] if is_part else [value], exact=False)
            elif known is not None:
                self.write(each, slot := ("[]", known.value), self.unless_spared(each, slot, value, owner), node)
            elif type(each) is Object:
                self.add_items(each, [value])
                self.note_entry(each, key)
                if self.context.guards and not self.is_beside(each):
                    self.outlasts_round(value, each)
                for name in self._keys_like(each, key) if has_identity(value) else ():
                    self.write(each, ("[]", name), self.either([each.slots["[]", name], value], [key]), node)
                self.keep(each, [one for one in options(key) if type(one) is Object and one.cls])
        for each in options(owner) if known is None else ():
            self.override_part(each, value, node, key)
        return bool(containers)

    def _keys_like(self, mapping: Object, key: Value) -> list[str]:
        """Those that a text which is partly written out may stand for."""
        spelled = patterns(key)
        return (
            [] if ANYTHING in spelled else matching([each[1] for each in mapping.slots if type(each) is tuple], spelled)
        )

    def unless_spared(self, one: Value, key: Hashable, value: Value, target: Value) -> Value:
        """A constant that is stored into one of several objects leaves the others as they were."""
        if type(value) is not Const or type(one) is not Object:
            return value
        stands_for_many = one in self.merged_parts or not set(one.place.loops) <= set(self.context.loops)
        has_others = any(each is not one and type(each) is not Const for each in options(target))
        if stands_for_many or (has_others and set(one.place.guards) <= set(self.context.guards)):
            return self.either([value, one.slots.get(key)], getattr(target, "conditions", ()))
        return value

    def is_beside(self, container: Object) -> bool:
        """Whether we are in no branch or loop that the container was not made in."""
        return len(self.context.entries) <= len(container.place.context.entries)

    def extend(self, target: Object, items: Arguments, exact: bool = True) -> None:
        target.exact = target.exact and exact and self.is_beside(target)
        # Lists that may each be added to the others would otherwise double at every step.
        self.add_items(target, items if target.exact or len(items) < 2 else _new_among(items, target.items))

    def elements(self, value: Value, node: ast.AST) -> tuple[list[Value], bool]:
        """What iterating gives, and whether that is all of it, in order. `node` is where `value` is written."""
        if type(value) is Choice:
            candidates = [each for each in self.to_follow(value, node) if each is not NONE]
            if is_unsettled(value) and any(map(is_loader, candidates)):
                return [self.op("each", (value,), node)], False  # the loop that we are in may make another
            if len(candidates) == 1:
                return self.elements(candidates[0], node)
            if any(type(each) is Object or is_loader(each) for each in candidates):
                return [*{item: None for each in candidates for item in self.elements(each, node)[0]}], False
        if type(value) is Object and type(value.node) in (ast.SetComp, ast.Set):
            self.op("each", (value,), node)  # its order is the process's own
        if type(value) is Object and not is_loader(value):
            if method := self.special(value, "__iter__"):
                iterator = self.call(method, (), {}, node)
                return ([self.next_of(value, node)], False) if iterator is value else self.elements(iterator, node)
            if value.kind in SEQUENCES:
                if len(value.items) > MAX_STEPS:
                    raise TooComplex(f"one of its lists gets more than {MAX_STEPS:,} elements")
                return self.walk(value, node), value.exact
            if value.kind in MAPPINGS:
                self.look_into(value)
                keys: list[Value] = [Const(key[1]) for key in value.slots if isinstance(key, tuple)]
                return ([*keys, self.unknown_key(value, node)], False) if value.items else (keys, True)
        return [self.taken_from(value, self.op("each", (value,), node))], False

    def unknown_key(self, mapping: Object, node: ast.AST) -> Value:
        keys = [each.key for each in self.trace.entries.get(mapping, ()) if type(each.key) is Op]
        return self.taken_from(mapping, self.op("unknown", keys, node))

    def element(self, value: Value, node: ast.AST) -> Value:
        return self.either(self.elements(value, node)[0])

    def next_of(self, iterator: Value, node: ast.AST) -> Value:
        methods = [self.special(each, "__next__") for each in options(iterator)]
        if methods and all(methods):
            return self.either([self.call(method, (), {}, node) for method in methods if method])
        return self.element(iterator, node)

    def unpack(self, value: Value, count: int, node: ast.AST) -> list[Value]:
        if type(value) is Object and value.kind in SEQUENCES and value.items:
            self.look_into(value)
            is_whole = value.exact and len(value.items) == count
            return list(value.items) if is_whole else [self.either(value.items)] * count
        if type(value) is Choice and any(type(each) is Object for each in options(value)):
            fitting = [
                each
                for each in self.to_follow(value, node)
                if each is not NONE and not (type(each) is Object and each.exact and len(each.items) != count)
            ]
            rows = [self.unpack(each, count, node) for each in fitting]
            if rows:
                return [self.either(column, value.conditions) for column in zip(*rows, strict=True)]
        unpacked: Keywords = {"unpacked": Const(count)}
        return [self.op("item", (value, Const(index)), node, unpacked) for index in range(count)]


def is_tensor_fact(name: str) -> bool:
    """These are read afresh each time, so that each read has its own node."""
    return name in ("shape", "data", "T") or name in GRADIENT
