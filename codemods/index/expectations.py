"""What a test comes to: for certain, or once the program runs under torchrun on several ranks."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from codemods.index.names import DEVICE_COUNT, MODULE, MODULE_LISTS, OUR_BASES, WRAPPERS, is_torch_module
from codemods.index.values import (
    Choice,
    Class,
    Const,
    Function,
    Guard,
    Lib,
    Object,
    Op,
    Package,
    Place,
    Value,
    inputs,
    is_op,
    is_unsettled,
    key_of,
    members,
    options,
    origins,
)

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "is": lambda a, b: a == b and type(a) is type(b),
    "is not": lambda a, b: not (a == b and type(a) is type(b)),
    "in": lambda a, b: a in b,
    "not in": lambda a, b: a not in b,
}
_OPPOSITES = {"!=": "==", "is not": "is", "<=": ">", "<": ">=", "not in": "in"}
LOGIC = frozenset({*COMPARISONS, "not", "and", "or"})
NO_LAUNCHER = "<no launcher>"  # marks parsed arguments whose `local_rank` keeps its default on every rank
_CONTAINER = re.compile(r"builtins\.(list|tuple|dict|set)$|(collections|typing)\.")
_RANKS, _WORLD_SIZES = (0, 1), (2, 8)
_ENVIRONMENT = {"LOCAL_RANK": _RANKS, "RANK": _RANKS, "WORLD_SIZE": _WORLD_SIZES, "LOCAL_WORLD_SIZE": _WORLD_SIZES}
_CALLS: dict[str, tuple[Any, ...]] = {
    "torch.distributed.get_rank": _RANKS,
    "torch.distributed.get_world_size": _WORLD_SIZES,
    "torch.distributed.is_available": (True,),
    "helper.get_world_size": _WORLD_SIZES,
    "helper.is_main_process": (True, False),
}


def truth(value: Value, facts: Mapping[Value, bool]) -> bool | None:
    """Whether `value` is true on every run, given the tests that have been passed on the way here."""
    if value in facts:
        return facts[value]
    if type(value) is Op:
        if value.name == "not":
            known = truth(value.args[0], facts)
            return None if known is None else not known
        return is_torch_module(value.name) or None
    if type(value) is Const:
        return bool(value.value)
    if type(value) is Object:
        if value.kind in ("list", "tuple") or value.kind in MODULE_LISTS:
            return True if value.exact and value.items else None
        return True if value.kind == MODULE or value.kind in WRAPPERS else None
    return type(value) in (Function, Class, Package) or None


def implied(test: Value, taken: bool) -> dict[Value, bool]:
    """What is known once a test has come out as `taken`."""
    known, pending = {test: taken}, [test]
    for each in pending:
        if type(each) is Op and each.name in ("not", "and" if known[each] else "or"):
            for part in each.args:
                pending += () if part in known else (part,)
                known[part] = known[each] != (each.name == "not")
    return known


def answers(guards: Iterable[Guard]) -> dict[Hashable, bool]:
    """What these tests have shown, in a form that two evaluations of `mode == 1`, and one of `mode != 1`, share."""
    known = (item for guard in guards for item in implied(guard.test, guard.taken).items())
    return dict(_answer(test, holds) for test, holds in known)


def _answer(test: Value, holds: bool) -> tuple[Hashable, bool]:
    if type(test) is not Op or test.name not in COMPARISONS or type(against := test.args[1]) is not Const:
        return test, holds
    name, holds = _OPPOSITES.get(test.name, test.name), holds != (test.name in _OPPOSITES)
    if name in ("==", "is") and isinstance(against.value, bool):
        return test.args[0], holds == against.value
    return (test.args[0], name, against.value), holds


def simple_tests(test: Value) -> list[Value]:
    """Those that `and`, `or` and `not` join into this one."""
    found = origins(test, stop=lambda each: not is_op(each, "and", "or", "not"))
    return [each for each in found if not is_op(each, "and", "or", "not")]


def contradicts(place: Place, facts: Mapping[Value, bool]) -> bool:
    """Whether the way to `place` rules out `facts`."""
    known = (item for guard in place.guards for item in implied(guard.test, guard.taken).items())
    return any(facts.get(test, taken) != taken for test, taken in known)


def asked_for_container(test: Value) -> Value | None:
    """The `value` of `isinstance(value, (list, dict))` or of `type(value) is list`."""
    if type(test) is not Op or test.name not in ("builtins.isinstance", "in", "is", "==") or len(test.args) != 2:
        return None
    subject, classes = test.args
    if test.name != "builtins.isinstance":
        if type(subject) is not Op or subject.name != "builtins.type" or len(subject.args) != 1:
            return None
        subject = subject.args[0]
    return subject if _names_containers(classes) else None


def _names_containers(classes: Value) -> bool:
    if type(classes) is Object or is_op(classes, "|"):
        return all(map(_names_containers, inputs(classes)))
    return type(classes) is Lib and bool(_CONTAINER.match(classes.name))


def known_containers(guards: Iterable[Guard]) -> set[Value]:
    """The values that these tests have shown to be lists or dicts."""
    known = (item for guard in guards for item in implied(guard.test, guard.taken).items())
    return {subject for test, holds in known if holds and (subject := asked_for_container(test))}


def environment_variable(value: Value) -> str | None:
    """The name in `os.environ[name]`, `os.environ.get(name)` or `os.getenv(name)`."""
    if type(value) is not Op or not value.args:
        return None
    first = value.args[0]
    if value.name in ("os.environ.get", "os.getenv"):
        return str(first.value) if type(first) is Const else None
    if value.name == "item" and type(first) is Lib and first.name == "os.environ":
        return str(key_of(value))
    return None


def is_parsed_arguments(value: Value) -> bool:
    if type(value) is Op and value.name == "item":
        value = value.args[0]
    return type(value) is Op and value.name in (".parse_args", ".parse_known_args")


def option_name(add_argument: Op) -> str:
    """The attribute in which argparse stores an option."""
    given = [add_argument.kwargs.get("dest"), *add_argument.args[1:]]
    dest, *flags = [str(each.value) if type(each) is Const else "" for each in given]
    longest = next((flag for flag in flags if flag.startswith("--")), flags[0] if flags else "")
    return dest or longest.lstrip("-").replace("-", "_")


def is_local_rank_option(value: Value) -> bool:
    """The launchers fix this option's name."""
    if type(value) is not Op or value.name != "attr" or key_of(value) != "local_rank":
        return False
    return any(_is_from_launcher(owner) or _is_unknown(owner) for owner in options(value.args[0]))


