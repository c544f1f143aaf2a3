"""What the script asks of an experiment tracker's run, which rank 0 alone will have."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.expressions import OPERATOR_NAMES
from codemods.index.names import READS, RECORDS, RUNS_WITH_A_MODE, TRACKERS, WANDB_FACTS, WANDB_FILES
from codemods.index.values import Lib, Op, Value, all_origins, inputs, key_of, operands, options, root_of
from codemods.model.effects import Effects
from codemods.model.file_calls import LOGGERS
from codemods.model.launch import all_ranks_meet, rank_guards
from codemods.model.program import Program

_GLOBAL_RUNS = ("wandb.run", "wandb.summary", "wandb.run.summary")
_PARTS = ("info", "data", "summary", ".get_path", ".get_entry")  # these answer nothing, and are asked in turn
_QUESTIONS = ("mlflow.get_artifact_uri", "wandb.summary.get", "wandb.run.summary.get")
_DOWNLOADS = (".download", ".file", ".use_model", "wandb.use_model", "wandb.run.use_model")
_COMPUTING = ("torch.*", "torchvision.*", "numpy.*", "random.*")
_REFUSE_A_STAND_IN = (*OPERATOR_NAMES, "os.path.*", "pathlib.Path", "builtins.int", "builtins.float")


def answers(program: Program) -> list[Op]:
    """Those that the other ranks need too. Most only go into a log or a checkpoint."""
    runs = [op for op in program.trace.named(*TRACKERS, *RUNS_WITH_A_MODE) if not rank_guards(program, op.place)]
    asked = [op for op in _asked(program, runs) if all_ranks_meet(program, op.place)] if runs else []
    if not asked:
        return []
    needed = all_origins(_steering(program), last=set(asked))
    writing = {each.place.statement for each in program.derive(Effects).writes}
    strict = (op for op in program.trace.named(*_REFUSE_A_STAND_IN) if op.place.statement not in writing)
    needed.update(each for op in strict for each in operands(op) if not _is_wandb_fact(each))
    return [op for op in asked if op.name in _DOWNLOADS or op in needed]


def is_safe_to_ask(op: Op) -> bool:
    """Whether the other ranks' stand-in gives some answer, and not an error."""
    makers = [root_of(each) for each in options(op.args[0])] if op.args else [op]
    return _is_wandb_fact(op) or all(type(each) is Op and each.name in TRACKERS for each in makers)


def _is_wandb_fact(value: Value) -> bool:
    if type(value) is not Op or key_of(value) not in WANDB_FACTS:
        return False
    return all(getattr(each, "name", "") in ("wandb.run", "wandb.init") for each in options(value.args[0]))


def _asked(program: Program, runs: list[Op]) -> Iterator[Op]:
    records: set[Value] = {*runs}
    for op in program.trace.between(runs[0].time, program.trace.ops[-1].time):
        is_on_record = (op.name in READS or op.name[0] == ".") and any(
            each in records or (type(each) is Lib and each.name in _GLOBAL_RUNS) for each in options(op.args[0])
        )
        if not (is_on_record or (op.name[0] != "." and op.name in (*RECORDS, *_QUESTIONS, *_DOWNLOADS))):
            continue
        is_part = op.name in RECORDS or (key_of(op) or op.name) in _PARTS or _is_neptune_field(op)
        records.update([op] * is_part)
        if (op.name in WANDB_FILES or not is_part) and key_of(op) != "config" and not op.place.dormant:
            yield op


def _is_neptune_field(op: Op) -> bool:
    return op.name == "item" and getattr(root_of(op), "name", "").startswith("neptune.")


def _steering(program: Program) -> Iterator[Value]:
    """The tests, counts, paths and operands that every rank acts on."""
    trace, effects = program.trace, program.derive(Effects)
    yield from (guard.test for guard in trace.guards)
    yield from (loop.over for loop in trace.loops if loop.over)
    yield from (each.path for each in (*effects.reads, *effects.probes, *effects.folders) if each.path)
    writes = {each.op for each in effects.changes}
    computing = (op for op in trace.named(*_COMPUTING) if op not in writes and op.name not in LOGGERS)
    yield from (each for op in computing for each in inputs(op))
    yield from (each for optimizer in program.optimizers for each in inputs(optimizer.init))
    yield from (each.loss for each in program.backwards)
    yield from (each.new for each in trace.writes_to(("[]", "lr")) if each.new)
