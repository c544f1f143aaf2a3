"""A program's own DDP wrapper must see every trained weight, in every backward pass."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import SetArgument
from codemods.findings import Code
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.reducer import Reducer, lacks_wrapper, reducers, weights_outside
from codemods.rules.base import Proposal, propose

FROZEN = Code(
    "DDP320",
    "frozen-model-wrapped",
    "warning",
    "DDP refuses a model that has no weight to train. A teacher has no gradients to average, and needs no wrapper.",
    "Leave the model unwrapped, and move it and its inputs to the GPU yourself.",
)
UNUSED = Code(
    "DDP321",
    "unused-layer",
    "warning",
    "DDP waits for a gradient for every weight. When one gets none, the first step is not averaged, and the second "
    "raises an error about an unfinished reduction.",
    "Pass `find_unused_parameters=True`. Deleting or freezing the layer is quicker, if no checkpoint needs it.",
)
BYPASSED = Code(
    "DDP322",
    "wrapper-bypassed",
    "warning",
    "DDP averages gradients only after a forward pass through the wrapper. Without one nothing fails: each process "
    "trains a model of its own on its own shard.",
    "Call the wrapper itself in training, not `.module` or the model that was put into it. Average the results of "
    "`autograd.grad` yourself.",
)
OUTSIDE = Code(
    "DDP323",
    "weights-outside-wrapper",
    "warning",
    "Only the wrapper's weights are copied from rank 0 and have their gradients averaged. Any other trained weight "
    "silently becomes different in each process. So do all weights once the wrapped model is cast to another type, or "
    "loaded with `assign=True`.",
    "Build, cast and load the whole model before it is wrapped, or give the other weights a wrapper of their own.",
)
SECOND_BACKWARD = Code(
    "DDP324",
    "second-backward",
    "warning",
    "DDP averages only the first backward pass after a forward pass. The gradients of a second one stay local, and "
    "the processes silently drift apart.",
    "Add up the losses, and call `backward` once.",
)
LATE_FREEZE = Code(
    "DDP325",
    "frozen-or-thawed-after-wrap",
    "warning",
    "DDP notes which weights are trainable when it is built. One that is unfrozen later is silently never averaged, "
    "and one that is frozen later makes the second step raise.",
    "Set `requires_grad` before the wrap, or wrap the model again after the change.",
)
REENTRANT = Code(
    "DDP326",
    "reentrant-checkpoint",
    "warning",
    "The search for unused weights cannot see into a re-entrant checkpoint. It marks those weights as done, and the "
    "backward pass then raises that they are ready twice.",
    "Pass `use_reentrant=False`, or drop `find_unused_parameters`.",
)
NO_SYNC = Code(
    "DDP327",
    "misplaced-no-sync",
    "warning",
    "`no_sync` takes effect in the forward pass. Around `backward` alone it saves nothing, and around every forward "
    "pass it stops the averaging altogether.",
    "Put the forward and the backward pass under it, for all micro-batches but the last before a step.",
)
CODES = (FROZEN, UNUSED, BYPASSED, OUTSIDE, SECOND_BACKWARD, LATE_FREEZE, REENTRANT, NO_SYNC)


def failing_wraps(program: Program) -> Iterator[Proposal]:
    for each in program.derive(reducers):
        wrap = each.wrap
        if each.is_frozen:
            yield propose(FROZEN, wrap, "every weight of this model is frozen")
        if (layer := each.unused_layer) and isinstance(wrap.node, ast.Call):
            edit = SetArgument(wrap.place.source, wrap.node, "find_unused_parameters", "True")
            clashes = each.use.bypasses or program.trace.named("torch.utils.checkpoint.*")
            yield propose(UNUSED, wrap, f"the layer at {layer.place} is never used", *[edit] * (not clashes))
        if op := each.reentrant_checkpoint:
            yield propose(REENTRANT, op, f"the wrapper at {wrap.place} searches for unused weights")
        if op := each.idle_no_sync:
            yield propose(NO_SYNC, op, "the forward pass is outside this block, so gradients are sent all the same")
        if (switch := each.late_switch) and switch.to is False:
            yield propose(LATE_FREEZE, switch, f"these weights are frozen after the wrap at {wrap.place}")


def drifting_weights(program: Program) -> Iterator[Proposal]:
    ranks = program.derive(Ranks)
    if lacks_wrapper(program):
        yield propose(OUTSIDE, program.steps[0].op, "no wrapper holds the model, and nothing averages its gradients")
    if not ranks.wraps or program.leaves_data_parallel or ranks.average_by_hand:
        return
    for each in program.derive(reducers):
        yield from _unaveraged(each)
    for weight in weights_outside(program):
        yield propose(OUTSIDE, weight, "this is trained, but no wrapper holds it and nothing averages its gradient")


def _unaveraged(reducer: Reducer) -> Iterator[Proposal]:
    place = reducer.wrap.place
    if op := reducer.bypass:
        yield propose(BYPASSED, op, f"training never goes through the wrapper made at {place}")
    if backward := reducer.second_backward:
        yield propose(
            SECOND_BACKWARD, backward.op, f"the wrapper at {place} has had no forward pass since the last one"
        )
    if (switch := reducer.late_switch) and switch.to is True:
        yield propose(LATE_FREEZE, switch, f"these weights were frozen when the model was wrapped at {place}")
    if layer := reducer.late_layer:
        yield propose(OUTSIDE, layer, f"this is added after the wrap at {place}, so nothing averages its gradient")
    if op := reducer.late_change:
        yield propose(OUTSIDE, op, f"this replaces the weights that the wrapper at {place} averages")
    if op := reducer.taken_gradients:
        yield propose(BYPASSED, op, f"the wrapper at {place} averages only what `backward` computes")
    if op := reducer.endless_no_sync:
        yield propose(NO_SYNC, op, "every forward pass is in this block, so gradients are never averaged")
