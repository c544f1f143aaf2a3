"""Where the ranks of a program that already uses DDP are sure to share out samples, or weigh gradients, wrongly."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.gradients import gradient_path
from codemods.index.values import (
    Object,
    Op,
    Value,
    all_origins,
    constant,
    is_op,
    key_of,
    members,
    options,
    origins,
    without_grad,
)
from codemods.model.collective_calls import is_sum
from codemods.model.data import Data
from codemods.model.facts import Loader
from codemods.model.launch import depends_on_rank
from codemods.model.loader_changes import may_change_size
from codemods.model.parameters import parts_of, weights_of
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_local_rank, is_world_size, setting
from codemods.model.sharding import Sharding
from codemods.model.synchrony import Synchrony
from codemods.model.tensor_ops import CLOCKS, random_library, short_name
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import is_random, weight_changes
from codemods.model.wholes import wholes_of

_TELL_THE_SEED = ("torch.initial_seed", "torch.random.initial_seed")
_SCALING = ("/", "*", "div", "mul")


def uneven_samplers(program: Program) -> Iterator[tuple[Op, str]]:
    """Each with what is wrong."""
    if program.trace.named("torch.distributed.new_*"):
        return  # each group may have data of its own
    data = program.derive(Data)
    for loader in data.training_loaders:
        inits = (op for op in data.distributed_samplers(loader) if op.result is None and not op.place.dormant)
        for init in (op for op in inits if setting(op, "num_replicas", 1) != 1):
            yield from _orders(program, init)
            size = init.argument(1, "num_replicas")
            if is_local_rank(init.argument(2, "rank")) and (size is None or is_world_size(size)):
                yield init, "on several machines, the processes with one local rank take the same shard"
            if constant(init.argument(2, "rank")) and size is not None and is_world_size(size):
                yield init, "every process takes the same shard"
            if _counts_other_data(program, init, loader):
                yield init, "this counts the samples of another loader's dataset, and not of its own loader's"
            if may_change_size(program, loader):
                yield init, "this keeps the length that the dataset has now, and that changes later"


def _counts_other_data(program: Program, sampler: Op, loader: Loader) -> bool:
    """Two training loaders may share one sampler on purpose, as for pairs of samples."""
    counted, training = sampler.argument(0, "dataset"), program.derive(Data).training_loaders
    if counted is None or sampler is not loader.argument("sampler"):
        return False
    is_other = {*options(counted)}.isdisjoint(all_origins(options(loader.argument("dataset"))))
    return is_other and any(each.argument("dataset") is counted for each in program.loaders if each not in training)


def _orders(program: Program, init: Op) -> Iterator[tuple[Op, str]]:
    told = (op for op in program.trace.named(".set_epoch") if init in options(op.args[0]))
    given = [(init, init.argument(4, "seed")), *((op, op.argument(1, "epoch")) for op in told)]
    for op, number in given if setting(init, "shuffle", 3) is not False else ():
        if number is not None and _differs_by_rank(program, number, op):
            yield op, "each process shuffles its own way before it takes its part"


def _differs_by_rank(program: Program, number: Value, user: Op) -> bool:
    if any(op.time < user.time for op in program.derive(Ranks).exchanges) or program.trace.named("helper.*"):
        return False
    ops = [each for each in all_origins([number], ends=("call", "each", "torch.load")) if type(each) is Op]
    is_drawn = (
        any(random_library(op) or op.name in _TELL_THE_SEED for op in ops) and program.derive(Sharding).draws_apart
    )
    return is_drawn or any(op.name in CLOCKS for op in ops) or all(map(depends_on_rank, options(number)))


def averaged_twice(program: Program) -> Iterator[Op]:
    """Divisions of a whole loss by the number of processes, where no gradient passes between them but through DDP."""
    ranks = program.derive(Ranks)
    if ranks.average_by_hand or program.trace.named(".register_comm_hook", "torch.distributed.nn.*", "autograd"):
        return
    for value in members((each.loss for each in program.backwards if each.forwards), depth=1):
        divisions: list[Op] = []
        has_factor = False
        while type(value) is Op and value.name in ("/", "*"):
            has_factor |= value.name == "*" and any(map(is_world_size, all_origins(value.args, ends=("output",))))
            divisions += [value] * (value.name == "/" and is_world_size(value.args[1]))
            value = value.args[0]
        if divisions and not has_factor:
            yield divisions[0]


def summed_after_averaging(program: Program) -> Iterator[Op]:
    """Sums over the ranks of gradients that DDP has averaged, in a step that never scales them back."""
    trace, timeline = program.trace, program.derive(Timeline)
    sums = [each for each in trace.named("torch.distributed.all_reduce") if timeline.in_batch_loop(each.place)]
    if not sums or trace.named(".no_sync", ".register_comm_hook") or trace.writes_to("require_backward_grad_sync"):
        return
    averaged = {use.wrap.value for use in program.derive(Synchrony).reduced if not use.reducer_fails}
    for op in sums:
        sent = op.argument(0, "tensor")
        if sent is None or not is_sum(op):
            continue
        listed = (each.args[0] for each in wholes_of(sent) if type(each) is Op and each.name == ".parameters")
        if _is_gradient(sent) and not averaged.isdisjoint(listed):
            loop = op.place.loops[0]
            in_step = [each for each in trace.between(loop.start, loop.end) if timeline.in_batch_loop(each.place)]
            is_scaled = any(short_name(each) in _SCALING and _is_gradient(each.args[0]) for each in in_step)
            if not is_scaled and not any(map(is_world_size, all_origins(in_step, ends=("each", "count")))):
                yield op


def _is_gradient(value: Value) -> bool:
    return any(type(each) is Op and key_of(each) == "grad" for each in origins(value, ends=("each", "output")))


def gathers_without_gradient(program: Program) -> Iterator[Op]:
    """The loss takes a model's results from `all_gather` alone, which gives copies."""
    for op in program.trace.named("torch.distributed.all_gather"):
        parts, sent = op.argument(0, "tensor_list"), op.argument(1, "tensor")
        has_own_backward = any(is_op(each.value, "autograd") for each in op.place.context.blocks)
        if type(parts) is not Object or sent is None or without_grad(op.place) or has_own_backward:
            continue
        results = {each for each in gradient_path(sent) if is_op(each, "output")}
        is_changed = parts in program.trace.containers_changed(op.time, program.trace.ops[-1].time)
        if results and parts in program.gradient_path and not is_changed and not _has_own_way(program, sent, parts):
            yield op


