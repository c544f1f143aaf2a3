"""Whether the scripts ran at all: crashes, hangs, and ranks that never meet."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from ddpmigrate.verify.checks.evidence import Evidence
from ddpmigrate.verify.trace import Run
from ddpmigrate.verify.verdict import Finding, difference, note, obstacle

SETUP_TEMPLATE = """\
If its data is not on this machine, pass --setup FILE. That file runs before each script, and may write
small data files or replace the dataset:

    import torch
    import my_data  # the module that defines the dataset

    my_data.MyDataset.__init__ = lambda self, *args, **kwargs: None
    my_data.MyDataset.__len__ = lambda self: 64
    my_data.MyDataset.__getitem__ = lambda self, index: (torch.randn(3, 64, 64), index % 2)"""
DATA_ERRORS = ("FileNotFoundError", "NotADirectoryError", "OSError", "AssertionError", "PermissionError", "URLError")
CODE_ERRORS = re.compile(
    r"raises ((Attribute|Name|Syntax|Indentation|Tab)Error|TypeError: \S+\(\) (missing|got|takes))"
)
BEYOND_PRETEND_GPUS = ("has no attribute '_cuda_", "torch/distributed/optim/", "re-initialize CUDA in forked")
LONGEST_MESSAGE = 400


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    if new.failed and not _fails_alone_too(evidence):
        yield _new_failure(new)
    elif old.failed:
        yield old_failure(old)
    elif "slow" in (old.outcome, new.outcome):
        end = next(event for run in (new, old) for event in run["end"] if event["how"] == "slow")
        evidence.unreached.append(f"what follows the long computation at {end['site']}, after step {end['step']}")
        if len(old.steps) != len(new.steps):
            advice = "Make that part smaller for the check, by an argument or in --setup."
            yield obstacle("too-long", "one script computes for too long without a step", end["site"], advice)
    if len(new.ranks) > 1 and new.ran:
        yield from _mismatched_collectives(new)
    if len(new.ranks) == 1 and evidence.scout.gpus > 1:
        if evidence.ranks_train_alone or new.gpus == 1:
            message = "under torchrun NEW joins no process group, so each rank would train alone"
            yield difference("no-group", message, advice="torchrun sets LOCAL_RANK, and passes no --local_rank.")
        else:
            yield note("no-group", "NEW still uses DataParallel, and was run as one process")


def needs_launcher(run: Run) -> bool:
    return run.crash is not None and any(name in run.crash["message"] for name in ("RANK", "WORLD_SIZE"))


def _fails_alone_too(evidence: Evidence) -> bool:
    """OLD may fail like NEW only because it was given NEW's samples."""
    old, new = evidence.old, evidence.new
    return _fail_alike(old, new) and (old.crash is None or not evidence.again(old, "free").ran)


def _fail_alike(old: Run, new: Run) -> bool:
    if old.crash and new.crash:
        return all(old.crash[key] == new.crash[key] for key in ("error", "step"))
    return old.outcome == new.outcome and len(old.steps) == len(new.steps)


def what_happened(run: Run) -> tuple[str, str]:
    """A sentence without its subject, and the line."""
    on_rank = f" on rank {run.culprit}" if len(run.ranks) > 1 else ""
    if crash := run.crash:
        text = crash["message"]
        if crash["error"] == "SystemExit":
            text = " ".join([f"status {text}:", *run.ranks[run.culprit].log.strip().splitlines()[-1:]])
        text = " ".join(text.split())
        text = text if len(text) <= LONGEST_MESSAGE else text[:LONGEST_MESSAGE] + " ..."
        return f"raises {crash['error']}{on_rank}: {text}", crash["site"]
    if run.outcome == "died":
        last = "".join(run.ranks[run.culprit].log.strip().splitlines()[-1:])
        return f"ends abruptly{on_rank}: {last[:LONGEST_MESSAGE]}", ""
    places = [f"rank {rank} {'is at ' + place if place else 'has finished'}" for rank, place in enumerate(run.places)]
    verb = "hangs" if run.outcome == "hung" else f"is still running after {run.job.timeout:g} s"
    return f"{verb}: {'; '.join(places)}", next((place.split(" in ")[0] for place in run.places if place), "")


def _new_failure(new: Run) -> Finding:
    what, where = what_happened(new)
    if new.outcome == "timeout":
        return obstacle("timeout", f"NEW {what}", where, "Raise --timeout, or pass --tiny-model.")
    if new.crash and any(sign in new.crash["message"] for sign in BEYOND_PRETEND_GPUS):
        return obstacle("unsupported", f"NEW {what}", where, "The pretend GPUs cannot run this part of torch.")
    advice = ""
    if new.outcome == "hung":
        advice = "Every rank must make the same collective calls, and forward and backward through DDP are such calls."
    elif "apex" in what:
        advice = "NEW runs without apex, unless OLD uses a part of it that torch lacks."
    elif "FileExistsError" in what:
        advice = "The ranks race to make this folder: use os.makedirs(..., exist_ok=True)."
    return difference("hang" if new.outcome == "hung" else "crash", f"NEW {what}", where, advice)


def old_failure(old: Run) -> Finding:
    if not old.failed:
        advice = (
            "Pass the arguments that make it train, after --. Updates without a torch.optim.Optimizer are not seen."
        )
        return obstacle("no-steps", "OLD took no optimizer step", advice=advice)
    what, where = what_happened(old)
    error = old.crash["error"] if old.crash else ""
    if error in ("ModuleNotFoundError", "ImportError"):
        advice = "Install what it imports, or pass --python with the interpreter that has it."
    elif error == "SystemExit":
        advice = "Pass the script's own arguments after --."
    elif old.outcome == "timeout":
        advice = "Raise --timeout, or pass --tiny-model."
    elif "Absent" in what:  # the stand-in for weights
        advice = "It works on weights that are not on this machine. Fetch them, or switch that part off in --setup."
    elif error in DATA_ERRORS or "num_samples" in what or not (old["pass"] or CODE_ERRORS.search(what)):
        advice = SETUP_TEMPLATE
    else:
        advice = "Repair OLD, or pass --python with the environment that it was written for."
    return obstacle("old-fails", f"OLD {what}", where, advice)


def _mismatched_collectives(new: Run) -> Iterator[Finding]:
    """gloo may get through calls that do not match, where NCCL would hang or mix up their data."""
    for calls in zip_longest(*(rank["collective"] for rank in new.ranks)):
        if None not in calls and len({(call["what"], str(call["shape"])) for call in calls}) > 1:
            listed = "; ".join(f"rank {call['rank']} calls {call['what']} at {call['site']}" for call in calls)
            yield difference("collectives", f"the ranks' collectives do not match: {listed}", calls[0]["site"])
            return
