"""What an expression can evaluate to, and where in the program that happened.

Values form a graph: each `Op` points at the values that it was computed from. A function that is
called twice is followed twice, so one syntax node can have several values, each with its `Place`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, cast, final

from codemods.index.limits import begin_search
from codemods.index.names import FUNCTIONAL_PARALLEL, WRAPPERS
from codemods.source import Source

FunctionNode: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Arguments: TypeAlias = Sequence["Value"]
Keywords: TypeAlias = dict[str, "Value"]


class Value:
    """`slots` holds attributes under their names, and items under `("[]", key)`."""

    __slots__ = ("slots",)
    time = 0  # when it came to be; modules, classes and constants were always there

    def __init__(self) -> None:
        self.slots: dict[Hashable, Value] = {}


@final
class Const(Value):
    __slots__ = ("value",)
    slots = cast("dict[Hashable, Value]", MappingProxyType({}))

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


@final
class Lib(Value):
    """A name outside the project, in its canonical spelling: `torch.nn.DataParallel`, `builtins.len`."""

    __slots__ = ("members", "name")

    def __init__(self, name: str) -> None:
        self.slots, self.name = {}, name
        self.members: dict[str, Lib] = {}  # those that have been looked up

    def __repr__(self) -> str:
        return self.name


class Made(Value):
    """A value that the program makes at `node`. `time` orders everything that it does."""

    __slots__ = ("node", "place", "time")
    node: ast.AST
    place: Place


@final
class Op(Made):
    """The result of something that we do not look into.

    `name` is a library function (`torch.cat`), a method (`.sum`, with the receiver first in `args`),
    an operator (`+`, `<`, `not`), or one of: `attr` and `item` (base, key), `setitem`, `delitem`, `slice`,
    `call` (callee first), `each` (an element of what is iterated), `count` (a position in a loop),
    `format`, `expected` (the value under torchrun, and without), `output` (what a wrapper returned,
    and that call), `pick` (some layers, and an unknown key), `choose` (the same for
    a plain list of models or loaders), `picked` (a library call that selects among those),
    `part` (layers of unknown number, and a known key or
    None for all), `hook` (the `gradient` that one gets, and what it gives back), `replaces` (a module, and what
    its forward hook gives), `rate` (a scheduler's step, and what the project computes for it), `signalled` (whether
    a handler has run), `sent` (what a `yield` gets), `take` (a loop pops from an older list), `unknown`,
    `helper.<one of ours>`.
    `result` is set where the call was followed all the same: on modules and wrappers.
    """

    __slots__ = ("args", "is_called", "kwargs", "name", "result")

    def __init__(self, name: str, args: Arguments, kwargs: Keywords, node: ast.AST, place: Place, time: int) -> None:
        self.slots, self.name, self.args, self.kwargs = {}, name, args, kwargs
        self.node, self.place, self.time = node, place, time
        self.result: Value | None = None
        self.is_called = False  # it, or an attribute of it, is applied to something: so it may be a model

    def argument(self, position: int | None, keyword: str = "") -> Value | None:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword)

    def arguments(self) -> list[tuple[int | str, Value]]:
        """Each with its position or its keyword."""
        return [*enumerate(self.args), *self.kwargs.items()]

    def __repr__(self) -> str:
        return f"<{self.name} {self.place}>"


@final
class Choice(Made):
    """One of `options`, as `conditions` decide. With a `test`, they are its true and its false outcome."""

    __slots__ = ("conditions", "is_open", "options", "provisional", "rounds", "settled", "test")

    def __init__(self, options: list[Value], conditions: Arguments, place: Place, time: int) -> None:
        self.slots, self.options, self.conditions = {}, options, conditions
        self.node, self.place, self.time = place.statement, place, time
        self.test: Value | None = None
        self.settled: list[Value] | None = None  # `options(self)`, once that cannot change
        self.provisional: tuple[list[Value], dict[Choice, int]] | None = None  # until these open ones change in size
        self.rounds: Arguments = ()  # for a variable of a loop, what decides how often that runs
        self.is_open = False  # the loop that we are in may still add options


@final
class Object(Made):
    """An instance of a project class, a container, or a wrapper.

    `kind` is `list`, `tuple`, `dict`, `iterator`, or the library class that it is or derives from.
    `items` are a sequence's elements (complete and in order if `exact`), or a dict's values under unknown keys.
    `init` is the call of the library class's constructor. `written` has the nodes of a literal's elements.
    """

    __slots__ = ("cls", "exact", "init", "items", "kind", "written")

    def __init__(self, kind: str, node: ast.AST, place: Place, time: int) -> None:
        self.slots, self.kind, self.node, self.place, self.time = {}, kind, node, place, time
        self.cls: Class | None = None
        self.items: list[Value] = []
        self.exact = True
        self.init: Op | None = None
        self.written: list[tuple[Value, ast.expr]] = []

    def contents(self) -> list[Value]:
        return [*self.items, *self.slots.values()]

    def contents_as_written(self) -> list[tuple[Value, ast.expr | None]]:
        """Each with its node, if it has one. A value may be there several times."""
        nodes: dict[Value, list[ast.expr]] = {}
        for value, node in self.written:
            nodes.setdefault(value, []).append(node)
        return [(each, nodes[each].pop(0) if nodes.get(each) else None) for each in self.contents()]

    def __repr__(self) -> str:
        return f"<{self.cls.node.name if self.cls else self.kind} {self.place}>"


@final
class Frame(Value):
    """The variables of one module, class body, comprehension or call. It lasts from `time` to `end`."""

    __slots__ = (
        "call",
        "caller",
        "end",
        "function",
        "given",
        "history",
        "outer",
        "parameters",
        "receiver",
        "redirected",
        "result",
        "source",
        "time",
    )

    def __init__(self, source: Source, outer: Frame | None = None, caller: Place | None = None) -> None:
        self.slots, self.source, self.outer, self.caller = {}, source, outer, caller
        self.function: Function | None = None
        self.call: ast.AST | None = None
        self.given: tuple[Arguments, Keywords] = ((), {})
        self.parameters: dict[Hashable, Value] = {}  # as the call began
        self.history: list[Write] = []  # a module's is among the trace's writes
        self.receiver: Value | None = None
        self.result: Value | None = None
        self.redirected: dict[str, Frame] = {}  # by `global` and `nonlocal`
        self.time = self.end = 0

    @property
    def start(self) -> int:
        return self.time

    def scope_of(self, name: str) -> Frame | None:
        """This frame, or the nearest around it, that has such a variable."""
        scope: Frame | None = self
        while scope is not None and name not in scope.slots:
            scope = scope.outer
        return scope

    @property
    def yields(self) -> bool:
        return self.function is not None and type(self.result) is Object and self.result.node is self.function.node


@final
class Package(Value):
    """A project module or folder, as `import` gives it."""

    __slots__ = ("folder", "frame")

    def __init__(self, frame: Frame | None, folder: str | None) -> None:
        self.slots, self.frame, self.folder = {}, frame, folder


@final
class Function(Value):
    """`decorators` are the library ones. `helper` names the helper of ours that this is a copy of."""

    __slots__ = ("decorators", "defaults", "helper", "node", "owner", "scope")

    def __init__(self, node: FunctionNode, scope: Frame, defaults: Keywords) -> None:
        self.slots, self.node, self.scope, self.defaults = {}, node, scope, defaults
        self.owner: Class | None = None
        self.decorators: list[Value] = []
        self.helper: str | None = None

    @property
    def nodes(self) -> list[ast.AST]:
        """All of its syntax, but for operators and contexts."""
        return self.scope.source.nodes_in(self.node)


@final
class Bound(Value):
    """A method with its receiver, or a `functools.partial`."""

    __slots__ = ("args", "callee", "kwargs")

    def __init__(self, callee: Value, args: Arguments, kwargs: Keywords | None = None) -> None:
        self.slots, self.callee, self.args, self.kwargs = {}, callee, args, kwargs or {}


@final
class Class(Value):
    """`lineage` is the class and its project ancestors; `base` the nearest library ancestor, or ''."""

    __slots__ = ("base", "fields", "is_own_data", "is_tuple", "lineage", "meta", "node", "source", "wrapper_base")

    def __init__(self, node: ast.ClassDef, source: Source) -> None:
        self.slots, self.node, self.source = {}, node, source
        self.lineage = [self]
        self.base = ""
        self.wrapper_base: ast.expr | None = None  # where its own definition names a wrapper's class
        self.meta: Class | None = None  # a metaclass of the project's
        self.fields: list[str] = []
        self.is_tuple = False
        self.is_own_data = False  # an instance stands for its `.data` too

    def member(self, name: str) -> Value | None:
        for cls in self.lineage:
            if name in cls.slots:
                return cls.slots[name]
        return None


@final
@dataclass(eq=False, slots=True)
class Guard:
    """Code runs only if `test` is `taken`. `dormant`: not under torchrun, or not with its imports in place.

    `node` is an `If`, `IfExp`, `BoolOp`, `ExceptHandler` or the like. `early`: its other arm left the block.
    """

    node: ast.AST
    test: Value
    taken: bool
    place: Place
    dormant: bool = False
    decided: bool = False  # the other arm is dormant
    early: bool = False
    as_before: bool = False  # options decide it, and did so alike for the DataParallel run


@final
@dataclass(eq=False, slots=True)
class Loop:
    """`over` is the iterable of a `for`, or the test of a `while`. The body is followed once."""

    node: ast.AST
    place: Place
    start: int
    over: Value | None = None
    element: Value | None = None
    end: int = 0


@dataclass(eq=False, slots=True)
class Within:
    """Inside a `with`, a library decorator, a `try` (no `value`), or the call of a module (`value` is that call)."""

    node: ast.AST
    value: Value | None
    place: Place


@dataclass(eq=False, slots=True)
class Context:
    """All that is around a place, outermost first, and the same sorted by kind."""

    entries: tuple[Guard | Loop | Within, ...] = ()
    guards: tuple[Guard, ...] = ()
    loops: tuple[Loop, ...] = ()
    blocks: tuple[Within, ...] = ()  # all but the calls of modules
    module_calls: tuple[Op, ...] = ()
    wrapper_call: Op | None = None  # the outermost
    without_grad: bool = False

    def plus(self, *entries: Guard | Loop | Within) -> Context:
        guards, loops, blocks, calls = self.guards, self.loops, self.blocks, self.module_calls
        wrapper_call, without_grad = self.wrapper_call, self.without_grad
        for entry in entries:
            if type(entry) is Guard:
                guards += (entry,)
            elif type(entry) is Loop:
                loops += (entry,)
            elif type(call := entry.value) is Op and call.name == "call":
                calls += (call,)
                wrapper_call = wrapper_call or (call if is_wrapper(call.args[0]) else None)
            else:
                blocks += (entry,)
                without_grad = _is_without_grad(entry.value, without_grad)
        return Context(self.entries + entries, guards, loops, blocks, calls, wrapper_call, without_grad)


@dataclass(eq=False, slots=True)
class Place:
    """One run of one statement, known by its `time`.

    `context` is everything around it, through all calls, outermost first. Parts of one statement that
    have more around them, like the arms of a conditional expression, get places with the same `time`.
    """

    statement: ast.stmt
    frame: Frame
    context: Context
    time: int
    dormant: bool = False

    @property
    def source(self) -> Source:
        return self.frame.source

    def stack(self) -> list[Place]:
        """The statements that are running, from the entry script down to this one."""
        places = [self]
        while (caller := places[-1].frame.caller) is not None:
            places.append(caller)
        return places[::-1]

    @property
    def guards(self) -> tuple[Guard, ...]:
        return self.context.guards

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.context.loops

    def is_within(self, op: Value) -> bool:
        """Whether this runs in the `with` block of a manager, or in code that a library call runs."""
        return any(block.value is op for block in self.context.blocks)

    def __repr__(self) -> str:
        return f"{self.source.path}:{self.statement.lineno}"


class Write(NamedTuple):
    """A slot changes. `node` is None where branches or loops merge, and the program assigns nothing."""

    owner: Value
    key: Hashable
    new: Value | None
    time: int
    place: Place
    node: ast.AST | None
    old: Value | None


_COMPOUND = frozenset({Choice, Object})


def options(value: Value | None) -> list[Value]:
    """Everything that `value` can be, with no `Choice` left. The list is not the caller's to change."""
    if type(value) is not Choice:
        return [] if value is None else [value]
    if value.settled is not None:
        return value.settled
    if value.provisional and _are_unchanged(value.provisional[1]):
        return value.provisional[0]
    seen: set[Value] = {value}
    leaves, pending, growing = [], value.options[::-1], {value: len(value.options)} if value.is_open else {}
    while pending:
        current = pending.pop()
        if current in seen:
            continue
        seen.add(current)
        if type(current) is not Choice:
            leaves.append(current)
        elif current.provisional and _are_unchanged(current.provisional[1]):
            growing |= current.provisional[1]
            pending += current.provisional[0][::-1]
        else:
            if current.is_open:
                growing[current] = len(current.options)
            pending += (current.settled or current.options)[::-1]
    value.settled, value.provisional = (None, (leaves, growing)) if growing else (leaves, None)
    return leaves


