"""Where, after a gather, the whole batch would meet one rank's part. That spoils even what is only printed."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations

from codemods.index.values import Op, Value, inputs, operands, origins
from codemods.model.batch_flow import BatchFlow, Gathering
from codemods.model.facts import wrapper_call
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.shares import Fix, Kind, Problem, operand_node


def affected_by(program: Program, gatherings: list[Gathering]) -> list[Op]:
    """The rest of a step whose variables are gathered, and all that is computed from the copies."""
    trace, found = program.trace, []
    fed: set[Value] = set()
    for op in trace.between(min(each.start for each in gatherings), trace.ops[-1].time) if gatherings else ():
        if wrapper_call(op.place) is not None:
            continue
        given = operands(op, depth=2)
        has_copy = any(each.is_whole(op, one) or one in each.escapes.lasting for each in gatherings for one in given)
        if has_copy or not fed.isdisjoint(given):
            fed.add(op)
        if op.result is None and (op in fed or any(g.names and g.start < op.time <= g.end for g in gatherings)):
            found.append(op)
    return found


def clashes(flow: BatchFlow, affected: list[Op]) -> Iterator[Problem | None]:
    for op in affected:
        shares = [flow.seen_from(op, each) for each in inputs(op)]
        doubtful = [each for each in shares if each.problem in flow.doubts]
        whole, local = [each for each in shares if each.kind is Kind.WHOLE], [each for each in shares if each.is_local]
        if (whole and local) or (doubtful and len(doubtful + whole + local) > 1):
            yield Problem(op, Fix.GATHER)
        elif op.name == "/" and not rank_guards(flow.program, op.place):
            is_total = not shares[0].may_differ and shares[1].kind in (Kind.SIZE, Kind.SUM)
            yield flow.demand(op, op.args[1], operand_node(op, 1)) if is_total else None
    yield from _gathered_twice(flow)
    yield from _nested(flow)
    yield from _given_to_wrappers(flow)


def _gathered_twice(flow: BatchFlow) -> Iterator[Problem]:
    """As in a loop that is followed round by round, whose second round finds the copies of the first."""
    for each in (each for each in flow.gatherings if each.names):
        before = Op("sink", (), {}, each.node, each.place, each.start)
        if any(flow.seen_from(before, value).kind is Kind.WHOLE for value in each.values):
            yield Problem(before, Fix.GATHER)


def _nested(flow: BatchFlow) -> Iterator[Problem]:
    """A call that gathers what a call around it has been given whole."""
    for inner, outer in permutations((each for each in flow.gatherings if each.arguments), 2):
        is_inside = inner.node is not outer.node and outer.start <= inner.start < inner.end <= outer.end
        if is_inside and any(flow.of(each).is_local for each in inner.values & outer.values):
            yield Problem(Op("sink", (), {}, inner.node, inner.place, inner.start), Fix.GATHER)


def _given_to_wrappers(flow: BatchFlow) -> Iterator[Problem]:
    """A wrapper takes one rank's rows, and nothing that was made from all of them."""
    for op in flow.program.training_forwards if flow.gatherings else ():
        given = origins(*op.args[1:], *op.kwargs.values(), ends=("output",))
        if any(g.start < each.time <= g.end for each in given for g in flow.gatherings):
            yield Problem(op, Fix.GATHER)
