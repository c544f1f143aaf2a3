"""Each rank stays on its own GPU."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import DropArgument, Edit, Replace, ReplaceStatement, SetArgument
from codemods.findings import Code
from codemods.index.syntax import argument_node, block_of
from codemods.index.values import Op, Place, Value, constant, options
from codemods.model.facts import is_statement
from codemods.model.gpu_choices import (
    JOINS_TEXT,
    device_options,
    is_built_text,
    is_fixed_text,
    is_migrating,
    is_number,
    is_own,
    is_replaced_default,
    loses_index,
    may_be_gpu,
    names_gpu,
)
from codemods.model.launch import rank_guards
from codemods.model.loaded_tensors import (
    is_moved_to_a_gpu,
    lands_where_saved,
    leaves_gpu_0,
    unpickled_weights,
    used_in_place,
)
from codemods.model.placement import Placement
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.shares import operand_node
from codemods.model.threads import moves_in_threads
from codemods.model.unfollowed_gpus import unfollowed_gpus
from codemods.rules.base import PARALLEL, At, Proposal, propose

FIXED_DEVICE = Code(
    "DDP160",
    "fixed-device",
    "warning",
    "A GPU that is named in the code or by an option is the same one for every process, so they all crowd onto it.",
    "Say plain `cuda`, which means the process's own GPU. Choose the GPUs with `CUDA_VISIBLE_DEVICES`.",
)
NO_MAP_LOCATION = Code(
    "DDP161",
    "no-map-location",
    "warning",
    "`torch.load` puts tensors back on the GPU that saved them, so every process takes memory on GPU 0.",
    "Pass `map_location`.",
)
GPU_IN_THREAD = Code(
    "DDP162",
    "gpu-in-thread",
    "warning",
    "Each thread has its own current GPU, and a new one starts on GPU 0. What it moves to plain `cuda` lands there in "
    "every process.",
    "Call `torch.cuda.set_device(local_rank)` first thing in the thread.",
)
CODES = (FIXED_DEVICE, NO_MAP_LOCATION, GPU_IN_THREAD)

_CROWDED = "every process would use this one GPU"
_SET_DEVICE = "torch.cuda.set_device"
_INDEXED = {".cuda": 1, "torch.cuda.device": 0}
_POSITIONS = {
    **_INDEXED,
    **dict.fromkeys(("torch.set_default_device", "torch.cuda.Stream", "torch.Generator"), 0),
    **dict.fromkeys((".to", "torch.load", "torch.jit.load"), 1),
}
_KEYWORDS = ("device", "map_location")


def fixed_devices(program: Program) -> Iterator[Proposal]:
    if not program.runs_on_ranks or program.derive(Placement).sees_one_gpu:
        return
    choices = list(_in_set_device(program))
    replaced = {edit.node for _, edit in choices if isinstance(edit, Replace) and "$it" not in edit.code}
    texts = (each for each in _in_texts(program) if each[0].node not in replaced)
    for at, edit in (*texts, *choices, *_in_calls(program), *_in_options(program)):
        if (
            not at.place.dormant
            and not rank_guards(program, at.place)
            and not program.derive(Ranks).may_differ(at.place)
        ):
            yield propose(FIXED_DEVICE, at, _CROWDED, edit, group=PARALLEL * program.leaves_data_parallel)
    for source, node in unfollowed_gpus(program) if program.leaves_data_parallel else ():
        edit = Replace(source, node, "'cuda'" if node.value in (0, "cuda:0") else "@own_gpu($it)")
        yield Proposal(FIXED_DEVICE, source, node, _CROWDED, (edit,), PARALLEL)


def threads(program: Program) -> Iterator[Proposal]:
    if program.runs_on_ranks and not program.derive(Placement).sees_one_gpu:
        for source, node in moves_in_threads(program):
            yield Proposal(GPU_IN_THREAD, source, node, "this runs in another thread, where `cuda` means GPU 0")


def _in_texts(program: Program) -> Iterator[tuple[At, Edit]]:
    built: list[tuple[ast.AST, Place, bool]] = []
    settled = {op.node for op in program.trace.named("helper.own_gpu")}
    for node, place in program.trace.device_texts:
        is_settled = place.source.parents.get(node) in settled or is_replaced_default(program, node, place)
        if is_fixed_text(node.value) and not is_settled:
            built.append((node, place, node.value == "cuda:0"))
    for op in program.trace.named(*JOINS_TEXT) if is_migrating(program) else ():
        if is_built_text(op) and not is_own(program, op):
            built.append((op.node, op.place, False))
    for written, place, is_first in built:
        if isinstance(written, ast.expr) and not _is_key(written, place.source.parents.get(written)):
            keeps_choice = program.must_work_alone(place.statement) and not is_first
            yield At(written, place), Replace(place.source, written, "@own_gpu($it)" if keeps_choice else "'cuda'")


def _is_key(node: ast.expr, parent: ast.AST | None) -> bool:
    """In a `map_location`, a key names the GPU that saved the file."""
    return (type(parent) is ast.Dict and node in parent.keys) or (type(parent) is ast.DictComp and node is parent.key)


def _in_options(program: Program) -> Iterator[tuple[At, Edit]]:
    for op in program.derive(device_options):
        if isinstance(op.node, ast.Call):
            yield At(op.node, op.place), SetArgument(op.place.source, op.node, "type", "@own_gpu")


def _in_set_device(program: Program) -> Iterator[tuple[At, Edit]]:
    """Unlike the other calls, this one raises for a plain `cuda`."""
    for op in program.trace.named(_SET_DEVICE):
        at, source, statement = At(op.node, op.place), op.place.source, op.place.statement
        value, written = op.argument(0, "device"), argument_node(op.node, 0, "device")
        if value is None or written is None:
            continue
        if not (is_text := loses_index(program, value)) and not names_gpu(program, value):
            continue
        if is_migrating(program) and program.is_shared(statement):
            code = "@torch.device($it).index or @get_local_rank()" if is_text else "@own_gpu($it)"
            yield at, Replace(source, written, code)
        elif is_migrating(program) and is_statement(op) and len(block_of(source, statement)) > 1:
            yield at, ReplaceStatement(source, statement, "")
        else:
            yield at, Replace(source, written, "@get_local_rank()")


def _in_calls(program: Program) -> Iterator[tuple[At, Edit]]:
    for op in program.trace.named_or_given((*_POSITIONS, "torch.device"), *_KEYWORDS):
        if op.name == _SET_DEVICE:
            continue
        position = _device_position(op)
        if position is None or (written := operand_node(op, position)) is None or not isinstance(op.node, ast.Call):
            continue
        value = op.kwargs[position] if isinstance(position, str) else op.args[position]
        if op.name in _INDEXED or (op.name == "torch.device" and position in (1, "index")):
            is_fixed = names_gpu(program, value)
            is_optional = op.name in (".cuda", "torch.device") and (
                isinstance(position, str) or written is op.node.args[-1]
            )
        else:
            is_fixed, is_optional = may_be_gpu(program, value), False
        if is_fixed:
            yield At(op.node, op.place), _unfixed(program, op, value, written, is_optional)


def _device_position(op: Op) -> int | str | None:
    for keyword in ("index",) if op.name == "torch.device" and "index" in op.kwargs else _KEYWORDS:
        if keyword in op.kwargs:
            return keyword
    position = _POSITIONS.get(op.name, len(op.args) - 1)
    return position if 0 <= position < len(op.args) else None


def _unfixed(program: Program, op: Op, value: Value, written: ast.expr, is_optional: bool) -> Edit:
    """`is_optional`: without this argument the call means the current GPU."""
    source, statement = op.place.source, op.place.statement
    is_first = getattr(constant(value), "value", None) == 0
    is_free = (is_number(value) or len(options(value)) == 1) and (is_first or not program.must_work_alone(statement))
    if is_free and is_optional and isinstance(op.node, ast.Call):
        return DropArgument(source, op.node, written)
    if is_free and is_number(value):
        return Replace(source, written, "'cuda'")
    return Replace(source, written, "@own_gpu($it)")


def map_location(program: Program) -> Iterator[Proposal]:
    loads = program.trace.named("torch.load", "torch.jit.load") if program.runs_on_ranks else ()
    for op in filter(lands_where_saved, loads):
        if rank_guards(program, op.place) or program.derive(Ranks).may_differ(op.place):
            continue
        edits = _mapped(program, op, op.node) if isinstance(op.node, ast.Call) else []
        yield propose(NO_MAP_LOCATION, op, "this loads onto the GPU that saved the file", *edits)
    for op in unpickled_weights(program) if program.leaves_data_parallel else ():
        yield propose(NO_MAP_LOCATION, op, "a pickle's tensors land on the GPU that saved them: use `torch.save`")


def _mapped(program: Program, load: Op, call: ast.Call) -> list[Edit]:
    source, written = load.place.source, argument_node(call, 1, "map_location")
    runs = program.trace.by_node[call]
    if written is None and any("**" in run.kwargs or run.argument(1, "map_location") for run in runs):
        return []
    if load.name == "torch.jit.load":  # which takes no function, so we cannot keep apart what was saved on a CPU
        is_moved = written is None and all(is_moved_to_a_gpu(program, run) for run in runs if run.name == load.name)
        return [SetArgument(source, call, "map_location", "'cpu'")] * is_moved
    if written is None or _is_none(written):
        runners = [program, *(each for each in program.others_at(load.place.statement) if each.runs_on_ranks)]
        code = "@to_own_gpu" if any(call in each.derive(used_in_place) for each in runners) else "'cpu'"
        return [SetArgument(source, call, "map_location", code, 1 if written else None)]
    if isinstance(written, ast.IfExp) and (arms := list(filter(_is_none, (written.body, written.orelse)))):
        return [Replace(source, arm, "@to_own_gpu") for arm in arms]
    given = [each for run in runs for each in options(run.argument(1, "map_location"))]
    if all(map(leaves_gpu_0, given)):
        return [Replace(source, written, "{'cuda:0': 'cuda', **$it}")]
    return [] if any(map(leaves_gpu_0, given)) else [Replace(source, written, "$it or @to_own_gpu")]


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None
