"""Makes one rank's loss overflow, in a backward pass that the first step uses."""

from __future__ import annotations

import math
import weakref
from typing import Any, Iterable

from .state import quietly, run
from .tensors import dense, is_finite, parameters_of

first_backward: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # for each optimizer
_reached: set[int] | None = None  # parameters whose gradient the overflow has just reached


def note_scaled_backward(optimizers: Iterable[Any]) -> None:
    """A step uses no backward pass from before its gradients were last cleared, such as an attack's."""
    with quietly():
        for optimizer in optimizers if not run.steps else ():
            if not any(each.grad is not None and dense(each.grad).any() for each in parameters_of(optimizer)):
                first_backward[optimizer] = run.backwards


def is_due() -> bool:
    return run.job.purpose == "overflow" and _reached is None and run.backwards >= run.job.overflow_at


def spoilt(loss: Any) -> Any:
    return loss * math.inf if run.rank == run.ranks - 1 else loss


def after_backward(optimizers: Iterable[Any], was_spoilt: bool) -> None:
    global _reached
    if was_spoilt:
        run.emit("overflow_injected")
        with quietly():
            _reached = {id(each) for opt in optimizers for each in parameters_of(opt) if not is_finite(each.grad)}
    elif _reached:
        _reached = set()


def has_reached(parameters: list[Any]) -> bool:
    return not (_reached or set()).isdisjoint(map(id, parameters))
