"""Tests such as `rank == 0 and due or is_last`, which are meant for rank 0 and now and then let all ranks through."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from codemods.index.values import Guard, Op, Place, Value, is_op
from codemods.model.access import Access
from codemods.model.effects import Effects
from codemods.model.launch import rank_guards
from codemods.model.program import Program
from codemods.model.ranks import Ranks, may_tell_ranks_apart, numbers_behind


def leak(program: Program, place: Place) -> Guard | None:
    """The test, if it is the only one of the rank around `place`."""
    guards = rank_guards(program, place)
    test = guards[0].test if len(guards) == 1 and guards[0].taken and not place.dormant else None
    if type(test) is not Op or test.name != "or":
        return None
    is_gated = any(program.derive(Ranks).side_of([replace(guards[0], test=each)]) == "first" for each in test.args)
    return guards[0] if is_gated and any(_comes_and_goes(each, guards[0].place) for each in test.args) else None


def _comes_and_goes(term: Value, place: Place) -> bool:
    """An option, as in `not distributed or rank == 0`, is taken to be there on purpose."""
    behind = list(numbers_behind(term))
    counters = (each for each in behind if is_op(each, "each", "count", "+"))
    is_counting = any(each.time > loop.start for each in counters for loop in place.loops)
    return is_counting and not any(map(may_tell_ranks_apart, behind))


def leaked_writes(program: Program) -> Iterator[tuple[Access, Guard]]:
    effects = program.derive(Effects)
    for write in effects.writes if program.derive(Ranks).are_several else ():
        guard = leak(program, write.place)
        if guard and not effects.is_private(write) and not effects.is_handed_on(write.op):
            others = [each.test for each in write.place.guards if each is not guard and not each.decided]
            if not any(map(may_tell_ranks_apart, numbers_behind(*others, *filter(None, [write.path])))):
                yield write, guard
