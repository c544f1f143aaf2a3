"""The wrapper of a script's own DDP branch gets what one of ours would need."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Replace, SetArgument
from codemods.model.program import Program
from codemods.model.reducer import reducers
from codemods.model.running_statistics import are_used_elsewhere
from codemods.rules.base import PARALLEL, Proposal, propose
from codemods.rules.data_parallel import DATA_PARALLEL_USED
from codemods.rules.reducer import UNUSED
from codemods.rules.skipped_wraps import unskipped


def settings(program: Program) -> Iterator[Proposal]:
    for each in program.derive(reducers) if program.has_ddp_branch else ():
        wrap, use = each.wrap, each.use
        if not use.is_trained or not isinstance(wrap.node, ast.Call):
            continue
        yield from unskipped(program, use)
        # Where we cannot see into the model, the branch's author knew better than we do.
        if each.needs_every_gradient and not each.unused_layer and (reason := use.unused.seen_reason):
            edit = SetArgument(wrap.place.source, wrap.node, "find_unused_parameters", "True")
            yield propose(UNUSED, wrap, reason, *[edit] * (not use.search_counts_twice))
        if are_used_elsewhere(program, use):
            message = "training uses the running statistics, which DataParallel took from the first GPU"
            sharing = Replace(wrap.place.source, wrap.node, "@with_shared_buffers($it)")
            yield propose(DATA_PARALLEL_USED, wrap, message, sharing, group=PARALLEL)