def _is_from_launcher(arguments: Value) -> bool:
    parsed = arguments.args[0] if type(arguments) is Op and arguments.name == "item" else arguments
    return is_parsed_arguments(arguments) and NO_LAUNCHER not in parsed.slots


def counts_gpus(test: Value) -> bool:
    """Whether a test depends on the number of GPUs, and on nothing else."""
    asked = {each.name for each in origins(test) if type(each) is Op} - {*COMPARISONS, "not", "and"}
    return asked - {"torch.cuda.is_available"} == {"torch.cuda.device_count"}


def is_for_ranks(test: Value) -> bool:
    """Whether a switch of a program's own DDP code is one that torchrun turns on."""
    return any(map(is_local_rank_option, origins(test))) or counts_gpus(test)


def _is_unknown(value: Value) -> bool:
    return type(value) is Op and value.name == "unknown"


def under_torchrun(value: Value, assumed: Mapping[Value, bool], depth: int = 0) -> tuple[Any, ...] | None:
    """Sample values, rank 0's first, of something that the launcher decides. None for anything else."""
    if value in assumed:
        return (assumed[value],)
    if type(value) is Const:
        return (value.value,)
    if depth > 12:
        return None
    if type(value) is Op:
        return _computed(value, assumed, depth + 1)
    if type(value) is Choice and value.test and is_switch(value):
        arms = [each.value if type(each) is Const else _Something() for each in value.options]
        outcomes = under_torchrun(value.test, assumed, depth + 1)
        return outcomes and tuple(arms[not each] for each in outcomes)
    if type(value) is Choice:
        only = options(value)
        return under_torchrun(only[0], assumed, depth + 1) if len(only) == 1 and not is_unsettled(value) else None
    return _listed_constants(value) if type(value) is Object else None


def _listed_constants(listed: Object) -> tuple[list[Any]] | None:
    is_whole = listed.kind in ("list", "tuple") and listed.exact and listed.items
    constants = [item.value for item in listed.items if type(item) is Const] if is_whole else None
    return (constants,) if constants and len(constants) == len(listed.items) else None


