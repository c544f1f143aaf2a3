"""Where a script calculates with the number of GPUs. The number of processes need not be that of the visible GPUs."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.index.names import DEVICE_COUNT
from codemods.index.values import Const, Op, Value, all_origins, is_op, options, origins
from codemods.model.data import Data
from codemods.model.facts import Loader
from codemods.model.program import Program
from codemods.model.shares import operand_node

_KEEPS = ("builtins.max", "builtins.int", "builtins.float", "builtins.len", "expected")
_LISTS = ("builtins.list", "builtins.range")
_CALCULATES = (
    *("*", "/", "//", "**", "math.sqrt", "math.log2", "numpy.sqrt", ".div", ".div_", ".mul", ".mul_"),
    *(".repeat", ".expand", ".view", ".reshape", ".chunk", "torch.ones", "torch.zeros"),
)


def counts_that_train(program: Program) -> Iterator[tuple[Op, ast.expr]]:
    """All but those that only size an evaluation batch or the workers, which belong to one machine."""
    if not program.trace.named(DEVICE_COUNT):
        return
    training = program.derive(Data).training_loaders
    rates = [rate for optimizer in program.optimizers if (rate := optimizer.init.argument(1, "lr"))]
    settings = all_origins([*_arguments(training, "batch_size"), *rates])
    aside = all_origins(each for name in ("batch_size", "num_workers") for each in _arguments(program.loaders, name))
    for op in program.trace.named(*_CALCULATES):
        is_setting = op in settings
        for position, operand in enumerate(op.args) if is_setting or op not in aside else ():
            if _is_count(operand, or_chosen=is_setting and op.name == "*") and (written := operand_node(op, position)):
                yield op, written
    for loader in training:
        if any(map(_is_count, _arguments([loader], "batch_size"))) and (written := loader.written("batch_size")):
            yield loader.init, written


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
