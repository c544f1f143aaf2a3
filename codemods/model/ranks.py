"""What is sure about the ranks of a program that already uses DDP."""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Iterator
from functools import cached_property

from codemods.index.expectations import answers, environment_variable, is_local_rank_option, under_torchrun
from codemods.index.gradients import is_parameter
from codemods.index.names import APEX_DDP, DDP, DEVICE_COUNT, DISTRIBUTED_SAMPLER, INIT_GROUP, SPAWNS
from codemods.index.values import (
    Choice,
    Guard,
    Op,
    Place,
    Sources,
    Value,
    as_number,
    constant,
    is_op,
    key_of,
    options,
    origins,
)
from codemods.model.data import Data
from codemods.model.facts import Pass, Wrap, asks_if_training
from codemods.model.launch import MAY_BE_RANKS, is_rank, rank_guards
from codemods.model.program import Program

COLLECTIVES = tuple(
    f"torch.distributed.{name}"
    for name in (
        *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"),
        *("all_gather_into_tensor", "all_gather_object", "gather_object", "broadcast_object_list", "barrier"),
        *("all_reduce_coalesced", "reduce_scatter_tensor", "all_to_all_single", "scatter_object_list"),
    )
)
_RANK_SETTING = re.compile(r"rank|procid|localid|^gpu(_id)?$", re.IGNORECASE)
_COUNT_SETTING = re.compile(r"world|gpus|n_?gpu|nodes|tasks|proc|replicas|devices", re.IGNORECASE)
_OTHER_RANKS = ("helper.get_local_rank", "mpi4py.MPI.COMM_WORLD.Get_rank", ".Get_rank", "horovod.torch.rank")
_DATA = ("call", "output", "torch.load")
_LAUNCHERS = (*SPAWNS, "torch.multiprocessing.Process", "multiprocessing.Process", "submitit.*")


def is_world_size(value: Value) -> bool:
    value = as_number(value)
    is_option = type(value) is Op and key_of(value) == "world_size"
    counts = ("torch.distributed.get_world_size", "helper.get_world_size", "helper.per_rank")
    return is_option or is_op(value, *counts) or environment_variable(value) in ("WORLD_SIZE", "SLURM_NTASKS")


def may_tell_ranks_apart(value: Value) -> bool:
    """Generous, and so only ever a reason to say nothing: a launcher of the project's own may fill any setting."""
    return is_rank(value) or is_op(value, *_OTHER_RANKS) or bool(_RANK_SETTING.search(_setting_name(value)))


def may_count_ranks(value: Value) -> bool:
    """As generous as `may_tell_ranks_apart`."""
    return is_world_size(value) or is_op(value, DEVICE_COUNT) or bool(_COUNT_SETTING.search(_setting_name(value)))


def _setting_name(value: Value) -> str:
    return environment_variable(value) or (str(key_of(value)) if type(value) is Op else "")


def is_local_rank(value: Value | None) -> bool:
    if value is None:
        return False
    value = as_number(value)
    is_ours = is_op(value, "helper.get_local_rank")
    return is_ours or is_local_rank_option(value) or environment_variable(value) == "LOCAL_RANK"


def setting(op: Op, name: str, position: int | None = None) -> object:
    """A constant argument. None if it is left out, and `...` if only a run can tell."""
    given = op.argument(position, name)
    if given is None:
        return ... if "**" in op.kwargs else None
    return known.value if (known := constant(given)) else ...


def always_with(place: Place, other: Place) -> bool:
    """Whether under torchrun every run that passes `other` passes the tests around `place` too."""
    passed = {(guard.test, guard.taken) for guard in other.guards}
    return all(guard.decided or (guard.test, guard.taken) in passed for guard in place.guards)


