"""What takes the place of a `DataParallel`, and where its model is moved to the GPU."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.syntax import argument_node, block_of
from codemods.index.values import Guard, Object, Op, Value, is_op, options, origins
from codemods.model.exactness import Exactness
from codemods.model.facts import Wrap, may_be
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import exclusive
from codemods.model.wrap_use import WrapUse

DDP_CODE = "@torch.nn.parallel.DistributedDataParallel"


@dataclass(frozen=True)
class Move:
    """A `.cuda()` or `.to(device)` of the wrapper. `is_next`: it is all that the next statement does."""

    call: ast.Call
    statement: ast.stmt
    device: ast.expr | None
    is_chained: bool
    is_next: bool


def class_for(program: Program, use: WrapUse) -> str:
    synchrony = program.derive(Synchrony)
    is_reduced = synchrony.leader(use) in synchrony.reduced
    if program.derive(Exactness).whole_batch and (use.is_hidden or use.wrap.node in program.derive(_called_wraps)):
        return "@WholeBatchDDP" if is_reduced else "@WholeBatchReplica"
    return DDP_CODE if is_reduced else "@Replica"


def _called_wraps(program: Program) -> set[ast.AST]:
    return {wrapper.node for op in program.forwards if type(wrapper := op.args[0]) is Object}


def has_thread_batchnorm(wrap: Wrap) -> bool:
    """Whether the wrapper calls its layers back when it replicates them, and any of them listens."""
    is_hooked = "replicate" in wrap.value.slots or bool(wrap.value.cls and wrap.value.cls.member("replicate"))
    layers = (part.cls for part in parts_of(wrap.module) if isinstance(part, Object) and part.cls)
    return is_hooked and any(cls.member("__data_parallel_replicate__") for cls in layers)


def _moves(program: Program) -> list[Op]:
    return [
        op for op in program.trace.named(".cuda", ".to") if op.name == ".cuda" or op.args[1:] or "device" in op.kwargs
    ]


def is_moved_before(program: Program, wrap: Wrap) -> bool:
    moves = program.derive(_moves_by_part)
    return all(
        any(op.time < wrap.value.time and _precedes(op, wrap) for op in moves.get(each, ()))
        for each in options(wrap.module)
    )


def _moves_by_part(program: Program) -> dict[Value, list[Op]]:
    last = max((wrap.value.time for wrap in program.all_wraps), default=0)
    found: dict[Value, list[Op]] = {}
    for op in (each for each in program.derive(_moves) if each.time < last and _is_module_like(each)):
        for part in parts_of(op.args[0]):
            found.setdefault(part, []).append(op)
    return found


def _precedes(move: Op, wrap: Wrap) -> bool:
    """Whether the move is made on every way to the wrap, on a machine with a GPU."""
    own = [
        guard for guard in move.place.guards if guard not in wrap.place.guards and not isinstance(guard.node, ast.Call)
    ]
    return all(map(asks_for_gpu, own)) and not exclusive(move.place, wrap.place)


def asks_for_gpu(guard: Guard) -> bool:
    return any(is_op(each, "torch.cuda.is_available") for each in origins(guard.test))


def _is_module_like(op: Op) -> bool:
    return not op.place.loops or any(isinstance(each, Object) for each in options(op.args[0]))


def later_move(program: Program, wrap: Wrap) -> Move | None:
    """The first move of the wrapper, if it can be made before the wrap as well."""
    op = next(
        (op for op in program.derive(_moves) if op.time > wrap.value.time and may_be(op.args[0], wrap.value)), None
    )
    if op is None or op.place.frame is not wrap.place.frame or not isinstance(op.node, ast.Call):
        return None
    call, statement, source = op.node, op.place.statement, op.place.source
    device = argument_node(call, 0, "device") if op.name == ".to" else None
    is_chained = isinstance(call.func, ast.Attribute) and call.func.value is wrap.node
    if op.name == ".to" and (device is None or len(op.args) + len(op.kwargs) > 2):
        return None
    is_later = not is_chained and device is not None and not isinstance(device, ast.Constant)
    if is_later and device is not None and program.trace.value_of(device, wrap.place) is not op.argument(1, "device"):
        return None
    block = block_of(source, wrap.place.statement)
    is_next = statement in block and block.index(statement) == block.index(wrap.place.statement) + 1
    if device is None and not is_chained and any(guard not in wrap.place.guards for guard in op.place.guards):
        return None
    receiver = ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else ""
    is_alone = getattr(statement, "value", None) is call and all(
        ast.unparse(t) == receiver for t in getattr(statement, "targets", ())
    )
    return Move(call, statement, device, is_chained, is_next and is_alone)


def takes_unmoved_batch(program: Program, wrap: Wrap) -> bool:
    """Whether `data_parallel` is given a part of a batch that only its own scatter puts on a GPU."""
    moved = {each for op in program.trace.named(".cuda", ".to") for each in options(op.args[0])}
    given = options(wrap.init.argument(1, "inputs"))
    behind = origins(*given, stop=moved.__contains__, ends=("each", "output", "call"))
    return not {each.op for each in program.passes}.isdisjoint(set(behind) - moved)
