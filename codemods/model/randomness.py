"""Where a program seeds its generators, and what it draws that all ranks must draw alike."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

from codemods.index.gradients import is_layer, is_parameter
from codemods.index.libraries import gives_unseen
from codemods.index.memory import NONE
from codemods.index.names import FUNCTIONAL_PARALLEL, LOADER, is_torch_module
from codemods.index.values import (
    Function,
    Guard,
    Object,
    Op,
    Place,
    Value,
    all_origins,
    inputs,
    is_op,
    may_be_on,
    members,
    operands,
    options,
    origins,
    reached,
)
from codemods.model.absent_seeds import AbsentSeeds
from codemods.model.data import Data, dataset_origins
from codemods.model.facts import Loader, Pass, library_name, module_calls, wrapper_call
from codemods.model.launch import all_ranks_meet, depends_on_rank, rank_guards
from codemods.model.modes import modes
from codemods.model.own_readings import is_own_reading, own_readings
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.self_training import SelfTraining
from codemods.model.shaping import GENERATORS, read_for_samples
from codemods.model.synchrony import Synchrony
from codemods.model.tensor_ops import RANDOM_INITS, generator_of, makes_estimator, random_library
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_from
from codemods.model.weight_changes import is_random, weight_changes
from codemods.model.wholes import is_in_place, wholes_of

ALL = frozenset({"torch", "numpy", "random"})
_RESTORES = {"torch": "torch.set_rng_state", "numpy": "numpy.random.set_state", "random": "random.setstate"}
_SEEDS = {
    **dict.fromkeys(("torch.manual_seed", "torch.random.manual_seed", "torch.seed"), frozenset({"torch"})),
    **dict.fromkeys(("torch.cuda.manual_seed", "torch.cuda.manual_seed_all"), frozenset[str]()),
    **dict.fromkeys(("transformers.set_seed", "pytorch_lightning.seed_everything"), ALL),
    **dict.fromkeys(_RESTORES.values(), frozenset[str]()),
    "numpy.random.seed": frozenset({"numpy"}),
    "random.seed": frozenset({"random"}),
}
_SEEDS_ALL = re.compile(r"(?!helper\.).*\.(seed_(everything|all)|(set|fix)_\w*seeds?|random_seed|set_determinism)$")
UNSEEDED = (
    *("random.Random", "numpy.random.RandomState", "numpy.random.default_rng"),
    *(f"numpy.random.{name}" for name in ("SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")),
)
_ANY_GENERATOR = (*GENERATORS, "torch.Generator")
_UNSEEDABLE = (
    *("builtins.hash", ".imap_unordered", "concurrent.futures.as_completed"),
    *("random.SystemRandom", "secrets.choice", "secrets.randbelow"),
)
_OWN_SEED = "torch.initial_seed"
_APPLY = ("builtins.filter", "numpy.vectorize", "numpy.apply_along_axis")  # a function that we may not have followed
_COPIES = ("copy.deepcopy", ".clone")
_PARTS_OF_DATA = ("item", "attr", "torch.utils.data.Subset", "torch.utils.data.ConcatDataset")
_SPECTRAL_NORMS = ("torch.nn.utils.spectral_norm", "torch.nn.utils.parametrizations.spectral_norm")
_ORDERINGS = ("shuffle", "permutation", "randperm", "choice", "sample", "random_split", "train_test_split")


def may_seed(name: str) -> bool:
    """A library that we do not know is never relied on to seed. Parting the ranks after it does no harm."""
    return name in _SEEDS or bool(_SEEDS_ALL.match(name) and gives_unseen(name))


def _may_draw(name: str) -> bool:
    return (
        is_torch_module(name)
        or name in ("torch.nn.Parameter", _OWN_SEED, *_COPIES, *_APPLY)
        or bool(generator_of(name))
    )


def _drawn_from(op: Op) -> str | None:
    if op.name not in _APPLY:
        return "torch" if op.name == _OWN_SEED else random_library(op)
    calls = (call for each in op.args if type(each) is Function for call in calls_from(each))
    return next(filter(None, (generator_of(call.name) for call in calls)), None)


def _unsure_around(place: Place) -> list[Place]:
    """After these, a seed inside them may not hold: a loop may have no round, and a `try` may fail."""
    blocks = (each for each in place.context.blocks if each.value is None or is_op(each.value, "torch.random.fork_rng"))
    return [*(each.place for each in blocks), *(each.place for each in place.loops)]


def _readings_in(seed: Op) -> set[Value]:
    return set(filter(is_own_reading, all_origins(inputs(seed), ends=("helper.from_rank_zero",))))


def is_own_number(seed: Value) -> bool:
    """Whether it comes from the rank, a clock or a generator."""
    drawn = (each for each in all_origins([seed]) if is_own_reading(each) or (type(each) is Op and _drawn_from(each)))
    return depends_on_rank(seed) or any(drawn)


def _first_values(weights: set[Value]) -> set[Value]:
    """What is made only to fill a parameter. A split that a layer takes its size from serves the data too."""
    found: set[Value] = set()
    for weight in (each for each in weights if type(each) is Op and each.name == "torch.nn.Parameter"):
        frame = weight.place.frame
        start, kept = (frame.start, frame.receiver.slots.values()) if frame.receiver else (weight.place.time, ())
        behind = origins(*weight.args, stop=lambda each, start=start: each.time < start)
        found.update(each for each in behind if each.time >= start and each not in kept)
    return found


def _may_be_noise(value: Value) -> bool:
    if type(value) is not Op:
        return False
    return "dropout" in value.name.lower() or bool(random_library(value)) or (value.is_called and is_opaque(value))


def _may_shuffle(loader: Loader) -> bool:
    return any(may_be_on(loader.argument(name)) for name in ("shuffle", "sampler", "batch_sampler"))


def _cut_from(dataset: Value) -> list[Value]:
    return members(dataset.args[:1], depth=1) if type(dataset) is Op and dataset.name in _PARTS_OF_DATA else []


class Randomness:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.timeline = program, program.trace, program.derive(Timeline)
        self.seeds, self._absent = self.trace.where(may_seed), program.derive(AbsentSeeds)

    @cached_property
    def draws(self) -> list[tuple[Op, str]]:
        """Draws from a global generator whose result no wrapper copies from rank 0, with that generator's library."""
        uses = self.program.derive(Synchrony).uses.values()
        late = (use for use in uses if use.is_hosted or use.is_trained_before or use.wrap.kind == FUNCTIONAL_PARALLEL)
        uncopied = {weight for use in late for weight in use.weights}
        uncopied.update(layer for use in uses for layer in use.added_later)
        uncopied.update(weight for use in uses if use.may_be_bare for weight in use.weights)
        uncopied.update(self._with_own_buffers())
        wrapped = {weight for use in uses for weight in use.weights} - uncopied
        initial = _first_values(wrapped)
        first_weight = min((weight.time for use in uses for weight in use.weights), default=0)
        last_wrap = max((wrap.value.time for wrap in self.program.wraps), default=0)
        found = []
        candidates = {*self.trace.where(_may_draw), *self.trace.named_or_given((), "requires_grad")}
        candidates.update(each for each in self.program.trained_weights if type(each) is Op)
        for op in sorted(candidates, key=lambda each: each.time):
            if op.place.dormant or op in wrapped or op in initial:
                continue
            is_weight = is_layer(op) or is_parameter(op) or (op in self.program.trained_weights and is_opaque(op))
            is_early_copy = op.name in _COPIES and first_weight < op.time < last_wrap
            library = "torch" if is_weight or is_early_copy else _drawn_from(op) or self._without_its_own(op)
            fills_weight = bool(library) and op.name[0] == "." and is_in_place(op.name)
            fills_weight = fills_weight and not wrapped.isdisjoint(wholes_of(op.args[0]))
            fills_weight = fills_weight or (op.name in RANDOM_INITS and op.argument(0, "tensor") in initial)
            if library and (is_early_copy or not fills_weight) and wrapper_call(op.place) is None:
                found.append((op, library))
        return found + [(op, "numpy") for op in self.program.derive(SelfTraining).fits]

    def _with_own_buffers(self) -> Iterator[Value]:
        """The layers that may start with random buffers, which their DDP does not copy."""
        normed = {each for op in self.trace.named(*_SPECTRAL_NORMS) for each in options(op.argument(0, "module"))}
        for use in self.program.derive(Synchrony).reduced:
            for each in use.weights if use.keeps_buffers_apart else ():
                if each in normed or (is_opaque(each) and not library_name(each).startswith("torchvision.")):
                    yield each

    def _without_its_own(self, op: Op) -> str | None:
        """The global generator that a call falls back on, if it may be given None for its own."""
        own = op.kwargs.get("generator") or op.kwargs.get("random_state")
        return generator_of(op.name) if own and self._absent.may_lack(op, own) else None

    @cached_property
    def setup_draws(self) -> list[tuple[Op, str]]:
        found = [
            (op, library)
            for op, library in self.draws
            if not self.timeline.in_training_loop(op.place) and not self._is_after_training(op)
        ]
        datasets = [
            each
            for loader in self.program.derive(Data).training_loaders
            for each in reached(options(loader.argument("dataset")), _cut_from)
        ]
        unseen = [
            each
            for each in datasets
            if type(each) is Op and is_opaque(each) and not each.name.startswith("torchvision.")
        ]
        unseen += [each.op for each in self.program.surveys if self._feeds_training(each) or self._prepares(each)]
        unseen += self._noisy_choosers
        for op in self.program.derive(weight_changes):
            is_between = not (self.timeline.in_training_loop(op.place) or self._is_after_training(op))
            unseen += [op] if not self.timeline.is_training(op) or (is_between and is_random(self.program, op)) else []
        return found + [(op, library) for op in unseen for library in ALL]

    def lone_draws(self, is_whole: bool) -> dict[Guard, Op]:
        """Tests of the rank that put rank 0's generators out of step while all must still draw alike."""
        program = self.program
        shared = [op.time for op, _ in self.setup_draws if not rank_guards(program, op.place)]
        end = max([*shared, *(loop.end for loop in self.timeline.training_loops if is_whole)], default=0)
        draws = (op for op, _ in self.draws if op.name not in _COPIES)
        looks = (each.op for each in program.passes if each.op not in program.training_inputs)
        early = (op for op in (*self.seeds, *draws, *looks) if op.time < end)
        return {guard: op for op in early for guard in rank_guards(program, op.place)[:1]}

    @cached_property
    def _behind_datasets(self) -> set[Value]:
        datasets = self.program.derive(Data).training_datasets
        direct = dataset_origins(datasets, last={each.op for each in self.program.passes})
        return direct | self.program.derive(SelfTraining).sources

    def _feeds_training(self, survey: Pass) -> bool:
        return survey.op in self.program.training_inputs or survey.op in self._behind_datasets

    def _prepares(self, survey: Pass) -> bool:
        """A look at the training data may leave its counts in place, where we do not see who reads them."""
        is_of_training_data = survey.loader in self.program.derive(Data).training_loaders
        return is_of_training_data and not self.timeline.is_training(survey.op)

    def _is_after_training(self, op: Op) -> bool:
        loops = self.timeline.training_loops
        return bool(loops) and op.time > loops[-1].end

    @cached_property
    def reorderings(self) -> list[Op]:
        """Data that is drawn anew between passes."""
        between = [op for op, _ in self.draws if self._is_between_passes(op) and not makes_estimator(op)]
        evaluating = {
            step.frame
            for op in self.program.forwards
            if op not in self.program.training_forwards
            for step in op.place.stack()
        }
        evaluating -= {step.frame for each in self.program.backwards for step in each.op.place.stack()}
        ordering = [op for op in between if op.name.rpartition(".")[2] in _ORDERINGS]
        found = [op for op in ordering if evaluating.isdisjoint(step.frame for step in op.place.stack())]
        shuffled = (each for each in self.program.surveys if _may_shuffle(each.loader) and self._feeds_training(each))
        making = (op for op in between if op in self._behind_datasets)
        others = (*(each.op for each in shuffled), *making, *self._noisy_choosers)
        return list(dict.fromkeys([*found, *filter(self._is_between_passes, others)]))

    @cached_property
    def _noisy_choosers(self) -> list[Op]:
        """Calls of a model that make or pick training data while its dropout may be on."""
        results = (op for op in self.trace.named("output") if op in self._behind_datasets)
        calls = {op.args[1] for op in results if any(map(_may_be_noise, all_origins(op.args[:1], ends=("each",))))}
        return [op for op in self.program.forwards if op in calls and True in modes(self.program, op)]

    def _is_between_passes(self, op: Op) -> bool:
        return self.timeline.in_training_loop(op.place) and not self.timeline.in_batch_loop(op.place)

    def is_unsteady(self, seed: Op) -> bool:
        """Whether a seed is taken from the clock, the system or the rank, and so differs between ranks."""
        given = next(iter(inputs(seed)), NONE)
        return self._absent.may_lack(seed, given) or depends_on_rank(given) or bool(_readings_in(seed))

    def is_seeded(self, library: str, before: int) -> bool:
        """Whether a sure seed holds then. A script may seed for a while, and put the old state back."""
        restored = max((op.time for op in self.trace.named(_RESTORES[library]) if op.time < before), default=0)
        own = (op for op in self._sure_seeds if library in _SEEDS.get(op.name, ()) and restored < op.time < before)
        return any(all(before <= self.trace.end_of(each) for each in _unsure_around(op.place)) for op in own)

    @cached_property
    def _sure_seeds(self) -> list[Op]:
        """Those that always run, and with one number on all ranks."""
        steady = (op for op in self.seeds if not op.place.guards and not self.is_unsteady(op))
        return [op for op in steady if not any(type(each) is Op and _drawn_from(each) for each in origins(*op.args))]

    @cached_property
    def own_generators(self) -> list[Op]:
        """Generators that the script makes for itself with no seed."""
        made = [op for op in self.trace.named(*UNSEEDED) if all_ranks_meet(self.program, op.place)]
        found = [op for op in made if self.is_unsteady(op) and not self.timeline.in_batch_loop(op.place)]
        return [op for op in found if op not in self._of_datasets or self._is_drawn_from(op)]

    @cached_property
    def readings(self) -> list[Op]:
        """Those of the clock or the process that rank 0 must make for all. A generator is sent whole."""
        seeding = {each for op in self.own_generators for each in _readings_in(op)}
        return [op for op in own_readings(self.program) if op not in seeding]

    @cached_property
    def _of_datasets(self) -> list[Op]:
        """The generators that the training datasets draw from as they load a sample by its index."""
        datasets = self.program.derive(Data).training_datasets if self.trace.named(*GENERATORS) else []
        indexed = (each for each in datasets if type(each) is Object and each.cls and not each.cls.member("__iter__"))
        return [op for each in indexed for op in read_for_samples(each) if type(op) is Op and op.name in GENERATORS]

    def _is_drawn_from(self, generator: Op) -> bool:
        return any(generator in operands(op) for op in self.trace.between(generator.time, self.trace.ops[-1].time))

    @cached_property
    def augmenting_alike(self) -> list[Op]:
        """Those of the datasets' generators that start from one state on all ranks."""
        return [op for op in self._of_datasets if not self.is_unsteady(op) or op in self.own_generators]

    @cached_property
    def draws_of_replicas(self) -> list[Op]:
        """From a generator of the script's own. DataParallel's replicas shared it, and so each drew other numbers."""
        trace, generators = self.trace, self.trace.named(*_ANY_GENERATOR)
        shared = {op for op in generators if wrapper_call(op.place) is None and not depends_on_rank(op)}
        calls = self.program.training_forwards if shared else ()
        inside = (op for call in calls for op in trace.between(call.time, trace.end_of(call.place)))
        return [op for op in inside if op.name != "call" and wrapper_call(op.place) and shared & {*operands(op)}]

    @cached_property
    def unseedable(self) -> list[Op]:
        """What set-up takes from the hash of a text, from the system, or from the order in which workers finish."""
        seeds = (op for op in self.trace.named(".seed", ".manual_seed") if is_op(op.args[0], *_ANY_GENERATOR))
        unsteady = (op for op in seeds if len(op.args) == 1 or not _readings_in(op) <= {*self.readings})
        found = [*self.trace.named(*_UNSEEDABLE), *unsteady]
        early = (op for op in found if op.time < self.program.backwards[0].op.time)
        hashed = (op for op in self.trace.named("builtins.hash") if self._may_train_on(op))
        outside = (op for op in early if not self.timeline.in_batch_loop(op.place) and not module_calls(op.place))
        return list(dict.fromkeys([*outside, *hashed]))

    def _may_train_on(self, op: Op) -> bool:
        return op in self.program.training_inputs or any(is_op(each.value, LOADER) for each in op.place.context.blocks)
