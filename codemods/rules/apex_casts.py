"""amp's function annotations, and the small tools of `fp16_utils`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Replace, ReplaceStatement, parts
from codemods.index.syntax import is_repeatable
from codemods.model.amp_setup import setups
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import amp_call, bound, calls, pass_through, say, swap_name, uses
from codemods.rules.base import Proposal

_HELPERS = {"half": "@in_float16", "float": "@in_float32", "promote": "@in_widest_type"}


def casts(program: Program) -> Iterator[Proposal]:
    for kind, helper in _HELPERS.items():
        for use in uses(program, f"apex.amp.{kind}_function"):
            yield say(
                codes.CASTS, use, f"`{use.member}` becomes a plain decorator", Replace(use.source, use.node, helper)
            )
        yield from _registered(program, kind, helper)
    for use, call in calls(program, "apex.amp.disable_casts"):
        edit = Replace(use.source, call, amp_call(program, "autocast", "enabled=False"))
        yield say(codes.CASTS, use, "`disable_casts` becomes `autocast(enabled=False)`", edit)
    yield from _fp16_utils(program)


def _registered(program: Program, kind: str, helper: str) -> Iterator[Proposal]:
    for use, call in calls(program, f"apex.amp.register_{kind}_function"):
        given = bound(call, ("module", "name"))
        if len(given) != 2 or not all(map(is_repeatable, given.values())) or not isinstance(use.statement, ast.Expr):
            continue
        code = f"setattr($module, $name, {helper}(getattr($module, $name)))"
        if isinstance(name := given["name"], ast.Constant) and str(name.value).isidentifier():
            code = f"$module.{name.value!s} = {helper}($module.{name.value!s})"
        edit = ReplaceStatement(use.source, use.statement, code, parts=parts(**given))
        yield say(codes.CASTS, use, f"`{use.member}` becomes a plain wrapper", edit)


def _fp16_utils(program: Program) -> Iterator[Proposal]:
    for use, call in calls(program, "apex.fp16_utils.to_python_float"):
        if len(call.args) == 1:
            edit: Edit = Replace(use.source, call, "$tensor.item()", parts=parts(tensor=call.args[0]))
            yield say(codes.CASTS, use, "`to_python_float` is `.item()`", edit)
    for use in uses(program, "apex.fp16_utils.clip_grad_norm"):
        yield say(
            codes.CASTS, use, "this is torch's own function", *swap_name(program, use, "torch.nn.utils.clip_grad_norm_")
        )
    halving = [f"apex.fp16_utils.{name}" for name in ("network_to_half", "FP16Model", "BN_convert_float")]
    for use, call in calls(program, *halving) if program.derive(setups) else ():
        if len(call.args) != 1:
            continue
        # The wrappers stay in form, so that the keys of checkpoints stay as they are.
        if use.member == "network_to_half":
            code = "@torch.nn.Sequential(@torch.nn.Identity(), $model)"
            edit = Replace(use.source, call, code, parts=parts(model=call.args[0]))
        elif use.member == "FP16Model":
            edit = Replace(use.source, use.node, "@NetworkHolder")
        else:
            edit = pass_through(use.source, call, call.args)
        yield say(codes.HALF_WEIGHTS, use, "the weights stay in float32, under the same keys", edit)
