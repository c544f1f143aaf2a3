"""What a process reads of itself or of the clock as it sets up, and builds into the data or the optimizer."""

from __future__ import annotations

from codemods.index.expectations import environment_variable
from codemods.index.values import Op, Value, inputs
from codemods.model.called_aside import is_called_aside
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
    users = [*(each.init for each in program.derive(Data).training_loaders), *program.optimizer_calls]
    behind = program.derive(Shaping).ops_behind(each for op in users for each in inputs(op))
    behind += (op for op in program.trace.named(*_READINGS) if op in program.training_inputs and op not in behind)
    found = (op for op in behind if is_own_reading(op) and op.name not in _HOST_NAMES)
    early = (op for op in found if not op.place.dormant and not timeline.is_training(op))
    return [op for op in early if op.name != "os.getpid" or not may_run_in_worker(program, op)]  # a test for a fork


def may_run_in_worker(program: Program, op: Op) -> bool:
    """A loader's worker has no process group. It may call any method of what a dataset holds."""
    running = filter(None, (place.frame.function for place in op.place.stack()))
    in_a_method = any(each.owner and each is not each.owner.slots.get("__init__") for each in running)
    return in_a_method or any(is_called_aside(program, each.source, each.statement) for each in op.place.stack())
