"""What a process reads of itself or of the clock as it sets up, and builds into the data or the optimizer."""

from __future__ import annotations

from codemods.index.expectations import environment_variable
from codemods.index.values import Op, Value, inputs
from codemods.model.data import Data
from codemods.model.program import Program
from codemods.model.shaping import Shaping
from codemods.model.tensor_ops import CLOCKS
from codemods.model.timeline import Timeline

_READINGS = (*CLOCKS, "torch.cuda.current_device")
_OF_ONE_MACHINE = ("SLURM_PROCID", "SLURM_NODEID")
_HOST_NAMES = ("socket.gethostname", "platform.node")  # each machine may keep the data in a place of its own


def is_own_reading(value: Value) -> bool:
    return type(value) is Op and (value.name in _READINGS or environment_variable(value) in _OF_ONE_MACHINE)


def own_readings(program: Program) -> list[Op]:
    timeline = program.derive(Timeline)
    users = [*(each.init for each in program.derive(Data).training_loaders), *program.trace.named("torch.optim.*")]
    behind = program.derive(Shaping).ops_behind(each for op in users for each in inputs(op))
    found = (op for op in behind if is_own_reading(op) and op.name not in _HOST_NAMES)
    return [op for op in found if not op.place.dormant and not timeline.is_training(op)]
