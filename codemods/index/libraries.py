"""How much we know of the library that a name comes from. Each analysis adds the exceptions that it can afford."""

from __future__ import annotations

import sys
from functools import cache

_UNDERSTOOD = ("", "helper", "torch", "torchvision", "apex", "numpy", "tqdm")  # '' is a method's package
_GIVE_PLAIN_VALUES = (".", "torch.", "numpy.", "math.", "builtins.", "os.", "apex.")
_GIVE_ANYTHING = ("call", "unknown", "torch.load", "torch.hub.load", "torch.jit.load")


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


@cache
def is_third_party(name: str) -> bool:
    """Whether an op calls a function of a package that we have no tables for."""
    return "." in name and name.partition(".")[0] not in _UNDERSTOOD and not is_standard(name)


@cache
def gives_unseen(name: str) -> bool:
    """Whether an op's result may be any object, a model included."""
    return ("." in name and not name.startswith(_GIVE_PLAIN_VALUES)) or name in _GIVE_ANYTHING


@cache
def is_unseen_function(name: str) -> bool:
    """The same, for a function that is called by its name."""
    return "." in name and gives_unseen(name)
