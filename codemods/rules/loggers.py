"""Rank 0 alone keeps experiment logs and shows progress bars."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Insert, Replace, SetArgument, parts
from codemods.findings import Code
from codemods.index.names import PROGRESS_BARS, RUNS_WITH_A_MODE, WANDB_FILES
from codemods.index.syntax import argument_node, assigned_value, has_unpacking, targets
from codemods.index.values import Op, is_wrapper, options
from codemods.model.file_calls import LOGGERS
from codemods.model.file_races import FileRaces
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.skipping import Skipping
from codemods.model.trackers import answers, is_safe_to_ask
from codemods.rules.base import Proposal, propose
from codemods.rules.rank_zero import EVERY_RANK_WRITES

LONE_RECORD = Code(
    "DDP177",
    "lone-record",
    "warning",
    "Only rank 0 has the real run of an experiment tracker. The others get another name and folder from it, no files, "
    "and never hear that the run was resumed.",
    "Let rank 0 ask, and send the answer to the others.",
)
CODES = (LONE_RECORD,)

_OTHER_RUNS = ("clearml.Task.init", "trackio.init", "neptune.create_experiment")
# A bar that is disabled does not count, and lacks the rest.
_PROGRESS = ("n", "last_print_n", "format_dict", "desc", "postfix", "start_t")


def loggers(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    for op in program.trace.named(*LOGGERS, *PROGRESS_BARS, *RUNS_WITH_A_MODE, *_OTHER_RUNS):
        if not isinstance(op.node, ast.Call) or rank_guards(program, op.place):
            continue
        if op.name in LOGGERS:
            yield propose(EVERY_RANK_WRITES, op, "every process logs here", *_writer(program, op, op.node))
        elif op.name in _OTHER_RUNS:
            yield propose(EVERY_RANK_WRITES, op, "every process starts a run of its own here")
        elif op.name in RUNS_WITH_A_MODE:
            yield propose(EVERY_RANK_WRITES, op, "every process logs here", *_mode(op, op.node))
        elif edit := _switch(op, op.node):
            yield propose(EVERY_RANK_WRITES, op, "every process logs here", edit)
    for op in program.trace.named(".add_graph", "torch.onnx.export"):
        position = int(op.name.startswith("."))
        if (model := operand_node(op, position)) is not None and any(map(is_wrapper, options(op.args[position]))):
            edit = Replace(op.place.source, model, "@unwrapped($it)")
            yield propose(EVERY_RANK_WRITES, op, "rank 0 alone will run this model, so not through its wrapper", edit)


def trackers(program: Program) -> Iterator[Proposal]:
    for op in program.derive(answers) if program.leaves_data_parallel else ():
        if op.name in WANDB_FILES:
            yield propose(LONE_RECORD, op, "this is None on the other processes: send them the file's path")
        elif isinstance(op.node, ast.expr):
            asked = "$it" if is_safe_to_ask(op) else "$it if @is_main_process() else None"
            edit = Replace(op.place.source, op.node, f"@from_rank_zero({asked})")
            yield propose(LONE_RECORD, op, "the other processes would get a stand-in's answer", edit)


def _writer(program: Program, op: Op, call: ast.Call) -> Iterator[Edit]:
    source, statement = op.place.source, op.place.statement
    keys = program.derive(FileRaces).logger_folders.get(op, ())
    is_assigned = assigned_value(statement) is call
    if op.result is not None or (keys and not is_assigned):
        # A subclass's own methods must still run, so the other ranks get a real writer too.
        folder = argument_node(call, 0, "log_dir") or argument_node(call, None, "logdir")
        is_plain = op.name.endswith("SummaryWriter") and not keys and len(op.args) == len(call.args)
        yield from [Replace(source, folder, "@scratch_off_main($it)")] if folder and is_plain else ()
        return
    if program.derive(Skipping).has_skippable_arguments(op):
        yield Replace(source, call, "$it if @is_main_process() else @Silent()")
    else:
        yield Replace(source, call.func, "($it if @is_main_process() else @Silent())")
    for key in keys:
        code = f"$writer.{key} = @from_rank_zero($writer.{key})"
        yield Insert(source, statement, code, after=True, parts=parts(writer=targets(statement)[0]))


def _mode(op: Op, call: ast.Call) -> Iterator[Edit]:
    """Settings that come through `**` often hold a mode, and a second one would raise."""
    source, spread = op.place.source, [each.value for each in call.keywords if each.arg is None]
    written = argument_node(call, None, "mode")
    if written or not spread:
        yield SetArgument(source, call, "mode", f"{'$it' if written else None} if @is_main_process() else 'disabled'")
    elif len(spread) == 1:
        yield Replace(source, spread[0], "{**$it, **({} if @is_main_process() else {'mode': 'disabled'})}")


def _switch(op: Op, call: ast.Call) -> Edit | None:
    source = op.place.source
    if "disable" in op.kwargs or has_unpacking(call):
        return None
    if (op.result or op).slots.keys().isdisjoint(_PROGRESS):
        return SetArgument(source, call, "disable", "not @is_main_process()")
    stream = "$it" if "file" in op.kwargs else None
    return SetArgument(source, call, "file", f"{stream} if @is_main_process() else open(@os.devnull, 'w')")
