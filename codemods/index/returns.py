"""Merges the ways out of a function. What it assigns after an early `return`, it does not assign on all of them."""

from __future__ import annotations

from dataclasses import dataclass

from codemods.index.branches import Arm, Changes, held_before, is_for_imports
from codemods.index.expressions import Expressions
from codemods.index.memory import NONE
from codemods.index.values import Frame, Guard, Value


@dataclass(eq=False, slots=True)
class Returned:
    value: Value
    guards: tuple[Guard, ...]
    dormant: bool
    time: int


@dataclass(eq=False, slots=True, kw_only=True)
class Returns(Expressions):
    def result_of(self, frame: Frame, ways: list[Returned]) -> Value:
        if len(ways) < 2:
            return ways[0].value if ways else NONE
        live = [each for each in ways if not each.dormant] or ways
        tests = [guard.test for each in live for guard in each.guards if guard.place.frame is frame]
        if left := self._left_by_ways(frame, ways):
            self._merge_ways(frame, ways, left, tests)
        result = Arm(self.either(self.without_wrapped([each.value for each in live], frame.start), tests), "", {})
        if len(live) < len(ways) and (fork := _fork(frame, ways)):
            was_dormant, self.dormant = self.dormant, False
            self.note_dormant(result, Arm(_taken_before(ways).value, "", {}), fork)
            self.dormant = was_dormant
        return result.value or NONE

    def _left_by_ways(self, frame: Frame, ways: list[Returned]) -> list[Changes]:
        """For each way, what it left in the older slots that are assigned after the first."""
        later = self.writes_since(ways[0].time, frame.outer)
        now: Changes = {(each.owner, each.key): each.owner.slots.get(each.key) for each in later if each.node}
        later = [each for each in later if (each.owner, each.key) in now]
        return [now | held_before([each for each in later if each.time > way.time]) for way in ways] if now else []

    def _merge_ways(self, frame: Frame, ways: list[Returned], left: list[Changes], tests: list[Value]) -> None:
        arms = [(Arm(None, "", changes), way.dormant) for way, changes in zip(ways, left, strict=True)]
        live = [arm for arm, is_dormant in arms if not is_dormant]
        self.dormant = not live
        self._merge(live or [arm for arm, _ in arms], self.op("unknown", tests, self.place.statement), frame.start)
        deciding = _fork(frame, ways)
        if live and len(live) < len(ways) and deciding:
            dormant = arms[ways.index(_taken_before(ways))][0]
            self.note_dormant(merged := Arm(None, "", {}), dormant, deciding)
            for (owner, key), value in merged.changes.items():
                self.write(owner, key, value)


def _fork(frame: Frame, ways: list[Returned]) -> Guard | None:
    """The first test of the function's own that leaves some way dormant, and did not do so beside DataParallel."""
    own = (guard for way in ways for guard in way.guards if guard.place.frame is frame)
    found = min((each for each in own if each.dormant or each.decided), key=lambda each: each.as_before, default=None)
    return None if found is None or is_for_imports(found) else found


def _taken_before(ways: list[Returned]) -> Returned:
    """The dormant way that the DataParallel run most likely took."""
    dormant = (each for each in ways if each.dormant)
    return min(dormant, key=lambda way: any(each.dormant and each.as_before for each in way.guards))
