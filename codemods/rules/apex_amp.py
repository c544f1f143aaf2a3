"""`amp.initialize`, `amp.init` and `FP16_Optimizer` go, and autocast covers what they had cast."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import takewhile

from codemods.edits import Edit, Enclose, Insert, Replace, ReplaceStatement, SetArgument, parts
from codemods.index.syntax import enclosing, has_unpacking, is_repeatable, statement_of
from codemods.index.values import Op, options
from codemods.model.amp_casts import calculates_with_outputs, has_float64_inputs, outputs_meet_huge_numbers
from codemods.model.amp_gradients import Gradients
from codemods.model.amp_narrowing import moved_to_cpu
from codemods.model.amp_regions import (
    Region,
    autocast_at,
    probability_losses,
    regions,
)
from codemods.model.amp_schedule import schedule
from codemods.model.amp_setup import FP16_OPTIMIZERS, INIT, INITIALIZE, Setup, setups, usual_level
from codemods.model.program import Program
from codemods.rules import apex_codes as codes
from codemods.rules.apex_precision import in_float32, kept_precision, runs_in, widening
from codemods.rules.apex_snippets import ENABLED, GROUP, OR_ALREADY, SCALER, amp_call, literal, pass_through, say
from codemods.rules.base import Proposal, propose

_HANDLE_METHODS = ("scale_loss", "wrap_optimizer", "_disable_casts", "is_active")


def initialize(program: Program) -> Iterator[Proposal]:
    found = program.derive(setups)
    for setup in found:
        yield from _removed(program, setup)
        yield from _levels(program, setup)
    if found:
        yield from _autocast(program, found[0])
        yield from _half_weights(program)
        yield from _handles(program)


def _removed(program: Program, setup: Setup) -> Iterator[Proposal]:
    names = {INITIALIZE: ("models", "optimizers"), INIT: ()}.get(setup.kind, ("init_optimizer",))
    results = [node for name in names if (node := setup.written(name))]
    name = ast.unparse(setup.node.func)
    if setup.kind == INIT:
        yield say(codes.INITIALIZE, setup, f"`{name}` becomes autocast and a GradScaler", _without_handle(setup))
    elif not results or any(node not in setup.source.parents or isinstance(node, ast.Starred) for node in results):
        yield say(codes.NOT_FOLLOWED, setup, f"`*` or `**` hides what `{name}` is given")
    elif has_unpacking(setup.node) and setup.kind != INITIALIZE:
        yield say(codes.NOT_FOLLOWED, setup, f"`**` hides the loss scale of `{name}`")
    else:
        edit = pass_through(setup.source, setup.node, results)
        yield say(codes.INITIALIZE, setup, f"`{name}` becomes autocast and a GradScaler", edit)


def _without_handle(setup: Setup) -> Edit:
    """A handle that is passed around still needs a value, and the scaler will do."""
    source, statement = setup.source, setup.source.parents[setup.node]
    if isinstance(statement, ast.Expr):
        return ReplaceStatement(source, statement, "")
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        reads = (each for each in source.parents if getattr(each, "id", "") == target.id and each is not target)
        if all(getattr(source.parents[each], "attr", "") in _HANDLE_METHODS for each in reads):
            return ReplaceStatement(source, statement, "")
    return Replace(source, setup.node, SCALER)


def _handles(program: Program) -> Iterator[Proposal]:
    for op in program.derive(Gradients).members_used(INIT):
        source, node = op.place.source, op.node
        if op.name == ".wrap_optimizer" and isinstance(node, ast.Call) and node.args:
            edit = pass_through(source, node, node.args[:1])
        elif op.name == "._disable_casts" and isinstance(node, ast.Call):
            edit = Replace(source, node, amp_call(program, "autocast", "enabled=False"))
        elif op.name == ".is_active" and isinstance(node, ast.Call):
            edit = Replace(source, node, f"{SCALER}.is_enabled()")
        else:
            if op.name != ".scale_loss":
                yield propose(codes.NO_COUNTERPART, op, f"`{ast.unparse(node)}` uses the insides of amp's handle")
            continue
        yield propose(codes.INITIALIZE, op, "amp's handle is no longer needed", edit, group=GROUP)


def _levels(program: Program, setup: Setup) -> Iterator[Proposal]:
    level, is_fixed = usual_level(program, setup), literal(setup.written("opt_level"), "O1") in ("O0", "O1", "O2", "O3")
    outputs = setup.written("cast_model_outputs")
    overrides = [name for name in ("cast_model_type", "patch_torch_functions") if setup.written(name)]
    if overrides or (outputs and not ast.unparse(outputs).endswith((".float", ".float32"))):
        name = (overrides or ["cast_model_outputs"])[0]
        yield say(
            codes.CHECK, setup, f"`{name}` has no counterpart: the model runs under autocast with float32 weights"
        )
    edits = _boundary_casts(setup) if _relies_on_casts(program, setup) else []
    if level in ("O2", "O3"):
        what = "FP16_Optimizer" if setup.kind in FP16_OPTIMIZERS else level
        yield say(codes.HALF_WEIGHTS, setup, f"{what} becomes autocast with float32 weights: close, not equal")
    if edits:
        yield say(codes.CASTS, setup, "the script relies on apex to cast the model's inputs or outputs", *edits)
    if not is_fixed and level not in ("O2", "O3"):
        yield say(codes.DIFFERS, setup, "O0 and O1 run as before; O2 and O3 now run as O1 does")
    if literal(setup.written("num_losses"), 1) != 1:
        yield say(codes.DIFFERS, setup, "all losses now share one loss scale")


def _relies_on_casts(program: Program, setup: Setup) -> bool:
    return program.derive(_cast_reliance)[setup]


def _cast_reliance(program: Program) -> dict[Setup, bool]:
    return {setup: _needs_casts(program, setup) for setup in program.derive(setups)}


def _needs_casts(program: Program, setup: Setup) -> bool:
    level, may_change = usual_level(program, setup), isinstance(literal(setup.written("opt_level")), ast.AST)
    if setup.written("cast_model_outputs") or has_float64_inputs(program, if_unsure=level in ("O0", "O2", "O3")):
        return True
    if level in ("O2", "O3"):
        return calculates_with_outputs(program)
    return may_change and outputs_meet_huge_numbers(program)


def _boundary_casts(setup: Setup) -> list[Edit]:
    models = setup.written("models")
    if models is None or models not in setup.source.parents:
        return []
    if all(map(is_repeatable, models.elts if isinstance(models, ast.List) else [models])):
        code = "@cast_inputs_and_outputs($models)"
        return [Insert(setup.source, setup.place.statement, code, order=1, parts=parts(models=models))]
    return [Replace(setup.source, models, "@cast_inputs_and_outputs($it)")]


def _autocast(program: Program, setup: Setup) -> Iterator[Proposal]:
    found = program.derive(regions)
    header = f"with {amp_call(program, 'autocast', ENABLED)}:"
    edits: list[Edit] = [_enclosure(program, each) for each in found.blocks]
    enclosed = {statement for each in found.blocks for statement in each.statements}
    for op in found.stranded:
        if hoisting := _hoisted(program, op, header):
            edits += hoisting
            enclosed.add(op.place.statement)
        elif op in found.training:
            yield propose(
                codes.NOT_FOLLOWED, op, "this forward pass needs a statement of its own, to go under autocast"
            )
        else:
            yield propose(codes.CHECK, op, "this cannot be put under autocast, and now runs in float32")
    for op in found.forwards:
        if (lazy := _stored_lazily(program, op)) is None:
            continue
        if any(each.op.node in ast.walk(lazy) for each in program.passes):  # it would hold all the results at once
            yield propose(codes.CHECK, op, "this runs when it is iterated, after autocast has ended")
        else:
            edits.append(Replace(op.place.source, lazy, "iter(list($it))"))
    edits += [*_upcasts(program), *_inner_gradients(program, enclosed)]
    if found.blocks or found.stranded:
        yield say(codes.INITIALIZE, setup, "forward passes and losses need autocast", *edits)
    elif program.derive(Gradients).backwards:
        yield say(codes.NOT_FOLLOWED, setup, "no forward pass was found to put under autocast")
    else:
        yield say(
            codes.CHECK,
            setup,
            "no forward pass was found to put under autocast: any that we cannot see runs in float32",
        )
    for op in probability_losses(program):
        if op.time > setup.runs[0].time:
            yield from in_float32(program, op, runs_in(program, op, enclosed))
    yield from kept_precision(program, enclosed)


def _stored_lazily(program: Program, forward: Op) -> ast.expr | None:
    """The `map` or generator that holds a forward pass, if nothing in its statement iterates it."""
    statement = statement_of(forward.place.source, forward.node)
    stored = statement.value if isinstance(statement, (ast.Assign, ast.Return)) else None
    is_map = any(op.name == "builtins.map" for op in program.trace.by_node.get(stored, ())) if stored else False
    return stored if is_map or isinstance(stored, ast.GeneratorExp) else None


def _enclosure(program: Program, region: Region) -> Edit:
    """Where the script has a native path beside apex's, our block must not switch off the one around it."""
    runs = program.trace.runs[region.statements[0]]
    enabled = ENABLED + OR_ALREADY if any(map(autocast_at, runs)) else ENABLED
    header = f"with {amp_call(program, 'autocast', enabled)}:"
    return Enclose(region.source, region.statements[0], region.statements[-1], header)


