"""Every rule, and every code that the rules can report."""

from codemods.findings import Code
from codemods.rules import (
    apex,
    apex_codes,
    apex_native,
    batch_size,
    data_parallel,
    devices,
    distributed,
    folders,
    gradients,
    limits,
    loggers,
    pickles,
    process_group,
    project,
    randomness,
    rank_zero,
    rereads,
    sampler,
    skipped_wraps,
    whole_batch,
    wrapper_tests,
)
from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = (
    project.whole_program,
    project.guessed_imports,
    limits.unfollowed,
    limits.lost_outputs,
    limits.gradient_hooks,
    limits.unfollowed_steps,
    limits.forward_effects,
    limits.assumptions,
    limits.caught_steps,
    process_group.start_and_stop,
    process_group.local_rank_option,
    process_group.plain_python,
    data_parallel.wraps,
    wrapper_tests.stale_tests,
    wrapper_tests.moves_to_cpu,
    sampler.loaders,
    *distributed.RULES,
    batch_size.batch_sizes,
    whole_batch.same_mathematics,
    gradients.unsynchronised,
    randomness.seeds,
    devices.fixed_devices,
    devices.map_location,
    rank_zero.writes,
    rank_zero.caches,
    loggers.loggers,
    folders.races,
    rereads.races,
    rank_zero.in_turn,
    pickles.pickled,
    apex.leave_apex,
    apex_native.native_amp,
)

_MODULES = (
    distributed,
    *(project, limits, process_group, data_parallel, wrapper_tests, sampler, batch_size, whole_batch, gradients),
    *(randomness, devices, rank_zero, folders, rereads, pickles, skipped_wraps, apex_codes),
)
CODES: dict[str, Code] = dict(sorted((code.id, code) for module in _MODULES for code in module.CODES))