def numbers_behind(*values: Value, besides: Container[Value] = (), ends: Container[str] = _DATA) -> Iterator[Value]:
    """`origins`, short of data and models, and with the tests that chose between values."""
    seen: set[Value] = set()

    def is_known(value: Value) -> bool:
        return value in seen or value in besides

    pending = list(values)
    while pending:
        found = origins(pending.pop(), stop=is_known, ends=ends)
        for each in [each for each in found if not is_known(each)]:
            seen.add(each)
            pending += each.conditions if type(each) is Choice else ()
            yield each


class Ranks:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._alike: set[Value] = set()  # nothing behind these tells the ranks apart

    @cached_property
    def are_several(self) -> bool:
        """A file with no entry point shows it by a `DistributedSampler` alone."""
        if any(setting(op, "world_size") != 1 for op in self.program.group_starts):
            return True
        is_part = self.trace.is_open and bool(self.trace.named(DISTRIBUTED_SAMPLER))
        return not self.program.group_starts and (self.program.is_distributed or is_part)

    @cached_property
    def share_batches(self) -> bool:
        """Whether each rank is meant to work on samples of its own, and the program already sees to that."""
        is_whole = any(wrap.kind.startswith("helper.WholeBatch") for wrap in self.program.wraps)
        return self.are_several and not self.program.leaves_data_parallel and not is_whole

    @cached_property
    def _spawns(self) -> list[Op]:
        """Those that start the ranks, and not some other work."""
        around = (each.value for op in self.program.group_starts for each in op.place.context.blocks)
        return [each for each in around if type(each) is Op and each.name in _LAUNCHERS]

    def run(self, place: Place) -> bool:
        """Whether the ranks get here. Where a program spawns them, the rest of it is one process."""
        is_inside = any(map(place.is_within, self._spawns))
        return not place.dormant and (is_inside or not self._spawns) and not self._is_without_group(place)

    @cached_property
    def _switches(self) -> list[dict[Hashable, bool]]:
        """For each start of the group, what holds if the program gets there."""
        found = [answers(op.place.guards) for op in self.program.group_starts]
        return found if all(found) else []

    def _is_without_group(self, place: Place) -> bool:
        """As in the `else` of `if args.distributed`."""
        known = answers(place.guards) if self._switches else {}
        return bool(known) and all(any(known.get(k, v) != v for k, v in each.items()) for each in self._switches)

    def may_differ(self, place: Place, path: Value | None = None) -> bool:
        """Whether a program that runs its own ranks may have left this to one, or given each a `path` of its own."""
        if self.program.leaves_data_parallel:
            return False
        tests = (guard.test for guard in place.guards if not guard.decided)
        is_per_sample = any(map(self._own_batches.behind, options(path)))
        return not self.run(place) or is_per_sample or any(map(self._may_tell_apart, (*tests, *options(path))))

    @cached_property
    def _own_batches(self) -> Sources:
        return Sources({walk.op for walk in self.program.passes if self.is_sharded(walk)}, ("call", "output"))

    def _may_tell_apart(self, value: Value) -> bool:
        behind = list(numbers_behind(value, besides=self._alike, ends=(*_DATA, DISTRIBUTED_SAMPLER)))
        is_telling = any(map(may_tell_ranks_apart, behind))
        self._alike.update(() if is_telling else behind)
        return is_telling

    @cached_property
    def wraps(self) -> list[Wrap]:
        """Those of torch's and apex's DDP, but not of subclasses, which may do anything."""
        wraps = [wrap for wrap in self.program.wraps if self.are_several and self.run(wrap.place)]
        return [wrap for wrap in wraps if wrap.kind in (DDP, APEX_DDP) and wrap.value.cls is None]

    @cached_property
    def come_from_torchrun(self) -> bool:
        """Whether `LOCAL_RANK` is set: the program takes its rank from the launcher's environment."""
        starts = self.trace.named(INIT_GROUP)
        makes_own = any(write.node for write in self.trace.writes_to(("[]", "RANK")))

        def reads_environment(op: Op) -> bool:
            given = op.kwargs.get("rank")
            if given is None:
                return setting(op, "init_method", 1) in (None, "env://")
            return all(any(environment_variable(v) == "RANK" for v in origins(each)) for each in options(given))

        is_launched = bool(self.program.group_starts) and all(map(reads_environment, starts))
        return is_launched and not makes_own and not self.trace.named(*_LAUNCHERS)

    @cached_property
    def use_nccl(self) -> bool:
        starts = self.trace.named(INIT_GROUP)
        return bool(starts) and all(setting(op, "backend", 0) == "nccl" for op in starts)

    @cached_property
    def collectives(self) -> list[Op]:
        return [op for op in self.trace.named(*COLLECTIVES) if self.run(op.place) and not _is_for_training_alone(op)]

    @cached_property
    def exchanges(self) -> list[Op]:
        """The collectives that carry values, torch's differentiable ones among them."""
        plain = (op for op in self.collectives if op.name != "torch.distributed.barrier")
        return [*plain, *self.trace.named("torch.distributed.nn.*")]

    @cached_property
    def average_by_hand(self) -> bool:
        """Whether anything but DDP may keep weights or gradients alike."""
        if self.trace.named("helper.average_gradients", "apex.parallel.Reducer", "horovod.*", ".register_hook"):
            return True
        sent = [each for op in self.collectives if op.place.loops for each in op.args[:2]]
        return any(
            is_op(each, ".parameters", ".named_parameters", ".state_dict")
            or (type(each) is Op and key_of(each) in ("grad", "param_groups") and not is_parameter(each.args[0]))
            for each in numbers_behind(*sent)
        )

    @cached_property
    def training_passes(self) -> list[Pass]:
        """Where a library makes the backward pass, the walks in which gradients are cleared stand in."""
        if self.program.backwards:
            return self.program.training_passes
        clearing = [op for op in self.trace.named(".zero_grad") if op.place.loops]
        loops = [op.place.loops[-1] for op in clearing]
        return [
            walk
            for walk in self.program.passes
            if any(loop.start < walk.op.time < loop.end and loop not in walk.op.place.loops for loop in loops)
        ]

    def is_sharded(self, walk: Pass) -> bool:
        samplers = self.program.derive(Data).distributed_samplers(walk.loader)
        is_split = any(not op.place.dormant and setting(op, "num_replicas", 1) != 1 for op in samplers)
        return is_split or walk.through == "helper.shard"

    @cached_property
    def _as_rank(self) -> list[dict[Value, bool]]:
        ranks = list(filter(is_rank, self.trace.named(*MAY_BE_RANKS, dormant=True)))
        grouped: dict[Value, bool] = dict.fromkeys(self.trace.named("torch.distributed.is_initialized"), True)
        return [grouped | {op: later != is_op(op, "helper.is_main_process") for op in ranks} for later in (False, True)]

    def side(self, place: Place) -> str:
        """Who gets here: `all`, `first` (rank 0 alone), `others`, or `some` if we cannot tell."""
        return self.side_of(rank_guards(self.program, place))

    def side_of(self, guards: list[Guard]) -> str:
        first, others = (
            not any({bool(each) for each in under_torchrun(g.test, assumed) or ()} == {not g.taken} for g in guards)
            for assumed in self._as_rank
        )
        if first != others:
            return "first" if first else "others"
        return "some" if guards else "all"


def is_on_ranks(program: Program, op: Op) -> bool:
    """Before the group starts, a program that spawns its own ranks is still one process."""
    if not program.is_distributed or program.leaves_data_parallel:
        return True
    if not program.derive(Ranks).run(op.place):
        return False
    return (bool(program.group_starts) and op.time > program.group_starts[0].time) or program.trace.is_open


def _is_for_training_alone(op: Op) -> bool:
    """Whether this is under a model's `if self.training`, in a pass without gradients."""
    return op.place.context.without_grad and any(map(asks_if_training, op.place.guards))
