"""Loaders that seed for themselves: alike on all ranks where they must not, or apart where they must agree."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.index.values import Bound, Const, Function, Lib, Op, Value, may_be_on, options
from codemods.model.data import Data, dataset_origins
from codemods.model.dataset_state import loading_code
from codemods.model.facts import Loader
from codemods.model.launch import depends_on_rank
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.randomness import UNSEEDED, is_own_number, may_seed
from codemods.model.ranks import Ranks
from codemods.model.tensor_ops import CLOCKS, generator_of
from codemods.model.unfollowed import WrittenCall, calls_of, classes_of, code_run, functions_from, values_read

_WORKER_SEEDS = ("torch.initial_seed", "torch.utils.data.get_worker_info")


def workers_alike(program: Program) -> list[Op]:
    """The sharded training loaders whose workers start from one state on all ranks. Our own `shard` parts them."""
    walks = (each for each in program.training_passes if not each.through and program.derive(Ranks).is_sharded(each))
    loaders = (each for each in dict.fromkeys(walk.loader for walk in walks) if may_be_on(each.argument("num_workers")))
    return [each.init for each in loaders if _seeds_alike(program, each) and _may_augment(program, each)]


def fresh_seeds(program: Program) -> Iterator[WrittenCall]:
    """Seeds from the system or the clock, in code that each rank of a whole-batch loop runs for all the samples."""
    data, code = program.derive(Data), []
    for loader in data.training_loaders:
        given = ("collate_fn", "worker_init_fn") if data.is_iterable(loader) else ("collate_fn",)
        code += [function for name in given for each in options(loader.argument(name)) for function in _code_of(each)]
        if data.is_iterable(loader):
            code += [each for cls in classes_of(loader.argument("dataset")) for each in code_run(cls, "__iter__")]
            code += [each for functions in program.derive(loading_code) for each in functions]
    calls = list(calls_of(list(dict.fromkeys(code))))
    clocks = {each.node for each in calls if each.name in CLOCKS}
    for seed in (each for each in calls if each.name in UNSEEDED or may_seed(each.name)):
        given_nodes = [*seed.node.args, *(each.value for each in seed.node.keywords)]
        is_empty = all(type(each) is ast.Constant and each.value is None for each in given_nodes)
        if is_empty or not clocks.isdisjoint(ast.walk(seed.node)):
            yield seed


def _seeds_alike(program: Program, loader: Loader) -> bool:
    starts = [each for each in options(loader.argument("worker_init_fn")) if type(each) is not Const]
    if any(_is_common_generator(program, each) for each in options(loader.argument("generator"))):
        return all(_reads_nothing_of_its_own(each, _WORKER_SEEDS) for each in starts)
    return any(_seeds(each) and _reads_nothing_of_its_own(each, ()) for each in starts)


def _is_common_generator(program: Program, generator: Value) -> bool:
    """The workers' seeds are drawn from it. One that is never seeded has torch's fixed default."""
    if type(generator) is not Op or generator.name not in ("torch.Generator", ".manual_seed"):
        return False
    seeds = [op for op in program.trace.named(".manual_seed", ".seed") if generator in (op, *options(op.args[0]))]
    return all(len(op.args) > 1 and not is_own_number(op.args[1]) for op in seeds)


def _seeds(start: Value) -> bool:
    if type(start) is Lib:
        return may_seed(start.name)
    seeds = [each.node for each in calls_of(_code_of(start)) if may_seed(each.name)]
    return bool(seeds) and all(each.args or each.keywords for each in seeds)


def _reads_nothing_of_its_own(start: Value, common: tuple[str, ...]) -> bool:
    """Nothing of a library, which may be a clock, and nothing that holds the rank."""
    bound = [start.callee, *start.args, *start.kwargs.values()] if type(start) is Bound else [start]
    given = [*bound, *(value for each in _code_of(start) for value in values_read(each))]
    names = (each.name for each in given if type(each) is Lib)
    if not all(may_seed(name) or name.startswith(("torch.backends.", *common)) for name in names):
        return False
    return not any(depends_on_rank(part) for each in given for part in (each, *each.slots.values()))


def _code_of(start: Value) -> list[Function]:
    function = start.callee if type(start) is Bound else start
    return functions_from(function) if type(function) is Function else []


def _may_augment(program: Program, loader: Loader) -> bool:
    made = (each for each in dataset_origins(options(loader.argument("dataset"))) if type(each) is Op)
    calls = (call for code in program.derive(loading_code) for call in calls_of(code))
    is_library = any(each.name.startswith("torchvision.") or is_opaque(each) for each in made)
    return is_library or any(generator_of(each.name) for each in calls)
