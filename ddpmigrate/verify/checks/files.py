"""Races between the ranks over files. Two events between the same two collectives can happen in either order."""

from collections import defaultdict
from collections.abc import Iterator

from ddpmigrate.verify.checks.evidence import Evidence, without_digits
from ddpmigrate.verify.trace import Event, Run
from ddpmigrate.verify.verdict import Finding, difference


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    absent = {without_digits(event["path"]) for event in old["missing"]}
    for event in new["missing"] if old.ran else ():
        if without_digits(event["path"]) not in absent:
            message = f"rank {event['rank']} loads {event['path']}, which is not there"
            yield difference("read-race", message, event["site"], "Put a barrier between the write and the read.")
    if len(new.ranks) == 1:
        return
    evidence.compared.append("which rank writes and reads each file")
    changes = _by_path(new, "write", "remove")
    for path, events in changes.items():
        if second := next((event for event in events if event["rank"] != events[0]["rank"]), None):
            message = f"ranks {events[0]['rank']} and {second['rank']} both {second['action']} {path}"
            yield difference("two-writers", message, second["site"], "Let rank 0 alone do it.")
    for path, reads in _by_path(new, "read").items():
        for read in reads:
            for write in changes.get(path, ()):
                if write["rank"] != read["rank"] and write["at"] == read["at"]:
                    writer = f"rank {write['rank']} may be writing it, at {write['site']}"
                    message = f"rank {read['rank']} reads {path} while {writer}"
                    yield difference(
                        "read-race", message, read["site"], "Put a barrier between the write and the read."
                    )
    yield from _stamped_apart(old, new)


def _by_path(run: Run, *actions: str) -> dict[str, list[Event]]:
    events = defaultdict(list)
    for event in run["file"]:
        if event["action"] in actions:
            events[event["path"]].append(event)
    return events


def _stamped_apart(old: Run, new: Run) -> Iterator[Finding]:
    """The ranks' clocks are set apart, so a name with the time in it differs between them."""
    before, after = _by_path(old, "write", "mkdir"), _by_path(new, "write", "mkdir")
    forms = {without_digits(path) for path in before}
    first = {without_digits(path): path for path, events in after.items() if events[0]["rank"] == 0}
    for path, events in after.items():
        form = without_digits(path)
        if events[0]["rank"] and path not in before and form in forms and form in first:
            message = f"rank {events[0]['rank']} makes {path} beside rank 0's {first[form]}"
            yield difference("own-folder", message, events[0]["site"], "Choose the name on rank 0 and broadcast it.")
