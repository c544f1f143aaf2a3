"""The library calls that hand values on."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from codemods.index.containers import Containers
from codemods.index.expectations import asked_for_container, contradicts
from codemods.index.keywords import by_position
from codemods.index.memory import NONE
from codemods.index.names import (
    FUNCTIONAL_PARALLEL,
    HOLDS_LAYERS,
    INIT_GROUP,
    LOADER,
    MODULE_DICTS,
    MODULE_LISTS,
    SAME_VALUE_FUNCTIONS,
    WRAPPERS,
)
from codemods.index.objects import MAPPINGS, SETTER, has_identity, is_loader
from codemods.index.syntax import argument_node
from codemods.index.values import (
    Arguments,
    Bound,
    Class,
    Const,
    Function,
    Keywords,
    Lib,
    Object,
    Op,
    Value,
    Within,
    is_unsettled,
    options,
    slot_name,
)

_NEED_AN_ARGUMENT = frozenset({"builtins.len", "builtins.getattr", "copy.deepcopy"})
_HOLDERS = WRAPPERS | HOLDS_LAYERS
_Meaning: TypeAlias = Callable[[Any, Op], Value | None]  # None if the call's own op is its result
MEANINGS: dict[str, _Meaning] = {}


def means(*names: str) -> Callable[[_Meaning], _Meaning]:
    def register(method: _Meaning) -> _Meaning:
        MEANINGS.update(dict.fromkeys(names, method))
        return method

    return register


@dataclass(eq=False, slots=True, kw_only=True)
class Builtins(Containers):
    has_group: bool = False
    last_patch: int = 0  # of a model, by apex
    leaves: set[Value] = field(default_factory=set)  # parts of a nested container that are taken to hold no others

    def call_library(self, name: str, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if name in _HOLDERS:
            made = self.container(name, (), node)
            self.trace.objects.append(made)
            self.initialise(made, args, kwargs, node)
            return made
        if kwargs:
            args, kwargs = by_position(name, args, kwargs)
        op = self.op(name if args or name not in _NEED_AN_ARGUMENT else "unknown", args, node, kwargs)
        if op.name not in MEANINGS:
            self.note_filling(op)
            return op
        op.result = MEANINGS[name](self, op)
        return op.result or op

    def initialise(self, made: Object, args: Arguments, kwargs: Keywords, node: ast.AST) -> None:
        """Run the constructor of the library class that `made` is, or derives from."""
        made.init = self.op(made.kind or "builtins.object", args, node, kwargs)
        made.init.result = made
        self.last_wrap = self.time if made.kind in WRAPPERS else self.last_wrap
        first = made.init.argument(0, "module")
        self.override_by_keywords(made, kwargs, node)
        if made.kind in WRAPPERS and first is not None:
            if type(first) is Object and first.kind in WRAPPERS and contradicts(first.place, self.facts):
                first = first.slots.get("module", first)  # that wrap was skipped on the way here
            self.write(made, "module", first, node)
        elif made.kind == LOADER:
            for name, given in _loader_settings(made.init):
                self.write(made, name, given, node)
            self._follow_collate(made.init)
        elif type(first) is Object and first.kind == "dict":
            made.items = first.contents()
            made.slots.update({key if made.kind in MAPPINGS else slot_name(key): v for key, v in first.slots.items()})
        elif made.kind == "torch.nn.Sequential":
            made.items = list(args)
        elif (made.kind in MODULE_LISTS or made.kind == "list") and first is not None:
            made.items, made.exact = self.elements(first, node)
        elif made.kind in MODULE_DICTS and first is not None:
            self.update(made, [first], {}, node)

    def _follow_collate(self, loader: Op) -> None:
        """A collate function sees the whole batch, so what it does decides how a batch can be split."""
        for collate in options(loader.argument(6, "collate_fn")):
            if isinstance(collate, (Function, Bound, Object)):
                with self.inside(Within(loader.node, loader, self.place)):
                    self.call(collate, (self.op("samples", (), loader.node),), {}, loader.node)

    @means(INIT_GROUP, "helper.init_distributed")
    def _start_group(self, op: Op) -> None:
        # Ours may stand in a shared file for another program's sake. Then the entry script has none.
        entry = self.trace.entry
        is_own = op.name == INIT_GROUP or op.place.source is entry or "init_distributed" in entry.mentions
        self.has_group = self.has_group or is_own

    @means("torch.distributed.is_initialized")
    def _ask_for_group(self, op: Op) -> None:
        if not self.trace.is_open:
            self.assumed[op] = self.has_group or op.node in self.assumptions

    @means(*SAME_VALUE_FUNCTIONS)
    def _same(self, op: Op) -> Value | None:
        return op.argument(0)

    @means("typing.cast")
    def _cast(self, op: Op) -> Value | None:
        return op.argument(1, "val")

    @means("apex.amp.initialize")
    def _amp_initialize(self, op: Op) -> Value | None:
        self.last_patch = op.time
        models, optimizers = op.argument(0, "models") or op.kwargs.get("model"), op.argument(1, "optimizers")
        if models is None or optimizers is None or optimizers is NONE:
            return models
        return self.container("tuple", [models, optimizers], op.node)

    @means(LOADER)
    def _loader(self, op: Op) -> None:
        op.slots.update(_loader_settings(op))
        self._follow_collate(op)

    @means("argparse.Namespace", "types.SimpleNamespace")
    def _namespace(self, op: Op) -> None:
        op.slots.update(op.kwargs.items())

    @means("collections.namedtuple")
    def _tuple_class(self, op: Op) -> Value | None:
        fields = op.argument(1, "field_names")
        names = [self.known(each) for each in (fields.items if type(fields) is Object else [fields])]
        if not all(names):
            return None
        cls = Class(ast.ClassDef("namedtuple", [], [], [], [], lineno=1, end_lineno=1), self.place.source)
        cls.fields = " ".join(str(each.value) for each in names if each).replace(",", " ").split()
        cls.is_tuple = True
        return cls

    @means("collections.defaultdict")
    def _defaultdict(self, op: Op) -> Value:
        made = self.container("dict", [], op.node)
        made.items = [self.call(op.args[0], (), {}, op.node)] if op.args else []
        return made

    @means("builtins.dict", "collections.OrderedDict", "easydict.EasyDict", "munch.Munch", "addict.Dict")
    def _dict(self, op: Op) -> Value | None:
        made = self.container("dict", (), op.node)
        self.update(made, op.args, op.kwargs, op.node)
        return made if all(type(each) is Object for each in op.args) else None

    @means("builtins.list", "builtins.tuple")
    def _sequence(self, op: Op) -> Value | None:
        if op.args and not any(type(each) is Object or is_loader(each) for each in options(op.args[0])):
            return None
        items, exact = self._elements_of(op, 0) if op.args else ([], True)
        return self.container(op.name.removeprefix("builtins."), items, op.node, exact)

    def _elements_of(self, op: Op, position: int, keyword: str = "") -> tuple[list[Value], bool]:
        given = op.argument(position, keyword) or NONE
        return self.elements(given, argument_node(op.node, position, keyword) or op.node)

    def _iterator(self, op: Op, items: Arguments, exact: bool = False) -> Object:
        made = self.container("iterator", items, op.node, exact)
        made.init = op
        return made

    @means("builtins.next")
    def _next(self, op: Op) -> Value | None:
        if not op.args:
            return None
        defaults = [each for each in op.args[1:] if type(each) is not Const]
        return self.either([self.next_of(op.args[0], argument_node(op.node, 0) or op.node), *defaults])

    @means("builtins.iter", "builtins.reversed", "itertools.cycle", "itertools.islice")
    @means("tqdm.tqdm", "rich.progress.track", "prefetch_generator.BackgroundGenerator")
    def _same_elements(self, op: Op) -> Value | None:
        if op.argument(0, "iterable") is None:
            return None
        items, exact = self._elements_of(op, 0, "iterable")
        made = self._iterator(op, items, exact and op.name == "tqdm.tqdm")
        for bound in op.args[1:] if op.name == "itertools.islice" else ():
            self.note_lookup(made, bound, op.node)
        return made

    @means("builtins.enumerate")
    def _enumerate(self, op: Op) -> Value | None:
        if op.argument(0, "iterable") is None:
            return None
        items, exact = self._elements_of(op, 0, "iterable")
        exact = exact and len(op.args) == 1 and not op.kwargs
        pairs = [
            self.container("tuple", (Const(at) if exact else self.op("count", (), op.node), item), op.node)
            for at, item in enumerate(items)
        ]
        return self._iterator(op, pairs, exact)

    @means("builtins.zip", "itertools.zip_longest")
    def _zip(self, op: Op) -> Value | None:
        columns = [self._elements_of(op, at) for at in range(len(op.args))]
        if op.name != "builtins.zip" and len({len(items) for items, _ in columns}) > 1:
            columns = [([*items, op.kwargs.get("fillvalue", NONE)], False) for items, _ in columns]
        exact = all(is_exact for _, is_exact in columns)
        rows = zip(*(c for c, _ in columns), strict=False) if exact else [[self.either(c) for c, _ in columns]]
        is_counted = not self.spreads.get(op.node)  # `zip(*samples)` gives an entry for each sample
        tuples = [self.container("tuple", row, op.node, is_counted) for row in rows]
        return self._iterator(op, tuples, exact) if columns else None

    @means("heapq.heappush", "heapq.heappushpop", "bisect.insort")
    def _insert(self, op: Op) -> None:
        for each in options(op.argument(0)):
            if type(each) is Object:
                self.extend(each, self.ranked(op.args[1:2]), exact=False)

    @means("random.shuffle", "numpy.random.shuffle")
    def _shuffle(self, op: Op) -> None:
        for each in options(op.argument(0)):
            if type(each) is Object:
                each.exact = False

    @means("itertools.repeat")
    def _repeat(self, op: Op) -> Value | None:
        return self._iterator(op, op.args[:1]) if op.args else None

    @means("itertools.chain")
    def _chain(self, op: Op) -> Value | None:
        items = [item for at in range(len(op.args)) for item in self._elements_of(op, at)[0]]
        return self._iterator(op, items) if op.args else None

    @means("builtins.len")
    def _len(self, op: Op) -> None:
        if op.args and (method := self.special(op.args[0], "__len__")):
            op.kwargs = {**op.kwargs, "computed": self.call(method, (), {}, op.node)}

    @means("builtins.isinstance")
    def _isinstance(self, op: Op) -> Value | None:
        if asked_for_container(op) in self.leaves:
            return Const(False)
        answers = {_is_instance(each, op.args[1]) for each in options(op.args[0])} if len(op.args) == 2 else set()
        is_decided = len(answers) == 1 and None not in answers and not is_unsettled(op.args[0])
        return Const(answers.pop()) if is_decided else None

    @means("builtins.type")
    def _type(self, op: Op) -> Value | None:
        return op.args[0].cls if len(op.args) == 1 and type(op.args[0]) is Object else None

    @means("functools.partial")
    def _partial(self, op: Op) -> Value | None:
        return Bound(op.args[0], op.args[1:], op.kwargs) if op.args else None

    @means("types.MethodType")
    def _method(self, op: Op) -> Value | None:
        return Bound(op.args[0], op.args[1:]) if len(op.args) == 2 else None

    @means("functools.update_wrapper")
    def _same_function(self, op: Op) -> Value | None:
        return op.args[0] if op.args and has_identity(op.args[0]) else None

    @means(".__get__")
    def _method_of(self, op: Op) -> Value | None:
        return Bound(op.args[0], op.args[1:2]) if type(op.args[0]) is Function and op.args[1:] else None

    @means("builtins.property", "builtins.staticmethod", "builtins.classmethod")
    def _decorate(self, op: Op) -> Value | None:
        if type(plain := op.argument(0, "fget")) is not Function:
            return None
        made = Function(plain.node, plain.scope, plain.defaults)
        made.owner, made.decorators = plain.owner, [*plain.decorators, self.library(op.name)]
        if setter := op.argument(1, "fset"):
            made.slots[SETTER] = setter
        return made

    @means("builtins.list.append", "builtins.list.extend", "builtins.list.insert", "builtins.dict.update")
    def _unbound_method(self, op: Op) -> Value | None:
        owner, name = op.argument(0), op.name.rpartition(".")[2]
        return self.container_method(owner, name, op.args[1:], op.kwargs, op.node) if type(owner) is Object else None

    @means(FUNCTIONAL_PARALLEL)
    def _data_parallel(self, op: Op) -> Value | None:
        if (module := op.argument(0, "module")) is None:
            return None
        wrapper = self.container(op.name, (), op.node)
        wrapper.init, wrapper.slots["module"] = op, module
        self.trace.objects.append(wrapper)
        given = op.argument(1, "inputs") or NONE
        inputs = given.items if type(given) is Object and given.kind == "tuple" else [given]
        return self.call(wrapper, inputs, {}, op.node)


def _loader_settings(init: Op) -> list[tuple[str, Value]]:
    positions = {"dataset": 0, "batch_size": 1, "sampler": 3, "batch_sampler": 4}
    return [(name, given) for name, at in positions.items() if (given := init.argument(at, name))]


def _is_instance(value: Value, asked: Value) -> bool | None:
    """Known only for losses and for the project's own classes. Tests for wrappers are the rules' business."""
    is_loss = type(value) is Op and value.name.startswith("torch.nn.") and value.name.endswith("Loss")
    cls = value.cls if type(value) is Object and value.kind not in WRAPPERS else None
    if type(asked) is Class and asked.base not in WRAPPERS and (cls or is_loss):
        return cls is not None and asked in cls.lineage
    if type(asked) is Lib and asked.name.endswith("Loss") and "._" not in asked.name and (cls or is_loss):
        return asked.name == (cls.base if cls else getattr(value, "name", ""))
    return None
