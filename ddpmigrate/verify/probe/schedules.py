"""Records schedulers and clipping, whose effect may come only after a short run has ended."""

from __future__ import annotations

import collections
import contextlib
import copy
import time
from typing import Any, Iterator

from .patching import Hook, around, torch
from .state import quietly, run, site

ROUNDS = sorted({round(1.1**power) for power in range(150)})  # to over a million
OPTIONS = ("patience", "factor", "threshold", "cooldown", "T_0", "T_mult")  # these show in no rate for a given round
PATIENCE = 1.0  # seconds

_latest: collections.deque[tuple[Any, str]] = collections.deque(maxlen=8)


def _made(real: Hook, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    real(scheduler, *args, **kwargs)
    _latest.append((scheduler, site()))


def _rates(scheduler: Any) -> Iterator[tuple[int, float | None]]:
    """One that counts up to the round would take too long."""
    start = time.process_time()
    for round_ in ROUNDS:
        if time.process_time() - start < PATIENCE:
            yield round_, _rate_at(scheduler, round_)


def _rate_at(scheduler: Any, round_: int) -> float | None:
    """None past its end, or if chance has a part in it."""
    ahead = copy.copy(scheduler)
    with contextlib.suppress(Exception):
        ahead.last_epoch = round_
        ask = getattr(ahead, "_get_closed_form_lr", ahead.get_lr)
        rate = float(sum(ask()))
        return rate if rate == float(sum(ask())) else None
    return None


def forecast() -> None:
    """Asking a project's own scheduler may upset it, so this comes last."""
    with quietly():
        for scheduler, made_at in list(_latest):
            run.emit(
                "schedule",
                name=type(scheduler).__name__,
                site=made_at,
                taken=getattr(scheduler, "last_epoch", 0),
                options={key: value for key, value in vars(scheduler).items() if key in OPTIONS},
                rates=list(_rates(scheduler)),
            )


def _clip(real: Hook, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    for limit in (*args[:1], *(kwargs[key] for key in ("max_norm", "clip_value") if key in kwargs)):
        with quietly():
            run.emit("clip", limit=float(limit), site=site())
    return real(parameters, *args, **kwargs)


def _plateau(real: Hook, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
    run.emit("plateau", value=float(metrics), site=site())
    return real(scheduler, metrics, *args, **kwargs)


def install() -> None:
    classes = torch.optim.lr_scheduler
    around(getattr(classes, "LRScheduler", classes._LRScheduler), "__init__")(_made)
    around(classes.ReduceLROnPlateau, "__init__")(_made)
    around(classes.ReduceLROnPlateau, "step")(_plateau)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        around(owner, "clip_grad_norm_", "clip_grad_value_")(_clip)
