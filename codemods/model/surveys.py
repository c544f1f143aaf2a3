"""What training takes from a pass that does not train: cached targets, chosen samples, imprinted weights."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from codemods.index.syntax import unannotated
from codemods.index.values import Op, Place, Value, all_origins, fed_by, inputs, is_op, members, reached
from codemods.model.data import Data
from codemods.model.facts import is_model_result
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.state_changes import State
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import changes_of_weights
from codemods.model.wholes import TENSOR_LISTINGS


class Imprint(NamedTuple):
    """A weight gets `value`, which is `written` in that change."""

    node: ast.AST
    place: Place
    value: Value
    written: ast.expr | None


def kept_for_each_batch(program: Program) -> set[Value]:
    """What a whole pass over a training loader put into a list, as it may a teacher's outputs."""
    found: set[Value] = set()
    own = (each for each in program.surveys if each.loader in program.derive(Data).training_loaders)
    for loop in (loop for each in own for loop in program.walks(each)):
        lists = {each for each in program.trace.containers_changed(loop.start, loop.end) if each.kind == "list"}
        held = members((item for each in lists for item in each.items), depth=1)
        found |= {each for each in held if loop.start < each.time < loop.end and type(each) is Op}
    return found & program.training_inputs


def chosen_subsets(program: Program) -> Iterator[Op]:
    """The subsets for training whose samples a model picks, as in active learning."""
    subsets = program.trace.named("torch.utils.data.Subset")
    used = all_origins(program.derive(Data).training_datasets if subsets else (), ends=("output", "call"))
    for op in filter(used.__contains__, subsets):
        indices = op.argument(1, "indices")
        if indices and not is_op(indices, "helper.chosen_by_rank_zero"):
            deciding = reached([indices], lambda each: (*inputs(each), *getattr(each, "conditions", ())))
            yield from [op] * any(map(is_model_result, deciding))


def imprints(program: Program) -> list[Imprint]:
    """Weights that are set between passes from a model's results, as a classifier's are from class means."""
    timeline, is_state = program.derive(Timeline), program.derive(State).is_state
    ops = (op for op in program.derive(changes_of_weights) if op.args[1:])
    found = [_imprint(op.node, op.place, op.args[-1], operand_node(op, len(op.args) - 1)) for op in ops]
    writes = program.trace.writes_to("data")
    found += [_imprint(w.node, w.place, w.new, None) for w in writes if w.node and w.new and is_state(w.owner)]
    found = [each for each in found if timeline.is_training(each.value) and not timeline.in_batch_loop(each.place)]
    results = fed_by(is_model_result, (each.value for each in found), _behind)
    return [each for each in found if each.value in results]


def _imprint(node: ast.AST, place: Place, value: Value, written: ast.expr | None) -> Imprint:
    if type(plain := unannotated(place.statement)) is ast.Assign and plain.targets == [node]:
        written = plain.value
    return Imprint(node, place, value, written)


def _behind(value: Value) -> Iterable[Value]:
    return () if is_op(value, *TENSOR_LISTINGS) or is_model_result(value) else inputs(value)
