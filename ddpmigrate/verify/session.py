"""The order of the runs: scout OLD, record NEW, let OLD follow it, and run again where a check needs that."""

import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ddpmigrate.verify import checks, project, runner, sizing
from ddpmigrate.verify.checks import execution
from ddpmigrate.verify.checks.evidence import Evidence
from ddpmigrate.verify.probe.job import Job, Size
from ddpmigrate.verify.project import Project
from ddpmigrate.verify.settings import Settings, UsageError
from ddpmigrate.verify.trace import Run
from ddpmigrate.verify.verdict import Verdict, obstacle

SCOUT_SEED = 77  # what changes with the seed is random in OLD too
OVERFLOW_STEPS = 3
MOST_RETRIES = 2
# From scripts that count on more batches, or look up a result for every sample.
TOO_FEW_BATCHES = ("StopIteration", "ZeroDivisionError", "UnboundLocalError", "KeyError")
Progress = Callable[[str], None]


def verify(old: Path, new: Path, settings: Settings, cwd: Path, progress: Progress | None = None) -> Verdict:
    """Runs both entry scripts and compares them. Raises UsageError for a request that cannot be carried out."""
    python = _check_request(old, new, settings, cwd)
    before, after = project.locate(old, new, cwd)
    progress = progress or (lambda message: None)
    progress("Starting torch")
    libraries = [name for name in project.LIBRARIES if before.mentions(name)]
    try:
        with runner.start(python, settings.device, libraries) as started:
            if settings.device == "cuda" and not started.facts["gpus"]:
                raise UsageError(f"--device cuda needs a GPU, and the torch of {python} sees none")
            return Session(started, before, after, settings, cwd, progress).verdict()
    except runner.ProbeError as error:
        reason = str(error).strip().splitlines()[-1:]
        if "No module named 'torch'" in str(error):
            advice = "Pass --python with the interpreter that runs your scripts, or install ddpmigrate[verify]."
            return Verdict([obstacle("environment", f"{python} has no torch", advice=advice)])
        raise UsageError(f"{python} could not run the verifier: {''.join(reason)}") from error


def _check_request(old: Path, new: Path, settings: Settings, cwd: Path) -> str:
    if sys.platform == "win32":
        raise UsageError("verify needs fork(), which Windows lacks: run it under WSL")
    for path in (old, new, settings.setup):
        if path is not None and not (cwd / path).is_file():
            raise UsageError(f"{path} is not a file")
    if settings.world_size < 2:
        raise UsageError("--world-size must be at least 2")
    if settings.device not in ("cpu", "cuda"):
        raise UsageError(f"--device must be cpu or cuda, not {settings.device}")
    if settings.model is not None and not all(settings.model.partition(":")):
        raise UsageError(f"--model must have the form module:factory, not {settings.model}")
    if settings.timeout is not None and settings.timeout <= 0:
        raise UsageError("--timeout must be above 0")
    name = settings.python or sys.executable
    found = shutil.which(cwd / name if "/" in name else name)
    if found is None:
        raise UsageError(f"--python {name} is not a program")
    return str(Path(found).absolute())


