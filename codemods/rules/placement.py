"""In a program that already uses DDP, each process works on its own GPU, and only there."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Insert, Replace, ReplaceStatement, SetArgument, parts
from codemods.findings import Code
from codemods.index.names import DDP, INIT_GROUP
from codemods.index.syntax import argument_node
from codemods.index.values import Op, Place, is_op, options
from codemods.model.facts import Wrap, may_be
from codemods.model.placement import Index, Placement, is_global_rank
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_local_rank
from codemods.model.wrappers import later_move
from codemods.rules.base import Proposal, propose

GLOBAL_RANK = Code(
    "DDP310",
    "global-rank-as-device",
    "warning",
    "The global rank counts the processes of all machines. On the second machine it names a GPU that is not there.",
    "Choose the GPU by the local rank, and keep the global rank for deciding who writes.",
)
NO_SET_DEVICE = Code(
    "DDP311",
    "no-set-device",
    "warning",
    "Until `torch.cuda.set_device` is called, `.cuda()` and plain `cuda` mean GPU 0 in every process. They all take "
    "memory there, and DDP fails when the model and the batch are on different GPUs.",
    "Call `torch.cuda.set_device(local_rank)` before anything uses a GPU.",
)
MOVED_AFTER_WRAP = Code(
    "DDP312",
    "moved-after-wrap",
    "warning",
    "DDP sets up its buckets where the weights are when it is built, and NCCL cannot send them from the CPU.",
    "Move the model to its GPU first, then wrap it.",
)
DEVICE_IDS = Code(
    "DDP313",
    "wrong-device-ids",
    "warning",
    "Under DDP a process drives one GPU, its own. torch refuses a list of several, and one fixed number sends every "
    "process's batches to the same GPU.",
    "Pass `device_ids=[local_rank]`.",
)
CPU_COLLECTIVE = Code(
    "DDP314",
    "collective-on-cpu",
    "warning",
    "NCCL sends only tensors that are on a GPU, and raises for any other.",
    "Make the tensor on this process's GPU.",
)
GPU_ZERO = Code(
    "DDP315",
    "context-on-gpu-0",
    "note",
    "A process that never calls `torch.cuda.set_device` has GPU 0 as its current one. Pinned memory, a barrier or "
    "`empty_cache` then opens a context there, and `nvidia-smi` shows every process on GPU 0 as well as on its own.",
    "Call `torch.cuda.set_device(local_rank)` at the start.",
)
CODES = (GLOBAL_RANK, NO_SET_DEVICE, MOVED_AFTER_WRAP, DEVICE_IDS, CPU_COLLECTIVE, GPU_ZERO)


def global_rank(program: Program) -> Iterator[Proposal]:
    # A program that starts its own ranks stays on one machine, or works out their numbers itself.
    gets_our_group = program.leaves_data_parallel and not program.is_distributed
    if not (gets_our_group or program.derive(Ranks).come_from_torchrun):
        return
    wrong = [each for each in program.derive(Placement).indices() if all(map(is_global_rank, options(each.value)))]
    for value in dict.fromkeys(each.value for each in wrong):
        uses = [each for each in wrong if each.value is value]
        edits = _at_definition(program, uses) or _at_uses(program, uses, wrong)
        yield propose(GLOBAL_RANK, uses[0], "this is the rank among all machines, not a GPU of this one", *edits)


def _at_definition(program: Program, uses: list[Index]) -> list[Edit]:
    """Where the variable serves for nothing but devices, one change does."""
    made = uses[0].value
    statement = made.place.statement if isinstance(made, Op) else None
    if not isinstance(made, Op) or not isinstance(statement, ast.Assign) or statement.value is not made.node:
        return []
    target, frame = statement.targets[0], made.place.frame
    if len(statement.targets) > 1 or not isinstance(target, ast.Name) or frame.function is None:
        return []
    names = (node for node in ast.walk(frame.function.node) if isinstance(node, ast.Name) and node.id == target.id)
    is_device_only = set(names) <= {target, *(each.written for each in uses)}
    return [Replace(made.place.source, statement.value, "@get_local_rank()")] if is_device_only else []


def _at_uses(program: Program, uses: list[Index], wrong: list[Index]) -> list[Edit]:
    edits: list[Edit] = []
    for use in uses:
        statement = use.place.statement
        runs = sum(not run.dormant for run in program.trace.runs[statement])
        is_always_wrong = runs <= sum(each.written is use.written for each in wrong)
        if use.written is None or not is_always_wrong or program.must_work_alone(statement):
            return []
        edits.append(Replace(use.place.source, use.written, _local_rank(program, use.place)))
    return edits


def _local_rank(program: Program, place: Place) -> str:
    """The program's own name for it, if it has one here that torchrun fills."""
    if len(program.trace.runs[place.statement]) > 1 or program.is_shared(place.statement):
        return "@get_local_rank()"
    spelled = program.trace.variables(place).items()
    named = (text for text, value in spelled if is_op(value, "builtins.int") and is_local_rank(value))
    return next(named, "@get_local_rank()")


