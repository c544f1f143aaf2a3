"""The tests that come out otherwise on ranks than beside DataParallel, and the calls that both their arms make."""

from __future__ import annotations

import ast

from codemods.index.expectations import expected, implied, is_as_before, simple_tests
from codemods.index.names import INIT_GROUP
from codemods.index.trace import Rival
from codemods.index.values import Choice, Guard, Op, Place, Value, inputs, is_op, options, reached
from codemods.model.launch import is_rank
from codemods.model.powers import counts_processes
from codemods.model.program import Program


class Forks:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self.by_node: dict[ast.AST, Guard] = {}
        self._parting: dict[Value, bool] = {}
        for guard in self.trace.guards if program.leaves_data_parallel else ():
            is_settled = (guard.decided or guard.dormant) and not (guard.as_before or guard.place.dormant)
            if is_settled and self._turns(guard.test, guard.decided):
                self.by_node.setdefault(guard.node, guard)

    def _turns(self, test: Value, outcome: bool) -> bool:
        return not is_as_before(test, outcome) and any(map(self.asks_for_launcher, deciding(test)))

    def asks_for_launcher(self, value: Value) -> bool:
        if type(value) is Op and value.name in ("in", "not in"):
            return getattr(value.args[-1], "name", "") == "os.environ" and expected(value, {}) is not None
        is_flag = type(value) is Op and value.name == "expected" and value.node in self.by_node
        return is_flag or _tells_of_ranks(value) or is_op(value, INIT_GROUP)

    def parts(self, test: Value) -> bool:
        """Whether all ranks agree on a test that came out the other way beside DataParallel."""
        if test not in self._parting:
            self._parting[test] = (outcome := expected(test, {})) is not None and self._turns(test, outcome)
        return self._parting[test]

    def is_total(self, fork: Guard) -> bool:
        """Whether nothing but the launch decides it. With `not distributed and last`, either arm may have run."""
        return all(any(map(self.asks_for_launcher, deciding(each))) for each in simple_tests(fork.test))

    def needs_ranks(self, place: Place) -> bool:
        """As under `if distributed and epoch < 5`."""
        return any(self.parts(test) for guard in place.guards for test in implied(guard.test, guard.taken))

    def around(self, place: Place) -> Guard | None:
        """The innermost fork that has `place` in an arm."""
        settled = (each for each in reversed(place.guards) if each.decided or each.dormant)
        return next((each for each in settled if each.node in self.by_node), None)

    def rival(self, value: Value, time: int) -> Rival | None:
        rival = self.trace.rival(value, time)
        return rival if rival and rival.fork in self.by_node else None

    def is_opposite(self, fork: Guard, place: Place) -> bool:
        """Whether `place` is in the arm that `fork` is not, or in what only that arm goes on to."""
        if fork.decided != place.dormant:
            return False
        if any(each.node is fork.node and each.place.time == fork.place.time for each in place.guards):
            return True
        is_after_return = place.dormant and place.time > fork.place.time and not any(g.dormant for g in place.guards)
        return is_after_return and any(each.frame is fork.place.frame for each in place.stack())

    def twin(self, op: Op) -> Op | None:
        """The call that DataParallel's arm made in the place of this one."""
        if not self.by_node or op.place.dormant or (fork := self.around(op.place)) is None:
            return None
        alike = self.trace.named(op.name, dormant=True)
        olds = [each for each in alike if self.is_opposite(fork, each.place)]
        rivals = {each for rival in self.trace.rivals.get(op.result or op, ()) for each in options(rival.value)}
        if stand_ins := [each for each in olds if (each.result or each) in rivals]:
            return stand_ins[-1]
        own = [each for each in alike if not each.place.dormant and fork in each.place.guards]
        return olds[own.index(op)] if len(olds) == len(own) and op in own else None

    def old_argument(self, op: Op, position: int | None, keyword: str = "") -> Rival | None:
        twin, fork = self.twin(op), self.around(op.place)
        given = twin and twin.argument(position, keyword)
        return Rival(given, twin.time, fork.node) if twin and given and fork else None


def _tells_of_ranks(value: Value) -> bool:
    return is_op(value, "torch.distributed.is_initialized") or counts_processes(value) or is_rank(value)


def deciding(*tests: Value) -> list[Value]:
    """All that tests are computed from, and the tests that choose between those values."""
    return reached(tests, _behind)


def _behind(value: Value) -> list[Value]:
    if type(value) is Choice:
        return [*value.options, *value.conditions]
    is_of_a_model = is_op(value, "call", "output", "each", "builtins.hasattr")
    return [] if is_of_a_model else list(inputs(value))
