"""Models that compare samples, and now get a whole batch where they had a part, or a part where they had the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from codemods.index.values import (
    Class,
    Op,
    Place,
    Value,
    inputs,
    is_wrapper,
    key_of,
    operands,
    options,
    origins,
    root_of,
)
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import asks_if_training, library_name, module_calls, wrapper_call
from codemods.model.modes import modes
from codemods.model.parameters import may_have_batchnorm, parts_of, weights_of
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.shares import Kind
from codemods.model.tensor_ops import short_name
from codemods.model.timeline import Timeline
from codemods.model.transfer.operands import literal
from codemods.model.unfollowed import classes_of

_STATISTICS = ("mean", "sum", "std", "var", "max", "min", "amax", "amin", "median")
_NORMALISING = ("softmax", "log_softmax", "normalize")
_PRODUCTS = ("@", "matmul", "mm")


def compared_whole(program: Program) -> Iterator[Op]:
    """The outermost module calls. The whole-batch loop would split them."""
    wrappers = {wrap.value for wrap in program.data_parallel_wraps if may_have_batchnorm(wrap.module)}
    for op in program.trace.named("torch.optim.swa_utils.update_bn"):
        if not wrappers.isdisjoint(origins(*options(op.argument(1, "model")), ends=("attr",))):
            yield op
    training = set(program.training_forwards)
    for op in (each for each in program.forwards if each not in training):
        shares = (program.derive(unchanged_flow).of(each) for each in op.args[1:])
        if _compares_samples(program, op) and not any(each.may_differ for each in shares):
            yield next(iter(module_calls(op.place)), op)


def trained_on_unsplit(program: Program) -> Iterator[Op]:
    """Those whose results go into the loss, as pseudo-labels or a prior do."""
    calls = (op for op in program.forwards if op not in program.training_forwards and op in program.training_inputs)
    if any(_compares_samples(program, op) for op in calls):
        yield from filter(program.training_inputs.__contains__, compared_whole(program))


def comparing_copies(program: Program) -> Iterator[Op]:
    """Training's calls of a copy, such as a teacher, whose original compares samples. A copy is not followed."""
    trace, flow = program.trace, program.derive(unchanged_flow)
    copies = {op for op in trace.named("copy.deepcopy") if not any(map(is_wrapper, options(op.argument(0))))}
    calls = (op for op in trace.named("call") if wrapper_call(op.place) is None) if copies else ()
    for op in (each for each in calls if program.derive(Timeline).in_batch_loop(each.place)):
        used = copies.intersection(map(root_of, options(op.args[0])))
        if any(_may_compare(program, each) for each in used) and any(flow.of(each).is_local for each in inputs(op)):
            yield op


def _may_compare(program: Program, copy: Op) -> bool:
    parts = (*parts_of(copy), *parts_of(copy.args[0]))
    if any(_keeps_no_statistics(each) or _is_softmax_of_samples(each) for each in parts if type(each) is Op):
        return True
    originals = [cls for cls in classes_of(copy.args[0]) if cls.member("forward")]
    followed = classes_of(*(op.args[0] for op in program.trace.named("call")))
    return not {*originals} <= {*followed} or not program.derive(_comparing_classes).isdisjoint(classes_of(*parts))


def _is_softmax_of_samples(layer: Op) -> bool:
    return layer.name.endswith("Softmax") and literal(layer.argument(0, "dim")) == 0


def _comparing_classes(program: Program) -> set[Class]:
    calls = (call for op in _comparisons(program, module_calls) for call in module_calls(op.place))
    return set(classes_of(*(each.args[0] for each in calls)))


def _compares_samples(program: Program, forward: Op) -> bool:
    has_norm = any("BatchNorm" in library_name(each) for each in weights_of(forward.args[0]))
    return (has_norm and modes(program, forward) == {True}) or forward.args[0] in program.derive(_always_comparing)


def _always_comparing(program: Program) -> set[Value]:
    """The wrappers whose model is seen to set a sample against the others, in evaluation mode too."""
    training = set(program.training_forwards)
    found = _comparisons(program, lambda place: wrapper_call(place) in training)
    always = (op for op in found if not any(map(asks_if_training, op.place.guards)))
    return {call.args[0] for op in always if (call := wrapper_call(op.place))}


def _comparisons(program: Program, is_searched: Callable[[Place], object]) -> list[Op]:
    trace = program.trace
    norms = set(filter(_keeps_no_statistics, trace.named("torch.nn.BatchNorm*")))
    found = [op for op in (trace.named("call") if norms else ()) if op.args[0] in norms]
    found += [op for op in trace.named("torch.nn.functional.batch_norm") if setting(op, "training", 5) is True]
    named = trace.where(lambda name: name.rpartition(".")[2] in (*_STATISTICS, *_PRODUCTS, *_NORMALISING))
    suspects = (op for op in named if _may_cross_samples(op) and is_searched(op.place))
    return found + [op for op in suspects if _crosses_samples(program, op)]


def _keeps_no_statistics(layer: Op) -> bool:
    return layer.name.startswith("torch.nn.BatchNorm") and setting(layer, "track_running_stats", 4) is False


def _may_cross_samples(op: Op) -> bool:
    """Following the batch through a model takes time, so the arguments rule out most."""
    if short_name(op) in _PRODUCTS:
        return any(type(each) is Op and (each.name == ".t" or key_of(each) == "T") for each in op.args)
    axes = literal(op.argument(2 if short_name(op) == "normalize" else 1, "dim"))
    if short_name(op) in _NORMALISING:
        return bool(axes == 0)
    return 0 in axes if type(axes) is tuple else axes == 0 or (axes is None and short_name(op) not in ("mean", "sum"))


def _crosses_samples(program: Program, op: Op) -> bool:
    """A statistic counts if the samples' own values then meet it, which a loss does not."""
    flow = program.derive(unchanged_flow)
    rows = [share.axis for share in map(flow.of, op.args) if share.kind is Kind.ROWS]
    if short_name(op) in _PRODUCTS:
        return rows in ([0, 1], [1, 0])
    if short_name(op) in _NORMALISING:
        return rows == [0]
    later = program.trace.between(op.time, op.place.frame.end) if rows == [0] else []
    users = (each for each in later if each.name in ("+", "-", "*", "/", "torch.cat") and op in origins(*each.args))
    return any(flow.of(given).kind is Kind.ROWS for each in users for given in operands(each, depth=1))
