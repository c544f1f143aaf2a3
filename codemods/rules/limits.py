"""What a DataParallel program may do that we cannot follow, or cannot keep."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from codemods.edits import Replace
from codemods.findings import Code
from codemods.index.names import INIT_GROUP
from codemods.index.objects import is_module
from codemods.index.values import Bound, Function, operands, origins, slot_name
from codemods.model.data import Data
from codemods.model.exactness import Exactness
from codemods.model.foreign_batches import foreign_batches, in_place_of_loaders
from codemods.model.forward_effects import (
    copies_with_graph,
    kept_attributes,
    kept_items,
    side_results,
    weights_set_by_samples,
)
from codemods.model.hooks import nonlinear_functions, nonlinear_hooks, steering_forward_hooks, steering_hooks
from codemods.model.late_values import late_wrappers
from codemods.model.needs import Needs
from codemods.model.partings import catchers
from codemods.model.program import Program
from codemods.model.shares import operand_node
from codemods.model.switches import Switches
from codemods.model.timeline import Timeline
from codemods.model.unfollowed import calls_in, classes_of
from codemods.model.unreached import unreached_wraps
from codemods.model.unseen_training import (
    UnseenTraining,
    hidden_changes,
    unclear_steps,
    unfollowed_outputs,
    without_a_path,
)
from codemods.rules.base import At, Proposal, propose
from codemods.source import Source

NO_TRAINING_LOOP = Code(
    "DDP190",
    "no-training-loop",
    "blocker",
    "The program wraps a model and seems to train it, but we cannot follow it from its start to the optimizer's step.",
    "Run ddpmigrate on the whole project. If a framework or a closure runs the step, "
    "migrate it with that framework's own DDP support.",
)
CAUGHT_STEP = Code(
    "DDP191",
    "caught-step",
    "blocker",
    "An error in the step is caught, and the loop goes on. When one process skips a step that the others take, "
    "their gradients are paired up wrongly, and the job hangs at its end.",
    "Let the error stop the job, or deal with bad samples in the dataset.",
)
UNSEEN_CODE = Code(
    "DDP192",
    "unseen-code",
    "warning",
    "Part of the training is in code that the project does not include. We assume that the batch is the first axis "
    "of what it takes and gives, that it writes no files and names no GPU, and that what it does to the model is the "
    "same in every process.",
    "Check that, or run `ddpmigrate verify`.",
)
OTHER_DDP_MODE = Code(
    "DDP193",
    "other-ddp-mode",
    "warning",
    "The script can also start DDP in a way of its own. We migrate its DataParallel path, "
    "and that mode would now start a second process group.",
    "Start it with torchrun and without that mode's options, and remove that code.",
)
CONSOLE_SCRIPT = Code(
    "DDP195",
    "console-script",
    "warning",
    "The training starts in a function that parses options, and that an installed command presumably calls.",
    "Start that command with `torchrun --standalone --nproc_per_node=gpu --no-python COMMAND`.",
)
FORWARD_HOOK = Code(
    "DDP196",
    "forward-hook",
    "blocker",
    "Under DataParallel a hook, like `forward`, ran once for each GPU, and what it kept depended on their number and "
    "order. Under DDP it sees one process's samples.",
    "Return the value from the model instead.",
)
UNREACHED_WRAP = Code(
    "DDP197",
    "unreached-wrap",
    "warning",
    "No script that we can follow gets to this wrap, so it is left as it is. A launcher library may call the code, "
    "or nothing may.",
    "If it is used for training, call that function from a script, and run ddpmigrate again.",
)
SWITCHED_OFF = Code(
    "DDP189",
    "switched-off",
    "note",
    "A constant in the source is taken as it stands, so a branch that it switches off is neither read nor migrated. "
    "Switched on afterwards, that code may train differently on several processes.",
    "If you change this value from run to run, make it an option before you migrate.",
)
GRADIENT_HOOK = Code(
    "DDP198",
    "gradient-hook",
    "blocker",
    "Under DDP a hook, like a custom `backward`, gets one process's gradient, before the averaging. Clipping that, "
    "adding to it or steering by it does not give what it gave for the whole batch's.",
    "Read or change a weight's `.grad` after the backward pass instead, or remove the hook.",
)
KEPT_STATE = Code(
    "DDP199",
    "state-kept-in-forward",
    "warning",
    "On several GPUs, DataParallel ran `forward` on copies, so what that assigned was gone by the next step. Under DDP "
    "it lasts, as it did on one GPU, and each process has its own. So it is with a list, a dict or a global, which "
    "the copies shared.",
    "A cache needs no change. For a counter, a flag or a running figure, check which of the two you meant.",
)
WEIGHTS_FROM_SAMPLES = Code(
    "DDP142",
    "weights-from-samples",
    "blocker",
    "When `forward` changes weights in place, DataParallel kept the first GPU's. Under DDP each process keeps its own, "
    "and the models drift apart.",
    "Set the weights before the wrap, or outside `forward`.",
)
CODES = (
    KEPT_STATE,
    WEIGHTS_FROM_SAMPLES,
    GRADIENT_HOOK,
    UNREACHED_WRAP,
    SWITCHED_OFF,
    FORWARD_HOOK,
    CONSOLE_SCRIPT,
    NO_TRAINING_LOOP,
    CAUGHT_STEP,
    UNSEEN_CODE,
    OTHER_DDP_MODE,
)
_COUNTING_METRIC = re.compile(
    r"(torchmetrics|ignite\.metrics)\..*(ConfusionMatrix|StatScores|SumMetric|CatMetric|Inception(Distance|Score))$"
)


def unreached(source: Source, wrap: ast.expr) -> Proposal:
    return Proposal(UNREACHED_WRAP, source, wrap, "we cannot see what runs this")


def unfollowed(program: Program) -> Iterator[Proposal]:
    wraps = [wrap for wrap in program.data_parallel_wraps if not wrap.place.dormant]
    yield from (unreached(source, call) for source, call in program.derive(unreached_wraps))
    if not wraps:
        off = (each for each in program.all_wraps if any(g.dormant and g.as_before for g in each.place.guards))
        for wrap in (each for each in off if each.is_data_parallel):
            yield propose(UNREACHED_WRAP, wrap, "this is reached only with the options of the script's own DDP mode")
        return
    if program.trace.is_open and program.trains and program.trace.named(".parse_args"):
        yield propose(CONSOLE_SCRIPT, wraps[0], "nothing in the project calls the function that starts this training")
    elif program.trace.is_open and program.trains:
        yield propose(NO_TRAINING_LOOP, wraps[0], "no script in the project starts this training")
    elif not any(each.trains for each in (program, *program.others_at(wraps[0].place.statement))):
        missing = "optimizer step" if program.backwards else "backward pass"
        if UnseenTraining(program).is_likely():
            yield propose(NO_TRAINING_LOOP, wraps[0], f"we cannot find this model's {missing}")


def lost_outputs(program: Program) -> Iterator[Proposal]:
    """A model that is run and stepped would get no averaging if we took it for one that is not trained."""
    for op in unfollowed_outputs(program) if program.leaves_data_parallel else ():
        yield propose(NO_TRAINING_LOOP, op, "we cannot follow this model's output to a loss")
    for wrapper in late_wrappers(program) if program.leaves_data_parallel else ():
        yield propose(NO_TRAINING_LOOP, wrapper, "this replaces a model that the loop has begun to train")


def gradient_hooks(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    for op in nonlinear_hooks(program):
        yield propose(GRADIENT_HOOK, op, "this hook does more than scale or mask a gradient")
    for op in steering_hooks(program, program.derive(Needs).sinks):
        yield propose(GRADIENT_HOOK, op, "what this hook notes of a gradient steers the training")
    for op in nonlinear_functions(program):
        yield propose(GRADIENT_HOOK, op, "this function's `backward` bounds, normalises or ignores its gradient")


def forward_hooks(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    steering = steering_forward_hooks(program, program.derive(Needs).sinks)
    for op in program.trace.named("hooked"):
        if op in program.training_inputs and not program.wrapped_parts.isdisjoint(origins(op.args[0])):
            yield propose(FORWARD_HOOK, op, "the loss uses what this hook keeps")
        elif op in steering:
            yield propose(FORWARD_HOOK, op, "what this hook notes of the samples steers the training")


def unfollowed_steps(program: Program) -> Iterator[Proposal]:
    for step in program.steps if program.leaves_data_parallel else ():
        if any(isinstance(each, (Function, Bound)) for each in operands(step.op)):
            yield propose(NO_TRAINING_LOOP, step.op, "the optimizer runs this closure, and we cannot tell when")
        classes = classes_of(*(each.value for each in step.optimizers))
        if any(call.name == "torch.autograd.grad" for cls in classes for call in calls_in(cls, "step")):
            yield propose(NO_TRAINING_LOOP, step.op, "the optimizer takes gradients of its own, which nothing averages")
    for op in without_a_path(program) if program.leaves_data_parallel else ():
        yield propose(NO_TRAINING_LOOP, op, "we cannot see where this loss gets its gradient")
    for op in unclear_steps(program) if program.leaves_data_parallel else ():
        yield propose(NO_TRAINING_LOOP, op, "we cannot tell which optimizers this steps")


def forward_effects(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    for write in kept_attributes(program):
        name = slot_name(write.key)
        fate = "will now last" if is_module(write.owner) or name == "data" else "is no longer shared by the GPUs"
        yield propose(KEPT_STATE, At(write.node or write.place.statement, write.place), f"`{name}` {fate}")
    for op in copies_with_graph(program):
        written = operand_node(op, 0)
        edits = [Replace(op.place.source, written, "@without_graphs($it)")] if written else []
        message = "what `forward` leaves on this model now lasts, and cannot be copied"
        yield propose(KEPT_STATE, op, message, *edits)
    for op in kept_items(program):
        yield propose(KEPT_STATE, op, "this reads a list that the GPUs no longer fill together")
    for op in program.trace.named("torch.nn.utils.prune.l*", "torch.nn.utils.prune.global_unstructured"):
        if program.derive(Timeline).in_training_loop(op.place):
            yield propose(KEPT_STATE, op, "a second pruning now sees the weights of the last forward pass")
    for op in side_results(program):
        yield propose(FORWARD_HOOK, op, "the loss uses this, though the model does not return it")
    for op in weights_set_by_samples(program):
        yield propose(
            WEIGHTS_FROM_SAMPLES, op, "each process would set these weights from its own samples or random numbers"
        )


def assumptions(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    trace, first = program.trace, program.backwards[0].op
    if unseen := program.derive(Data).unseen_code():
        yield propose(UNSEEN_CODE, first, f"we cannot see {', '.join(f'`{name}`' for name in unseen[:4])}")
    for op in foreign_batches(program):
        message = f"we cannot see whether `{op.name}` gives all processes the same batches; if not, the script stops"
        yield propose(UNSEEN_CODE, op, message)
    for made in in_place_of_loaders(program) if not program.derive(Exactness).whole_batch else ():
        yield propose(UNSEEN_CODE, made, "if training walks this, nothing divides its batches between the processes")
    for op in hidden_changes(program):
        yield propose(UNSEEN_CODE, op, "this library has the model, and may change it differently in each process")
    for op in trace.where(_COUNTING_METRIC.match):
        if "sync_on_compute" not in op.kwargs:
            remedy = ": pass `sync_on_compute=False`" * op.name.startswith("torchmetrics.")
            yield propose(UNSEEN_CODE, op, f"in evaluation this now counts each sample once for each process{remedy}")
    unused = [wrap.init for wrap in program.all_wraps if not wrap.is_data_parallel]
    for op in (trace.named(INIT_GROUP, dormant=True) or unused) if not program.is_distributed else ():
        yield propose(OTHER_DDP_MODE, op, "this is not how the migrated script starts its processes")


def switched_off(program: Program) -> Iterator[Proposal]:
    for switch in Switches(program).find() if program.leaves_data_parallel else ():
        message = f"`{ast.unparse(switch.node)}` is set at {switch.set_at}, so one branch is not migrated"
        yield propose(SWITCHED_OFF, switch, message)


def caught_steps(program: Program) -> Iterator[Proposal]:
    for block, catcher in catchers(program) if program.leaves_data_parallel else ():
        yield propose(CAUGHT_STEP, At(block.node, block.place), f"{catcher} lets one process skip a step")
