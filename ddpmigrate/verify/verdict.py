"""The result of a verification."""

from dataclasses import dataclass


@dataclass
class Verdict:
    exit_code: int
