"""The loaders that feed training, and what a batch of theirs is like."""

from __future__ import annotations

import ast
import re
from collections.abc import Container
from functools import cache, cached_property

from codemods.index.libraries import is_third_party
from codemods.index.memory import NONE
from codemods.index.names import DISTRIBUTED_SAMPLER
from codemods.index.objects import is_module
from codemods.index.values import (
    Choice,
    Const,
    Object,
    Op,
    Value,
    all_origins,
    constant,
    inputs,
    is_op,
    is_wrapper,
    operands,
    options,
    origins,
    root_of,
)
from codemods.model.collating import Collating
from codemods.model.datasets import keeps_own_order
from codemods.model.facts import Loader, Pass
from codemods.model.foreign_batches import library_streams
from codemods.model.forks import Forks
from codemods.model.launch import rank_guards
from codemods.model.loader_changes import outgrows_copy
from codemods.model.own_shards import own_sharders
from codemods.model.powers import Powers
from codemods.model.program import Program
from codemods.model.samplers import tells_its_draws
from codemods.model.shares import ROUGH, Kind, Share
from codemods.model.threads import draws_in_thread

_HARMLESS_PACKAGES = ("undefined.", "yaml.", "PIL.", "cv2.", "scipy.", "sklearn.", "pandas.")
_MAY_WALK = (
    *("torch.optim.swa_utils.update_bn", "itertools.", "collections.", "copy.", "functools.reduce", ".__iter__"),
    *(f"builtins.{name}" for name in ("filter", "max", "min", "sum", "any", "all")),
)
_EVEN_BATCHES = ("torch.utils.data.BatchSampler",)
# CIFAR-100 does not count, nor does an option that a loss is then given.
_IGNORED_TARGET = re.compile(r"-(?<![A-Za-z]{4}-)\s?100\b(?!\.)|(\)|Smoother)\.ignore_index\b")


def dataset_origins(datasets: list[Value], last: Container[Value] = ()) -> set[Value]:
    """All that they are made from, and that their attributes are."""
    held = (each for dataset in datasets if type(dataset) is Object for each in dataset.contents())
    return all_origins([*datasets, *held], last=last)


