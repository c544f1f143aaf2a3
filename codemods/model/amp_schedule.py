"""When a GradScaler must scale, unscale, step and update to give the gradients that apex gave.

apex unscales after each backward pass. A scaler does so once, and no backward pass may follow before the step.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from codemods.index.expectations import simple_tests
from codemods.index.libraries import is_third_party
from codemods.index.values import Guard, Op, Place, Value, origins
from codemods.model.amp_gradients import SCALE_LOSS, Backward, Event, Gradients, Read, Step, is_inside, is_parameter
from codemods.model.backward_paths import path_with_listed
from codemods.model.order import condition
from codemods.model.program import Program

_LINEAR = ("attr", "each", "item", "all_reduce", "/", "*", ".div_", ".mul_", ".copy_", ".view", "_dense_tensors")


@dataclass(frozen=True)
class Unscaling:
    """The statement at `place` reads gradients that `step` will use. `for_good`: nothing is added to them after."""

    place: Place
    step: Step
    read: Read
    for_good: bool
    holds_step: bool = False  # or a backward pass, as in `if clip_grad_norm_(...) < limit: optimizer.step()`


@dataclass
class Schedule:
    feeds: dict[Step, list[Backward]] = field(default_factory=dict)
    plain: list[Backward] = field(default_factory=list)  # unscaled in the old script, and to be scaled now
    optional: set[Step] = field(default_factory=set)  # may find no gradients
    self_updating: set[Step] = field(default_factory=set)  # optional, with no other step to share an update with
    updates: list[Place] = field(default_factory=list)  # each is followed by `update()`
    skips: list[Place] = field(default_factory=list)  # exits between `unscale_` and the step
    unscalings: list[Unscaling] = field(default_factory=list)
    input_grads: list[Op] = field(default_factory=list)  # were at their true size, and now are scaled
    out_of_turn: list[Step] = field(default_factory=list)  # the scale may change while their gradients wait
    never_reset: list[Step] = field(default_factory=list)
    together: list[list[Step]] = field(default_factory=list)


def schedule(program: Program) -> Schedule:
    return Scheduler(program).plan()


class Scheduler:
    def __init__(self, program: Program) -> None:
        self._trace, self._gradients = program.trace, program.derive(Gradients)
        self._order, self._found = self._gradients.order, Schedule()
        self._backward_times = [backward.time for backward in self._gradients.backwards]
        self._times = sorted([*self._backward_times, *(step.time for step in self._gradients.steps)])
        self._read_ops = {read.op for read in self._gradients.reads}

    def plan(self) -> Schedule:
        found = self._found
        self._find_scaled()
        found.optional = {step for step, feeds in found.feeds.items() if not self._has_gradients(step, feeds)}
        found.never_reset = [step for step in found.feeds if not self._is_reset(step)]
        found.together = list(self.rounds(list(found.feeds)))
        for steps in found.together:
            self._place_update(steps)
        for step in found.feeds:
            found.unscalings += self.unscalings(
                step, found.feeds[step], step not in found.optional, self._gradients.reads
            )
        found.skips = [place for each in found.unscalings if each.for_good for place in self._skips(each)]
        found.input_grads = [op for op in self._gradients.grads if self._follows_plain_backward(op)]
        return found

    def feeding(self, step: Step) -> list[Backward]:
        reaching = [each for each in self._gradients.backwards if self._gradients.reaches(each, step, step.optimizers)]
        if not any(each.listed & step.optimizers for each in reaching):
            looping = (each for each in self._gradients.backwards if each.time > step.time and _share_loop(each, step))
            return reaching or [each for each in looping if each.listed & step.optimizers]
        elsewhere = [each for each in reaching if each.listed and not each.listed & step.optimizers]
        twins = [each for each in reaching if any(other.loss is each.loss for other in elsewhere)]
        return [each for each in reaching if each not in twins]

    def _find_scaled(self) -> None:
        """A step that gets scaled gradients needs all of them scaled, which may bring in further steps."""
        candidates = {step: self.feeding(step) for step in self._gradients.steps if not step.is_scaled}
        scaled = {each for each in self._gradients.backwards if each.listed}
        chosen: set[Step] = set()
        while fresh := [
            step for step, feeds in candidates.items() if step not in chosen and scaled.intersection(feeds)
        ]:
            chosen.update(fresh)
            scaled.update(each for step in fresh for each in candidates[step])
        self._found.feeds = {step: feeds for step, feeds in candidates.items() if step in chosen}
        self._found.plain = [each for each in self._gradients.backwards if each in scaled and each.scaled_by is None]

    def _has_gradients(self, step: Step, feeds: list[Backward]) -> bool:
        earlier = [each for each in feeds if each.time < step.time]
        if not any(each.listed & step.optimizers for each in earlier):
            return False
        if self._misses_weights(step, earlier):
            return False
        resets = (each for each in self._gradients.resets if not each.optimizers or each.optimizers & step.optimizers)
        if any(
            earlier[-1].time < each.time < step.time and not self._order.exclusive(each.place, step.place)
            for each in resets
        ):
            return False
        return self._order.surely((each.place for each in earlier), step.place)

    def _misses_weights(self, step: Step, feeds: list[Backward]) -> bool:
        """Whether only other losses get to the optimizer's weights."""
        program, ops = self._gradients.program, {each.op for each in feeds}
        reached = frozenset().union(*(path_with_listed(each) for each in program.backwards if each.op in ops))
        held = [each.weights for each in program.optimizers if each.value in step.optimizers]
        is_seen = reached and not any(type(each) is Op and is_third_party(each.name) for each in reached)
        return bool(is_seen and held) and all(each and each.isdisjoint(reached) for each in held)

    def _is_stepped_again(self, step: Step, resets: list[Event]) -> bool:
        """Whether another step of the loop comes next, in this round or the following one, with no reset before it."""
        alike = (each for each in self._found.feeds if each.optimizers == step.optimizers and _share_loop(each, step))
        both_run = (each for each in alike if not self._order.exclusive(each.place, step.place))
        others = [each for each in both_run if each.node is not step.node]
        if later := next((each for each in others if each.time > step.time), None):
            adds = any(each.time > step.time for each in self._found.feeds[later])
            return adds and not any(step.time < each.time < later.time for each in resets)
        loops = [loop for loop in step.place.loops if others and loop in others[0].place.loops]
        gaps = [(step.time, loops[-1].end), (loops[-1].start, others[0].time)] if loops else []
        return bool(gaps) and not any(start < each.time < end for each in resets for start, end in gaps)

    def _is_reset(self, step: Step) -> bool:
        """A step leaves its gradients unscaled, so nothing may be added to them."""
        resets: list[Event] = [r for r in self._gradients.resets if not r.optimizers or r.optimizers & step.optimizers]
        if self._is_stepped_again(step, [*resets, *self._gradients.manual_resets]):
            return False
        fed = [loop for loop in step.place.loops if any(loop in each.place.loops for each in self._found.feeds[step])]
        loops = set((fed or step.place.loops)[-1:])  # and not a loop over the optimizers
        places = [each.place for each in (*resets, *self._gradients.manual_resets) if loops <= set(each.place.loops)]
        every_time = any(self._order.surely([step.place], each.place) for each in self._found.feeds[step])
        tests = (each for each in self._gradient_tests(step) if not _asks_for_overflow(each))
        if loops and not all(self._order.surely(places, each.place) for each in tests):
            return False  # they are unscaled for the test, and may stay if it skips the step
        is_manual = any(each.place in places for each in self._gradients.manual_resets)
        if every_time and loops and not is_manual:
            return self._order.surely(places, step.place, *(each.place for each in self._found.feeds[step][:1]))
        return bool(places) or not loops

    def rounds(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Groups of steps whose gradients exist at the same time, and so need the same scale."""
        current: list[Step] = []
        for step in steps:
            overlaps = current and any(each.time < current[-1].time for each in self.feeding(step))
            clashes = any(
                each.optimizers & step.optimizers or self._order.exclusive(each.place, step.place) for each in current
            )
            if current and (clashes or not overlaps or not _share_loop(current[-1], step)):
                yield current
                current = []
            current.append(step)
        if current:
            yield current

    def end_of_round(self, steps: list[Step]) -> Place:
        """The statement that holds the last step, in the innermost block that holds them all."""
        first, last = self._order.running(steps[0].time), self._order.running(steps[-1].time)
        depth = next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a is not b), len(last) - 1)
        for place in last[:depth]:
            is_loop = isinstance(place.statement, ast.For) and not self._order.spans(place, self._backward_times)
            if is_loop or any(guard.node is place.statement for guard in self._gradient_tests(steps[-1])):
                return place
        return last[depth]

    def _place_update(self, steps: list[Step]) -> None:
        found, end = self._found, self.end_of_round(steps)
        if len(steps) > 1 and self._may_leave_out_a_part(steps):
            found.optional.update(steps)
            certain = [step for step in steps if self._has_gradients(step, found.feeds[step])]
        else:
            certain = [step for step in steps if step not in found.optional]
        looks_first = any(self._gradient_tests(step) for step in certain)
        follows_all = all(self._order.surely([end], step.place) or self._gradient_tests(step) for step in steps)
        if follows_all and (looks_first or self._order.surely((step.place for step in certain), end)):
            found.updates.append(end)
            return
        found.out_of_turn += steps[1:]
        found.self_updating.update(found.optional.intersection(steps))
        found.updates += [self.end_of_round([step]) for step in steps if step not in found.optional]

    def _may_leave_out_a_part(self, steps: list[Step]) -> bool:
        """Whether some of the model may be frozen or skipped, so that one of several optimizers has no gradients."""
        if self._trace.named(".requires_grad_") or self._trace.writes_to("requires_grad"):
            return True
        loops = steps[0].place.loops
        calls = (op for op in self._trace.between(loops[-1].start if loops else 0, steps[0].time) if op.name == "call")
        return any(not self._order.surely([op.place], steps[0].place) for op in calls)

    def _gradient_tests(self, step: Step) -> list[Guard]:
        """Tests such as `if torch.isfinite(norm)`. The scale must back off even when they skip the step."""
        start = max((time for time in self._backward_times if time < step.time), default=step.time)

        def reads_gradients(guard: Guard) -> bool:
            recent = origins(guard.test, stop=lambda value: getattr(value, "time", 0) < start)
            return any(isinstance(each, Op) and each.time > start and each in self._read_ops for each in recent)

        return [guard for guard in step.place.guards if guard.place.time > start and reads_gradients(guard)]

    def unscalings(self, step: Step, feeds: list[Backward], may_be_final: bool, reads: list[Read]) -> list[Unscaling]:
        found: list[Unscaling] = []
        for read in reads:
            if not self._concerns(read, step, feeds):
                continue
            around = self.statement_around(read)
            is_sure = read.is_clip or read.op in self._gradients.grads
            place = around or (self._order.running(read.time)[-1] if is_sure else None)
            if place is not None and not any(each.place is place for each in found) and not self._only_averages(place):
                is_final = may_be_final and self._is_final(place, step, feeds)
                found.append(Unscaling(place, step, read, is_final, holds_step=around is None))
        return list(self._once(found))

    def _only_averages(self, place: Place) -> bool:
        """Gradients are best averaged while scaled: every rank then sees an overflow, and keeps the same scale."""
        ops = self._trace.between(place.time, self._trace.end_of(place))
        is_linear = all(op.name.endswith(_LINEAR) for op in ops if op in self._read_ops)
        return is_linear and any(op.name == "torch.distributed.all_reduce" for op in ops)

    def _once(self, candidates: list[Unscaling]) -> Iterator[Unscaling]:
        """A second `unscale_` raises, so one stands only if every later read is behind it or in another arm."""
        settled: list[Place] = []
        for index, each in enumerate(candidates):
            if self._order.surely(settled, each.place):
                continue
            finals = [
                other.place
                for other in candidates[index:]
                if other.for_good and (other is each or self._order.exclusive(each.place, other.place))
            ]
            later = (
                other.place for other in candidates[index + 1 :] if not self._order.exclusive(each.place, other.place)
            )
            for_good = each.for_good and all(self._order.surely(finals, place) for place in later)
            settled += [each.place] if for_good else []
            yield replace(each, for_good=for_good)

    def _concerns(self, read: Read, step: Step, feeds: list[Backward]) -> bool:
        """Whether the read may see scaled gradients of this optimizer, and this is the step to answer for it."""
        if read.optimizers and not read.optimizers & step.optimizers:
            return False
        if is_inside(read.place, *SCALE_LOSS) and not read.is_clip:
            return False  # apex had not unscaled them yet
        listing = [each for each in self._gradients.backwards if each.listed & step.optimizers]
        if not any(self._gradients.may_show(each, read, step.optimizers) for each in (*feeds, *listing)):
            return False
        own = [each for each in self._gradients.steps if each.optimizers & step.optimizers]
        if read.time > step.time:
            return not step.is_scaled and step is own[-1]
        return not self._order.surely((each.place for each in own if read.time < each.time < step.time), read.place)

    def statement_around(self, read: Read) -> Place | None:
        """The largest statement that holds the read but no backward pass or step."""
        return next(
            (place for place in self._order.running(read.time) if not self._order.spans(place, self._times)), None
        )

    def _is_final(self, place: Place, step: Step, feeds: list[Backward]) -> bool:
        if place.time > step.time or not set(place.loops) <= set(step.place.loops):
            return False
        later = (each for each in self._gradients.backwards if place.time < each.time < step.time)
        if any(
            not self._order.exclusive(each.place, place)
            and (each in feeds or not each.listed or each.listed & step.optimizers)
            for each in later
        ):
            return False
        excused = {condition(guard) for guard in self._gradient_tests(step)}
        return self._order.conditions(step.place) - excused <= self._order.conditions(place)

    def _skips(self, unscaling: Unscaling) -> Iterator[Place]:
        tests = [guard.node for guard in self._gradient_tests(unscaling.step) if guard.early]
        for leaving in self._trace.exits:
            is_between = unscaling.place.time < leaving.place.time < unscaling.step.time
            if (
                is_between
                and not isinstance(leaving.node, ast.Raise)
                and leaving.place.source.parents[leaving.node] in tests
            ):
                yield leaving.place

    def _follows_plain_backward(self, grad: Op) -> bool:
        earlier = [each for each in self._gradients.backwards if each.time < grad.time]
        if not earlier or earlier[-1] not in self._found.plain or is_parameter(grad.args[0]):
            return False
        return not any(each.listed and each.loss is earlier[-1].loss for each in earlier)


def _asks_for_overflow(guard: Guard) -> bool:
    def is_such(value: Value) -> bool:
        return type(value) is Op and value.name.endswith((".isfinite", ".isnan", ".isinf"))

    return all(any(map(is_such, origins(each))) for each in simple_tests(guard.test))


def _share_loop(first: Event, second: Event) -> bool:
    return bool(set(first.place.loops) & set(second.place.loops)) or not (first.place.loops or second.place.loops)
