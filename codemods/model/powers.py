"""How a number grows with the GPUs in a program's DDP branch, and how it did beside DataParallel."""

from __future__ import annotations

from typing import NamedTuple

from codemods.index.expectations import environment_variable
from codemods.index.names import DEVICE_COUNT, DISTRIBUTED_SAMPLER
from codemods.index.trace import Rival
from codemods.index.values import Choice, Op, Value, as_number, constant, is_op, operands, options, origins
from codemods.model.program import Program

PRODUCTS = ("*", ".mul", ".mul_")
QUOTIENTS = ("/", "//", ".div", ".div_")
SUMS = ("+", "-")
_COMBINING = (*PRODUCTS, *QUOTIENTS, *SUMS)
OF_SAME_SIZE = (
    *("builtins.int", "builtins.float", "builtins.max", "builtins.min", "builtins.round", "builtins.sum", "neg"),
    *("math.ceil", "math.floor", "numpy.ceil", "numpy.floor", ".mean", ".sum", ".item"),
)


class Power(NamedTuple):
    """Of the number of GPUs: 1 for a number that doubles with them, -1 for one that halves."""

    now: int = 0
    before: int = 0


def counts_processes(value: Value) -> bool:
    """A setting called `world_size` does not count: torchrun leaves it at its default."""
    value = as_number(value)
    is_asked = is_op(value, "torch.distributed.get_world_size", "helper.get_world_size")
    return is_asked or environment_variable(value) in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Powers:
    def __init__(self, program: Program) -> None:
        self.trace, self._gradient_path = program.trace, program.gradient_path
        tests = (guard.test for wrap in program.data_parallel_wraps for guard in wrap.place.guards)
        switches = (op for op in origins(*tests, ends=("expected",)) if type(op) is Op and op.name == "expected")
        # As `n_gpu` in `if n_gpu > 1`, however it was counted.
        self._known: dict[Value, Power] = {op: Power(0, 1) for op in switches if _is_one(op.args[0])}
        self._known |= dict.fromkeys(_listed_gpus(program), Power(1, 1))

    def drift(self, value: Value, time: int, old: Rival | None = None) -> int:
        """Above 0 if the number that is used at `time` is larger than it was, and below 0 if it is smaller.

        `old` is what a twin of its user was given.
        """
        power = self._of(value, time)
        return power.now - (self._of(old.value, old.time) if old else power).before

    def is_count(self, value: Value) -> bool:
        """Whether it is the number of GPUs or processes in either branch."""
        found = origins(value, stop=lambda each: type(each) is Op and each.name not in OF_SAME_SIZE)
        plain = (each for each in found if type(each) is Op and each.name not in (*OF_SAME_SIZE, *_COMBINING))
        return any(max(self._of(each, each.time)) > 0 for each in plain)

    def _of(self, value: Value, time: int) -> Power:
        if value not in self._known:
            self._known[value] = Power()  # a loop may compute it from itself
            self._known[value] = self._computed(value)
        own, rival = self._known[value], self.trace.rival(value, time)
        return Power(own.now, self._of(rival.value, rival.time).before) if rival else own

    def _computed(self, value: Value) -> Power:
        if type(value) is Choice:
            return _most_telling([self._of(each, value.time + 1) for each in value.options])
        if type(value) is not Op:
            return Power()
        if counts_processes(value):
            return Power(1, 0)
        if value.name == DEVICE_COUNT:
            return Power(1, 1)
        if value.name == "expected":
            return Power(0, self._of(value.args[1], value.time).before)
        if value.name == "builtins.len" and any(is_op(each, DISTRIBUTED_SAMPLER) for each in operands(value)):
            return Power(-1, 0)
        if value.name in (*SUMS, *OF_SAME_SIZE):
            return _most_telling([self._of(each, value.time) for each in value.args])
        if value.name in (*PRODUCTS, *QUOTIENTS) and len(value.args) == 2:
            left, right = (self._of(each, value.time) for each in value.args)
            sign = 1 if value.name in PRODUCTS else -1
            if sign < 0 and right.now and value not in self._gradient_path and self._is_added_up(value.args[0]):
                return left  # a mean over the ranks, which a gradient would not be
            return Power(left.now + sign * right.now, left.before + sign * right.before)
        return Power()

    def _is_added_up(self, value: Value) -> bool:
        sent = {each for op in self.trace.named("torch.distributed.all_reduce") for each in options(op.argument(0))}
        return not sent.isdisjoint(origins(value, stop=lambda each: type(each) is Op and each.name not in OF_SAME_SIZE))


def _listed_gpus(program: Program) -> list[Value]:
    """The length of DataParallel's `device_ids`, or the `n` of its `range(n)`. As many ranks take over."""
    given = (each for wrap in program.data_parallel_wraps for each in options(wrap.init.argument(1, "device_ids")))
    lists = {*origins(*given, stop=lambda each: not is_op(each, "builtins.list"))}
    ranges = (each for each in lists if type(each) is Op and each.name == "builtins.range" and len(each.args) == 1)
    lengths = [op for op in program.trace.named("builtins.len", dormant=True) if lists and lists & {*op.args}]
    return [*lengths, *(each.args[0] for each in ranges if type(each.args[0]) is Op)]


def _most_telling(powers: list[Power]) -> Power:
    return max(powers, key=lambda each: (each.now != each.before, any(each)), default=Power())


def _is_one(value: Value) -> bool:
    known = constant(value)
    return known is not None and type(known.value) is int and known.value == 1
