"""The result of a verification."""

from dataclasses import dataclass, field
from enum import Enum


class Weight(Enum):
    DIFFERENCE = "difference"  # NEW is wrong
    OBSTACLE = "obstacle"  # something could not be compared
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    weight: Weight
    check: str
    message: str
    where: str = ""  # path:line, in NEW unless the message says otherwise
    advice: str = ""


def difference(check: str, message: str, where: str = "", advice: str = "") -> Finding:
    return Finding(Weight.DIFFERENCE, check, message, where, advice)


def obstacle(check: str, message: str, where: str = "", advice: str = "") -> Finding:
    return Finding(Weight.OBSTACLE, check, message, where, advice)


def note(check: str, message: str, where: str = "", advice: str = "") -> Finding:
    return Finding(Weight.NOTE, check, message, where, advice)


@dataclass(frozen=True)
class Step:
    number: int
    old_loss: float | None
    new_loss: float | None
    gradient_error: float | None


@dataclass
class Verdict:
    findings: list[Finding]
    steps: list[Step] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)
    ran: str = ""

    @property
    def exit_code(self) -> int:
        weights = {finding.weight for finding in self.findings}
        if Weight.DIFFERENCE in weights:
            return 1
        return 3 if Weight.OBSTACLE in weights or all(step.gradient_error is None for step in self.steps) else 0

    @property
    def outcome(self) -> str:
        return {0: "equivalent", 1: "different", 3: "inconclusive"}[self.exit_code]
