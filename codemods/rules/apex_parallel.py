"""apex's DistributedDataParallel, SyncBatchNorm and Reducer."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import DropArgument, Edit, Insert, Replace, ReplaceStatement, SetArgument, parts
from codemods.index.names import APEX_DDP, DDP
from codemods.index.syntax import has_unpacking, is_repeatable, statement_of
from codemods.index.values import Object, Op, members, options
from codemods.model.amp_gradients import Gradients
from codemods.model.amp_names import Use, apex_names
from codemods.model.amp_wraps import may_have_buffers, may_leave_weights_unused, unsynchronised, used_before_conversion
from codemods.model.facts import Wrap
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, bound, literal, say, swap_name, uses
from codemods.rules.base import Proposal, propose
from codemods.source import Source

_DDP_ARGUMENTS = (
    *("module", "message_size", "delay_allreduce", "shared_param", "allreduce_trigger_params"),
    *("retain_allreduce_buffers", "allreduce_always_fp32", "num_allreduce_streams", "allreduce_communicators"),
    *("gradient_average", "gradient_predivide_factor", "gradient_average_split_factor", "prof"),
)
_NORM_ARGUMENTS = ("num_features", "eps", "momentum", "affine", "track_running_stats", "process_group")
_NORM_EXTRAS = ("channel_last", "fuse_relu")
_HELPERS = {
    "apex.parallel.Reducer": "@GradientReducer",
    "apex.parallel.create_syncbn_process_group": "@batch_norm_group",
}


def parallel(program: Program) -> Iterator[Proposal]:
    for use in uses(program, APEX_DDP):
        yield from _wrapper(program, use)
    for use in uses(program, *_HELPERS):
        edit = Replace(use.source, use.node, _HELPERS[use.name])
        yield say(codes.PARALLEL, use, f"`{use.member}` becomes plain torch code", edit)
    for use in uses(program, "apex.parallel.SyncBatchNorm", "apex.parallel.convert_syncbn_model"):
        yield from _batch_norm(program, use)
    if program.derive(apex_names).bindings:
        yield from _wrapper_members(program)
        yield from _type_tests(program)
        yield from _launcher(program)


def _wrapper(program: Program, use: Use) -> Iterator[Proposal]:
    wraps = [wrap for wrap in program.all_wraps if wrap.kind == APEX_DDP]
    direct = {each.call for each in uses(program, APEX_DDP)}
    built = [(use.source, use.call)] if use.call else [(w.place.source, w.node) for w in wraps if w.node not in direct]
    if isinstance(use.source.parents[use.node], ast.ClassDef):
        yield say(
            codes.NO_COUNTERPART, use, "apex's wrapper is subclassed, and torch's has other arguments and insides"
        )
        return
    edits = swap_name(program, use, DDP)
    for source, call in built:
        own = [wrap for wrap in wraps if wrap.node is call]
        if not isinstance(call, ast.Call) or not _is_written_out(program, call):
            message = "the arguments of apex's wrapper are not written out, or go to another class too"
            yield say(codes.NO_COUNTERPART, use, message)
            return
        edits += _wrapper_arguments(program, source, call, own)
        for op, problem in (each for wrap in own for each in unsynchronised(program, wrap)):
            yield propose(codes.NO_COUNTERPART, op, problem)
    yield say(codes.PARALLEL, use, "apex's DistributedDataParallel becomes torch's", *edits)


def _is_written_out(program: Program, call: ast.Call) -> bool:
    given = bound(call, _DDP_ARGUMENTS)
    is_shared = any(op.name != APEX_DDP and not op.place.dormant for op in program.trace.by_node.get(call, ()))
    if has_unpacking(call) or is_shared or "module" not in given:
        return False
    return literal(given.get("gradient_average"), True) is True or is_repeatable(given["module"])


def _wrapper_arguments(program: Program, source: Source, call: ast.Call, wraps: list[Wrap]) -> Iterator[Edit]:
    given = bound(call, _DDP_ARGUMENTS)
    yield from (DropArgument(source, call, node) for name, node in given.items() if name != "module")
    if (program.options.target_torch or (1, 9)) < (1, 9):  # these would spread the module over every GPU
        yield SetArgument(source, call, "device_ids", "[@torch.cuda.current_device()]")
    if not wraps or any(map(may_have_buffers, wraps)):
        yield SetArgument(source, call, "broadcast_buffers", "False")
    is_delayed = literal(given.get("delay_allreduce"), False) is not False
    if any(may_leave_weights_unused(program, wrap, is_delayed) for wrap in wraps) or (is_delayed and not wraps):
        yield SetArgument(source, call, "find_unused_parameters", "True")
    if (average := literal(given.get("gradient_average"), True)) is not True:
        divisor = ", $gradient_predivide_factor" if "gradient_predivide_factor" in given else ""
        code = ("if not $gradient_average:\n    " if average else "") + f"@sum_gradients($module{divisor})"
        yield Insert(source, statement_of(source, call), code, parts=parts(**given))


def _is_apex_wrapper(op: Op) -> bool:
    return any(isinstance(each, Object) and each.kind == APEX_DDP for each in options(op.args[0]))


def _type_tests(program: Program) -> Iterator[Proposal]:
    """apex's wrapper is no subclass of torch's."""
    for op in filter(_is_apex_wrapper, (each for each in program.trace.named("builtins.isinstance") if each.args)):
        asked = {getattr(each, "name", "") for each in members(op.args[1:], depth=2)}
        if DDP in asked and APEX_DDP not in asked:
            yield propose(codes.CHECK, op, "this was false for apex's wrapper, and now holds: saved keys may change")


def _wrapper_members(program: Program) -> Iterator[Proposal]:
    gradients = program.derive(Gradients)
    for source in {use.source for use in uses(program, APEX_DDP)}:
        for node in (each for each in source.parents if getattr(each, "attr", "") == "allreduce_buffers"):
            yield Proposal(codes.NO_COUNTERPART, source, node, "torch's wrapper has no `allreduce_buffers`")
    for op in filter(_is_apex_wrapper, gradients.ops(".disable_allreduce", ".enable_allreduce")):
        backward = next((each for each in gradients.backwards if each.time > op.time), None)
        forwards = [each for each in program.training_forwards if backward and each.time < backward.time]
        is_late = (
            bool(forwards)
            and forwards[-1].time < op.time
            and not any(forwards[-1].time < each.time < op.time for each in gradients.backwards)
        )
        owner, statement = getattr(getattr(op.node, "func", None), "value", None), op.place.statement
        if is_late or owner is None or not isinstance(statement, ast.Expr):
            yield propose(
                codes.NO_COUNTERPART, op, "torch's wrapper decides this at the forward pass: move the call above it"
            )
            continue
        code = f"$wrapper.require_backward_grad_sync = {op.name == '.enable_allreduce'}"
        edit = ReplaceStatement(op.place.source, statement, code, parts=parts(wrapper=owner))
        yield propose(codes.PARALLEL, op, f"`{op.name[1:]}` becomes the switch behind `no_sync`", edit, group=GROUP)


def _batch_norm(program: Program, use: Use) -> Iterator[Proposal]:
    is_class, call = use.member == "SyncBatchNorm", use.call
    signature = (*(_NORM_ARGUMENTS if is_class else ("module", "process_group")), *_NORM_EXTRAS)
    given = bound(call, signature) if call else {}
    runs = program.trace.named(use.name, dormant=True)
    hidden = [
        name
        for op in runs
        for name in _NORM_EXTRAS
        if (name in op.kwargs and not isinstance(op.node, ast.Call)) or (name in op.kwargs and not call)
    ]
    extras = [name for name in _NORM_EXTRAS if literal(given.get(name), False) is not False] + hidden
    takes_residual = any(op.args[2:] and op.args[0] in runs for op in program.trace.named("call"))
    if extras or (is_class and takes_residual):
        yield say(codes.NO_COUNTERPART, use, f"torch's SyncBatchNorm has no `{(extras or ['z'])[0]}`")
        return
    for op in () if is_class else runs:
        if reason := used_before_conversion(program, op):
            yield say(
                codes.NO_COUNTERPART,
                use,
                f"{reason} first. apex made new, trainable parameters here, and torch keeps the old ones",
            )
            return
    edits: list[Edit] = [DropArgument(use.source, call, given[name]) for name in _NORM_EXTRAS if call and name in given]
    if is_class:
        edits += swap_name(program, use, "torch.nn.SyncBatchNorm")
    else:
        edits.append(Replace(use.source, use.node, "@torch.nn.SyncBatchNorm.convert_sync_batchnorm"))
    yield say(codes.PARALLEL, use, f"`{use.member}` becomes torch's", *edits)


def _launcher(program: Program) -> Iterator[Proposal]:
    """apex's launcher passed `--rank` and `--world-size`. torchrun sets variables instead."""
    variables = {"--rank": "RANK", "--world-size": "WORLD_SIZE"}
    declared = {getattr(each, "value", None): op for op in program.trace.named(".add_argument") for each in op.args[1:]}
    reads_environment = any(
        name in frame.source.text for frame in program.trace.modules.values() for name in ("WORLD_SIZE", "RANK")
    )
    if (
        program.trace.named("torch.multiprocessing.*", "subprocess.*")
        or reads_environment
        or not variables.keys() <= declared.keys()
    ):
        return
    for option, variable in variables.items():
        op = declared[option]
        if isinstance(op.node, ast.Call) and "default" in op.kwargs:
            edit = SetArgument(op.place.source, op.node, "default", f'int(@os.environ.get("{variable}", $it))')
            yield propose(
                codes.PARALLEL, op, f"torchrun does not pass `{option}`, as `multiproc` did", edit, group=GROUP
            )
