"""Labels, samples and tables that a script makes for its own training, by a library's fit or from a model's results."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from codemods.index.gradients import is_layer
from codemods.index.libraries import is_third_party
from codemods.index.objects import is_module
from codemods.index.values import Choice, Object, Op, Value, fed_by, inputs, is_op, key_of, options, reached
from codemods.model.absent_seeds import AbsentSeeds
from codemods.model.data import Data
from codemods.model.facts import is_model_result, module_calls
from codemods.model.library_calls import calls_for_effect, makers
from codemods.model.parameters import weights_of
from codemods.model.program import Program
from codemods.model.state_changes import state_changes
from codemods.model.tensor_ops import short_name
from codemods.model.timeline import Timeline

_FITS = (".fit", ".fit_predict", ".fit_transform", ".fit_resample", ".partial_fit")
_NEVER_DRAW = ("sklearn.preprocessing.", "sklearn.metrics.", "sklearn.neighbors.", "sklearn.feature_extraction.")
# `argmax` is not among these: only a tie could make it differ, and then for one sample.
_CHOOSING = (
    *("<", "<=", ">", ">=", "lt", "le", "gt", "ge"),
    *("topk", "sort", "sorted", "argsort", "argpartition", "argmin"),
)
_SHARED = ("helper.chosen_by_rank_zero", "helper.result_on_rank_zero", "helper.from_rank_zero")


class SelfTraining:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.timeline = program, program.trace, program.derive(Timeline)
        self._batches = {each.op for each in program.passes}

    @cached_property
    def fits(self) -> list[Op]:
        """The library calls that may draw as they work. An estimator does so when it is fitted, not when it is made."""
        methods = [op for op in self.trace.named(*_FITS) if any(map(self._lacks_seed, makers(op)))]
        methods += self._splits()
        functions = [op for op in self.trace.where(_may_draw) if self._is_between_passes(op) and op in self._taken]
        given_results = fed_by(_is_of_a_model, functions, self._behind)
        found = [op for op in methods if not self.timeline.is_training(op) or op in self._taken]
        found += filter(given_results.__contains__, functions)
        return [op for op in found if op.result is None and not module_calls(op.place)]

    def _splits(self) -> list[Op]:
        """A splitter draws as each split is taken from it."""
        splitters = set(filter(self._lacks_seed, self.trace.named("sklearn.model_selection.*")))
        splits = {op for op in self.trace.named(".split") if splitters.intersection(makers(op))}
        return [op for op in self.trace.named("each") if splits.intersection(options(op.args[0]))] if splits else []

    def _lacks_seed(self, maker: Op) -> bool:
        seed = maker.kwargs.get("random_state")
        return _may_draw(maker.name) and (seed is None or self.program.derive(AbsentSeeds).may_lack(maker, seed))

    @cached_property
    def deciding_calls(self) -> list[Op]:
        """Calls of models, where a rounding error may change which samples train, or how clusters are numbered."""
        choosing = [each for each in self._taken if type(each) is Op and _chooses(each) and self._is_aside(each)]
        results = reached(choosing, lambda each: () if _call_behind(each) else self._deciding(each))
        calls = {call for each in results if (call := _call_behind(each)) and self._is_aside(call)}
        return sorted(calls, key=lambda op: op.time)

    @cached_property
    def sources(self) -> set[Value]:
        """All that those fits and calls work on."""
        fits = (op for op in self.fits if op in self._taken)
        return set(reached([*fits, *self.deciding_calls], self._behind))

    @cached_property
    def _taken(self) -> set[Value]:
        program, loaders = self.program, self.program.derive(Data).training_loaders
        data = [each for loader in loaders for given in inputs(loader.init) for each in options(given)]
        held = [part for each in data if type(each) is Object for part in each.contents()]
        changes = [each for each in program.derive(state_changes) if not each.sets_rate]
        effects = [op for receiver, ops in self._effects.items() if receiver in program.training_inputs for op in ops]
        others = reached([*effects, *(value for each in changes for value, _ in each.given)], self._behind)
        return {*program.training_inputs, *others, *reached([*data, *held], self._deciding)}

    def _behind(self, value: Value) -> Iterable[Value]:
        if value in self._batches or is_op(value, "output", *_SHARED) or value in self._chosen:
            return ()
        if type(value) is Op and (key_of(value) == "shape" or value.name == ".size") and _is_of_a_model(value.args[0]):
            return ()  # a probe for the width of a head
        return (*inputs(value), *self._effects.get(value, ()))

    def _deciding(self, value: Value) -> Iterable[Value]:
        tests = value.conditions if type(value) is Choice else self._filters.get(value, ())
        return (*self._behind(value), *tests)

    @cached_property
    def _effects(self) -> dict[Value, list[Op]]:
        """A library's object keeps something of what its methods are given."""
        found: dict[Value, list[Op]] = {}
        for op in {*self.program.derive(calls_for_effect), *self.trace.named(*_FITS)}:
            for maker in (each for each in makers(op) if is_third_party(each.name)):
                found.setdefault(maker, []).append(op)
        return found

    @cached_property
    def _filters(self) -> dict[Value, list[Value]]:
        found: dict[Value, list[Value]] = {}
        for each in self.trace.optional_items:
            found.setdefault(each.container, []).extend(guard.test for guard in each.guards)
        return found

    @cached_property
    def _chosen(self) -> set[Value | None]:
        """Rank 0 sends the indices of a subset whole."""
        return {op.argument(1, "indices") for op in self.trace.named("torch.utils.data.Subset")}

    def _is_aside(self, op: Op) -> bool:
        return not self.timeline.in_batch_loop(op.place) and op not in self.program.training_forwards

    def _is_between_passes(self, op: Op) -> bool:
        return self.timeline.in_training_loop(op.place) and self._is_aside(op)


def _may_draw(name: str) -> bool:
    return is_third_party(name) and not name.startswith(_NEVER_DRAW)


def _chooses(op: Op) -> bool:
    is_unseen = any(is_third_party(each.name) for each in (op, *makers(op)))
    return not module_calls(op.place) and (is_unseen or short_name(op) in _CHOOSING)


def _is_of_a_model(value: Value) -> bool:
    return _call_behind(value) is not None


def _call_behind(value: Value) -> Op | None:
    """The outermost call of a model that gave this result."""
    if type(value) is not Op:
        return None
    own = [value.args[1] if value.name == "output" else value] if is_model_result(value) else []
    call = next(iter((*module_calls(value.place), *own)), None)
    weights = weights_of(call.args[0]) if type(call) is Op else ()
    return call if type(call) is Op and any(is_layer(each) or not is_module(each) for each in weights) else None
