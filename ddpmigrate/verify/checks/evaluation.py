"""Whether NEW evaluates on all that OLD does, and reports the same results.

A printed number may rightly differ: it may be one rank's training loss. To tell, OLD is run again with its model's
outputs spoilt during evaluation. The numbers that change are the results.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal

from ddpmigrate.verify.checks.epochs import Epoch, flat, line_up, training_passes
from ddpmigrate.verify.checks.evidence import Evidence, close, counted
from ddpmigrate.verify.trace import Event, Rank, Run
from ddpmigrate.verify.verdict import Finding, difference, note

NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
RESULT_LIMIT = 1e-3
Slot = tuple[int, str, int, int]  # step, the line without its numbers, which such line from the end, which number


def check(evidence: Evidence) -> Iterator[Finding]:
    old = evidence.old
    epochs = [epoch for epoch in line_up(evidence) if not epoch.trains and _was_used(old, epoch)]
    if not epochs and not old["evaluation"]:
        evidence.unreached.append("an evaluation")
    if not evidence.both_ran:
        return
    if len(old.ranks) == 1:
        for epoch in epochs:
            yield from _coverage(evidence, epoch)
    if epochs:
        evidence.compared.append(f"the samples of {counted(len(epochs), 'evaluation')}")
    if not any(not event["setup"] for event in old["unaligned"]):
        yield from _results(evidence)


def _was_used(old: Run, epoch: Epoch) -> bool:
    """The last pass of a stopped run may have been about to train."""
    return old.outcome == "finished" or epoch.old[0]["step"] < len(old.steps)


def _coverage(evidence: Evidence, epoch: Epoch) -> Iterator[Finding]:
    own = epoch.old[0]
    if not epoch.new:
        if len(evidence.old.steps) == len(evidence.new.steps):
            message = f"OLD reads {own['dataset']} after step {own['step']}, at {own['site']}, and NEW does not"
            yield difference("evaluation-missing", message)
    elif not epoch.whole and not _is_reduced(evidence.new.ranks[0], epoch.new[0]):
        advice = "Let each rank evaluate on everything, or reduce sums and counts over the ranks."
        message = f"each rank evaluates on a share of {own['dataset']}, and no collective combines the results"
        trained = {each["loader"] for each in training_passes(evidence.old.ranks[0])}
        is_walked = any(each["number"] == own["number"] for each in evidence.old.ranks[0]["walked"])
        if own["loader"] in trained and not is_walked:  # a result of it is compared where it is printed
            yield note("evaluation-sharded", "a look at the training loader now gets one rank's samples", epoch.site)
        else:
            yield difference("evaluation-sharded", message, epoch.site, advice)
    elif epoch.complete and (extra := len(flat(epoch.new_order)) - len(flat(epoch.old_order))):
        yield note(
            "evaluation-samples",
            f"NEW evaluates on {abs(extra)} {'more' if extra > 0 else 'fewer'} samples",
            epoch.site,
        )


def _is_reduced(rank: Rank, recorded: Event) -> bool:
    return any(
        call["position"] > recorded["position"]
        and call["step"] == recorded["step"]
        and ("reduce" in call["what"] or "gather" in call["what"])
        for call in rank["collective"]
    )


def _numbers(run: Run) -> dict[Slot, tuple[str, Event]]:
    lines: dict[tuple[int, str], list[Event]] = defaultdict(list)
    for event in run.ranks[0]["line"]:
        lines[event["step"], " ".join(NUMBER.sub("#", event["text"]).split())].append(event)
    return {
        (step, form, from_end, position): (number, event)
        for (step, form), events in lines.items()
        for from_end, event in enumerate(reversed(events))
        for position, number in enumerate(NUMBER.findall(event["text"]))
    }


def _agree(a: str, b: str, limit: float) -> bool:
    last_digit = (
        0.0 if a.lstrip("-").isdigit() else 10.0 ** max(int(Decimal(each).as_tuple().exponent) for each in (a, b))
    )
    return close(float(a), float(b), limit, min(1.01 * last_digit, 0.011))


def _repeats(a: str, b: str) -> bool:
    """A GPU adds up in another order each time."""
    return close(float(a), float(b), 1e-5)


def _results(evidence: Evidence) -> Iterator[Finding]:
    old, new = _numbers(evidence.old), _numbers(evidence.new)
    shared = [slot for slot in old if slot in new]
    if shared:
        evidence.compared.append(f"{counted(len(shared), 'number')} reported after evaluations")
    limit = RESULT_LIMIT * evidence.slack
    suspects = [slot for slot in shared if not _agree(old[slot][0], new[slot][0], limit)]
    if not suspects:
        return
    numbers = {slot: old[slot][0] for slot in suspects}
    results, are_clear = _spoilt(evidence, numbers)
    for step in () if are_clear else dict.fromkeys(event["step"] for event in evidence.old["evaluation"]):
        results = results or _spoilt(evidence, numbers, step)[0]
    if results:
        repeated = _numbers(evidence.again(evidence.old, "replay"))  # a real time or a memory figure changes by itself
        results = [slot for slot in results if slot in repeated and _repeats(repeated[slot][0], old[slot][0])]
    slot = (results or suspects)[0]
    (mine, _), (theirs, event) = old[slot], new[slot]
    quoted = f"{theirs} where OLD has {mine}, in {event['text'].strip()[:200]!r}"
    if not results:
        yield note("printed", f"a reported number that is no result of evaluation differs: {quoted}", event["site"])
    elif _old_never_reduced(evidence):
        yield note("evaluation-results", f"OLD reports one rank's share of an evaluation: {quoted}", event["site"])
    else:
        yield difference("evaluation-results", f"an evaluation gives {quoted}", event["site"])


def _spoilt(evidence: Evidence, numbers: dict[Slot, str], step: int | None = None) -> tuple[list[Slot], bool]:
    """The numbers that change with the evaluations, or with those at one step, and whether that is all that do.

    An evaluation may steer training, by pseudo-labels or a schedule. From then on the training loss changes too.
    """
    old = evidence.old
    run = evidence.again(replace(old, job=replace(old.job, spoil_at=step)), "perturb")
    spoilt = _numbers(run)
    changed = [slot for slot, number in numbers.items() if slot in spoilt and not _repeats(spoilt[slot][0], number)]
    pairs = zip(old.steps, run.steps, strict=False)
    apart = (a["step"] for a, b in pairs if not close(sum(a["losses"]), sum(b["losses"]), 1e-5 * evidence.slack))
    steered = next(apart, len(old.steps))
    return [slot for slot in changed if slot[0] <= steered], all(slot[0] <= steered for slot in changed)


def _old_never_reduced(evidence: Evidence) -> bool:
    passes = [epoch.old[0] for epoch in line_up(evidence) if not epoch.trains]
    shares = [each for each in passes if not each["dataset"].endswith(f"({sum(map(len, each['order']))})")]
    return len(evidence.old.ranks) > 1 and any(not _is_reduced(evidence.old.ranks[0], each) for each in shares)
