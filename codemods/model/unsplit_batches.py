"""Batches that DataParallel split, and that every rank now gives whole to a model that compares their samples."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, Value, key_of, operands, options, origins
from codemods.model.batch_flow import unchanged_flow
from codemods.model.facts import asks_if_training, library_name, module_calls, wrapper_call
from codemods.model.modes import modes
from codemods.model.parameters import may_have_batchnorm, weights_of
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.shares import Kind
from codemods.model.tensor_ops import short_name
from codemods.model.transfer.operands import literal

_STATISTICS = ("mean", "sum", "std", "var", "max", "min", "amax", "amin", "median")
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


def _compares_samples(program: Program, forward: Op) -> bool:
    has_norm = any("BatchNorm" in library_name(each) for each in weights_of(forward.args[0]))
    return (has_norm and modes(program, forward) == {True}) or forward.args[0] in program.derive(_always_comparing)


def _always_comparing(program: Program) -> set[Value]:
    """The wrappers whose model is seen to set a sample against the others, in evaluation mode too."""
    trace, training = program.trace, set(program.training_forwards)
    norms = set(filter(keeps_no_statistics, trace.named("torch.nn.BatchNorm*")))
    found = [op for op in (trace.named("call") if norms else ()) if op.args[0] in norms]
    found += [op for op in trace.named("torch.nn.functional.batch_norm") if setting(op, "training", 5) is True]
    suspects = filter(
        _may_cross_samples, trace.where(lambda name: name.rpartition(".")[2] in (*_STATISTICS, *_PRODUCTS))
    )
    found += [op for op in suspects if wrapper_call(op.place) in training and _crosses_samples(program, op)]
    always = (op for op in found if not any(map(asks_if_training, op.place.guards)))
    return {call.args[0] for op in always if (call := wrapper_call(op.place))}


def keeps_no_statistics(layer: Op) -> bool:
    return layer.name.startswith("torch.nn.BatchNorm") and setting(layer, "track_running_stats", 4) is False


def _may_cross_samples(op: Op) -> bool:
    """Following the batch through a model takes time, so the arguments rule out most."""
    if short_name(op) in _PRODUCTS:
        return any(type(each) is Op and (each.name == ".t" or key_of(each) == "T") for each in op.args)
    axes = literal(op.argument(1, "dim"))
    return 0 in axes if type(axes) is tuple else axes == 0 or (axes is None and short_name(op) not in ("mean", "sum"))


def _crosses_samples(program: Program, op: Op) -> bool:
    """A statistic counts if the samples' own values then meet it, which a loss does not."""
    flow = program.derive(unchanged_flow)
    rows = [share.axis for share in map(flow.of, op.args) if share.kind is Kind.ROWS]
    if short_name(op) in _PRODUCTS:
        return rows in ([0, 1], [1, 0])
    later = program.trace.between(op.time, op.place.frame.end) if rows == [0] else []
    users = (each for each in later if each.name in ("+", "-", "*", "/", "torch.cat") and op in origins(*each.args))
    return any(flow.of(given).kind is Kind.ROWS for each in users for given in operands(each, depth=1))
