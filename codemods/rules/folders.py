"""Folders that every process would make."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.blocks import statements
from codemods.edits import Edit, Enclose, Insert, KeepBlock, Replace, SetArgument, parts
from codemods.findings import Code
from codemods.index.syntax import argument_node
from codemods.index.values import Place
from codemods.model.access import Access, allows_existing
from codemods.model.effects import Effects
from codemods.model.file_races import FileRaces
from codemods.model.preparing import attempt_around, shared_outcomes
from codemods.model.program import Program
from codemods.model.ranks import is_on_ranks
from codemods.model.skipping import Skipping
from codemods.rules.base import Proposal, propose
from codemods.rules.rank_zero import ON_MAIN, for_all_ranks

FOLDER_RACE = Code(
    "DDP171",
    "folder-race",
    "warning",
    "All processes find the folder missing, and all but one then fail to make it.",
    "Use `os.makedirs(path, exist_ok=True)`.",
)
CODES = (FOLDER_RACE,)


def races(program: Program) -> Iterator[Proposal]:
    effects = program.derive(Effects)
    for each in effects.folders if program.runs_on_ranks else ():
        op, call, source = each.op, each.node, each.place.source
        if allows_existing(each) or not effects.on_every_rank(each) or not isinstance(call, ast.Call):
            continue
        if each in program.derive(shared_outcomes):
            yield propose(FOLDER_RACE, each, "all processes but one would find this folder made", *for_all_ranks(each))
            continue
        if attempt_around(each.place) and _tries_other_names(each.place):
            yield propose(FOLDER_RACE, each, "each process would take a folder of its own here")
        if attempt_around(each.place) or (
            not program.leaves_data_parallel
            and program.trace.named("torch.multiprocessing.*")
            and not is_on_ranks(program, op)
        ):
            continue
        parent = source.parents[each.place.statement]
        probes = [
            probe
            for probe in effects.probes
            if probe.place.statement is parent and probe.op not in program.derive(FileRaces).unstable_names
        ]
        edits: list[Edit] = []
        if op.name == "os.mkdir" and (path := argument_node(call, 0, "path")) is not None:
            named = {"path": path} | ({"mode": mode} if (mode := argument_node(call, 1, "mode")) else {})
            code = f"@os.makedirs({', '.join(f'${name}' for name in named)}, exist_ok=True)"
            edits.append(Replace(source, call, code, parts=parts(**named)))
        else:
            edits.append(SetArgument(source, call, "exist_ok", "True", 2 if op.name == "os.makedirs" else None))
        if (
            isinstance(parent, ast.If)
            and len(parent.body) == 1
            and not parent.orelse
            and _asks_only(parent, probes, each)
        ):
            edits.append(KeepBlock(source, parent))
        elif (
            effects.refuses_reuse(each) and program.leaves_data_parallel and isinstance(each.place.statement, ast.Expr)
        ):
            # It refused to reuse a folder, and must go on doing so.
            statement = each.place.statement
            guarded = Enclose(source, statement, statement, ON_MAIN)
            is_skippable = program.derive(Skipping).is_skippable(op)
            edits = [
                guarded if is_skippable else Replace(source, call.func, "@main_only($it)"),
                Insert(source, statement, "@wait_for_main_process()", after=True),
            ]
        yield propose(FOLDER_RACE, each, "the processes race to make this folder", *edits)


def _asks_only(test: ast.If, probes: list[Access], folder: Access) -> bool:
    asked = test.test.operand if isinstance(test.test, ast.UnaryOp) and isinstance(test.test.op, ast.Not) else None
    is_elif = getattr(folder.place.source.parents[test], "orelse", None) == [test]
    paths = {ast.unparse(probe.written) for probe in probes if probe.node is asked and probe.written}
    return not is_elif and folder.written is not None and ast.unparse(folder.written) in paths


def _tries_other_names(place: Place) -> bool:
    """Whether a loop ends as soon as the folder could be made."""
    attempt = place.source.parents[place.statement]
    is_looping = any(loop.place.frame is place.frame for loop in place.loops)
    success = statements([*getattr(attempt, "body", ()), *getattr(attempt, "orelse", ())])
    return is_looping and any(isinstance(each, (ast.Break, ast.Return)) for each in success)