def _has_own_way(program: Program, sent: Value, parts: Object) -> bool:
    """Whether the loss also takes the tensor itself, and not only its shape for the list."""
    losses = [each.loss for each in program.backwards]
    return sent in all_origins(losses, last=[parts, *parts.items])


def copied_before_wrap(program: Program) -> Iterator[Op]:
    """Copies of a model's own first weights, which go into the loss. DDP then gives the model alone rank 0's."""
    trace, ranks = program.trace, program.derive(Ranks)
    teachers = {op.args[0] for op in trace.named("call") if op in program.training_inputs}
    copies = [op for op in trace.named("copy.deepcopy") if op in teachers]
    if not copies or trace.named("torch.distributed.broadcast", ".load_state_dict", "helper.*"):
        return
    wrapped = {part for wrap in program.wraps for part in parts_of(wrap.module)}
    for op in (each for each in copies if each not in wrapped):
        models = [wrap.module for wrap in ranks.wraps if wrap.value.time > op.time and wrap.module is op.argument(0)]
        is_drawn = any(type(each) is Op and each.name.startswith("torch.nn.") for m in models for each in weights_of(m))
        if is_drawn and program.derive(Sharding).why_apart("torch", op.time):
            yield op


def drawn_after_wrap(program: Program) -> Iterator[Op]:
    """DDP shares the weights once, as it wraps them."""
    ranks = program.derive(Ranks)
    if not program.derive(Sharding).draws_apart:
        return
    later = program.trace.named("torch.distributed.broadcast", ".load_state_dict", "helper.*")
    for op in (each for each in program.derive(weight_changes) if each.args and is_random(program, each)):
        wholes = wholes_of(op.args[0])
        owners = [
            wrap for wrap in ranks.wraps if not {wrap.value, wrap.module, *weights_of(wrap.module)}.isdisjoint(wholes)
        ]
        is_undone = any(each.time > op.time for each in later) or ranks.average_by_hand
        if owners and all(wrap.value.time < op.time for wrap in owners) and not is_undone:
            yield op
