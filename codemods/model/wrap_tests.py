"""The tests that may skip a wrap: those that several processes can override, and those that pick among models."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from functools import cached_property

from codemods.index.expectations import counts_gpus, simple_tests
from codemods.index.memory import NONE
from codemods.index.names import WRAPPERS
from codemods.index.objects import is_module
from codemods.index.values import (
    Choice,
    Const,
    Guard,
    Lib,
    Made,
    Op,
    Place,
    Value,
    inputs,
    is_op,
    is_wrapper,
    key_of,
    members,
    operands,
    options,
    origins,
)
from codemods.model.conditions import Fact, facts, facts_of, gist
from codemods.model.facts import Wrap
from codemods.model.parameters import weights_of
from codemods.model.part_wraps import is_in_library
from codemods.model.program import Program

_READS = ("attr", "item", "each", "call", "unknown")


class WrapTest:
    """One guard around a wrap."""

    def __init__(self, program: Program, wrap: Wrap, guard: Guard) -> None:
        self.program, self.trace, self.wrap, self.guard = program, program.trace, wrap, guard
        self.forwards = [op for op in program.training_forwards if op.args[0] is wrap.value]
        self.written: ast.expr | None = getattr(guard.node, "test", None)
        self._terms = _terms(self.written, guard.taken) if self.written else []

    @property
    def is_harmless(self) -> bool:
        """Whether there is nothing to train where it skips the wrap."""
        guard = self.guard
        is_new = all(each.time > guard.place.time for each in options(self.wrap.module))
        is_for_training = any(guard in op.place.guards for op in self.forwards)
        return guard.decided or is_for_training or (not counts_gpus(guard.test) if is_new else self._drops_model())

    def _drops_model(self) -> bool:
        """As `else: head = None` does."""
        place, wrapper = self.guard.place, self.wrap.value
        writes = (*place.frame.history, *self.trace.writes_between(place.time, self.trace.end_of(place)))
        joined = (each.new for each in writes if type(each.new) is Choice and each.new.test is self.guard.test)
        others = [each for one in joined if wrapper in options(one) for each in options(one) if each is not wrapper]
        models = options(self.wrap.module)
        is_other = (each is NONE or (is_module(each) and not is_wrapper(each)) for each in others)
        return bool(others) and all(is_other) and not self._bare_calls and {*models}.isdisjoint(origins(*others))

    @cached_property
    def _bare_calls(self) -> list[Op]:
        return self.program.bare_calls(self.wrap)

    @property
    def picks_models(self) -> bool:
        """Whether it may leave a trained model bare, however many GPUs there are."""
        return any(self._value(each) and self._picks(each) for each in self._open_terms)

    def to_force(self) -> list[ast.expr]:
        """The whole test, unless that could wrap a model that had no wrapper, had one already, or is missing."""
        free = [each for each in self._open_terms if not self._picks(each)]
        undecided = {each.place.time for each in self.trace.guards if each.node is self.guard.node}
        if self.written and free == self._terms and all(run.time in undecided for run in self._runs):
            return [self.written]
        return list(filter(self._value, free))

    def repeats(self, other: Guard) -> Iterator[tuple[ast.expr, bool]]:
        """The parts of another test that ask what `to_force` overrides here, each with its forced outcome."""
        pending = [other.node.test] if isinstance(other.node, (ast.If, ast.IfExp)) else []
        for part in pending:
            value = self._value(part, other.place)
            if value and (outcome := self._forced.get(gist(value))) is not None:
                yield part, outcome
            elif isinstance(part, ast.BoolOp):
                pending += part.values
            elif isinstance(part, ast.UnaryOp):
                pending.append(part.operand)

    @cached_property
    def _forced(self) -> dict[frozenset[str], bool]:
        return dict(facts((value, self.guard.taken) for value in map(self._value, self.to_force()) if value))

    @cached_property
    def _runs(self) -> list[Place]:
        return [run for run in self.trace.runs[self.guard.place.statement] if not run.dormant]

    @cached_property
    def _open_terms(self) -> list[ast.expr]:
        return [each for each in self._terms if not self._asks_for_wrapper(each) and not self._asks_for_model(each)]

    def _value(self, term: ast.expr, run: Place | None = None) -> Value | None:
        """None where the term is a constant, or is not evaluated."""
        value = self.trace.value_of(term, run or self.guard.place)
        return None if type(value) is Const else value

    def _asks_for_wrapper(self, term: ast.expr) -> bool:
        return any(_is_wrapper_test(op) for node in ast.walk(term) for op in self.trace.by_node.get(node, ()))

    def _asks_for_model(self, term: ast.expr) -> bool:
        """Whether there is one, or for the option under which it is built or run."""
        if (value := self._value(term)) is None:
            return False
        models = {*options(self.wrap.module)} - {NONE}
        subjects = [part for each in simple_tests(value) for part in (inputs(each) if _is_none_test(each) else [each])]
        if any(each in models or is_module(each) for each in members(subjects, depth=0)):
            return True
        asked = facts([(value, self.guard.taken)])
        built = [each.place for each in models if isinstance(each, Made)]
        run = [op.place for op in (*self.forwards, *self._bare_calls)]
        return any(places and all(asked & self._known_at(each) for each in places) for places in (built, run))

    def _known_at(self, place: Place) -> set[Fact]:
        """But for those that hold at the wrap too, and those about GPUs."""
        others = (each for each in place.guards if each not in self.wrap.place.guards)
        return facts_of(each for each in others if not any(map(_is_about_gpus, origins(each.test))))

    @cached_property
    def _has_other_wrap(self) -> bool:
        """Whether the test's other arm wraps another trained model, or a part whose wrapper we see no call of."""
        program, own, other_way = self.program, weights_of(self.wrap.module), (self.guard.test, not self.guard.taken)
        called = {op.args[0] for op in program.training_forwards}
        for other in (each for each in program.wraps if other_way in [(g.test, g.taken) for g in each.place.guards]):
            weights, is_seen = weights_of(other.module), other.value in called or is_in_library(program, other)
            if (is_seen and own.isdisjoint(weights)) or (not is_seen and weights < own):
                return True
        return False

    def _picks(self, term: ast.expr) -> bool:
        """Whether it looks at the model, gets something else for another model, or picks among wraps."""
        value = self._value(term)
        if value and self._has_other_wrap and not any(map(_is_about_gpus, origins(value))):
            return True
        elements = (loop.element for loop in self.guard.place.loops if len(options(self.wrap.module)) > 1)
        subjects = {*options(self.wrap.module), *(part for each in elements for part in options(each))}
        if any(each in subjects for each in (origins(value, stop=_is_about_gpus) if value else ())):
            return True
        earlier = self._terms[: self._terms.index(term)]
        reached = (run for run in self._runs if self._value(term, run) or all(self._value(e, run) for e in earlier))
        return any(gist(self._value(term, run)) != gist(value) for run in reached)


