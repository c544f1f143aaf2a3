"""What code reads that runs aside in training: a step, a dataset, a `backward`, an earlier hook, or a generator.

None of it is followed where it runs, so its names are looked up as the program leaves them.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.index.values import (
    Bound,
    Choice,
    Frame,
    Function,
    Object,
    Op,
    Value,
    inputs,
    members,
    options,
    reached,
    slot_name,
)
from codemods.model.called_aside import functions_called_aside
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import classes_of, code_run, functions_from, values_read


def figures_read_aside(program: Program) -> list[Op]:
    """Those that the training loop leaves where such code finds them."""
    timeline, hooks = program.derive(Timeline), list(_early_hooks(program))
    read = [*program.derive(read_by_steps), *_read([each for hook in hooks for each in _code_of(hook)], hooks)]
    read += (each for frame in program.trace.frames if frame.yields for each in _read_after_a_yield(program, frame))
    ops = (each for each in dict.fromkeys(read) if type(each) is Op and wrapper_call(each.place) is None)
    return [op for op in ops if timeline.in_training_loop(op.place)]


def read_by_steps(program: Program) -> list[Value]:
    """And by all else of it but hooks."""
    optimizers = [each.value for each in program.optimizers if type(each.value) is Object]
    return _read(program.derive(functions_called_aside), optimizers)


def _read_after_a_yield(program: Program, frame: Frame) -> list[Value]:
    """What a generator's user leaves for it. It is followed where it is made, before that."""
    loops = program.derive(Timeline).batch_loops
    if frame.function is None or not any(frame.end < loop.end for loop in loops):
        return []
    read = _read(functions_from(frame.function), frame.parameters.values())
    made = (each for each in read if type(each) is Op and each.time > frame.end)
    return [op for op in made if not op.place.frame.yields]


def _early_hooks(program: Program) -> Iterator[Value]:
    for op in program.trace.where(lambda name: name.endswith(("_hook", ".register_parametrization"))):
        if not program.derive(Timeline).is_training(op):
            yield from members([*inputs(op)][1:], depth=0)


def _code_of(callee: Value) -> list[Function]:
    if type(callee) is Bound:
        return _code_of(callee.callee)
    if type(callee) is Function:
        return functions_from(callee)
    return [each for cls in classes_of(callee) for each in code_run(cls, "__call__", "forward")]


def _read(code: list[Function], receivers: Iterable[Value]) -> list[Value]:
    """Of an instance, only the attributes and keys that the code names."""
    nodes = [node for each in code for node in each.nodes]
    names: set[object] = {node.attr for node in nodes if type(node) is ast.Attribute}
    names.update(node.value for node in nodes if type(node) is ast.Constant)

    def inside(value: Value) -> Iterable[Value]:
        if type(value) is Choice:
            return options(value)
        if type(value) is Bound:
            return (*value.args, *value.kwargs.values())
        if type(value) is Object and value.cls is None:
            return value.contents()
        is_holder = type(value) is Object or type(value) is Op
        return [each for key, each in value.slots.items() if slot_name(key) in names] if is_holder else ()

    return reached([*receivers, *(value for each in code for value in values_read(each))], inside)
