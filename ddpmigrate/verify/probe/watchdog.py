"""Tells the server when this process only waits, and at which line."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time

from .state import PROBE, run, site, stack

TICK_SECONDS = 0.1
BUSY_SECONDS = 0.002  # of CPU time in a tick; gloo's idle threads use less
TICKS_IN_A_COLLECTIVE = 15
TICKS_ELSEWHERE = 300
WAITING_IN = {
    ("ddp.py", "_init"): "DistributedDataParallel()",
    ("ddp.py", "_forward"): "a forward through DistributedDataParallel",
    ("collectives.py", "_init"): "init_process_group",
    ("collectives.py", "_new_group"): "new_group",
    ("collectives.py", "collective"): "a collective",
    ("steps.py", "_backward"): "backward",
}


def start() -> None:
    threading.Thread(target=_watch, args=(threading.get_ident(),), daemon=True).start()


def _mark(name: str, text: str | None) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(run.path(name))
    if text:
        os.symlink(text, run.path(name))


def _watch(main: int) -> None:
    used, idle_ticks, ticks = 0.0, 0, 0
    while True:
        time.sleep(TICK_SECONDS)
        before, used = used, time.process_time() - time.thread_time()
        ticks += 1
        if used - before > BUSY_SECONDS:
            if idle_ticks >= TICKS_IN_A_COLLECTIVE:
                _mark("idle", None)
            idle_ticks = 0
        else:
            idle_ticks += 1
        frame = sys._current_frames()[main]
        if ticks % 10 == 0:
            _mark("line", site(frame))
        if idle_ticks in (TICKS_IN_A_COLLECTIVE, TICKS_ELSEWHERE):
            calls = ((each.f_code.co_filename.replace(PROBE, ""), each.f_code.co_name) for each in stack(frame))
            what = next((WAITING_IN[call] for call in calls if call in WAITING_IN), None)
            if what or idle_ticks == TICKS_ELSEWHERE:
                _mark("idle", f"{site(frame)} in {what}" if what else site(frame) or "an unknown line")
        del frame
