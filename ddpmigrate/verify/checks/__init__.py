"""Turns the traces of OLD and NEW into a verdict. Each check sees behaviour only, never source."""

from dataclasses import replace
from typing import Any

from ddpmigrate.verify.checks import (
    checkpoints,
    devices,
    evaluation,
    execution,
    files,
    precision,
    sampling,
    schedules,
    training,
)
from ddpmigrate.verify.checks.evidence import Evidence, counted
from ddpmigrate.verify.trace import Run
from ddpmigrate.verify.verdict import Finding, Verdict, Weight, note, obstacle

CHECKS = (execution, devices, sampling, training, schedules, precision, files, checkpoints, evaluation)
NUMERIC = ("gradients", "checkpoint-values", "evaluation-results", "plateau", "initial-weights")
FOLLOW_FROM_BATCHES = ("not-split", "step-count", "scheduler", "checkpoint-missing", "evaluation-missing", "printed")


def judge(evidence: Evidence, facts: dict[str, Any]) -> Verdict:
    first: dict[tuple[str, Weight], Finding] = {}
    for check in CHECKS:
        for finding in check.check(evidence):
            first.setdefault((finding.check, finding.weight), finding)
    findings = _without_consequences(list(first.values()), evidence)
    old, new = evidence.old, evidence.new
    return Verdict(
        findings + _gpu_noise(findings, new) + _unguarded(facts),
        training.table(evidence),
        evidence.compared,
        _replaced(old, new),
        evidence.unreached,
        f"OLD ran as {_how(old)}, NEW as {_how(new)} (torch {facts['torch']}, Python {facts['python']}).",
    )


def summarise_failure(scout: Run, facts: dict[str, Any]) -> Verdict:
    return Verdict([execution.old_failure(scout), *_unguarded(facts)], replaced=_replaced(scout))


def _doubt_about_old(evidence: Evidence) -> Finding | None:
    if evidence.old["replicas_share"] and evidence.new["sync_batch_norm"]:
        advice = "A deep, untrained model magnifies that. Check the rest with plain BatchNorm on both sides."
        return obstacle("batch-norm", "OLD's own synchronised BatchNorm has another formula than torch's", "", advice)
    for stray in evidence.old["not_replicated"]:
        advice = "On real GPUs that raises. A model does so if it keeps a bound method, or a plain list of its layers."
        return obstacle("not-replicated", f"OLD's second GPU runs the first one's {stray['layer']}", "", advice)
    return None


def _without_consequences(findings: list[Finding], evidence: Evidence) -> list[Finding]:
    """Numbers that differ add nothing where the batches do, and prove nothing where OLD had other GPUs."""
    if any(finding.check in ("batch-size", "shards") for finding in findings):
        findings = [each for each in findings if each.check not in (*NUMERIC, *FOLLOW_FROM_BATCHES)]
    others = [finding for finding in findings if finding.check not in NUMERIC]
    if len(others) < len(findings) and (doubt := _doubt_about_old(evidence)):
        first = next(finding for finding in findings if finding not in others)
        return [*others, replace(doubt, message=f"{first.message}, but {doubt.message}", where=first.where)]
    gpus, ranks = evidence.old.gpus, len(evidence.new.ranks)
    if ranks == 1 or gpus == ranks:
        return findings
    if not evidence.old["wrapper"]:
        advice = "If an option switches it on, pass that after --."
        hint = note("one-gpu", "OLD trained without DataParallel, so nothing split its batches", advice=advice)
        return [*findings, hint] if gpus == 1 and len(others) < len(findings) else findings
    kept = [finding for finding in findings if finding.check not in (*NUMERIC, "batch-size")]
    if len(kept) < len(findings):
        advice = f"Pass --world-size {gpus}." if gpus > 1 else f"Pass the script arguments that give it {ranks} GPUs."
        kept.append(obstacle("world-size", f"OLD used {counted(gpus, 'GPU')} and NEW {ranks}", advice=advice))
    return kept


def _gpu_noise(findings: list[Finding], new: Run) -> list[Finding]:
    message = "a GPU does not repeat its arithmetic exactly, and a deep model magnifies that"
    may_be_noise = new.job.device == "cuda" and any(each.check in NUMERIC for each in findings)
    return [note("gpu-noise", message, advice="Confirm the difference with --device cpu.")] if may_be_noise else []


def _how(run: Run) -> str:
    kind = "GPU" if run.job.device == "cuda" else "pretend GPU"
    return f"{counted(len(run.ranks), 'process')} on {counted(run.gpus, kind)}"


def _replaced(*runs: Run) -> list[str]:
    return list(dict.fromkeys(event["what"] for run in runs for event in run["replaced"]))


def _unguarded(facts: dict[str, Any]) -> list[Finding]:
    guards = {"read_only": "writing to your files by absolute path", "offline": "the network"}
    gaps = [gap for guard, gap in guards.items() if not facts[guard]]
    message = f"this system could not keep native code and shell commands from {' or '.join(gaps)}"
    return [note("guards", message)] if gaps else []
