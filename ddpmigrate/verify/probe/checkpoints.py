"""Records what torch, pickle and numpy are given to save, entry by entry, and how checkpoints are loaded."""

from __future__ import annotations

import os
import pickle
import sys
from contextlib import contextmanager
from typing import Any, Iterator

from . import files
from .patching import Hook, around, hook_caller, torch
from .stand_ins import weights
from .state import is_project, quietly, run, site
from .tensors import dense, tensors_in

KEPT_NUMBERS = 24
DEEPEST, WIDEST = 8, 5000

_unmapped: dict[int, tuple[Any, str, str]] = {}  # tensors that were loaded without map_location
_targets: list[Any] = []  # the files that are being pickled into


def _summary(tensor: Any) -> dict[str, Any]:
    flat = dense(tensor).detach().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    spread = flat[:: max(1, len(flat) // KEPT_NUMBERS)][:KEPT_NUMBERS]
    return {"shape": list(tensor.shape), "norm": float(flat.double().norm()), "values": spread.double().tolist()}


def _entries(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if type(value).__module__ == "numpy" and value.dtype.kind in "fiu":
        value = torch.tensor(value.tolist(), dtype=torch.float64) if value.ndim else value.item()
    if isinstance(value, torch.nn.Module):
        state = value.state_dict().items()
        value = {".".join(part for part in key.split(".") if part != "module"): each for key, each in state}
    if isinstance(value, torch.Tensor):
        is_random_state = value.dtype == torch.uint8 and value.dim() == 1
        yield path, None if is_random_state else _summary(value)
    elif isinstance(value, (int, float)) and not isinstance(value, bool):
        yield path, value
    elif not isinstance(value, (dict, list, tuple)) or len(path) > DEEPEST or len(value) > WIDEST or not value:
        yield path, None
    elif isinstance(value, dict):
        yield from _dictionary_entries(value, path)
    elif len(value) in (3, 5) and (value[0] == "MT19937" if isinstance(value[0], str) else _is_twister(value[1])):
        yield path, None
    else:
        for number, item in enumerate(value):
            yield from _entries(item, (*path, str(number)))


def _is_twister(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 625


def _dictionary_entries(value: dict[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if "loss_scaler0" in value or "_growth_tracker" in value:
        yield path, "scaler"
    elif "optimizer_state_dict" in value and "fp32_from_fp16" in value:  # apex's FP16_Optimizer
        yield path, "opaque"
    elif "state" in value and "param_groups" in value:  # settings are compared at each step, and layouts differ
        for number, state in value["state"].items():
            tensors = {key: item for key, item in state.items() if isinstance(item, torch.Tensor) and key != "step"}
            if tensors:
                yield from _entries(tensors, (*path, "state", str(number)))
        yield (*path, "param_groups"), None
    elif path and _holds_options(value):
        yield path, "opaque"
    else:
        for key, item in value.items():
            yield from _entries(item, (*path, str(key)))


def _holds_options(value: dict[Any, Any]) -> bool:
    """Options mix words and switches with numbers, and rightly gain a rank or lose a GPU count."""
    return not tensors_in(value) and sum(isinstance(item, (str, bool, type(None))) for item in value.values()) >= 2


def _file_name(file: Any) -> Any:
    name = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    return name if isinstance(name, (str, os.PathLike)) else None


def _save(real: Hook, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    _note(obj, f)
    with _writing(f):
        real(obj, files.for_writing(f, content="drop"), *args, **kwargs)


@contextmanager
def _writing(file: Any) -> Iterator[None]:
    """A wrapper gives its state to `deepcopy` too, so it counts only while a file is written."""
    _targets.append(_file_name(file))
    try:
        yield
    finally:
        _targets.pop()


def _state_of_wrapper(real: Hook, wrapper: Any) -> Any:
    if _targets and _targets[-1] not in (None, os.devnull):
        run.emit_once("pickled_wrapper")
    return real(wrapper)


def _note(obj: Any, f: Any) -> None:
    if _file_name(f) not in (None, os.devnull):
        with quietly():
            run.emit("save", path=files.shown(_file_name(f)), site=site(), entries=list(_entries(obj, ())))


def _dump(real: Hook, obj: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    if run.steps and is_project(hook_caller()):  # before that it is a cache, which any rank may make
        _note(obj, file)
    with _writing(file):
        return real(obj, file, *args, **kwargs)


def _save_array(real: Hook, file: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    if run.steps and is_project(hook_caller()):
        _note(arr, file)
    return real(file, arr, *args, **kwargs)


def _load(real: Hook, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, (str, os.PathLike)) and not os.path.exists(f):
        files.record("read", f)
        run.emit("missing", path=files.shown(f), site=site())
        return weights.missing(f"the missing file {files.shown(f)}")
    loaded = real(f, map_location, *args, **kwargs)
    if map_location is None and _file_name(f) and is_project(hook_caller()):
        origin = files.shown(_file_name(f)), site()
        for tensor in tensors_in(loaded):
            _unmapped.setdefault(id(tensor), (tensor, *origin))
    return loaded


def _load_state(real: Hook, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    for tensor in state_dict.values() if isinstance(state_dict, dict) else ():
        if id(tensor) in _unmapped:
            _, path, where = _unmapped[id(tensor)]
            run.emit_once("unmapped_load", path=path, site=where)
    return real(module, state_dict, *args, **kwargs)


def install() -> None:
    for owner in (torch, torch.serialization):
        around(owner, "save")(_save)
        around(owner, "load")(_load)
    around(torch.nn.parallel.DistributedDataParallel, "__getstate__")(_state_of_wrapper)
    around(pickle, "dump")(_dump)
    around(sys.modules.get("numpy"), "save")(_save_array)
    around(torch.nn.Module, "load_state_dict")(_load_state)
