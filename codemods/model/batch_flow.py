"""Follows the batch through a program: the share of every value, given the fixes chosen so far."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

from codemods.index.gradients import is_layer
from codemods.index.objects import is_loader
from codemods.index.syntax import changed_in_place, enclosing
from codemods.index.values import (
    Choice,
    Const,
    Made,
    Object,
    Op,
    Place,
    Value,
    constant,
    inputs,
    is_op,
    members,
    operands,
    options,
    root_of,
)
from codemods.model import tensor_ops as table
from codemods.model.custom_backward import is_nonlinear, learns, measures
from codemods.model.data import Data
from codemods.model.escapes import Escapes
from codemods.model.facts import has_own_backward, is_statement, wrapper_call
from codemods.model.fields import Fields
from codemods.model.file_calls import PROBES
from codemods.model.file_races import FileRaces
from codemods.model.fixed_point import FixedPoint
from codemods.model.hidden_inputs import hidden_inputs
from codemods.model.known_tensors import is_known_tensor
from codemods.model.modes import rests
from codemods.model.mutations import mutations
from codemods.model.named_fields import NamedFields
from codemods.model.outputs import ends_in_layer, is_column, is_flat, is_masked, is_reduced, is_tensor
from codemods.model.own_gradients import weight_gradients
from codemods.model.parameters import may_have_batchnorm, parts_of
from codemods.model.polling import polls
from codemods.model.program import Program
from codemods.model.shares import (
    ROUGH,
    SAME,
    WEIGHING,
    ZERO,
    Fix,
    Kind,
    Problem,
    Share,
    any_local,
    earliest,
    first_problem,
    operand_node,
    plain_share,
    rows_like,
    same_as,
)
from codemods.model.surveys import kept_for_each_batch
from codemods.model.timeline import Timeline
from codemods.model.transfer.operation import Operation
from codemods.model.waking import woken
from codemods.model.wholes import is_in_place

_IF_ANY = ("widened", "column", "positions", "scaled", "optional")
_BEFORE = {Fix.SUM: (Kind.SUM, Kind.SIZE), Fix.MEAN: (Kind.MEAN,), Fix.SIZE: (Kind.SIZE,), Fix.TIMES: (Kind.SUM,)}


@dataclass(frozen=True)
class Reduction:
    """`only_if` is code that tells the runs that need it from the others, or ''."""

    fix: Fix
    node: ast.expr
    place: Place
    only_if: str = ""


@dataclass(frozen=True)
class Gathering:
    """Between two times, `values` stand for the whole batch.

    Either the `arguments` of one call are gathered, or the variables `names` after the statement at `place`.
    """

    place: Place
    start: int
    end: int
    values: frozenset[Value]
    escapes: Escapes
    node: ast.AST
    arguments: tuple[ast.expr, ...] = ()
    names: tuple[str, ...] = ()
    stacks: tuple[int, ...] = ()  # for each argument or name, how many batches it holds one after another, or 0

    def is_whole(self, user: Made, value: Value) -> bool:
        return value in self.values and (self.start < user.time <= self.end or user in self.escapes.keepers)

    def is_in_doubt(self, user: Made, value: Value) -> bool:
        """Whether `user` may get the whole batch as well as a rank's part of it."""
        is_next_round = type(user) is Choice and user.time < value.time
        is_later = value in self.escapes.lasting and (user.time > self.end or is_next_round)
        return is_later or (value in self.values and user in self.escapes.mixed)


def _added_up(program: Program) -> set[Value]:
    """The figures that a program's own DDP branch reduces, in place."""
    name = "torch.distributed.all_reduce"
    sent = program.trace.named(name) if program.has_ddp_branch else woken(program, name)
    return {each for op in sent for each in options(op.argument(0, "tensor")) if each not in program.training_inputs}


