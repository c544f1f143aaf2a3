"""The library calls that call the project back."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.builtins import means
from codemods.index.kept import Kept
from codemods.index.memory import NO_KEYWORDS, NONE
from codemods.index.names import POOL_MAPS, SPAWNS, WORKERS
from codemods.index.syntax import argument_node
from codemods.index.values import (
    Arguments,
    Bound,
    Class,
    Function,
    Keywords,
    Loop,
    Object,
    Op,
    Value,
    Within,
    members,
    options,
)

_BY_FUNCTION = ("torch.optim.lr_scheduler.LambdaLR", "torch.optim.lr_scheduler.MultiplicativeLR")


@dataclass(eq=False, slots=True, kw_only=True)
class Callbacks(Kept):
    @means("builtins.map")
    def _map(self, op: Op) -> Value | None:
        columns = [self._elements_of(op, at) for at in range(1, len(op.args))]
        if not columns:
            return None
        exact, node = all(is_exact for _, is_exact in columns), _callback_node(op, 0)
        is_listed = exact or len(columns) == 1
        rows = (
            zip(*(each for each, _ in columns), strict=False) if is_listed else [[self.either(c) for c, _ in columns]]
        )
        results: list[Value] = []

        def run() -> None:
            results.extend(self.call(op.args[0], row, {}, node) for row in rows)

        if exact or not isinstance(op.args[0], (Function, Bound)):
            run()
        else:
            loop = Loop(op.node, self.place, op.time, op.args[1], self.either(columns[0][0]))
            self.repeat(loop, self.scope, (), run)
        return self._iterator(op, results, exact)

    @means("builtins.filter", "builtins.max", "builtins.min")
    def _choose(self, op: Op) -> Value | None:
        """In a loop, the function may look at the samples."""
        position, given = (0, op.argument(1)) if op.name == "builtins.filter" else (None, op.argument(0))
        if self._loops and given and type(op.argument(position, "key")) is Function:
            item = self.element(given, op.node) if type(given) is Object else self.op("unknown", (given,), op.node)
            op.kwargs = {**op.kwargs, "computed": self._call_back(op, position, "key", [item])}
        if op.name != "builtins.filter":
            return self.pick_one(op)
        self.hold_elements(op)
        return None

    @means("builtins.sorted", ".sort")
    def _sort(self, op: Op) -> Value | None:
        """The key may draw random numbers, or look at the samples."""
        result = None if op.name == ".sort" else self._same_elements(op)
        if type(result) is Object and Object in map(type, options(op.argument(0))):
            result.items = self.ranked(result.items)
        if op.args and type(op.kwargs.get("key")) is Function:
            order = self._call_back(op, None, "key", [self.op("unknown", [result or op.args[0]], op.node)])
            op.kwargs = {**op.kwargs, "computed": order}
        return result

    @means("torch.utils.checkpoint.checkpoint")
    def _checkpoint(self, op: Op) -> Value | None:
        return self._call_back(op, 0, "", op.args[1:]) if op.args else None

    @means("torch.utils.checkpoint.checkpoint_sequential")
    def _checkpoint_layers(self, op: Op) -> Value | None:
        layers, result = op.argument(0, "functions"), op.argument(2, "input")
        if type(layers) is not Object or result is None:
            return None
        with self.inside(Within(op.node, op, self.place)):
            for layer in self.walk(layers, op.node):
                result = self.call(layer, (result,), {}, self.place.statement)
        return result

    @means("functools.reduce")
    def _reduce(self, op: Op) -> None:
        """Followed for what the function does, as where it runs a list of layers."""
        if self.context.module_calls and type(op.argument(0)) is Function and type(op.argument(1)) is Object:
            self._call_back(op, 0, "", [self.op("unknown", op.args[1:], op.node), self.element(op.args[1], op.node)])

    @means("dataclasses.field")
    def _field(self, op: Op) -> Value | None:
        """Its default may be drawn, or read off the clock."""
        factory = op.kwargs.get("default_factory")
        if type(factory) not in (Function, Class) and getattr(factory, "name", "builtins.").startswith("builtins."):
            return None
        op.kwargs = {**op.kwargs, "computed": (made := self._call_back(op, None, "default_factory", ()))}
        return self.either([op, made]) if type(made) is Object and made.cls else None

    @means("retry.retry_call", "retry.api.retry_call")
    def _retry(self, op: Op) -> Value | None:
        return self._call_back(op, 0, "", ()) if len(op.args) == 1 and "fargs" not in op.kwargs else None

    @means("absl.app.run", "fire.Fire", "typer.run", "tyro.cli", "plac.call", "defopt.run", "clize.run")
    @means("argh.dispatch_command", "jsonargparse.CLI")
    def _run_main(self, op: Op) -> Value | None:
        if not isinstance(main := op.argument(0), (Function, Class)):
            return None
        return self.call(main, (), {"**": self.op("unknown", (), op.node)}, _callback_node(op, 0))

    @means(*SPAWNS)
    def _spawn(self, op: Op) -> None:
        self._run_in_process(op, 0, "fn", op)  # the op stands for the rank

    @means(*WORKERS)
    def _process(self, op: Op) -> None:
        self._run_in_process(op, None, "target")

    def _run_in_process(self, op: Op, position: int | None, keyword: str, *first: Value) -> None:
        passed, named = op.argument(1, "args"), op.kwargs.get("kwargs")
        kwargs = {str(key): value for key, value in self.entries(named)} if type(named) is Object else {}
        self._call_back(op, position, keyword, [*first, *(passed.items if type(passed) is Object else ())], kwargs)

    def _call_back(
        self, op: Op, position: int | None, keyword: str, args: Arguments, kwargs: Keywords = NO_KEYWORDS
    ) -> Value:
        with self.inside(Within(op.node, op, self.place)):
            callee = op.argument(position, keyword)
            return self.call(callee, args, kwargs, _callback_node(op, position, keyword)) if callee else NONE

    @means("torch.load")
    def _load_saved(self, op: Op) -> None:
        if type(op.argument(1, "map_location")) is Function:
            self._call_back(op, 1, "map_location", [self.op("unknown", (), op.node)] * 2)

    @means(".register_hook")
    def _register_hook(self, op: Op) -> None:
        gradient = self.op("gradient", (), op.node)
        self.op("hook", (gradient, self._call_back(op, 1, "hook", [gradient])), op.node)

    @means(".register_backward_hook", ".register_full_backward_hook", ".register_full_backward_pre_hook")
    def _register_module_hook(self, op: Op) -> None:
        gradients = self.op("gradient", (), op.node)
        given = [gradients] if op.name.endswith("pre_hook") else [gradients, gradients]
        self.op("hook", (gradients, self._call_back(op, 1, "hook", [op.args[0], *given])), op.node)

    @means(*_BY_FUNCTION, ".step")
    def _ask_for_rate(self, op: Op) -> None:
        for scheduler in options(op.args[0]) if op.name == ".step" else [op]:
            if type(scheduler) is Op and scheduler.name in _BY_FUNCTION:
                given = members(options(scheduler.argument(1, "lr_lambda")), depth=1)
                functions = [each for each in given if isinstance(each, (Function, Bound))]
                self._rate(op, functions, self.op("unknown", (), op.node))
            elif method := self.special(scheduler, "get_lr"):
                self._rate(op, [method])

    def _rate(self, op: Op, functions: Arguments, *epoch: Value) -> None:
        for function in functions:
            with self.inside(Within(op.node, op, self.place)):
                self.op("rate", (op, self.call(function, epoch, {}, op.place.statement)), op.node)

    @means(".submit")
    def _submit(self, op: Op) -> None:
        if _is_pool(op.args[0]):
            self._call_back(op, 1, "fn", op.args[2:])

    @means(*POOL_MAPS)
    def _map_in_pool(self, op: Op) -> None:
        if _is_pool(op.args[0]) and len(op.args) > 2:
            self._call_back(op, 1, "", [self.op("unknown", (each,), op.node) for each in op.args[2:]])

    @means("atexit.register", "signal.signal")
    def _register_handler(self, op: Op) -> None:
        """It may run at any later time, or never."""
        is_signal = op.name == "signal.signal"
        happens = self.op("signalled" if is_signal else "unknown", (), op.node)
        args = [happens] * 2 if is_signal else op.args[1:]
        self.branch(op.node, happens, lambda _: self._call_back(op, int(is_signal), "", args), (True, False))


def _is_pool(value: Value) -> bool:
    return type(value) is Op and value.name.endswith(("PoolExecutor", ".Pool", ".ThreadPool"))


def _callback_node(op: Op, position: int | None, keyword: str = "") -> ast.AST:
    """No call is written for a function that is handed on, and no rule may take another call for it."""
    written = argument_node(op.node, None if position is None else position - op.name.startswith("."), keyword)
    return written if isinstance(written, (ast.Name, ast.Attribute)) else op.place.statement
