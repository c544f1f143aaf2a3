"""Layers and criteria outside the wrapper that change after they are made. The flow reads their constructors' calls."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.names import SEQUENTIAL
from codemods.index.objects import is_module
from codemods.index.values import Lib, Op, Value, Write, is_computed_key, key_of, options
from codemods.model.facts import library_name, wrapper_call
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.timeline import Timeline
from codemods.model.wholes import wholes_of

_OF_LAYERS = ("dim", "start_dim", "track_running_stats", "scale_grad_by_freq", "max_norm", "forward")
_OF_CRITERIA = ("reduction", "weight", "ignore_index")
_REMAKING = (".register_buffer", ".__init__", "builtins.vars")


def switched_reductions(program: Program) -> Iterator[Write]:
    """The flow knows only the last one that a criterion is given."""
    loops = program.derive(Timeline).training_loops
    writes = [each for each in program.trace.writes_to("reduction") if each.node]
    for write in writes:
        if type(write.owner) is Op and write.owner.name.startswith("torch.nn."):
            is_optional = any(guard.place.time > write.owner.time for guard in write.place.guards)
            is_one_of_several = write.owner.place.loops or sum(each.place is write.place for each in writes) > 1
            if is_optional or is_one_of_several or not loops or write.time > loops[0].start:
                yield write


def reconfigurations(program: Program) -> Iterator[Op | Write]:
    trace, timeline = program.trace, program.derive(Timeline)
    calls = (op for op in trace.named("call") if wrapper_call(op.place) is None and timeline.is_training(op))
    called = {each for op in calls for each in options(op.args[0]) if is_module(each)}
    layers = {each for each in called if type(each) is Op}
    writes = (each for each in trace.writes if each.node and type(each.owner) in (Op, Lib))
    yield from (each for each in writes if _changes_a_layer(each, layers) or _patches_torch(program, each, layers))
    insides = (op for op in trace.named("attr") if key_of(op) in ("__dict__", "_buffers")) if layers else ()
    yield from (op for op in (*trace.named(*_REMAKING), *insides) if not layers.isdisjoint(options(op.argument(0))))
    sequences = {each for each in called if library_name(each) == SEQUENTIAL}
    yield from (each for each in (trace.writes if sequences else ()) if each.node and _adds_a_layer(each, sequences))


def _changes_a_layer(write: Write, layers: set[Op]) -> bool:
    if write.owner in layers:
        return write.key in _OF_LAYERS or is_computed_key(write.key)
    if is_module(write.owner) or write.key not in (*_OF_LAYERS, *_OF_CRITERIA):
        return False
    walked = layers.intersection(part for whole in wholes_of(write.owner) for part in parts_of(whole))
    return any(write.key in _OF_LAYERS or each.name.endswith("Loss") for each in walked)


def _patches_torch(program: Program, write: Write, layers: set[Op]) -> bool:
    """The trace shows a replaced function, but not a replaced method."""
    if type(write.owner) is not Lib:
        return False
    if write.owner.name == "torch.Tensor":
        return not program.gradient_path.isdisjoint(program.trace.named(f".{write.key}"))
    return write.key in ("forward", "__call__") and any(each.name == write.owner.name for each in layers)


def _adds_a_layer(write: Write, sequences: set[Value]) -> bool:
    """A `Sequential` runs what is assigned to it too."""
    owner = write.owner
    holder = owner.args[0] if type(owner) is Op and key_of(owner) == "_modules" else owner
    added = (each for each in options(write.new) if is_module(each)) if holder in sequences else ()
    return any(each not in getattr(holder, "items", ()) for each in added)
