"""Step by step: gradients, updates and optimizer settings against OLD's, and the ranks against each other."""

import math
from collections.abc import Iterator
from statistics import fmean, median_low

from ddpmigrate.verify.checks.epochs import training_passes
from ddpmigrate.verify.checks.evidence import Evidence, close, counted
from ddpmigrate.verify.trace import Event, Run
from ddpmigrate.verify.verdict import Finding, Step, difference, note, obstacle

GRADIENT_LIMIT = 1e-3
UPDATE_LIMIT = 1e-3
LOSS_LIMIT = 1e-4
RANKS_LIMIT = 1e-5
ROUNDING = 1e-5  # of a gradient: the repositories in the benchmark stay below a third of this


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    yield from _noise(evidence)
    yield from _epsilons(old, new)
    apart = list(drift(new)) if not any(drift(old)) else []
    yield from apart
    pairs = list(zip(old.steps, new.steps, strict=False))
    if pairs:
        evidence.compared.append(f"losses, gradients, updates and optimizer settings in {counted(len(pairs), 'step')}")
    for number, (mine, theirs) in enumerate(pairs):
        findings = list(_step(evidence, number, mine, theirs))
        yield from (finding for finding in findings if not (apart and finding.check == "gradients"))
        if any(finding.check in ("parameters", "settings") for finding in findings):
            break
    yield from _growing_errors(evidence)
    if evidence.both_ran:
        yield from _length(evidence)
    if pairs and len(new.ranks) > 1 and len(old.ranks) == 1:
        mine, theirs = pairs[-1]
        whole = all(each["whole"] for each in training_passes(old.ranks[0]))
        if whole and 0 < mine["layer_inputs"] <= theirs["layer_inputs"]:
            message = "every rank runs the model on the whole batch, so more GPUs bring nothing"
            yield difference("not-split", message, theirs["site"], "Give each rank its own share of each batch.")


def drift(run: Run) -> Iterator[Finding]:
    for number, steps in enumerate(zip(*(rank["step"] for rank in run.ranks), strict=False), 1):
        first, *others = steps if all(each["names"] == steps[0]["names"] for each in steps) else map(_by_name, steps)
        for other in others:
            if first["settings"] != other["settings"]:
                message = f"at step {number} the ranks' optimizer settings differ: {_changed_setting(first, other)}"
                yield difference("drift", message, first["site"], "A scheduler is fed one rank's own number.")
                return
            for kind, advice in (
                ("gradients", "Nothing averages it: it is outside DDP, or its forward or backward bypasses DDP."),
                ("after", "The ranks do not start from the same value, or do not update it alike."),
            ):
                name = _first_unequal(first, other, kind, RANKS_LIMIT)
                if name is not None:
                    what = "gradient" if kind == "gradients" else "value"
                    message = (
                        f"the ranks drift apart: at step {number} the {what} of {name} differs on rank {other['rank']}"
                    )
                    yield difference("drift", message, first["site"], advice)
                    return


def _by_name(step: Event) -> Event:
    """Each process lists a set of weights in an order of its own."""
    order = sorted(range(len(step["names"])), key=lambda at: [step[key][at] for key in ("names", "shapes", "before")])
    return {**step, **{key: [step[key][at] for at in order] for key in ("names", "shapes", "gradients", "after")}}


def _first_unequal(a: Event, b: Event, kind: str, limit: float) -> str | None:
    for name, shape, (norm, total), (other_norm, other_total) in zip(
        a["names"], a["shapes"], a[kind], b[kind], strict=False
    ):
        if not (
            close(norm, other_norm, limit) and close(total, other_total, limit, limit * norm * math.prod(shape) ** 0.5)
        ):
            return str(name)
    return None


def _changed_setting(a: Event, b: Event) -> str | None:
    for first, second in zip(a["settings"], b["settings"], strict=False):
        for key in first.keys() & second.keys():
            values = [value if isinstance(value, list) else [value] for value in (first[key], second[key])]
            if not all(close(x, y, 1e-6) for x, y in zip(*values, strict=False)):
                return f"{key} is {second[key]}, not {first[key]}"
    return None


