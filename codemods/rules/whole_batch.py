"""Losses, decisions and saved figures stay those of the whole batch."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import DropArgument, Edit, Insert, Replace, parts
from codemods.findings import Code
from codemods.index.values import is_op
from codemods.model.assumed_shapes import assumed_shapes
from codemods.model.batch_flow import Gathering, Reduction
from codemods.model.data import Data
from codemods.model.equal_parts import has_equal_gradients, has_equal_shapes
from codemods.model.exactness import Exactness
from codemods.model.joint_totals import joint_totals
from codemods.model.program import Program
from codemods.model.shares import Fix
from codemods.rules.base import PARALLEL, At, Proposal, propose
from codemods.rules.sampler import has_equal_parts

PART_OF_BATCH = Code(
    "DDP130",
    "part-of-batch",
    "warning",
    "DDP averages the processes' gradients, which is right only for a plain mean over equal parts. A summed loss, "
    "a masked or weighted mean, or a total that feeds a decision, is silently one process's part.",
    "Add the sums and counts up over the processes before they are combined.",
)
ACROSS_SAMPLES = Code(
    "DDP131",
    "across-samples",
    "warning",
    "DataParallel gathered the outputs, so this code saw the whole batch. Under DDP it sees one process's samples: "
    "a contrastive loss has fewer negatives, and a BatchNorm outside the wrapper other statistics.",
    "Gather the tensors from all processes, with their gradients.",
)
WHOLE_BATCH_LOOP = Code(
    "DDP132",
    "whole-batch-loop",
    "note",
    "Where no smaller change is sure to be exact, every process runs the loop on the whole batch, and only the "
    "model's work is split, as under DataParallel. That is exact, but batches and outputs are exchanged at each step.",
    "For more speed, make the named line work on each sample alone, and check that with `ddpmigrate verify`.",
)
SHARED_DECISION = Code(
    "DDP133",
    "shared-decision",
    "warning",
    "Processes that differ by a rounding error, the clock or a random draw may decide differently. One then stops "
    "or changes its rate alone, and the job hangs or drifts apart.",
    "Let rank 0 decide for all.",
)
NEEDS_WHOLE_BATCH = Code(
    "DDP134",
    "needs-whole-batch",
    "blocker",
    "The script has a DDP branch of its own, which does not compute what its DataParallel branch does.",
    "Make the two branches alike. Or remove the DDP branch to keep DataParallel's results, or remove the "
    "`DataParallel`.",
)
PADDED_PER_RANK = Code(
    "DDP135",
    "padded-per-rank",
    "note",
    "Each process pads to the longest of its own samples. A model that masks its padding does not notice.",
    "If padding reaches the loss or the model's statistics, pad to a fixed length.",
)
COLLATED_PER_RANK = Code(
    "DDP153",
    "collated-per-rank",
    "warning",
    "In the script's own DDP branch, the collate function gets one process's samples. If it blends or drops them, or "
    "draws once for all of them, it gives another batch than it gave DataParallel.",
    "Check that it treats each sample alone. If it does not, remove the DDP branch and run ddpmigrate again.",
)
PRINTED_PART = Code(
    "DDP136",
    "printed-part",
    "note",
    "A training figure that is only printed or logged is now that of rank 0's part of the batch. Adding it up over "
    "the processes would slow every step. So is one that a script's own DDP branch saves on rank 0 alone.",
    "Average it over the processes if you need the exact figure.",
)
RESUMED = Code(
    "DDP137",
    "resumed-migration",
    "warning",
    "An earlier run, such as one with `--partial`, has adapted this program's batch sizes, losses and decisions. "
    "Doing so twice would change the training, so this run leaves them alone, and misses any that were added since.",
    "If you have changed those, rewrite the original program instead. Run `ddpmigrate verify OLD NEW`.",
)
ASSUMED_SHAPE = Code(
    "DDP138",
    "assumed-shape",
    "note",
    "We cannot see the shape of this part of a batch, and assume that it has a second axis. If it has one number for "
    "each sample, `dim=-1` is the batch's axis, and shapes `(n, 1)` and `(n,)` set every sample against every other. "
    "Either would now see one process's samples.",
    "If it is flat, write `dim=0`, or squeeze the column: a loss that was broadcast was wrong before.",
)
CODES = (
    ASSUMED_SHAPE,
    RESUMED,
    PRINTED_PART,
    PART_OF_BATCH,
    ACROSS_SAMPLES,
    WHOLE_BATCH_LOOP,
    SHARED_DECISION,
    NEEDS_WHOLE_BATCH,
    PADDED_PER_RANK,
    COLLATED_PER_RANK,
)

_WAYS = {
    Fix.SUM: ("@sum_over_ranks($it)", "this is one process's part of a total"),
    Fix.MEAN: ("@mean_over_ranks($it)", "this is the mean of one process's samples"),
    Fix.SIZE: ("$it * @get_world_size()", "this counts one process's samples"),
    Fix.TIMES: ("$it * @get_world_size()", "this loss is a sum, and DDP averages gradients"),
    Fix.PER_RANK: ("@per_rank($it)", "this is the size of the whole batch"),
    Fix.SHARE: ("@from_rank_zero($it)", "the processes may differ on this"),
    Fix.GRADIENTS: ("@mean_of_gradients($it)", "these are the gradients of one process's samples"),
    Fix.WEIGH_MEAN: ("@whole_batch_mean", "each process has its own number of terms in this mean"),
    Fix.WEIGH_LOSS: ("@whole_batch_loss", "each process has its own number of terms in this loss"),
    Fix.WEIGH_CLASSES: ("@whole_batch_class_loss", "this loss divides by the weight of one process's targets"),
}


def same_mathematics(program: Program) -> Iterator[Proposal]:
    if not program.leaves_data_parallel:
        return
    exactness, data = program.derive(Exactness), program.derive(Data)
    if (reason := exactness.whole_batch) is not None:
        if program.is_distributed and not program.is_resumed:
            yield propose(NEEDS_WHOLE_BATCH, reason, reason.text)
        else:
            yield propose(
                WHOLE_BATCH_LOOP, reason, f"every process runs the loop on the whole batch, since {reason.text}"
            )
    if program.is_resumed:
        yield propose(RESUMED, program.data_parallel_wraps[0], "we take the losses and batch sizes as migrated")
    together = joint_totals(program, exactness.reductions)
    for each in exactness.reductions:
        if _is_decided(program, each):
            continue
        code = SHARED_DECISION if each.fix is Fix.SHARE else PART_OF_BATCH
        is_exclusive = each.fix in (Fix.SUM, Fix.SIZE, Fix.TIMES, Fix.PER_RANK)
        edits = _summed_together(each, together[each]) if each in together else [_reduced(each)]
        yield propose(code, each, _WAYS[each.fix][1], *edits, group=PARALLEL, exclusive=is_exclusive)
    for gathering in exactness.gatherings:
        at = At(gathering.place.statement, gathering.place)
        gathered = _gathered_in_one if _is_plain(program, exactness, gathering) else _gathered
        edits = list(gathered(gathering, exactness.gathered_if[gathering]))
        yield propose(
            ACROSS_SAMPLES, at, "this needs the samples of all processes", *edits, group=PARALLEL, exclusive=True
        )
    if (shown := exactness.printed_part()) is not None:
        yield propose(PRINTED_PART, shown, "this shows rank 0's part of the batch")
    for op in exactness.saved_parts():
        yield propose(PRINTED_PART, op, "this saves a figure of rank 0's part of the batch")
    for guard in exactness.lone_decisions():
        yield propose(PART_OF_BATCH, guard, "rank 0 decides what to write on its own part of the batch")
    for op, assumption in assumed_shapes(exactness.flow) if exactness.flow else ():
        yield propose(ASSUMED_SHAPE, op, f"we assume that {assumption}")
    for loader in data.training_loaders if reason is None else ():
        if (collating := data.collating(loader)).pads or collating.blends:
            code = COLLATED_PER_RANK if collating.blends else PADDED_PER_RANK
            yield propose(code, loader.init, "the collate function now sees one process's samples")


def _is_test(each: Reduction) -> bool:
    return each.fix is Fix.SHARE and getattr(each.place.source.parents[each.node], "test", None) is each.node


def _is_decided(program: Program, each: Reduction) -> bool:
    return _is_test(each) and any(
        is_op(op, "helper.decided_by_rank_zero") for op in program.trace.by_node.get(each.node, ())
    )


def _summed_together(each: Reduction, group: list[Reduction]) -> list[Edit]:
    names = list(dict.fromkeys(ast.unparse(other.node) for other in group))
    listed, first = ", ".join(names), group[0].place
    code = f"{', '.join(f'%all_{name}' for name in names)} = @gather_totals({listed})"
    code += f" if {each.only_if} else ({listed})" * bool(each.only_if)
    return [
        Insert(first.source, first.statement, code, order=1),
        Replace(first.source, each.node, f"%all_{ast.unparse(each.node)}"),
    ]


def _reduced(each: Reduction) -> Edit:
    code, call = "@decided_by_rank_zero($it)" if _is_test(each) else _WAYS[each.fix][0], each.node
    named: dict[str, ast.expr] = {}
    if "$it" not in code:
        assert isinstance(call, ast.Call)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) and not call.args else call.func
        given = call.args if each.fix is Fix.WEIGH_MEAN and call.args else [receiver, *call.args]
        named = {f"a{index}": node for index, node in enumerate([*given, *(k.value for k in call.keywords)])}
        labels = [""] * len(given) + [f"{k.arg}=" if k.arg else "**" for k in call.keywords]
        code += f"({', '.join(f'{label}${name}' for label, name in zip(labels, named, strict=True))})"
    code += f" if {each.only_if} else $it" * bool(each.only_if)
    return Replace(each.place.source, call, code, parts=parts(**named))


def _gathered(gathering: Gathering, only_if: str) -> Iterator[Edit]:
    def joined(code: str, stacks: int) -> str:
        return f"@gather_stacked({code}, {stacks})" if stacks else f"@gather_batch({code})"

    source, names = gathering.place.source, gathering.names
    for argument, stacks in zip(gathering.arguments, gathering.stacks, strict=False):
        yield Replace(source, argument, joined("$it", stacks) + f" if {only_if} else $it" * bool(only_if))
    if names:
        yield _assigned(gathering, ", ".join(map(joined, names, gathering.stacks)), only_if)


def _is_plain(program: Program, exactness: Exactness, gathering: Gathering) -> bool:
    """Whether `gather_equal` is exact in every run of this gathering."""
    flow, runs = exactness.flow, [each for each in exactness.gatherings if each.node is gathering.node]
    return (
        flow is not None
        and not any(gathering.stacks)
        and not program.is_shared(gathering.place.statement)
        and has_equal_parts(program)
        and all(has_equal_shapes(program, each) and has_equal_gradients(program, flow, each) for each in runs)
    )


def _gathered_in_one(gathering: Gathering, only_if: str) -> Iterator[Edit]:
    source, call, arguments = gathering.place.source, gathering.node, gathering.arguments
    if gathering.names:
        yield _assigned(gathering, f"@gather_equal({', '.join(gathering.names)})", only_if)
    elif isinstance(call, ast.Call) and not only_if and _are_neighbours(call, arguments):
        others = {f"a{index}": node for index, node in enumerate(arguments[1:])}
        code = f"*@gather_equal($it, {', '.join(f'${name}' for name in others)})"
        yield Replace(source, arguments[0], code, parts=parts(**others))
        yield from (DropArgument(source, call, node) for node in others.values())
    else:
        code = "@gather_equal($it)" + f" if {only_if} else $it" * bool(only_if)
        yield from (Replace(source, node, code) for node in arguments)


def _are_neighbours(call: ast.Call, arguments: tuple[ast.expr, ...]) -> bool:
    runs = (tuple(call.args[start : start + len(arguments)]) for start in range(len(call.args)))
    return len(arguments) > 1 and arguments in runs


def _assigned(gathering: Gathering, wholes: str, only_if: str) -> Edit:
    code = f"{', '.join(gathering.names)} = {wholes}"
    code = f"if {only_if}:\n    {code}" if only_if else code
    return Insert(gathering.place.source, gathering.place.statement, code, after=True)