class BatchFlow(FixedPoint[Share]):
    def __init__(self, program: Program, reductions: Collection[Reduction], gatherings: list[Gathering]) -> None:
        super().__init__(ZERO)
        self.program, self.gatherings = program, gatherings
        self.fixes: dict[ast.AST, Fix] = {each.node: each.fix for each in reductions}
        self._around_fixes = {node for each in reductions for node in enclosing(each.place.source, each.node)}
        self.needed_at: dict[ast.AST, dict[Made, bool]] = {}  # for each use of a fix, whether it does any work
        self.spoilt: set[ast.AST] = set()  # the fixes that would also get a rank's own value, which must stay so
        self.data, self.timeline, self.fields = program.derive(Data), program.derive(Timeline), program.derive(Fields)
        self.uneven = self.data.is_uneven
        self._training = set(program.training_forwards)
        self._mutations = program.derive(mutations)
        self._named = program.derive(NamedFields)
        self._polls = program.derive(polls)
        self._added_up = program.derive(_added_up)
        self._kept = program.derive(kept_for_each_batch)
        self._start = self.timeline.training_loops[0].start if self.timeline.training_loops else 0
        self._unpacking: set[Value] = set()
        self.doubts: set[Problem] = set()

    def seen_from(self, user: Made, value: Value, node: ast.AST | None = None) -> Share:
        """The share of `value` where `user` reads it, at `node`."""
        share = self._gathered(user, value) if self.gatherings else self.of(value)
        if node is not None and node in self.fixes and getattr(value, "node", None) is not node:
            # A helper that weighs cannot see into another callee.
            return share if self.fixes[node] in WEIGHING else self._fixed(share, node, user)
        return share

    def _gathered(self, user: Made, value: Value) -> Share:
        is_whole = any(each.is_whole(user, value) for each in self.gatherings)
        if is_whole and type(value) is Object and value.cls is None and value not in self._unpacking:
            self._unpacking.add(value)
            try:
                share = self._join(value, [(each, self.seen_from(user, each)) for each in value.contents()])
            finally:
                self._unpacking.remove(value)
        else:
            share = self.of(value)
        if share.kind not in (Kind.ROWS, Kind.SHAPE):
            return share
        if is_whole:
            return Share(Kind.WHOLE, share.problem)
        if any(each.is_in_doubt(user, value) for each in self.gatherings):
            self.doubts.add(doubt := Problem(user, Fix.GATHER))
            return Share(problem=doubt)
        return share

    def _fixed(self, share: Share, node: ast.AST, at: Made) -> Share:
        result = _apply(share, self.fixes[node])
        if (share.kind is Kind.SIZE or share.counts) and result.kind is Kind.SAME:
            result = result.but(global_size=Problem(at, Fix.GATHER))
        if result == share and share.is_local and (share.kind is not Kind.MEAN or self.fixes[node] is Fix.SHARE):
            self.spoilt.add(node)
        self.needed_at.setdefault(node, {})[at] = result != share
        return result

    def _compute(self, value: Value) -> Share:
        if value in self.data.batch_sizes or (type(value) is Const and self.data.is_batch_size(value)):
            share = Share(global_size=Problem(self.program.backwards[0].op, Fix.PER_RANK))
        elif value in self._added_up:
            return ROUGH
        elif type(value) is Op:
            share = self._result(value)
        elif type(value) is Const:
            return SAME if value.value else ZERO
        elif type(value) is Choice:
            return self._choice(value)
        elif type(value) is Object:
            share = self._container(value)
        else:
            return SAME
        if value in self._mutations:
            share = share.but(problem=earliest(share.problem, *self._spoilers(value, share)), zero=False)
        if self.fixes and type(value) is Op and value.node in self.fixes and can_be_fixed_in_place(value):
            return self._fixed(share, value.node, value)
        return share

    def _spoilers(self, value: Value, share: Share) -> Iterator[Problem | None]:
        """What it takes for a value to stay as it is known, through the changes that are made to it in place."""
        for op in self._mutations[value]:
            tests = [guard.test for guard in op.place.guards if guard.place.time > value.time]
            yield from (self.demand(op, test) or self._common_draw(test) for test in tests)
            if share.is_local:
                changed = self.of(op)
                is_alike = changed.kind is share.kind or not changed.is_local
                yield changed.problem or (None if is_alike else Problem(op, Fix.GATHER))
                continue
            for at, each in op.arguments():
                if each is not value:
                    yield self.demand(op, each, operand_node(op, at)) or self._common_draw(each)
            walked = [self.of(loop.over) for loop in op.place.loops if loop.start > value.time and loop.over]
            if table.random_library(op) or any(each.is_local and not each.field for each in walked):
                yield Problem(op, Fix.GATHER)

    def _common_draw(self, value: Value) -> Problem | None:
        drawn = self.of(value).drawn
        return drawn and Problem(drawn, Fix.SHARE, drawn)

    def _result(self, op: Op) -> Share:
        name = op.name
        if name == "expected" or is_layer(op):
            return SAME
        if name == "each" and (batch := self.data.batch_share(op)) is not None:
            return batch
        if name == "hooked" or (name == "count" and op.time > self._start and self._numbers_samples(op)):
            return Share(problem=Problem(op, Fix.GATHER))
        if name == "alike":
            return self._alike(op)
        if name == "output":
            return self._output(op)
        if op.time > self._start and (self._sees_hidden_batch(op) or (self._kept and self._takes_kept_batch(op))):
            return Share(problem=Problem(op, Fix.GATHER))
        if op in self._polls:
            return self._operation(op).but(rough=True)
        # Most operations have nothing to do with the batch.
        if op.node not in self._around_fixes and table.is_ordinary(op):
            shares = [self.of(each) for each in inputs(op)]
            if shares and not shares[0].zero and (plain := plain_share(shares)):
                return plain
        return self._operation(op)

    def _numbers_samples(self, count: Op) -> bool:
        """Whether it is the position that `enumerate` gives. Every rank would start at 0."""
        runs = self.program.trace.by_node.get(count.node, ())
        calls = [op for op in runs if op.name == "builtins.enumerate" and op.time < count.time]
        walked = calls[-1].argument(0) if calls else None
        if type(walked) is not Op:
            return False
        share = self.seen_from(count, walked)
        return share.kind is Kind.ROWS and share.field < 2

    def _sees_hidden_batch(self, op: Op) -> bool:
        hidden = hidden_inputs(self.program.trace, op)
        if not hidden or table.is_structural(op):
            return False
        return any(share.may_differ for share in map(self.of, hidden))

    def _takes_kept_batch(self, op: Op) -> bool:
        return self.timeline.in_batch_loop(op.place) and not self._kept.isdisjoint(operands(op))

    def _alike(self, op: Op) -> Share:
        """A module that was followed in an earlier call gives the same share for the same inputs."""
        call = op.args[0]
        assert type(call) is Op and op.result
        earlier = self.program.trace.precedents[call]
        given = list(self._operands(call).values())
        if problem := first_problem(given):
            return Share(problem=problem)
        if given == list(self._operands(earlier).values()):
            return self.seen_from(earlier, op.result)
        given += [self.seen_from(op, part) for part in parts_of(call.args[0])]
        if any(share.may_differ for share in given):
            return Share(problem=Problem(call, Fix.GATHER))
        return same_as(ROUGH, *given)

    def _container(self, value: Object) -> Share:
        if value.cls is not None or value.kind.startswith("torch."):
            return SAME
        held = value.contents_as_written()
        share = self._join(value, [(each, self.seen_from(value, each, node)) for each, node in held])
        factors = value.init.args if value.init is not None and value.init.name == "*" else ()
        counts = (self.of(each) for each in factors if Object not in map(type, options(each)))
        if any(each.problem or each.kind in (Kind.SIZE, Kind.SUM) for each in counts):
            return Share(problem=Problem(value, Fix.GATHER))
        if not share.is_local and self._is_filled_by_samples(value):
            return Share(problem=Problem(value, Fix.GATHER))
        cut = self.of(value.init) if value.init is not None and value.init.name == "slice" else SAME
        is_cut_to_batch = cut.global_size or cut.kind is Kind.SIZE
        return share.but(kind=Kind.WHOLE, zero=False) if is_cut_to_batch and not share.is_local else share

    def _is_filled_by_samples(self, container: Value) -> bool:
        """Whether the batches decide its keys or its length, whatever its values are."""
        for key, place in self.program.trace.entries.get(container, ()):
            since = {loop for loop in place.loops if loop.start > container.time}
            inner = since.difference(self.timeline.batch_loops, self.timeline.training_loops)
            deciding = filter(None, (key, *(loop.over for loop in inner))) if since & self.timeline.batch_loops else ()
            if any((each.is_local and not each.field) or each.problem for each in map(self.of, deciding)):
                return True
        return False

    def _choice(self, choice: Choice) -> Share:
        share = self._join(choice, [(each, self.seen_from(choice, each)) for each in choice.options])
        if share.positions and any(not (each.positions or each.zero) for each in map(self.of, choice.options)):
            return Share(problem=Problem(choice, Fix.GATHER))
        if share.kind is Kind.ROWS and any(map(self._is_common, choice.options)):
            share = share.but(optional=True)
        counts = (each for each in choice.rounds if self.seen_from(choice, each).may_differ)
        for test in dict.fromkeys((*choice.conditions, *counts)):
            decided = self.seen_from(choice, test)
            if decided in (SAME, ZERO) and not share.zero:
                continue
            problem = decided.problem or (self.demand(choice, test) if decided.is_local and not decided.field else None)
            if decided.drawn and share.is_local:
                problem = problem or Problem(decided.drawn, Fix.SHARE, decided.drawn)
            drawn = share.drawn if share.is_local else share.drawn or decided.drawn
            rough = share.rough or decided.rough
            share = share.but(problem=earliest(share.problem, problem), rough=rough, zero=False, drawn=drawn)
        return share

    def _is_common(self, value: Value) -> bool:
        """Batches that a library gives in a loader's place have a warning of their own."""
        share = self.of(value)
        is_computed = any(type(each) is Op and not is_op(root_of(each), "each") for each in options(value))
        return share.kind is Kind.SAME and not share.zero and not share.problem and is_computed

    def demand(self, user: Made, value: Value, node: ast.expr | None = None) -> Problem | None:
        """What it takes for `user` to get the old value."""
        share = self.seen_from(user, value, node)
        if share.problem or not share.is_local:
            return share.problem
        fix = {Kind.SUM: Fix.SUM, Kind.MEAN: Fix.MEAN, Kind.SIZE: Fix.SIZE}.get(share.kind, Fix.GATHER)
        return Problem(user, fix, value, node)

    def _join(self, at: Made, parts: list[tuple[Value, Share]]) -> Share:
        if (plain := plain_share([share for _, share in parts])) is not None:
            return plain
        problem = earliest(*(share.problem for _, share in parts))
        telling = [(value, share) for value, share in parts if not share.zero]
        shares = [share for _, share in telling]
        kinds = {share.kind for share in shares}
        if not shares:
            return ZERO.but(problem=problem)
        if not any_local(shares):
            sizes = [share.global_size for share in shares if share.global_size]
            joined = same_as(*shares).but(global_size=sizes[0] if sizes else None)
        elif Kind.WHOLE in kinds:
            sized = next(share.global_size for share in shares if share.kind is Kind.WHOLE)
            joined = Share(problem=sized or Problem(at, Fix.GATHER))
        elif kinds <= {Kind.ROWS, Kind.SAME}:
            rows = [share for share in shares if share.kind is Kind.ROWS]
            flags = {name: any(getattr(share, name) for share in rows) for name in _IF_ANY}
            joined = rows_like(*rows).but(direct=all(s.direct for s in rows), field=min(s.field for s in rows), **flags)
            joined = joined if len({share.axis for share in rows}) == 1 else joined.but(axis=None)
        else:
            # A wrapper's output that stands beside its own mean is the single-GPU case. In a list, it is another loss.
            counted = (each for each in shares if type(at) is Object or not each.direct)
            scalars = {Kind.MEAN if each.direct else each.kind for each in counted}
            is_tuple = type(at) is Object and at.exact and Kind.SUM not in scalars
            if len(scalars) == 1 or scalars == {Kind.SAME, Kind.MEAN} or (is_tuple and len(scalars - {Kind.SAME}) == 1):
                joined = Share((scalars - {Kind.SAME} or {Kind.MEAN}).pop())
            else:
                total = next((value for value, share in telling if share.kind is Kind.SUM), None)
                joined = Share(problem=Problem(at, Fix.SUM, total) if total else Problem(at, Fix.GATHER))
        return joined.but(problem=earliest(problem, joined.problem))

    def _operands(self, op: Op) -> dict[int | str, Share]:
        given = op.arguments()
        if not self.gatherings and op.node not in self._around_fixes:
            return {at: self.of(value) for at, value in given}
        return {at: self.seen_from(op, value, operand_node(op, at)) for at, value in given}

    def _output(self, output: Op) -> Share:
        inner, call = output.args
        assert type(call) is Op
        shares = list(self._operands(call).values())[1:]
        problem = first_problem(shares)
        rows = [share for share in shares if share.kind is Kind.ROWS]
        if not rows and call not in self._training:
            return same_as(*shares).but(problem=problem, rough=True)
        whole = next((share for share in shares if share.kind is Kind.WHOLE), None)
        held = [self.of(each) for each in members(call.args[1:], depth=2)]
        drawn = next((share.drawn for share in (*shares, *held) if share.drawn and share.kind is Kind.SAME), None)
        if problem is None and whole is not None and whole.global_size:
            problem = whole.global_size
        elif problem is None and drawn and rows:
            problem = Problem(drawn, Fix.SHARE, drawn)
        elif problem is None and (whole or not rows or self._splits_differently(call, shares)):
            problem = Problem(call, Fix.GATHER)
        if problem:
            return Share(problem=problem)
        is_ragged = (any(share.ragged for share in rows) and not is_reduced(inner)) or is_masked(inner)
        share = rows_like(*rows).but(direct=self._may_give_a_loss(call), ragged=is_ragged)
        return share.but(field=int(not is_tensor(inner)), flat=is_flat(inner), column=is_column(inner))

    def _may_give_a_loss(self, call: Op) -> bool:
        """Then any of its outputs may be taken for that, as `outputs[0]` is where labels may be missing."""
        outputs = (op for op in self.program.trace.by_node[call.node] if op.name == "output" and op.args[1] is call)
        return not all(ends_in_layer(op.args[0]) for op in outputs)

    def _splits_differently(self, call: Op, shares: list[Share]) -> bool:
        """Whether a replica got other inputs under DataParallel than a rank gets now."""
        given = [*call.args[1:], *call.kwargs.values()]
        held = members(given, depth=2)
        if any(map(self._was_given_whole, held)):
            return True
        if any(self.of(each).kind is Kind.SAME and is_known_tensor(self.program, each) for each in held):
            return True
        for share in shares:
            if share.kind not in (Kind.SAME, Kind.ROWS):
                return True
            if share.kind is Kind.ROWS and (share.axis != 0 or share.positions or share.scaled):
                return True
        regrouped = any(
            share.kind is Kind.ROWS and not share.clean and (share.stacked or share.ragged) for share in shares
        )
        return regrouped and may_have_batchnorm(call.args[0])

    def _was_given_whole(self, value: Value) -> bool:
        """DataParallel splits tensors alone. Every replica got all of an array, a list of numbers or an instance."""
        if type(value) is Object and value.cls and not value.cls.is_tuple and not value.kind:
            return any(self.of(each).kind is Kind.ROWS for each in value.contents())
        return is_op(value, ".numpy", ".tolist", "numpy.array", "numpy.asarray") and self.of(value).is_local

    def _operation(self, op: Op) -> Share:
        shares = self._operands(op)
        counted = options(op.argument(0)) if op.name == "builtins.len" else []
        if counted and all(type(each) is Object or is_loader(each) for each in counted):
            varies = any(self._grows_with_batch(each) or self._is_filled_by_samples(each) for each in counted)
            return Share(problem=Problem(op, Fix.GATHER)) if varies else SAME
        if counted and all(map(self.fields.is_record, counted)):
            return SAME
        if problem := first_problem(shares.values()):
            is_sought = op.name in table.SEARCHES and shares[0].problem is not None
            return SAME if table.is_structural(op) and not is_sought else Share(problem=problem)
        is_local = any_local(shares.values())
        if is_local and _has_odd_backward(op.place):
            return Share(problem=Problem(op, Fix.GATHER))
        if op.name == "torch.autograd.grad" and op in self.program.derive(weight_gradients):
            return SAME  # once they are averaged
        if op.name == "torch.autograd.grad" and is_local:
            # The gradient of a sum is that of each of its terms. That of a mean depends on how many they are.
            of, by = (shares.get(at, shares.get(name, SAME)) for at, name in enumerate(("outputs", "inputs")))
            is_per_sample = of.kind in (Kind.SUM, Kind.ROWS) and by.kind is Kind.ROWS
            is_per_sample &= shares.get(2, shares.get("grad_outputs", SAME)).kind in (Kind.ROWS, Kind.SAME)
            return rows_like(by).but(field=1) if is_per_sample else Share(problem=Problem(op, Fix.GATHER))
        viewer, ignores_targets = _Viewer(self, op), self.data.ignores_targets
        is_resting = partial(rests, self.program)
        share = Operation(op, shares, viewer, ignores_targets, is_resting, self.fields, self._named).result()
        if share.kind in (Kind.MEAN, Kind.SUM, Kind.SIZE) and has_own_backward(op.place) and not wrapper_call(op.place):
            return Share(problem=Problem(op, Fix.GATHER))  # nothing says that its gradient is scaled to match
        if share.kind in (Kind.SUM, Kind.SIZE) and any(each.optional for each in shares.values()):
            return Share(problem=Problem(op, Fix.GATHER))
        if op.name in table.CLOCKS or op.name in PROBES:
            return self._reading(op, share)
        if not self.timeline.is_training(op) or share.problem:
            return share
        if _draws_privately(op):
            return Share(problem=Problem(op, Fix.GATHER)) if share.kind is not Kind.SAME else share
        if table.random_library(op) and not share.is_local and not table.makes_estimator(op):
            return share.but(rough=True, drawn=op, zero=False)
        return share

    def _reading(self, op: Op, share: Share) -> Share:
        """Each rank reads its own clock. It may look at the disk as that changes, as for a file that says to stop."""
        if op in self.program.derive(FileRaces).unstable_names:
            return share.but(rough=False)  # rank 0 will read it for all
        return share.but(rough=True) if op.name not in PROBES or self.timeline.in_training_loop(op.place) else share

    def _grows_with_batch(self, container: Value) -> bool:
        """Whether a list has an element for each of some samples."""
        items = container.items if type(container) is Object and not container.exact else ()
        made = [each for item in items for each in options(item) if type(each) is Op]
        walked = [each.args[0] for each in made if each.name == "each"]
        walked += [loop.over for each in made for loop in each.place.loops if loop.start > container.time and loop.over]
        shares = map(self.of, walked)
        return any(each.problem or (each.kind is Kind.ROWS and each.field < 2) for each in shares)


