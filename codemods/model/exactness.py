"""The changes that keep a program exact, once it has come to terms with the programs that share its code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from itertools import permutations

from codemods.index.trace import between
from codemods.index.values import Guard, Made, Op, Place, is_op
from codemods.model.batch_flow import Reduction, unchanged_flow
from codemods.model.effects import Effects
from codemods.model.launch import all_ranks_meet, asks_for_rank, rank_guards
from codemods.model.lone_figures import LoneFigures
from codemods.model.needs import Needs, WholeBatchReason
from codemods.model.own_gradients import weight_gradients
from codemods.model.program import Program
from codemods.model.shares import Fix
from codemods.model.sink import Sink
from codemods.model.sinks import REPORTS, SAVES
from codemods.model.timeline import Timeline


class Exactness:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.timeline = program, program.trace, program.derive(Timeline)
        own = program.derive(Needs)
        self.whole_batch = own.whole_batch or self._for_others()
        self.sinks, self.gathered_if = own.sinks, own.gathered_if
        self.flow = None if self.whole_batch else own.flow
        self.gatherings = [] if self.whole_batch else own.gatherings
        self.reductions = [*([] if self.whole_batch else own.reductions), *self._agreements(), *self._gradients()]

    def _for_others(self) -> WholeBatchReason | None:
        """Programs that share lines must agree on their edits. Where they would not, all take the general form."""
        program = self.program
        if not program.leaves_data_parallel or program.is_distributed:
            return None
        group = [program]
        for member in group:
            sharing = (other for place in member.derive(Needs).touched() for other in member.others_at(place.statement))
            group += [other for other in dict.fromkeys(sharing) if other.leaves_data_parallel and other not in group]
        for one, other in permutations(group, 2):
            mine, theirs = one.derive(Needs), other.derive(Needs)
            clashes = [
                key
                for key, place in mine.particular().items()
                if place.statement in other.trace.runs and key not in theirs.particular()
            ]
            if mine.whole_batch or clashes:
                wrap, name = program.data_parallel_wraps[0], (other if one is program else one).entry.path
                return WholeBatchReason(wrap.node, wrap.place, f"it shares its training code with {name}")
        return None

    def _agreements(self) -> Iterator[Reduction]:
        """Rank 0 decides wherever ranks that are nearly alike must not part ways."""
        flow = self.flow or self.program.derive(unchanged_flow)
        for sink in self.sinks:
            if sink.must_agree and sink.node is not None and all_ranks_meet(self.program, sink.user.place):
                share = flow.of(sink.value)
                is_rough = share.rough if self.flow else self._is_rough_anyway(sink)
                if (is_rough or self._is_rank_zeros(sink)) and not is_op(sink.value, "helper.from_rank_zero"):
                    yield Reduction(Fix.SHARE, sink.node, sink.user.place)

    def _is_rank_zeros(self, sink: Sink) -> bool:
        """Whether it looks at a figure that only rank 0 keeps, and is not meant to tell the ranks apart."""
        is_lone = self.program.derive(LoneFigures).behind(sink.value) is not None
        return is_lone and not asks_for_rank(self.program, sink.value)

    def _gradients(self) -> Iterator[Reduction]:
        program = self.program
        for op in program.derive(weight_gradients) if program.leaves_data_parallel and not program.is_resumed else ():
            if isinstance(op.node, ast.expr) and all_ranks_meet(program, op.place):
                yield Reduction(Fix.GRADIENTS, op.node, op.place)

    def _is_rough_anyway(self, sink: Sink) -> bool:
        """On whole batches all ranks compute the same, but each with its own clock and rounding."""
        share = self.program.derive(unchanged_flow).of(sink.value)
        return (
            (share.rough and not share.drawn)
            or share.problem is not None
            or (share.is_local and not self.timeline.in_batch_loop(sink.user.place))
        )

    def printed_part(self) -> Op | None:
        """The first report of a figure that stays one rank's."""
        flow = self.flow
        for op in filter(self.timeline.is_training, self.trace.named(*REPORTS)) if flow else ():
            if flow and any(share.may_differ for share in map(flow.of, op.args)):
                return op
        return None

    def saved_parts(self) -> list[Op]:
        """The saves of such a figure that only rank 0 makes. No exchange can go there."""
        flow = self.flow
        saves = (op for op in self.trace.named(*SAVES) if rank_guards(self.program, op.place))
        return [op for op in saves if flow and any(flow.of(each).may_differ for each in op.args)]

    def lone_decisions(self) -> list[Guard]:
        """The tests of a training figure that only rank 0 makes, before it writes. No exchange can go there."""
        flow, program = self.flow, self.program
        if flow is None:
            return []
        places = (each.place for each in program.derive(Effects).changes if not each.place.dormant)
        guards = {guard: None for place in places if rank_guards(program, place) for guard in place.guards}
        lone = (each for each in guards if rank_guards(program, each.place) or asks_for_rank(program, each.test))
        return [each for each in lone if self.timeline.in_training_loop(each.place) and flow.of(each.test).may_differ]

    def has_collective(self, made: Made | Place) -> bool:
        """Whether the ranks talk to each other while a statement runs."""
        place = made if isinstance(made, Place) else made.place
        return bool(between(self._collectives, place.time - 1, self.trace.end_of(place)))

    @cached_property
    def _collectives(self) -> list[Op | Place]:
        statements = {each.place.statement for each in self.reductions} | {
            each.place.statement for each in self.gatherings
        }
        calls = [
            *self.program.forwards,
            *self.program.forwards_of_copies,
            *(each.op for each in self.program.training_passes),
            *self.trace.named("torch.distributed.*", "helper.*"),
            *(self.trace.named(".compute") if self.trace.named("torchmetrics.*", "ignite.metrics.*") else ()),
            *(self.trace.named(".aggregate", ".get_buffer") if self.trace.named("monai.metrics.*") else ()),
        ]
        quiet = ("torch.distributed.get_", "torch.distributed.is_", "helper.is_", "helper.get_", "helper.unwrapped")
        found: list[Op | Place] = [op for op in calls if not op.name.startswith(quiet)]
        found += (run for statement in statements for run in self.trace.runs[statement])
        return sorted(found, key=lambda each: each.time)
