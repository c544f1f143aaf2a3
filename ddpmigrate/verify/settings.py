"""What the user may choose about a verification."""

from dataclasses import dataclass
from pathlib import Path


class UsageError(Exception):
    """The request cannot be carried out as given; the message says what to change."""


@dataclass(frozen=True)
class Settings:
    args: tuple[str, ...] = ()
    world_size: int = 2
    python: str | None = None
    device: str = "cpu"
    tiny_model: bool = False
    model: str | None = None
    setup: Path | None = None
    timeout: float | None = None
