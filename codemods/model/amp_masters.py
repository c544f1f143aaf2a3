"""O2 and FP16_Optimizer stepped on float32 copies. The model's own gradients stayed scaled, and no step used them."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.objects import is_module
from codemods.index.values import Op, Value, constant, is_op, key_of, options, origins
from codemods.model.amp_gradients import SCALE_LOSS, Backward, Gradients, Read, is_inside, is_kind
from codemods.model.amp_setup import FP16_OPTIMIZERS, Setup, fixed_scale, setups, usual_level
from codemods.model.facts import wrapper_call
from codemods.model.parameters import weights_listed, weights_of
from codemods.model.program import Program
from codemods.model.weight_changes import changes_of_weights, tensors_changed
from codemods.model.wholes import LISTINGS, is_gradient

_FUSED = "apex.optimizers.FP16_Optimizer"  # its step took the model's own gradients
_RESULTS = ("call", "output")


def with_masters(program: Program) -> Setup | None:
    """The first set-up that makes master weights when nobody chooses another level."""

    def makes_them(setup: Setup) -> bool:
        asked = [known.value for each in setup.values("master_weights") if (known := constant(each))]
        return any(asked) if {True, False} & {*asked} else usual_level(program, setup) == "O2"

    return next((each for each in program.derive(setups) if each.kind != _FUSED and makes_them(each)), None)


def reads_beside_masters(program: Program) -> list[Read]:
    """Those that reach the gradients through the model, in a run that has master weights."""
    gradients, setup = program.derive(Gradients), program.derive(with_masters)
    scaled = [each.place for each in gradients.backwards if each.listed]

    def runs_with_them(read: Read) -> bool:
        is_off = setup is None or gradients.order.exclusive(read.place, setup.place)
        return not is_off and not all(gradients.order.exclusive(read.place, each) for each in scaled)

    direct = (each for each in gradients.reads if each.op and (each.is_clip or each.op.name == "attr"))
    return [
        each
        for each in direct
        if runs_with_them(each) and each.op and not _are_masters(each.op.argument(0, "parameters"))
    ]


def lost_reads(program: Program) -> list[Read]:
    """Those of them that come after the gradients were copied."""
    gradients = program.derive(Gradients)
    copies = gradients.ops(".update_master_grads")
    outside = (each for each in reads_beside_masters(program) if not is_inside(each.place, *SCALE_LOSS))
    return [each for each in outside if not any(op.time > each.time for op in copies)]


def _are_masters(weights: Value | None) -> bool:
    """Whether they are taken from the optimizer."""
    return any(map(_lists_masters, origins(*options(weights), stop=_lists_masters, ends=(*_RESULTS, *LISTINGS))))


def _lists_masters(value: Value) -> bool:
    return is_op(value, "apex.amp.master_params", *FP16_OPTIMIZERS) or (
        type(value) is Op and key_of(value) == "param_groups"
    )


def scaled_by_hand(program: Program) -> Iterator[Op]:
    """Where the loss scale meets a loss or a scaled gradient. With a GradScaler it would count twice."""
    gradients, scales = program.derive(Gradients), _scales(program)
    if not scales:
        return
    scaled = [*reads_beside_masters(program), *(each for each in gradients.reads if is_inside(each.place, *SCALE_LOSS))]
    read = {each.op for each in scaled}
    losses = {each for backward in gradients.backwards for each in origins(*options(backward.loss), ends=_RESULTS)}
    for op in gradients.ops("*", "/", ".mul_", ".div_", ".mul", ".div", "torch.nn.utils.clip_grad*"):
        has_scale = not scales.isdisjoint(origins(*op.args[1:], *op.kwargs.values(), stop=_is_no_arithmetic))
        has_scale = has_scale or (op.name == "*" and not scales.isdisjoint(options(op.args[0])))
        if has_scale and (op in losses or not read.isdisjoint(origins(op, ends=_RESULTS))):
            yield op


def _is_no_arithmetic(value: Value) -> bool:
    return type(value) is Op and value.name not in ("*", "/", "builtins.float")


def _scales(program: Program) -> set[Value]:
    """The reads of apex's loss scale, and the options that fix it."""
    trace, given = program.trace, ("loss_scale", "static_loss_scale")
    found = {each for setup in program.derive(setups) for name in given for each in setup.values(name)}
    reads = (op for op in trace.named("attr") if key_of(op) in ("loss_scale", "cur_scale", "_loss_scale"))
    found.update(op for op in (*reads, *trace.named(".loss_scale")) if any(map(_is_of_apex, origins(op.args[0]))))
    return {each for each in found if type(each) is Op}


def _is_of_apex(value: Value) -> bool:
    return getattr(value, "name", "").startswith("apex.")


def unscaled_beside_masters(program: Program) -> list[Backward]:
    """Plain backward passes whose gradients FP16_Optimizer divided by its scale all the same, and O2 dropped."""
    gradients, setup = program.derive(Gradients), program.derive(with_masters)
    if setup is None or (setup.kind in FP16_OPTIMIZERS and fixed_scale(program) == 1):
        return []
    takers = [each.op for each in gradients.backwards if each.listed]
    takers += [op for op in gradients.ops(".update_master_grads") if is_kind(op.args[0], *FP16_OPTIMIZERS)]
    steps = [each for each in gradients.steps if not each.is_scaled]

    def is_taken(plain: Backward) -> bool:
        beside = [op for op in takers if op.place.loops == plain.place.loops]
        is_used = any(gradients.reaches(plain, step, step.optimizers) for step in steps)
        return is_used and not all(gradients.order.exclusive(plain.place, op.place) for op in beside)

    plain = (each for each in gradients.backwards if each.scaled_by is None and each.time > setup.runs[0].time)
    return [each for each in plain if not gradients.order.exclusive(each.place, setup.place) and is_taken(each)]


def undone_changes(program: Program) -> list[Op]:
    """Changes of trained weights, which the next step overwrote with the masters. O2 made those at the first pass."""
    gradients, setup = program.derive(Gradients), program.derive(with_masters)
    scaled = [each for each in gradients.backwards if each.listed]
    if setup is None or not scaled or not gradients.steps:
        return []
    first = min([scaled[0].time, *(loop.start for loop in scaled[0].place.loops if loop.start > setup.runs[0].time)])
    start = setup.runs[0].time if setup.kind in FP16_OPTIMIZERS else first
    end = max([gradients.steps[-1].time, *(loop.end for loop in gradients.steps[-1].place.loops)])
    loads = gradients.ops(".load_state_dict")
    restores = any(is_kind(op.args[0], *FP16_OPTIMIZERS) for op in loads)  # its state has the masters too
    changed = {op: weights_of(op.args[0]) for op in loads if any(map(is_module, options(op.args[0]))) and not restores}
    for op in program.derive(changes_of_weights):
        own = [each for each in tensors_changed(op) if not is_gradient(each) and not _are_masters(each)]
        changed[op] = frozenset().union(*map(weights_listed, own))
    trained = (op for op, weights in changed.items() if not weights.isdisjoint(program.trained_weights))
    return [op for op in trained if start < op.time < end and wrapper_call(op.place) is None]
