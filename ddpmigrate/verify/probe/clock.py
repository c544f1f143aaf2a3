"""Time as the user's own modules see it: it follows the run's progress, and the ranks' clocks are a minute apart.

So OLD and rank 0 print the same durations and stamp the same names, and a name that each rank stamps for itself shows.
Long `range` loops over epochs are cut short here too.
"""

from __future__ import annotations

import builtins
import datetime
import dis
import sys
import time
import types
from typing import Any, Iterator

from .patching import Hook, around
from .state import is_project, run, site

START = time.time() // 3600 * 3600  # set in the server, so the same for every run
RANKS_APART = 61.0
GET_ITER = dis.opmap["GET_ITER"]

_elapsed = 0.0
_readings = 0


def tick(seconds: float = 0.25) -> None:
    global _elapsed, _readings
    _elapsed, _readings = _elapsed + seconds, 0


def now() -> float:
    global _readings
    _readings += 1
    if _readings > 1000:  # the script waits for the clock itself
        tick()
    return START + RANKS_APART * run.rank + _elapsed + _readings * 1e-5


def _sleep(seconds: float) -> None:
    tick(seconds)
    time.sleep(min(seconds, 0.05))


class _Datetime(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return datetime.datetime(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, datetime.datetime)

    def __getattr__(cls, name: str) -> Any:
        if name in ("now", "today", "utcnow"):
            return lambda tz=None: datetime.datetime.fromtimestamp(now(), tz)
        return getattr(datetime.datetime, name)


def _copy(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    copy = types.ModuleType(module.__name__)
    vars(copy).update(vars(module), **changes)
    return copy


MODULES = {
    "datetime": _copy(datetime, datetime=_Datetime("datetime", (), {})),
    "time": _copy(
        time,
        time=now,
        perf_counter=now,
        monotonic=now,
        time_ns=lambda: int(now() * 1e9),
        sleep=_sleep,
        localtime=lambda seconds=None: time.localtime(now() if seconds is None else seconds),
        gmtime=lambda seconds=None: time.gmtime(now() if seconds is None else seconds),
        ctime=lambda seconds=None: time.ctime(now() if seconds is None else seconds),
        strftime=lambda form, moment=None: time.strftime(form, moment or time.localtime(now())),
    ),
}


class _Range(type):
    """Gives a real range, except straight to a `for` statement."""

    def __call__(cls, *args: Any) -> Any:
        frame = sys._getframe(1)
        following = next((code for code in frame.f_code.co_code[frame.f_lasti + 2 :: 2] if code), None)
        rounds = range(*args)
        return _skipping(rounds) if following == GET_ITER and len(rounds) > 3 else rounds

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, range)


def _skipping(rounds: range) -> Iterator[int]:
    """Once enough has been compared, a loop that trains goes on with its last round, where scripts save."""
    first_step = run.steps
    for number, value in enumerate(rounds):
        due = run.steps > first_step and run.steps >= (run.job.size.skip_after or 0)
        if due and number >= 2 and len(rounds) - number > 1:
            run.emit("skip", rounds=len(rounds) - number - 1, site=site())
            run.replaced("the middle of a long loop, by a jump to its last round")
            yield rounds[-1]
            return
        yield value


def install() -> None:
    short_range = _Range("range", (), {})

    @around(builtins, "__import__")
    def load(real: Hook, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = real(name, globals, locals, fromlist, level)
        if not (isinstance(globals, dict) and is_project(str(globals.get("__file__")))):
            return module
        if run.job.size.skip_after is not None:
            globals.setdefault("range", short_range)
        from_c = fromlist == []  # native code imports in its caller's name, and must get the real module
        return module if level or from_c else MODULES.get(name, module)
