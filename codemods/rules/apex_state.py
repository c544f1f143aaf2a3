"""amp's saved state, its loss scale, and the methods of FP16_Optimizer."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.edits import Edit, Replace, ReplaceStatement, parts
from codemods.index.syntax import enclosing
from codemods.index.values import Op, key_of
from codemods.model.amp_gradients import Gradients, is_kind
from codemods.model.amp_setup import FP16_OPTIMIZERS, initial_scale, setups
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, SCALER, bound, calls, say, uses
from codemods.rules.apex_steps import fp16_backward
from codemods.rules.base import At, Proposal, propose

_LOSS_SCALE = re.compile(r"\.loss_scalers\[[^\]]+\]\.(_loss_scale|loss_scale\(\))$")
_SAME_ON_AN_OPTIMIZER = ("step", "state", "param_groups", "state_dict")


def state(program: Program) -> Iterator[Proposal]:
    for use, call in calls(program, "apex.amp.state_dict"):
        if not call.args and not call.keywords:
            edit = Replace(use.source, call, f"{SCALER}.state_dict()")
            yield say(codes.STATE, use, "the scaler's state is saved in place of amp's", edit)
    for use, call in calls(program, "apex.amp.load_state_dict"):
        if saved := bound(call, ["state_dict"]).get("state_dict"):
            edit = Replace(use.source, call, f"@load_scaler_state({SCALER}, $saved)", parts=parts(saved=saved))
            yield say(codes.STATE, use, "the scaler is restored, also from a checkpoint that apex wrote", edit)
    yield from _loss_scales(program)
    if any(setup.kind in FP16_OPTIMIZERS for setup in program.derive(setups)):
        yield from _fp16_optimizer(program)


def _loss_scales(program: Program) -> Iterator[Proposal]:
    for use in uses(program, "apex.amp._amp_state"):
        start = ast.unparse(use.node)
        chains = (each for each in enclosing(use.source, use.node) if isinstance(each, ast.expr))
        node = next((each for each in chains if _LOSS_SCALE.match(ast.unparse(each).removeprefix(start))), None)
        if node is None:
            continue
        edit: Edit = Replace(use.source, node, f"{SCALER}.get_scale()")
        if isinstance(getattr(node, "ctx", None), ast.Store):
            statement = use.statement
            if not isinstance(statement, ast.Assign) or statement.targets != [node]:
                continue
            is_initial = any(initial_scale(setup) is statement.value for setup in program.derive(setups))
            code = "" if is_initial else f"{SCALER}.load_state_dict(dict({SCALER}.state_dict(), scale=$scale))"
            edit = ReplaceStatement(use.source, statement, code, parts=parts(scale=statement.value))
        yield say(codes.STATE, use, "the loss scale is now the scaler's", edit)


def _fp16_optimizer(program: Program) -> Iterator[Proposal]:
    for backward in program.derive(Gradients).backwards:
        if backward.scaled_by is backward.op:
            yield from fp16_backward(program, backward)
    for op in program.derive(Gradients).members_used(*FP16_OPTIMIZERS):
        yield from _fp16_member(program, op)
    for write in program.trace.writes:
        if write.node and is_kind(write.owner, *FP16_OPTIMIZERS) and write.key not in _SAME_ON_AN_OPTIMIZER:
            yield propose(
                codes.NO_COUNTERPART, At(write.node, write.place), f"FP16_Optimizer's `{write.key}` is set here"
            )


def _fp16_member(program: Program, op: Op) -> Iterator[Proposal]:
    node, name = op.node, key_of(op) or op.name[1:]
    member = node.func if isinstance(node, ast.Call) and op.name != "attr" else node
    if name in (*_SAME_ON_AN_OPTIMIZER, "backward") or (name == "zero_grad" and not op.args[1:] and not op.kwargs):
        return
    if name == "load_state_dict":
        message = "checkpoints of FP16_Optimizer hold apex's own objects, so the old ones no longer load here"
        yield propose(codes.CHECK, op, message)
        return
    edits = list(_counterpart(program, op, name, member)) if isinstance(member, ast.Attribute) else []
    if edits:
        yield propose(codes.HALF_WEIGHTS, op, f"FP16_Optimizer's `{name}` has a plain counterpart", *edits, group=GROUP)
    else:
        yield propose(codes.NO_COUNTERPART, op, f"a plain optimizer and a GradScaler have no `{name}`")


def _counterpart(program: Program, op: Op, name: str, member: ast.Attribute) -> Iterator[Edit]:
    source, call, owner = op.place.source, op.node, parts(optimizer=member.value)
    if op.name == "attr" and name in ("loss_scale", "cur_scale", "optimizer"):
        # The trace records only the first read of an attribute.
        for each in source.parents:
            if isinstance(each, ast.Attribute) and ast.dump(each) == ast.dump(member):
                code = "$optimizer" if name == "optimizer" else f"{SCALER}.get_scale()"
                yield Replace(source, each, code, parts=parts(optimizer=each.value))
    elif not isinstance(call, ast.Call):
        return
    elif name == "clip_master_grads" and "max_norm" in (given := bound(call, ("max_norm", "norm_type"))):
        rest = ", $norm_type" if "norm_type" in given else ""
        code = f"@torch.nn.utils.clip_grad_norm_(@optimizer_parameters($optimizer), $max_norm{rest})"
        yield Replace(source, call, code, parts=owner + parts(**given))
    elif name == "update_master_grads" and isinstance(op.place.statement, ast.Expr):
        yield ReplaceStatement(source, op.place.statement, "")
    elif name == "zero_grad" and (to_none := bound(call, ["set_grads_to_None"]).get("set_grads_to_None")):
        yield Replace(source, call, "$optimizer.zero_grad(set_to_none=$to_none)", parts=owner + parts(to_none=to_none))
