"""Sources in, a migration out. Nothing here touches the disk, prints, or runs the user's code."""

from codemods.engine import Migration, RenderError, plan_migration
from codemods.findings import Code, Finding, ProgramReport
from codemods.options import Options
from codemods.rules import CODES

__all__ = ["CODES", "Code", "Finding", "Migration", "Options", "ProgramReport", "RenderError", "plan_migration"]