def _step(evidence: Evidence, index: int, old: Event, new: Event) -> Iterator[Finding]:
    at, site = f"at step {index + 1}", new["site"]
    if old["shapes"] != new["shapes"]:
        counts = f"{len(new['shapes'])} tensors against {len(old['shapes'])}"
        yield difference("parameters", f"{at} the optimizer trains other parameters than OLD's ({counts})", site)
        return
    if len(old["settings"]) == len(new["settings"]) and (changed := _changed_setting(old, new)):
        yield difference("settings", f"{at} the optimizer's {changed} as in OLD", site)
        return
    unaligned = [event for event in evidence.old["unaligned"] if event["at"] == index]
    if name := _first_unequal(old, new, "before", RANKS_LIMIT * evidence.slack):
        message = f"before step {index + 1}, {name} does not have OLD's value"
        yield _unless_random(unaligned, difference("initial-weights", message, site))
        return
    gradients, update = old.get("gradient_error"), old.get("update_error")
    if gradients and gradients["error"] > GRADIENT_LIMIT * evidence.slack:
        name = old["names"][gradients["parameter"]]
        message = f"{at} the gradient of {name} is off by {gradients['error']:.2g} of its size"
        finding = difference("gradients", message, site, _cause(evidence, index, gradients))
        finding = _unless_random([event for event in unaligned if not event["setup"]], finding)
        yield _unless_uneven(evidence, index, finding)
    elif update and update["error"] > UPDATE_LIMIT:
        message = (
            f"{at} {new['optimizer']} moves {old['names'][update['parameter']]} otherwise than OLD's {old['optimizer']}"
        )
        yield difference(
            "update", message + ", given the same gradients", site, "Check its class and its loaded state."
        )
    elif {old["decouples_decay"], new["decouples_decay"]} == {True, False}:
        kinds = ["apart from" if step["decouples_decay"] else "through" for step in (new, old)]
        message = f"{at} {new['optimizer']} decays weights {kinds[0]} the gradient, and OLD's {kinds[1]} it"
        yield difference("update", message, site, "FusedAdam is AdamW, unless it is given adam_w_mode=False.")
    elif gradients:
        mine, theirs = _losses(evidence, index)
        if mine is not None and theirs is not None and not close(mine, theirs, LOSS_LIMIT * evidence.slack, 1e-6):
            yield note(
                "loss", f"{at} the gradients agree, but the ranks' mean loss is {theirs:.6g}, not {mine:.6g}", site
            )


def _growing_errors(evidence: Evidence) -> Iterator[Finding]:
    """OLD goes on from NEW's weights, so rounding stays level. What grows is some other state, and may grow on."""
    by_site: dict[str, list[float]] = {}
    for old, new in zip(evidence.old.steps, evidence.new.steps, strict=False):
        if gradients := old.get("gradient_error"):
            by_site.setdefault(new["site"], []).append(gradients["error"])
    for site, errors in by_site.items():
        later = median_low(errors[1:]) / evidence.slack if len(errors) > 2 else 0
        if max(ROUNDING, 100 * errors[0]) < later <= GRADIENT_LIMIT:
            message = f"the gradients' error grows from {errors[0]:.0e} to {max(errors):.0e}, which rounding does not"
            advice = "Look for a running mean, a queue or the like that each rank now updates from its own samples."
            yield note("growing-error", message, site, advice)


def _unless_uneven(evidence: Evidence, index: int, finding: Finding) -> Finding:
    """No migration divides an odd last batch. Padding it is a note too."""
    uneven = next((event for event in evidence.old["uneven_batch"] if event["step"] == index), None)
    if uneven is None:
        return finding
    shares = " + ".join(map(str, uneven["shares"]))
    message = f"{finding.message}: the ranks divide a short batch into {shares} samples, and each part counts alike"
    return note("uneven-batch", message, finding.where, "For an exact run, drop the last batch or make it divide.")


def _unless_random(unaligned: list[Event], finding: Finding) -> Finding:
    if not unaligned:
        return finding
    draw = unaligned[0]
    message = (
        f"{finding.message}, but OLD's {draw['name']} at {draw['site']} has no counterpart in NEW to align it with"
    )
    return obstacle(
        "randomness", message, finding.where, "Turn that randomness off for the check, by an argument or in --setup."
    )


