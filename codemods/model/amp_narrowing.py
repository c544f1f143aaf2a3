"""Where autocast and apex O1 do not make the same float16 tensors."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.index.values import Lib, Op, Value, all_origins, constant, inputs, key_of, operands, options, reached
from codemods.model import amp_operations as kinds
from codemods.model.amp_gradients import Gradients
from codemods.model.amp_regions import regions
from codemods.model.amp_setup import INIT, INITIALIZE, setups
from codemods.model.program import Program

_LEAVES_TORCH = (".numpy", ".item", ".tolist")
_OTHER_FLOATS = (".double", "torch.fft.*", "torch.stft", "torch.complex", "torch.view_as_complex")


def patches_torch(program: Program) -> bool:
    """Whether the level may be O1. The others cast the model, and no single operation."""
    levels = (each.written("opt_level") for each in program.derive(setups) if each.kind in (INIT, INITIALIZE))
    return any(not isinstance(level, ast.Constant) or level.value == "O1" for level in levels)


def stale_passes(program: Program) -> Iterator[Op]:
    """Between `scale_loss` and the step. O1 dropped its float16 copies of the weights after the one, not the other."""
    gradients, found = program.derive(Gradients), program.derive(regions)
    trained = {op.args[0] for op in found.training}
    for op in (each for each in found.forwards if each.args[0] in trained and not each.place.context.without_grad):
        scaled, stepped = (
            {each.time > op.time for each in events if op.place.loops and op.place.loops[-1] in each.place.loops}
            for events in (gradients.scalings, gradients.steps)
        )
        if scaled == {False} and True in stepped:
            yield op


def moved_to_cpu(program: Program) -> list[Op]:
    half = program.derive(regions).half
    return [op for op in program.derive(Gradients).ops(".cpu") if not half.isdisjoint(options(op.args[0]))]


def spreads(program: Program) -> Iterator[Op]:
    """Variances of what may be float16. A block is followed once, so in a model that is all that a layer fed."""
    half = program.derive(regions).half
    for op in program.trace.named(*kinds.SPREADS):
        given = options(op.argument(0, "input"))
        if not half.isdisjoint(all_origins(given, _LEAVES_TORCH) if op.place.context.module_calls else given):
            yield op


def products_in_place(program: Program) -> list[Op]:
    half = program.derive(regions).half
    return [op for op in program.trace.named(*kinds.PRODUCTS_IN_PLACE) if not half.isdisjoint(operands(op))]


def products_of_float32(program: Program) -> Iterator[Op]:
    """Those that only autocast narrows. If one operand was float16 all were, since torch refuses two types."""
    registered = program.trace.named("apex.amp.register_half_function", "apex.amp.register_float_function")
    names = {known.value for op in registered if (known := constant(op.argument(1, "name")))}
    half = program.derive(regions).half
    products = (op for op in half if type(op) is Op and kinds.UNKNOWN_TO_APEX.match(op.name))
    narrow = half - _upcast(program)
    for op in sorted(products, key=lambda op: op.time):
        if op.name.rpartition(".")[2] not in names and not _was_half(operands(op, 1), narrow):
            yield op


def _was_half(values: Iterable[Value], narrow: set[Value]) -> bool:
    def behind(value: Value) -> Iterable[Value]:
        if type(value) is Op and (value not in narrow or kinds.WIDENING_LAYER.match(_layer(value))):
            return ()
        return [value.result] if type(value) is Op and value.name == "alike" and value.result else inputs(value)

    ops = (each for each in reached(values, behind) if type(each) is Op and each in narrow)
    return any(kinds.PRODUCT.match(op.name) or kinds.PRODUCT_LAYER.match(_layer(op)) for op in ops)


def _layer(op: Op) -> str:
    return getattr(op.args[0], "name", "") if op.name == "call" else ""


def _upcast(program: Program) -> set[Value]:
    """A cast gives back the value that it got, so it counts for every use."""
    casts = (*program.trace.named(".float"), *program.derive(_casts_to_a_type))
    return {each for op in casts for each in options(op.args[0])}


def _casts_to_a_type(program: Program) -> list[Op]:
    def is_type(value: Value) -> bool:
        return type(value) is Lib or (type(value) is Op and key_of(value) == "dtype")

    return [op for op in program.trace.named(".to") if "dtype" in op.kwargs or any(map(is_type, operands(op)))]


def is_half_or_float32(program: Program, op: Op) -> bool:
    """Whether `.float()` on the first operand is right in every run: it would spoil labels, or float64."""
    if program.is_shared(op.place.statement) or program.trace.named(*_OTHER_FLOATS):
        return False
    half = program.derive(regions).half
    cast = {each.args[0] for each in program.derive(_casts_to_a_type)}
    given = [each for run in program.trace.by_node[op.node] for each in options(run.argument(0, "input"))]
    return all(each in half and each not in cast and half.is_sure_to_be_float(each) for each in given)


def is_scripted(program: Program, op: Op) -> bool:
    """TorchScript could not compile a helper."""
    decorators = (getattr(each.value, "name", "") for each in op.place.context.blocks)
    in_model = bool(op.place.context.module_calls and program.trace.named("torch.jit.script"))
    return in_model or any(name.startswith("torch.jit.script") for name in decorators)


def also_runs_in_half(program: Program, op: Op) -> bool:
    """Whether another script may run this in a model that it has made float16. We do not follow every such script."""
    others = program.project.dependants([op.place.source.path]) - program.trace.modules.keys()
    return any(b".half(" in program.project.files[path] for path in others)
