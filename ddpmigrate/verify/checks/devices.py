"""Whether each rank keeps to a GPU of its own."""

from collections.abc import Iterator

from ddpmigrate.verify.checks.evidence import Evidence
from ddpmigrate.verify.trace import Event, Run
from ddpmigrate.verify.verdict import Finding, difference


def check(evidence: Evidence) -> Iterator[Finding]:
    old, new = evidence.old, evidence.new
    excused = {event["operation"] for event in old["mixed_devices"]}  # OLD ran on GPUs, so the fault is the emulation's
    for event in new["mixed_devices"]:
        if event["operation"] not in excused:
            devices = " and ".join(event["devices"])
            yield difference(
                "mixed-devices", f"{event['operation']} needs one device, and gets {devices}", event["site"]
            )
    if (start := _start_before_the_choice(new)) and not _start_before_the_choice(old):
        message = "CUDA starts here, so the later choice of CUDA_VISIBLE_DEVICES is ignored"
        yield difference("late-choice", message, start["site"], "Set the variable first.")
    if len(new.ranks) == 1:
        return
    evidence.compared.append("which GPU each rank uses")
    for event in new["unmapped_load"]:
        message = f"{event['path']} is loaded without map_location: saved from a GPU, it lands there on every rank"
        yield difference("map-location", message, event["site"], 'Pass map_location="cpu".')
    for event in new["gpu"]:
        if event["gpu"] != str(event["rank"]):
            advice = "Call torch.cuda.set_device(local_rank) before any use of CUDA, and name no GPU by number."
            yield difference("wrong-gpu", f"rank {event['rank']} uses GPU {event['gpu']}", event["site"], advice)
    if old["gpu"] and new.ran and not all(rank["gpu"] for rank in new.ranks):
        yield difference("no-gpu", "OLD trains on GPUs, and a rank of NEW never uses one")


def _start_before_the_choice(run: Run) -> Event | None:
    uses, steps = run.ranks[0]["cuda_start"], run.ranks[0]["step"]
    return uses[0] if uses and steps and uses[0]["visible"] != steps[0]["visible"] else None