class Session:
    def __init__(
        self, started: runner.Runner, old: Project, new: Project, settings: Settings, cwd: Path, progress: Progress
    ) -> None:
        self.runner, self.old, self.new, self.progress = started, old, new, progress
        self.base = Job(
            script=str(old.script),
            top=str(old.top),
            tops=(str(old.top), str(new.top)),
            args=settings.args,
            gpus=settings.world_size,
            purpose="scout",
            device=settings.device,
            size=Size(narrow=settings.tiny_model),
            setup=str((cwd / settings.setup).resolve()) if settings.setup else None,
            model=settings.model,
            timeout=settings.timeout or Job.timeout,
        )

    def verdict(self) -> Verdict:
        scout = self._scout()
        if not scout.ran or not scout.steps:
            return checks.summarise_failure(scout, self.runner.facts)
        size = sizing.choose(scout)
        self.base = replace(self.base, work_limit=sizing.patience(scout))
        evidence = self._compare(scout, size)
        for _ in range(MOST_RETRIES):
            if (gentler := _gentler(size, evidence)) is None:
                break
            size, evidence = gentler, self._compare(scout, gentler)
        return checks.judge(evidence, self.runner.facts)

    def _scout(self) -> Run:
        self.progress("Trying OLD")
        plain = self._scout_with("python")
        if plain.ran or not self.old.mentions("init_process_group"):
            return plain
        launched = self._scout_launched()
        return launched if launched.ran or launched["group"] or execution.needs_launcher(plain) else plain

    def _scout_launched(self) -> Run:
        """As torch.distributed.launch starts a script, or else as apex.parallel.multiproc does."""
        legacy = self._scout_with("legacy")
        if _trains_in_group(legacy) or not self.old.mentions("--rank"):
            return legacy
        multiproc = self._scout_with("multiproc")
        return multiproc if _trains_in_group(multiproc) else legacy

    def _scout_with(self, launcher: str) -> Run:
        return sizing.scout(replace(self.base, launcher=launcher, seed=SCOUT_SEED), self.runner.run)

    def _compare(self, scout: Run, size: Size) -> Evidence:
        self.progress("Running NEW")
        job = replace(self.base, script=str(self.new.script), top=str(self.new.top), purpose="record", size=size)
        job = replace(job, is_old=False, launcher="torchrun", apex="current" if scout["only_in_apex"] else "absent")
        can_group = self.new.mentions("init_process_group")
        new = self.runner.run(job if can_group or scout.gpus > 1 else replace(job, launcher="python"))
        never_grouped = new.outcome == "alone" or (len(new.ranks) > 1 and scout.gpus == 1 and not new["group"])
        if never_grouped or self._spawns(new):
            new = self.runner.run(replace(job, launcher="python"))
        if len(new.ranks) > 1 and scout.gpus == 1 and not scout["wrapper"] and self.old.mentions("init_process_group"):
            launched = self._scout_launched()  # OLD can train both ways: take the one that NEW takes
            scout = launched if _trains_in_group(launched) else scout

        self.progress("Running OLD on the same samples")
        reached = max(len(rank["step"]) for rank in new.ranks)
        patience = job.work_limit * (len(new.ranks) if new.ran else 1)  # OLD may do the work of all ranks
        follow = replace(scout.job, purpose="replay", seed=job.seed, work_limit=patience, leader=new.job.folder)
        old = self.runner.run(replace(follow, size=size if new.ran else replace(size, steps=reached + 1)))
        return Evidence(scout, old, new, never_grouped and can_group, self._again)

    def _spawns(self, new: Run) -> bool:
        """Whether NEW starts its own ranks. If so, the launcher's processes may have raced on their way there."""
        may_have_raced = new.crash and len(new.ranks) > 1 and not new["group"]
        if may_have_raced and any(map(self.new.mentions, ("spawn", "start_processes"))):
            new = self.runner.run(replace(new.job, first_only=True))
        return new.outcome == "spawns"

    def _again(self, run: Run, purpose: str) -> Run:
        job = replace(run.job, purpose=purpose)
        if purpose == "overflow":
            self.progress("Running NEW with an overflow")
            size = replace(job.size, steps=OVERFLOW_STEPS)
            return self.runner.run(replace(job, size=size, overflow_at=run.steps[0]["first_backward"]))
        self.progress("Running NEW in half precision" if purpose == "half" else "Running OLD again")
        return self.runner.run(replace(job, leader=None) if purpose == "free" else job)


def _trains_in_group(run: Run) -> bool:
    return run.ran and bool(run["group"]) and bool(run.steps)


def _gentler(size: Size, evidence: Evidence) -> Size | None:
    """A size to try instead, where the shrinking itself may be what went wrong."""
    return next((each for each in _remedies(size, evidence.old, evidence.new) if each != size), None)


def _remedies(size: Size, old: Run, new: Run) -> Iterator[Size]:
    whole_passes = replace(size, batches=None, skip_after=None)
    is_cut = any(size.batches and len(each["order"]) > size.batches for each in old["pass"])
    if old.crash and is_cut and any(name in old.crash["error"] + old.crash["message"] for name in TOO_FEW_BATCHES):
        yield whole_passes
    if old.crash and old["skip"]:  # it may keep a record of every round
        yield replace(size, skip_after=None)
    if old.crash and size.image_side:
        yield replace(size, image_side=None, narrow=True)
    is_thinned = sizing.was_thinned(old) or sizing.was_thinned(new)  # a rank's whole evaluation is cut further
    if (old.crash or new.crash) and is_thinned and not (new.crash and "Import" in new.crash["error"]):
        yield replace(size, samples=None, narrow=True)
    if old.crash and is_cut:
        yield whole_passes
    skips = [[skip["step"] for skip in run.ranks[0]["skip"]] for run in (old, new)]
    if old.ran and new.ran and skips[0] != skips[1]:
        yield replace(size, skip_after=None)
