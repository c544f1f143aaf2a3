"""What training changes in place while another name still holds it: the trace shows such a value as it was made."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.values import Choice, Object, Op, Value, inputs, members, operands, options, reached, root_of
from codemods.model.facts import is_statement, wrapper_call
from codemods.model.file_calls import LOGGERS
from codemods.model.library_calls import is_applied
from codemods.model.program import Program
from codemods.model.timeline import Timeline
from codemods.model.wholes import VIEWS, is_array, is_view, shares_memory_with, written_by

# Only a name that ends in `_` changes a tensor, and nothing that a logger is given comes back from it.
_KEEPS_NOTHING = (".", "torch.", "apex.", *LOGGERS, "logging.", "wandb.", "tqdm.", "builtins.open")
_CONTAINERS = ("collections.", "queue.", "builtins.set")


def changes_in_place(program: Program) -> dict[Value, list[Op]]:
    """Each tensor, array or container of a library that training changes, with the operations that do so."""
    trace, loops = program.trace, program.derive(Timeline).training_loops
    ops = trace.between(loops[0].start, loops[-1].end) if loops else []
    changes: dict[Value, list[Op]] = {}
    for op in ops:
        for target in _targets(op) if wrapper_call(op.place) is None else ():
            changes.setdefault(target, []).append(op)
    return changes


def mutations(program: Program) -> dict[Value, list[Op]]:
    """Those of them that are still read under a name which the change was not assigned to."""
    trace, loops, changes = program.trace, program.derive(Timeline).training_loops, program.derive(changes_in_place)
    later = trace.between(loops[0].start, trace.ops[-1].time) if changes else []
    compound = {each for op in later for each in inputs(op) if type(each) is Choice or type(each) is Object}
    holders = {*changes, *(each for each in compound if not changes.keys().isdisjoint(members([each], depth=1)))}
    readers = (op for op in later if not holders.isdisjoint(inputs(op)))
    read = {each for op in readers for each in _read_as_made(op, changes)}
    earlier = (op for op in (trace.where(_may_keep_arguments) if changes else ()) if op.time < loops[0].start)
    read.update(each for op in earlier if op.name != "attr" or is_view(op) for each in operands(op))
    return {value: found for value, found in changes.items() if value in read}


def _may_keep_arguments(name: str) -> bool:
    """As a view does, or a loss that is given its weights."""
    return name in VIEWS or name == "attr" or (name.startswith("torch.nn.") and name.endswith("Loss"))


def _targets(op: Op) -> Sequence[Value]:
    if op.result:
        return []
    if written := written_by(op):
        arrays = [each for each in reached(written, shares_memory_with) if type(each) is Op]
        return [each for each in arrays if op.name not in OPERATOR_NAMES or _is_tensor(each)]  # `+=` spares a number
    is_for_effect = is_applied(op.name) and is_statement(op) and op.name != ".backward"
    receivers = options(op.args[0]) if is_for_effect else ()
    heirs = [root for each in receivers if _inherits_container(root := root_of(each))]
    return [*(each for each in receivers if type(each) is Op and _may_keep(each)), *heirs]


def _inherits_container(value: Value) -> bool:
    """An instance of the project's subclass of a deque, a set or the like."""
    return type(value) is Object and value.cls is not None and value.kind.startswith(_CONTAINERS)


def _is_tensor(op: Op) -> bool:
    return op.name.startswith(("torch.", "numpy.")) or op.name in ("call", ".mean", ".sum") or is_array(op)


def _may_keep(receiver: Op) -> bool:
    """Whether a method may keep its arguments, as those of a set, a deque or a library's meter do."""
    maker = root_of(receiver.args[0] if receiver.name == ".copy" else receiver)
    return type(maker) is Op and "." in maker.name and not maker.name.startswith(_KEEPS_NOTHING)


def _read_as_made(op: Op, changes: dict[Value, list[Op]]) -> Iterator[Value]:
    """A variable that a change was assigned to holds the change as well, and needs nothing more."""
    for given in (each for each in inputs(op) if each in changes or type(each) in (Choice, Object)):
        held = members([given], depth=1)
        for value in filter(changes.__contains__, held):
            first = changes[value][0]
            repeats = any(loop.start > value.time and loop in op.place.loops for loop in first.place.loops)
            is_rebound = any(each in held for each in changes[value])
            if (op.time > first.time or repeats) and op not in changes[value] and not is_rebound:
                yield value
