"""Which statements need autocast. apex patched torch for the whole process; autocast covers only its block."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from codemods.blocks import statements
from codemods.index.names import LOADER
from codemods.index.objects import is_module
from codemods.index.syntax import block_of, suspends
from codemods.index.values import (
    Context,
    Loop,
    Op,
    Place,
    Value,
    Within,
    all_origins,
    constant,
    inputs,
    is_op,
    key_of,
    members,
    operands,
    options,
    origins,
)
from codemods.model import amp_operations as kinds
from codemods.model.amp_gradients import SCALE_LOSS, Gradients
from codemods.model.amp_halves import NESTING, Halves, is_narrowed, may_give_half
from codemods.model.amp_setup import setups
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.source import Source

_MODULE_METHODS = re.compile(
    r"\.(train|eval|to|cuda|cpu|half|float|double|apply|zero_grad|no_sync|requires_grad_|share_memory|add_module"
    r"|(load_)?state_dict|(named_)?(parameters|buffers|modules|children)|register_\w+|(dis|en)able_allreduce)$"
)
_MARKS_A_MODULE = (".eval", ".parameters", ".named_parameters")
_OUTSIDE = (*SCALE_LOSS, ".backward", "torch.autograd.backward")
_NOT_BETWEEN = (
    ".zero_grad",
    ".parameters",
    ".named_parameters",
    ".load_state_dict",
    "torch.save",
    "torch.autograd.grad",
)
AUTOCASTS = ("torch.cuda.amp.autocast", "torch.amp.autocast", "torch.autocast")
_CASTS_OFF = ("apex.amp.disable_casts", "._disable_casts", LOADER)
_NO_GRAD = ("torch.no_grad", "torch.inference_mode", "torch.set_grad_enabled")
_SHORT = 4  # statements that may be enclosed along with the ones that need it


@dataclass(frozen=True)
class Region:
    source: Source
    statements: tuple[ast.stmt, ...]


@dataclass
class Regions:
    blocks: list[Region] = field(default_factory=list)
    stranded: list[Op] = field(default_factory=list)  # in a statement that cannot be enclosed
    half: Halves = field(default_factory=Halves)
    outer: list[Op] = field(default_factory=list)  # what runs outside any module, and has to do with one
    forwards: list[Op] = field(default_factory=list)
    training: set[Op] = field(default_factory=set)  # the forward passes that a loss depends on


def regions(program: Program) -> Regions:
    started = program.derive(setups)
    return RegionFinder(program, started[0].runs[0].time, program.trace.ops[-1].time).find() if started else Regions()


def autocast_at(place: Place) -> Within | None:
    """The block or decorator that may have CUDA autocast on at `place`."""
    for entry in reversed(place.context.entries):
        managers = options(entry.value) if isinstance(entry, Within) else []
        for manager in (each for each in managers if type(each) is Op and each.name in AUTOCASTS):
            is_cuda_only = manager.name.startswith("torch.cuda")
            enabled = constant(manager.argument(0 if is_cuda_only else 2, "enabled"))
            device = None if is_cuda_only else constant(manager.argument(0, "device_type"))
            if isinstance(entry, Within) and (device is None or device.value == "cuda"):
                return entry if enabled is None or enabled.value else None
    return None


def is_loss_layer(value: Value) -> bool:
    return type(value) is Op and value.name.startswith("torch.nn.") and value.name.endswith("Loss")


def is_probability_loss(op: Op) -> bool:
    """CUDA autocast refuses these."""
    kinds = [getattr(each, "name", "") for each in op.args[:1]] if op.name == "call" else []
    is_subclass = op.name == "call" and op.result is None and getattr(op.args[0], "kind", "") == "torch.nn.BCELoss"
    return is_subclass or "torch.nn.BCELoss" in kinds or op.name == "torch.nn.functional.binary_cross_entropy"


def probability_losses(program: Program) -> list[Op]:
    ops = program.trace.named("call", "torch.nn.functional.binary_cross_entropy", dormant=True)
    return list(filter(is_probability_loss, ops))


class RegionFinder:
    def __init__(self, program: Program, start: int, end: int, replaced: Within | None = None) -> None:
        """Looks between two times. `replaced` is an autocast block that the regions are to stand in for."""
        self._trace, self._gradients = program.trace, program.derive(Gradients)
        # A hook is followed where it is registered, and a model once. That stands for their later runs.
        hooks = zip(self._trace.named("hooked"), self._trace.named("replaces"), strict=False)
        self._in_hooks = {op for first, last in hooks for op in (first, *self._trace.between(first.time, last.time))}
        earlier = (op for op in self._trace.between(0, start) if op.place.context.module_calls or op in self._in_hooks)
        self._ops, self._replaced = [*earlier, *self._trace.between(start, end)], replaced
        self._order, self._found, self._start = self._gradients.order, Regions(), start
        self._path = all_origins(each.loss for each in self._gradients.backwards if each.loss)
        self._differentiated = {
            value
            for each in self._gradients.backwards
            for value in (program.path_of(each.loss) if each.loss else ())
            if value.time < each.time
        }
        self._models: set[Value] = {
            each
            for setup in program.derive(setups)
            for value in setup.values("models")
            for each in origins(value, stop=lambda v: type(v) is Op)
        }
        self._models.update(each for op in self._gradients.ops(*_MARKS_A_MODULE) for each in options(op.args[0]))
        outside = [op.time for op in self._gradients.ops(*_OUTSIDE)] + [step.time for step in self._gradients.steps]
        self._training_times = sorted(outside)
        outside += [run.time for setup in program.derive(setups) for run in setup.runs]
        self._outside = sorted(outside)
        self._not_between = [op.time for op in self._gradients.ops(*_NOT_BETWEEN)]
        self._settled: dict[Context, bool] = {}
        self._is_model = cache(self._may_be_model)
        self._batches = {each.op for each in program.passes}

    def find(self) -> Regions:
        needy = list(self.needy())
        self._split = self._too_wide(needy)
        holders: dict[Op, Place] = {}
        for op in needy:
            holder = next((each for each in self._order.running(op.time) if each.statement not in self._split), None)
            if holder is None:
                self._found.stranded.append(op)
            else:
                holders[op] = holder
        chosen = {place.statement for place in holders.values()}
        blocks: dict[int, tuple[Source, list[ast.stmt]]] = {}
        marked: set[ast.stmt] = set()
        for op, holder in holders.items():
            if not any(each.statement in chosen and each.time > holder.time for each in self._order.running(op.time)):
                marked.add(holder.statement)
                block = block_of(holder.source, holder.statement)
                blocks[id(block)] = holder.source, block
        for source, block in blocks.values():
            self._found.blocks += [Region(source, tuple(span)) for span in self._spans(source, block, marked)]
        return self._found

    def needy(self) -> Iterator[Op]:
        """The operations, outside any module, that apex would have cast."""
        found = self._found
        computed: set[Value] = set()
        for op in self._ops:
            given = operands(op, NESTING) if computed or found.half else ()
            gets_half, is_downstream = not found.half.isdisjoint(given), not computed.isdisjoint(given)
            is_forward = _may_call_a_model(op.name) and self._is_forward(op)
            if not (gets_half or is_downstream or is_forward or may_give_half(op.name)):
                continue
            found.half.note(op, given, is_forward)
            if op.time < self._start or op in self._in_hooks or self._is_settled(op.place.context):
                continue
            found.outer.append(op)
            if is_forward or is_downstream:
                computed.update([op, *members([op.result or op], NESTING)])
            if is_forward:
                found.forwards.append(op)
                found.training.update([op] if {op, op.result} & self._differentiated else [])
            is_loss = op.name == "call" and is_loss_layer(op.args[0])
            is_cast = (is_narrowed(op.name) and (is_downstream or gets_half or op in self._path)) or (
                gets_half and (is_loss or kinds.WIDENS.match(op.name) or found.half.may_calculate_unseen(op))
            )
            is_part_of_loss = is_downstream and op in self._differentiated and (is_loss or "." in op.name[1:])
            if (is_forward or is_cast or is_part_of_loss) and not is_probability_loss(op) and op.name not in SCALE_LOSS:
                yield op

    def _is_settled(self, context: Context) -> bool:
        """Whether code runs within a module's forward, or where the script has chosen the precision.

        A call that holds a backward pass is no forward.
        """
        if context not in self._settled:
            managers = [each.value for each in context.blocks if each is not self._replaced]
            functions = (each for each in managers if type(each) is Op and each.name == "autograd")
            self._settled[context] = not all(map(self._trains, (*context.module_calls, *functions))) or any(
                is_op(each, *_CASTS_OFF) or _is_settled_autocast(each) for each in managers
            )
        return self._settled[context]

    def _trains(self, call: Op) -> bool:
        if not self._order.spans(call.place, self._training_times):
            return False
        events = (*self._gradients.backwards, *self._gradients.steps)
        return any(call in each.place.context.module_calls or each.place.is_within(call) for each in events)

    def _may_be_model(self, value: Value) -> bool:
        return any(self._is_one_model(each) for each in options(value))

    def _is_one_model(self, value: Value) -> bool:
        if value in self._models or is_module(value):
            return not is_loss_layer(value)
        if type(value) is not Op or not (
            key_of(value) == "module" or value.name == "copy.deepcopy" or is_opaque(value)
        ):
            return False
        # Code that we cannot see, given a model, is taken to have built another around it.
        given = (
            each for argument in inputs(value) for each in options(argument) if getattr(each, "time", 0) < value.time
        )
        return value.name[0] != "." and value.name != "call" and any(map(self._is_one_model, given))

    def _is_forward(self, op: Op) -> bool:
        given = [*op.args[1:], *op.kwargs.values()]
        if op.name == "call":
            callee = op.args[0]
            if self._is_model(callee):
                return not self._trains(op)
            is_part = type(callee) is Op and callee.name in ("attr", "item", "each") and self._is_model(callee.args[0])
            is_unseen = op.result is None and not is_loss_layer(callee) and bool(given and op.place.loops)
            gets_half = any(each in self._found.half for value in given for each in options(value))
            return (is_part and bool(given)) or (is_unseen and (op in self._path or gets_half))
        if op.name[0] == ".":
            is_inference = bool(given) and op.place.context.without_grad
            return self._is_model(op.args[0]) and (
                is_inference or op in self._differentiated or not self._batches.isdisjoint(all_origins(given))
            )
        return op.name == "autograd"

    def _too_wide(self, needy: list[Op]) -> set[ast.stmt]:
        """The statements that must not be enclosed whole, although something in them needs autocast."""
        split: set[ast.stmt] = set()
        forwards, asked = set(self._found.forwards), set()
        for op in needy:
            running = self._order.running(op.time)
            limit = max(self._limits(op), default=0) if op in forwards else 0
            if (native := autocast_at(op.place)) and native is not self._replaced:
                limit = max(limit, native.place.time)  # it would switch off a block around it
            for place in running:
                node = place.statement
                is_for_loss = op in self._differentiated or op.result in self._differentiated
                is_loop = isinstance(node, ast.For | ast.While) and op in forwards
                is_aside = hasattr(node, "body") and (not is_for_loss or len(list(statements([node]))) > 2 * _SHORT)
                is_barred = place not in asked and self._is_barred(place)
                if is_barred or (place is not running[-1] and (place.time <= limit or is_loop or is_aside)):
                    split.add(node)
                asked.add(place)
        return split

    def _is_barred(self, place: Place) -> bool:
        return self._order.spans(place, self._outside) or _leaves_control(place.source, place.statement)

    def _limits(self, forward: Op) -> Iterator[int]:
        """When the loops over data and the `no_grad` blocks around a forward pass start.

        In older torch, a weight that is first cast under `no_grad` has no gradient until autocast ends.
        """
        for entry in forward.place.context.entries:
            if isinstance(entry, Within) and getattr(entry.value, "name", "") in _NO_GRAD:
                yield entry.place.time
            elif isinstance(entry, Loop) and entry.element:
                drawn = origins(entry.element, stop=lambda value: type(value) is Op)
                yield 0 if self._batches.isdisjoint(drawn) else entry.place.time

    def _spans(self, source: Source, block: list[ast.stmt], marked: set[ast.stmt]) -> Iterator[list[ast.stmt]]:
        span: list[ast.stmt] = []
        gap: list[ast.stmt] = []
        for statement in block:
            if statement in marked or (span and not gap and self._adds_to_loss(source, statement)):
                span, gap = [*span, *gap, statement], []
            elif (
                span
                and self._may_lie_between(source, statement)
                and sum(not self._adds_to_loss(source, each) for each in gap) < _SHORT
            ):
                gap.append(statement)
            elif span:
                yield span
                span, gap = [], []
        if span:
            yield span

    def _may_lie_between(self, source: Source, statement: ast.stmt) -> bool:
        runs = self._trace.runs.get(statement, [])
        is_barrier = any(self._order.spans(run, times) for run in runs for times in (self._outside, self._not_between))
        return not is_barrier and statement not in self._split and not _leaves_control(source, statement)

    def _adds_to_loss(self, source: Source, statement: ast.stmt) -> bool:
        if not isinstance(statement, ast.Assign | ast.AugAssign) or not self._may_lie_between(source, statement):
            return False
        runs = self._trace.runs.get(statement, [])
        ops = [op for run in runs for op in self._trace.between(run.time, self._trace.end_of(run))]
        return not self._differentiated.isdisjoint(ops) and not any(map(is_probability_loss, ops))


@cache
def _may_call_a_model(name: str) -> bool:
    return name in ("call", "autograd") or (name.startswith(".") and not _MODULE_METHODS.match(name))


def _is_settled_autocast(manager: Value | None) -> bool:
    """The script has chosen this block's precision itself, whatever its options."""
    if type(manager) is not Op or manager.name not in AUTOCASTS:
        return False
    enabled = manager.argument(0 if manager.name.startswith("torch.cuda") else 2, "enabled")
    return enabled is None or constant(enabled) is not None


def _leaves_control(source: Source, statement: ast.stmt) -> bool:
    """Autocast would stay on in whatever runs next, or would cover an import or a definition."""
    is_definition = isinstance(statement, (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef))
    return is_definition or suspends(source, statement)