class Data:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._collating: dict[Loader, Collating] = {}

    @cached_property
    def training_loaders(self) -> list[Loader]:
        return list(dict.fromkeys(each.loader for each in self.program.training_passes))

    @cached_property
    def _passes(self) -> dict[Op, list[Pass]]:
        found: dict[Op, list[Pass]] = {}
        for each in self.program.passes:
            found.setdefault(each.op, []).append(each)
        return found

    def batch_share(self, op: Op) -> Share | None:
        """The share of what a loader gives. Evaluation loaders stay whole."""
        if op not in self._passes:
            return None
        if self._passes[op][0] not in self.program.training_passes:
            return ROUGH
        is_ragged = self.is_uneven or any(self.collating(each.loader).pads for each in self._passes[op])
        return Share(Kind.ROWS, field=2, ragged=is_ragged)

    @cached_property
    def batch_sizes(self) -> set[Value]:
        """The values that were the global batch size, and still are."""
        return {each for size in self._global_sizes for each in (size, *options(size)) if type(each) is not Const}

    @cached_property
    def _global_sizes(self) -> list[Value]:
        program = self.program
        if program.is_distributed and not program.has_ddp_branch:
            return []
        loaders = (each for each in self.training_loaders if not self.is_per_rank(each))
        return [size for loader in loaders if (size := self.batch_maker(loader).argument(1, "batch_size"))]

    def batch_maker(self, loader: Loader) -> Op:
        """The call that takes the batch size as its second argument: the loader's, or a `BatchSampler`'s."""
        samplers = options(loader.argument("batch_sampler")) if self.program.has_ddp_branch else []
        return next((each for each in samplers if type(each) is Op and each.name in _EVEN_BATCHES), loader.init)

    @cached_property
    def batch_makers(self) -> list[Op]:
        return [self.batch_maker(each) for each in self.training_loaders]

    def is_per_rank(self, loader: Loader) -> bool:
        """Whether a program's DDP branch gives the loader one GPU's part of what DataParallel's batch was."""
        if not self.program.has_ddp_branch:
            return False
        powers, maker = self.program.derive(Powers), self.batch_maker(loader)
        if size := maker.argument(1, "batch_size"):
            forks = self.program.derive(Forks)
            old = forks.old_argument(maker, 1, "batch_size") or forks.old_argument(loader.init, 1, "batch_size")
            return powers.drift(size, maker.time, old) < 0
        batchers = options(loader.argument("batch_sampler"))
        return any(
            powers.drift(held, maker.time) < 0 for each in batchers for held in (*inputs(each), *each.slots.values())
        )

    def is_split(self, loader: Loader) -> bool:
        """Whether its sampler gives each rank other samples already."""
        return bool(self.distributed_samplers(loader) or own_sharders(self.program, loader))

    @cached_property
    def _literal_sizes(self) -> set[object]:
        return {size.value for size in map(constant, self._global_sizes) if size and size.value not in (None, 1)}

    def is_batch_size(self, value: Const) -> bool:
        return type(value.value) is int and value.value in self._literal_sizes

    @cached_property
    def is_uneven(self) -> bool:
        """Whether batches have sizes of their own, which need not divide between the ranks."""
        samplers = [each for loader in self.training_loaders for each in options(loader.argument("batch_sampler"))]
        return any(each is not NONE and not is_op(each, *_EVEN_BATCHES) for each in samplers)

    @cached_property
    def ignores_targets(self) -> bool:
        """Whether -100 is written anywhere, even in a dataset that we do not follow, or is asked of a loss."""
        return any(_IGNORED_TARGET.search(frame.source.text) for frame in self.program.trace.modules.values())

    def collating(self, loader: Loader) -> Collating:
        if loader not in self._collating:
            self._collating[loader] = Collating(self.program, loader)
        return self._collating[loader]

    def is_iterable(self, loader: Loader) -> bool:
        """Whether the loader takes its batches whole from its dataset, so that no sampler can shard them."""
        datasets = options(loader.argument("dataset"))
        iterable = any("IterableDataset" in each.kind for each in datasets if type(each) is Object)
        iterable = iterable or bool(library_streams(loader))
        given = loader.argument("batch_size") or loader.init.kwargs.get("**") or Const(1)
        may_be_none = type(given) is Choice and NONE in given.options
        is_single = may_be_none or getattr(constant(given), "value", 0) in (None, 1)
        is_single = is_single and loader.argument("batch_sampler") is None
        if iterable or is_single or keeps_own_order(loader) or self.collating(loader).mixes_elsewhere:
            return True
        is_unfit = outgrows_copy(self.program, loader) or draws_in_thread(self.program, loader)
        is_unfit = is_unfit or (not self.program.is_distributed and tells_its_draws(self.program, loader))
        return is_unfit and not self.is_split(loader)

    def has_other_uses(self, loader: Loader) -> bool:
        """Whether any loader that this one's call makes is used for more than training, or for nothing that we see."""
        program = self.program
        made = [each for each in program.loaders if each.init.node is loader.init.node]
        walks = [walk for walk in program.passes if walk.loader in made]
        is_lost = {*made} - {walk.loader for walk in walks} or any(each.value in self._handed_on for each in made)
        return bool(is_lost) or any(walk not in self.common_passes for walk in walks)

    @cached_property
    def training_datasets(self) -> list[Value]:
        return [each for loader in self.training_loaders for each in options(loader.argument("dataset"))]

    @cached_property
    def common_passes(self) -> list[Pass]:
        """The training passes, but for a look that rank 0 alone takes: `shard` needs all ranks to begin a pass."""
        program = self.program
        return [
            each
            for each in program.training_passes
            if each.op in program.training_inputs or not rank_guards(program, each.op.place)
        ]

    @cached_property
    def _handed_on(self) -> set[Value]:
        """All that is given to a library which may walk it, as `update_bn` or a metric does with a loader."""
        takers = self.program.trace.where(lambda name: name.startswith(_MAY_WALK) or _is_unseen(name))
        return {each for op in takers if op.result is None for each in operands(op, depth=1)}

    def distributed_samplers(self, loader: Loader) -> list[Op]:
        """The constructor calls of the `DistributedSampler`s, and subclasses, that the loader draws from."""
        given = [each for name in ("sampler", "batch_sampler") if (each := loader.argument(name))]
        found = []
        for each in origins(*given, ends=(DISTRIBUTED_SAMPLER, "call", "expected")):
            candidates = [each, *each.slots.values()] if type(each) is Object and each.cls else [each]
            inits = [getattr(candidate, "init", candidate) for candidate in candidates]
            found += [init for init in inits if type(init) is Op and init.name == DISTRIBUTED_SAMPLER]
        return found

    def unseen_code(self) -> list[str]:
        """The models, losses, datasets and wrappers of optimizers that come from code which we know nothing about."""
        path = [each for each in self.program.gradient_path if type(each) is Op]
        wrapped = [each for wrap in self.program.wraps for each in (*options(wrap.module), *self.program.hosts[wrap])]
        used = [*(op.args[0] for op in path if op.name == "call"), *wrapped, *self.training_datasets]
        used += self.program.optimizer_wrappers
        used += [op for op in path if _is_unseen(op.name) and any(is_op(each, "output") for each in op.args)]
        for op in (each for each in path if each.name != "call" and any(map(is_wrapper, operands(each)))):
            used += map(root_of, options(op.args[0])) if op.name[0] == "." else [op]  # it calls the wrapper for us
        names = {each.name for each in used if type(each) is Op and _is_unseen(each.name)}
        chosen = (each for each in wrapped if type(each) is Op and _is_chosen_at_run_time(each))
        names |= {ast.unparse(op.node.func) for op in chosen if isinstance(op.node, ast.Call)}
        trace = self.program.trace
        if any(each.alias.name == "*" and _is_unseen(each.name) for each in trace.imports):
            names |= {op.name.removeprefix("undefined.") for op in trace.named("undefined.*") if op.name.count(".") > 1}
        return sorted(names)


def _is_chosen_at_run_time(model: Op) -> bool:
    is_call_of_a_value = model.name == "call" or model.name.startswith(".")
    return is_call_of_a_value and model.result is None and not is_module(model.args[0])


@cache
def _is_unseen(name: str) -> bool:
    return is_third_party(name) and not name.startswith(_HARMLESS_PACKAGES)
