"""GPUs that are named by number in methods which a library calls, and we do not follow."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.index.syntax import argument_node, statement_of
from codemods.index.values import Class
from codemods.model.gpu_choices import is_fixed_text
from codemods.model.program import Program
from codemods.model.unfollowed import classes_of, code_run
from codemods.source import Source

_CALLED_BY_LIBRARIES = ("__getitem__", "__iter__", "__next__", "__call__", "step", "backward", "run")
_NAMES_A_GPU = re.compile(r"cuda(:|\((device ?= ?)?)\d")


def unfollowed_gpus(program: Program) -> Iterator[tuple[Source, ast.Constant]]:
    """Each is the text of `"cuda:0"`, or the number of `.cuda(0)`."""
    trace = program.trace
    sources = {frame.source for frame in trace.modules.values() if _NAMES_A_GPU.search(frame.source.text)}
    applied = (op.args[0] for op in trace.named("autograd"))
    classes = [*classes_of(*trace.objects), *(each for each in applied if type(each) is Class)] if sources else []
    for method in dict.fromkeys(each for cls in classes for each in code_run(cls, *_CALLED_BY_LIBRARIES)):
        source = method.scope.source
        for node in filter(None, map(_named_gpu, method.nodes if source in sources else ())):
            if statement_of(source, node) not in program.runners and type(source.parents[node]) is not ast.Dict:
                yield source, node


def _named_gpu(node: ast.AST) -> ast.Constant | None:
    if type(node) is ast.Call and type(node.func) is ast.Attribute and node.func.attr == "cuda":
        given = argument_node(node, 0, "device")
        return given if type(given) is ast.Constant and type(given.value) is int else None
    return node if type(node) is ast.Constant and is_fixed_text(node.value) else None
