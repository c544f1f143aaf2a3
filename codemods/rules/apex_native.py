"""Checks of a finished or half-finished move to native mixed precision, with repairs where there is one answer."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from codemods.edits import Edit, Enclose, Insert, KeepBlock, Replace, ReplaceStatement, parts
from codemods.index.syntax import is_repeatable
from codemods.index.values import Op, Place, Value, Within, options
from codemods.model.amp_gradients import Backward, Gradients, Step
from codemods.model.amp_native import NativeAmp
from codemods.model.amp_regions import AUTOCASTS, RegionFinder, autocast_at, probability_losses
from codemods.model.facts import is_statement
from codemods.model.program import SCALERS, Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_precision import in_float32
from codemods.rules.apex_steps import unscalings
from codemods.rules.base import At, Proposal, propose


def native_amp(program: Program) -> Iterator[Proposal]:
    if not program.trace.named(*SCALERS, *AUTOCASTS, dormant=True):
        return
    amp = program.derive(NativeAmp)
    for check in (_clips, _steps, _backwards, _autocast, _scalers, _state):
        yield from (replace(each, group="") for each in check(program, amp))


def _scaler_text(program: Program, scaler: Value, place: Place) -> str | None:
    runs = program.trace.runs[place.statement]
    texts = {
        next((text for text, value in program.trace.spellings(run) if options(value) == options(scaler)), None)
        for run in runs
    }
    return texts.pop() if len(texts) == 1 else None


def _removal(program: Program, op: Op) -> list[Edit]:
    is_alone = is_statement(op) and len(program.trace.by_node[op.node]) == 1
    return [ReplaceStatement(op.place.source, op.place.statement, "")] if is_alone else []


def _clips(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    for unscaling, late in amp.scaled_clips():
        scaler = _scaler_text(program, unscaling.step.op.args[0], unscaling.place)
        removals = [edit for op in late if unscaling.for_good for edit in _removal(program, op)]
        repairs = [
            edit for each in unscalings(program, [unscaling], scaler or "", codes.SCALED_READ) for edit in each.edits
        ]
        is_safe = (
            scaler
            and repairs
            and (len(removals) == len(late) or not unscaling.for_good)
            and len(program.trace.runs[unscaling.place.statement]) == 1
        )
        message = "gradients are clipped while they are still scaled"
        yield propose(codes.SCALED_READ, unscaling.read, message, *([*repairs, *removals] if is_safe else []))
    for op in amp.repeated_unscales():
        yield propose(
            codes.SCALED_READ,
            op,
            "`unscale_` runs after every micro-batch, and raises the second time: move it to the step",
        )


def _steps(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    for step, other in amp.plain_steps():
        if isinstance(other, Step):
            is_spare = program.derive(Gradients).order.surely([other.place], step.place)
            message = f"the optimizer is also stepped by the scaler, on line {other.place.statement.lineno}"
            yield propose(codes.PLAIN_STEP, step, message, *(_removal(program, step.op) if is_spare else []))
        else:
            yield propose(
                codes.PLAIN_STEP, step, "this steps on scaled gradients", *_through_scaler(program, amp, step, other)
            )
    for step, end in amp.missing_updates():
        scaler = _scaler_text(program, step.op.args[0], end)
        is_safe = scaler and not amp.updates and isinstance(end.statement, ast.Expr | ast.For)
        edits = [Insert(end.source, end.statement, f"{scaler}.update()", after=True)] if is_safe else []
        yield propose(codes.NO_UPDATE, step, "no `update()` follows this step", *edits)


def _through_scaler(program: Program, amp: NativeAmp, step: Step, backward: Backward) -> list[Edit]:
    scaler = backward.scaled_by and _scaler_text(program, backward.scaled_by.args[0], step.place)
    gradients = program.derive(Gradients)
    is_simple = _removal(program, step.op) and not step.op.args[1:] and not step.op.kwargs
    is_read = any(backward.time < read.time < step.time for read in gradients.reads)
    if (
        not scaler
        or not step.written
        or not is_simple
        or is_read
        or not gradients.order.surely([backward.place], step.place)
    ):
        return []
    code = f"{scaler}.step($optimizer)"
    if not amp.updates and len(gradients.steps) == 1:
        code += f"\n{scaler}.update()"
    elif not amp.updates or any(backward.time < op.time < step.time for op in amp.updates):
        return []
    return [ReplaceStatement(step.place.source, step.place.statement, code, parts=parts(optimizer=step.written))]


def _backwards(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    gradients = program.derive(Gradients)
    for backward, step, is_repeat in amp.plain_backwards():
        loss, scaler = gradients.written_loss(backward), _scaler_text(program, step.op.args[0], backward.place)
        twins = [each.place for each in amp.scaled if each.loss is backward.loss]
        is_read = any(
            backward.time < op.time < step.time
            for op in (*gradients.grads, *amp.unscales)
            if op in gradients.grads or op.time < backward.time
        )
        is_unscaled = any(op.time < backward.time and op.place.loops == backward.place.loops for op in amp.unscales)
        edits: list[Edit] = []
        if is_repeat and gradients.order.surely(twins, backward.place) and not is_read:
            edits = _removal(program, backward.op)
        elif not is_repeat and loss and scaler and not is_read and not is_unscaled:
            edits = [Replace(backward.place.source, loss, f"{scaler}.scale($it)")]
        if is_repeat or not is_unscaled:
            message = (
                "this loss also has a scaled backward pass"
                if is_repeat
                else "this backward pass is not scaled, but its step is"
            )
            yield propose(codes.PLAIN_BACKWARD, backward, message, *edits)


def _autocast(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    for block, step, is_stale in amp.too_wide():
        if is_stale:
            message = f"this block holds the step on line {step.place.statement.lineno}, and forward passes after it"
            yield propose(codes.TOO_WIDE, At(block.node, block.place), message, *_narrowed(program, block))
    for op in amp.forwards_without_autocast() if amp.scaled else ():
        yield propose(codes.NO_AUTOCAST, op, "the loss is scaled, but this forward pass is not under autocast")
    for op in probability_losses(program):
        if autocast_at(op.place):
            yield from in_float32(program, op, is_under_autocast=True)


def _narrowed(program: Program, block: Within) -> list[Edit]:
    node, source = block.node, block.place.source
    if not isinstance(node, ast.With) or node.items[1:] or node.items[0].optional_vars:
        return []
    manager = node.items[0].context_expr
    found = RegionFinder(program, block.place.time, program.trace.end_of(block.place), block).find()
    inside = set(ast.walk(node))
    is_plain = isinstance(manager, ast.Call) and all(
        map(is_repeatable, [*manager.args, *(k.value for k in manager.keywords)])
    )
    if (
        not is_plain
        or found.stranded
        or not found.blocks
        or any(each.statements[0] not in inside for each in found.blocks)
    ):
        return []
    enclosures = [
        Enclose(source, each.statements[0], each.statements[-1], "with $manager:", parts=parts(manager=manager))
        for each in found.blocks
    ]
    return [KeepBlock(source, node), *enclosures]


def _scalers(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    for op in amp.scalers_of_one_step():
        yield propose(codes.SCALER_RENEWED, op, "each step gets a new scaler")
    for block in amp.unscaled_in_float16():
        yield propose(codes.NO_SCALER, At(block.node, block.place), "this trains in float16, and no loss is scaled")


def _state(program: Program, amp: NativeAmp) -> Iterator[Proposal]:
    for op in amp.apex_states():
        call, edits = op.node, []
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) and call.args:
            named = parts(scaler=call.func.value, saved=call.args[0])
            edits = [Replace(op.place.source, call, "@load_scaler_state($scaler, $saved)", parts=named)]
        yield propose(
            codes.FOREIGN_STATE, op, "in a checkpoint from before the migration, this entry is apex's", *edits
        )
