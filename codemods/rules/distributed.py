"""The rules for programs that already use DDP, whoever migrated them."""

from codemods.rules import advice, disagreements, lockstep, placement, reducer, set_epoch, sharding
from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = (
    set_epoch.same_order,
    sharding.shards,
    placement.global_rank,
    placement.set_device,
    placement.wraps,
    placement.cpu_collectives,
    reducer.failing_wraps,
    reducer.drifting_weights,
    lockstep.lone_collectives,
    lockstep.lone_forwards,
    lockstep.local_figures,
    lockstep.evaluations,
    disagreements.silent_mistakes,
    advice.loaders,
    advice.training,
)
_MODULES = (set_epoch, sharding, placement, reducer, lockstep, disagreements, advice)
CODES = tuple(code for module in _MODULES for code in module.CODES)
