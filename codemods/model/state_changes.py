"""What the training loop changes by hand in models, gradients, optimizers, schedulers and data.

Every rank keeps its own copy of these, so all must make the same changes, and with the same values.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from codemods.index.objects import is_module
from codemods.index.syntax import assigned_value
from codemods.index.values import (
    Frame,
    Object,
    Op,
    Place,
    Value,
    inputs,
    is_op,
    key_of,
    members,
    operands,
    origins,
    reached,
)
from codemods.model.facts import library_name, wrapper_call
from codemods.model.hidden_inputs import stored_items
from codemods.model.mutations import changes_in_place
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import is_random, tensors_changed, weight_changes
from codemods.model.wholes import LISTINGS, may_write, shares_memory_with, wholes_of

_DATA_PACKAGES = ("torch.utils.data.", "torchvision.datasets.")
_SWITCHES = (".zero_grad", ".train", ".eval", ".update", ".add_param_group", "torch.nn.utils.clip_grad*")


class StateChange(NamedTuple):
    """`given` has each value that it takes, and where that is written. `sets_rate`: in an optimizer or a scheduler."""

    node: ast.AST
    place: Place
    given: list[tuple[Value, ast.expr | None]]
    sets_rate: bool = False


def state_changes(program: Program) -> list[StateChange]:
    state = program.derive(State)
    found = [*state.assignments(), *state.calls(), *state.changes_in_place(), *state.from_a_first_batch()]
    return [each for each in found if wrapper_call(each.place) is None]


def new_data(program: Program) -> list[Op]:
    """The loaders, samplers and subsets that are made between passes."""
    made = (op for op in program.trace.named("torch.utils.data.*") if op.name.rpartition(".")[2][0].isupper())
    return [op for op in made if program.derive(Timeline).in_training_loop(op.place)]


def sets_rate(owner: Value) -> bool:
    wholes = [each for each in wholes_of(owner) if type(each) is Op or each is owner]
    is_group = any(each.name == "attr" and key_of(each) == "param_groups" for each in wholes if type(each) is Op)
    return is_group or any(type(each) is Op and each.name.startswith("torch.optim.") for each in wholes)


class State:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.timeline = program, program.trace, program.derive(Timeline)
        given = [each for loader in program.loaders for each in inputs(loader.init)]
        start = program.backwards[0].op.time
        holders = {each for each in origins(*given) if isinstance(each, (Object, Op)) and each.time < start}
        data = {each for each in holders if each in given or library_name(each).startswith(_DATA_PACKAGES)}
        models = set(filter(is_module, program.wrapped_parts))
        copies = {op for op in self.trace.named("copy.deepcopy") if op.is_called}
        self._lasting = data | models | copies
        held = [each for one in data for each in inputs(one)]
        held += [each for one in program.optimizers if type(one.value) is Op for each in one.value.kwargs.values()]
        held += [each for one in self._lasting for each in one.slots.values()]
        self._held = set(reached(members(held, depth=1), shares_memory_with))

    def is_state(self, value: Value) -> bool:
        """A module of the project's that is in no wrapper may keep its rank's figures, as a loss often does."""
        if type(value) is not Op:
            return value in self._lasting
        wholes = (each for each in wholes_of(value) if type(each) is Op)
        return any(each in self._lasting or is_module(each) or is_op(each, *LISTINGS) for each in wholes)

    def assignments(self) -> Iterator[StateChange]:
        for write in self.trace.writes:
            if write.node is None or write.new is None or type(write.owner) is Frame:
                continue
            is_in_loop = self.timeline.in_training_loop(write.place)
            if (is_in_loop or type(write.key) is tuple) and sets_rate(write.owner):
                statement = write.place.statement
                written = assigned_value(statement)
                yield StateChange(statement, write.place, [(write.new, written)], sets_rate=True)
            elif is_in_loop and self.is_state(write.owner):
                yield StateChange(write.node, write.place, [(write.new, None)])

    def calls(self) -> Iterator[StateChange]:
        of_optimizers = set(self.program.optimizer_calls)
        for op in sorted(of_optimizers.union(self.trace.named(*_SWITCHES)), key=lambda each: each.time):
            if not op.args or not self.timeline.in_training_loop(op.place):
                continue
            is_rate = op in of_optimizers or sets_rate(op.args[0])
            if is_rate or op.name[0] != "." or self.is_state(op.args[0]):
                given = [(value, operand_node(op, at)) for at, value in op.arguments()[1:]]
                yield StateChange(op.node, op.place, given, is_rate)

    def changes_in_place(self) -> Iterator[StateChange]:
        changes = self.program.derive(changes_in_place)
        ops = [op for value, found in changes.items() if value in self._held for op in found]
        # Outside the loop, the ranks draw from one stream.
        changed = self.program.derive(weight_changes)
        ops += [op for op in changed if self.timeline.in_training_loop(op.place) or not is_random(self.program, op)]
        for op in ops:
            stored = (item for each in operands(op) for item in stored_items(each))  # as in a state dict
            yield StateChange(op.node, op.place, [(each, None) for each in (*stored, op)])

    def from_a_first_batch(self) -> Iterator[StateChange]:
        """Weights that are set from a look at the training loader, before the loop."""
        start = min((loop.start for loop in self.timeline.training_loops), default=0)
        looks = {each.op for each in self.program.training_passes if each.op.time < start}
        first = min((op.time for op in looks), default=start)
        for write in self.trace.writes_between(first, start):
            if write.node and write.new and self.is_state(write.owner) and not looks.isdisjoint(origins(write.new)):
                yield StateChange(write.node, write.place, [(write.new, None)])
        for op in (each for each in self.trace.between(first, start) if may_write(each.name)):
            if any(map(self.is_state, tensors_changed(op))) and not looks.isdisjoint(origins(op)):
                yield StateChange(op.node, op.place, [(op, None)])
