"""The things in a training program that rules talk about."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property

from codemods.index.expectations import implied
from codemods.index.names import DATA_PARALLEL, FUNCTIONAL_PARALLEL
from codemods.index.objects import is_module
from codemods.index.syntax import argument_node
from codemods.index.values import Guard, Object, Op, Place, Value, key_of, options

_LOADER_ARGUMENTS = (
    *("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn", "pin_memory"),
    "drop_last",
)


@dataclass(eq=False, frozen=True)
class Wrap:
    """A module put into `DataParallel` or one of its successors."""

    value: Object
    init: Op  # for a subclass, its call of the base constructor
    module: Value

    @property
    def kind(self) -> str:
        return self.value.kind

    @property
    def is_data_parallel(self) -> bool:
        return self.kind in (DATA_PARALLEL, FUNCTIONAL_PARALLEL)

    @property
    def dim_position(self) -> int:
        return 4 if self.kind == FUNCTIONAL_PARALLEL else 3

    @property
    def node(self) -> ast.AST:
        return self.value.node

    @property
    def place(self) -> Place:
        return self.value.place


@dataclass(eq=False, frozen=True)
class Optimizer:
    """`weights` are those `listed`, or none if no loss seems to depend on any of them."""

    value: Value
    init: Op
    listed: frozenset[Value]
    weights: frozenset[Value]


@dataclass(eq=False, frozen=True)
class Backward:
    """`loss` is as the script computed it. `scaled_by` is the `scale_loss` or `scaler.scale` around it."""

    op: Op
    loss: Value
    scaled_by: Op | None
    path: frozenset[Value]

    @cached_property
    def forwards(self) -> set[Value]:
        """The calls of wrappers that it goes through."""
        return {each.args[1] for each in self.path if type(each) is Op and each.name == "output"}


@dataclass(eq=False, frozen=True)
class Step:
    """`optimizer.step()`, or `scaler.step(optimizer)`. `receiver` is how the optimizer is written there."""

    op: Op
    optimizers: tuple[Optimizer, ...]
    receiver: ast.expr | None
    scaler: Value | None


@dataclass(eq=False, frozen=True)
class Loader:
    value: Value
    init: Op

    def argument(self, name: str) -> Value | None:
        return self.init.argument(self.position(name), name)

    def written(self, name: str) -> ast.expr | None:
        return argument_node(self.init.node, self.position(name), name)

    @staticmethod
    def position(name: str) -> int | None:
        return _LOADER_ARGUMENTS.index(name) if name in _LOADER_ARGUMENTS else None


@dataclass(eq=False, frozen=True)
class Pass:
    """One walk over a loader. `op` stands for each batch, and its node is where the loader is written."""

    op: Op
    loader: Loader
    through: str = ""  # the helper of ours that shards it


def module_calls(place: Place) -> tuple[Op, ...]:
    """The calls of modules that are running at `place`, outermost first."""
    return place.context.module_calls


def wrapper_call(place: Place) -> Op | None:
    """The call of a wrapper that `place` is inside of."""
    return place.context.wrapper_call


def has_own_backward(place: Place) -> bool:
    """Whether it is in the `forward` of an autograd function."""
    calls = (each for each in place.context.blocks if type(each.value) is Op and each.value.name == "autograd")
    return any(each.place.frame is not place.frame for each in calls)


def is_model_result(value: Value) -> bool:
    return type(value) is Op and (value.name == "output" or (value.name == "call" and is_module(value.args[0])))


def asks_if_training(guard: Guard) -> bool:
    known = implied(guard.test, guard.taken).items()
    return any(type(test) is Op and key_of(test) == "training" and taken for test, taken in known)


def may_be(value: Value | None, wanted: Value) -> bool:
    return value is wanted or wanted in options(value)


def is_statement(op: Op) -> bool:
    """Whether the op is all that its statement does, so that its result is thrown away."""
    return isinstance(op.place.statement, ast.Expr) and op.place.statement.value is op.node


def library_name(value: Value) -> str:
    """Of the call that made a value, or of the library class that it derives from."""
    return value.name if isinstance(value, Op) else value.kind if isinstance(value, Object) else ""
