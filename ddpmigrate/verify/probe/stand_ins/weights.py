"""Checkpoints and pretrained weights that are not on this machine: loading them changes nothing."""

from __future__ import annotations

import importlib
import os
import sys
import urllib.parse
from typing import Any

from ..patching import Hook, around, torch
from ..state import run

_any_missing = False


class Absent(dict):  # type: ignore[type-arg]
    """Has every entry, and each is an empty state or the number 0, as the script needs."""

    def __missing__(self, key: Any) -> Absent:
        return Absent()

    def pop(self, key: Any, default: Any = None) -> Any:
        return super().pop(key, Absent())

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def __format__(self, form: str) -> str:
        return format(0, form)


def _as_zero(name: str) -> Hook:
    def method(self: Absent, *others: Any) -> Any:
        if others and isinstance(others[0], torch.Tensor):
            return getattr(torch.zeros(()), name)(others[0].cpu())
        return getattr(0.0 if others and isinstance(others[0], float) else 0, name)(*others)

    return method


for _name in ("index", "int", "float", "add", "radd", "sub", "rsub", "mul", "rmul", "mod", "lt", "le", "gt", "ge"):
    setattr(Absent, f"__{_name}__", _as_zero(f"__{_name}__"))


def missing(what: str) -> Absent:
    global _any_missing
    _any_missing = True
    run.replaced(f"{what}, by the weights that the model starts with")
    return Absent()


def _download(real: Hook, url: str, model_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    name = kwargs.get("file_name") or os.path.basename(urllib.parse.urlparse(url).path)
    if os.path.exists(os.path.join(model_dir or os.path.join(torch.hub.get_dir(), "checkpoints"), name)):
        return real(url, model_dir, *args, **kwargs)
    return missing(f"the download {name}")


def _load_state(real: Hook, owner: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(state_dict, Absent) or (_any_missing and not state_dict):  # scripts copy a state to rename its keys
        return torch.nn.modules.module._IncompatibleKeys([], [])
    return real(owner, state_dict, *args, **kwargs)


def install() -> None:
    download = torch.hub.load_state_dict_from_url
    importlib.import_module("torch.utils.model_zoo")
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.hub", "torch.utils.model_zoo", "torchvision")):
            around(module, *(key for key, value in vars(module).items() if value is download))(_download)
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    schedulers = [each for each in vars(torch.optim.lr_scheduler).values() if isinstance(each, type)]
    for owner in (torch.nn.Module, torch.optim.Optimizer, scaler, *schedulers):
        if "load_state_dict" in vars(owner):
            around(owner, "load_state_dict")(_load_state)
