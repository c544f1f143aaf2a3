"""Two ways to hook a library."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any, Callable

from .state import PROBE

torch: Any = importlib.import_module("torch")  # untyped, because its private parts differ between releases
TORCH = os.path.dirname(torch.__file__) + os.sep
Hook = Callable[..., Any]


def around(owner: Any, *names: str) -> Callable[[Hook], Hook]:
    """Replaces each attribute that exists by the decorated function, which gets the original first."""

    def decorate(hook: Hook) -> Hook:
        for name in names:
            if hasattr(owner, name):
                setattr(owner, name, _bound(hook, getattr(owner, name)))
        return hook

    return decorate


def _bound(hook: Hook, real: Any) -> Hook:
    @functools.wraps(real)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(real, *args, **kwargs)

    return hooked


def hook_caller() -> str:
    """For use in a hook set by `around`: the file that made the call."""
    return sys._getframe(3).f_code.co_filename


def is_internal(filename: str) -> bool:
    return filename.startswith((TORCH, PROBE))


def pretend(owner: Any, **fakes: Hook) -> None:
    """Shows the fakes to scripts and their libraries. Torch itself must go on seeing the truth."""
    for name, fake in fakes.items():

        @around(owner, name)
        def choose(real: Hook, *args: Any, _fake: Hook = fake, **kwargs: Any) -> Any:
            return (real if is_internal(hook_caller()) else _fake)(*args, **kwargs)