def unchanged_flow(program: Program) -> BatchFlow:
    """The flow with sharded loaders, and no fix at all."""
    return BatchFlow(program, (), [])


@dataclass
class _Viewer:
    flow: BatchFlow
    user: Op

    @property
    def uneven(self) -> bool:
        return self.flow.uneven

    def __call__(self, value: Value) -> Share:
        written = next(
            (
                n
                for each in (*self.user.args, *self.user.kwargs.values())
                for v, n in getattr(each, "written", ())
                if v is value
            ),
            None,
        )
        return self.flow.seen_from(self.user, value, written)


def _has_odd_backward(place: Place) -> bool:
    owner = place.frame.function.owner if place.frame.function else None
    return owner is not None and (learns(owner) or is_nonlinear(owner) or (measures(owner) and not wrapper_call(place)))


def _draws_privately(op: Op) -> bool:
    """A generator of the script's own would give each rank the same noise."""
    generator = op.kwargs.get("generator") or (op.args[0] if op.name.startswith(".") else None)
    return (
        generator is not None
        and constant(generator) is None
        and any(is_op(each, *table.GENERATORS, ".manual_seed") for each in options(generator))
    )


def can_be_fixed_in_place(op: Op) -> bool:
    """Whether the op's node is an expression that stands for this op alone."""
    is_whole_expression = isinstance(op.node, ast.expr) and isinstance(getattr(op.node, "ctx", ast.Load()), ast.Load)
    if is_statement(op) or (is_in_place(op.name) and changed_in_place(op.place.statement)):
        return False  # what lasts is the change, and not the result
    return is_whole_expression and op.result is None and op.name not in ("each", "output", "unknown", "count", "attr")


def _apply(share: Share, fix: Fix) -> Share:
    if fix in _BEFORE:
        return (
            Share(Kind.MEAN if fix is Fix.TIMES else Kind.SAME, share.problem) if share.kind in _BEFORE[fix] else share
        )
    if fix is Fix.PER_RANK:
        return Share(Kind.SIZE, share.problem) if share.global_size else share
    if fix is Fix.SHARE:
        return share.but(drawn=None, rough=False)
    return SAME if share.problem is not None and share.problem.fix is fix else share
