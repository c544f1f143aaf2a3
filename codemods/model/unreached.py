"""What we cannot migrate, as no program gets to it or it is not torch's."""

from __future__ import annotations

import ast
import re

from codemods.blocks import statements
from codemods.helpers import imported_names
from codemods.index.libraries import gives_unseen
from codemods.index.modules import Project, names_data_parallel
from codemods.index.names import FUNCTIONAL_PARALLEL, canonical
from codemods.index.syntax import enclosing, last_name, statement_of
from codemods.index.values import Bound, Function, Op, operands
from codemods.model.facts import wrapper_call
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.source import Source

_ONLY_LOOK = ("isinstance", "issubclass", "super", "cast", "assertIsInstance")


def foreign_wraps(program: Program) -> list[Op]:
    """Where a model is split between GPUs by code that we cannot see, or by hand with DataParallel's own tools."""
    ops = program.trace.where(_may_split_a_model) if program.trace.named(".step") else []
    return [op for op in ops if wrapper_call(op.place) is None and program.backwards]


def _may_split_a_model(name: str) -> bool:
    """The name of an unseen class is all that there is to go by. It only ever leads to asking a person."""
    last = name.rpartition(".")[2]
    is_unseen = "DataParallel" in last and not re.search("Distributed|Sharded", last) and not name.startswith("torch.")
    return is_unseen or (name.startswith("torch.nn.parallel.") and last == "parallel_apply")


def unreached_wraps(program: Program) -> list[tuple[Source, ast.expr]]:
    """Beside training that we follow, a wrap that nothing runs is dead code, unless a library may call it back."""
    sources = (frame.source for frame in program.trace.modules.values())
    written = ((source, node) for source in sources for node in written_wraps(program.project, source))
    unrun = [(source, node) for source, node in written if not _is_run(program, source, node)]
    if not unrun or not program.trains:
        return unrun
    handed_on = {each.node for each in left_to_libraries(program)}
    return [(source, node) for source, node in unrun if not handed_on.isdisjoint(enclosing(source, node))]


def _is_run(program: Program, source: Source, node: ast.expr) -> bool:
    lambdas = {each for each in enclosing(source, node) if type(each) is ast.Lambda}
    frames = (frame for each in program.programs for frame in each.trace.frames) if lambdas else ()
    return statement_of(source, node) in program.runners and lambdas <= {f.function.node for f in frames if f.function}


def is_left_to_library(name: str) -> bool:
    return name[0] == "." or gives_unseen(name)


def left_to_libraries(program: Program) -> list[Function]:
    """The functions that we never saw called, and that a library was given, or it or Python finds on a class."""
    trace = program.trace
    calls = (op for op in trace.where(is_left_to_library) if op.result is None)
    given = [each.callee if type(each) is Bound else each for op in calls for each in operands(op, depth=1)]
    classes = (cls for each in trace.objects if each.cls and is_opaque(each) for cls in each.cls.lineage)
    given += (member for cls in classes for member in cls.slots.values())
    given += filter(None, (each.cls.member("__setattr__") for each in trace.objects if each.cls))
    functions = [each for each in given if type(each) is Function]
    called = {frame.function for frame in trace.frames} if functions else set()
    return [each for each in dict.fromkeys(functions) if each not in called]


def may_wrap(project: Project, path: str) -> bool:
    """Much quicker than a look at the tree."""
    data = project.files[path]
    return names_data_parallel(data) or any(name.encode() in data for name in project.wrapper_classes[path])


def written_wraps(project: Project, source: Source) -> list[ast.expr]:
    """Where a file calls DataParallel, under any name, or hands it to something that will."""
    if not may_wrap(project, source.path):
        return []
    names = _wrapper_names(project, source)
    found: list[ast.expr] = []
    for call in (node for node in source.parents if type(node) is ast.Call):
        if _is_wrapper(call.func, names):
            found.append(call)
        elif last_name(call.func) not in _ONLY_LOOK:
            given = (*call.args, *(keyword.value for keyword in call.keywords))
            found += (each for each in given if _is_wrapper(each, names))
    return found


def _wrapper_names(project: Project, source: Source) -> set[str]:
    names = {"DataParallel", *project.wrapper_classes[source.path]}
    for alias, name, dotted in (each for statement in source.imports for each in imported_names(statement)):
        if alias.name in names or canonical(dotted) == FUNCTIONAL_PARALLEL:
            names.add(name)
    for statement in statements(source.tree.body):
        if type(statement) is ast.Assign and _is_wrapper(statement.value, names):
            names.update(filter(None, map(last_name, statement.targets)))
    return names


def _is_wrapper(node: ast.expr, names: set[str]) -> bool:
    if type(node) is ast.IfExp:
        return _is_wrapper(node.body, names) or _is_wrapper(node.orelse, names)
    if type(node) is ast.Attribute and node.attr == "data_parallel":
        return last_name(node.value) == "parallel"
    return last_name(node) in names
