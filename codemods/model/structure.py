"""The tests that decide whether a value is None, or what a container holds. Its share shows neither."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from codemods.index.expectations import LOGIC
from codemods.index.values import Choice, Const, Frame, Guard, Object, Op, Value, inputs, is_op, options, reached
from codemods.model.facts import wrapper_call
from codemods.model.program import Program
from codemods.model.timeline import Timeline

_ASK_FOR_KIND = ("is", "is not", "builtins.isinstance", "builtins.hasattr")
_PASS_ON = (*LOGIC, *_ASK_FOR_KIND, "builtins.len", "builtins.bool", "unknown")


def tests_behind(program: Program, asked: Iterable[Value]) -> list[Guard]:
    """Those of the training that give tests and iterables their outcome, as `if best is None` or `for job in due`."""
    structure = program.derive(_Structure)
    if not structure.by_test:
        return []

    def following(value: Value) -> Iterator[Value]:
        yield from _parts(value)
        yield from (guard.test for guard in structure.deciding(value))

    return list(dict.fromkeys(guard for each in reached(asked, following) for guard in structure.deciding(each)))


def iterated(value: Value) -> Iterable[Value]:
    """What an iterator, such as `zip`'s or a progress bar, was made from."""
    return value.init.args if type(value) is Object and value.kind == "iterator" and value.init else ()


def _parts(value: Value) -> Iterable[Value]:
    if type(value) is Object:
        return iterated(value)
    if type(value) is Choice:
        return [each for each in options(value) if type(each) is Object]
    return inputs(value) if is_op(value, *_PASS_ON) else ()


class _Structure:
    def __init__(self, program: Program) -> None:
        trace, timeline = program.trace, program.derive(Timeline)

        def in_training(guards: Iterable[Guard]) -> list[Guard]:
            return [each for each in guards if timeline.in_training_loop(each.place) and not wrapper_call(each.place)]

        self.by_test = {each.test: each for each in in_training(trace.guards)}
        self.filling: dict[Value | None, list[Guard]] = defaultdict(list)
        for holder, _, guards in trace.optional_items:
            self.filling[holder.result if type(holder) is Frame else holder] += in_training(guards)
        self.by_test |= {each.test: each for guards in self.filling.values() for each in guards}
        self.adding: dict[Value, list[Guard]] = defaultdict(list)  # of an attribute
        for write in (each for loop in timeline.training_loops for each in trace.writes_between(loop.start, loop.end)):
            if write.node and write.old is None and type(write.owner) is Object:
                guards = in_training(each for each in write.place.guards if each.place.time > write.owner.time)
                (self.filling if type(write.key) is tuple else self.adding)[write.owner] += guards

    def deciding(self, value: Value) -> list[Guard]:
        if type(value) is not Op:
            return self.filling.get(value, [])
        if value.name == "unknown":  # picks a callee, perhaps by a name that is one of several
            names = (each for one in value.args if type(one) is Choice for each in reached([one], _conditions))
            return [self.by_test[each] for each in names if each in self.by_test]
        if value.name not in _ASK_FOR_KIND or not value.args:
            return []
        subject = value.args[0]
        found = self.adding.get(subject, []) if value.name == "builtins.hasattr" else []
        choices = (each for each in reached([subject], _inner_choices) if type(each) is Choice and _is_mixed(each))
        return found + [self.by_test[test] for each in choices for test in each.conditions if test in self.by_test]


def _conditions(value: Value) -> Iterable[Value]:
    return value.conditions if type(value) is Choice else ()


def _inner_choices(value: Value) -> Iterable[Value]:
    return value.options if type(value) is Choice else ()


def _is_mixed(choice: Choice) -> bool:
    """Whether its options are of several kinds, such as a tensor and None."""
    return len({_kind(each) for each in options(choice)}) > 1


def _kind(value: Value) -> object:
    return (
        type(value.value) if type(value) is Const else (value.cls, value.kind) if type(value) is Object else type(value)
    )
