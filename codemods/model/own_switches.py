"""How to take the tests that switch on a program's own DDP code, beside its DataParallel path.

A switch that reads what torchrun sets, or only counts the GPUs, is taken as on, and that code becomes the program.
Any other is taken as off, and the DataParallel path is migrated. So is `--local_rank`, if its code was never finished.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from itertools import dropwhile

from codemods.index.expectations import (
    by_settings,
    environment_variable,
    is_for_ranks,
    is_local_rank_option,
    option_name,
    under_torchrun,
)
from codemods.index.names import DISTRIBUTED_SAMPLER, FUNCTIONAL_PARALLEL, INIT_GROUP, SPAWNS
from codemods.index.syntax import slot_of
from codemods.index.values import Const, Guard, Op, Value, constant, is_op, slot_name
from codemods.model.forks import deciding
from codemods.model.launch import trains_in
from codemods.model.program import Program


def unfinished_branch(program: Program) -> dict[ast.AST, bool]:
    """The tests of `--local_rank`, where it starts a group that averages nothing. torchrun leaves it at its default."""
    trace = program.trace
    starts = [op for op in program.group_starts if op.name == INIT_GROUP]
    if not starts or not (starts != program.group_starts or _averages_nothing(program)):
        return {}
    declared = (op for op in trace.named(".add_argument") if option_name(op) == "local_rank")
    defaults = {getattr(constant(op.kwargs.get("default", Const(None))), "value", ...) for op in declared}
    if len(defaults) != 1 or ... in defaults or not (parsers := _parsers_without_a_rank(program)):
        return {}
    reads: Iterator[Value] = filter(is_local_rank_option, trace.named("attr", dormant=True))
    at_default = dict.fromkeys(reads, defaults.pop())
    outcomes: dict[ast.AST, set[bool | None]] = {}
    for guard in trace.guards:
        known = by_settings(guard.test, at_default)
        outcomes.setdefault(guard.node, set()).add(bool(known[0]) if known else None)
    settled = {node: True in seen for node, seen in outcomes.items() if seen in ({True}, {False})}
    is_off = all(any(settled.get(g.node) is (not g.taken) for g in op.place.guards) for op in starts)
    return settled | parsers if is_off else {}


def _averages_nothing(program: Program) -> bool:
    has_ddp = not all(wrap.is_data_parallel for wrap in program.all_wraps)
    exchanges = program.trace.named("torch.distributed.all_*", "torch.distributed.reduce*", "apex.parallel.*")
    return program.leaves_data_parallel and not has_ddp and not exchanges


def dormant_branches(program: Program) -> dict[ast.AST, bool]:
    is_ours = any(op.name == "helper.init_distributed" for op in program.group_starts)
    if not (program.data_parallel_wraps or is_ours):
        return {}
    starts = [op for op in program.trace.named(INIT_GROUP, *SPAWNS) if not _is_side_work(program, op)]
    # Beside `data_parallel` there is usually a plain call for one GPU, which is what it becomes itself.
    functional = [wrap.place for wrap in program.wraps if wrap.kind == FUNCTIONAL_PARALLEL]
    switches = {g.node: g.taken for place in functional for g in place.guards[-1:] if g.place.frame is place.frame}
    own: dict[ast.AST, bool] = {}
    for guard in (each for op in starts for each in _switches_of(program, op)):
        own.setdefault(guard.node, guard.taken == is_for_ranks(guard.test))  # an `elif` must not undo its `if`
    switches |= own
    switches = _asked_again(program, switches) | switches
    sides = {each.node: not each.taken for each in _ways_to_ddp(program, switches)}
    return _asked_again(program, sides) | sides | switches


def _is_side_work(program: Program, start: Op) -> bool:
    callers = (frame.caller for frame in program.trace.frames)
    is_followed = start.name in SPAWNS and any(each and each.is_within(start) for each in callers)
    return is_followed and not trains_in(program, start)


def _switches_of(program: Program, start: Op) -> list[Guard]:
    undecided = [each for each in start.place.guards if under_torchrun(each.test, {}) is None]
    if start.name in SPAWNS:
        return [each for each in undecided if not each.early][-1:]
    training = {guard for backward in program.backwards for guard in backward.op.place.guards}
    wrapping = {guard for wrap in program.data_parallel_wraps for guard in wrap.place.guards}
    return [each for each in undecided if each not in training and each not in wrapping]


def _ways_to_ddp(program: Program, switches: dict[ast.AST, bool]) -> Iterator[Guard]:
    """The tests of options that still choose a DDP instead of a DataParallel."""
    forks = {(g.node, not g.taken) for wrap in program.wraps if wrap.is_data_parallel for g in wrap.place.guards}
    for wrap in (each for each in program.wraps if not each.is_data_parallel):
        guards = [each for each in wrap.place.guards if not isinstance(each.node, ast.Call)]
        own = list(dropwhile(lambda each: (each.node, each.taken) not in forks, guards))
        is_settled = any(g.node in switches or g.decided or is_for_ranks(g.test) for g in own)
        if own and not is_settled and not any(_follows_an_error(each.test) for each in own):
            yield next((each for each in own if each.taken), own[0])  # the `elif` of a chain


def _follows_an_error(test: Value) -> bool:
    """A script may try to start its group, which torchrun lets it do."""
    return any(is_op(each, "raised") for each in deciding(test))


def optional_starts(program: Program) -> list[Op]:
    """The starts of a group that only an option switches on, where a DataParallel stays for want of one."""
    starts = program.trace.named(INIT_GROUP) if any(each.is_data_parallel for each in program.all_wraps) else []
    switches = ([g for g in _switches_of(program, op) if not (g.decided or g.early)] for op in starts)
    is_optional = all(each and not any(is_for_ranks(g.test) for g in each) for each in switches)
    return starts if is_optional and not program.data_parallel_wraps else []


def _asked_again(program: Program, switches: dict[ast.AST, bool]) -> dict[ast.AST, bool]:
    """The other tests of the same settings, around a wrap or around what needs a group.

    A setting that some branch may assign, or that was copied with its dict, is a new value there.
    """
    known = {}
    for node, taken in switches.items():
        if isinstance(node, ast.If):
            gist, is_plain = _gist(node.test)
            known[gist] = taken == is_plain
    needy = program.trace.named(DISTRIBUTED_SAMPLER, "torch.distributed.*") if known else []
    places = (*(wrap.place for wrap in program.wraps), *(op.place for op in needy))
    nodes = {guard.node for place in places for guard in place.guards}
    tests = {node: _gist(node.test) for node in nodes if isinstance(node, (ast.If, ast.IfExp))}
    return {node: known[gist] == is_plain for node, (gist, is_plain) in tests.items() if gist in known}


def _gist(test: ast.expr) -> tuple[Hashable, bool]:
    """What is the same of `self.options["ddp"]` and `not options["ddp"]`, and whether there is no `not`."""
    if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
        gist, is_plain = _gist(test.operand)
        return gist, not is_plain
    return slot_name(slot_of(test)) or ast.unparse(test), True


def in_our_group(program: Program) -> dict[ast.AST, bool]:
    """What changes where the process group is ours to start: questions about it, and the `--local_rank` option."""
    trace, is_ours = program.trace, program.leaves_data_parallel and not program.is_distributed
    found: dict[ast.AST, bool] = {}
    if is_ours and len(program.all_wraps) == len(program.wraps) and not trace.named(INIT_GROUP, dormant=True):
        found |= {op.node: True for op in trace.named("torch.distributed.is_initialized")}
    is_migrated = {op.name for op in program.group_starts} == {"helper.init_distributed"}
    if (is_ours or is_migrated) and any(map(is_local_rank_option, trace.named("attr", dormant=True))):
        found |= _parsers_without_a_rank(program)
    return found


def _parsers_without_a_rank(program: Program) -> dict[ast.AST, bool]:
    """torchrun passes no `--local_rank`, so it is an option like any other, unless the script fills it in."""
    reads = program.trace.named("item", "os.environ.get", "os.getenv")
    is_filled = any(environment_variable(op) == "LOCAL_RANK" for op in reads)
    return {op.node: False for op in program.trace.named(".parse_args", ".parse_known_args") if not is_filled}
