"""Code that asks a `DataParallel` for its GPUs. The wrapper that takes its place knows one, or none."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache, partial

from codemods.edits import Replace
from codemods.index.syntax import statement_of
from codemods.index.values import is_wrapper, key_of, options
from codemods.model.program import Program
from codemods.rules.base import PARALLEL, Proposal, propose
from codemods.rules.data_parallel import CUSTOM_SPLIT
from codemods.rules.devices import FIXED_DEVICE
from codemods.source import Source

_ATTRIBUTES = ("device_ids", "src_device_obj", "output_device")


def gpus_of_wrappers(program: Program) -> Iterator[Proposal]:
    wrapped = {each for wrap in program.wraps for each in options(wrap.module)}
    respelled = cache(partial(_respelled, program))
    for op in program.trace.named("attr") if program.leaves_data_parallel else ():
        if op.args[0] in wrapped and key_of(op) in _ATTRIBUTES:
            message, edits = f"the wrapper's `{key_of(op)}` will name one GPU only", respelled(key_of(op))
            edits = edits if any(op.node in ast.walk(each.node) for each in edits) else []
            yield propose(FIXED_DEVICE if edits else CUSTOM_SPLIT, op, message, *edits, group=PARALLEL)


def _respelled(program: Program, attribute: str) -> list[Replace]:
    """The trace has one op for all reads of an attribute, so those that ran are found in the syntax."""
    edits: list[Replace] = []
    for module in program.trace.modules.values():
        source = module.source
        reads = source.parents if source.has_word(attribute) else ()
        for node in (each for each in reads if type(each) is ast.Attribute and each.attr == attribute):
            statement = statement_of(source, node)
            runs = [each for each in program.trace.runs.get(statement, ()) if not each.dormant]
            owners = [program.trace.value_of(node.value, each) for each in runs]
            if not any(each is None or any(map(is_wrapper, options(each))) for each in owners):
                continue
            edit = _for_one_process(source, node) if all(each and is_wrapper(each) for each in owners) else None
            if edit is None or program.must_work_alone(statement) or program.has_ddp_branch:
                return []
            edits.append(edit)
    return edits


def _for_one_process(source: Source, node: ast.Attribute) -> Replace | None:
    match node.attr, source.parents[node]:
        case "src_device_obj", _:
            return Replace(source, node, "@local_device()")
        case "output_device", _:
            return Replace(source, node, "@get_local_rank()")
        case _, ast.Subscript(slice=ast.Constant(0)) as first:
            return Replace(source, first, "@get_local_rank()")
        case _, ast.Call(ast.Name("len")) as count:
            return Replace(source, count, "@get_world_size()")
    return None