def may_skip(program: Program, wrap: Wrap, rivals: list[Wrap]) -> Iterator[WrapTest]:
    """`rivals` are the other wraps of its weights."""
    other_ways = {(guard.test, not guard.taken) for rival in rivals for guard in rival.place.guards}
    tests = (WrapTest(program, wrap, each) for each in wrap.place.guards if (each.test, each.taken) not in other_ways)
    return (each for each in tests if not each.is_harmless)


def picked_wraps(program: Program) -> dict[Wrap, Guard]:
    """The wraps that training calls, and that a test gives to some models only."""
    called = {op.args[0] for op in program.training_forwards}
    wraps = [each for each in program.wraps if each.is_data_parallel and each.value in called]
    found = {}
    for wrap in (each for each in wraps if each.place.guards):
        rivals = [each for each in wraps if each is not wrap and weights_of(each.module) & weights_of(wrap.module)]
        if test := next((each for each in may_skip(program, wrap, rivals) if each.picks_models), None):
            found[wrap] = test.guard
    return found


def settings_of(test: Value) -> set[Hashable]:
    """What a test goes by. Two calls of `device_count()` count as one thing."""
    behind = (each for each in origins(test, ends=_READS) if type(each) is not Const)
    leaves = [each for each in behind if type(each) is not Op or is_op(each, *_READS) or not inputs(each)]
    return {each.name if type(each) is Op and "." in each.name else each for each in leaves}


def _terms(test: ast.expr, outcome: bool) -> list[ast.expr]:
    """Those of which each must come out as the test does."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == outcome:
        return [term for each in test.values for term in _terms(each, outcome)]
    return [test]


def _is_wrapper_test(op: Op) -> bool:
    if op.name == "builtins.hasattr":
        return any(type(each) is Const and each.value == "module" for each in op.args)
    return op.name == "builtins.isinstance" and any(type(v) is Lib and v.name in WRAPPERS for v in operands(op, 1))


def _is_none_test(test: Value) -> bool:
    return is_op(test, "is", "is not", "==", "!=") and NONE in inputs(test)


def _is_about_gpus(value: Value) -> bool:
    return type(value) is Op and (value.name.startswith("torch.cuda.") or key_of(value) in ("is_cuda", "device"))
