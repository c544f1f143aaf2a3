"""Where a script calculates with the number of GPUs. The number of processes need not be that of the visible GPUs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.index.expectations import COMPARISONS
from codemods.index.names import DEVICE_COUNT, LOADER
from codemods.index.values import Choice, Const, Op, Value, all_origins, constant, is_op, options, origins
from codemods.model.data import Data
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.shares import operand_node

_KEEPS = ("builtins.max", "builtins.int", "builtins.float", "builtins.len", "expected")
_LISTS = ("builtins.list", "builtins.range")
_OF_DATA = ("call", LOADER)
_CALCULATES = (
    *("*", "/", "//", "**", "math.sqrt", "math.log2", "numpy.sqrt", ".div", ".div_", ".mul", ".mul_"),
    *(".repeat", ".expand", ".view", ".reshape", ".chunk", "torch.ones", "torch.zeros"),
)


class GpuCounts:
    def __init__(self, program: Program) -> None:
        self._program, self._training = program, program.derive(Data).training_loaders
        rates = [rate for optimizer in program.optimizers if (rate := optimizer.init.argument(1, "lr"))]
        self._settings = all_origins([*_arguments(self._training, "batch_size"), *rates], ends=_OF_DATA)
        self._losses = all_origins(each.loss for each in program.backwards if each.loss)

    def in_calculations(self) -> Iterator[tuple[Op, ast.expr | None]]:
        """All but those that only size an evaluation batch or the workers, which belong to one machine."""
        loaders = self._program.loaders
        aside = all_origins(each for name in ("batch_size", "num_workers") for each in _arguments(loaders, name))
        ops = {op for op in self._program.trace.named(*_CALCULATES) if op not in aside}
        ops.update(op for op in self._settings if type(op) is Op and op.name not in (*_KEEPS, *_LISTS, *COMPARISONS))
        walked = (each for op in self._losses if type(op) is Op and op.name == "each" for each in options(op.args[0]))
        ops.update(op for op in walked if type(op) is Op and op.name == "builtins.range")
        for op in sorted(ops, key=lambda op: op.time):
            for position, operand in enumerate(op.args):
                or_chosen = op in self._settings and op.name == "*"
                if _is_count(operand, or_chosen):
                    yield op, self._written(op, position, or_chosen)
        for loader in self._training:
            if any(map(_is_count, _arguments([loader], "batch_size"))):
                sizes = _arguments((each for each in loaders if each.init.node is loader.init.node), "batch_size")
                yield loader.init, loader.written("batch_size") if all(map(_is_count, sizes)) else None

    def in_tables(self) -> list[Choice]:
        """Settings that the number picks from a literal."""
        picks = (each for each in self._settings if type(each) is Choice and each.test is None)
        return [each for each in picks if any(map(_is_count, each.conditions))]

    def in_tests(self) -> Iterator[tuple[Op, ast.expr | None]]:
        """Where the test for several GPUs chooses a setting or a loss."""
        choices = (each for each in self._settings | self._losses if type(each) is Choice and not _only_averages(each))
        tests = all_origins((test for each in choices for test in each.conditions), ends=(*_OF_DATA, "output"))
        for op in sorted((op for op in tests if type(op) is Op and op.name in COMPARISONS), key=lambda op: op.time):
            limit = getattr(constant(op.args[-1]), "value", 0)
            if _is_count(op.args[0]) and limit and (op.name, limit) not in ((">=", 1), ("<", 1)):
                yield op, self._written(op, 0)

    def _written(self, op: Op, position: int, or_chosen: bool = False) -> ast.expr | None:
        """None if another run of this code has another number there."""
        programs = (self._program, *self._program.others_at(op.place.statement))
        runs = (run for each in programs for run in each.trace.by_node.get(op.node, ()) if run.name == op.name)
        if not all(_is_count(each, or_chosen) for run in runs for each in run.args[position : position + 1]):
            return None
        return op.node.slice if position and isinstance(op.node, ast.Subscript) else operand_node(op, position)


def _only_averages(choice: Choice) -> bool:
    """`loss.mean()` for several GPUs does nothing to one process's loss."""
    means = {op.args[0] for op in choice.options if type(op) is Op and op.name in (".mean", "torch.mean")}
    return len(choice.options) == 2 and not means.isdisjoint(choice.options)


def _arguments(loaders: Iterable[Loader], name: str) -> list[Value]:
    return [value for loader in loaders if (value := loader.argument(name))]


def _is_count(value: Value, or_chosen: bool = False) -> bool:
    """`or_chosen`: an option may give another number, which then stood for the GPUs too."""
    if any(is_op(each, *_LISTS) for each in options(value)):
        return False
    behind = origins(value, stop=lambda each: type(each) is Op and each.name not in (*_KEEPS, *_LISTS))
    sources = [each for each in behind if type(each) in (Op, Const) and not is_op(each, *_KEEPS, *_LISTS)]
    others = [each for each in sources if not is_op(each, DEVICE_COUNT)]
    return len(others) < len(sources) and (or_chosen or all(map(_is_without_gpus, others)))


def _is_without_gpus(value: Value) -> bool:
    """As in `max(1, count)`, or `count if cuda else 0`."""
    return type(value) is Const and value.value in (0, 1)
