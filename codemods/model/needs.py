"""What it takes for losses, decisions and saved figures to be those of the whole batch.

The ways are tried in order: nothing, adding up a few numbers over the ranks, gathering the tensors
that one call needs, gathering in the middle of the step, and running the whole loop on the whole batch.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from textwrap import shorten

from codemods.index.gradients import has_weights
from codemods.index.values import Made, Op, Place
from codemods.model.batch_flow import BatchFlow, Gathering, Reduction, unchanged_flow
from codemods.model.called_aside import is_called_aside
from codemods.model.clashes import affected_by, clashes
from codemods.model.conditions import WITH_GRAD, condition, when_training
from codemods.model.copied_models import comparing_copies
from codemods.model.data import Data
from codemods.model.facts import Loader, has_own_backward, wrapper_call
from codemods.model.fix_sites import HARMLESS, FixSites
from codemods.model.gathering import gatherings_for, in_every_run
from codemods.model.hooks import outer_hooks
from codemods.model.late_values import late_use_of_batch
from codemods.model.launch import rank_guards
from codemods.model.noise import noise_on_joined
from codemods.model.one_stream import common_draws
from codemods.model.other_callees import only_for_own_criteria, spoils_another
from codemods.model.own_gradients import unmanaged_gradients
from codemods.model.part_wraps import inserted_wraps
from codemods.model.phases import forwards_without_backward
from codemods.model.program import Program
from codemods.model.replica_losses import counted_for_each_gpu
from codemods.model.shares import Fix, Kind, Problem, earliest
from codemods.model.side_doors import side_doors
from codemods.model.sink import Sink
from codemods.model.sinks import sinks_of
from codemods.model.steering import ways_to
from codemods.model.timeline import Timeline
from codemods.model.unseen_calls import unseen_calls
from codemods.model.unsplit_batches import trained_on_unsplit
from codemods.model.wrap_tests import picked_wraps

_MAX_CHANGES = 80
_MAX_QUOTED = 70
_WITHOUT_EXCHANGE = (Fix.SIZE, Fix.TIMES, Fix.PER_RANK)
_FOR_SHARDS = (
    *("helper.shard", "helper.seed_ranks_apart", "helper.sum_over_ranks", "helper.mean_over_ranks"),
    *("helper.gather_*", "helper.whole_batch_*"),
)


@dataclass(frozen=True)
class WholeBatchReason:
    node: ast.AST
    place: Place
    text: str


class Needs:
    """What one program needs, whatever other programs share its code."""

    flow: BatchFlow | None = None

    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self.timeline = program.derive(Timeline)
        self.reductions: list[Reduction] = []
        self.gatherings: list[Gathering] = []
        self.gathered_if: dict[Gathering, str] = {}
        self.sinks: list[Sink] = []
        self.whole_batch: WholeBatchReason | None = None
        if program.is_resumed:
            self.whole_batch = self._chosen_before()
        elif program.leaves_data_parallel:
            self.whole_batch, self.sinks = self._cannot_shard(), sinks_of(program)
            self.whole_batch = self.whole_batch or self._solve()

    def particular(self) -> dict[object, Place]:
        """The changes that would be wrong for a program that does not need them."""
        own = (each for each in self.reductions if each.fix not in HARMLESS or self._upsets_others(each))
        found: dict[object, Place] = {(each.node, each.fix, each.only_if): each.place for each in own}
        return found | {(each.place.statement, each.arguments, each.names): each.place for each in self.gatherings}

    def _upsets_others(self, fix: Reduction) -> bool:
        for other in self.program.others_at(fix.place.statement):
            flow = other.derive(unchanged_flow) if other.leaves_data_parallel else None
            kinds = {flow.of(op).kind for op in other.trace.by_node.get(fix.node, ())} if flow else set()
            is_spoilt = bool(kinds & {Kind.ROWS, Kind.SUM}) or (flow is not None and spoils_another(flow, fix, ()))
            runs = other.trace.runs[fix.place.statement]
            if is_spoilt or fix.only_if or any(_stays_local(other, run) for run in runs):
                return True
        return False

    def touched(self) -> list[Place]:
        program = self.program
        return [
            *(wrap.place for wrap in program.wraps),
            *(op.place for op in program.lockstep),
            *self.particular().values(),
        ]

    def _chosen_before(self) -> WholeBatchReason | None:
        """The flow knows nothing of our own reductions, and would add each a second time."""
        data, first = self.program.derive(Data), self.program.backwards[0].op
        if any(map(data.is_split, data.training_loaders)) or self.trace.named(*_FOR_SHARDS):
            return None
        return WholeBatchReason(first.node, first.place, "an earlier run left the batches whole")

    def _cannot_shard(self) -> WholeBatchReason | None:
        program, data = self.program, self.program.derive(Data)
        for wrap in program.wraps:
            if wrap.is_data_parallel and getattr(wrap.init.argument(wrap.dim_position, "dim"), "value", 0) != 0:
                return WholeBatchReason(wrap.node, wrap.place, "the batch is not the first axis")
        if not program.training_passes:
            first = program.backwards[0].op
            return WholeBatchReason(first.node, first.place, "the batches come from no DataLoader that we can find")
        for loader in data.training_loaders:
            if text := self._needs_whole_batches(loader):
                return WholeBatchReason(loader.init.node, loader.init.place, text)
        for walk in program.training_passes if not program.is_distributed else ():
            if data.has_other_uses(walk.loader) and when_training(program, walk) is None:
                return WholeBatchReason(walk.op.node, walk.op.place, "this walks training and other data alike")
        for op in forwards_without_backward(program) if not program.is_distributed else ():
            return WholeBatchReason(op.node, op.place, "we cannot tell when this trains and when it evaluates")
        for op, _ in program.derive(unseen_calls):
            return WholeBatchReason(op.node, op.place, "code that we do not follow may call the model here")
        for wrap in program.derive(inserted_wraps):
            return WholeBatchReason(wrap.node, wrap.place, "we cannot see where this wrapper is called")
        for guard in program.derive(picked_wraps).values():
            return WholeBatchReason(guard.node, guard.place, "this test may leave a model without its wrapper")
        for op, text in chain(common_draws(program), outer_hooks(program)):
            return WholeBatchReason(op.node, op.place, text)
        for op in (each for each in self.trace.where(has_weights) if self.timeline.in_training_loop(each.place)):
            is_drawn = wrapper_call(op.place) is None and "Norm" not in op.name
            is_used = op in program.training_inputs and (is_drawn or not self.timeline.in_batch_loop(op.place))
            if is_used or op in program.trained_weights:
                return WholeBatchReason(op.node, op.place, "layers are added during training")
        for op in self.trace.named(".retain_grad"):
            if self.timeline.in_batch_loop(op.place) and wrapper_call(op.place) is None:
                return WholeBatchReason(op.node, op.place, "the size of this gradient depends on the batch's")
        for op in unmanaged_gradients(program):
            if (share := program.derive(unchanged_flow).of(op.args[0])).problem:
                return WholeBatchReason(op.node, op.place, "this gradient depends on the whole batch")
            if not share.is_local:
                return WholeBatchReason(op.node, op.place, "this weight is trained without an optimizer")
        for optimizer in (each for each in program.optimizers if self.timeline.in_batch_loop(each.init.place)):
            if any(program.derive(unchanged_flow).of(each).is_local for each in optimizer.listed):
                return WholeBatchReason(optimizer.init.node, optimizer.init.place, "this optimizes the samples")
        if not program.is_distributed and (total := counted_for_each_gpu(program)):
            return WholeBatchReason(total.node, total.place, "this takes one loss for each GPU")
        for op in trained_on_unsplit(program) if not program.is_distributed else ():
            return WholeBatchReason(op.node, op.place, "training uses what the model makes of each GPU's part here")
        for op in comparing_copies(program):
            return WholeBatchReason(op.node, op.place, "this copy of a model may compare the samples")
        for door in side_doors(program):
            return WholeBatchReason(*door)
        if look := late_use_of_batch(program):
            return WholeBatchReason(look.place.statement, look.place, "the loop later replaces what this uses")
        return None

    def _needs_whole_batches(self, loader: Loader) -> str | None:
        data = self.program.derive(Data)
        if data.is_iterable(loader):
            return "no sampler can shard this loader"
        if data.collating(loader).pads:  # a script's own DDP branch gets a finding for that
            return None if self.program.is_distributed else "the collate function may pad to the longest sample"
        if data.collating(loader).mixes:
            return "the loader combines, drops or reorders samples"
        is_doubtful = data.collating(loader).blends and not self.program.is_distributed
        return "the collate function may combine samples" if is_doubtful else None

    def _solve(self) -> WholeBatchReason | None:
        chosen: dict[ast.AST, Reduction] = {}
        refused: set[tuple[ast.AST, Fix]] = set()
        cuts: Iterator[list[Gathering]] | None = None
        first: Problem | None = None
        given = self.sinks

        def is_open(site: Reduction) -> bool:
            return site.node not in chosen and (site.node, site.fix) not in refused

        for _ in range(_MAX_CHANGES):
            exchanges = [each.place for each in chosen.values() if each.fix not in _WITHOUT_EXCHANGE]
            self.sinks = [*given, *ways_to(self.program, exchanges + [each.place for each in self.gatherings])]
            if chosen or self.gatherings:
                flow = self.flow = BatchFlow(self.program, chosen.values(), self.gatherings)
            else:
                flow = self.flow = self.program.derive(unchanged_flow)
            affected = affected_by(self.program, self.gatherings)
            flow.settle([*(sink.value for sink in self.sinks), *affected])
            problem = earliest(*(sink.problem(flow) for sink in self.sinks), *clashes(flow, affected))
            if problem is None:
                if noise := noise_on_joined(self.program, flow):
                    first = Problem(noise, Fix.GATHER)
                    break
                if (misfit := self._condition_all(flow, chosen)) is None:
                    return None
                refused.add((misfit.node, misfit.fix))
                chosen.clear()
            elif reduction := next(filter(is_open, FixSites(flow, self.sinks).of(problem)), None):
                chosen[reduction.node] = reduction
            else:
                first = first or problem
                chosen.clear()
                calls, later = gatherings_for(self.program, flow, problem)
                if cuts is None and (found := next(self._completed(flow, calls), None)):
                    self.gatherings = [*self.gatherings, *found]
                    continue
                cuts = cuts or self._completed(flow, later)
                if (cut := next(cuts, None)) is None:
                    break
                self.gatherings = cut
        self.sinks = given
        at = first.at if first else self.program.backwards[0].op
        return WholeBatchReason(at.node, at.place, f"{_described(at)} needs the whole batch")

    def _condition_all(self, flow: BatchFlow, chosen: dict[ast.AST, Reduction]) -> Reduction | None:
        """Keep the reductions, each for the runs that need it. Gives one whose runs cannot be told apart."""
        kept = []
        for node, each in chosen.items():
            source, runs = each.place.source, self.trace.runs[each.place.statement]
            users = [op for around in (node, source.parents[node]) for op in self.trace.by_node.get(around, ())]
            flow.settle(users)
            needs = flow.needed_at.get(node, {})
            uses = {use: needs[use] and not _stays_local(self.program, use.place) for use in needs}
            wanted = {use.place.time: use.place for use, is_needed in uses.items() if is_needed}
            others = [place for place in runs if place.time not in wanted and not place.dormant]
            # One run of a statement may call several functions here, and no test tells those apart.
            others += [use.place for use in uses if not uses[use] and use.place.time in wanted and use.node is node]
            stays_local = node in flow.spoilt or any(_stays_local(self.program, other) for other in others)
            is_harmless = each.fix in HARMLESS and not stays_local
            only_if = "" if is_harmless or not wanted else condition(self.trace, list(wanted.values()), others)
            if wanted and spoils_another(flow, each, wanted):
                only_if = only_for_own_criteria(flow, each) if only_if == "" else None
            # One gather where training calls a shared loss reads better than a test around each of its sums.
            if only_if is None or only_if == WITH_GRAD:
                return each
            if wanted:
                kept.append(Reduction(each.fix, each.node, each.place, only_if))
        self.reductions = kept
        return None

    def _completed(self, flow: BatchFlow, candidates: Iterator[Gathering]) -> Iterator[list[Gathering]]:
        """Each candidate whose runs with sharded batches can be told from the others, for all of those runs."""
        for first in candidates:
            runs = [place for place in self.trace.runs[first.place.statement] if not place.dormant]
            wanted = [place for place in runs if self._sees_shards(place) and not rank_guards(self.program, place)]
            only_if = (
                condition(self.trace, wanted, [place for place in runs if place not in wanted]) if wanted else None
            )
            is_new = all((each.node, each.names) != (first.node, first.names) for each in self.gatherings)
            if (
                is_new
                and only_if is not None
                and not rank_guards(self.program, first.place)
                and not has_own_backward(first.place)
                and not is_called_aside(self.program, first.place.source, first.node)
                and (found := in_every_run(self.program, flow, first, wanted))
            ):
                self.gathered_if.update(dict.fromkeys(found, only_if))
                yield found

    def _sees_shards(self, place: Place) -> bool:
        plain = self.program.derive(unchanged_flow)
        shares = [
            plain.of(op)
            for op in self.trace.between(place.time, self.trace.end_of(place))
            if wrapper_call(op.place) is None
        ]
        return any(share.may_differ for share in shares)


def _stays_local(program: Program, run: Place) -> bool:
    """Only some ranks get there, or it is in a wrapper, where it saw one GPU's part and must go on doing so."""
    return bool(wrapper_call(run) or rank_guards(program, run))


def _described(made: Made) -> str:
    if type(made) is not Op or not isinstance(made.node, ast.expr):
        return "this"
    code = shorten(ast.unparse(made.node), _MAX_QUOTED, placeholder=" ...")
    return f"the walk over `{code}`" if made.name == "each" else f"`{code}`"
