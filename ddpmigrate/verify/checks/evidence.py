"""What the checks are given, and what they add to the verdict besides findings."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ddpmigrate.verify.trace import Run


@dataclass
class Evidence:
    scout: Run  # OLD's first step, under another seed
    old: Run
    new: Run
    ranks_train_alone: bool  # NEW can join a process group, and under torchrun did not
    again: Callable[[Run, str], Run]  # repeats a run for another purpose
    compared: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)

    @property
    def both_ran(self) -> bool:
        return self.old.ran and self.new.ran

    @property
    def slack(self) -> float:
        """The factor on every numeric limit: a GPU adds up in any order."""
        return 1 if self.new.job.device == "cpu" else 10


def close(a: float, b: float, tolerance: float, floor: float = 0.0) -> bool:
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=floor) or (math.isnan(a) and math.isnan(b))


def without_digits(text: str) -> str:
    return re.sub(r"\d+", "#", text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"