def _are_unchanged(sizes: dict[Choice, int]) -> bool:
    for choice, size in sizes.items():  # noqa: SIM110 (a generator takes twice as long)
        if not choice.is_open or len(choice.options) != size:
            return False
    return True


def constant(value: Value | None) -> Const | None:
    """The one constant that `value` is on every path."""
    if type(value) is not Choice:
        return value if type(value) is Const else None
    leaves = options(value)
    if not leaves or type(first := leaves[0]) is not Const or value.settled is None:
        return None
    return first if all(type(each) is Const and each.value == first.value for each in leaves) else None


def may_be_on(flag: Value | None) -> bool:
    """Whether an argument is given, and is not known to be false."""
    return flag is not None and bool(getattr(constant(flag), "value", True))


def is_unsettled(value: Value) -> bool:
    return type(value) is Choice and bool(options(value)) and value.settled is None


def inputs(value: Value) -> Iterable[Value]:
    """The values that this one holds or is computed from."""
    if type(value) is Op:
        return (*value.args, *value.kwargs.values()) if value.kwargs else value.args
    if type(value) is Choice:
        return value.options
    if type(value) is Object and value.cls is None:
        return value.contents()
    return ()


def origins(*values: Value, stop: Any = None, ends: Container[str] = ()) -> Iterator[Value]:
    """`values` and all that flows into them, not looking behind ops named in `ends`, or those that pass `stop`."""
    seen, pending, searches = set(values), list(values), begin_search()
    try:
        while pending:
            current = pending.pop()
            yield current
            if type(current) is Const or (stop and stop(current)) or (type(current) is Op and current.name in ends):
                continue
            for each in current.args if type(current) is Op and not current.kwargs else inputs(current):
                if each not in seen:
                    seen.add(each)
                    pending.append(each)
    finally:
        searches.values_seen += len(seen)


