"""`nn.DataParallel` becomes `DistributedDataParallel`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Comment, Edit, KeepBlock, Replace, ReplaceStatement, parts
from codemods.findings import Code
from codemods.index.names import DATA_PARALLEL, DEVICE_COUNT, FUNCTIONAL_PARALLEL
from codemods.index.syntax import argument_node
from codemods.index.values import Object, Op, is_op, options, origins, without_grad
from codemods.model.exactness import Exactness
from codemods.model.facts import Wrap, wrapper_call
from codemods.model.parameters import parts_of
from codemods.model.program import Program
from codemods.model.running_statistics import are_used_elsewhere
from codemods.model.synchrony import Synchrony
from codemods.model.timeline import exclusive
from codemods.model.unreached import foreign_wraps
from codemods.model.wrap_use import WrapUse
from codemods.model.wrappers import (
    asks_for_gpu,
    class_for,
    has_thread_batchnorm,
    is_moved_before,
    later_move,
    takes_unmoved_batch,
)
from codemods.rules.base import PARALLEL, At, Proposal, propose
from codemods.rules.skipped_wraps import unskipped

DATA_PARALLEL_USED = Code(
    "DDP101",
    "data-parallel",
    "warning",
    "`DataParallel` drives every GPU from one process and copies the model to each of them at every step. "
    "`DistributedDataParallel` runs one process for each GPU, and exchanges only gradients.",
    "Wrap the model, once it is on its GPU, in `DistributedDataParallel`, and start the script with torchrun.",
)
CUSTOM_SPLIT = Code(
    "DDP103",
    "custom-data-parallel",
    "blocker",
    "The code depends on how `DataParallel` splits a batch or replicates a model, and DDP does neither.",
    "Let the loader give each process its part, use a plain `DataParallel`, and run ddpmigrate again.",
)
THREAD_BATCHNORM = Code(
    "DDP104",
    "thread-batchnorm",
    "warning",
    "BatchNorm layers that share statistics through `DataParallel`'s threads silently stop sharing them under DDP.",
    "Use `torch.nn.SyncBatchNorm`. It adds `eps` to the variance, where such layers usually clamp it.",
)
CODES = (DATA_PARALLEL_USED, CUSTOM_SPLIT, THREAD_BATCHNORM)

_SPLITTING = ("forward", "scatter", "gather", "parallel_apply", "__call__")


def wraps(program: Program) -> Iterator[Proposal]:
    for op in program.derive(foreign_wraps) if not program.is_distributed else ():
        name = op.name.rpartition(".")[2]
        how = "runs replicas of a model by hand" if name == "parallel_apply" else "is a wrapper that we cannot see into"
        yield propose(CUSTOM_SPLIT, op, f"`{name}` {how}")
    if not program.leaves_data_parallel:
        return
    uses = program.derive(Synchrony).uses
    for wrap in program.data_parallel_wraps:
        if reason := _refusal(program, wrap):
            yield propose(CUSTOM_SPLIT, wrap, reason)
        elif wrap in uses and (part := next(filter(uses[wrap].is_assigned, (*_SPLITTING, "device_ids")), None)):
            yield propose(CUSTOM_SPLIT, wrap, f"the script replaces the wrapper's `{part}`")
        elif any(each.new is wrap.value and type(each.owner) is Op for each in program.trace.writes_to("forward")):
            yield propose(CUSTOM_SPLIT, wrap, "it becomes the `forward` of an object whose calls we do not follow")
        elif wrap.place.dormant:
            yield from [_beside_ddp(program, wrap)] if program.is_distributed else []
        elif wrap.kind == FUNCTIONAL_PARALLEL:
            yield _functional(program, wrap)
        else:
            yield _replaced(program, program.derive(Synchrony).leader(uses[wrap]))
            yield from unskipped(program, uses[wrap])
            yield from _replication_hooks(program, wrap)
    for backward in (each for each in program.backwards if wrapper_call(each.op.place)):
        yield propose(CUSTOM_SPLIT, backward.op, "each replica ran this, and their gradients were added up")


def _refusal(program: Program, wrap: Wrap) -> str | None:
    cls = wrap.value.cls
    if cls is not None:
        overridden = [name for name in _SPLITTING if cls.member(name)]
        if cls.member("replicate") and not has_thread_batchnorm(wrap):
            overridden.append("replicate")
        if overridden and not (overridden == ["replicate"] and _can_rename(wrap)):
            return f"`{cls.node.name}` overrides `{overridden[0]}`"
        if (
            not cls.member("replicate")
            and program.must_work_alone(cls.node)
            and any(o.all_wraps for o in program.others_at(cls.node) if not o.runs_on_ranks)
        ):
            return f"`{cls.node.name}` is also used by a script that stays in one process"
    if cls is not None and not any(each.wrapper_base for each in cls.lineage):
        return f"`{cls.node.name}` may derive from one of several classes"
    if len({each.value.cls for each in program.wraps if each.node is wrap.node}) > 1:
        return "this call may make one of several wrappers"
    if not isinstance(wrap.node, ast.Call) or argument_node(wrap.node, 0, "module") is None:
        return "the wrapped model is not written in this call"
    if cls is not None and cls.member("__init__") and not _passes_its_first_argument(wrap):
        return f"we cannot tell which argument of `{cls.node.name}` is the model"
    if "dim" in wrap.init.kwargs and argument_node(wrap.node, 3, "dim") is None and not wrap.value.cls:
        return "the batch's axis is not written in this call"
    if wrap.kind == FUNCTIONAL_PARALLEL and argument_node(wrap.node, 1, "inputs") is None:
        return "the inputs are not written in this call"
    if wrap.kind == FUNCTIONAL_PARALLEL and wrap.init.argument(5, "module_kwargs"):
        return "`data_parallel` is given keywords for the model"
    inner = [part for part in parts_of(wrap.module) if isinstance(part, Object) and part.kind == DATA_PARALLEL]
    if (
        any(part is not wrap.value and not exclusive(part.place, wrap.place) for part in inner)
        and not wrap.place.dormant
        and not _only_evaluates(program, wrap)
    ):
        return "the model holds another `DataParallel` already"
    return None


def _only_evaluates(program: Program, wrap: Wrap) -> bool:
    """A second wrapper then becomes a plain one, which splits nothing."""
    use = program.derive(Synchrony).uses[wrap]
    is_idle = not any(each.forwards or each.is_hidden for each in program.derive(Synchrony).runs_of(use))
    return is_idle and all(without_grad(op.place) for op in use.calls) and not program.derive(Exactness).whole_batch


def _passes_its_first_argument(wrap: Wrap) -> bool:
    frames = (place.frame for place in wrap.init.place.stack())
    given = next((each.given[0] for each in frames if each.call is wrap.node), ())
    return len(given) > 1 and not {*options(given[1])}.isdisjoint(options(wrap.module))


def _can_rename(wrap: Wrap) -> bool:
    cls = wrap.value.cls
    return cls is not None and not cls.member("__init__") and not cls.member("__getattr__")


def _functional(program: Program, wrap: Wrap) -> Proposal:
    call = wrap.node
    assert isinstance(call, ast.Call)
    module, given = argument_node(call, 0, "module"), argument_node(call, 1, "inputs")
    assert module is not None and given is not None
    is_many = getattr(wrap.init.argument(1, "inputs"), "kind", "") == "tuple"
    named, callee, becomes = parts(module=module, given=given), "$module", "a plain call"
    if program.derive(Exactness).whole_batch:
        dim = argument_node(call, wrap.dim_position, "dim")
        named += parts(dim=dim) if dim else ()
        callee, becomes = f"@WholeBatchReplica($module{', $dim' * bool(dim)})", "a call that the processes share"
    is_on_cpu = callee == "$module" and takes_unmoved_batch(program, wrap)
    moved = "@map_tensors(lambda tensor: tensor.to(@local_device()), $given)" if is_on_cpu else "$given"
    edit = Replace(wrap.place.source, call, f"{callee}({'*' * is_many}{moved})", parts=named)
    return propose(DATA_PARALLEL_USED, wrap, f"`data_parallel` becomes {becomes}", edit, group=PARALLEL, exclusive=True)


def _beside_ddp(program: Program, wrap: Wrap) -> Proposal:
    """The program's own DDP branch takes over, and plain python uses one GPU."""
    source, statement = wrap.place.source, wrap.place.statement
    own = [guard for guard in wrap.place.guards if guard.dormant and guard.place.frame is wrap.place.frame]
    counts = [op for guard in own for op in origins(guard.test) if isinstance(op, Op) and op.name == DEVICE_COUNT]
    parent = source.parents[statement]
    if counts and isinstance(parent, ast.If) and statement in parent.body and isinstance(statement, ast.Assign):
        removal = (
            KeepBlock(source, parent, "orelse") if len(parent.body) == 1 else ReplaceStatement(source, statement, "")
        )
        edits: list[Edit] = [
            removal,
            *(Replace(op.place.source, op.node, "@one_gpu()") for op in counts if isinstance(op.node, ast.expr)),
        ]
    else:
        assert isinstance(wrap.node, ast.Call)
        module = argument_node(wrap.node, 0, "module")
        assert module is not None
        edits = [Replace(source, wrap.node, "@Replica($module.to(@local_device()))", parts=parts(module=module))]
    return propose(
        DATA_PARALLEL_USED, wrap, "`DataParallel` gives way to the script's own DDP branch", *edits, group=PARALLEL
    )