def set_device(program: Program) -> Iterator[Proposal]:
    ranks, placement = program.derive(Ranks), program.derive(Placement)
    if not ranks.are_several:
        return
    if placement.unselected:
        first = placement.unselected[0]
        when = "`set_device` comes later" if placement.selections else "nothing calls `set_device`"
        yield propose(NO_SET_DEVICE, first, f"{when}, so this is GPU 0 in every process", *_select(program, first))
    elif ranks.use_nccl and not placement.selections and not placement.sees_one_gpu and not program.trace.is_open:
        yield propose(GPU_ZERO, program.group_starts[0], "nothing calls `set_device`, so GPU 0 stays the current one")


def _select(program: Program, first: Op) -> list[Edit]:
    ranks, placement = program.derive(Ranks), program.derive(Placement)
    start = next(iter(program.trace.named(INIT_GROUP)), None)
    if start is None or start.time > first.time or placement.selections:
        return []
    named = [each.value for each in placement.indices() if each.op.name == DDP]
    is_by_rank = all(is_local_rank(each) or is_global_rank(each) for each in named)
    if not (ranks.come_from_torchrun and ranks.use_nccl and is_by_rank) or any(
        map(placement.wrong_device_ids, ranks.wraps)
    ):
        return []
    return [selection_before(program, start)]


def selection_before(program: Program, start: Op) -> Edit:
    code = f"@torch.cuda.set_device({_local_rank(program, start.place)})"
    if not program.derive(Ranks).use_nccl:
        code = f"if @torch.cuda.is_available():\n    {code}"
    return Insert(start.place.source, start.place.statement, code)


def wraps(program: Program) -> Iterator[Proposal]:
    placement = program.derive(Placement)
    for wrap in (each for each in program.derive(Ranks).wraps if each.kind == DDP):
        moves = [op for op in program.trace.named(".cuda", ".to") if may_be(op.args[0], wrap.value)]
        if moves and placement.is_on_cpu(wrap):
            message = "the model is still on the CPU when it is wrapped"
            yield propose(MOVED_AFTER_WRAP, wrap, message, *_move_first(program, wrap))
        if what := placement.wrong_device_ids(wrap):
            is_selected = any(op.time < wrap.value.time for op in placement.selections)
            edits = []
            if is_selected and isinstance(wrap.node, ast.Call) and "output_device" not in wrap.init.kwargs:
                code = "[@torch.cuda.current_device()]"
                edits.append(SetArgument(wrap.place.source, wrap.node, "device_ids", code, 1))
            yield propose(DEVICE_IDS, wrap, f"`device_ids` names {what}", *edits)


def _move_first(program: Program, wrap: Wrap) -> list[Edit]:
    move, module, source = later_move(program, wrap), argument_node(wrap.node, 0, "module"), wrap.place.source
    if move is None or module is None or not isinstance(wrap.node, ast.Call):
        return []
    given = [*move.call.args, *(each.value for each in move.call.keywords)]
    if move.device is None and given and not move.is_chained:
        return []
    method = "cuda" if move.device is None else "to"
    named = parts(device=given[0]) if given else ()
    edits: list[Edit] = [Replace(source, module, f"$it.{method}({'$device' if given else ''})", parts=named)]
    if move.is_chained:
        edits.append(Replace(source, move.call, "$wrap", parts=parts(wrap=wrap.node)))
    elif move.is_next:
        edits.append(ReplaceStatement(source, move.statement, ""))
    return edits


def cpu_collectives(program: Program) -> Iterator[Proposal]:
    for op in program.derive(Placement).cpu_collectives():
        yield propose(CPU_COLLECTIVE, op, "this tensor is on the CPU, and the backend is NCCL")
