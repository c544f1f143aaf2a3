"""Single operations that autocast treats otherwise than apex did."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Decorate, Edit, Enclose, Replace, parts
from codemods.index.syntax import argument_node, has_unpacking, is_repeatable, statement_of
from codemods.index.values import Class, Op
from codemods.model import amp_narrowing as narrowing
from codemods.model.amp_gradients import Gradients
from codemods.model.amp_operations import PRODUCT
from codemods.model.amp_regions import is_probability_loss
from codemods.model.custom_backward import passes_of_two_types
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, amp_call, amp_decorator
from codemods.rules.base import Proposal, propose


def kept_precision(program: Program, enclosed: set[ast.stmt]) -> Iterator[Proposal]:
    yield from _custom_passes(program)
    if not narrowing.patches_torch(program):
        return
    for op in narrowing.stale_passes(program):
        message = "apex kept this pass's float16 weights past the step. The next pass now sees the new ones"
        yield propose(codes.CHECK, op, message)
    for op in narrowing.spreads(program):
        if edit := widening(program, op):
            edits = [] if narrowing.also_runs_in_half(program, op) else [edit]
            yield _kept(program, op, "apex computed this in float32, and autocast does not", *edits)
    for op in narrowing.products_of_float32(program):
        if isinstance(op.node, ast.Call) and (op.place.context.module_calls or runs_in(program, op, enclosed)):
            edit = Replace(op.place.source, op.node.func, "@without_autocast($it)")
            yield _kept(program, op, "apex left this in float32, and autocast makes it float16", edit)
    for op in narrowing.products_in_place(program):
        yield _kept(program, op, "apex gave the factors the type of the sum, and autocast does not", *_matching(op))


def runs_in(program: Program, op: Op, statements: set[ast.stmt]) -> bool:
    return any(place.statement in statements for place in program.derive(Gradients).order.running(op.time))


def _kept(program: Program, op: Op, message: str, *edits: Edit) -> Proposal:
    if not edits or narrowing.is_scripted(program, op):
        return propose(codes.CHECK, op, message)
    return propose(codes.NARROWER, op, message, *edits, group=GROUP)


def widening(program: Program, op: Op) -> Edit | None:
    """Makes the first operand float32, unless the script does."""
    call = op.node
    if not isinstance(call, ast.Call):
        return None
    operand = getattr(call.func, "value", None) if op.name[0] == "." else argument_node(call, 0, "input")
    chain = (operand, op.place.source.parents[call] if op.name == ".cpu" else None)
    if operand is None or any(map(_has_float, chain)):
        return None
    code = "$it.float()" if narrowing.is_half_or_float32(program, op) else "@widened($it)"
    return Replace(op.place.source, operand, code)


def _has_float(node: ast.AST | None) -> bool:
    match node:
        case ast.Attribute(attr="float" | "double"):
            return True
        case ast.Attribute(attr=name) if PRODUCT.match(f".{name}"):
            return False
        case ast.Call(func=inner) | ast.Attribute(value=inner) | ast.Subscript(value=inner):
            return _has_float(inner)
    return False


def _matching(op: Op) -> list[Edit]:
    match op.node:
        case ast.Call(ast.Attribute(total), [*_, first, second]) if is_repeatable(total) and not has_unpacking(op.node):
            code = "$it.type_as($total)"
            return [Replace(op.place.source, each, code, parts=parts(total=total)) for each in (first, second)]
    return []


def _custom_passes(program: Program) -> Iterator[Proposal]:
    """apex's casts were on in the backward pass too."""
    for cls in dict.fromkeys(op.args[0] for op in program.trace.named("autograd")):
        if type(cls) is not Class or not (passes := passes_of_two_types(cls)):
            continue
        edits = tuple(
            Decorate(source, function, amp_decorator(program, name))
            for (source, function), name in zip(passes, ("custom_fwd", "custom_bwd"), strict=True)
        )
        message = "this `backward` gets float16, and would run outside autocast"
        if cls.member("setup_context"):  # the decorators need a `forward` that takes the context
            yield Proposal(codes.CHECK, *passes[1], message)
        else:
            yield Proposal(codes.NARROWER, *passes[1], message, edits, GROUP)


def in_float32(program: Program, op: Op, is_under_autocast: bool) -> Iterator[Proposal]:
    source, call = op.place.source, op.node
    if not isinstance(call, ast.Call):
        return
    statement = statement_of(source, call)
    has_other_uses = any(not is_probability_loss(each) for each in program.trace.by_node[call])
    others = [each for each in ast.walk(statement) if isinstance(each, ast.Call) and each is not call]
    is_alone = not hasattr(statement, "body") and not any(_may_need_autocast(program, each) for each in others)
    if has_other_uses or has_unpacking(call) or (is_under_autocast and not is_alone):
        edits: list[Edit] = [Replace(source, call.func, "@in_float32($it)")]
    else:
        tensors = [*call.args[:2], *(each.value for each in call.keywords if each.arg in ("input", "target"))]
        edits = [Replace(source, each, "$it.float()") for each in tensors if not ast.unparse(each).endswith(".float()")]
        if is_under_autocast:
            edits.append(
                Enclose(source, statement, statement, f"with {amp_call(program, 'autocast', 'enabled=False')}:")
            )
    if edits:
        yield propose(
            codes.PROBABILITY_LOSS,
            op,
            "binary cross-entropy must run in float32, outside autocast",
            *edits,
            group=GROUP,
        )


def _may_need_autocast(program: Program, call: ast.Call) -> bool:
    ops = program.trace.by_node.get(call)
    return not ops or any(op.name == "call" or op.name.endswith(("mm", "matmul", "linear")) for op in ops)
