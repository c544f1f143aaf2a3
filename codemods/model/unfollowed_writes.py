"""Files that are written by the project's code which a library may call back, and we do not follow."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.libraries import is_unseen_function
from codemods.index.values import Function, Lib, Object, Op, operands, options
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.unfollowed import WrittenCall, calls_from, writes_file
from codemods.model.unreached import left_to_libraries

_CALLED_BY_PYTHON = ("write", "__call__")
_HAND_ON = ("builtins.filter", "builtins.print", ".append", ".add")
_GIVE_BACK = ("each", "item", "copy.copy", "copy.deepcopy", "weakref.proxy", "call", ".pop")
_ASKS_FOR_RANK = ("torch.distributed.get_rank", "helper.")


def unfollowed_writes(program: Program) -> Iterator[WrittenCall]:
    """The first of each function, unless that may ask for its rank."""
    called = {frame.function for frame in program.trace.frames}
    for function in dict.fromkeys((*left_to_libraries(program), *_handed_on(program))):
        calls = list(calls_from(function)) if function not in called and not function.helper else []
        if not any(each.name.startswith(_ASKS_FOR_RANK) for each in calls):
            yield from [each for each in calls if writes_file(each, modes="wxa")][:1]


def _handed_on(program: Program) -> Iterator[Function]:
    """What was put into a library's variable, and the methods that something calls of the instances it was given."""
    trace = program.trace
    calls = (op for op in trace.where(lambda name: name in _HAND_ON or is_unseen_function(name)) if not op.result)
    given = [each for op in calls if not rank_guards(program, op.place) for each in operands(op, depth=1)]
    given += (each for write in trace.writes if type(write.owner) is Lib for each in options(write.new))
    for each in dict.fromkeys(given):
        if type(each) is Function:
            yield each
        elif type(each) is Object and each.cls and not each.kind:
            members = ((name, method) for cls in each.cls.lineage for name, method in cls.slots.items())
            yield from (method for name, method in members if type(method) is Function and _may_call(program, name))


def _may_call(program: Program, name: object) -> bool:
    receivers = (each for op in program.trace.named(f".{name}") for each in options(op.args[0]))
    return name in _CALLED_BY_PYTHON or any(type(each) is Op and each.name in _GIVE_BACK for each in receivers)
