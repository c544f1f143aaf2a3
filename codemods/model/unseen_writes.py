"""Calls of libraries that we do not know, which seem to write a file.

A name is all that there is to go by, so this only ever leads to asking a person.
"""

from __future__ import annotations

import re
from functools import cache

from codemods.index.libraries import is_unseen_function
from codemods.index.texts import patterns
from codemods.index.values import Op, Value, inputs, is_op, options, root_of
from codemods.model import file_calls as calls
from codemods.model.access import Access
from codemods.model.effects import Effects, is_stream
from codemods.model.facts import is_statement
from codemods.model.program import Program

_SAVES = re.compile(r"(save|export|upload)(?!_for_|_hyperparameters)", re.IGNORECASE)
_SAVES_TO_A_PATH = re.compile(r".*(save|write|dump|export|copy_file|render|summary)|to_", re.IGNORECASE)
_FILE_NAME = re.compile(r"\S*\.[a-z]\w{0,7}")
_HANDLED = ("helper.", "tqdm.", "wandb.", "logging.", "sys.", *calls.LOGGERS)


def unseen_writes(program: Program) -> list[Op]:
    effects = program.derive(Effects)
    known = {each.op for each in (*effects.changes, *effects.preparations)}
    streams = {each.op for each in effects.opened}
    found = []
    for op in program.trace.where(_may_write):
        is_for_effect = is_statement(op) or op.name.rpartition(".")[2].startswith("save_")
        if op in known or op.result or not is_for_effect or not _is_unseen(op):
            continue
        given = [each for value in inputs(op) for each in options(value)]
        if any(is_stream(each) or root_of(each) in streams for each in given):
            continue
        path = next(filter(_is_path, given), None)
        if (path or _SAVES.match(op.name.rpartition(".")[2])) and effects.on_every_rank(Access(op, path, None)):
            found.append(op)
    return found


@cache
def _may_write(name: str) -> bool:
    last = name.rpartition(".")[2]
    return "." in name and bool(_SAVES.match(last) or _SAVES_TO_A_PATH.match(last))


def _is_unseen(op: Op) -> bool:
    makers = [root_of(each) for each in options(op.args[0])] if op.name.startswith(".") else [op]
    names = (each.name for each in makers if type(each) is Op)
    return any(is_unseen_function(name) and not name.startswith(_HANDLED) for name in names)


def _is_path(value: Value) -> bool:
    return is_op(value, "os.path.join", "pathlib.Path") or any(map(_FILE_NAME.fullmatch, patterns(value)))
