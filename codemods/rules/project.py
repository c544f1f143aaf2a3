"""Findings about files and whole programs, whatever they train."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Respell
from codemods.findings import Code
from codemods.model.program import Program
from codemods.rules.base import At, Proposal, propose

UNREADABLE = Code(
    "GEN001",
    "unreadable-file",
    "note",
    "A file that does not parse cannot be checked or migrated. Programs that do not import it are not affected.",
    "Fix the syntax error, or run ddpmigrate with a Python that is new enough for the file.",
)
UNREADABLE_IMPORT = Code(
    "GEN002",
    "unreadable-import",
    "blocker",
    "The program needs a file that does not parse, so we cannot tell what it does.",
    "Fix the syntax error in that file.",
)
ASYNC_ARGUMENT = Code(
    "GEN003",
    "async-argument",
    "warning",
    "`async` has been a keyword since Python 3.7, so a file that passes it as an argument no longer runs.",
    "Pass `non_blocking=` instead.",
)
TOO_COMPLEX = Code(
    "GEN004",
    "too-complex",
    "blocker",
    "The program is beyond the limits of the analysis, so part of it was not read.",
    "Migrate it yourself, and check the result with `ddpmigrate verify OLD NEW`. If it was other scripts that went "
    "beyond the limits, name this one alone on the command line, and it is tried first.",
)
SHARED_CODE = Code(
    "GEN005",
    "shared-code",
    "blocker",
    "Programs that run the same lines are migrated together or not at all: an edit for one would change the other.",
    "Settle the other program's blocker, leave it out with `--exclude`, or give each its own copy of the lines.",
)
AMBIGUOUS_IMPORT = Code(
    "GEN006",
    "ambiguous-import",
    "warning",
    "Several files of the project fit this import, and only `PYTHONPATH` or the working folder tells which is meant. "
    "We read and edit one of them. If the script uses another, that one may need changes too.",
    "Name the folder that is meant in a call of `sys.path.append`.",
)
CODES = (UNREADABLE, UNREADABLE_IMPORT, ASYNC_ARGUMENT, TOO_COMPLEX, SHARED_CODE, AMBIGUOUS_IMPORT)


def whole_program(program: Program) -> Iterator[Proposal]:
    trace = program.trace
    if trace.gave_up:
        reason, place = trace.gave_up
        yield propose(
            TOO_COMPLEX, At(place.statement, place), f"{program.entry.path} was not followed to its end: {reason}"
        )
    for path, place in trace.unreadable:
        yield propose(UNREADABLE_IMPORT, At(place.statement, place), f"{path} is imported here and does not parse")
    for source in (frame.source for frame in trace.modules.values()):
        for line in source.async_lines:
            node = ast.Pass(lineno=line, col_offset=0)
            yield Proposal(ASYNC_ARGUMENT, source, node, "`async=` is a syntax error", (Respell(source),))


def guessed_imports(program: Program) -> Iterator[Proposal]:
    for path, twin, place in program.trace.guesses if program.trains else ():
        yield propose(AMBIGUOUS_IMPORT, At(place.statement, place), f"we take this for {path}, but {twin} fits too")
