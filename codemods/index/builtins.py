"""The library calls that hand values on, or call the project back."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cache

from codemods.index.expectations import contradicts
from codemods.index.memory import NONE
from codemods.index.names import (
    APEX_DDP,
    FUNCTIONAL_PARALLEL,
    INIT_GROUP,
    LOADER,
    MODULE_DICTS,
    MODULE_LISTS,
    SAME_VALUE_FUNCTIONS,
    WRAPPERS,
)
from codemods.index.objects import MAPPINGS, SEQUENCES, Objects, is_loader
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
)

_DICTS = ("builtins.dict", "collections.OrderedDict", "easydict.EasyDict", "munch.Munch", "addict.Dict")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_COPIES = ("builtins.list", "builtins.tuple")
_ITERATORS = (
    *("builtins.iter", "builtins.reversed", "builtins.sorted", "tqdm.tqdm", "itertools.cycle", "itertools.islice"),
    *("rich.progress.track", "prefetch_generator.BackgroundGenerator"),
)
_CALL_FIRST = ("torch.utils.checkpoint.checkpoint",)
_RUN_MAIN = ("absl.app.run", "fire.Fire", "typer.run")
_SPAWN = ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes")
_PROCESSES = ("multiprocessing.Process", "torch.multiprocessing.Process", "threading.Thread")


@cache
def _is_mathematics(name: str) -> bool:
    package = name.rpartition(".")[0]
    return package in ("torch", "torch.nn", "torch.nn.functional", "numpy", "math") and name not in SAME_VALUE_FUNCTIONS


@dataclass(eq=False, slots=True, kw_only=True)
class Builtins(Objects):
    has_group: bool = False

    def call_library(self, name: str, args: Arguments, kwargs: Keywords, node: ast.AST) -> Value:
        if name in WRAPPERS or name in MODULE_LISTS or name in MODULE_DICTS:
            made = self.container(name, (), node)
            self.trace.objects.append(made)
            self.initialise(made, args, kwargs, node)
            return made
        op = self.op(name, args, node, kwargs)
        if _is_mathematics(name):
            return op
        if name == INIT_GROUP or (name == "helper.init_distributed" and self.place.source is self.trace.entry):
            self.has_group = True
        elif name == "torch.distributed.is_initialized" and not self.trace.is_open:
            self.assumed[op] = self.has_group
        op.result = self._containers(op) or self._iterators(op) or self._reflection(op) or self._callbacks(op)
        return op.result or op

    def initialise(self, made: Object, args: Arguments, kwargs: Keywords, node: ast.AST) -> None:
        """Run the constructor of the library class that `made` is, or derives from."""
        made.init = self.op(made.kind, args, node, kwargs)
        made.init.result = made
        self.last_wrap = self.time if made.kind in WRAPPERS else self.last_wrap
        first = made.init.argument(0, "module")
        if made.kind in WRAPPERS and first is not None:
            if isinstance(first, Object) and first.kind in WRAPPERS and contradicts(first.place, self.facts):
                first = first.slots.get("module", first)  # that wrap was skipped on the way here
            self.write(made, "module", first, node)
        elif made.kind == LOADER:
            for position, name in enumerate(("dataset", "batch_size", "", "sampler", "batch_sampler")):
                if name and (given := made.init.argument(position, name)) is not None:
                    self.write(made, name, given, node)
            self._follow_collate(made.init)
        elif isinstance(first, Object) and first.kind == "dict":
            made.items = first.contents()
            made.slots.update(first.slots if made.kind in MAPPINGS else {})
        elif made.kind == "torch.nn.Sequential":
            made.items = list(args)
        elif made.kind in MODULE_LISTS and first is not None:
            made.items, made.exact = self.elements(first, node)

    def _written(self, op: Op, position: int) -> ast.AST:
        return argument_node(op.node, position) or op.node

    def _containers(self, op: Op) -> Value | None:
        name, args = op.name, op.args
        if name in SAME_VALUE_FUNCTIONS and args:
            return args[0]
        if name == "apex.amp.initialize" and (models := op.argument(0, "models") or op.kwargs.get("model")):
            optimizers = op.argument(1, "optimizers")
            return (
                models if optimizers in (None, NONE) else self.container("tuple", [models, optimizers or NONE], op.node)
            )
        if name in _NAMESPACES:
            op.slots.update(op.kwargs.items())
        elif name == "collections.defaultdict":
            made = self.container("dict", [], op.node)
            made.items = [self.call(args[0], (), {}, op.node)] if args else []
            return made
        elif name in _DICTS:
            made = self.container("dict", (), op.node)
            self.update(made, args, op.kwargs, op.node)
            return made if all(isinstance(each, Object) for each in args) else None
        elif name in _COPIES and (not args or any(isinstance(o, Object) or is_loader(o) for o in options(args[0]))):
            items, exact = self.elements(args[0], self._written(op, 0)) if args else ([], True)
            return self.container(name.removeprefix("builtins."), items, op.node, exact)
        elif name == "copy.deepcopy" and args and isinstance(args[0], Object) and args[0].kind == "dict":
            return args[0]
        elif name == LOADER:
            for position, attribute in ((0, "dataset"), (1, "batch_size"), (3, "sampler"), (4, "batch_sampler")):
                if (given := op.argument(position, attribute)) is not None:
                    op.slots[attribute] = given
            self._follow_collate(op)
        return None

    def _follow_collate(self, loader: Op) -> None:
        """A collate function sees the whole batch, so what it does decides how a batch can be split."""
        for collate in options(loader.argument(6, "collate_fn")):
            if isinstance(collate, (Function, Bound, Object)):
                with self.inside(Within(loader.node, loader, self.place)):
                    self.call(collate, (self.op("samples", (), loader.node),), {}, loader.node)

    def update(self, target: Object, args: Arguments, kwargs: Keywords, node: ast.AST) -> None:
        for given in (each for argument in args for each in options(argument)):
            if isinstance(given, Object) and given.kind == "dict":
                for key, value in list(given.slots.items()):
                    self.write(target, key, value, node)
                self.add_items(target, given.items)
            else:
                for pair in self.elements(given, node)[0]:
                    self.store_item(target, *self.unpack(pair, 2, node), node)  # type: ignore[call-arg, arg-type]
        for name, value in kwargs.items():
            self.write(target, ("[]", name), value, node)
            if written := argument_node(node, None, name):
                target.written.append((value, written))

    def _iterators(self, op: Op) -> Value | None:
        name, node = op.name, op.node
        first = op.argument(0, "iterable")
        if first is None:
            return None
        if name == "builtins.next":
            return self.next_of(first, self._written(op, 0))
        if name in _ITERATORS:
            items, exact = self.elements(first, argument_node(node, 0, "iterable") or node)
            made = self.container("iterator", items, node, exact and name == "tqdm.tqdm")
        elif name == "builtins.enumerate":
            items, exact = self.elements(first, self._written(op, 0))
            exact = exact and len(op.args) == 1 and not op.kwargs
            counts = [Const(n) if exact else self.op("count", (), node) for n in range(len(items))]
            pairs = [self.container("tuple", pair, node) for pair in zip(counts, items, strict=True)]
            made = self.container("iterator", pairs, node, exact)
        elif name in ("builtins.zip", "itertools.zip_longest"):
            columns = [self.elements(each, self._written(op, n)) for n, each in enumerate(op.args)]
            exact = all(is_exact for _, is_exact in columns)
            rows = zip(*(c for c, _ in columns), strict=False) if exact else [[self.either(c) for c, _ in columns]]
            made = self.container("iterator", [self.container("tuple", row, node) for row in rows], node, exact)
        elif name == "itertools.repeat":
            made = self.container("iterator", [first], node, exact=False)
        elif name == "itertools.chain":
            items = [item for n, each in enumerate(op.args) for item in self.elements(each, self._written(op, n))[0]]
            made = self.container("iterator", items, node, exact=False)
        elif name == "builtins.map" and len(op.args) == 2:
            items, exact = self.elements(op.args[1], self._written(op, 1))
            made = self.container("iterator", [self.call(first, (item,), {}, node) for item in items], node, exact)
        else:
            return None
        made.init = op
        return made

    def _reflection(self, op: Op) -> Value | None:
        name, args, node = op.name, op.args, op.node
        if name == "builtins.getattr" and len(args) >= 2:
            known = self.known(args[1])
            if len(args) == 3 and known and isinstance(known.value, str):
                return self.either([self.find(each, known.value, node) or args[2] for each in options(args[0])])
            return self.either([self.member_named(each, args[1], node) for each in options(args[0])])
        if name == "builtins.setattr" and len(args) == 3:
            key = known.value if (known := self.known(args[1])) else f"<{op.time}>"
            for owner in options(args[0]):
                if not isinstance(owner, Const):
                    self.write(owner, key, args[2], node)
            return NONE
        if name == "builtins.len" and args and (method := self.special(args[0], "__len__")):
            op.kwargs["computed"] = self.call(method, (), {}, node)
        if name == "builtins.isinstance" and len(args) == 2:
            answers = {_is_instance(each, args[1]) for each in options(args[0])}
            return Const(answers.pop()) if answers in ({True}, {False}) and not is_unsettled(args[0]) else None
        if name == "importlib.import_module" and args and (known := self.known(args[0])):
            return self.import_module(str(known.value))
        if name == "builtins.type" and len(args) == 1 and isinstance(args[0], Object):
            return args[0].cls
        if name == "functools.partial" and args:
            return Bound(args[0], args[1:], op.kwargs)
        return None

    def _callbacks(self, op: Op) -> Value | None:
        name, args, node = op.name, op.args, op.node
        if name in _CALL_FIRST and args:
            with self.inside(Within(node, op, self.place)):
                return self.call(args[0], args[1:], {}, node)
        if name == FUNCTIONAL_PARALLEL and (module := op.argument(0, "module")):
            wrapper = self.container(name, (), node)
            wrapper.init, wrapper.slots["module"] = op, module
            self.trace.objects.append(wrapper)
            given = op.argument(1, "inputs") or NONE
            is_many = isinstance(given, Object) and given.kind == "tuple"
            return self.call(wrapper, given.items if is_many else (given,), {}, node)  # type: ignore[attr-defined]
        if name in ("retry.retry_call", "retry.api.retry_call") and args and not args[1:] and "fargs" not in op.kwargs:
            return self.call(args[0], (), {}, node)
        if name in _RUN_MAIN and args and isinstance(args[0], (Function, Class)):
            return self.call(args[0], (), {"**": self.op("unknown", (), node)}, node)
        if name in _SPAWN or name in _PROCESSES:
            target = op.argument(0, "fn") if name in _SPAWN else op.kwargs.get("target")
            passed = op.argument(1, "args")
            rest = passed.items if isinstance(passed, Object) else []
            if target is not None:
                with self.inside(Within(node, op, self.place)):
                    self.call(target, [op, *rest] if name in _SPAWN else rest, {}, node)
        return None

    def container_method(
        self, owner: Object, name: str, args: Arguments, kwargs: Keywords, node: ast.AST
    ) -> Value | None:
        if name in ("add_module", "register_buffer", "register_parameter") and len(args) >= 2:
            if owner.kind in SEQUENCES:
                self.extend(owner, args[1:2])
            else:
                self.write(owner, known.value if (known := self.known(args[0])) else f"<{self.time}>", args[1], node)
            return NONE
        if owner.kind in SEQUENCES:
            return self._sequence_method(owner, name, args, node)
        if owner.kind in MAPPINGS:
            return self._mapping_method(owner, name, args, kwargs, node)
        if owner.kind == APEX_DDP and name in ("disable_allreduce", "enable_allreduce"):
            return self.op(f".{name}", (owner,), node)
        return None

    def _sequence_method(self, owner: Object, name: str, args: Arguments, node: ast.AST) -> Value | None:
        if name in ("append", "add", "insert") and args:
            self.extend(owner, args[-1:], exact=name == "append")
            return NONE
        if name == "extend" and args:
            self.extend(owner, *self.elements(args[0], node))
            return NONE
        if name in ("pop", "next", "__next__"):
            self.extend(owner, (), exact=False)
            return self.either(owner.items)
        return owner if name == "copy" else None

    def _mapping_method(
        self, owner: Object, name: str, args: Arguments, kwargs: Keywords, node: ast.AST
    ) -> Value | None:
        if name == "update":
            self.update(owner, args, kwargs, node)
            return NONE
        if name in ("get", "pop", "setdefault") and args:
            known = self.known(args[0])
            if known is not None and ("[]", known.value) in owner.slots:
                return self.read(owner, ("[]", known.value))
            if name == "setdefault" and len(args) == 2:
                self.store_item(owner, args[0], args[1], node)
            return self.either([*(owner.items if known else owner.contents()), args[1] if len(args) > 1 else NONE])
        pairs: list[tuple[Value, Value]] = [(Const(k[1]), v) for k, v in owner.slots.items() if isinstance(k, tuple)]
        pairs += [(self.op("unknown", (), node), value) for value in owner.items]
        if name == "items":
            found: list[Value] = [self.container("tuple", pair, node) for pair in pairs]
        elif name in ("keys", "values"):
            found = [pair[name == "values"] for pair in pairs]
        else:
            return owner if name == "copy" else None
        return self.container("list", found, node, exact=not owner.items)


def _is_instance(value: Value, asked: Value) -> bool | None:
    """Known only for losses and for the project's own classes. Tests for wrappers are the rules' business."""
    is_loss = isinstance(value, Op) and value.name.startswith("torch.nn.") and value.name.endswith("Loss")
    cls = value.cls if isinstance(value, Object) and value.kind not in WRAPPERS else None
    if isinstance(asked, Class) and asked.base not in WRAPPERS and (cls or is_loss):
        return cls is not None and asked in cls.lineage
    if isinstance(asked, Lib) and asked.name.endswith("Loss") and "._" not in asked.name and (cls or is_loss):
        return asked.name == (cls.base if cls else getattr(value, "name", ""))
    return None
