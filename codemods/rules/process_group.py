"""Start-up and teardown of the process group."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import DropArgument, Edit, Insert, Replace, ReplaceStatement, SetArgument, parts
from codemods.findings import Code
from codemods.index.expectations import environment_variable, is_local_rank_option, option_name
from codemods.index.names import APEX_DDP, INIT_GROUP
from codemods.index.syntax import argument_node, has_unpacking
from codemods.index.values import constant, key_of
from codemods.model.own_switches import optional_starts
from codemods.model.program import Program
from codemods.model.startup import Startup
from codemods.model.visible_gpus import Choosing
from codemods.rules.base import PARALLEL, At, Proposal, propose

NO_PROCESS_GROUP = Code(
    "DDP110",
    "no-process-group",
    "warning",
    "Each process must take its own GPU and join the others before it uses either.",
    "Call `torch.cuda.set_device` and `init_process_group` at the start, and `destroy_process_group` at the end.",
)
LATE_VISIBLE_DEVICES = Code(
    "DDP111",
    "late-visible-devices",
    "blocker",
    "`CUDA_VISIBLE_DEVICES` counts only if it is set before CUDA starts, and the process group starts CUDA.",
    "Set it at the top of the script, or on the command line.",
)
LOCAL_RANK_OPTION = Code(
    "DDP112",
    "local-rank-option",
    "warning",
    "torchrun passes no `--local_rank`. Every process keeps the default, and they all take one GPU or train alone.",
    "Default the option to the `LOCAL_RANK` environment variable.",
)
NEEDS_LAUNCHER = Code(
    "DDP113",
    "needs-launcher",
    "warning",
    "`init_process_group` raises when no launcher has set `RANK`, so the script cannot be tried with plain python.",
    "Fall back to a group of one process.",
)
OPTIONAL_GROUP = Code(
    "DDP114",
    "optional-group",
    "warning",
    "The script uses DDP if it has a process group, and DataParallel if not. Under torchrun without the option that "
    "starts the group, every process trains a model of its own on all the GPUs.",
    "Start the group whenever `WORLD_SIZE` is set, or always pass that option.",
)
CODES = (NO_PROCESS_GROUP, LATE_VISIBLE_DEVICES, LOCAL_RANK_OPTION, NEEDS_LAUNCHER, OPTIONAL_GROUP)
_START, _STOP = "@init_distributed()", "@torch.distributed.destroy_process_group()"


def start_and_stop(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel or program.is_distributed:
        return
    startup, source = program.derive(Startup), program.entry
    if startup.too_late is not None and not startup.advanced:
        yield propose(LATE_VISIBLE_DEVICES, startup.too_late, "this is set after the processes must have joined")
    edits: list[Edit] = list(_starts(program, startup))
    for order, choosing in enumerate(startup.advanced, -9 - len(startup.advanced)):
        edits += _advanced(startup, choosing, order)
    if startup.last is not None:
        code = f"if @torch.distributed.is_initialized():\n    {_STOP}" if startup.inside else _STOP
        edits.append(Insert(source, startup.last, code, after=True, order=9))
    yield propose(
        NO_PROCESS_GROUP,
        At(startup.place.statement, startup.place),
        "the processes must join here",
        *edits,
        group=PARALLEL,
    )


def at_start(startup: Startup, code: str, order: int) -> Insert:
    if inside := startup.inside:
        return Insert(inside.source, inside.statement, code, after=True, order=order)
    return Insert(startup.program.entry, startup.place.statement, startup.guarded(code), order=order)


def _starts(program: Program, startup: Startup) -> Iterator[Edit]:
    if not (startup.inside and program.must_work_alone(startup.inside.statement)):
        yield at_start(startup, _START, -9)
        return
    # The other script must get no group. Ours needs one under plain python too, and gloo leaves CUDA alone.
    yield at_start(startup, f"if @get_world_size() > 1:\n    {_START}", -9)
    alone = "@torch.distributed.init_process_group('gloo', store=@torch.distributed.HashStore(), rank=0, world_size=1)"
    yield Insert(
        program.entry, startup.place.statement, startup.guarded(f"if @get_world_size() == 1:\n    {alone}"), order=-9
    )


def _advanced(startup: Startup, choosing: Choosing, order: int) -> list[Edit]:
    """An assignment under a test is repeated, so that its branch stays as it is."""
    source, (statement, tests) = startup.program.entry, choosing
    named = parts(variable=statement.targets[0], gpus=statement.value)
    named += tuple((f"test{at}", test) for at, (test, _) in enumerate(tests))
    condition = " and ".join(f"{'not ' * (not is_taken)}$test{at}" for at, (_, is_taken) in enumerate(tests))
    code = f"if {condition}:\n    $variable = $gpus" if tests else "$variable = $gpus"
    early = Insert(source, startup.place.statement, code, order=order, parts=named)
    return [early] if tests else [early, ReplaceStatement(source, statement, "")]


def optional_group(program: Program) -> Iterator[Proposal]:
    for op in optional_starts(program)[:1] if program.trains else ():
        yield propose(OPTIONAL_GROUP, op, "torchrun alone does not get here")


def local_rank_option(program: Program) -> Iterator[Proposal]:
    trace = program.trace
    if not program.is_distributed or trace.named("torch.multiprocessing.*"):
        return
    reads = trace.named("item", "os.environ.get", "os.getenv", dormant=True)
    if any(environment_variable(op) == "LOCAL_RANK" for op in reads) or not any(
        map(is_local_rank_option, trace.named("attr", dormant=True))
    ):
        return
    for op in trace.named(".add_argument"):
        if option_name(op) == "local_rank" and isinstance(op.node, ast.Call):
            source, required = op.place.source, argument_node(op.node, None, "required")
            default = getattr(constant(op.kwargs.get("default")), "value", None)
            code = f"int(@os.environ.get('LOCAL_RANK', {'$it' if default is not None else 0}))"
            if default is None and "default" in op.kwargs:
                code = "int(@os.environ['LOCAL_RANK']) if 'LOCAL_RANK' in @os.environ else $it"
            edits: list[Edit] = [
                SetArgument(source, op.node, "default", code),
                *([DropArgument(source, op.node, required)] if required else []),
            ]
            yield propose(
                LOCAL_RANK_OPTION,
                op,
                "torchrun does not pass this option",
                *edits,
                group=PARALLEL * program.leaves_data_parallel,
                exclusive=any(map(_keeps_default_rank, program.others_at(op.place.statement))),
            )


def _keeps_default_rank(program: Program) -> bool:
    """Whether it reads the option, but has no group of its own: we migrate it as if every rank got the default."""
    reads = (op for op in program.trace.named("attr") if key_of(op) == "local_rank")
    return not program.trace.named(INIT_GROUP) and any(reads)


def plain_python(program: Program) -> Iterator[Proposal]:
    """Only while a program is moved off apex's wrapper: a native one is free to insist on a launcher."""
    if not any(wrap.kind == APEX_DDP for wrap in program.wraps) or program.trace.named("torch.multiprocessing.*"):
        return
    for op in program.trace.named(INIT_GROUP):
        call, backend = op.node, argument_node(op.node, 0, "backend")
        method = (
            getattr(constant(op.kwargs.get("init_method")), "value", None) if "init_method" in op.kwargs else "env://"
        )
        is_plain = len(op.args) <= 1 and op.kwargs.keys() <= {"backend", "init_method"} and method == "env://"
        if (
            isinstance(call, ast.Call)
            and backend
            and is_plain
            and not has_unpacking(call)
            and all(g in program.wraps[0].place.guards and not g.decided for g in op.place.guards)
        ):
            code = f"$start({'backend=' * (not op.args)}$backend, **@launched_alone())"
            yield propose(
                NEEDS_LAUNCHER,
                op,
                "this fails under plain python",
                Replace(op.place.source, call, code, parts=parts(start=call.func, backend=backend)),
            )