def _cause(evidence: Evidence, index: int, gradients: Event) -> str:
    old, new, ratio = evidence.old, evidence.new, gradients["ratio"]
    ranks = len(new.ranks)
    if gradients["cosine"] > 0.9999:
        if ranks > 1 and close(ratio * ranks, 1, 0.01):
            share = "half" if ranks == 2 else f"1/{ranks}"
            return f"Gradients are {share} as large: a summed or gathered loss. Multiply it by {ranks}."
        if ranks > 1 and close(ratio, ranks, 0.01):
            return f"Gradients are {ranks} times as large: a mean loss is multiplied, or gradients are summed."
        if new["scaler"] and not 1e-2 < ratio < 1e2:
            return f"Gradients are {ratio:.3g} times as large: they are used while scaled. Call unscale_ first."
        return f"Gradients are {ratio:.3g} times as large: check the loss's divisor and the clipping."
    if bool(new["sync_batch_norm"]) != bool(old["sync_batch_norm"]):
        return "One side synchronises BatchNorm. DataParallel normalises each GPU's chunk by itself."
    for event in old["ranks_draw_apart"]:
        return f"OLD makes one {event['name']} draw for the whole batch, and each rank its own, at {event['site']}."
    mine, theirs = _losses(evidence, index)
    if mine is not None and theirs is not None and not close(mine, theirs, LOSS_LIMIT):
        return (
            "The loss differs too. Class weights, masks, counts and comparisons between samples now see one rank's "
            "share of the batch: reduce the divisor, or gather the outputs with their gradients."
        )
    return "The loss agrees, so look between backward and the step: gathering, accumulation, clipping, zero_grad."


def _losses(evidence: Evidence, index: int) -> tuple[float | None, float | None]:
    def mean(run: Run) -> float | None:
        losses = [rank["step"][index]["losses"] for rank in run.ranks if index < len(rank["step"])]
        return fmean(map(sum, losses)) if losses and all(losses) else None

    return mean(evidence.old), mean(evidence.new)


def table(evidence: Evidence) -> list[Step]:
    rows = []
    for index, (old, _) in enumerate(zip(evidence.old.steps, evidence.new.steps, strict=False)):
        error = old.get("gradient_error") or old.get("update_error")  # a step with a closure has only the latter
        rows.append(Step(index + 1, *_losses(evidence, index), error["error"] if error else None))
    return rows


def _length(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    totals = [len(run.steps) for run in (old, new)]
    skipped = [sum(event["rounds"] for event in run.ranks[0]["skip"]) for run in (old, new)]
    if totals[0] != totals[1] or old.outcome != new.outcome:
        counts = [f"{'over ' * (run.outcome == 'stopped')}{len(run.steps)}" for run in (old, new)]
        yield difference("step-count", f"NEW takes {counts[1]} optimizer steps, and OLD {counts[0]}")
    elif skipped[0] != skipped[1]:
        message = f"NEW's loop has {skipped[1]} more rounds to go where OLD's has {skipped[0]}"
        yield difference("step-count", message, "".join(event["site"] for event in new.ranks[0]["skip"][:1]))
    elif old.outcome == "stopped":
        evidence.unreached.append(f"the end of the scripts, which were stopped after {counted(totals[0], 'step')}")
    if old.steps and not any(norm for step in old.steps for norm, _ in step["gradients"] if math.isfinite(norm)):
        yield obstacle("no-gradients", "OLD's gradients are all zero or not finite, so their agreement shows nothing")


def _epsilons(old: Run, new: Run) -> Iterator[Finding]:
    for event in new["epsilon"] if old.steps else ():
        before = [each["value"] for each in old["epsilon"] if each["shapes"] == event["shapes"]]
        if before and event["value"] not in before:
            message = f"a normalisation layer has eps={event['value']}, and OLD's has eps={before[0]}"
            yield difference("epsilon", message, event["site"])


def _noise(evidence: Evidence) -> Iterator[Finding]:
    def alike(run: Run) -> Event | None:
        firsts = [rank["noise"][0] for rank in run.ranks if rank["noise"]]
        return firsts[0] if len(firsts) > 1 and len({each["state"] for each in firsts}) == 1 else None

    events = evidence.old["same_noise"]
    if len(evidence.old.ranks) > 1 and not alike(evidence.scout) and (event := alike(evidence.new)):
        events = [{**event, "dropout": "dropout" in event["name"]}]
    for event in events:
        report = note if event["dropout"] else difference  # torch.manual_seed gave DataParallel's GPUs one seed too
        advice = "Add the rank to the seed, after the data is split."
        yield report("same-noise", f"every rank draws the same numbers from {event['name']}", event["site"], advice)
    for event in evidence.new.ranks[0]["repeated_noise"][:1]:
        if not any(each["step"] <= event["step"] for each in evidence.old["repeated_noise"]):
            message = f"at step {event['step'] + 1}, {event['name']} draws the numbers of an earlier step again"
            report = note if "dropout" in event["name"] else difference
            yield report("repeated-noise", message, event["site"], "Seed once before training, or add the epoch.")
