"""Gradients that DDP does not average are averaged before they are used."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from codemods.edits import Edit, Insert, Replace, parts
from codemods.findings import Code
from codemods.index.memory import NONE
from codemods.index.names import GRADIENT
from codemods.index.syntax import argument_node, is_in_inner_scope, is_repeatable, statement_of
from codemods.index.values import Made, Op, Place, Value, key_of, options
from codemods.model.conditions import facts_of, needed_for
from codemods.model.facts import Backward, Optimizer, Step
from codemods.model.library_calls import may_read_gradients
from codemods.model.optimizer_lists import listing_of, steps_each
from codemods.model.perturbations import is_input, moves_samples
from codemods.model.program import Program
from codemods.model.set_order import weight_sets
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import exclusive
from codemods.rules.base import PARALLEL, Proposal, propose

NOT_AVERAGED = Code(
    "DDP140",
    "not-averaged",
    "warning",
    "DDP averages the gradients of its own model, once after each forward pass through it. Any other trained weight "
    "silently drifts apart between the processes.",
    "Average those gradients after the backward pass, before anything reads them.",
)
CANNOT_AVERAGE = Code(
    "DDP141",
    "cannot-average",
    "blocker",
    "Some gradients must be averaged before they are clipped or read. That needs the optimizer to be at hand there, "
    "with its weights in the same order in every process.",
    "Make the optimizer available where the backward pass is, and give it its weights from a list, not a set.",
)
CODES = (NOT_AVERAGED, CANNOT_AVERAGE)

_READERS = ("torch.nn.utils.clip_grad*", ".unscale_", "apex.amp.master_params", ".clip_master_grads")


def unsynchronised(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    synchrony = program.derive(Synchrony)
    is_by_hand = any(
        (use.is_trained or use.is_hidden) and use not in synchrony.reduced for use in synchrony.uses.values()
    )
    for step in program.steps:
        if program.is_resumed and _is_averaged(program, step):
            continue
        if synchrony.gets_local_gradients(step):
            yield propose(CANNOT_AVERAGE, step.op, "this steps on gradients that are copied from an unwrapped model")
            continue
        needy = [each for each in step.optimizers if synchrony.left_out(each) or (is_by_hand and not each.weights)]
        needy = [each for each in needy if not moves_samples(program, each)]
        if needy and (edits := _averaging(program, step, needy)):
            yield propose(
                NOT_AVERAGED, step.op, "DDP does not average every gradient of this optimizer", *edits, group=PARALLEL
            )
            yield from map(_in_one_order, program.derive(weight_sets))
        elif needy:
            yield propose(CANNOT_AVERAGE, step.op, "this optimizer's gradients are read before we can average them")


def read_without_a_step(program: Program) -> Iterator[Proposal]:
    """As for the importance of each weight, once a task is learnt."""
    if not program.leaves_data_parallel or program.is_resumed:
        return
    for optimizer in filter(program.derive(Synchrony).left_out, program.optimizers):
        last = max((step.op.time for step in program.steps if optimizer in step.optimizers), default=0)
        later = (each for each in program.backwards if last and each.op.time > last)
        backwards = [each for each in later if not optimizer.weights.isdisjoint(each.path)]
        reads = _gradient_reads(program, {*optimizer.weights}) if backwards else []
        for backward in backwards:
            if not (readers := [op for op in reads if op.time > backward.op.time]):
                continue
            if edit := _after(program, backward, [optimizer], readers, readers[0].place):
                yield propose(NOT_AVERAGED, readers[0], "this reads one process's gradients", edit, group=PARALLEL)
            else:
                yield propose(CANNOT_AVERAGE, readers[0], "these gradients are read where we cannot average them")


def clipped_without_a_step(program: Program) -> Iterator[Proposal]:
    """As when the optimizer has only the head, and all of the model is clipped."""
    clips = program.trace.named("torch.nn.utils.clip_grad_norm*")
    for op in clips if program.leaves_data_parallel and not program.is_resumed else ():
        if program.derive(Synchrony).clips_strays(op):
            written = argument_node(op.node, 0, "parameters")
            message = "this norm may take in gradients that the optimizer lacks, and that nothing averages"
            if written is None:
                yield propose(CANNOT_AVERAGE, op, message)
            else:
                edit = Replace(op.place.source, written, f"@with_mean_gradients($it{_next_stepped(program, op)})")
                yield propose(NOT_AVERAGED, op, message, edit, group=PARALLEL)


def _next_stepped(program: Program, clip: Op) -> str:
    """The gradients of the optimizer that is stepped next are averaged by now."""
    step = next((each for each in program.steps if each.op.time > clip.time), None)
    if step is None or step.op.place.context.entries != clip.place.context.entries:
        return ""
    spelled = program.trace.spellings(clip.place) if _is_only_run(program, clip.place) else ()
    names = (text for text, value in spelled if program.optimizers_of(value) == step.optimizers)
    return next((f", besides=[{name}]" for name in names), "")


def _is_only_run(program: Program, place: Place) -> bool:
    """In another run of the statement, a name may stand for something else."""
    return not program.is_shared(place.statement) and len(program.trace.runs[place.statement]) == 1


def _gradient_reads(program: Program, weights: set[Value]) -> list[Op]:
    grads = [op for op in program.trace.named("attr") if key_of(op) in GRADIENT]
    return [op for op in grads if not is_input(program, op.args[0], weights)]


def _in_one_order(weights: Made) -> Proposal:
    if type(weights) is not Op or not isinstance(weights.node, ast.Call):
        return propose(CANNOT_AVERAGE, weights, "each process would list this set's weights in an order of its own")
    edit = Replace(weights.place.source, weights.node.func, "@OrderedSet")
    return propose(NOT_AVERAGED, weights, "all processes must list these weights alike", edit, group=PARALLEL)


def _is_averaged(program: Program, step: Step) -> bool:
    given = (op.args[0] for op in program.trace.named("helper.average_gradients") if op.args and op.time < step.op.time)
    return set(step.optimizers) <= {optimizer for each in given for optimizer in program.optimizers_of(each)}


def _averaging(program: Program, step: Step, optimizers: list[Optimizer]) -> list[Edit]:
    weights = {weight for each in optimizers for weight in each.weights}
    earlier = [
        each
        for each in program.backwards
        if each.op.time < step.op.time and not exclusive(each.op.place, step.op.place)
    ]
    feeding = [each for each in earlier if not weights.isdisjoint(each.path)] or earlier
    spans = [(feeding[0].op.time, step.op.time - 1)] if feeding else []
    if not feeding and (loop := next(reversed(step.op.place.loops), None)):  # it takes the last round's gradients
        feeding = [each for each in program.backwards if loop in each.op.place.loops]
        spans = [(loop.start, step.op.time - 1), (feeding[0].op.time, loop.end)] if feeding else []
    reads = {*program.trace.named(*_READERS), *_gradient_reads(program, weights)}
    held = {each.value for each in program.optimizers}
    between = (op for span in spans for op in program.trace.between(*span))
    readers = [op for op in between if op in reads or may_read_gradients(op, held)]
    has_room = not is_in_inner_scope(step.op.place.source, step.op.node)
    has_room = has_room and not any(step.op.place.time < each.op.time < step.op.time for each in feeding)
    if has_room and not readers and step.receiver is not None and is_repeatable(step.receiver):
        code = f"@average_gradients($optimizer{_besides(program, step.op.place, optimizers)})"
        return [
            Insert(step.op.place.source, step.op.place.statement, code, order=-1, parts=parts(optimizer=step.receiver))
        ]
    receiver = step.op.argument(1, "optimizer") if step.scaler else step.op.args[0]
    edits = [_after(program, each, optimizers, [*readers, step.op], step.op.place, receiver) for each in feeding]
    return [edit for edit in edits if edit] if all(edits) else []


def _after(
    program: Program,
    backward: Backward,
    optimizers: list[Optimizer],
    readers: list[Op],
    use: Place,
    stepped: Value | None = None,
) -> Edit | None:
    trace = program.trace
    for place in reversed(backward.op.place.stack()):
        if any(place.time < op.time <= trace.end_of(place) for op in readers):
            break
        function = place.frame.function
        if isinstance(place.statement, ast.Return) or (function and isinstance(function.node, ast.Lambda)):
            continue
        statement, besides = _end_of(backward, place), _besides(program, place, optimizers)
        if steps_each(stepped, {*use.loops} - {*place.loops}):
            if listed := listing_of(program, stepped, place):
                code = f"for %optimizer in {listed}:\n    @average_gradients(%optimizer{besides})"
                return Insert(place.source, statement, code, after=True, order=-1)
            continue
        for text, value in trace.spellings(place):
            if set(optimizers) <= set(program.optimizers_of(value)):
                averaging = Insert(
                    place.source, statement, f"@average_gradients({text}{besides})", after=True, order=-1
                )
                return _if_it_exists(averaging, text, value, place, use)
    return None


def _end_of(backward: Backward, place: Place) -> ast.stmt:
    """A `scale_loss` block that holds nothing else goes with its backward pass."""
    if backward.scaled_by is None or place.frame is not backward.scaled_by.place.frame:
        return place.statement
    block = statement_of(place.source, backward.scaled_by.node)
    return block if len(getattr(block, "body", ())) == 1 else place.statement


def _if_it_exists(averaging: Insert, name: str, optimizer: Value, place: Place, use: Place) -> Edit | None:
    """An optimizer may be made, and stepped at `use`, only under an option."""
    own = [each for each in use.guards if each not in place.guards]
    if own and NONE in options(optimizer):
        return replace(averaging, code=f"if {name} is not None:\n    {averaging.code}")
    needed = needed_for(options(optimizer), place) if own else set()
    asking = [each for each in own if needed and facts_of([each]) & needed]
    for guard in (each for each in asking if each.place.frame is place.frame and facts_of([each]) <= needed):
        if isinstance(guard.node, ast.If) and is_repeatable(guard.node.test):
            code = f"if {'not ' * (not guard.taken)}$test:\n    {averaging.code}"
            return replace(averaging, code=code, parts=parts(test=guard.node.test))
    return None if asking else averaging


def _besides(program: Program, place: Place, optimizers: list[Optimizer]) -> str:
    """Averaging twice is harmless, but not free."""
    if not _is_only_run(program, place):
        return ""
    spelled = list(program.trace.spellings(place))
    wrappers = [
        use.wrap.value
        for use in program.derive(Synchrony).reduced
        if any(use.weights & each.weights for each in optimizers) and not needed_for(options(use.wrap.module), place)
    ]
    names = [next((text for text, value in spelled if options(value) == [wrapper]), "") for wrapper in wrappers]
    return f", besides=[{', '.join(filter(None, names))}]" if any(names) else ""
