"""Whether half precision and loss scaling are on where they were, and whether NEW survives an overflow."""

import math
from collections import defaultdict
from collections.abc import Iterator

from ddpmigrate.verify.checks import training
from ddpmigrate.verify.checks.epochs import training_passes
from ddpmigrate.verify.checks.evidence import Evidence, close
from ddpmigrate.verify.checks.execution import what_happened
from ddpmigrate.verify.trace import Event, Run
from ddpmigrate.verify.verdict import Finding, difference, note, obstacle

HALF_LOSS_LIMIT = 0.05


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    if not old.steps or not new.steps:
        return
    yield from _regions(evidence)
    if new.job.device == "cuda" and not new.failed and any(product["half"] for product in new["product"]):
        yield from _really_half(evidence, evidence.again(new, "half"))
    if new["step_under_autocast"] and not old["step_under_autocast"]:
        message = "the optimizer steps inside autocast, whose cached copies of the weights then go stale"
        yield difference("autocast-step", message, new["step_under_autocast"][0]["site"])
    if new["bfloat16"] and not old["bfloat16"]:
        yield note("bfloat16", "NEW computes in bfloat16, which rounds more than float16", new["bfloat16"][0]["site"])
    yield from _renewed_scalers(old, new)
    dynamic = any(event["dynamic"] for event in old["scaler"])
    if old["scaler"] and not new["scaler"]:
        yield difference("no-scaler", "OLD scales its loss, and NEW does not", new.steps[0]["site"])
    elif new["scaler"] and not old["scaler"] and not any(product["half"] for product in old["product"]):
        yield difference(
            "extra-scaler", "NEW scales its loss, and OLD trains in plain float32", new["scaler"][0]["site"]
        )
    elif new["scaler"] and not new.failed:
        yield from _overflow(evidence, evidence.again(new, "overflow"), dynamic)


def _renewed_scalers(old: Run, new: Run) -> Iterator[Finding]:
    """Once in an epoch, that costs a few skipped steps. In each step, a scale that is too large skips them all."""
    renewals = [] if old["scaler_renewed"] else new.ranks[0]["scaler_renewed"]
    if renewals:
        is_for_each_step = len(renewals) >= len(new.steps) - 1 > len(training_passes(new.ranks[0]))
        report = difference if is_for_each_step and len(renewals) > 1 else note
        message = "a new scaler takes over here, and has forgotten the scale that the last one found"
        yield report("scaler-renewed", message, renewals[0]["site"], "Make one GradScaler, before the loop.")


def _by_layer(run: Run) -> dict[tuple[str, bool], dict[bool, Event]]:
    layers: dict[tuple[str, bool], dict[bool, Event]] = defaultdict(dict)
    for event in run["product"]:
        layers[event["layer"], event["training"]].setdefault(event["half"], event)
    return layers


def _regions(evidence: Evidence) -> Iterator[Finding]:
    old, new = _by_layer(evidence.old), _by_layer(evidence.new)
    if any(True in uses for uses in (*old.values(), *new.values())):
        evidence.compared.append("which layers run in half precision")
    for key in (key for key in new if key in old):
        phase = "in training" if key[1] else "without gradients"
        if False in new[key] and False not in old[key]:
            message = f"{phase}, {key[0]} ran in half precision and is now outside autocast"
            yield difference("autocast", message, new[key][False]["site"])
        elif True in new[key] and True not in old[key] and not evidence.old["half_weights"]:
            message = f"{phase}, {key[0]} ran in float32 and is now in half precision"
            yield difference("autocast", message, new[key][True]["site"])


def _really_half(evidence: Evidence, run: Run) -> Iterator[Finding]:
    """Its gradients are not compared: rounding moves them by several percent, and the first steps overflow."""
    if run.failed:
        what, where = what_happened(run)
        report = obstacle if run.outcome == "timeout" else difference
        yield report("half-precision", f"in real half precision NEW {what}", where)
    elif not run["first_loss"]:
        evidence.unreached.append("a loss in real half precision")
    else:
        evidence.compared.append("NEW's first loss in real half precision with that in float32")
        for full, half in zip(evidence.new["first_loss"], run["first_loss"], strict=False):
            if not close(full["value"], half["value"], HALF_LOSS_LIMIT, 1e-3):
                message = (
                    f"NEW's first loss is {half['value']:.4g} in half precision and {full['value']:.4g} in float32"
                )
                advice = "Something needs float32, unless OLD's was as far off. Compare a short run of both."
                yield obstacle("half-precision", message, half["site"], advice)


def _overflow(evidence: Evidence, run: Run, dynamic: bool) -> Iterator[Finding]:
    if not run["overflow_injected"]:
        return
    evidence.compared.append("what NEW does when one rank's loss overflows")
    advice = "Step through scaler.step(optimizer) and call scaler.update(), on every rank."
    for step in run["step"]:
        if step["overflowed"] or not all(math.isfinite(norm) for norm, _ in step["gradients"]):
            yield difference("overflow", "after an overflow, NEW does not skip the step", step["site"], advice)
            return
    if run.failed or (any(training.drift(run)) and not any(training.drift(evidence.new))):
        what = "drift apart" if not run.failed else "hang" if run.outcome == "hung" else "crash"
        where = run.crash["site"] if run.crash else run["scaler"][0]["site"]
        yield difference("overflow", f"after an overflow on one rank, NEW's ranks {what}", where, advice)
    elif dynamic and not all(rank["scale_lowered"] for rank in run.ranks):
        yield difference(
            "overflow", "after an overflow, NEW does not lower its scale", run["scaler"][0]["site"], advice
        )
