"""What a migrated program does that needs its process group, or its own GPU."""

from __future__ import annotations

from collections.abc import Iterator

from codemods.index.values import Op, all_origins
from codemods.model.batch_flow import Gathering, Reduction
from codemods.model.data import Data
from codemods.model.exactness import Exactness
from codemods.model.file_races import FileRaces
from codemods.model.program import Program
from codemods.model.randomness import Randomness
from codemods.model.self_training import SelfTraining
from codemods.model.set_order import set_walks
from codemods.model.visible_gpus import USES_GPU, choices_of_gpus


def talks(program: Program) -> list[Op]:
    """The ops for which the ranks must talk to each other, in order."""
    randomness = program.derive(Randomness)
    found = [
        *program.derive(FileRaces).meetings,
        *randomness.own_generators,
        *randomness.readings,
        *program.derive(SelfTraining).deciding_calls,
        *(op for _, op in program.derive(set_walks)),
        *(op for op in randomness.seeds if randomness.setup_draws and randomness.is_unsteady(op)),
        *_draws_before_the_choice(program, randomness),
        *(each.init for each in program.wraps),
        *(each.init for each in program.derive(Data).training_loaders),
        *(each.op for each in program.backwards),
        *_exchanges(program),
    ]
    return sorted(found, key=lambda op: op.time)


def _exchanges(program: Program) -> Iterator[Op]:
    """An exchange that training needs runs wherever its statement does, also in set-up."""
    exactness = program.derive(Exactness)
    exchanges: list[Reduction | Gathering] = [*exactness.reductions, *exactness.gatherings]
    for each in exchanges:
        first = next((run for run in program.trace.runs[each.place.statement] if not run.dormant), each.place)
        yield Op("sink", (), {}, each.node, first, first.time)


def group_uses(program: Program) -> list[Op]:
    """With those that only need the right GPU, or the shared random state."""
    draws = (op for op, _ in program.derive(Randomness).setup_draws)
    return [*program.derive(talks), *program.trace.named_or_given(USES_GPU, "device"), *draws]


def _draws_before_the_choice(program: Program, randomness: Randomness) -> list[Op]:
    """The ranks must share their random state before these. A seed that is drawn and set by then is no matter."""
    end = max((each.time for each in choices_of_gpus(program)), default=0)
    draws = [
        op for op, library in randomness.setup_draws if op.time < end and not randomness.is_seeded(library, op.time)
    ]
    seeds = randomness.seeds if draws else []
    spent = all_origins(op for op in seeds if op.time < end) - all_origins(op for op in seeds if op.time > end)
    return [op for op in draws if op not in spent]