def _replaced(program: Program, use: WrapUse) -> Proposal:
    wrap, source, call = use.wrap, use.wrap.place.source, use.wrap.node
    assert isinstance(call, ast.Call)
    written = argument_node(call, 0, "module")
    assert written is not None
    new_class, settings = class_for(program, use), _settings(program, use)
    named = {"module": written}
    module, target, edits = "$module", call, list[Edit]()
    if any(
        is_op(each, "torch.load")
        for each in origins(wrap.module, stop=lambda value: not is_op(value, "item", "attr") and isinstance(value, Op))
    ):
        module = "@unwrapped($module)"
    if has_thread_batchnorm(wrap):
        module = f"@native_sync_batchnorm({module})"
    if program.options.sync_bn and any(each.is_trained for each in program.derive(Synchrony).runs_of(use)):
        module = f"@torch.nn.SyncBatchNorm.convert_sync_batchnorm({module})"
    works_alone = program.must_work_alone(wrap.place.statement)
    if not all(is_moved_before(program, each) for each in program.wraps if each.node is call):
        move = later_move(program, wrap)
        if move is not None and move.device is not None:
            named["device"] = move.device
        anywhere = move is None or any(map(asks_for_gpu, wrap.place.guards[-1:]))
        module += ".to($device)" if "device" in named else ".to(@local_device())" if anywhere else ".cuda()"
        if move is not None and move.is_chained:
            target = move.call
        elif move is not None and move.is_next and not works_alone:
            edits.append(ReplaceStatement(source, move.statement, ""))
    if "dim" in settings:
        named["dim"] = argument_node(call, 3, "dim") or written
    others = [f"{name}={value}" for name, value in settings.items()]
    if wrap.value.cls is not None and not wrap.value.cls.member("replicate"):
        edits += _subclass(wrap, new_class, settings)
        new_class, named["cls"] = "$cls", call.func
        if wrap.value.cls.member("__init__"):
            others = _own_arguments(call, named)
    code = f"{new_class}({', '.join([module, *others])})"
    if any(are_used_elsewhere(each.program, each) for each in program.derive(Synchrony).runs_of(use)):
        code = f"@with_shared_buffers({code})"
    if works_alone:
        code += " if @torch.distributed.is_initialized() else $it"
    edits.append(Replace(source, target, code, parts=parts(**named)))
    if "find_unused_parameters" in settings and not program.is_shared(wrap.place.statement):
        edits.append(Comment(source, wrap.place.statement, f"find_unused_parameters: {use.unused.reason}"))
    message = "`DataParallel` becomes `DistributedDataParallel`"
    if "Replica" in class_for(program, use):
        reason = (
            (use.reducer_fails or "other models that it wraps need that") if use.is_trained else "it is not trained"
        )
        message = f"`DataParallel` becomes a plain wrapper, since {reason}"
    return propose(DATA_PARALLEL_USED, wrap, message, *edits, group=PARALLEL, exclusive=True)


