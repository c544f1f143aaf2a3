"""Where the process group must start, and where it can end."""

from __future__ import annotations

import ast
from functools import cached_property

from codemods.blocks import statements
from codemods.index.modules import is_main_guard
from codemods.index.syntax import block_of, enclosing
from codemods.index.values import Op, Place, Write
from codemods.model.group_uses import group_uses, talks
from codemods.model.program import Program
from codemods.model.visible_gpus import Choosing, choices_to_advance, last_choice


class Startup:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace
        self._uses, self._talking = group_uses(program), program.derive(talks)[0]
        self._visibility = last_choice(program, program.derive(talks))

    @cached_property
    def too_late(self) -> Op | None:
        write = self._visibility
        if write is None or write.node is None:
            return None
        if write.time < self._talking.time and (self._fits(self._after(write.time), write) or self._beside(write)):
            return None
        return Op("sink", (), {}, write.node, write.place, write.time)

    @cached_property
    def advanced(self) -> list[Choosing]:
        """What makes a choice of GPUs that is `too_late` in time, when it is put before the group's start."""
        return (
            choices_to_advance(self.trace, self.place, self._visibility) if self._visibility and self.too_late else []
        )

    @cached_property
    def place(self) -> Place:
        """The statement of the entry script before which the group starts, unless it starts `inside`."""
        return self._after(self._visibility.time if self._visibility and not self.too_late else 0)

    def _after(self, time: int) -> Place:
        first = min((op for op in self._uses if op.time > time), key=lambda op: op.time)
        candidates = self._path_to(first.place) or first.place.stack()[:1]
        if fit := [place for place in candidates if place.time > time]:
            latest = fit[-1] if self._runs_once(fit[-1]) else fit[0]
            return latest if self._visibility and not time else self._raised(latest, time)
        if self._talking.time < self.trace.end_of(candidates[-1]):
            return candidates[-1]
        block = block_of(self.program.entry, candidates[-1].statement)
        later = [
            run
            for statement in block[block.index(candidates[-1].statement) + 1 :]
            for run in self.trace.runs.get(statement, ())
        ]
        return later[0] if later else candidates[-1]

    def _fits(self, place: Place, write: Write) -> bool:
        return write.time < place.time < self._talking.time

    def _raised(self, place: Place, after: int) -> Place:
        """In a function, start where a reader looks for it: at the top, or once the options are parsed."""
        block = block_of(place.source, place.statement)
        parsed = [op.time for op in self.trace.named(".parse_args", ".parse_known_args") if op.time < place.time]
        for statement in reversed(block[: block.index(place.statement)]) if block is not place.source.tree.body else ():
            runs = self.trace.runs.get(statement, [])
            is_preamble = isinstance(statement, (ast.Import, ast.ImportFrom, ast.Global)) or (
                isinstance(getattr(statement, "value", None), ast.Constant) and isinstance(statement, ast.Expr)
            )
            if is_preamble or len(runs) != 1 or runs[0].time < max([after, *parsed]):
                break
            place = runs[0]
        return place

    @cached_property
    def inside(self) -> Place | None:
        """The statement after which the group starts, where one call both chooses the GPUs and talks to other ranks."""
        write = self._visibility
        return None if write is None or self.too_late or self._fits(self.place, write) else self._beside(write)

    def _beside(self, write: Write) -> Place | None:
        """The innermost statement around the choice that is sure to be over when the ranks first talk."""
        around = [*write.place.stack(), *(each.place for each in write.place.guards if not each.early)]
        passed, time = set(self._talking.place.guards), self._talking.time
        over = (
            each for each in around if passed.issuperset(each.guards) and write.time <= self.trace.end_of(each) < time
        )
        return max(
            (each for each in over if type(each.statement) is not ast.Return), key=lambda each: each.time, default=None
        )

    def _path_to(self, place: Place) -> list[Place]:
        """The statements on the way to `place` that every run which goes on to train passes once."""
        entry, last = self.program.entry, self.program.backwards[-1].op.time
        path: list[Place] = []
        for step in place.stack()[self.trace.is_open :]:
            around = (
                [node for node in enclosing(entry, step.statement) if isinstance(node, ast.stmt)]
                if step.source is entry
                else []
            )
            own = next(
                (
                    index
                    for index, node in enumerate(around)
                    if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node is not step.statement
                ),
                len(around),
            )
            for statement in reversed(around[:own] if step.frame.function else around):
                run = max(
                    (r for r in self.trace.runs.get(statement, ()) if r.time <= step.time),
                    key=lambda r: r.time,
                    default=step,
                )
                path.append(run)
                is_passage = is_main_guard(statement) or (
                    statement is step.statement and self._runs_once(run) and not self._calls_method(run, place)
                )
                if (
                    not is_passage
                    or self.trace.end_of(run) < last
                    or (not is_main_guard(statement) and self._has_other_uses(run))
                ):
                    return path
            if not around:
                break
        return path

    def _calls_method(self, run: Place, place: Place) -> bool:
        callees = (step.frame for step in place.stack() if step.frame.caller and step.frame.caller.time == run.time)
        return any(frame.function is None or frame.function.owner is not None for frame in callees)

    def _has_other_uses(self, run: Place) -> bool:
        """Whether the statement needs the group for anything but the call that we would go into."""
        return any(op.place.time == run.time for op in self._uses)

    def _runs_once(self, place: Place) -> bool:
        return len(self.trace.runs.get(place.statement, ())) == 1 and not place.loops

    def guarded(self, code: str) -> str:
        """Top-level code also runs when the script is imported, as loader workers may do."""
        entry = self.program.entry
        is_top = self.place.statement in entry.tree.body and any(map(is_main_guard, entry.tree.body))
        at_import = self._talking.place.stack()[0].statement
        is_top = is_top and (is_main_guard(at_import) or self.program.is_shared(self.place.statement))
        return f"if __name__ == '__main__':\n    {code}" if is_top else code

    @cached_property
    def last(self) -> ast.stmt | None:
        """The statement after which the group ends."""
        body = self.program.entry.tree.body
        if self.trace.is_open:
            return None
        block = body[-1].body if is_main_guard(body[-1]) and isinstance(body[-1], ast.If) else body
        is_exit = any(
            op.place.statement is block[-1] for op in self.trace.named("sys.exit", "builtins.exit", "absl.app.run")
        )
        return (
            None
            if is_exit
            or isinstance(block[-1], ast.Raise)
            or (block is body and any(map(is_main_guard, statements(body, False))))
            else block[-1]
        )
