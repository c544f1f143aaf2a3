"""`scale_loss`, and the gradient reads and optimizer steps that follow it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeGuard

from codemods.edits import Edit, Enclose, Insert, KeepBlock, Replace, ReplaceStatement, parts
from codemods.findings import Code
from codemods.index.syntax import enclosing, is_in_inner_scope, is_repeatable, statement_of
from codemods.index.values import Made, Op, Place, options, origins
from codemods.model.amp_accumulation import never_zeroed, presets, unsynchronised_stashes
from codemods.model.amp_gradients import SCALE_LOSS, Backward, Gradients, Step, holds_exactly, is_inside, is_parameter
from codemods.model.amp_regions import regions
from codemods.model.amp_schedule import Schedule, Unscaling, schedule
from codemods.model.amp_setup import fixed_scale, setups
from codemods.model.optimizer_lists import listing_of, steps_each
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, SCALER, bound, calls, say
from codemods.rules.base import At, Proposal, propose
from codemods.source import Source

_BEFORE_OTHERS = -100


def steps(program: Program) -> Iterator[Proposal]:
    yield from _master_params(program)
    if not program.derive(setups):
        return
    plan, gradients = program.derive(schedule), program.derive(Gradients)
    repeated = list(gradients.repeated())
    for first, second in repeated:
        extra, other = (second, first) if first.scaled_by else (first, second)
        message = f"backward runs twice on one loss: here and on line {other.place.statement.lineno}"
        yield propose(codes.SECOND_BACKWARD, extra, message)
    for op in gradients.scalings:
        yield from _scale_loss(program, op)
    for backward in plan.plain:
        if not any(backward in pair for pair in repeated):
            yield from _plain_backward(program, backward)
    yield from _steps(program, plan)
    yield from unscalings(program, plan.unscalings, SCALER, codes.SCALE_LOSS)
    yield from _doubts(program, plan)
    for op in plan.input_grads:
        if isinstance(op.node, ast.expr):
            edit = Replace(op.place.source, op.node, f"$it / {SCALER}.get_scale()")
            yield propose(codes.SCALE_LOSS, op, "this gradient is now scaled with the loss", edit, group=GROUP)


def scaled_loss(program: Program, loss: ast.expr) -> tuple[str, tuple[tuple[str, ast.expr], ...]]:
    """The code and the parts of `scaler.scale(loss)`. A loss with a forward pass in it was computed just above."""
    if any(op.node in ast.walk(loss) for op in program.derive(regions).stranded):
        return f"{SCALER}.scale(%step_loss)", ()
    return f"{SCALER}.scale($loss)", parts(loss=loss)


def _scale_loss(program: Program, op: Op) -> Iterator[Proposal]:
    source, call, gradients = op.place.source, op.node, program.derive(Gradients)
    item = source.parents[call]
    loss = bound(call, ["loss"]).get("loss") if isinstance(call, ast.Call) else None
    block = source.parents.get(item)
    if (
        not isinstance(call, ast.Call)
        or not isinstance(item, ast.withitem)
        or not isinstance(block, ast.With)
        or not loss
    ):
        yield propose(codes.NOT_FOLLOWED, op, "`scale_loss` is used outside a plain `with` statement")
        return
    inside = [each for each in gradients.backwards if each.place.is_within(op)]
    for backward in (each for each in inside if each.scaled_by is not op):
        yield propose(
            codes.NOT_FOLLOWED, backward, "this backward pass inside `scale_loss` does not use the scaled loss"
        )
    if any(each.place.is_within(op) for each in gradients.ops("torch.autograd.grad")) and not inside:
        yield propose(codes.NOT_FOLLOWED, op, "the gradients of this scaled loss come from no `backward`")
    if "delay_overflow_check" in op.kwargs:
        yield propose(codes.DIFFERS, op, "`delay_overflow_check` goes: overflow is checked once, at the step")
    if len(gradients.scalings[op][1]) > 1 and len(options(op.argument(1, "optimizers"))) == 1:
        yield propose(codes.DIFFERS, op, "an overflow now skips only the optimizers whose gradients overflowed")
    code, named = scaled_loss(program, loss)
    target = item.optional_vars
    scope = next(each for each in enclosing(source, block) if isinstance(each, ast.FunctionDef | ast.Module))
    mentions = (each for each in source.mentions.get(getattr(target, "id", ""), ()) if scope in enclosing(source, each))
    reads = [each for each in mentions if _reads(each, target) and not _is_rebound(source, each, block)]
    edits: list[Edit] = [KeepBlock(source, block)]
    if block.items[1:] or not isinstance(target, ast.Name):
        edits = [Replace(source, call, f"@contextlib.nullcontext({code})", parts=named)]
    elif len(reads) == 1 and reads[0] in ast.walk(block.body[0]) and not hasattr(block.body[0], "body"):
        edits.append(Replace(source, reads[0], code, parts=named))
    else:
        edits.append(Insert(source, block, f"{target.id} = {code}", parts=named))
    if any(each in feeds for each in inside for feeds in program.derive(schedule).feeds.values()):
        edits += _without_plain_twin(program, source, block, loss)
    yield propose(codes.SCALE_LOSS, op, "`scale_loss` becomes `scaler.scale`", *edits, group=GROUP)


def _reads(node: ast.AST, target: ast.expr | None) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id == getattr(target, "id", None)


def _is_rebound(source: Source, read: ast.AST, own: ast.With) -> bool:
    """Whether the name is read inside another `with` that binds it."""
    blocks = (each for each in enclosing(source, read) if isinstance(each, ast.With) and each is not own)
    return any(_reads(read, item.optional_vars) for block in blocks for item in block.items)


def _without_plain_twin(program: Program, source: Source, scaled: ast.stmt, loss: ast.expr) -> list[Edit]:
    """`if fp16: <scaled backward> else: loss.backward()` needs one arm: a scaler that is off changes nothing."""
    choice = source.parents[scaled]
    if not isinstance(choice, ast.If) or not is_repeatable(choice.test):
        return []
    arm, other = ("body", choice.orelse) if scaled in choice.body else ("orelse", choice.body)
    if isinstance(scaled, ast.With):
        name = ast.unparse(scaled.items[0].optional_vars or loss)
        plain = [
            ast.unparse(each).replace(f"{name}.backward(", f"({ast.unparse(loss)}).backward(") for each in scaled.body
        ]
    else:
        plain = [f"({ast.unparse(loss)}).backward()"]
    unscaled = [text for each in getattr(choice, arm) for text in (plain if each is scaled else [ast.unparse(each)])]
    text = "\n".join(unscaled)
    for use, call in calls(program, "apex.amp.master_params"):
        if use.statement in getattr(choice, arm):
            text = text.replace(ast.unparse(call), f"{_module_text(program, call)}.parameters()")
    is_same = ast.unparse(ast.parse(text)) == "\n".join(map(ast.unparse, other))
    return [KeepBlock(source, choice, arm)] if is_same else []


def fp16_backward(program: Program, backward: Backward) -> Iterator[Proposal]:
    source, call = backward.place.source, backward.node
    given = bound(call, ("loss", "update_master_grads", "retain_graph")) if isinstance(call, ast.Call) else {}
    if not isinstance(call, ast.Call) or "loss" not in given:
        yield propose(codes.NOT_FOLLOWED, backward, "the loss of this backward pass is not written out")
        return
    code, named = scaled_loss(program, given["loss"])
    retain = parts(retain=given["retain_graph"]) if "retain_graph" in given else ()
    edit = Replace(source, call, f"{code}.backward({'retain_graph=$retain' if retain else ''})", parts=named + retain)
    twin = [] if retain else _without_plain_twin(program, source, statement_of(source, call), given["loss"])
    yield propose(
        codes.SCALE_LOSS, backward, "FP16_Optimizer's backward becomes `scaler.scale`", edit, *twin, group=GROUP
    )


def _plain_backward(program: Program, backward: Backward) -> Iterator[Proposal]:
    source, loss = backward.place.source, program.derive(Gradients).written_loss(backward)
    if loss is None:
        yield propose(
            codes.NOT_FOLLOWED, backward, "this backward pass must be scaled too, and its loss is not written out"
        )
        return
    code, named = scaled_loss(program, loss)
    edit: Edit = Replace(source, loss, code, parts=named)
    if not named and isinstance(call := backward.node, ast.Call):
        edit = Replace(source, call.func, f"{code}.backward")
    yield propose(
        codes.SCALE_LOSS, backward, "this backward pass feeds a scaled step, so it is scaled too", edit, group=GROUP
    )


def update_call(program: Program) -> str:
    scale = fixed_scale(program)
    return f"{SCALER}.update({'' if scale is None else scale})"


def _steps(program: Program, plan: Schedule) -> Iterator[Proposal]:
    gradients, update = program.derive(Gradients), update_call(program)
    by_node: dict[ast.AST, list[Step]] = defaultdict(list)
    for run in gradients.steps:
        by_node[run.node].append(run)
    updated = {place.statement for place in plan.updates}
    for runs in by_node.values():
        step = next((each for each in runs if each in plan.feeds), None)
        if step is None:
            continue
        source, statement = step.place.source, step.place.statement
        is_optional = any(each in plan.optional or each not in plan.feeds for each in runs)
        is_own_update = is_optional and (statement in updated or step in plan.self_updating)
        counts = [sum(place.statement in updated for place in gradients.order.running(each.time)) for each in runs]
        if step.op.args[1:] or step.op.kwargs:
            yield propose(codes.NO_COUNTERPART, step, "this step has an argument, and a GradScaler takes no closure")
        elif step.written is None or not isinstance(step.node, ast.Call) or max(counts) > 1:
            yield propose(
                codes.NOT_FOLLOWED, step, "this step is reached in ways that need different `scaler.update` calls"
            )
        elif not isinstance(statement, ast.Expr if is_own_update else ast.Expr | ast.Assign) or _is_conditional(step):
            yield propose(codes.NOT_FOLLOWED, step, "there is no room for `scaler.update()` after this step")
        else:
            call = f"@scaled_step({SCALER}, $optimizer)" if is_optional else f"{SCALER}.step($optimizer)"
            named = parts(optimizer=step.written)
            edit: Edit = Replace(source, step.node, call, parts=named)
            if is_own_update and (step in plan.self_updating or all(len(s) == 1 for s in plan.together if step in s)):
                edit = ReplaceStatement(source, statement, f"if {call}:\n    {update}", parts=named)
                updated = updated - {statement}
            yield propose(codes.SCALE_LOSS, step, "the step goes through the scaler", edit, group=GROUP)
    for place in (*(each for each in plan.updates if each.statement in updated), *plan.skips):
        insert = Insert(place.source, place.statement, update, after=place not in plan.skips, order=_BEFORE_OTHERS)
        yield propose(codes.SCALE_LOSS, At(place.statement, place), "the scaler is updated here", insert, group=GROUP)


def _is_conditional(step: Step) -> bool:
    """As in `is_due and optimizer.step()`."""
    around = enclosing(step.place.source, step.node)
    return any(isinstance(each, ast.BoolOp | ast.IfExp) for each in around)


def unscalings(program: Program, found: list[Unscaling], scaler: str, code: Code) -> Iterator[Proposal]:
    by_statement: dict[ast.stmt, dict[Place, list[Unscaling]]] = defaultdict(lambda: defaultdict(list))
    for each in found:
        by_statement[each.place.statement][each.place].append(each)
    for statement, runs in by_statement.items():
        place, (first, *_) = next(iter(runs.items()))
        plans = {
            tuple(dict.fromkeys((_optimizer_text(program, each), each.for_good) for each in run))
            for run in runs.values()
        }
        plan = plans.pop()
        rounds = (each for each in program.trace.runs[statement] if each.frame is place.frame and not each.dormant)
        is_repeated = any(final for _, final in plan) and any(each not in runs for each in rounds)
        if plans or is_repeated or any(text is None for text, _ in plan):
            yield propose(
                codes.NOT_FOLLOWED, first.read, "gradients are read here, and their optimizer cannot be named"
            )
            continue
        if first.holds_step and (isinstance(statement, ast.For | ast.While) or not all(final for _, final in plan)):
            yield propose(codes.NOT_FOLLOWED, first.read, "there is no room to unscale the gradients that this reads")
            continue
        edits: list[Edit] = [
            Insert(place.source, statement, _unscale(scaler, str(text))) for text, final in plan if final
        ]
        if for_now := ", ".join(str(text) for text, final in plan if not final):
            edits.append(Enclose(place.source, statement, statement, f"with @unscaled_gradients({scaler}, {for_now}):"))
        yield propose(code, first.read, "gradients must be unscaled before they are used here", *edits, group=GROUP)


def _unscale(scaler: str, optimizer: str) -> str:
    if optimizer.startswith("*"):
        return f"for %optimizer in {optimizer[1:]}:\n    {scaler}.unscale_(%optimizer)"
    return f"{scaler}.unscale_({optimizer})"


def _optimizer_text(program: Program, unscaling: Unscaling) -> str | None:
    """With a `*` if it lists several."""
    step, place = unscaling.step, unscaling.place
    value = step.op.argument(1, "optimizer") if step.is_scaled else step.op.args[0]
    made = [each.place for each in step.optimizers if isinstance(each, Made)]
    if not program.derive(Gradients).order.surely(made, place) and program.derive(Gradients).order.surely(
        made, step.place
    ):
        return None  # it exists only where the step runs
    if steps_each(value, {*step.place.loops} - {*place.loops}):
        return (listed := listing_of(program, value, place)) and f"*{listed}"
    is_own = {*options(value)} <= {*origins(*filter(None, [unscaling.read.op]))}
    if not is_own and steps_each(value, {*step.place.loops} - {*program.backward_loops}):
        return None  # each round reads the gradients of optimizers that are still to come
    if step.written and is_repeatable(step.written) and step.place.frame is place.frame:
        names = {each.id for each in ast.walk(step.written) if isinstance(each, ast.Name)}
        here, there = (program.trace.variables(each) for each in (place, step.place))
        is_seen = not is_in_inner_scope(step.place.source, step.node)
        if is_seen and all(options(here.get(name)) == options(there.get(name)) for name in names):
            return ast.unparse(step.written)
    return next((text for text, each in program.trace.spellings(place) if options(each) == options(value)), None)


def _doubts(program: Program, plan: Schedule) -> Iterator[Proposal]:
    gradients = program.derive(Gradients)
    stepped = frozenset().union(*(step.optimizers for step in plan.feeds))
    listed = frozenset().union(*(each.listed for each in gradients.backwards))
    for backward in gradients.backwards:
        if backward.scaled_by and backward.listed.isdisjoint(stepped) and backward.op.name == ".backward":
            if any(not is_parameter(op.args[0]) for op in gradients.grads) and not gradients.steps:
                continue
            yield propose(codes.NOT_FOLLOWED, backward, "no `step()` of this loss's optimizer was found")
    for step, feeds in plan.feeds.items():
        if step.optimizers.isdisjoint(listed) and any(each.listed for each in feeds):
            message = "apex was not told of this optimizer, and left its gradients scaled; now they are not"
            yield propose(codes.CHECK, step, message)
        if is_inside(step.place, *SCALE_LOSS):
            yield propose(codes.CHECK, step, "inside `scale_loss` this stepped on scaled gradients; now it does not")
    fed = {each for feeds in plan.feeds.values() for each in feeds}
    for backward in (each for each in gradients.backwards if each.listed and each not in fed):
        yield propose(
            codes.DIFFERS, backward, "no step uses this backward pass, so its overflow no longer lowers the scale"
        )
    for step in plan.never_reset:
        yield propose(
            codes.NOT_FOLLOWED,
            step,
            "gradients are not zeroed after each step, and a scaler cannot add to unscaled ones",
        )
    for write in presets(program):
        at = At(write.place.statement, write.place)
        yield propose(codes.NOT_FOLLOWED, at, "a scaled backward pass would add to this unscaled gradient")
    for step in (each for each in plan.feeds if never_zeroed(program, each)):
        message = "some of this optimizer's gradients are never zeroed; they grew with each step, and now do not"
        yield propose(codes.CHECK, step, message)
    for step in plan.out_of_turn:
        yield propose(
            codes.CHECK,
            step,
            "when the loss scale changes between another step and this one, this one is off by a factor of 2",
        )
    for op in unsynchronised_stashes(program):
        message = "apex kept what this accumulates out of the exchange, so the ranks drifted apart; now it is averaged"
        yield propose(codes.CHECK, op, message)
    for read in gradients.reads:
        if read.is_clip and is_inside(read.place, *SCALE_LOSS):
            yield propose(
                codes.CHECK, read, "inside `scale_loss` this clipped scaled gradients; it now clips the true ones"
            )


def _master_params(program: Program) -> Iterator[Proposal]:
    for use, call in calls(program, "apex.amp.master_params"):
        choice = use.source.parents[use.statement]
        edit: Edit = Replace(use.source, use.node, "@optimizer_parameters")
        if isinstance(choice, ast.If) and choice.body == [use.statement] and _is_same_in_else(program, choice, call):
            edit = KeepBlock(use.source, choice, "orelse")
        elif module := _module_text(program, call):
            edit = Replace(use.source, call, f"{module}.parameters()")
        yield say(codes.SCALE_LOSS, use, "there are no master parameters but the optimizer's own", edit)


def _module_text(program: Program, call: ast.Call) -> str | None:
    """The module whose parameters the optimizer holds, all and only."""
    texts = set()
    for op in program.trace.by_node.get(call, ()):
        held = program.derive(Gradients).optimizers_in(op.argument(0, "optimizer"))
        fitting = (
            text
            for text, value in program.trace.spellings(op.place)
            if held and all(holds_exactly(each, value) for each in held)
        )
        texts.add(
            None
            if program.trace.named(".add_param_group") or program.is_shared(op.place.statement)
            else next(fitting, None)
        )
    return texts.pop() if len(texts) == 1 else None


def _is_same_in_else(program: Program, choice: ast.If, call: ast.Call) -> bool:
    module = _module_text(program, call)
    with_module = ast.unparse(choice.body[0]).replace(ast.unparse(call), f"{module}.parameters()")
    return is_repeatable(choice.test) and [with_module] == [ast.unparse(each) for each in choice.orelse]
