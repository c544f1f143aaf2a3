"""Runs an old and a new training script and decides whether they train the same."""

from ddpmigrate.verify.chart import plot
from ddpmigrate.verify.report import render
from ddpmigrate.verify.session import verify
from ddpmigrate.verify.settings import Settings, UsageError
from ddpmigrate.verify.verdict import Verdict

__all__ = ["Settings", "UsageError", "Verdict", "plot", "render", "verify"]
