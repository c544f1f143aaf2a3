"""Where apex's mixed precision is switched on, and with which settings."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.syntax import argument_node, block_of
from codemods.index.values import Const, Op, Place, Value, constant, key_of, options
from codemods.model.amp_guards import availability
from codemods.model.amp_names import apex_names
from codemods.model.program import Program
from codemods.source import Source

INITIALIZE, INIT = "apex.amp.initialize", "apex.amp.init"
FP16_OPTIMIZERS = tuple(f"apex.{package}.FP16_Optimizer" for package in ("fp16_utils", "optimizers"))
_SIGNATURES = {
    INITIALIZE: (
        *("models", "optimizers", "enabled", "opt_level", "cast_model_type", "patch_torch_functions"),
        *("keep_batchnorm_fp32", "master_weights", "loss_scale", "cast_model_outputs", "num_losses", "verbosity"),
        *("min_loss_scale", "max_loss_scale"),
    ),
    INIT: ("enabled", "loss_scale", "enable_caching", "verbose", "allow_banned"),
    **dict.fromkeys(
        FP16_OPTIMIZERS, ("init_optimizer", "static_loss_scale", "dynamic_loss_scale", "dynamic_loss_args")
    ),
}
_UNLISTED_DEFAULTS: dict[str, bool | str | None] = {"enabled": True, "opt_level": "O1", "loss_scale": None}


@dataclass(frozen=True)
class Setup:
    """One call of `amp.initialize`, `amp.init` or `FP16_Optimizer` in the source, with each of its runs."""

    kind: str
    node: ast.Call
    runs: tuple[Op, ...]

    @property
    def place(self) -> Place:
        return self.runs[0].place

    @property
    def source(self) -> Source:
        return self.place.source

    def values(self, name: str) -> list[Value]:
        return [each for run in self.runs for each in options(run.argument(self._position(name), name))]

    def written(self, name: str) -> ast.expr | None:
        """The argument, or an expression that takes it out of the call's `**` dictionary."""
        if node := argument_node(self.node, self._position(name), name):
            return None if isinstance(node, ast.Constant) and node.value is None else node
        unpacked = [keyword.value for keyword in self.node.keywords if keyword.arg is None]
        may_be_unlisted = name in _UNLISTED_DEFAULTS and any("**" in run.kwargs for run in self.runs)
        if len(unpacked) != 1 or self._position(name) is None or not (self.values(name) or may_be_unlisted):
            return None
        default = _UNLISTED_DEFAULTS.get(name)
        arguments: list[ast.expr] = [ast.Constant(name), *([] if default is None else [ast.Constant(default)])]
        return ast.Call(ast.Attribute(unpacked[0], "get", ast.Load()), arguments, [])

    @property
    def terms(self) -> list[ast.expr]:
        """Mixed precision is on if the call runs and all of these hold."""
        found = []
        enabled, level = self.written("enabled"), self.written("opt_level")
        if enabled and not (isinstance(enabled, ast.Constant) and enabled.value):
            found.append(enabled)
        if isinstance(level, ast.Constant):
            return [ast.Constant(False)] if level.value == "O0" else found
        return [*found, ast.Compare(level, [ast.NotEq()], [ast.Constant("O0")])] if level else found

    def _position(self, name: str) -> int | None:
        signature = _SIGNATURES[self.kind]
        return signature.index(name) if name in signature else None


def setups(program: Program) -> list[Setup]:
    found = []
    for use in program.derive(apex_names).named(*_SIGNATURES):
        runs = program.trace.by_node.get(use.call, []) if use.call else []
        if use.call and runs and not program.derive(availability).is_dead(use.source, use.node):
            found.append(Setup(use.name, use.call, tuple(runs)))
    return sorted(found, key=lambda setup: setup.runs[0].time)


def loss_scale(setup: Setup) -> ast.expr | None:
    """The setting that may fix the loss scale. At run time it may still be None or "dynamic"."""
    if setup.kind not in FP16_OPTIMIZERS:
        scale = setup.written("loss_scale")
        return None if isinstance(scale, ast.Constant) and scale.value == "dynamic" else scale
    static, dynamic = setup.written("static_loss_scale") or ast.Constant(1.0), setup.written("dynamic_loss_scale")
    if dynamic is None or isinstance(dynamic, ast.Constant):
        return None if dynamic and dynamic.value else static
    return ast.IfExp(dynamic, ast.Constant(None), static)


def fixed_scale(program: Program) -> float | None:
    """The loss scale, if the source fixes one for this program and for all that share its code."""
    scales = [
        loss_scale(setup)
        for each in (program, *program.others)
        for setup in each.derive(setups)
        if each is program or _shares_steps(program, each)
    ]
    values = {each.value if isinstance(each, ast.Constant) else None for each in scales}
    value = values.pop() if len(values) == 1 else None
    return float(value) if isinstance(value, int | float | str) and str(value)[:1].isdigit() else None


def _shares_steps(program: Program, other: Program) -> bool:
    return any(step.op.place.statement in other.trace.runs for step in program.steps)


def initial_scale(setup: Setup) -> ast.expr | None:
    """The value that the very next statement writes into apex's private loss scale."""
    block = block_of(setup.source, setup.place.statement)
    match block[block.index(setup.place.statement) + 1 :]:
        case [ast.Assign(targets=[target], value=value), *_]:
            return value if ast.unparse(target).endswith("_amp_state.loss_scalers[0]._loss_scale") else None
    return None


def usual_level(program: Program, setup: Setup) -> str | None:
    """The `opt_level` that the script uses when nobody chooses another, if that can be seen."""
    if setup.kind != INITIALIZE or setup.written("opt_level") is None:
        return "O2" if setup.kind in FP16_OPTIMIZERS else "O1"
    values = [_default_of(program, value) or value for value in setup.values("opt_level")]
    return max((each.value for each in values if isinstance(each, Const) and isinstance(each.value, str)), default=None)


def _default_of(program: Program, value: Value) -> Const | None:
    """The default of the command-line option that `value` is."""
    name = key_of(value) if isinstance(value, Op) else None
    for op in program.trace.named(".add_argument") if name else ():
        flags = [each.value for each in (*op.args[1:], op.kwargs.get("dest")) if isinstance(each, Const)]
        if name in {str(flag).lstrip("-").replace("-", "_") for flag in flags}:
            return constant(op.kwargs.get("default"))
    return None
