"""What a test comes to: for certain, or once the program runs under torchrun on several ranks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from codemods.index.names import MODULE, MODULE_LISTS, WRAPPERS, is_torch_module
from codemods.index.values import (
    Choice,
    Class,
    Const,
    Function,
    Lib,
    Object,
    Op,
    Package,
    Place,
    Value,
    is_unsettled,
    key_of,
    options,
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
    if isinstance(value, Const):
        return bool(value.value)
    if isinstance(value, (Function, Class, Package)):
        return True
    if isinstance(value, Object):
        if value.kind in ("list", "tuple", *MODULE_LISTS):
            return True if value.exact and value.items else None
        return True if value.kind == MODULE or value.kind in WRAPPERS else None
    if isinstance(value, Op) and value.name == "not":
        known = truth(value.args[0], facts)
        return None if known is None else not known
    return True if isinstance(value, Op) and is_torch_module(value.name) else None


def implied(test: Value, taken: bool) -> dict[Value, bool]:
    """What is known once a test has come out as `taken`."""
    known, pending = {}, [(test, taken)]
    while pending:
        test, taken = pending.pop()
        known[test] = taken
        if isinstance(test, Op) and test.name in ("not", "and" if taken else "or"):
            pending += [(each, taken != (test.name == "not")) for each in test.args]
    return known


def contradicts(place: Place, facts: Mapping[Value, bool]) -> bool:
    """Whether the way to `place` rules out `facts`."""
    known = (item for guard in place.guards for item in implied(guard.test, guard.taken).items())
    return any(facts.get(test, taken) != taken for test, taken in known)


def environment_variable(value: Value) -> str | None:
    """The name in `os.environ[name]`, `os.environ.get(name)` or `os.getenv(name)`."""
    if not isinstance(value, Op) or not value.args:
        return None
    first = value.args[0]
    if value.name in ("os.environ.get", "os.getenv"):
        return str(first.value) if isinstance(first, Const) else None
    if value.name == "item" and isinstance(first, Lib) and first.name == "os.environ":
        return str(key_of(value))
    return None


def is_parsed_arguments(value: Value) -> bool:
    if isinstance(value, Op) and value.name == "item":
        value = value.args[0]
    return isinstance(value, Op) and value.name in (".parse_args", ".parse_known_args")


def option_name(add_argument: Op) -> str:
    """The attribute in which argparse stores an option."""
    given = [add_argument.kwargs.get("dest"), *add_argument.args[1:]]
    dest, *flags = [str(each.value) if isinstance(each, Const) else "" for each in given]
    longest = next((flag for flag in flags if flag.startswith("--")), flags[0] if flags else "")
    return dest or longest.lstrip("-").replace("-", "_")


def is_local_rank_option(value: Value) -> bool:
    """The launchers fix this option's name."""
    if not isinstance(value, Op) or value.name != "attr" or key_of(value) != "local_rank":
        return False
    return any(is_parsed_arguments(owner) or _is_unknown(owner) for owner in options(value.args[0]))


def _is_unknown(value: Value) -> bool:
    return isinstance(value, Op) and value.name == "unknown"


def under_torchrun(value: Value, assumed: Mapping[Value, bool], depth: int = 0) -> tuple[Any, ...] | None:
    """Sample values, rank 0's first, of something that the launcher decides. None for anything else."""
    if value in assumed:
        return (assumed[value],)
    if isinstance(value, Const):
        return (value.value,)
    if depth > 12:
        return None
    if isinstance(value, Choice):
        only = options(value)
        return under_torchrun(only[0], assumed, depth + 1) if len(only) == 1 and not is_unsettled(value) else None
    if isinstance(value, Object) and value.kind in ("list", "tuple") and value.exact:
        constants = [item.value for item in value.items if isinstance(item, Const)]
        return (constants,) if len(constants) == len(value.items) else None
    if not isinstance(value, Op):
        return None
    if is_local_rank_option(value):
        return _RANKS
    if value.name in _CALLS:
        return _CALLS[value.name]
    if variable := environment_variable(value):
        return _ENVIRONMENT.get(variable)
    if value.name in ("builtins.hasattr", "builtins.isinstance"):
        return _asks_for_wrapper(value)
    if value.name in ("builtins.int", "builtins.bool", "expected") and value.args:
        return under_torchrun(value.args[0], assumed, depth + 1)
    if value.name in ("not", "and", "or") or value.name in COMPARISONS:
        return _logic(value, [under_torchrun(argument, assumed, depth + 1) for argument in value.args])
    return None


def _logic(op: Op, operands: list[tuple[Any, ...] | None]) -> tuple[Any, ...] | None:
    if op.name in ("and", "or"):
        decisive = op.name == "or"
        if any(known is not None and all(bool(each) == decisive for each in known) for known in operands):
            return (decisive,)
    container = op.args[-1]
    if op.name in ("in", "not in") and isinstance(container, Lib) and container.name == "os.environ":
        return (op.name == "in",) if operands[0] and operands[0][0] in _ENVIRONMENT else None
    known = [each for each in operands if each is not None]
    if len(known) < len(operands):
        return None
    columns = [[each[0] for each in known], [each[-1] for each in known]]
    if op.name in ("not", "and", "or"):
        return tuple(not c[0] if op.name == "not" else all(c) if op.name == "and" else any(c) for c in columns)
    try:
        return tuple(bool(COMPARISONS[op.name](*column)) for column in columns)
    except TypeError:
        return None


def _asks_for_wrapper(op: Op) -> tuple[bool] | None:
    if len(op.args) != 2 or not (isinstance(subject := op.args[0], Object) and subject.kind in WRAPPERS):
        return None
    asked = op.args[1]
    if isinstance(asked, Const):
        return (True,) if asked.value == "module" else None
    classes = asked.items if isinstance(asked, Object) else [asked]
    return (True,) if any(isinstance(each, Lib) and each.name == subject.kind for each in classes) else None


def expected(test: Value, assumed: Mapping[Value, bool]) -> bool | None:
    """The outcome on every rank under torchrun, if there is one."""
    outcomes = {bool(each) for each in under_torchrun(test, assumed) or ()}
    return outcomes.pop() if len(outcomes) == 1 else None
