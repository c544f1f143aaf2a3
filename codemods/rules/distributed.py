"""The rules for programs that already use DDP, whoever migrated them."""

from codemods.rules import advice, lockstep, placement, reducer, set_epoch, sharding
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
    advice.loaders,
    advice.training,
)
CODES = tuple(code for module in (set_epoch, sharding, placement, reducer, lockstep, advice) for code in module.CODES)
