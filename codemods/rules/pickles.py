"""Checkpoints that hold a wrapper, or other objects."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from codemods.edits import Replace, parts
from codemods.findings import Code
from codemods.index.expectations import is_parsed_arguments
from codemods.index.names import APEX_DDP
from codemods.index.objects import is_module
from codemods.index.syntax import statement_of
from codemods.index.values import Made, Object, Value, is_wrapper, members, options, reached
from codemods.model.hidden_inputs import attributes_listed_by, stored_items
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.rules.apex_snippets import GROUP
from codemods.rules.base import PARALLEL, At, Proposal, propose

_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
_SAVES = ("torch.save", "pickle.dump", "joblib.dump", "dill.dump", "cloudpickle.dump")

PICKLED_WRAPPER = Code(
    "DDP180",
    "pickled-wrapper",
    "warning",
    "A pickled DDP wrapper can only be loaded inside a process group, so the model is saved without it. Code that "
    "loads the file gets the plain model: it has no `.module`, and its keys no `module.`.",
    "Check the scripts that load this file.",
)
PICKLED_INNER_WRAPPER = Code(
    "DDP181",
    "pickled-inner-wrapper",
    "blocker",
    "The pickled model holds a wrapper. With DDP in its place, the file could only be loaded inside a process group.",
    "Save the model's `state_dict()`.",
)
WEIGHTS_ONLY = Code(
    "DDP182",
    "weights-only",
    "note",
    "From torch 2.6, `torch.load` refuses options, whole models and other objects unless it is told to trust the file.",
    "Pass `weights_only=False` for files that you trust, or save plain values.",
)
CODES = (PICKLED_WRAPPER, PICKLED_INNER_WRAPPER, WEIGHTS_ONLY)


def _saved(
    value: Value, node: ast.AST | None, at: Made, depth: int = 0
) -> Iterator[tuple[Value, ast.AST | None, Made]]:
    for each in options(value):
        if isinstance(each, Object) and each.kind in ("dict", "list", "tuple") and each.cls is None and depth < 4:
            for item, written in each.contents_as_written():
                yield from _saved(item, written, each, depth + 1)
        else:
            yield each, node, at


def _pickled_with(value: Value) -> Sequence[Value]:
    """What goes into the file along with a value. A class may leave things out, with a method of its own."""
    if type(value) is Object and value.cls and any(map(value.cls.member, _OWN_PICKLING)):
        return ()
    if is_module(value):
        return parts_of(value)
    if type(value) is Object:
        return members(value.contents(), depth=0)
    listed = [each for holder in attributes_listed_by(value) for each in holder.slots.values()]
    return members([*listed, *stored_items(value)], depth=0)


def _bare(model: ast.expr) -> str:
    return "getattr($it, 'module', $it)" if isinstance(model, (ast.Name, ast.Attribute)) else "@unwrapped($it)"


def _readers(program: Program, record: ast.AST, model: ast.expr) -> Iterator[Replace]:
    """`state["model"].module`, of the dict that is saved or of one that was loaded."""
    key = record.keys[record.values.index(model)] if isinstance(record, ast.Dict) and model in record.values else None
    if not isinstance(key, ast.Constant):
        return
    for module in program.trace.modules.values():
        source = module.source
        for node in source.parents if ".module" in source.text else ():
            match node:
                case ast.Attribute(ast.Subscript(_, ast.Constant(read)) as entry, "module", ast.Load()):
                    if read == key.value and statement_of(source, node) in program.trace.runs:
                        yield Replace(source, node, "@unwrapped($entry)", parts=parts(entry=entry))


def pickled(program: Program) -> Iterator[Proposal]:
    if not (program.leaves_data_parallel or any(each.kind == APEX_DDP for each in program.wraps)):
        return
    group = PARALLEL if program.leaves_data_parallel else GROUP
    holds_objects = False
    for op in program.trace.named(*_SAVES):
        for value, node, at in _saved(op.args[0], operand_node(op, 0), op) if op.args else ():
            holds_objects |= op.name == "torch.save" and (is_module(value) or is_parsed_arguments(value))
            if is_wrapper(value) and isinstance(node, ast.expr):
                where, edit = At(node, at.place), Replace(at.place.source, node, _bare(node))
                edits = edit, *_readers(program, at.place.source.parents[node], node)
                yield propose(PICKLED_WRAPPER, where, "the wrapper cannot be pickled as it was", *edits, group=group)
                yield propose(PICKLED_WRAPPER, where, "this file now holds the model without its wrapper")
            elif any(map(is_wrapper, reached([value], _pickled_with))):
                yield propose(PICKLED_INNER_WRAPPER, op, "this pickles a wrapper that we cannot take off")
    for op in program.trace.named("torch.load") if holds_objects else ():
        if "weights_only" not in op.kwargs:
            yield propose(WEIGHTS_ONLY, op, "this script saves objects that torch 2.6 and later refuse to load")