def _inner_gradients(program: Program, enclosed: set[ast.stmt]) -> Iterator[Edit]:
    """A backward pass in the middle of a loss, as in a gradient penalty, steps out of autocast."""
    gradients, forwards = program.derive(Gradients), [op.time for op in program.derive(regions).forwards]
    for op in gradients.ops("torch.autograd.grad"):
        *around, own = gradients.order.running(op.time)
        is_plain = not hasattr(own.statement, "body") and not gradients.order.spans(own, forwards)
        if is_plain and any(place.statement in enclosed for place in (*around, own)):
            header = f"with {amp_call(program, 'autocast', 'enabled=False')}:"
            yield Enclose(own.source, own.statement, own.statement, header)


def _hoisted(program: Program, op: Op, header: str) -> list[Edit]:
    """Compute a loss just above the statement that also runs its backward pass."""
    source, statement, gradients = op.place.source, op.place.statement, program.derive(Gradients)
    path = list(takewhile(lambda each: each is not statement, enclosing(source, op.node)))
    if any(isinstance(each, ast.Lambda | ast.IfExp | ast.BoolOp | ast.comprehension | ast.ListComp) for each in path):
        return []
    backward = next((each for each in gradients.backwards if gradients.written_loss(each) in path), None)
    loss = gradients.written_loss(backward) if backward else None
    edits: list[Edit] = []
    if backward and not backward.scaled_by and backward not in program.derive(schedule).plain:
        assert isinstance(backward.node, ast.Call)  # one that is scaled gets the variable from its own edit
        is_method = backward.op.name == ".backward"
        as_argument = SetArgument(source, backward.node, "tensors", "%step_loss", 0)
        edits = [Replace(source, backward.node.func, "%step_loss.backward") if is_method else as_argument]
    if loss is None and isinstance(call := getattr(statement, "value", None), ast.Call):
        others = [each.node for each in program.derive(regions).stranded if each.place.statement is statement]
        holding = [
            each for each in (*call.args, *(k.value for k in call.keywords)) if set(others) <= set(ast.walk(each))
        ]
        if holding and not has_unpacking(call):
            loss = holding[0]
            position = call.args.index(loss) if loss in call.args else None
            edits = [SetArgument(source, call, getattr(source.parents[loss], "arg", ""), "%step_loss", position)]
    if loss is None:
        return []
    return [*edits, Insert(source, statement, f"{header}\n    %step_loss = $loss", order=-1, parts=parts(loss=loss))]


def _upcasts(program: Program) -> Iterator[Edit]:
    """apex gave float32 to the CPU, where few operations take float16."""
    if all(
        literal(each.written("opt_level")) in ("O2", "O3") and _relies_on_casts(program, each)
        for each in program.derive(setups)
    ):
        return
    yield from filter(None, (widening(program, op) for op in moved_to_cpu(program)))


def _half_weights(program: Program) -> Iterator[Proposal]:
    """The scaler refuses float16 gradients."""
    models = {each for op in program.derive(regions).forwards for each in options(op.args[0])}
    models.update(each for value in list(models) for each in options(value.slots.get("module")))
    for op in program.derive(Gradients).ops(".half") if program.derive(Gradients).backwards else ():
        receiver = getattr(getattr(op.node, "func", None), "value", None)
        if receiver and isinstance(op.node, ast.expr) and not models.isdisjoint(options(op.args[0])):
            edit = pass_through(op.place.source, op.node, [receiver])
            yield propose(codes.HALF_WEIGHTS, op, "the weights stay in float32", edit, group=GROUP)
