"""What some ranks alone change in the optimizers and the models that all ranks train with."""

from __future__ import annotations

import ast
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from codemods.index.objects import is_module
from codemods.index.values import Frame, Object, Op, Place, Value, Write, all_origins, key_of, members, options, origins
from codemods.model.data import Data
from codemods.model.facts import module_calls
from codemods.model.parameters import parts_of, weights_of
from codemods.model.program import Program
from codemods.model.ranks import setting
from codemods.model.timeline import Timeline
from codemods.model.weight_changes import changes_of_weights, tensors_changed
from codemods.model.wholes import wholes_of

_REPLACING = (".load_state_dict", ".copy_", "setitem", ".requires_grad_", "torch.nn.utils.vector_to_parameters")
_READ_BY_TORCH = ("grad", "requires_grad", "training", "weight", "bias", "p", "eps", "momentum", "track_running_stats")


class LoneChange(NamedTuple):
    node: ast.AST
    place: Place
    what: str


class LoneState:
    """Changes under the tests that `parting` gives for a place. The caller asks which ranks pass them."""

    def __init__(self, program: Program, parting: Callable[[Place], object]) -> None:
        self.program, self.trace, self.timeline = program, program.trace, program.derive(Timeline)
        self._parting = parting

    def changes(self) -> Iterator[LoneChange]:
        """Not those that a later broadcast may pass on."""
        sent = self.trace.named("torch.distributed.broadcast*")
        weights = [op for op in sent if self._is_common(origins(*op.args[:1], ends=("call", "output")))]
        for what, found, broadcasts in (
            ("changes an optimizer or its schedule", self._of_optimizers(), sent),
            ("changes a model that all ranks use", self._of_models(), weights),
            ("changes the training data", self._of_data(), sent),
            ("leaves the model in evaluation mode", self._left_evaluating(), []),
        ):
            kept = (each for each in found if all(op.time < each.time for op in broadcasts))
            yield from (LoneChange(each.node or each.place.statement, each.place, what) for each in kept)

    def _is_lone(self, place: Place) -> bool:
        return bool(self._parting(place))

    def _ops(self, *names: str) -> list[Op]:
        return [op for op in self.trace.named(*names) if op.args and self._is_lone(op.place)]

    @cached_property
    def _writes(self) -> list[Write]:
        writes = self.trace.writes_between(0, self.timeline.training_loops[-1].end)
        return [each for each in writes if each.node and type(each.owner) is not Frame and self._is_lone(each.place)]

    @cached_property
    def _models(self) -> set[Value]:
        """With all their parts. An average of the weights that only rank 0 evaluates is none of them."""
        common = (each for each in self.program.backwards if not self._is_lone(each.op.place))
        used = all_origins([each.loss for each in common], last={each.op for each in self.program.passes})
        calls = (op for op in self.trace.named("call") if op in used and not module_calls(op.place))
        roots = {*(wrap.value for wrap in self.program.wraps), *(op.args[0] for op in calls)}
        stepped = (each for step in self.program.steps if not self._is_lone(step.op.place) for each in step.optimizers)
        return roots.union(*map(parts_of, roots), *(each.weights for each in stepped))

    def _is_common(self, values: Iterable[Value]) -> bool:
        return bool(self._common_parts(values))

    def _common_parts(self, values: Iterable[Value]) -> set[Value]:
        wholes = [whole for value in values for whole in wholes_of(value)]
        owners = (each for each in wholes if type(each) is Object and is_module(each))  # which may hold a common one
        return self._models.intersection([*wholes, *(each for owner in owners for each in weights_of(owner))])

    def _of_optimizers(self) -> Iterator[Op | Write]:
        optimizers = {each.value for each in self.program.optimizers if not self._models.isdisjoint(each.weights)}
        schedulers = self.trace.named("torch.optim.lr_scheduler.*")
        own = {op.result or op for op in schedulers if not optimizers.isdisjoint(options(op.argument(0)))}
        steering = optimizers | own
        calls = self._ops(".step", ".load_state_dict", ".add_param_group")
        yield from (op for op in calls if not steering.isdisjoint(members(op.args[:2], depth=0)))
        made = (each.init for each in self.program.optimizers if each.value in optimizers)
        yield from (op for op in made if self._is_lone(op.place))
        probes = {each.value for each in self.program.optimizers if each.weights} - optimizers
        for write in self._writes:
            wholes = wholes_of(write.owner)
            is_group = any(type(each) is Op and key_of(each) == "param_groups" for each in wholes)
            if is_group and probes.isdisjoint(wholes):
                yield write

    def _of_models(self) -> Iterator[Op | Write]:
        calls = self._ops(".load_state_dict", ".requires_grad_", "torch.nn.utils.clip_grad*", "torch.nn.init.*")
        found = [op for op in calls if self._is_common(op.args[:1]) and not self._is_copied(op, op.args[0])]
        in_place = (op for op in self.program.derive(changes_of_weights) if self._is_lone(op.place))
        found += [op for op in in_place if not module_calls(op.place) and self._is_common(tensors_changed(op))]
        settings = [each for each in self._writes if type(each.owner) is Op and each.key in _READ_BY_TORCH]
        settings = [each for each in settings if not module_calls(each.place) and self._is_common([each.owner])]
        settings = [each for each in settings if not self._is_copied(each, each.owner)]
        yield from (op for op in found if op.name not in _REPLACING)
        yield from self._not_put_back([op for op in found if op.name in _REPLACING])
        yield from self._not_put_back(settings)

    def _of_data(self) -> Iterator[Write]:
        """Between passes. Before them, rank 0 may be filling a cache that the others then read."""
        datasets = set(self.program.derive(Data).training_datasets)
        writes = (each for each in self._writes if each.owner in datasets)
        return (each for each in writes if self.timeline.in_training_loop(each.place))

    def _is_copied(self, change: Op | Write, target: Value) -> bool:
        """A wrapper starts by giving all ranks rank 0's weights, but not which of them are frozen."""
        later = (wrap for wrap in self.program.wraps if wrap.value.time > change.time)
        parts = {part for wrap in later for part in parts_of(wrap.module)}
        is_value = change.key in ("weight", "bias") if isinstance(change, Write) else change.name != ".requires_grad_"
        return is_value and not parts.isdisjoint(wholes_of(target))

    def _not_put_back(self, changes: Sequence[Op | Write]) -> Iterator[Op | Write]:
        """Of two changes to one thing with no training between them, the second is taken to undo the first."""
        steps, targets = [each.op.time for each in self.program.backwards], list(map(self._touched, changes))
        for each, target in zip(changes, targets, strict=True):
            others = (other for other, theirs in zip(changes, targets, strict=True) if target & theirs)
            apart = (other.time for other in others if other.place.time != each.place.time)
            if bisect(steps, each.time) not in (bisect(steps, time) for time in apart):
                yield each

    def _touched(self, change: Op | Write) -> set[Value]:
        targets = [change.owner] if isinstance(change, Write) else tensors_changed(change) or change.args[:1]
        return self._common_parts(targets)

    def _left_evaluating(self) -> Iterator[Op]:
        switches = [op for op in self.trace.named(".eval", ".train") if self._is_common(op.args[:1])]
        back = [op for op in switches if op.name == ".train" and setting(op, "mode", 1) is not False]
        if not back and not all(self._is_lone(op.place) for op in switches):
            return  # all ranks keep it so
        for op in (each for each in switches if each not in back and self._is_lone(each.place)):
            around = [loop for loop in op.place.loops if loop in self.program.backward_loops][-1:]
            is_undone = any(around[0] in each.place.loops if around else each.time > op.time for each in back)
            receivers = (each for run in self.trace.by_node[op.node] for each in options(run.argument(0)))
            is_sure = all(self._is_common([each]) for each in receivers)  # or it may be an average of the weights
            if not is_undone and (is_sure or self.program.leaves_data_parallel):
                yield op
