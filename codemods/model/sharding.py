"""Whether the ranks of a program that already uses DDP get different samples and noise."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from functools import cached_property

from codemods.index.expectations import is_parsed_arguments
from codemods.index.libraries import is_third_party
from codemods.index.memory import NONE
from codemods.index.names import DEVICE_COUNT
from codemods.index.syntax import last_name
from codemods.index.values import Class, Const, Object, Op, Value, inputs, is_op, options, origins, reached
from codemods.model.facts import Loader, wrapper_call
from codemods.model.launch import depends_on_rank
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.randomness import Randomness
from codemods.model.ranks import Ranks, always_with, is_world_size, may_tell_ranks_apart, numbers_behind
from codemods.model.tensor_ops import GENERATORS, generator_of, random_library
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_in

_DATA = "torch.utils.data."
_DRAWING_SAMPLER = f"{_DATA}WeightedRandomSampler"
_WHOLE_SAMPLERS = (
    f"{_DATA}RandomSampler",
    f"{_DATA}SequentialSampler",
    f"{_DATA}SubsetRandomSampler",
    _DRAWING_SAMPLER,
)
_NOISE = ("torch.randn", "torch.randn_like", "torch.normal", ".normal_")
_SEEDS = {
    "torch": ("torch.manual_seed", "torch.random.manual_seed"),
    "numpy": ("numpy.random.seed",),
    "random": ("random.seed",),
}


class Sharding:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.ranks = program, program.trace, program.derive(Ranks)

    @cached_property
    def _seeds(self) -> list[Op]:
        """With whatever code that we cannot see may seed."""
        unseen = filter(is_opaque, self.trace.where(lambda name: "seed" in name, dormant=True))
        ours = self.trace.named("helper.share_random_state", dormant=True)
        return sorted({*self.program.derive(Randomness).seeds, *unseen, *ours}, key=lambda op: op.time)

    @cached_property
    def common_seed(self) -> Op | None:
        """The call that gives torch one seed on all ranks, if nothing sets them apart again."""
        if any(op.name.startswith("helper.") or not op.args or not _is_fixed(op.args[0]) for op in self._seeds):
            return None
        first = self.program.backwards[0].op.place
        sure = (op for op in self._seeds if op.name in _SEEDS["torch"] and always_with(op.place, first))
        return next(sure, None)

    @cached_property
    def _is_seeded_apart(self) -> bool:
        given = [each for op in self._seeds for each in op.args]
        return any(map(may_tell_ranks_apart, numbers_behind(*given)))

    @property
    def draws_apart(self) -> bool:
        """Whether the ranks are sure to draw different numbers."""
        return not self._seeds or all(any(map(depends_on_rank, op.args)) for op in self._seeds)

    def unsharded(self) -> Iterator[Loader]:
        """Training loaders with which every rank reads all the data."""
        passes = self.program.training_passes
        if any(each.through or self.ranks.is_sharded(each) for each in passes):
            return
        live = [each.loader for each in passes if not each.loader.init.place.dormant]
        if all(map(self._reads_everything, live)) and not self._takes_turns() and not self._cuts_by_rank():
            first = self.program.training_forwards[0].place
            yield from (each for each in dict.fromkeys(live) if always_with(each.init.place, first))

    def _takes_turns(self) -> bool:
        """Whether the loop itself picks batches or rows by the rank."""
        forwards = self.program.training_forwards
        given = [each for op in forwards for each in (*op.args[1:], *op.kwargs.values())]
        picks = [op.args[1] for op in origins(*given, ends=("each",)) if isinstance(op, Op) and op.name == "item"]
        picks += [guard.test for op in forwards for guard in op.place.guards if not guard.decided]
        picks += [each for op in self.trace.named("itertools.islice") for each in op.args[1:]]
        return any(map(depends_on_rank, picks))

    def _cuts_by_rank(self) -> bool:
        """Whether set-up slices or filters a list by the rank. What is made of its elements does not show that."""
        start = self.program.training_forwards[0].time
        tests = (guard.test for each in self.trace.optional_items for guard in each.guards)
        cuts = (each for each in (*self.trace.named("slice"), *tests) if each.time < start)
        return any(map(may_tell_ranks_apart, numbers_behind(*cuts)))

    def _reads_everything(self, loader: Loader) -> bool:
        samplers = [each for each in options(loader.argument("sampler")) if each is not NONE]
        if loader.argument("batch_sampler") not in (None, NONE) or "**" in loader.init.kwargs:
            return False
        if not all(is_op(each, *_WHOLE_SAMPLERS) for each in samplers):
            return False
        is_shuffled = bool(samplers) or loader.argument("shuffle") is not None
        if is_shuffled and self._is_seeded_apart:
            return False  # each rank draws its own batches, on purpose
        if any(is_op(each, _DRAWING_SAMPLER) for each in samplers) and self.common_seed is None:
            return False
        given = [each for name in ("dataset", "sampler", "generator") if (each := loader.argument(name))]
        behind = list(numbers_behind(*given))
        return not any(map(self._may_shard, behind))

    def _may_shard(self, value: Value) -> bool:
        if isinstance(value, Object) and value.cls is not None:
            words = (last_name(n) for cls in value.cls.lineage for n in ast.walk(cls.node))
            during = self.trace.between(value.time, self.trace.end_of(value.place))
            made_with = list(numbers_behind(*during, *reached([value], _held_or_loaded)))
            is_told = any(map(may_tell_ranks_apart, made_with)) or any("rank" in word for word in words)
            return is_told or is_opaque(value) or ("Iterable" in value.kind and _may_vary(value.cls, made_with))
        if type(value) is Op and value.name == "torch.load":
            return any(map(may_tell_ranks_apart, numbers_behind(*value.args[:1])))
        is_unseen = (
            is_opaque(value) and isinstance(value, Op) and value.name.startswith(("unknown", "missing.", "undefined."))
        )
        return is_unseen or may_tell_ranks_apart(value) or self._is_unseen_dataset(value)

    def _is_unseen_dataset(self, value: Value) -> bool:
        datasets = (each for loader in self.program.loaders for each in options(loader.argument("dataset")))
        return is_opaque(value) and not getattr(value, "name", "").startswith("torchvision.") and value in datasets

    def multiplied_batches(self) -> Iterator[Loader]:
        """Sharded loaders whose batch size is still multiplied by the machine's GPUs."""
        for walk in self.program.training_passes:
            size = walk.loader.argument("batch_size")
            factors = size.args if isinstance(size, Op) and size.name == "*" else ()
            is_divided = any(is_op(each, "/", "//") for each in origins(*factors))
            if any(map(_counts_gpus, factors)) and not is_divided and self.ranks.is_sharded(walk):
                yield walk.loader

    def why_apart(self, library: str, time: int) -> str | None:
        """Why the ranks' global generators of a library are sure to differ then."""
        others = {name for each, names in _SEEDS.items() if each != library for name in names}
        seeds = [each for each in self._seeds if each.time < time and each.name not in others]
        seeds = [each for each in seeds if not each.name.startswith("torch.cuda.") and not each.place.dormant]
        if not seeds:
            return "no seed is set before it"
        is_own = seeds[-1].name in _SEEDS[library] and any(map(depends_on_rank, seeds[-1].args))
        return f"the seed at {seeds[-1].place} depends on the rank" if is_own else None

    def noise(self) -> Op | None:
        """A draw in each step that goes into the loss."""
        timeline = self.program.derive(Timeline)
        drawn = (op for op in self.trace.named(*_NOISE) if random_library(op) and timeline.in_batch_loop(op.place))
        return next((op for op in drawn if op in self.program.training_inputs), None)

    def dropout(self) -> Op | None:
        calls = (op for op in self.trace.named("call", "torch.nn.functional.dropout*") if wrapper_call(op.place))
        return next(
            (op for op in calls if "ropout" in getattr(op.args[0] if op.name == "call" else op, "name", "")), None
        )

    def scaled_rates(self) -> Iterator[Op]:
        for optimizer in self.program.optimizers:
            rate = optimizer.init.argument(1, "lr")
            products = (
                each
                for each in origins(*options(rate), stop=is_world_size)
                if isinstance(each, Op) and each.name == "*"
            )
            yield from [op for op in products if any(map(is_world_size, op.args))][:1]


def _may_vary(stream: Class, made_with: list[Value]) -> bool:
    """Whether an iterable dataset may give each rank other samples, by chance or through code that we cannot see."""
    names = [call.name for call in calls_in(stream, "__iter__")]
    names += [each.name for each in made_with if type(each) is Op]
    holds_others = any(type(each) is Object and each.cls not in (None, stream) for each in made_with)
    is_unknown = stream.member("__iter__") is None or stream.member("__next__") is not None or holds_others
    return is_unknown or any(generator_of(name) or name in GENERATORS or is_third_party(name) for name in names)


def _held_or_loaded(value: Value) -> Iterable[Value]:
    """Into the datasets that one holds, and the paths of the files that they read."""
    return value.contents() if type(value) is Object else () if is_op(value, "call", "output") else inputs(value)


def _counts_gpus(value: Value) -> bool:
    if isinstance(value, Op) and value.name == "builtins.max":
        return any(map(_counts_gpus, value.args))
    return is_op(value, DEVICE_COUNT)


def _is_fixed(seed: Value) -> bool:
    """A constant or an option."""
    return all(
        isinstance(each, Const) or (isinstance(each, Op) and each.name == "attr" and is_parsed_arguments(each.args[0]))
        for each in options(seed)
    )
