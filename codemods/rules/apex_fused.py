"""apex's fused optimizers and norms become torch's, with apex's defaults written out."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from codemods.edits import DropArgument, Edit, Replace, SetArgument, parts
from codemods.index.syntax import has_unpacking
from codemods.index.values import Op, constant, origins
from codemods.model.amp_gradients import Gradients
from codemods.model.amp_names import Use
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_snippets import GROUP, bound, calls, literal, say, swap_name, uses
from codemods.rules.base import Proposal, propose

_ADAM, _RMS_NORM = "apex.optimizers.FusedAdam", "apex.normalization.FusedRMSNorm"
_OLD_ADAM_ARGUMENTS = ("max_grad_norm", "eps_inside_sqrt", "use_mt", "amp_scale_adjustment")


@dataclass(frozen=True)
class _Twin:
    target: str
    signature: tuple[str, ...]
    same_positions: int
    dropped: tuple[str, ...] = ()
    required: dict[str, bool] = field(default_factory=dict)  # torch has no other setting
    defaults: dict[str, str] = field(default_factory=dict)  # apex's, where torch's differ


_TWINS = {
    _ADAM: _Twin(
        "torch.optim.AdamW",
        (
            *("params", "lr", "bias_correction", "betas", "eps", "adam_w_mode", "weight_decay", "amsgrad"),
            *("set_grad_none", "capturable", "master_weights"),
        ),
        2,
        ("adam_w_mode", "set_grad_none", "capturable", "master_weights"),
        {"bias_correction": True},
        {"weight_decay": "0.0"},
    ),
    "apex.optimizers.FusedSGD": _Twin(
        "torch.optim.SGD",
        (
            *("params", "lr", "momentum", "dampening", "weight_decay", "nesterov", "wd_after_momentum"),
            *("materialize_master_grads", "set_grad_none"),
        ),
        6,
        ("materialize_master_grads", "set_grad_none"),
        {"wd_after_momentum": False},
    ),
    "apex.optimizers.FusedAdagrad": _Twin(
        "torch.optim.Adagrad",
        ("params", "lr", "eps", "weight_decay", "set_grad_none", "adagrad_w_mode"),
        2,
        ("set_grad_none",),
        {"adagrad_w_mode": False},
    ),
    "apex.normalization.FusedLayerNorm": _Twin(
        "torch.nn.LayerNorm",
        ("normalized_shape", "eps", "elementwise_affine", "memory_efficient"),
        3,
        ("memory_efficient",),
    ),
    _RMS_NORM: _Twin(
        "torch.nn.RMSNorm",
        ("normalized_shape", "eps", "elementwise_affine", "memory_efficient"),
        3,
        ("memory_efficient",),
        defaults={"eps": "1e-5"},
    ),
}
_FUNCTIONS = {
    "fused_layer_norm": ("input", "normalized_shape", "eps"),
    "fused_layer_norm_affine": ("input", "weight", "bias", "normalized_shape", "eps"),
    "fused_rms_norm": ("input", "normalized_shape", "eps"),
    "fused_rms_norm_affine": ("input", "weight", "normalized_shape", "eps"),
}


def fused(program: Program) -> Iterator[Proposal]:
    converted: set[str] = set()
    for use in uses(program, *_TWINS):
        for proposal in _class(program, use, _TWINS[use.name]):
            converted.update([use.name] if proposal.edits else [])
            yield proposal
    yield from _type_tests(program, converted)
    yield from _functions(program)
    yield from _optimizer_calls(program, converted)


def _class(program: Program, use: Use, twin: _Twin) -> Iterator[Proposal]:
    call = use.call
    given = bound(call, twin.signature) if call else {}
    runs = program.trace.by_node.get(call, []) if call else program.trace.named(use.name, dormant=True)
    if old := next(
        (name for name in _OLD_ADAM_ARGUMENTS if name in given or any(name in op.kwargs for op in runs)), None
    ):
        yield say(codes.NO_COUNTERPART, use, f"this is FusedAdam from before August 2019: nothing else has its `{old}`")
    elif reason := _obstacle(program, use, twin, given, runs):
        yield say(codes.KEPT, use, f"`{use.member}` stays: {reason}")
    elif use.name == _ADAM and (
        not call or has_unpacking(call) or isinstance(literal(given.get("adam_w_mode")), ast.AST)
    ):
        edits: list[Edit] = [
            Replace(use.source, use.node, "@adam_optimizer"),
            *(_arguments(use, call, twin, ("adam_w_mode",)) if call else ()),
        ]
        yield say(codes.FUSED, use, "FusedAdam becomes AdamW or Adam, with no weight decay by default", *edits)
    elif use.name == _ADAM and call and not literal(given.get("adam_w_mode"), True):
        edit = Replace(use.source, use.node, "@torch.optim.Adam")
        yield say(codes.FUSED, use, "FusedAdam without `adam_w_mode` becomes Adam", edit, *_arguments(use, call, twin))
    else:
        edits = list(
            swap_name(program, use, twin.target)
            if "normalization" in use.name
            else [Replace(use.source, use.node, f"@{twin.target}")]
        )
        if call:
            edits += _arguments(use, call, twin)
            edits += [
                SetArgument(use.source, call, name, code) for name, code in twin.defaults.items() if name not in given
            ]
        yield say(codes.FUSED, use, f"`{use.member}` becomes `{twin.target}`", *edits)


def _obstacle(program: Program, use: Use, twin: _Twin, given: dict[str, ast.expr], runs: list[Op]) -> str | None:
    for name, only in twin.required.items():
        values = [constant(op.kwargs[name]) for op in runs if name in op.kwargs and name not in given]
        if literal(given.get(name), only) != only or any(each is None or each.value != only for each in values):
            return f"torch has only `{name}={only}`"
    if use.name == _RMS_NORM and (program.options.target_torch or (2, 4)) < (2, 4):
        return "torch has RMSNorm only from 2.4"
    call, parent = use.call, use.source.parents[use.node]
    if call and not has_unpacking(call):
        return None
    is_called_otherwise = any(
        op.args[twin.same_positions :] or (use.name != _ADAM and op.kwargs.keys() & {*twin.dropped, *twin.required})
        for op in runs
        if call is None or op.args[len(call.args) :] or op.kwargs.keys() - given.keys()
    )
    is_type_test = any(
        getattr(getattr(each, "func", None), "id", "") == "isinstance"
        for each in (parent, use.source.parents.get(parent))
    )
    needs_class = isinstance(parent, ast.ClassDef) or is_type_test
    if is_called_otherwise or (twin.defaults and (needs_class if use.name == _ADAM else not is_type_test)):
        return f"its arguments are not written out here, and those of `{twin.target}` differ"
    return None


def _arguments(use: Use, call: ast.Call, twin: _Twin, kept: tuple[str, ...] = ()) -> Iterator[Edit]:
    for name, node in bound(call, twin.signature).items():
        position = call.args.index(node) if node in call.args else None
        is_dropped = name in (*twin.dropped, *twin.required) and name not in kept
        if is_dropped or (position is not None and position >= twin.same_positions):
            yield DropArgument(use.source, call, node)
            if not is_dropped:
                yield SetArgument(use.source, call, name, "$it", position)


def _type_tests(program: Program, converted: set[str]) -> Iterator[Proposal]:
    """apex's norms are no subclasses of torch's, so a test for one of them now holds for both."""
    for name in (each for each in converted if "normalization" in each):
        pair = {name, _TWINS[name].target}
        for op in program.trace.named("builtins.isinstance", dormant=True):
            asked = {getattr(each, "name", "") for each in origins(*op.args[1:])}
            if asked & pair and any(program.trace.named(other, dormant=True) for other in pair - asked):
                message = f"this told `{name}` from `{_TWINS[name].target}`, and now holds for both"
                yield propose(codes.CHECK, op, message)


def _functions(program: Program) -> Iterator[Proposal]:
    for use, call in calls(program, *(f"apex.normalization.{name}" for name in _FUNCTIONS)):
        kind, given = "rms" if "rms" in use.member else "layer", bound(call, _FUNCTIONS[use.member])
        if not has_unpacking(call) and (kind == "layer" or (program.options.target_torch or (2, 4)) >= (2, 4)):
            tensors = "".join(f", ${name}" for name in ("weight", "bias") if name in given)
            eps = "$eps" if "eps" in given else "1e-6"
            code = f"@torch.nn.functional.{kind}_norm($input, $normalized_shape{tensors}, eps={eps})"
            yield say(
                codes.FUSED,
                use,
                f"`{use.member}` becomes torch's",
                Replace(use.source, call, code, parts=parts(**given)),
            )


def _optimizer_calls(program: Program, converted: set[str]) -> Iterator[Proposal]:
    gradients = program.derive(Gradients)
    for op in gradients.ops(".load_state_dict", ".zero_grad") if converted else ():
        made = [each for each in gradients.optimizers_in(op.args[0]) if isinstance(each, Op) and each.name in converted]
        source, call = op.place.source, op.node
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
            continue
        counting = [each for each in made if each.name.endswith(("Adam", "Adagrad"))]
        saved = bound(call, ["state_dict"]).get("state_dict")
        if op.name == ".load_state_dict" and counting and saved:
            edit: Edit = Replace(
                source, saved, "@optimizer_state($optimizer, $it)", parts=parts(optimizer=call.func.value)
            )
            yield propose(
                codes.FUSED, op, "a checkpoint of apex's optimizer is converted as it loads", edit, group=GROUP
            )
        elif (
            op.name == ".zero_grad" and any(_zeroes(each) for each in counting) and not call.args and not call.keywords
        ):
            edit = SetArgument(source, call, "set_to_none", "False")
            yield propose(codes.FUSED, op, "`set_grad_none=False` moves to `zero_grad`", edit, group=GROUP)


def _zeroes(optimizer: Op) -> bool:
    known = constant(optimizer.argument(_TWINS[optimizer.name].signature.index("set_grad_none"), "set_grad_none"))
    return known is not None and not known.value
