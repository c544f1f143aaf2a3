"""When a gather may skip the exchange of shapes, and the sum of gradients. Whatever is not known here needs both."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Set

from codemods.index.values import Choice, Made, Object, Op, Value, inputs, is_op, options
from codemods.model import tensor_ops as table
from codemods.model.batch_flow import BatchFlow, Gathering, unchanged_flow
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.shares import Kind

# The shape of the result follows from those of the arguments.
_BY_SHAPES = {*table.ELEMENTWISE, *table.NEUTRAL, *table.LIKE, "@", "matmul", "mm", "bmm", "einsum", "cat", "stack"}
_BY_SHAPES |= {"linear", "embedding", "pairwise_distance", "cosine_similarity", "cpu", "contiguous", "t", "gather"}
_BY_SHAPES = (_BY_SHAPES | {"size", "len"}) - {"tolist", "item", "int"}  # a Python number may size something
# It follows from the shape of the first argument, and the values of the others.
_BY_SETTINGS = {*table.PER_SAMPLE, *table.REDUCING, *table.RESHAPING, "softmax", "log_softmax", "chunk", "split"}
_BY_SETTINGS |= {"flatten", "squeeze", "unsqueeze", "transpose", "permute", "topk", "sort"}
_KNOWN_MODULES = re.compile(r"torch\.nn\.(?!Sequential)[A-Z]\w*|torchvision\.models\.\w+")


def has_equal_shapes(program: Program, gathering: Gathering) -> bool:
    """Whether ranks with equally many samples get tensors of one shape, whatever those samples hold."""
    flow, batches = program.derive(unchanged_flow), {each.op for each in program.training_passes}
    first_batch = min(op.time for op in batches)
    seen, pending = set(gathering.values), list(gathering.values)
    while pending:
        value = pending.pop()
        if value in batches or not isinstance(value, Made) or (isinstance(value, Op) and value.time < first_batch):
            continue
        parts = _shape_sources(value)
        if parts is None or not all(_is_agreed(flow, each) for each in parts[1]):
            return False
        pending += [each for each in parts[0] if each not in seen]
        seen.update(parts[0])
    return True


def _shape_sources(value: Made) -> tuple[list[Value], list[Value]] | None:
    """The values whose shapes, and those whose contents, settle the shape of this one."""
    given = list(inputs(value))
    if isinstance(value, Object) and value.cls is None and not value.exact:
        return None
    if not isinstance(value, Op):
        return given, list(value.conditions) if isinstance(value, Choice) else []
    name = table.short_name(value)
    if value.name == "output":
        return given[:1], []
    if value.name == "alike" and value.result:
        return [value.result, *list(inputs(given[0]))[1:]], []
    if value.name == "call":
        modules = options(given[0])
        is_known = all(isinstance(each, Op) and _KNOWN_MODULES.fullmatch(each.name) for each in modules)
        return (given[1:], []) if is_known else None
    if value.name in ("item", "attr") or (name in _BY_SETTINGS and name not in _BY_SHAPES):
        return given[:1], given[1:]
    is_positions = name == "where" and len(given) == 1
    is_sized = name.endswith("Tensor")
    return (given, []) if name in _BY_SHAPES and not is_positions and not is_sized else None


def _is_agreed(flow: BatchFlow, value: Value) -> bool:
    share = flow.of(value)
    return share.kind in (Kind.SAME, Kind.SIZE, Kind.SHAPE) and not share.problem and not share.rough


def has_equal_gradients(program: Program, flow: BatchFlow, gathering: Gathering) -> bool:
    """Whether every rank's backward pass brings the same gradient to what is gathered."""
    if program.trace.named("torch.autograd.grad", "torch.autograd.backward", ".register_hook"):
        return False
    if any(len(each.op.args) > 1 or each.op.kwargs.keys() - {"retain_graph"} for each in program.backwards):
        return False
    users: dict[Value, list[Made]] = defaultdict(list)
    for user in (*program.gradient_path, *_changes_in_place(program, gathering)):
        if isinstance(user, Made):
            for each in inputs(user):
                users[each].append(user)
    pending = [
        user for each in gathering.values for user in users[each] if gathering.start < user.time <= gathering.end
    ]
    reached = set(pending)
    while pending:
        later = [user for user in users[pending.pop()] if user not in reached]
        reached.update(later)
        pending += later
    affected = reached | gathering.values
    return all(_passes_equal_gradients(flow, each, affected) for each in reached)


def _changes_in_place(program: Program, gathering: Gathering) -> list[Op]:
    """They are part of the backward pass even where the script drops their results."""
    ops = program.trace.between(gathering.start, program.backwards[-1].op.time)
    return [op for op in ops if op.name == "setitem" or op.name.endswith("_")]


def _passes_equal_gradients(flow: BatchFlow, value: Made, affected: Set[Value]) -> bool:
    given = list(inputs(value))
    shares = [flow.seen_from(value, each) for each in given]
    if any(share.rough or share.problem for share in (flow.of(value), *shares)):
        return False
    if not isinstance(value, Op):
        return True
    if _is_unseen(value, affected):
        return False
    if not any(share.is_local for share in shares) or is_op(value, "+", "-"):
        return True  # the other terms of a loss may be the rank's own
    factors = {"*": (0, 1), "/": (1,)}.get(value.name, ())
    return any(not shares[at].is_local and given[at] not in affected for at in factors)


def _is_unseen(op: Op, affected: Set[Value]) -> bool:
    """Such code may draw random numbers, which differ between the ranks."""
    if op.name == "call":
        names = [getattr(each, "name", "") for each in options(op.args[0])]
        return not all(name.startswith("torch.nn.") and name.endswith("Loss") for name in names)
    return is_opaque(op) and not (op.name.startswith(".") and op.args[0] in affected)
