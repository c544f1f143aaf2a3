"""Calls: of project functions, of modules, and of methods."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from codemods.index.builtins import MEANINGS
from codemods.index.expectations import known_containers, option_name
from codemods.index.hidden_calls import calls_modules
from codemods.index.instances import Instances
from codemods.index.limits import MAX_CALLS, MAX_DEPTH, TooComplex
from codemods.index.memory import NONE
from codemods.index.names import SAME_MODULE_METHODS, SAME_VALUE_METHODS, SEQUENTIAL, WRAPPERS
from codemods.index.objects import MAPPINGS, is_module
from codemods.index.outline import Outline
from codemods.index.settings import fills_in_settings
from codemods.index.shortcut import shortcut
from codemods.index.signatures import able_to_take
from codemods.index.syntax import has_unpacking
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
    Within,
    inputs,
    is_op,
    is_wrapper,
    key_of,
    members,
    options,
    root_of,
)

_NAMESPACES = frozenset({Lib, Package, Class})
_GETTERS = ("operator.attrgetter", "operator.itemgetter")
_CACHES = ("functools.cache", "functools.lru_cache", "functools.cached_property")
_TENSORS = frozenset({Op, Choice})  # as far as we know


@cache
def is_optimizer_class(name: str) -> bool:
    return name.startswith(("torch.optim.", "apex.optimizers.")) and "lr_scheduler" not in name and "swa_" not in name


def _memo_key(function: Function, args: Arguments, kwargs: Keywords) -> object:
    """A function with a cache gives the same object again."""
    if not any(getattr(each, "name", "") in _CACHES for each in function.decorators):
        return None
    given = (*enumerate(args), *kwargs.items())
    return function, *((name, repr(each) if type(each) is Const else each) for name, each in given)


def _note_call(callee: Value) -> None:
    for each in options(callee):
        if type(root := root_of(each)) is Op:
            root.is_called = True


@dataclass(eq=False, slots=True, kw_only=True)
class Calls(Instances):
    splits_batches: bool  # the program may use DataParallel
    commands: dict[Value, list[Value]] = field(default_factory=dict)
    _running: list[ast.AST] = field(default_factory=list)
    _calls: dict[ast.AST, int] = field(default_factory=dict)
    _results: dict[object, Value] = field(default_factory=dict)

    @abstractmethod
    def run_function(self, function: Function, frame: Frame) -> Value: ...

    def call(self, callee: Value, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if type(callee) is Lib:
            result = self.call_library(callee.name, args, kwargs, node)
            if self.context.module_calls and calls_modules(callee.name) and type(result) is Op:
                self.follow_given_modules(result, result)
            return result
        if callee in self.commands:
            return self._run_command(callee, node)
        if type(callee) is Bound:
            return self.call(callee.callee, (*callee.args, *args), {**callee.kwargs, **kwargs}, node)
        if type(callee) is Function:
            return self._call_function(callee, args, kwargs, node)
        if type(callee) is Class:
            if callee.meta and type(maker := callee.meta.member("__call__")) is Function:
                return self.call(maker, (callee, *args), kwargs, node)
            return self.construct(callee, args, kwargs, node)
        if type(callee) is Choice and any(type(each) is not Const for each in options(callee)):
            candidates = [each for each in self.to_follow(callee, node, is_call=True) if type(each) is not Const]
            candidates = able_to_take(candidates, args, kwargs, node)
            return self._any_of(candidates, callee, partial(self.call, args=args, kwargs=kwargs, node=node), node)
        if type(callee) is Op and callee.name in _GETTERS and len(args) == 1 and callee.args:
            return self._call_getter(callee, args[0], node)
        if type(callee) is Op and callee.name == "builtins.type" and (kind := self._rebuilt_as(callee, args, node)):
            return self.call_library(f"builtins.{kind}", args, kwargs, node)
        if type(callee) is Op and callee.name == "functools.wraps" and len(args) == 1:
            return args[0]
        if type(callee) is Op and callee.name == "attr" and not is_module(callee.args[0]):
            owner = callee.args[0]
            if type(owner) is Object and (found := self.container_method(owner, key_of(callee), args, kwargs, node)):
                return found
            _note_call(callee)
            op = self.op(f".{key_of(callee)}", (owner, *args), node, kwargs)
            self.note_filling(op)
            return op
        if method := self.special(callee, "__call__"):
            return self.call(method, args, kwargs, node)
        return self._call_module(callee, args, kwargs, node)

    def _rebuilt_as(self, cls: Op, args: Arguments, node: ast.AST) -> str | None:
        """What `type(batch)(parts)` makes, once a test has shown that to be a container. Pairs may make a dict."""
        if len(args) != 1 or type(parts := args[0]) is not Object or type(node) is not ast.Call or has_unpacking(node):
            return None
        if known_containers(self.context.guards).isdisjoint(cls.args):
            return None
        if parts.kind not in ("list", "iterator"):
            return "dict" if parts.kind == "dict" else None
        has_pairs = any(getattr(each, "kind", "") == "tuple" for each in members(parts.items, depth=0))
        return None if has_pairs else "list"

    def _call_getter(self, getter: Op, owner: Value, node: ast.AST) -> Value:
        if getter.name == "operator.itemgetter":
            parts = [self.item(owner, key, node) for key in getter.args]
        else:
            parts = [self._dotted_attribute(owner, name, node) for name in getter.args]
        return parts[0] if len(parts) == 1 else self.container("tuple", parts, node)

    def _dotted_attribute(self, owner: Value, name: Value, node: ast.AST) -> Value:
        known = self.known(name)
        for step in map(Const, str(known.value).split(".")) if known else [name]:
            owner = self.member_named(owner, step, node)
        return owner

    def _run_command(self, group: Value, node: ast.AST) -> Value:
        """A group of click's, or an app of typer's, runs one of its commands with options that we do not know."""
        commands = self.commands.pop(group)
        given: Keywords = {"**": self.op("unknown", (), node)}
        if type(group) is Function:
            self.call(group, (), given, node)
        return self.alternatives(node, partial(self.call, args=(), kwargs=given, node=node), commands, ())

    def _any_of(self, candidates: list[Value], choice: Choice, run: Callable[[Value], Value], node: ast.AST) -> Value:
        if len(candidates) == 1:
            return run(candidates[0])
        return self.alternatives(node, run, candidates, choice.conditions)

    def _call_module(self, module: Value, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        op = self.op("call", (module, *args), node, kwargs)
        _note_call(module)
        if type(module) is not Object:
            self.follow_hidden_call(op)
            return op
        if self.skips_models and is_module(module) and module.kind not in WRAPPERS:
            return op
        with self.inside(Within(node, op, self.place)):
            if is_wrapper(module):
                self.last_wrapper_call = op.time
                op.result = self._outputs(self._through_wrapper(module, op), op)
            elif forward := self.special(module, "forward"):
                op.result = self._through_forward(forward, op)
            elif module.kind == SEQUENTIAL:
                op.result = args[0] if args else NONE
                for layer in self.walk(module, node):
                    op.result = self.call(layer, (op.result,), {}, node)
        return op.result or op

    def _through_forward(self, forward: Value, call: Op) -> Value:
        follow = partial(self.call, forward, call.args[1:], call.kwargs, call.node)
        is_wrapped = self.context.wrapper_call is not None
        if self.splits_batches and not is_wrapped:
            return follow()  # what it does with the batch decides the edits, and may differ from call to call
        what = "forward", is_wrapped, len(call.args), *call.kwargs
        return self.once(what, Outline(inputs(call), self.facts), follow, partial(shortcut, call))

    def _through_wrapper(self, wrapper: Object, call: Op) -> Value:
        """Models are most of a trace, and evaluating one that we have been through shows nothing new."""
        key = (wrapper, tuple((name, each.value) for name, each in call.arguments() if type(each) is Const))
        if key not in self._results or not self.context.without_grad:
            self._results[key] = self.call(self.inside_of(wrapper), call.args[1:], call.kwargs, call.node)
        return self._results[key]

    def _outputs(self, value: Value, call: Op, depth: int = 0) -> Value:
        """Mark each tensor that leaves a wrapper, keeping the containers around them."""
        if type(value) is Const:
            return value
        if depth < 6 and type(value) is Choice and any(type(each) is Object for each in options(value)):
            return self.either([self._outputs(each, call, depth + 1) for each in options(value)])
        if depth < 6 and type(value) is Object and value.cls is None:
            items = [self._outputs(each, call, depth + 1) for each in value.items]
            made = self.container(value.kind, items, call.node, value.exact)
            made.slots = {key: self._outputs(each, call, depth + 1) for key, each in value.slots.items()}
            return made
        return self.op("output", (value, call), call.node)

    def call_method(self, owner: Value, name: str, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if type(owner) is Lib:
            return self.call(self.library_member(owner, name), args, kwargs, node)
        if type(owner) is Choice and (special := {each for each in options(owner) if self._has_own(each, name)}):
            candidates = [each for each in self.to_follow(owner, node) if type(each) is not Const]
            own = [each for each in candidates if each in special]
            plain = [each for each in candidates if each not in special]
            run = partial(self.call_method, name=name, args=args, kwargs=kwargs, node=node)
            return self._any_of([*own, self.either(plain, owner.conditions)] if plain else own, owner, run, node)
        if type(owner) is Object:
            if self._has_own(owner, name) and (found := self._call_own(owner, name, args, kwargs, node)):
                return found
        elif type(owner) is Class and name == "apply" and isinstance(owner.member("forward"), Function):
            return self._call_autograd_function(owner, args, node)
        elif type(owner) is Package and owner.frame and name == "items" and name not in owner.frame.slots:
            members = self.either([*owner.frame.slots.values()])  # of its `__dict__`
            pair = self.container("tuple", (self.op("unknown", (), node), members), node)
            return self.container("list", [pair], node, exact=False)
        elif type(owner) in _NAMESPACES or name in owner.slots:
            return self.call(self.attribute(owner, name, node), args, kwargs, node)
        if name == "forward":
            return self._call_module(owner, args, kwargs, node)
        if name == "__call__" and type(owner) in (Function, Bound):
            return self.call(owner, args, kwargs, node)
        op = self.op(f".{name}", (owner, *args), node, kwargs)
        if name in ("register_forward_hook", "register_forward_pre_hook") and args:
            seen = self.op("hooked", (owner,), node)
            self.op("replaces", (owner, self.call(args[0], (owner, seen, seen), {}, node)), node)
        if args and not _TENSORS.isdisjoint(map(type, args)) and op.name not in SAME_VALUE_METHODS:
            _note_call(owner)
            self.follow_hidden_call(op)
        self.note_filling(op)
        if op.name in SAME_VALUE_METHODS:
            op.result = owner
            if name == "apply" and len(args) == 1 and isinstance(args[0], (Function, Bound)):
                self.call(args[0], (self.op("each", (self.op(".modules", (owner,), node),), node),), {}, node)
        elif op.name in SAME_MODULE_METHODS and is_module(owner):
            op.result = owner
        elif op.name in MEANINGS:
            op.result = MEANINGS[op.name](self, op)
        elif name == "add_argument" and isinstance(kwargs.get("default"), (Op, Choice)):
            self.option_defaults[option_name(op)] = kwargs["default"]
        return op.result or op

    def _call_autograd_function(self, cls: Class, args: Arguments, node: ast.AST) -> Value:
        op = self.op("autograd", (cls, *args), node)
        with self.inside(Within(node, op, self.place)):
            op.result = self.call(cls.member("forward") or NONE, (self.op("unknown", (), node), *args), {}, node)
        return op.result

    def _has_own(self, owner: Value, name: str) -> bool:
        """Whether the call may be more than a library method of a value that we cannot look into."""
        if type(owner) is Object:
            return not (name in ("step", "zero_grad") and is_optimizer_class(owner.kind))
        return type(owner) in _NAMESPACES or name in owner.slots

    def _call_own(self, owner: Object, name: str, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value | None:
        if (
            name == "forward"
            and is_module(owner)
            and all(owner is not each.args[0] for each in self.context.module_calls)
        ):
            return self._call_module(owner, args, kwargs, node)
        stored = owner.slots.get(name) or (
            owner.slots.get(("[]", name)) if owner.kind in MAPPINGS and not hasattr(dict, name) else None
        )
        is_stored = stored is not None and not (
            type(stored) is Op and stored.name == "attr" and stored.args[0] is owner
        )
        if is_stored or (owner.cls and owner.cls.member(name)):
            if f".{name}" in SAME_VALUE_METHODS and is_module(owner):
                self.call(self.attribute(owner, name, node), args, kwargs, node)
                return None
            return self.call(self.attribute(owner, name, node), args, kwargs, node)
        if not owner.kind and (finder := self.special(owner, "__getattr__")):
            return self.call(self.call(finder, (Const(name),), {}, self.place.statement), args, kwargs, node)
        inner = options(owner.slots.get("module")) if owner.kind in WRAPPERS else ()
        has_it = inner and any(self.special(each, name) or name in each.slots for each in inner)
        if has_it and f".{name}" not in SAME_VALUE_METHODS:
            return self.call_method(self.inside_of(owner), name, args, kwargs, node)
        return self.container_method(owner, name, args, kwargs, node)

    def inherited(self, named: Value | None, name: str, node: ast.AST) -> Value | None:
        """`super(named, self).name`, if one of the project's classes has it."""
        frame = self.place.frame
        receiver, owner = frame.receiver, frame.function.owner if frame.function else None
        cls = receiver.cls if type(receiver) is Object else receiver
        if type(cls) is not Class or owner is None or owner not in cls.lineage:
            return None
        start = cls.lineage.index(named if type(named) is Class and named in cls.lineage else owner) + 1
        member = next((each.slots[name] for each in cls.lineage[start:] if name in each.slots), None)
        return self._bind(member, receiver if receiver is not cls else None, cls, node)

    def call_super(self, named: Value | None, name: str, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        receiver = self.place.frame.receiver
        if name == "__new__" and len(args) == 1 and type(args[0]) is Class and not kwargs:
            return self.blank(args[0], node)
        if name != "__new__" and (method := self.inherited(named, name, node)):
            return self.call(method, args, kwargs, node)
        if name == "__call__" and type(receiver) is Class:  # in a metaclass
            return self.construct(receiver, args, kwargs, node)
        if type(receiver) is not Object or receiver.cls is None:
            return self.op("unknown", args, node)
        if name == "__init__":
            self.initialise(receiver, args, kwargs, node)
            return NONE
        if name == "forward" and receiver.kind == SEQUENTIAL:
            plain = self.container(SEQUENTIAL, receiver.items, node)
            return self._call_module(plain, args, kwargs, node)
        if name == "forward":
            return self.op("call", (receiver, *args), node, kwargs)
        if name == "__setattr__" and not receiver.kind:
            return self.call_library("builtins.setattr", (receiver, *args), kwargs, node)
        found = self.container_method(receiver, name, args, kwargs, node) if receiver.kind in ("list", "dict") else None
        return found or self.op(f".{name}", (receiver, *args), node, kwargs)

    def _call_function(self, function: Function, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if function.helper is not None:
            return self.call_library(f"helper.{function.helper}", args, kwargs, node)
        if len(self._running) > MAX_DEPTH:
            raise TooComplex(f"its calls nest more than {MAX_DEPTH} deep")
        calls = self._calls[function.node] = self._calls.get(function.node, 0) + 1
        if calls > MAX_CALLS:
            raise TooComplex(f"there are more than {MAX_CALLS:,} ways to one of its functions")
        frame = Frame(function.scope.source, function.scope, self.place)
        frame.function, frame.call, frame.time = function, node, self.tick()
        frame.given = args, kwargs
        frame.receiver = args[0] if args and function.owner else None
        if function.node in self._running and self._recurs(function, frame.receiver) and not self._meets_leaf(args):
            self.trace.recursive.add(function.node)
            if not self._is_steered_by_constants(function):
                return self.op("unknown", args, node, kwargs)
            args = [self._blurred(each, node) for each in args]
            kwargs = {name: self._blurred(each, node) for name, each in kwargs.items()}
        if (memo := _memo_key(function, args, kwargs) if function.decorators else None) in self._results:
            return self._results[memo]
        if function.decorators and any(map(fills_in_settings, function.decorators)):
            kwargs = {"**": self.op("unknown", (), node), **kwargs}
        self.bind(function, frame, args, kwargs, node)
        self.trace.frames.append(frame)
        self._running.append(function.node)
        saved = self.context, self.place, self.scope, self.facts, self.dormant
        if function.decorators:
            self.context = self.context.plus(*(Within(function.node, each, self.place) for each in function.decorators))
        frame.result = self.run_function(function, frame)
        self.context, self.place, self.scope, self.facts, self.dormant = saved
        self._running.pop()
        frame.end = self.tick()
        if memo and any(type(each) is Object or is_module(each) for each in options(frame.result)):
            self._results[memo] = frame.result
            self.outlasts_round(frame.result, function)
        return frame.result

    def _recurs(self, function: Function, receiver: Value | None) -> bool:
        """A module may hold others of its own class, so only a second call on one receiver is recursion."""
        callers = (place.frame for place in self.place.stack())
        again = [each.receiver for each in callers if each.function and each.function.node is function.node]
        return len(again) > 4 or receiver in again or type(receiver) is not Object

    def _is_steered_by_constants(self, function: Function) -> bool:
        """A function that calls itself under no test has an end that we have not seen, as a constant ruled it out."""
        frame = self.place.frame
        is_first = frame.function is function and self._running.count(function.node) == 1
        is_tested = any(guard.place.frame is frame for guard in self.context.guards)
        return (
            is_first
            and not is_tested
            and not self.context.module_calls
            and Const in map(type, frame.parameters.values())
        )

    def _blurred(self, value: Value, node: ast.AST) -> Value:
        return self.op("unknown", (value,), node) if type(value) is Const else value

    def _meets_leaf(self, args: Arguments) -> bool:
        """A walk through nested lists and dicts does at any depth what it does to a leaf, so one more call will do."""
        frame = self.place.frame
        is_walk = known_containers(guard for guard in self.context.guards if guard.place.frame is frame)
        parts = [each for each in args if is_op(each, "each", "item")]
        if not is_walk or not parts or not self.leaves.isdisjoint(frame.parameters.values()):
            return False
        self.leaves.update(parts)
        return True