def all_origins(values: Iterable[Value], ends: Container[str] = (), last: Container[Value] = ()) -> set[Value]:
    """Like `origins`, in no order and twice as fast. It does not look behind the values in `last` either."""
    found: set[Value] = set()
    pending = list(values)
    for value in pending:
        if value not in found:
            found.add(value)
            if type(value) is Op:
                if value.name not in ends and value not in last:
                    pending += inputs(value) if value.kwargs else value.args
            elif type(value) is not Const and value not in last:
                pending += inputs(value)
    begin_search().values_seen += len(found)
    return found


def reached(values: Iterable[Value], following: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`values`, and all that `following` leads to from them."""
    seen = dict.fromkeys(values)
    found = list(seen)
    for value in found:
        for each in following(value):
            if each not in seen:
                seen[each] = None
                found.append(each)
    begin_search().values_seen += len(found)
    return found


def fed_by(
    is_source: Callable[[Value], bool], values: Iterable[Value], behind: Callable[[Value], Iterable[Value]] = inputs
) -> set[Value]:
    """Those of `values`, and of all that is behind them, that lead to a source. One search serves them all."""
    users: dict[Value, list[Value]] = {each: [] for each in reached(values, behind)}
    for user in users:
        for each in behind(user):
            users[each].append(user)
    return set(reached(filter(is_source, users), users.__getitem__))


def operands(op: Op, depth: int = 0) -> Sequence[Value]:
    """All that an op's arguments can be, and what the lists and dicts among them hold, down to `depth`."""
    given = (*op.args, *op.kwargs.values()) if op.kwargs else op.args
    return given if _COMPOUND.isdisjoint(map(type, given)) else members(given, depth)


def members(values: Iterable[Value], depth: int) -> list[Value]:
    found: list[Value] = []
    for value in values:
        found += options(value)
    for each in found.copy() if depth else ():
        if type(each) is Object and each.kind in ("list", "tuple", "dict", "iterator"):
            found += members(each.contents(), depth - 1)
    return found


class Sources:
    """Finds which of some ops flow into each of many values, without searching any fruitless part twice.

    `wanted` may shrink between searches.
    """

    def __init__(self, wanted: set[Op], ends: Container[str]) -> None:
        self.wanted, self._ends = wanted, ends
        self._fruitless: set[Value] = set()

    def behind(self, value: Value) -> list[Op]:
        if not self.wanted:
            return []
        seen = all_origins([value], self._ends, self._fruitless)
        found = self.wanted & seen
        if not found:
            self._fruitless |= seen
        return sorted(found, key=lambda op: op.time)


def is_op(value: Value | None, *names: str) -> bool:
    return type(value) is Op and value.name in names


def as_number(value: Value) -> Value:
    """The `x` of `int(x)` or `float(x)`."""
    while type(value) is Op and value.name in ("builtins.int", "builtins.float") and value.args:
        value = value.args[0]
    return value


def root_of(value: Value) -> Value:
    """The `model` of `model.layers[0].weight`."""
    while type(value) is Op and value.name in ("attr", "item"):
        value = value.args[0]
    return value


def slot_name(key: Hashable) -> Hashable:
    """The `lr` of the slot for `options.lr`, and of that for `options["lr"]`."""
    return key[1] if type(key) is tuple else key


def is_computed_key(key: Hashable) -> bool:
    """Whether a slot holds what `setattr` stored under a name that only a run knows."""
    return type(key) is str and key[:1] == "<" and key[1:-1].isdigit()


def key_of(op: Op) -> Any:
    """The constant name or key that an `attr` or `item` reads, or None."""
    key = op.args[1] if op.name in ("attr", "item") else None
    return key.value if type(key) is Const else None


def is_wrapper(value: Value) -> bool:
    return type(value) is Object and (value.kind in WRAPPERS or value.kind == FUNCTIONAL_PARALLEL)


def _is_without_grad(manager: Value | None, was: bool) -> bool:
    name = manager.name if isinstance(manager, (Op, Lib)) else ""
    if type(manager) is Op and name.endswith("set_grad_enabled"):
        return not may_be_on(manager.argument(0, "mode"))
    if name == "torch.inference_mode":
        mode = manager.argument(0, "mode") if type(manager) is Op else None
        return mode is None or bool(getattr(constant(mode), "value", False))
    return name == "torch.no_grad" or (was and name != "torch.enable_grad")


def without_grad(place: Place) -> bool:
    return place.context.without_grad


def is_attempted(place: Place, since: int) -> bool:
    """Whether it is in the body of a `try` with handlers, that began after some time."""
    return any(getattr(each.node, "handlers", None) and each.place.time > since for each in place.context.blocks)
