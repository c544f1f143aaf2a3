"""A loop's body is followed once, so a read misses what the body stores after it, unless we know of that beforehand.

Most such stores show in a file's syntax. The others show in a first run, and the program is then followed again.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from codemods.index.trace import Trace
from codemods.index.values import Loop, Object, Value, slot_name

ELEMENTS = "<elements>"  # in place of a key: all that a list or a dict holds


@dataclass(slots=True)
class Foresight:
    """`keys` are assigned in a loop after it has read them. `containers` has such a loop, and where one is made."""

    keys: set[str] = field(default_factory=set)
    containers: set[tuple[ast.AST, ast.AST]] = field(default_factory=set)
    reads: dict[tuple[Value, Hashable], int] = field(default_factory=dict)  # the time of the last one in a loop
    _missed: list[tuple[Loop, Value, Hashable]] = field(default_factory=list)

    def note_store(self, loops: Sequence[Loop], owner: Value, key: Hashable) -> None:
        if read := self.reads.get((owner, key)):
            self._missed += [(loop, owner, key) for loop in loops if owner.time < loop.start < read]

    def will_change(self, loops: Sequence[Loop], container: Object) -> bool:
        later = (loop for loop in loops if container.time < loop.start)
        return bool(self.containers) and any((loop.node, container.node) in self.containers for loop in later)

    def learn(self, trace: Trace) -> bool:
        """Whether a loop that trains has read something too early. Loops that build things are left as they are."""
        known = len(self.keys) + len(self.containers)
        backwards = trace.named(".backward", "torch.autograd.backward") if self._missed else []
        training = {loop for op in backwards for loop in op.place.loops}
        for loop, owner, key in (each for each in self._missed if each[0] in training):
            if key == ELEMENTS and type(owner) is Object:
                self.containers.add((loop.node, owner.node))
            elif isinstance(name := slot_name(key), str):
                self.keys.add(name)
        return len(self.keys) + len(self.containers) > known

    def end_run(self) -> None:
        self.reads, self._missed = {}, []
