"""Schedulers and clipping. A short run seldom gets to a fall in the rate, so their settings are compared too."""

from collections.abc import Iterator
from itertools import cycle

from ddpmigrate.verify.checks.evidence import Evidence, close, counted
from ddpmigrate.verify.checks.training import GRADIENT_LIMIT
from ddpmigrate.verify.trace import Event
from ddpmigrate.verify.verdict import Finding, difference, note

RATE_LIMIT = 1e-6
SMALLEST_SCALE = 100  # a limit may be multiplied by the loss scale, in place of unscaling


def check(evidence: Evidence) -> Iterator[Finding]:
    if evidence.both_ran:
        yield from _plateau(evidence)
    if evidence.both_ran and len(evidence.old.steps) == len(evidence.new.steps) > 0:
        yield from _schedulers(evidence)
        yield from _clipping(evidence)


def _schedulers(evidence: Evidence) -> Iterator[Finding]:
    count = len(evidence.old.ranks[0]["schedule"])
    for rank, twin in zip(evidence.new.ranks if count else (), cycle(evidence.old.ranks), strict=False):
        old = twin["schedule"]
        if not old:
            continue
        if [each["name"] for each in old] != [each["name"] for each in rank["schedule"]]:
            report = note if rank["schedule"] or not any(each["taken"] for each in old) else difference
            yield report("scheduler", f"rank {rank.number} does not have OLD's {old[0]['name']}, or has others too")
            return
        for mine, theirs in zip(old, rank["schedule"], strict=True):
            if gap := _gap(evidence, mine, theirs):
                advice = "With the same global batch, an epoch has as many steps as before."
                yield difference("scheduler", f"rank {rank.number}'s {theirs['name']} {gap}", theirs["site"], advice)
                return
    if count:
        evidence.compared.append(f"the rates to come from {counted(count, 'scheduler')}")


def _gap(evidence: Evidence, old: Event, new: Event) -> str | None:
    if old["taken"] != new["taken"]:
        return f"is at round {new['taken']}, and OLD's at {old['taken']}"
    for key, value in old["options"].items():
        if new["options"].get(key) != value:
            return f"has {key}={new['options'].get(key)}, and OLD's {value}"
    for (at, mine), (_, theirs) in zip(old["rates"], new["rates"], strict=False):
        if mine is not None and theirs is not None and not close(mine, theirs, RATE_LIMIT * evidence.slack):
            return f"will give {theirs:.6g} at round {at}, and OLD's {mine:.6g}"
    return None


def _plateau(evidence: Evidence) -> Iterator[Finding]:
    """The rate may not fall within a short run, so what the scheduler is fed is compared too."""
    old = evidence.old
    if len(old.ranks) > 1 or old["unaligned"]:
        return
    for rank in evidence.new.ranks:
        for mine, theirs in zip(old["plateau"], rank["plateau"], strict=False):
            if not close(mine["value"], theirs["value"], GRADIENT_LIMIT * evidence.slack):
                message = (
                    f"rank {rank.number} gives ReduceLROnPlateau {theirs['value']:.6g}, and OLD {mine['value']:.6g}"
                )
                yield difference("plateau", message, theirs["site"], "Reduce the number over all ranks first.")


def _clipping(evidence: Evidence) -> Iterator[Finding]:
    for mine in evidence.old.ranks[0]["clip"]:
        theirs = [each for each in evidence.new.ranks[0]["clip"] if each["step"] == mine["step"]]
        limits = [each["limit"] for each in theirs]
        is_scaled = evidence.new["scaler"] and any(each > SMALLEST_SCALE * mine["limit"] for each in limits)
        if not is_scaled and not any(close(each, mine["limit"], GRADIENT_LIMIT * evidence.slack) for each in limits):
            does = f"clips at {limits[0]:.6g}" if limits else "does not clip"
            message = f"at step {mine['step'] + 1} NEW {does}, and OLD clips at {mine['limit']:.6g}"
            yield difference("clipping", message, theirs[0]["site"] if theirs else "", f"OLD: {mine['site']}")
            return
