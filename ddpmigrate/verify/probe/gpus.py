"""Pretend GPUs: remembers for each storage which device the script believes it is on."""

from __future__ import annotations

import os
import threading
from typing import Any

from .patching import torch
from .state import here, quietly, run, site

CPU = -1
ANYWHERE = -2  # made inside torch, which is told the truth and so could not ask for the right device

real_count = 0  # above 0, pretend GPUs are backed by real ones
default = CPU
sees_all = True  # or torch hides some operations from the hooks, and an unknown tensor may be on a GPU
_places: dict[int, tuple[int, int]] = {}  # storage address: (place, weak reference that keeps the address taken)
_current: dict[threading.Thread, int] = {}
_sweep_at = 10_000
_used: set[str] = set()
_Storage = getattr(torch, "UntypedStorage", None) or torch._UntypedStorage


def _thread() -> threading.Thread:
    """Torch's threads for the backward pass, and those of the emulated DataParallel, go with the main one."""
    thread = threading.current_thread()
    return thread if run.ranks > 1 and not isinstance(thread, threading._DummyThread) else threading.main_thread()


def current() -> int:
    """Each thread has its own, and starts on GPU 0."""
    return _current.get(_thread(), 0)


def make_current(index: int) -> None:
    _current[_thread()] = index


def untyped(storage: Any) -> Any:
    return (
        getattr(storage, "_untyped_storage", None)
        if hasattr(storage, "_untyped_storage")
        else (getattr(storage, "_storage", storage))
    )


def storage_of(tensor: Any) -> Any:
    """A sparse tensor is where its values are. None for others without one."""
    try:
        if tensor.layout is not torch.strided:
            with quietly():
                tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
        return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else untyped(tensor.storage())
    except (RuntimeError, NotImplementedError, ValueError):
        return None


def place_of_storage(storage: Any) -> int:
    if storage is None:
        return ANYWHERE
    entry = _places.get(storage._cdata)
    return entry[0] if entry else CPU if sees_all and not here.in_backward else ANYWHERE


def place(tensor: Any) -> int:
    return place_of_storage(storage_of(tensor))


def put_storage(storage: Any, where: int) -> None:
    global _sweep_at
    if storage is None:
        return
    entry = _places.get(storage._cdata)
    _places[storage._cdata] = (where, entry[1] if entry else storage._weak_ref())
    if len(_places) > _sweep_at:
        for address, (_, reference) in list(_places.items()):
            if _Storage._expired(reference) and _places.pop(address, None):
                _Storage._free_weak_ref(reference)
        _sweep_at = 2 * len(_places) + 10_000


def put(tensor: Any, where: int) -> Any:
    put_storage(storage_of(tensor), where)
    return tensor


def _only_visible() -> str | None:
    """A script may narrow its view to one GPU. Any longer list stands for all of the pretend ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    return visible if visible.isdigit() else None


def count() -> int:
    return 1 if _only_visible() else run.job.gpus


def note_start() -> None:
    """CUDA reads which GPUs are visible once, when it starts."""
    run.emit_once("cuda_start", visible=os.environ.get("CUDA_VISIBLE_DEVICES"))


def use(index: int) -> int:
    name = _only_visible() if index == 0 and _only_visible() else str(index)
    if name not in _used:
        _used.add(str(name))
        note_start()
        run.emit("gpu", gpu=name, site=site())
    return index


def parse(device: Any) -> int | None:
    """None for a device that is neither the CPU nor a GPU."""
    kind, _, index = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    if kind != "cuda":
        return CPU if kind == "cpu" else None
    where = int(index) if index else current()
    return here.replica_gpu[0] if here.replica_gpu and where == here.replica_gpu[1] else where


def index_of(device: Any) -> int:
    where = None if device is None else parse(device)
    return current() if where is None else where


def backing(where: int) -> Any:
    """All that a process holds is on one real device."""
    return torch.device(f"cuda:{run.rank % real_count}" if real_count and where >= 0 else "cpu")


def shown(where: int) -> Any:
    return torch.device("cpu" if where == CPU else f"cuda:{shown_index(current() if where == ANYWHERE else where)}")


def shown_index(where: int) -> int:
    """A replica may pick its part of a list by the number of its GPU."""
    return here.replica_gpu[1] if here.replica_gpu and where == here.replica_gpu[0] else where