def by_settings(value: Value, settings: Mapping[Value, Any], depth: int = 0) -> tuple[Any, ...] | None:
    """The one outcome of a test that `settings` decide, with no help from the launcher."""
    if value in settings:
        return (settings[value],)
    if type(value) is Const:
        return (value.value,)
    if type(value) is Object:
        return _listed_constants(value)
    if type(value) is not Op or value.name not in LOGIC or Lib in map(type, value.args) or depth > 12:
        return None
    operands = [by_settings(each, settings, depth + 1) for each in value.args]
    return _logic(value, operands) if any(operands) else None


def is_as_before(test: Value, outcome: bool) -> bool:
    """Whether a test of the number of GPUs that a process uses came out so beside DataParallel too."""
    return {bool(each) for each in _beside_data_parallel(test) or ()} == {outcome} and not counts_gpus(test)


def _beside_data_parallel(value: Value, depth: int = 0) -> tuple[Any, ...] | None:
    """Sample values, in one process with several GPUs, of something that their number decides."""
    if type(value) is Const:
        return (value.value,)
    if type(value) is not Op or depth > 12:
        return None
    if value.name in LOGIC and Lib not in map(type, value.args):
        operands = [_beside_data_parallel(each, depth + 1) for each in value.args]
        return _logic(value, operands) if any(operands) else None
    if value.name == "expected":
        return _beside_data_parallel(value.args[1], depth + 1)
    return {DEVICE_COUNT: _WORLD_SIZES, "torch.distributed.is_available": (True,)}.get(value.name)


def is_switch(value: Value) -> bool:
    """Whether a test leaves either `None` or `False`, or something: a flag, or a writer that only rank 0 has."""
    if type(value) is not Choice or value.test is None or len(value.options) != 2:
        return False
    is_off = [type(each) is Const and (each.value is None or each.value is False) for each in value.options]
    return any(is_off) and Choice not in map(type, value.options)


class _Something:
    """All that we know of it is that it is not None."""

    def __eq__(self, other: object) -> bool:
        if other is not None:
            raise TypeError
        return False


def _computed(op: Op, assumed: Mapping[Value, bool], depth: int) -> tuple[Any, ...] | None:
    name = op.name
    if name in LOGIC:
        operands = [under_torchrun(argument, assumed, depth) for argument in op.args]
        return _logic(op, operands) if any(operands) else None
    if name == "attr":
        return _RANKS if is_local_rank_option(op) else None
    if name in ("builtins.hasattr", "builtins.isinstance"):
        return _wrapper_test(op)
    if name in ("builtins.int", "builtins.bool", "expected") and op.args:
        return under_torchrun(op.args[0], assumed, depth)
    return _CALLS.get(name) or _ENVIRONMENT.get(environment_variable(op) or "")


def _logic(op: Op, operands: list[tuple[Any, ...] | None]) -> tuple[Any, ...] | None:
    if op.name in ("and", "or"):
        decisive = op.name == "or"
        if any(known is not None and all(bool(each) == decisive for each in known) for known in operands):
            return (decisive,)
    container = op.args[-1]
    if op.name in ("in", "not in") and type(container) is Lib and container.name == "os.environ":
        return (op.name == "in",) if operands[0] and str(operands[0][0]) in _ENVIRONMENT else None
    if None in operands:
        return None
    known = [each for each in operands if each is not None]
    columns = [[each[0] for each in known], [each[-1] for each in known]]
    if op.name in ("not", "and", "or"):
        return tuple(not c[0] if op.name == "not" else all(c) if op.name == "and" else any(c) for c in columns)
    try:
        return tuple(bool(COMPARISONS[op.name](*column)) for column in columns)
    except TypeError:
        return None


def _wrapper_test(op: Op) -> tuple[bool] | None:
    if len(op.args) != 2 or not (isinstance(subject := op.args[0], Object) and subject.kind in WRAPPERS):
        return None
    asked = op.args[1]
    if type(asked) is Const:
        return (True,) if asked.value == "module" else None
    kinds = subject.kind, OUR_BASES.get(subject.kind)
    classes = members([asked], depth=3)  # a tuple may hold others
    return (True,) if any(type(each) is Lib and each.name in kinds for each in classes) else None


def expected(test: Value, assumed: Mapping[Value, bool]) -> bool | None:
    """The outcome on every rank under torchrun, if there is one."""
    if (samples := under_torchrun(test, assumed)) is None:
        return None
    outcomes = set(map(bool, samples))
    return outcomes.pop() if len(outcomes) == 1 else None
