"""Follows the body of a loop once, and merges its rounds and the jumps out of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from codemods.index.branches import Branches, held_before
from codemods.index.memory import Slot
from codemods.index.values import Choice, Const, Frame, Loop, Op, Place, Value, members


@dataclass(eq=False, slots=True, kw_only=True)
class Loops(Branches):
    jumps: list[list[Place]] = field(default_factory=list)  # of each loop that we are in

    def repeat(self, loop: Loop, frame: Frame, names: Iterable[str], body: Callable[[], object]) -> None:
        """Follow a loop's body once, with each variable that it assigns standing for all its values."""
        saved = self.context, self.dormant, self.facts, self.place
        mark, horizon, self._horizon = len(self._undo), self._horizon, loop.start
        self.trace.loops.append(loop)
        heads: dict[Hashable, Choice] = {}
        for name in names:
            if name in frame.slots:
                heads[name] = self._head(frame.slots[name])
                self.write(frame, name, heads[name])
            else:
                self._unbound.add((frame, name))
        self.context = self.context.plus(loop)
        self._renew_place()
        self.jumps.append([])
        self._loops.append(loop)
        body()
        self._loops.pop()
        self.context, self.dormant, self.facts, self.place = saved
        before = self._overwritten(mark)
        jumped = self._left_by(self.jumps.pop(), loop.start, frame)
        self._horizon = horizon
        for slot in before | jumped:
            owner, key = slot
            now = owner.slots.get(key)
            others = [before.get(slot)] if type(now) is Const else []  # the loop may have no round
            left = jumped.get(slot)
            others += (each for each in left.options if not _is_from_the_start(each, before.get(slot))) if left else ()
            now = self.either([now, *others], left.conditions if left else ())
            if owner is frame and key in heads:
                heads[key].options.append(now)
            self.write(owner, key, now)
        rounds = _counts_rounds(loop) if heads else []
        for head in heads.values():
            head.is_open, head.rounds = False, rounds
        if not self._loops:
            self._unbound.clear()
            for head in self._carried.values():
                head.is_open = False
            self._carried.clear()
        loop.end = self.tick()

    def rejoin(self, jumps: list[Place], start: int, frame: Frame) -> None:
        """For a loop whose rounds are followed one by one."""
        for (owner, key), left in self._left_by(jumps, start, frame).items() if jumps else ():
            self.write(owner, key, self.either([owner.slots.get(key), *left.options], left.conditions))

    def _left_by(self, jumps: list[Place], start: int, frame: Frame) -> dict[Slot, Choice]:
        """What each `break` or `continue` of a loop left in the slots that have changed after it."""
        found: dict[Slot, Choice] = {}
        for jump in (each for each in jumps if self.dormant or not each.dormant):
            tests = [guard.test for guard in jump.guards if guard.place.time > start]
            for (owner, key), value in held_before(self.writes_since(jump.time, frame)).items():
                if value is not None and owner.time <= start and value is not owner.slots.get(key):
                    left = found.setdefault((owner, key), Choice([], [], self.place, self.time))
                    left.options, left.conditions = [*left.options, value], [*left.conditions, *tests]
        return found


def _counts_rounds(loop: Loop) -> list[Value]:
    """The test of a `while`, or what a `for` takes its elements from."""
    if loop.element is None:
        return [loop.over] if loop.over else []
    return [each.args[0] for each in members([loop.element], depth=1) if type(each) is Op and each.name == "each"]


def _is_from_the_start(value: Value, first: Value | None) -> bool:
    return value is first or (type(value) is Choice and value.is_open)
