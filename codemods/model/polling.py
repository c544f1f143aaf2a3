"""What a training loop asks of the world outside it. Each rank asks at its own moment, and may get another answer."""

from __future__ import annotations

from codemods.index.libraries import is_unseen_function
from codemods.index.values import Op
from codemods.model.file_calls import INSPECTIONS
from codemods.model.program import Program
from codemods.model.timeline import Timeline

_POLLS = (
    *INSPECTIONS,
    *("select.select", "cv2.waitKey", "keyboard.is_pressed", "time.clock", "os.times"),
    *(".is_set", ".is_alive", ".poll", ".elapsed_time"),
)


def polls(program: Program) -> set[Op]:
    """Unseen code that is given nothing, as in `cluster.is_preempted()`, can only tell of the outside."""
    trace, timeline = program.trace, program.derive(Timeline)
    asked = trace.named(*_POLLS)
    asked += [op for op in trace.where(_may_poll) if not op.args and not op.kwargs]
    return {*trace.named("signalled"), *filter(lambda op: timeline.in_training_loop(op.place), asked)}


def _may_poll(name: str) -> bool:
    return is_unseen_function(name) and not name.startswith(("helper.", "collections.", "undefined."))
