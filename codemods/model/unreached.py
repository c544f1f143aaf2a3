"""Wraps that we cannot migrate, as no program gets to them or they are not torch's."""

from __future__ import annotations

import ast
import re

from codemods.index.syntax import statement_of
from codemods.index.values import Op
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.source import Source

_WRAP = re.compile(r"DataParallel\((?<!\wDataParallel\()")


def foreign_wraps(program: Program) -> list[Op]:
    """Where a model is split between GPUs by code that we cannot see, or by hand with DataParallel's own tools."""
    ops = program.trace.where(_may_split_a_model) if program.trace.named(".step") else []
    return [op for op in ops if wrapper_call(op.place) is None and program.backwards]


def _may_split_a_model(name: str) -> bool:
    """The name of an unseen class is all that there is to go by. It only ever leads to asking a person."""
    last = name.rpartition(".")[2]
    is_unseen = "DataParallel" in last and not re.search("Distributed|Sharded", last) and not name.startswith("torch.")
    return is_unseen or (name.startswith("torch.nn.parallel.") and last == "parallel_apply")


def unreached_wraps(program: Program) -> list[tuple[Source, ast.Call]]:
    """Only for a program in which we found no wrap at all: it may call the code in a way that we do not follow."""
    sources = [frame.source for frame in program.trace.modules.values()] if not program.all_wraps else []
    written = ((source, call) for source in sources for call in written_wraps(source))
    return [(source, call) for source, call in written if statement_of(source, call) not in program.runners]


def written_wraps(source: Source) -> list[ast.Call]:
    nodes = source.parents if _WRAP.search(source.text) else {}
    calls = (node for node in nodes if type(node) is ast.Call)
    return [call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", "")) == "DataParallel"]
