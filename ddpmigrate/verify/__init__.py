"""Runs an old and a new training script and decides whether they train the same."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ddpmigrate.verify.settings import Settings, UsageError
from ddpmigrate.verify.verdict import Verdict

__all__ = ["Settings", "UsageError", "Verdict", "plot", "render", "verify"]


def verify(
    old: Path, new: Path, settings: Settings, cwd: Path, progress: Callable[[str], None] | None = None
) -> Verdict:
    raise NotImplementedError


def render(verdict: Verdict, format: Literal["text", "json", "markdown"]) -> str:
    raise NotImplementedError


def plot(verdict: Verdict, path: Path) -> None:
    raise NotImplementedError
