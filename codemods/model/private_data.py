"""Training data that each rank of a program which already uses DDP picks or orders its own way."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from codemods.index.memory import NONE
from codemods.index.values import (
    Const,
    Object,
    Op,
    Value,
    constant,
    inputs,
    is_op,
    is_wrapper,
    may_be_on,
    options,
    origins,
    reached,
)
from codemods.model.facts import Pass, is_statement
from codemods.model.launch import depends_on_rank
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_world_size, setting
from codemods.model.set_order import unsorted_texts
from codemods.model.shaping import GENERATORS, read_for_samples
from codemods.model.sharding import Sharding
from codemods.model.tensor_ops import random_library
from codemods.model.timeline import Timeline

SPLIT = "torch.utils.data.random_split"
_SELECTION = "sklearn.model_selection."
_SPLITS = (
    *(SPLIT, "random.sample", "numpy.random.choice", "sklearn.utils.resample", ".train_test_split"),
    *(
        _SELECTION + name
        for name in ("train_test_split", "ShuffleSplit", "StratifiedShuffleSplit", "GroupShuffleSplit")
    ),
)
_FOLDS = tuple(_SELECTION + name for name in ("KFold", "StratifiedKFold", "GroupKFold", "StratifiedGroupKFold"))
_ORDERINGS = (
    *("torch.randperm", "numpy.random.permutation", "numpy.random.shuffle", "random.shuffle"),
    *("sklearn.utils.shuffle", ".shuffle", ".permutation"),
)
_FRACTIONS = ("torch.rand", "numpy.random.rand", "numpy.random.random", "numpy.random.uniform", ".random", ".rand")
_COMPARISONS = ("<", "<=", ">", ">=")


class PrivateData:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.ranks = program, program.trace, program.derive(Ranks)
        self._walks = [walk for walk in program.training_passes if self.ranks.is_sharded(walk)]
        self._made_from: dict[Pass, set[Value]] = {}

    def splits(self) -> Iterator[tuple[Op, str]]:
        """Draws that pick other samples on each rank, and why they do."""
        for op, why in self._own_draws(*_SPLITS, *_FOLDS, *_ORDERINGS, *_FRACTIONS, ".sample", ".choice"):
            if any(_picks(op, data) for data in self._data_after(op)):
                yield op, why

    def shuffles(self) -> Iterator[tuple[Op, str]]:
        """Draws that keep all samples, in another order on each rank."""
        for op, why in self._own_draws(*_ORDERINGS, ".sample"):
            keeping = (data for data in self._data_after(op) if _traces_of(op, data) and not _picks(op, data))
            if any(not self._is_sorted_again(op, data) for data in keeping):
                yield op, why

    def set_orders(self) -> Iterator[Op]:
        """Walks of a set of texts, such as words or the names of classes, that the training data is made from."""
        for op, sets in unsorted_texts(self.program):
            if self.ranks.run(op.place) and any(not each.isdisjoint(sets) for each in self._data_after(op)):
                yield op

    def own_shards(self) -> Iterator[Op]:
        """`samples[rank::world_size]`, where a sampler goes on to shard that."""
        return (op for op in self._strides() if any(op in data for data in self._data_after(op)))

    def uneven_shards(self) -> Iterator[Op]:
        """The same with no sampler to pad it, where each rank walks its loader to the end."""
        strides = [op for op in self._strides() if op.args[1] is NONE]
        if not strides or self._joins():
            return
        left = {each.place.loops[-1] for each in self.trace.exits if type(each.node) is ast.Break and each.place.loops}
        for walk in (each for each in self.program.training_passes if each not in self._walks):
            if (loops := self.program.walks(walk)) and left.isdisjoint(loops):
                yield from (op for op in strides if op in self._behind(walk))

    def _joins(self) -> bool:
        """DDP's `join` lets a rank finish early."""
        joins = self.trace.named(".join", "torch.distributed.algorithms.*")
        return any(op.name != ".join" or any(map(is_wrapper, options(op.args[0]))) for op in joins)

    def _strides(self) -> list[Op]:
        cuts = (op for op in self.trace.named("slice") if len(op.args) == 3)
        return [op for op in cuts if is_world_size(op.args[2]) and depends_on_rank(op.args[0])]

    def _own_draws(self, *names: str) -> Iterator[tuple[Op, str]]:
        for op in self.trace.named(*names) if self._walks else ():
            is_on_all = self.ranks.run(op.place) and _is_drawing(op) and self.ranks.side(op.place) == "all"
            if is_on_all and (why := self._why_apart(op)):
                yield op, why

    def _why_apart(self, op: Op) -> str | None:
        given = _own_generator(op)
        if given is None:
            library = random_library(op)
            return library and self.program.derive(Sharding).why_apart(library, op.time)
        if any(given in options(each.args[0]) for each in self.trace.named(".seed", ".set_state", ".setstate")):
            return None
        if all(type(each) is Op and each.name in GENERATORS and not inputs(each) for each in options(given)):
            return "its generator has no seed"
        return "its seed depends on the rank" if all(map(depends_on_rank, options(given))) else None

    def _data_after(self, op: Op) -> Iterator[set[Value]]:
        """What each sharded training set is made from, if it is used after `op` with no exchange between them."""
        timeline = self.program.derive(Timeline)
        is_between_passes = timeline.in_training_loop(op.place) and not timeline.in_batch_loop(op.place)
        for walk in (each for each in self._walks if op.time < each.op.time or is_between_passes):
            used = walk.loader.init.time if op.time < walk.loader.init.time else walk.op.time
            if not any(op.time < each.time < used for each in self.ranks.collectives):
                if walk not in self._made_from:
                    self._made_from[walk] = self._behind(walk)
                yield self._made_from[walk]

    def _behind(self, walk: Pass) -> set[Value]:
        """With the lists that were walked, which their elements do not lead back to."""
        data = set(reached(options(walk.loader.argument("dataset")), _samples_from))
        walked = (each for loop in self.trace.loops if loop.start < walk.op.time for each in options(loop.over))
        return data | {each for each in walked if type(each) is Object and not data.isdisjoint(_made_items(each))}

    def _is_sorted_again(self, op: Op, data: set[Value]) -> bool:
        sorts = self.trace.named(".sort", "builtins.sorted", ".sort_values", ".sort_index", "numpy.sort")
        later = (each for each in sorts if each.time > op.time and (each in data or is_statement(each)))
        return any(_drawn(op) in origins(*each.args[:1]) for each in later)


