"""Figures that are sure to differ between ranks: computed from a shard, and never sent anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from codemods.index.memory import NONE
from codemods.index.objects import is_module
from codemods.index.values import Choice, Object, Op, Value, as_number, inputs, is_op, key_of, options, origins, reached
from codemods.model.facts import Pass, module_calls, wrapper_call
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.ranks import Ranks, is_world_size

# What these give is the same for every shard.
_STRUCTURAL = (
    "builtins.len",
    "builtins.isinstance",
    "builtins.hasattr",
    ".size",
    ".dim",
    ".keys",
    "is",
    "is not",
    "in",
)
_OF_ALL_SHARDS = ("shape", "ndim", "dtype")
_PLAIN_LIBRARIES = (
    *("sklearn.", "scipy.", "tqdm."),
    *("statistics.", "copy.", "collections.", "functools.", "time.", "random."),
)


class LocalValues:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.ranks = program, program.trace, program.derive(Ranks)
        self.shards = {each.op: each for each in program.passes if self.ranks.is_sharded(each)}

    @cached_property
    def _sending(self) -> list[Op]:
        return self.ranks.collectives

    @cached_property
    def _sent(self) -> set[Value]:
        """Collectives work in place, so what is given to one stands for its result as well."""
        given = [each for op in self._sending for each in (*op.args[:2], *op.kwargs.values())]
        found = origins(*given, stop=lambda each: isinstance(each, Op) and key_of(each) != "data")
        return {each for each in found if isinstance(each, (Op, Object))}

    def _may_be_shared(self, value: Value) -> bool:
        if value in self._sent or is_world_size(value) or value in self.ranks.exchanges:
            return True
        if not isinstance(value, Op) or value.name.startswith(_PLAIN_LIBRARIES) or wrapper_call(value.place):
            return False
        if value.name == "call" or value.name.startswith("."):
            return False  # what it is called on decides
        return value.name != "torch.load" and is_opaque(value)

    def source(self, value: Value) -> Pass | None:
        """The sharded pass over whose batches a model's results flow into `value`, with nothing shared beside them."""
        return self._source_among(self.unshared_origins(value))

    def _source_among(self, values: list[Value]) -> Pass | None:
        outputs = (each for each in values if type(each) is Op and each.name == "output")
        return next(filter(None, (self._feeding(each.args[1]) for each in outputs)), None)

    def unshared_origins(self, value: Value) -> list[Value]:
        """What flows into it, back to the models' results and the shards. Nothing, if any of that may be shared."""
        found = reached([value], self._behind)
        results = (each.args[0] for each in found if type(each) is Op and each.name == "output")
        is_sent = any(not self._sent.isdisjoint(origins(each, stop=self.shards.__contains__)) for each in results)
        return [] if is_sent or any(map(self._may_be_shared, found)) else found

    def _behind(self, value: Value) -> list[Value]:
        if is_op(value, "is", "is not"):
            choices = origins(*inputs(value), stop=lambda each: type(each) is not Choice)
            return [
                test for each in choices if type(each) is Choice and NONE in each.options for test in each.conditions
            ]
        is_structural = is_op(value, *_STRUCTURAL) or (isinstance(value, Op) and key_of(value) in _OF_ALL_SHARDS)
        if is_structural or value in self.shards or is_op(value, "output", "count", ".parameters"):
            return []
        return [*inputs(value), *(value.conditions if isinstance(value, Choice) else ())]

    def _feeding(self, call: Value) -> Pass | None:
        given = list(inputs(call))[1:]
        found = origins(*given, stop=lambda each: each in self.shards or is_op(each, *_STRUCTURAL))
        return next((self.shards[each] for each in found if isinstance(each, Op) and each in self.shards), None)

    def short_means(self) -> Iterator[Op]:
        """Divisions of one shard's total by the length of the whole dataset."""
        for op in self.trace.named("/"):
            length = as_number(op.args[1])
            if not isinstance(length, Op) or length.name != "builtins.len" or op in self.program.training_inputs:
                continue
            walk = self.source(op.args[0])
            if walk and options(length.args[0]) == options(walk.loader.argument("dataset")) and not self._is_mended(op):
                yield op

    def _is_mended(self, quotient: Op) -> bool:
        """Whether the share is added up over the ranks, or multiplied by their number, afterwards."""
        users = [*self.ranks.collectives, *self.trace.named("helper.*")]
        users += [op for op in self.trace.named("*") if any(is_world_size(o) for a in op.args for o in origins(a))]
        return quotient in origins(*(each for op in users if op.time > quotient.time for each in op.args))

    def _is_handed_on(self, op: Op) -> bool:
        """Whether this calls code that we cannot see, such as a library's metric that reduces by itself."""
        if op.name == "call" or op.name.startswith("."):
            return wrapper_call(op.place) is None and any(map(self._may_be_shared, options(op.args[0])))
        return self._may_be_shared(op)

    def sharded_evaluations(self) -> Iterator[tuple[Pass, bool]]:
        """Each with whether anything may bring the ranks' results together."""
        training = {each.loader for each in self.program.training_passes}
        talks = self.ranks.exchanges + self.trace.named("helper.sum_over_ranks", "helper.mean_*", "helper.gather_*")
        walks = [walk for walk in self.shards.values() if walk.loader not in training]
        calls = (op for op in (self.trace.named("call") if walks else ()) if not module_calls(op.place))
        evaluated = {self._feeding(op) for op in calls if op not in self.program.training_inputs and _runs_model(op)}
        for walk in (each for each in walks if each in evaluated):
            sides = {self.ranks.side(each.op.place) for each in walks if each.loader is walk.loader}
            if self.ranks.side(walk.op.place) == "first" and "others" not in sides:  # or it has the progress bar
                yield walk, False
                continue
            steps = [op.time for op in self.program.training_forwards if op.time > walk.op.time]
            later = self.trace.between(walk.op.time, min(steps, default=self.trace.ops[-1].time))
            loop = next(
                (
                    each
                    for each in self.trace.loops
                    if each.start < walk.op.time < each.end and each not in walk.op.place.loops
                ),
                None,
            )
            if loop is None or walk.op not in origins(*(op for op in later if op.time > loop.end)):
                continue  # no figure outlives its batch
            handed_on = [op for op in later if self._is_handed_on(op)]
            is_unseen = walk.op in origins(*handed_on)
            yield walk, is_unseen or any(op.time > walk.op.time for op in talks)


def _runs_model(call: Op) -> bool:
    return call.place.context.without_grad or any(map(is_module, options(call.args[0])))
