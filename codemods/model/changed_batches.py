"""Batches that no longer hold plain rows alone, and go as a whole to code that is taken to get just that."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, Value
from codemods.model.batch_flow import unchanged_flow
from codemods.model.known_tensors import is_known_tensor
from codemods.model.program import Program
from codemods.model.shares import Kind
from codemods.model.timeline import Timeline

_WALKS = (".items", ".values")


def unseen_entries(program: Program) -> Iterator[Op]:
    """A walk over the batch is taken to give rows, so it must not come to what all ranks have either."""
    flow, timeline = program.derive(unchanged_flow), program.derive(Timeline)
    for store in program.stores:
        if timeline.is_training(store.owner) and flow.of(store.owner).kind is Kind.ROWS:
            is_odd = _is_odd(program, store.value)
            if is_odd or (type(store.value) is Op and not flow.of(store.value).may_differ):
                uses = (op for op in store.blind_uses(program.training_inputs) if is_odd or op.name in _WALKS)
                yield from sorted(uses, key=lambda op: op.time)


def _is_odd(program: Program, value: Value) -> bool:
    share = program.derive(unchanged_flow).of(value)
    if share.kind is Kind.SAME and not share.problem:
        return bool(share.drawn) or is_known_tensor(program, value)  # DataParallel would split such a tensor
    return share.kind is not Kind.ROWS or bool(share.problem or share.positions or share.axis != 0 or share.ragged)
