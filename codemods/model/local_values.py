"""Figures that are sure to differ between ranks: computed from a shard, and never sent anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from codemods.index.objects import is_module
from codemods.index.trace import Exit
from codemods.index.values import Choice, Guard, Object, Op, Value, inputs, is_op, key_of, options, origins
from codemods.model.facts import Pass, module_calls, wrapper_call
from codemods.model.launch import rank_guards
from codemods.model.lone_changes import left_loop, skips_training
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
_PLAIN_LIBRARIES = ("sklearn.", "scipy.", "statistics.", "copy.", "collections.", "functools.", "tqdm.", "time.")


class LocalValues:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.ranks = program, program.trace, program.derive(Ranks)
        self.shards = {each.op: each for each in program.passes if self.ranks.is_sharded(each)}

    @cached_property
    def _sent(self) -> set[Value]:
        """Collectives work in place, so what is given to one stands for its result as well."""
        given = [each for op in self.ranks.collectives for each in (*op.args[:2], *op.kwargs.values())]
        found = origins(*given, stop=lambda each: isinstance(each, Op) and key_of(each) != "data")
        return {each for each in found if isinstance(each, (Op, Object))}

    def _may_be_shared(self, value: Value) -> bool:
        if value in self._sent or is_world_size(value):
            return True
        if not isinstance(value, Op) or value.name.startswith(_PLAIN_LIBRARIES) or wrapper_call(value.place):
            return False
        if value.name == "call" or value.name.startswith("."):
            return False  # what it is called on decides
        return value.name != "torch.load" and is_opaque(value)

    def source(self, value: Value) -> Pass | None:
        """The sharded pass over whose batches a model's results flow into `value`, with nothing shared beside them."""
        found: Pass | None = None
        seen, pending = {value}, [value]
        while pending:
            current = pending.pop()
            if self._may_be_shared(current):
                return None
            if isinstance(current, Op) and current.name == "output":
                found = found or self._feeding(current.args[1])
                if not self._sent.isdisjoint(origins(current.args[0], stop=self.shards.__contains__)):
                    return None
                continue
            is_structural = is_op(current, *_STRUCTURAL) or (isinstance(current, Op) and key_of(current) == "shape")
            if is_structural or current in self.shards or is_op(current, ".parameters"):
                continue
            behind = [*inputs(current), *(current.conditions if isinstance(current, Choice) else ())]
            pending += [each for each in behind if each not in seen]
            seen.update(behind)
        return found

    def _feeding(self, call: Value) -> Pass | None:
        given = list(inputs(call))[1:]
        found = origins(*given, stop=lambda each: each in self.shards or is_op(each, *_STRUCTURAL))
        return next((self.shards[each] for each in found if isinstance(each, Op) and each in self.shards), None)

    def short_means(self) -> Iterator[Op]:
        """Divisions of one shard's total by the length of the whole dataset."""
        for op in self.trace.named("/"):
            length = op.args[1]
            while isinstance(length, Op) and length.name == "builtins.float" and length.args:
                length = length.args[0]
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

    def plateau_steps(self) -> Iterator[Op]:
        for op in self.trace.named(".step"):
            metric = op.argument(1, "metrics")
            is_plateau = any(is_op(each, "torch.optim.lr_scheduler.ReduceLROnPlateau") for each in options(op.args[0]))
            if is_plateau and metric is not None and self.source(metric):
                yield op

    def partings(self) -> Iterator[tuple[Exit, Guard]]:
        """Jumps past a backward pass that one rank may take without the others."""
        for leaving in self.trace.exits:
            place, left = leaving.place, left_loop(leaving)
            if left is None or rank_guards(self.program, place) or not skips_training(self.program, leaving):
                continue
            tests = [g for g in place.guards if g.place.time > left.start and not g.early]
            if guard := next((each for each in tests if self.source(each.test)), None):
                yield leaving, guard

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
            if self.ranks.side(walk.op.place) == "first":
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
