"""What the parent asks of one run. Both sides import this file."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Size:
    """How a run is made small. Both scripts get the same."""

    steps: int = 8  # optimizer steps, after which the script is stopped
    batches: int | None = None  # in each pass over a loader
    samples: int | None = None  # in each rank's batch
    image_side: int | None = None
    narrow: bool = False  # layers compute a few channels only
    skip_after: int | None = None  # optimizer steps, after which `range` loops jump to their last round
    batches_per_step: int = 1


@dataclass(frozen=True)
class Job:
    script: str
    top: str  # the folder that the script starts in
    args: tuple[str, ...]
    gpus: int
    purpose: str  # scout, record, replay, perturb, overflow, half or free
    launcher: str = "python"  # or torchrun; legacy adds --local_rank to that, and multiproc --rank and --world-size
    apex: str = "full"  # or current (the parts that apex still ships), or absent
    device: str = "cpu"
    size: Size = field(default_factory=Size)
    seed: int = 1000
    work_limit: float = 1e11  # multiplications without a step (an attack, a long sampling), after which the run ends
    overflow_at: int = 0  # the number of the backward pass that an overflow run spoils
    tops: tuple[str, ...] = ()  # of both scripts: a file in either is named by its path there
    setup: str | None = None
    model: str | None = None
    leader: str | None = None  # the folder of the recorded run that this one follows
    timeout: float = 600.0
    folder: str = ""
    first_only: bool = False  # of the launcher's processes
    is_old: bool = True
    spoil_at: int | None = None  # the step after which a perturb run spoils evaluations, if not all
