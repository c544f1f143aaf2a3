"""Mistakes in code that already uses autocast and a GradScaler."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.index.values import Const, Loop, Op, Place, Value, Within, is_op, key_of, options, origins
from codemods.model.amp_gradients import Backward, Gradients, Step, is_inside, is_scaler
from codemods.model.amp_regions import AUTOCASTS, autocast_at, is_loss_layer
from codemods.model.amp_schedule import Scheduler, Unscaling
from codemods.model.facts import module_calls
from codemods.model.parameters import is_opaque, weights_of
from codemods.model.program import SCALERS, Program
from codemods.model.ranks import setting

_PLAIN_MANAGERS = (
    "torch.no_grad",
    "torch.enable_grad",
    "torch.set_grad_enabled",
    ".no_sync",
    "builtins.open",
    "tqdm.tqdm",
)
_CLAMPS = (".clamp_", ".clip_", ".clamp", "torch.clamp")
_APEX_TRACES = re.compile(rb"""amp\.state_dict\(|["']O[0-3]["']""")


class NativeAmp:
    def __init__(self, program: Program) -> None:
        self._program, self._gradients = program, program.derive(Gradients)
        self._order, self.scheduler = self._gradients.order, Scheduler(program)
        self.scaled = [
            each
            for each in self._gradients.backwards
            if each.scaled_by and each.scaled_by.name == ".scale" and is_scaler(each.scaled_by.args[0])
        ]
        self.steps = [each for each in self._gradients.steps if each.is_scaled]
        self.unscales, self.updates, self._scale_reads = (
            [op for op in self._gradients.ops(name) if is_scaler(op.args[0])]
            for name in (".unscale_", ".update", ".get_scale")
        )

    def _feeding(self, step: Step) -> list[Backward]:
        return [each for each in self.scaled if self._gradients.reaches(each, step, step.optimizers)]

    def _unscales_of(self, step: Step, start: int, end: int) -> list[Op]:
        own = (op for op in self.unscales if start < op.time < end)
        return [op for op in own if self._gradients.optimizers_in(op.argument(1, "optimizer")) & step.optimizers]

    def scaled_clips(self) -> Iterator[tuple[Unscaling, list[Op]]]:
        """Clips of gradients that are still scaled, each with the `unscale_` calls that come too late."""
        for step in self.steps:
            feeds = self._feeding(step)
            clips = [
                read
                for read in self._gradients.reads
                if feeds
                and read.op
                and (read.is_clip or read.op.name in _CLAMPS)
                and not is_inside(read.place, "helper.unscaled_gradients")
                and not self._unscales_of(step, feeds[0].time, read.time)
                and not any(feeds[0].time < op.time < read.time for op in self._scale_reads)
                and set(origins(*read.op.args[1:], *read.op.kwargs.values())).isdisjoint(self._scale_reads)
                and not self._is_for_the_other_mode(read.place, feeds)
            ]
            for each in self.scheduler.unscalings(step, feeds, True, clips):
                yield each, self._unscales_of(step, each.read.time, step.time)

    def _is_for_the_other_mode(self, place: Place, feeds: list[Backward]) -> bool:
        """Whether it may be in the float32 arm of a test that is spelled unlike the one around the scaled backward."""
        plain = [each for each in self._gradients.backwards if each.scaled_by is None and each.time < place.time]
        is_conditional = not self._order.surely((each.place for each in feeds), place)
        return (
            is_conditional
            and any(each.loss is feeds[-1].loss for each in plain)
            and any(not g.taken for g in place.guards if not g.early and g.place.time > feeds[-1].time)
        )

    def repeated_unscales(self) -> Iterator[Op]:
        for step in self.steps:
            feeds = self._feeding(step)
            for op in self._unscales_of(step, feeds[-1].time, step.time) if feeds else ():
                counts = (
                    g
                    for g in step.place.guards
                    if any(is_op(each, "%") for each in origins(g.test, ends=("%", "call")))
                )
                if self._order.surely([op.place], feeds[-1].place) and any(g.place.time > op.time for g in counts):
                    yield op

    def plain_steps(self) -> Iterator[tuple[Step, Step | Backward]]:
        """Each with the scaled step that it repeats, or else with the scaled backward pass that feeds it."""
        for step in (each for each in self._gradients.steps if not each.is_scaled):
            twins = [
                each
                for each in self.steps
                if each.optimizers & step.optimizers and each.place.loops == step.place.loops
            ]
            for twin in twins:
                times = sorted((twin.time, step.time))
                is_apart = any(times[0] < each.time < times[1] for each in self._gradients.backwards)
                if not is_apart and self._order.surely([step.place], twin.place):
                    yield step, twin
            feeds = [each for each in self._feeding(step) if self._order.surely([step.place], each.place)]
            is_by_hand = feeds and (self._scale_reads or self._unscales_of(step, feeds[0].time, step.time))
            if feeds and not twins and not is_by_hand and self._trains(feeds[-1], step):
                yield step, feeds[-1]

    def _trains(self, backward: Backward, step: Step) -> bool:
        """Whether the loss is sure to depend on a weight that the step changes."""
        path = self._program.path_of(backward.loss) if backward.loss else frozenset()
        return any(each.value in step.optimizers and each.weights & path for each in self._program.optimizers)

    def plain_backwards(self) -> Iterator[tuple[Backward, Step, bool]]:
        """Each with the scaled step that it feeds, and whether its loss also has a scaled backward pass."""
        for backward in (each for each in self._gradients.backwards if each.scaled_by is None):
            for step in self.steps:
                feeds = (
                    self._gradients.reaches(backward, step, step.optimizers)
                    and backward.place.loops[:1] == step.place.loops[:1]
                )
                is_sure = feeds and self._order.surely([backward.place], step.place) and self._trains(backward, step)
                if is_sure and backward.loss:
                    if not any(is_op(each, ".scale", ".get_scale") for each in origins(backward.loss)):
                        yield backward, step, any(each.loss is backward.loss for each in self.scaled)
                    break

    def missing_updates(self) -> Iterator[tuple[Step, Place]]:
        for steps in self.scheduler.rounds(self.steps):
            loops = steps[-1].place.loops
            if loops and not any(loops[-1] in op.place.loops for op in self.updates):
                yield steps[-1], self.scheduler.end_of_round(steps)

    def too_wide(self) -> Iterator[tuple[Within, Step, bool]]:
        """Autocast blocks that hold a step, and whether the forward passes after that step are in the block too."""
        for step in self._gradients.steps:
            block = autocast_at(step.place)
            if block and isinstance(block.value, Op) and "cache_enabled" not in block.value.kwargs:
                inner = step.place.context.entries[step.place.context.entries.index(block) :]
                later = self._program.trace.between(step.time, self._program.trace.end_of(block.place))
                yield (
                    block,
                    step,
                    any(isinstance(each, Loop) for each in inner) or any(op.name == "call" for op in later),
                )

    def forwards_without_autocast(self) -> Iterator[Op]:
        path = {value for each in self.scaled if each.loss for value in self._program.path_of(each.loss)}
        calls = [op for op in self._gradients.ops("call") if not is_loss_layer(op.args[0])]
        training = [op for op in calls if op in path or op.result in path]
        covered = {op for op in training if not _is_plain(op.place)}
        covered |= {
            outer
            for op in self._program.trace.ops
            if op in path and not _is_plain(op.place)
            for outer in module_calls(op.place)
        }
        halves = {each for op in covered if autocast_at(op.place) for each in (op, op.result)}
        upcast = {op.args[0] for op in self._gradients.ops(".float", ".to", ".type", ".type_as")}
        for op in (each for each in training if each not in covered and not module_calls(each.place)):
            weights = weights_of(op.args[0])
            gets_half = any(each in halves and each not in upcast for value in op.args[1:] for each in options(value))
            if weights and not any(map(is_opaque, weights)) and (not covered or gets_half):
                yield op

    def scalers_of_one_step(self) -> Iterator[Op]:
        if any(op.argument(1, "new_scale") for op in self.updates) or self._gradients.ops(".load_state_dict"):
            return  # the script may give each its scale
        for step in (each for each in self.steps if each.place.loops):
            match options(step.op.args[0]):
                case [Op() as made] if made.name in SCALERS and step.place.loops[-1] in made.place.loops:
                    yield made

    def unscaled_in_float16(self) -> Iterator[Within]:
        """Autocast blocks that training goes through, in a program that nowhere scales a loss."""
        program = self._program
        is_scaled_by_hand = any(is_op(each.loss, "*") for each in program.backwards)
        if not is_scaled_by_hand and not program.trace.named(*SCALERS, ".scale", "apex.*", dormant=True):
            calls = (op for op in self._gradients.ops("call") if {op, op.result} & program.gradient_path)
            blocks = {block.node: block for op in calls if (block := autocast_at(op.place))}
            yield from (each for each in blocks.values() if all(map(_is_float16, options(each.value))))

    def apex_states(self) -> Iterator[Op]:
        """Loads of a checkpoint's `amp` entry, where apex's manual put its state, in a project that has used apex."""
        for op in self._gradients.ops(".load_state_dict"):
            saved = op.argument(1, "state_dict")
            if not is_scaler(op.args[0]) or not isinstance(saved, Op) or not isinstance(op.node, ast.Call):
                continue
            is_checked = any(_asks_for_layout(guard.test) for guard in op.place.guards)
            is_tried = any(each.value is None for each in op.place.context.blocks)
            if (
                key_of(saved) == "amp"
                and not is_checked
                and not is_tried
                and any(map(_APEX_TRACES.search, self._program.project.files.values()))
            ):
                yield op


def _is_float16(manager: Value) -> bool:
    if type(manager) is not Op or manager.name not in AUTOCASTS or "**" in manager.kwargs:
        return False
    is_cuda = manager.name.startswith("torch.cuda") or setting(manager, "device_type", 0) == "cuda"
    dtype = manager.argument(1, "dtype")
    return is_cuda and (dtype is None or getattr(dtype, "name", "") in ("torch.float16", "torch.half"))


def _is_plain(place: Place) -> bool:
    """Whether we know every context manager around `place`, and none is autocast."""
    managers = (entry.value for entry in place.context.blocks if entry.value)
    names = (getattr(each, "name", "") for value in managers for each in options(value))
    return all(name in _PLAIN_MANAGERS or name.startswith(("builtins.", "helper.")) for name in names)


def _asks_for_layout(test: Value) -> bool:
    return any(
        isinstance(each, Const) and each.value in ("scale", "loss_scaler0", "_growth_tracker") for each in origins(test)
    )
