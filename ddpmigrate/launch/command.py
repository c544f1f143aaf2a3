"""Reads one command of the form `[prefix] python [-m torch.distributed.launch ...] script args`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ddpmigrate.launch.shell import Word

_PREFIX = re.compile(r"\w+=.*|exec|time|nohup|env", re.DOTALL)
_PYTHON = re.compile(r"python(3(\.\d+)?)?")
_WARNINGS = re.compile(r"-W[\w:]*")
_OLD_LAUNCHER_SWITCHES = {"--use_env", "--use-env", "--standalone", "-m", "--module"}
# A script's own choice of devices cannot be read from its command line. These only ever stop a rewrite.
_CHOOSES_DEVICES = re.compile(r"--?(n|num|no|use|visible|cuda)?[-_]?(gpu|device|cpu)s?[-_]?(ids?|list|num)?", re.I)
_TASKS = re.compile(r"(?:^|\s)(?:--(?:nodes|ntasks|ntasks-per-\w+)[= ]|-[Nn] ?)\s*(\S+)")

Edit = tuple[int, int, str]  # a range of bytes, and the text that replaces it


class NotPlain(Exception):
    """The message says why a person must change this command."""


@dataclass(frozen=True)
class PythonCall:
    before: list[Word]
    python: list[Word]  # the interpreter and its options, up to and including `-m torch.distributed.launch`
    launcher_options: list[Word] | None  # None without torch.distributed.launch
    script: Word
    is_module: bool
    args: list[Word]
    warnings: list[str]  # what follows each -W


def python_call(words: list[Word]) -> PythonCall | None:
    texts = [word.text for word in words] + ["", ""]
    start = next((index for index, text in enumerate(texts) if _PYTHON.fullmatch(text)), None)
    if start is None:
        return None
    end, warnings = start + 1, []
    while texts[end] == "-u" or _WARNINGS.fullmatch(texts[end]):  # torchrun passes -u itself
        if texts[end] == "-W":
            end += 1
            warnings.append(texts[end])
        elif texts[end] != "-u":
            warnings.append(texts[end].removeprefix("-W"))
        end += 1
    is_module = texts[end] == "-m"
    script = end = end + is_module
    options = None
    if is_module and texts[end] == "torch.distributed.launch":
        script = end = end + 1
        while script < len(words) and texts[script].startswith("-"):
            script += 1 if "=" in texts[script] or texts[script] in _OLD_LAUNCHER_SWITCHES else 2
        options = words[end:script]
        is_module = any(word.text in ("-m", "--module") for word in options)
    if script >= len(words) or texts[script].startswith("-"):
        return None
    return PythonCall(words[:start], words[start:end], options, words[script], is_module, words[script + 1 :], warnings)


def to_torchrun(call: PythonCall, sbatch_options: str) -> list[Edit]:
    """No edits for a command that is given one GPU or none: plain python is right for it."""
    # Without `--`, torchrun takes a script's `--n` or `--log` for an abbreviation of its own options.
    edits = [(call.script.start, call.script.start, "-- ")]
    start, end = call.python[0].start, call.python[-1].end
    torchrun = f"{_warning_setting(call)}torchrun"
    if call.launcher_options is not None:
        previous = [call.python[-1], *call.launcher_options]
        for before, word in zip(previous, call.launcher_options, strict=False):
            if word.text in ("--use_env", "--use-env"):
                edits.append((before.end, word.end, ""))
        return [(start, end, torchrun), *edits]
    _require_one_copy(call.before, sbatch_options)
    gpus = _visible_gpus(call.before)
    if gpus is not None and len(gpus) < 2:
        return []
    _require_same_gpus(call.args, gpus)
    module = " -m" if call.is_module else ""
    return [(start, end, f"{torchrun} --standalone --nproc_per_node={len(gpus) if gpus else 'gpu'}{module}"), *edits]


def _warning_setting(call: PythonCall) -> str:
    """torchrun has no -W, but its processes inherit the variable."""
    if not call.warnings:
        return ""
    is_command_start = all("=" in word.text and not word.text.startswith("-") for word in call.before)
    return f"{'' if is_command_start else 'env '}PYTHONWARNINGS={','.join(call.warnings)} "


def _require_one_copy(before: list[Word], sbatch_options: str) -> None:
    wrapper = [word.text for word in before if not _PREFIX.fullmatch(word.text)]
    if wrapper and (wrapper[0] != "srun" or not all(text.startswith("-") or text.isdigit() for text in wrapper[1:])):
        raise NotPlain(f"it is started through `{wrapper[0]}`")
    if wrapper and any(count != "1" for count in _TASKS.findall(" ".join([sbatch_options, *wrapper]))):
        raise NotPlain("srun starts several tasks, and each node needs exactly one torchrun")


def _visible_gpus(before: list[Word]) -> list[str] | None:
    for word in before:
        if match := re.fullmatch(r"""CUDA_VISIBLE_DEVICES=(["']?)([-\d, ]*)\1""", word.text):
            return re.findall(r"-?\d+", match[2])
    return None


def _require_same_gpus(args: list[Word], gpus: list[str] | None) -> None:
    parts = [part for word in args for part in (word.literal or word.text).split("=", 1)]
    for option, value in zip(parts, [*parts[1:], ""], strict=False):
        chooses = _CHOOSES_DEVICES.fullmatch(option) or option in ("--no_cuda", "--no-cuda")
        if chooses and value != "cuda" and not (gpus and value == ",".join(map(str, range(len(gpus))))):
            raise NotPlain(f"`{option}` may choose its devices, and torchrun needs their number")