def _own_arguments(call: ast.Call, named: dict[str, ast.expr]) -> list[str]:
    """All but the model, for a subclass's constructor. Their expressions are added to `named`."""
    given = [("*", each.value) if isinstance(each, ast.Starred) else ("", each) for each in call.args[1:]]
    given += [(f"{each.arg}=" if each.arg else "**", each.value) for each in call.keywords]
    named.update({f"own{at}": value for at, (_, value) in enumerate(given)})
    return [f"{prefix}$own{at}" for at, (prefix, _) in enumerate(given)]


def _settings(program: Program, use: WrapUse) -> dict[str, str]:
    settings = {}
    if "Replica" not in class_for(program, use):
        settings["device_ids"] = "@local_device_ids()"
        if use.unused.reason:
            settings["find_unused_parameters"] = "True"
        if use.runs_twice and (program.options.target_torch or (0, 0)) < (2, 12):
            settings["broadcast_buffers"] = "False"
    if argument_node(use.wrap.node, 3, "dim") is not None:
        settings["dim"] = "$dim"
    return settings


def _subclass(wrap: Wrap, base: str, settings: dict[str, str]) -> Iterator[Edit]:
    """A subclass that only forwards attributes gets the new wrapper as its base."""
    assert wrap.value.cls is not None
    yield from (Replace(each.source, each.wrapper_base, base) for each in wrap.value.cls.lineage if each.wrapper_base)
    call = wrap.init.node
    if wrap.value.cls.member("__init__") and isinstance(call, ast.Call):
        module = argument_node(call, 0, "module")
        given = "$module" if module is not None else "$rest[0]"
        rest = next((each.value for each in call.args if isinstance(each, ast.Starred)), call.func)
        code = f"$init({', '.join([given, *(f'{name}={value}' for name, value in settings.items())])})"
        named = {"module": module} if module is not None else {"rest": rest}
        yield Replace(wrap.init.place.source, call, code, parts=parts(init=call.func, **named))


def _replication_hooks(program: Program, wrap: Wrap) -> Iterator[Proposal]:
    hooks = [write for write in program.trace.writes_to("replicate") if write.owner is wrap.value and write.node]
    callers = [write.place.frame.caller for write in hooks if write.place.frame.caller]
    edits = []
    for place in callers:
        if not isinstance(place.statement, ast.Expr) or program.must_work_alone(place.statement):
            yield propose(CUSTOM_SPLIT, At(place.statement, place), "this changes how the model is replicated")
        else:
            edits.append(ReplaceStatement(place.source, place.statement, ""))
    if has_thread_batchnorm(wrap):
        yield propose(
            THREAD_BATCHNORM, wrap, "synchronised BatchNorm layers become torch's, which treats `eps` differently"
        )
    if edits:
        yield propose(DATA_PARALLEL_USED, wrap, "the replication hook goes", *edits, group=PARALLEL)
