"""Samplers and datasets that share the data out between the ranks with no `DistributedSampler`."""

from __future__ import annotations

from codemods.index.libraries import is_third_party
from codemods.index.names import DISTRIBUTED_SAMPLER
from codemods.index.values import Class, Made, Object, Op, Value, all_origins, inputs, options, reached
from codemods.model.facts import Loader, library_name
from codemods.model.forks import Forks
from codemods.model.launch import HIDES_RANK, MAY_BE_RANKS, is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program
from codemods.model.unfollowed import calls_in, code_run, names_read


def own_sharders(program: Program, loader: Loader) -> list[Made]:
    """The project's samplers that know the rank, and a library's that is told it, or that only the ranks use."""
    if not program.derive(_asks_for_ranks):
        return []
    given = [each for name in ("sampler", "batch_sampler") for each in options(loader.argument(name))]
    samplers = [each for each in reached(given, _samplers_in) if isinstance(each, Made) and not each.place.dormant]
    forks = program.derive(Forks)

    def shards(sampler: Made) -> bool:
        if type(sampler) is Object:
            return sampler.cls is not None and _knows_the_rank(sampler, sampler.cls)
        is_unseen = type(sampler) is Op and is_third_party(sampler.name)
        is_for_ranks = type(sampler) is Op and is_unseen and forks.around(sampler.place) and not forks.twin(sampler)
        is_told = (is_unseen or library_name(sampler) == DISTRIBUTED_SAMPLER) and any(map(is_rank, _behind(sampler)))
        return bool(is_for_ranks or is_told)

    return list(filter(shards, samplers))


def fixed_part(program: Program, loader: Loader) -> Made | None:
    """A dataset, or a list of indices, that is made from the rank and the number of ranks."""
    given = [each for name in ("dataset", "sampler") for each in options(loader.argument(name))]
    for value in given if program.derive(_asks_for_ranks) else ():
        behind = _behind(value)
        if isinstance(value, Made) and any(map(is_rank, behind)) and any(map(counts_processes, behind)):
            return value
    return None


def _asks_for_ranks(program: Program) -> bool:
    """Also in a sampler's `__iter__`, which is not followed."""
    if not program.leaves_data_parallel:
        return False
    is_written = any(each.source.has_word("get_rank") for each in program.trace.modules.values())
    return is_written or any(map(is_rank, program.trace.named(*MAY_BE_RANKS)))


def _samplers_in(value: Value) -> list[Value]:
    held = value.slots.values() if type(value) is Object else inputs(value)
    return [each for one in held for each in options(one) if _is_sampler(each)]


def _is_sampler(value: Value) -> bool:
    is_own = type(value) is Object and value.cls is not None and value.cls.member("__iter__") is not None
    return is_own or library_name(value).endswith("Sampler")


def _behind(value: Value) -> set[Value]:
    return all_origins([value, *value.slots.values()], HIDES_RANK)


def _knows_the_rank(sampler: Object, cls: Class) -> bool:
    code = code_run(cls, "__iter__", "__next__")
    named = filter(None, (function.scope.slots.get(name) for function in code for name in names_read(function.node)))
    asks = any(each.name == "torch.distributed.get_rank" for each in calls_in(cls, "__iter__"))
    return asks or any(map(is_rank, _behind(sampler) | all_origins(named, HIDES_RANK)))