def _samples_from(value: Value) -> Iterable[Value]:
    if type(value) is Object:
        return [*(read_for_samples(value) if value.cls else value.contents()), *options(value.init)]
    return () if is_op(value, "builtins.len") else inputs(value)


def _is_drawing(op: Op) -> bool:
    """Other classes have methods of these names too, and some calls draw only if they are told to."""
    if op.name in _FOLDS:
        return setting(op, "shuffle") is True
    if op.name.startswith(".") and not _is_generator(op.args[0]):
        is_of_a_table = op.name == ".sample" and not op.kwargs.keys().isdisjoint(("frac", "n"))
        return is_of_a_table or op.name in (".shuffle", ".train_test_split")
    return "shuffle" not in op.kwargs or may_be_on(op.kwargs["shuffle"])


def _is_generator(value: Value) -> bool:
    return all(is_op(each, *GENERATORS) for each in options(value))


def _own_generator(op: Op) -> Value | None:
    """Or the seed of one, if the draw is not from a global generator."""
    if op.name.startswith(".") and _is_generator(op.args[0]):
        return op.args[0]
    given = (op.kwargs.get(name) for name in ("generator", "random_state", "seed"))
    return next(filter(None, given), op.argument(2) if op.name == SPLIT else None)


def _drawn(op: Op) -> Value:
    """Its result, or what it shuffles in place."""
    return op.args[-1] if op.name.endswith(".shuffle") and op.args and is_statement(op) else op


def _made_items(sequence: Value) -> list[Value]:
    return [each for each in sequence.items if type(each) is not Const] if type(sequence) is Object else []


def _traces_of(op: Op, data: set[Value]) -> list[Value]:
    """What it drew, and the later copies and slices of a list that it shuffled."""
    drawn = _drawn(op)
    items = _made_items(drawn)
    return [each for each in data if each is drawn or (items and each.time > op.time and _made_items(each) == items)]


def _picks(op: Op, data: set[Value]) -> bool:
    traces = _traces_of(op, data)
    if not traces:
        return False
    items = [each for each in data if type(each) is Op and each.name == "item"]
    if op.name in _FRACTIONS:
        keys = [*(each.args[1] for each in items), *(_indices(each) for each in data)]
        tests = (each for each in origins(*filter(None, keys)) if type(each) is Op and each.name in _COMPARISONS)
        return any(op in each.args for each in tests)
    if op.name in _ORDERINGS or getattr(constant(op.kwargs.get("frac")), "value", None) == 1:
        cuts = [each.args[1] for each in items if each.args[0] in traces]
        cuts += [each.init for each in traces if type(each) is Object and each.init and each.time > op.time]
        return any(is_op(each, "slice") for each in cuts)
    return True


def _indices(value: Value) -> Value | None:
    return value.argument(1, "indices") if type(value) is Op and value.name == "torch.utils.data.Subset" else None
