"""Findings about what surrounds a program (launchers, notebooks, requirements), and the list of all codes."""

from __future__ import annotations

import codemods
from codemods import Code, Finding

LAUNCHER = Code(
    "RUN501",
    "launcher-needs-torchrun",
    "warning",
    "DataParallel used every GPU from one process. DDP needs one process for each GPU, and torchrun starts them. "
    "Started with plain python, the migrated script trains on one GPU. torch.distributed.launch is deprecated.",
    "Start the script with torchrun.",
)
INDIRECT_LAUNCHER = Code(
    "RUN502",
    "launcher-left-to-a-person",
    "warning",
    "This line seems to start a migrated script, but it does not show how many processes it should get, or which "
    "script it means. As it stands it trains on one GPU.",
    "Start the script with `torchrun --standalone --nproc_per_node=<GPUs> -- <script>`.",
)
NOTEBOOK = Code(
    "RUN503",
    "notebook-needs-a-script",
    "warning",
    "DDP runs one process for each GPU, and each of them starts from the top of a script. A notebook's kernel is one "
    "process, so notebooks are checked but never rewritten.",
    "Move the training to a script (`jupyter nbconvert --to script`), rewrite that, and start it from a cell with "
    "`!torchrun`.",
)
UNREADABLE_NOTEBOOK = Code(
    "RUN504",
    "notebook-not-read",
    "note",
    "A notebook that is not valid JSON, or a cell that is not Python, is left out of the check.",
    "Repair it, or leave the notebook out with --exclude.",
)
APEX_REQUIREMENT = Code(
    "RUN505",
    "apex-still-installed",
    "note",
    "A project that no longer imports apex need not build it. The package called apex on PyPI is not NVIDIA's.",
    "Remove apex here once nothing imports it.",
)
NOT_VERIFIED = Code(
    "RUN506",
    "not-verified",
    "blocker",
    "With --verify, a migration is written only if the old and the new program were run and trained the same.",
    "Read the verdict. If it is inconclusive, supply what was missing, or rewrite without --verify.",
)

_OWN = (LAUNCHER, INDIRECT_LAUNCHER, NOTEBOOK, UNREADABLE_NOTEBOOK, APEX_REQUIREMENT, NOT_VERIFIED)
CODES: dict[str, Code] = dict(sorted({**codemods.CODES, **{code.id: code for code in _OWN}}.items()))


def finding(code: Code, path: str, line: int, column: int, message: str, fixed: bool = False) -> Finding:
    return Finding(path, line, column, code.id, code.severity, message, code.remedy, fixed)
