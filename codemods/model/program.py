"""One entry script and all that it runs."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from codemods.index.calls import is_optimizer_class
from codemods.index.expectations import counts_gpus, implied
from codemods.index.gradients import gradient_path, is_parameter
from codemods.index.modules import Project
from codemods.index.names import APEX_DDP, DDP, INIT_GROUP, LOADER, OUR_WRAPPERS
from codemods.index.syntax import argument_node, suspends
from codemods.index.trace import Trace
from codemods.index.values import (
    Guard,
    Loop,
    Made,
    Op,
    Value,
    all_origins,
    inputs,
    is_op,
    is_wrapper,
    members,
    operands,
    options,
    origins,
    reached,
)
from codemods.model.facts import Backward, Loader, Optimizer, Pass, Step, Wrap, wrapper_call
from codemods.model.parameters import added_later, is_opaque, parts_of, weights_listed, weights_of
from codemods.model.stores import Store, stores, with_stored
from codemods.options import Options
from codemods.source import Source

T = TypeVar("T")
SCALERS = ("torch.cuda.amp.GradScaler", "torch.amp.GradScaler", "torch.GradScaler")
_LISTING = ("builtins.list", "builtins.tuple", "builtins.sorted")
_SHARDING_HELPERS = ("helper.shard", "helper.WholeBatches")


@dataclass(eq=False)
class Program:
    """Lists are in running order, and leave out what is dormant unless they say otherwise."""

    trace: Trace
    options: Options
    runners: Mapping[ast.stmt, list[Program]]  # for the whole project
    project: Project
    programs: Sequence[Program]  # all those of the project, with this one

    def others_at(self, statement: ast.stmt) -> list[Program]:
        """The other programs that run this statement too."""
        return [other for other in self.runners.get(statement, ()) if other is not self]

    def is_shared(self, statement: ast.stmt) -> bool:
        return bool(self.others_at(statement))

    def must_work_alone(self, statement: ast.stmt) -> bool:
        """Whether a script that stays in one process, such as an evaluation, runs this statement too."""
        return any(not other.runs_on_ranks for other in self.others_at(statement))

    @property
    def others(self) -> list[Program]:
        return [each for each in self.programs if each is not self]

    @property
    def entry(self) -> Source:
        return self.trace.entry

    @cached_property
    def _derived(self) -> dict[object, Any]:
        return {}

    def derive(self, analysis: Callable[[Program], T]) -> T:
        """Run a further analysis once, however many rules ask for it."""
        if analysis not in self._derived:
            self._derived[analysis] = analysis(self)
        return self._derived[analysis]  # type: ignore[no-any-return]

    @cached_property
    def all_wraps(self) -> list[Wrap]:
        """Dormant ones too."""
        wrappers = (each for each in self.trace.objects if is_wrapper(each) and "module" in each.slots)
        return [Wrap(each, each.init, each.slots["module"]) for each in wrappers if each.init]

    @cached_property
    def wraps(self) -> list[Wrap]:
        return [wrap for wrap in self.all_wraps if not wrap.place.dormant]

    @cached_property
    def wrapped_parts(self) -> set[Value]:
        """The wrappers, and all that they hold."""
        return {part for wrap in self.wraps for part in (wrap.value, *parts_of(wrap.module))}

    @cached_property
    def data_parallel_wraps(self) -> list[Wrap]:
        """Dormant ones too, but not those kept for no process group, one GPU, no wrapper or other options."""
        wraps = (wrap for wrap in self.all_wraps if wrap.is_data_parallel)
        return [wrap for wrap in wraps if not any(map(self._is_fallback, wrap.place.guards))]

    def _is_fallback(self, guard: Guard) -> bool:
        if not guard.dormant or guard.as_before:
            return guard.dormant
        asked = ("torch.distributed.is_initialized", "builtins.isinstance", "builtins.hasattr")
        switches = {test for op in self.group_starts for g in op.place.guards for test in implied(g.test, g.taken)}
        tests = implied(guard.test, guard.taken)
        return any(is_op(each, *asked) or (each in switches and counts_gpus(each)) for each in tests)

    @cached_property
    def forwards(self) -> list[Op]:
        """Calls of wrappers. The wrapper is `args[0]`."""
        return [op for op in self.trace.named("call") if is_wrapper(op.args[0]) and wrapper_call(op.place) is None]

    def bare_calls(self, wrap: Wrap) -> list[Op]:
        """Calls of its model that go through no wrapper."""
        models = options(wrap.module)
        return [op for op in self.trace.named("call") if op.args[0] in models and wrapper_call(op.place) is None]

    @cached_property
    def forwards_of_copies(self) -> list[Op]:
        """A copy of DDP shares its buffers too."""
        copies = {op for op in self.trace.named("copy.deepcopy") if any(map(is_wrapper, options(op.argument(0))))}
        return [op for op in self.trace.named("call") if op.args[0] in copies] if copies else []

    @cached_property
    def hosts(self) -> dict[Wrap, set[Value]]:
        """For each wrap, the models that we cannot see into, and that were given it as a part."""
        found: dict[Wrap, set[Value]] = {wrap: set() for wrap in self.wraps}
        by_value: dict[Value | None, Wrap] = {wrap.value: wrap for wrap in self.wraps}
        for write in self.trace.writes if found else ():
            if write.new in by_value and write.node and type(write.owner) is Op:
                found[by_value[write.new]].add(write.owner)
        return found

    @cached_property
    def hidden_forwards(self) -> list[Op]:
        """Calls of those models."""
        hosts = {host for each in self.hosts.values() for host in each}
        return [op for op in self.trace.named("call") if op.args[0] in hosts] if hosts else []

    @cached_property
    def optimizers(self) -> list[Optimizer]:
        found = []
        stepped = {each for op in self.trace.named(".step", ".zero_grad") for each in options(_stepped_by(op))}
        candidates = [op for op in self.trace.named("torch.optim.*", "apex.*") if _is_optimizer(op.name)]
        unseen = [each for each in stepped if type(each) is Op and is_opaque(each) and each not in candidates]
        for op in sorted([*candidates, *unseen], key=lambda each: each.time):
            value = op.result or op
            listings = [*op.args, *op.kwargs.values()] if op in unseen else options(op.argument(0, "params"))
            listings = [*listings, *added_later(self.trace, value, listings)]
            if op not in unseen or self._lists_weights(listings):
                weights = {weight for listing in listings for weight in weights_listed(listing)}
                listed = frozenset(weights | self.thawed_tensors.intersection(members(listings, depth=3)))
                found.append(Optimizer(value, op, listed, listed))
        rest = [op for op in unseen if all(each.init is not op for each in found)]
        found += self._made_from_models(rest, has_others=bool(found))
        # Weights that no loss depends on mean that we lost track of what the optimizer holds.
        found = [
            replace(each, weights=frozenset()) if each.weights.isdisjoint(self.gradient_path) else each
            for each in found
        ]
        # What a library makes of an optimizer is a scheduler, or steps that optimizer.
        return [each for each in found if each.init not in unseen or not self._optimizers_in(inputs(each.init), found)]

    @cached_property
    def optimizer_calls(self) -> list[Op]:
        """What takes a rate or the like: all calls into `torch.optim`, and those that make a library's optimizer."""
        calls = {*self.trace.named("torch.optim.*"), *(each.init for each in self.optimizers)}
        return sorted(calls, key=lambda op: op.time)

    def _lists_weights(self, given: list[Value]) -> bool:
        single = (each for each in members(given, depth=3) if is_parameter(each) or each in self.thawed_tensors)
        return any(single) or any(is_op(each, ".parameters", ".named_parameters") for each in origins(*given))

    def _made_from_models(self, stepped: list[Op], has_others: bool) -> Iterator[Optimizer]:
        """As by timm's `create_optimizer(args, model)`. Beside another, a pruner or an average is no optimizer."""
        models = self.wrapped_parts if stepped else set()
        zeroed = {each for op in self.trace.named(".zero_grad") for each in options(op.args[0])}
        for op in sorted(stepped, key=lambda each: each.time):
            given = models.intersection(operands(op, depth=1)) if op not in models and not op.is_called else ()
            if given and (op in zeroed or not has_others):
                weights = frozenset().union(*map(weights_of, given))
                yield Optimizer(op, op, weights, weights)

    @cached_property
    def thawed_tensors(self) -> set[Value]:
        """Any tensor is a weight once it requires a gradient and an optimizer holds it."""
        owners = [op.args[0] for op in self.trace.named(".requires_grad_")]
        owners += [write.owner for write in self.trace.writes_to("requires_grad")]
        return {each for owner in owners for each in options(owner) if type(each) is Op and each.name != "each"}

    def optimizers_of(self, value: Value | None) -> tuple[Optimizer, ...]:
        """The optimizers that `value` is, or that apex's `FP16_Optimizer` or a library's `Lookahead` wraps in it."""
        inner = (each for op in options(value) if op in self.optimizer_wrappers for each in inputs(op))
        return self._optimizers_in([*options(value), *inner], self.optimizers)

    @cached_property
    def optimizer_wrappers(self) -> list[Op]:
        """What a library makes of an optimizer, and the script zeroes. A scheduler has no `zero_grad`."""
        zeroed = dict.fromkeys(each for op in self.trace.named(".zero_grad") for each in options(op.args[0]))
        made = (op for op in zeroed if type(op) is Op and is_opaque(op) and not op.name.startswith("apex."))
        return [op for op in made if self._optimizers_in(inputs(op), self.optimizers)]

    def _optimizers_in(self, values: Iterable[Value], known: list[Optimizer]) -> tuple[Optimizer, ...]:
        held = reached((option for value in values for option in options(value)), _wrapped_by_apex)
        return tuple(optimizer for each in held for optimizer in known if optimizer.value is each)

    @cached_property
    def steps(self) -> list[Step]:
        found = []
        for op in self.trace.named(".step"):
            function = op.node.func if isinstance(op.node, ast.Call) else None
            if _is_of_a_scaler(op):
                stepped = self.optimizers_of(_stepped_by(op))
                found.append(Step(op, stepped, argument_node(op.node, 0, "optimizer"), op.args[0]))
            elif stepped := self.optimizers_of(op.args[0]):
                found.append(Step(op, stepped, function.value if isinstance(function, ast.Attribute) else None, None))
        return found

    @cached_property
    def backwards(self) -> list[Backward]:
        found = []
        for op in self.trace.named(".backward", "torch.autograd.backward"):
            loss = op.argument(0, "tensors")
            if (
                op.name == ".backward"
                and op.args[1:]
                and any(getattr(each, "name", "").endswith("FP16_Optimizer") for each in options(op.args[0]))
            ):
                loss = op.args[1]  # FP16_Optimizer.backward(loss)
            scaled_by = (
                loss if type(loss) is Op and loss.name in ("apex.amp.scale_loss", ".scale_loss", ".scale") else None
            )
            if scaled_by is not None:
                loss = scaled_by.argument(int(scaled_by.name.startswith(".")), "loss")
            if loss is not None:
                found.append(Backward(op, loss, scaled_by, self.path_of(loss)))
        return found

    @cached_property
    def stores(self) -> list[Store]:
        return stores(self.trace)

    @cached_property
    def _paths(self) -> dict[Value, frozenset[Value]]:
        return {}

    def path_of(self, loss: Value) -> frozenset[Value]:
        """Every value that a backward pass from a loss may go through."""
        if loss not in self._paths:
            self._paths[loss] = frozenset(with_stored(self.stores, [loss], lambda each: gradient_path(*each)))
        return self._paths[loss]

    @cached_property
    def gradient_path(self) -> frozenset[Value]:
        return frozenset().union(*(backward.path for backward in self.backwards))

    @cached_property
    def trained_weights(self) -> frozenset[Value]:
        return frozenset().union(*(optimizer.weights for step in self.steps for optimizer in step.optimizers))

    @cached_property
    def training_forwards(self) -> list[Op]:
        """The calls of wrappers that a backward pass goes through."""
        return [op for op in self.forwards if any(op in backward.forwards for backward in self.backwards)]

    @cached_property
    def loaders(self) -> list[Loader]:
        return [Loader(op.result or op, op) for op in self.trace.named(LOADER, dormant=True)]

    @cached_property
    def passes(self) -> list[Pass]:
        by_value = {loader.value: loader for loader in self.loaders}
        found = []
        for op in self.trace.named("each"):
            for each in options(op.args[0]):
                through = each.name if type(each) is Op and each.name in _SHARDING_HELPERS else ""
                for value in options(each.args[0]) if type(each) is Op and through else [each]:
                    if value in by_value:
                        found.append(Pass(op, by_value[value], through))
        return found

    @cached_property
    def training_inputs(self) -> set[Value]:
        """Everything that a training loss is computed from, back to the batches."""
        batches = {each.op for each in self.passes}
        losses = [backward.loss for backward in self.backwards]
        return with_stored(self.stores, losses, lambda each: all_origins(each, last=batches))

    @cached_property
    def training_passes(self) -> list[Pass]:
        """With them, a look at one batch of the same loaders, such as `next(iter(loader))`."""
        feeding = [each for each in self.passes if each.op in self.training_inputs and not self._is_survey(each)]
        loaders = {each.loader for each in feeding}
        return [each for each in self.passes if each in feeding or (each.loader in loaders and self._is_look(each))]

    @cached_property
    def surveys(self) -> list[Pass]:
        """The passes that do not train."""
        return [each for each in self.passes if each not in self.training_passes]

    def _is_look(self, each: Pass) -> bool:
        """As opposed to a walk to the end, by a loop, a `*` or a call such as `list`."""
        if self.walks(each) or type(each.op.place.source.parents.get(each.op.node)) is ast.Starred:
            return False
        listed = (op.result for op in self.trace.named(*_LISTING) if op.result and op.time > each.op.place.time)
        return each.op not in origins(*listed, stop=lambda value: type(value) is Op)

    @cached_property
    def backward_loops(self) -> list[Loop]:
        """Every loop around a backward pass."""
        return list(dict.fromkeys(loop for each in self.backwards for loop in each.op.place.loops))

    def walks(self, each: Pass) -> list[Loop]:
        """The loops that take their batches from this pass."""
        return [loop for loop, drawn in self._drawn.items() if each.op in drawn]

    def is_walked_again(self, each: Pass) -> bool:
        """Whether a loop that the pass was made outside of walks it in each round, as one can a progress bar."""
        return any({*loop.place.loops} - {*each.op.place.loops} for loop in self.walks(each))

    @cached_property
    def _drawn(self) -> dict[Loop, set[Value]]:
        first = min(each.op.time for each in self.passes)
        later = (loop for loop in self.trace.loops if loop.end > first)
        return {loop: set(origins(*options(loop.element), stop=lambda value: type(value) is Op)) for loop in later}

    def _is_survey(self, each: Pass) -> bool:
        """Whether a loop walks the loader to its end without training, say to count its classes."""
        walking = self.walks(each)
        yields = (suspends(loop.place.source, loop.node) for loop in walking)
        return bool(walking) and set(walking).isdisjoint(self.backward_loops) and not any(yields)

    @property
    def lockstep(self) -> list[Op]:
        """What every rank must do together: forward and backward passes, and the walks over training data."""
        return [*self.forwards, *(each.op for each in self.backwards), *(each.op for each in self.training_passes)]

    @cached_property
    def group_starts(self) -> list[Op]:
        starts = self.trace.named(INIT_GROUP, "helper.init_distributed")
        # Ours may stand in a shared file, for the sake of another program.
        return [op for op in starts if op.name == INIT_GROUP or any(each.place.source is self.entry for each in starts)]

    @property
    def trains(self) -> bool:
        return bool(self.backwards and self.steps)

    @cached_property
    def leaves_data_parallel(self) -> bool:
        """Whether this is a training program that used DataParallel, and so must now train the same under DDP."""
        if not self.trains or not self.data_parallel_wraps:
            return False
        # A demo that optimises an image against a wrapped model has no batch to split, and no model to keep in step.
        wrapped = {weight for wrap in self.data_parallel_wraps for weight in weights_of(wrap.module)}
        return bool(self.training_passes) or not self.trained_weights or not wrapped.isdisjoint(self.trained_weights)

    @cached_property
    def is_distributed(self) -> bool:
        """Whether it already runs one process for each GPU."""
        return bool(self.group_starts) or any(wrap.kind in (DDP, APEX_DDP, *OUR_WRAPPERS) for wrap in self.wraps)

    @cached_property
    def is_resumed(self) -> bool:
        """Whether we have migrated all but a wrap before, as `--partial` does."""
        return self.leaves_data_parallel and any(op.name == "helper.init_distributed" for op in self.group_starts)

    @property
    def has_ddp_branch(self) -> bool:
        """Whether DDP code of its own takes over from DataParallel. Nothing says that the two ever trained alike."""
        return self.leaves_data_parallel and self.is_distributed and not self.is_resumed

    @property
    def runs_on_ranks(self) -> bool:
        return self.leaves_data_parallel or self.is_distributed

    def is_within(self, value: Made, outer: Made) -> bool:
        """Whether `value` is made while the statement that makes `outer` is running."""
        return outer.place.time <= value.time <= self.trace.end_of(outer.place)


def _wrapped_by_apex(value: Value) -> list[Value]:
    if type(value) is not Op or not value.name.startswith("apex.") or _is_optimizer(value.name):
        return []
    return [option for each in (*value.args[:1], *value.kwargs.values()) for option in options(each)]


def _is_optimizer(name: str) -> bool:
    is_contrib = name.startswith("apex.contrib.optimizers.") and "FP16" not in name
    return (is_optimizer_class(name) and "FP16" not in name) or is_contrib


def _is_of_a_scaler(call: Op) -> bool:
    return any(is_op(each, *SCALERS) for each in options(call.args[0]))


def _stepped_by(call: Op) -> Value | None:
    return call.argument(1, "optimizer") if _is_of_a_scaler(call) else call.args[0]
