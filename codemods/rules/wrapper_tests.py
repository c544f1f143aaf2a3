"""Code that asks whether a model is wrapped, or that saves or moves a wrapper."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace, parts
from codemods.findings import Code
from codemods.index.names import APEX_DDP, DATA_PARALLEL, DDP
from codemods.index.syntax import last_name
from codemods.index.values import Const, Lib, Object, Op, Value, all_origins, key_of, members, operands, options
from codemods.model.cpu_moves import cpu_moves, is_only_saved
from codemods.model.effects import Effects
from codemods.model.forward_effects import holds_graph
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.synchrony import Synchrony
from codemods.model.wrappers import DDP_CODE, class_for
from codemods.rules.base import PARALLEL, Proposal, propose

STALE_TEST = Code(
    "DDP105",
    "stale-wrapper-test",
    "warning",
    "A test for `DataParallel` is false for `DistributedDataParallel`. The model is then not unwrapped, and "
    "checkpoints silently gain a `module.` in every key.",
    "Test for the wrapper that is really used.",
)
NAMED_WRAPPER = Code(
    "DDP106",
    "wrapper-by-name",
    "blocker",
    "A comparison with the name or the exact type of `DataParallel` silently turns false under DDP.",
    "Ask `hasattr(model, 'module')`, or use `isinstance`.",
)
MOVED_TO_CPU = Code(
    "DDP107",
    "moved-to-cpu",
    "warning",
    "Moving a wrapped model to the CPU and back detaches the hooks through which DDP averages gradients.",
    "Move a copy.",
)
CODES = (STALE_TEST, NAMED_WRAPPER, MOVED_TO_CPU)


def _is_data_parallel(value: Value) -> bool:
    return isinstance(value, Lib) and value.name == DATA_PARALLEL


def _names_data_parallel(value: Value) -> bool:
    return value.value == "DataParallel" if type(value) is Const else _is_data_parallel(value)


def stale_tests(program: Program) -> Iterator[Proposal]:
    if program.runs_on_ranks:
        yield from _instance_tests(program)
    if program.leaves_data_parallel:
        yield from _comparisons(program)
        yield from _uses_of_the_class(program)


def _instance_tests(program: Program) -> Iterator[Proposal]:
    hooks = {write.place.frame for write in program.trace.writes_to("replicate")}
    runs: dict[ast.expr, list[Op]] = {}
    tests = program.trace.named("builtins.isinstance", "builtins.issubclass")
    for op in (each for each in tests if each.place.frame not in hooks):
        if any(map(_is_data_parallel, members(op.args[1:], 1))) and (written := operand_node(op, 1)):
            runs.setdefault(written, []).append(op)
    for written, ops in runs.items():
        if any(_missing_classes(program, op) for op in ops):
            # Programs that share the test all ask for one tuple.
            asking = [
                (each, op) for each in (program, *program.others) for op in each.trace.by_node.get(ops[0].node, ())
            ]
            missing = sorted({name for each, op in asking if each.runs_on_ranks for name in _missing_classes(each, op)})
            edit = _with_classes(program, ops, written, missing)
            group = PARALLEL * program.leaves_data_parallel
            yield propose(STALE_TEST, ops[0], "this is false for the new wrapper", edit, group=group)


def _missing_classes(program: Program, test: Op) -> set[str]:
    uses, subjects = program.derive(Synchrony).uses.values(), options(test.args[0])
    asked = [use for use in uses if use.wrap.value in subjects] or [use for use in uses if use.wrap.is_data_parallel]
    wanted = {
        "@Replica" if use.wrap.is_data_parallel and "Replica" in class_for(program, use) else DDP_CODE
        for use in asked
        if use.wrap.is_data_parallel or use.wrap.kind in (DDP, APEX_DDP)
    }
    beside = () if program.leaves_data_parallel else program.trace.named("builtins.isinstance")
    tests = [test, *(op for op in beside if op.place.frame is test.place.frame and op.argument(0) is test.args[0])]
    classes = members((each for op in tests for each in op.args[1:]), 1)
    has_ddp = any(isinstance(each, Lib) and each.name in (DDP, APEX_DDP) for each in classes)
    return wanted - {DDP_CODE} if has_ddp else wanted


def _with_classes(program: Program, runs: list[Op], written: ast.expr, missing: list[str]) -> Replace:
    source, is_shared = runs[0].place.source, program.is_shared(runs[0].place.statement)
    if isinstance(written, ast.Tuple):
        listed = {f"class{at}": each for at, each in enumerate(written.elts)}
        return Replace(source, written, f"(${', $'.join(listed)}, {', '.join(missing)})", parts=parts(**listed))
    subjects = (each for op in runs for each in options(op.args[0]))
    is_all_ours = all(not isinstance(each, Op) or each.name.startswith("torch.nn.") for each in subjects)
    runs_once = len(program.trace.by_node[runs[0].node]) == 1 or len(program.wraps) == 1
    keeps_old = isinstance(runs[0].args[1], Object) or is_shared or not is_all_ours or not runs_once
    names = [*["$it"] * keeps_old, *missing]
    return Replace(source, written, names[0] if len(names) == 1 else f"({', '.join(names)})")


def _comparisons(program: Program) -> Iterator[Proposal]:
    uses = program.derive(Synchrony).uses.values()
    for op in program.trace.named("==", "!=", "is", "is not", "in", "not in", ".startswith", ".find"):
        sides = operands(op, 1)
        if any(map(_names_data_parallel, sides)):
            names_new = any(type(each) is Lib and each.name == DDP for each in sides)
            if not (names_new and all(class_for(program, use) == DDP_CODE for use in uses)):
                yield _type_comparison(program, op)


def _uses_of_the_class(program: Program) -> Iterator[Proposal]:
    trace, wrappers = program.trace, {wrap.value for wrap in program.data_parallel_wraps}
    for op in trace.where(lambda name: name.endswith(".register")):
        if any(map(_is_data_parallel, operands(op))):
            yield propose(NAMED_WRAPPER, op, "this registers code for `DataParallel` alone")
    asking = [*trace.named("builtins.type"), *(op for op in trace.named("attr") if key_of(op) == "__class__")]
    classes = [op for op in asking if len(op.args) < 3 and not wrappers.isdisjoint(options(op.argument(0)))]
    paths = [each.path for each in program.derive(Effects).changes if each.path] if classes else []
    for op in classes:
        user = op.place.source.parents[op.node]
        if isinstance(user, ast.Subscript) or (isinstance(user, ast.Call) and last_name(user.func) == "get"):
            yield propose(NAMED_WRAPPER, op, "this looks the wrapper's class up in a table")
        elif op in all_origins(paths):
            yield propose(STALE_TEST, op, "a file is named after the wrapper's class, and now gets another name")


def _type_comparison(program: Program, op: Op) -> Proposal:
    compare = op.node
    if (
        isinstance(compare, ast.Compare)
        and isinstance(left := compare.left, ast.Call)
        and len(left.args) == 1
        and not any(isinstance(each, Const) for each in op.args)
    ):
        negation = "not " * (op.name in ("!=", "is not", "not in"))
        edit = Replace(
            op.place.source, compare, f"{negation}hasattr($model, 'module')", parts=(("model", left.args[0]),)
        )
        return propose(STALE_TEST, op, "this is false for the new wrapper", edit, group=PARALLEL)
    return propose(NAMED_WRAPPER, op, "this looks for `DataParallel` by name")


def moves_to_cpu(program: Program) -> Iterator[Proposal]:
    for use in program.derive(Synchrony).reduced if program.leaves_data_parallel else ():
        for op in (each for each in cpu_moves(program, use.wrap) if is_only_saved(program, each)):
            if (receiver := operand_node(op, 0)) is not None:
                model = "@without_graphs($it)" if holds_graph(program, op.args[0]) else "$it"
                edit = Replace(op.place.source, receiver, f"@copy.deepcopy({model})")
                yield propose(MOVED_TO_CPU, op, "this moves the model that DDP trains", edit, group=PARALLEL)
