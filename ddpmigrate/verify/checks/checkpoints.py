"""Whether NEW saves the checkpoints that OLD saves, key for key and value for value."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ddpmigrate.verify.checks.evidence import Evidence, close, counted, without_digits
from ddpmigrate.verify.trace import Event, Run
from ddpmigrate.verify.verdict import Finding, Weight, difference, note, obstacle

VALUE_LIMIT = 1e-3
ROUNDING = 1e-6
_OTHER_ROWS = "BatchNorm saw other rows in training mode, such as those of a batch that is no longer split."


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = _saves(evidence.old), _saves(evidence.new)
    for event in evidence.new["pickled_wrapper"] if not evidence.old["pickled_wrapper"] else ():
        message = "a DistributedDataParallel wrapper is pickled, and will not load without a process group"
        yield difference("pickled-wrapper", message, event["site"], "Save its .module or its state_dict().")
    if not old:
        evidence.unreached.append("a checkpoint: OLD saved none")
    pairs: list[tuple[Event, Event]] = []
    for key, saves in old.items():
        others = new.get(key) or next((new[each] for each in new if _renamed(key, each, old)), [])
        pairs += zip(saves, others, strict=False)
        if not others and evidence.both_ran:
            message = f"OLD saves {saves[0]['path']} after step {saves[0]['step']}, and NEW does not"
            yield _unless_random(evidence, difference("checkpoint-missing", message, advice=f"OLD: {saves[0]['site']}"))
    if evidence.both_ran:
        names = {without_digits(path) for path, _ in old}
        for (path, step), saves in new.items():
            if without_digits(path) in names and not any(step == each for _, each in old):
                message = f"NEW saves {path} after step {step}, and OLD does not"
                yield _unless_random(evidence, difference("checkpoint-missing", message, saves[0]["site"]))
        yield from _copies(evidence)
    if pairs:
        evidence.compared.append(f"the keys and values of {counted(len(pairs), 'saved checkpoint')}")
    for mine, theirs in pairs:
        yield from _entries(evidence, mine, theirs)


def _saves(run: Run) -> dict[tuple[str, int], list[Event]]:
    """By file and step, from the lowest rank that saves it."""
    saves: dict[tuple[str, int], list[Event]] = defaultdict(list)
    for event in run["save"]:
        same = saves[_final_name(run, event), event["step"]]
        if not same or same[0]["rank"] == event["rank"]:
            same.append(event)
    return dict(saves)


def _final_name(run: Run, save: Event) -> str:
    """A careful script saves to a draft, and then moves that into place."""
    later = (each for each in run.ranks[save["rank"]]["moved"] if each["position"] > save["position"])
    moves = (each for each in later if (each["path"], each["step"]) == (save["path"], save["step"]))
    return str(next((each["to"] for each in moves), save["path"]))


def _renamed(key: tuple[str, int], other: tuple[str, int], old: dict[tuple[str, int], Any]) -> bool:
    """A name may hold a time or a loss, and a folder a random id; or NEW saves under a temporary name first."""
    same_name = without_digits(PurePath(other[0]).name).startswith(without_digits(PurePath(key[0]).name))
    return key[1] == other[1] and other not in old and same_name


def _copies(evidence: Evidence) -> Iterator[Finding]:
    def written(run: Run) -> dict[str, str]:
        return {without_digits(event["path"]): event["path"] for event in run["file"] if event["action"] == "write"}

    old, new = written(evidence.old), written(evidence.new)
    saved = {without_digits(event["path"]) for event in evidence.old["save"]}
    if lost := [path for form, path in old.items() if form not in new and form not in saved]:
        report = note if new.keys() - old.keys() else difference  # it may only have another name
        yield _unless_random(evidence, report("files", f"NEW does not write {', '.join(lost[:3])}, which OLD writes"))


def _unless_random(evidence: Evidence, finding: Finding) -> Finding:
    draws = [event for event in evidence.old["unaligned"] if not event["setup"]]
    if not draws or finding.weight is Weight.NOTE:
        return finding
    return obstacle(
        "randomness", f"{finding.message}, but OLD's {draws[0]['name']} at {draws[0]['site']} was not aligned"
    )


def _entries(evidence: Evidence, old: Event, new: Event) -> Iterator[Finding]:
    mine, theirs = ({tuple(path): value for path, value in event["entries"]} for event in (old, new))
    path, site = new["path"], new["site"]
    parents = {key[:length] for key in theirs for length in range(len(key) + 1)}
    lost = [key for key in mine if key not in parents and not _excused(key, mine[key], theirs)]
    if lost:
        gained = [key for key in theirs if key not in mine]
        message = f"{path} lacks {_name(lost[0])}" + (f" and has {_name(gained[0])}" if gained else "")
        yield difference("checkpoint-keys", message, site, "Code that loads OLD's checkpoints will not load NEW's.")
        return
    for key, value in mine.items():
        if "".join(key).endswith("num_batches_tracked") and value["norm"] == 0:
            continue  # hand-written synchronised BatchNorm never counts
        if gap := _gap(value, theirs.get(key), VALUE_LIMIT * evidence.slack):
            message = f"{path}, saved after step {new['step']}: {_name(key)} {gap}"
            advice = "" if isinstance(value, dict) else "If it is one rank's figure, reduce it over all ranks, once."
            advice = _OTHER_ROWS if "".join(key).endswith(("running_mean", "running_var")) else advice
            yield _unless_random(evidence, difference("checkpoint-values", message, site, advice))
            return


def _excused(key: tuple[str, ...], value: Any, others: dict[tuple[str, ...], Any]) -> bool:
    """A scaler's state changes its layout and may move. Options are not looked into."""
    if value == "scaler":
        return "scaler" in others.values()
    return any(others.get(key[:length]) == "opaque" for length in range(len(key)))


def _name(key: tuple[str, ...]) -> str:
    return "".join(f"[{part!r}]" for part in key) or "its content"


def _gap(old: Any, new: Any, limit: float) -> str | None:
    if isinstance(old, dict) and isinstance(new, dict) and old["shape"] != new["shape"]:
        return f"has the shape {new['shape']}, not {old['shape']}"
    old, new = (
        each["values"][0] if isinstance(each, dict) and len(each["values"]) == 1 else each for each in (old, new)
    )
    if isinstance(old, int | float) and isinstance(new, int | float):
        return None if close(old, new, limit, ROUNDING) else f"is {new:.6g}, not {old:.6g}"
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None
    floor = limit * old["norm"] / max(1, math.prod(old["shape"])) ** 0.5 + ROUNDING
    values = zip([old["norm"], *old["values"]], [new["norm"], *new["values"]], strict=True)
    return (
        None if all(close(a, b, limit, floor if math.isfinite(floor) else 0) for a, b in values) else "has other values"
    )
