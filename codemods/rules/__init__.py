"""Every rule, and every code that the rules can report."""

from codemods.findings import Code
from codemods.rules import project
from codemods.rules.base import Rule

RULES: tuple[Rule, ...] = (project.whole_program,)

_MODULES = (project,)
CODES: dict[str, Code] = dict(sorted((code.id, code) for module in _MODULES for code in module.CODES))
