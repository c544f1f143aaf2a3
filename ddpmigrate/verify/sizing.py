"""Chooses how small to make the runs, from a first step of OLD. Work is counted, not timed, so the choice repeats."""

import math
from collections.abc import Callable
from dataclasses import replace

from ddpmigrate.verify.probe.job import Job, Size
from ddpmigrate.verify.trace import Run

# Work is in multiplications; one core does about 2e10 a second.
RUN_WORK = 1.5e11
FORWARD_WORK = 2e10  # above this for one step, the model is too slow
WHOLE_BATCH_WORK = 2e9  # below this for one step, batches stay whole
WORK_PER_WEIGHT = 600  # to store and compare it
FEWEST_BATCHES, MOST_STEPS = 2, 150
EPOCHS = 3  # two, and the last
IMAGE_SIDE = 64


def scout(job: Job, run: Callable[[Job], Run]) -> Run:
    """Runs OLD up to its first step, shrunk as little as will do."""
    for samples in (2 * job.gpus, None):
        size = replace(job.size, samples=samples)
        result = run(replace(job, size=size, work_limit=FORWARD_WORK))
        if result.outcome == "slow":
            result = run(replace(job, size=replace(size, image_side=IMAGE_SIDE), work_limit=FORWARD_WORK))
            if result.outcome == "slow":
                result = run(replace(job, size=replace(size, image_side=IMAGE_SIDE, narrow=True), work_limit=RUN_WORK))
            if not result.ran:
                result = run(replace(job, size=replace(size, narrow=True), work_limit=10 * RUN_WORK))
        skipped_all = result.ran and not result.steps  # as a script does that leaves out short batches
        if not (result.outcome == "crashed" or skipped_all) or not was_thinned(result):
            break
    return result


def was_thinned(run: Run) -> bool:
    return _thinning(run) > 1


def _thinning(run: Run) -> float:
    samples = run.job.size.samples
    if samples is None:
        return 1.0
    kept = samples * (run.job.gpus if len(run.ranks) == 1 else 1)
    return max([1.0, *(len(each["order"][0]) / kept for each in run["pass"] if each["order"])])


def patience(scouted: Run) -> float:
    return max(Job.work_limit, 10 * float(scouted.steps[0]["work"]))


def choose(scouted: Run) -> Size:
    size, steps = scouted.job.size, scouted.steps
    batches_per_step = max(1, steps[0]["batches"])
    steps_per_batch = len(steps) if steps[0]["batches"] else 1
    forward = steps[-1]["work"] * len(scouted.ranks) / len(steps)
    if forward * _thinning(scouted) < WHOLE_BATCH_WORK:
        forward, size = forward * _thinning(scouted), replace(size, samples=None)
    weights = max(sum(map(math.prod, step["shapes"])) for step in steps)
    affordable = min(MOST_STEPS, RUN_WORK / (3 * forward + WORK_PER_WEIGHT * weights))
    rounds = max(FEWEST_BATCHES, int(affordable / EPOCHS / steps_per_batch))
    per_epoch = rounds * steps_per_batch
    return replace(
        size,
        steps=(EPOCHS + 1) * per_epoch if affordable < MOST_STEPS else MOST_STEPS,
        batches=rounds * batches_per_step,
        skip_after=(EPOCHS - 1) * per_epoch,
        batches_per_step=batches_per_step,
    )
