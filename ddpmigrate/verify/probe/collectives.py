"""Process groups: whatever the script asks for, its ranks meet through a file and talk over gloo on loopback."""

from __future__ import annotations

import datetime
import inspect
import itertools
import os
from typing import Any

from . import gpus
from .patching import Hook, around, hook_caller, is_internal, pretend, torch
from .state import here, quietly, run, site
from .tensors import tensors_in

dist = torch.distributed
ON_TENSORS = (
    *("all_reduce", "broadcast", "reduce", "all_gather", "all_gather_into_tensor", "_all_gather_base", "gather"),
    *("scatter", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "all_gather_single"),
)
ON_OBJECTS = ("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list")
BARRIERS = ("barrier", "monitored_barrier")
PATIENCE = datetime.timedelta(days=1)  # the watchdog finds hangs

_backends: dict[Any, str] = {}  # also keeps each group alive: freeing one can hang
_numbers = itertools.count()


def backend_of(group: Any = None) -> str:
    return _backends.get(group or dist.group.WORLD, "gloo")


def synchronise(what: str, shape: Any = None) -> None:
    """Notes that all ranks meet here."""
    run.emit("collective", what=what, shape=shape, site=site())
    run.syncs += 1


def _real_backend() -> str:
    return "nccl" if gpus.real_count >= run.ranks else "gloo"


def _from_environment(name: str) -> int:
    if name not in os.environ:
        raise ValueError(f"init_process_group with env:// needs the environment variable {name}, which is not set")
    return int(os.environ[name])


def _init(real: Hook, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    rank = _from_environment("RANK") if rank < 0 else rank
    size = _from_environment("WORLD_SIZE") if size < 0 else size
    if size > run.ranks:
        raise RuntimeError(f"the script waits for {size} processes, and {run.ranks} were started")
    store = dist.HashStore() if size == 1 else dist.FileStore(run.path("store", next(_numbers)), size)
    with quietly():
        real(_real_backend(), store=store, rank=rank, world_size=size, timeout=PATIENCE)
    _backends[dist.group.WORLD] = str(given.get("backend") or "cpu:gloo,cuda:nccl").lower()
    run.grouped = size > 1
    run.emit("group", size=size, site=site())


def _new_group(real: Hook, ranks: Any = None, timeout: Any = None, backend: Any = None, *_: Any, **__: Any) -> Any:
    with quietly():
        group = real(ranks, PATIENCE, "gloo" if backend == "gloo" else _real_backend())
    _backends[group] = str(backend or backend_of())
    return group


def _hook_collective(name: str) -> None:
    signature = inspect.signature(getattr(dist, name))

    @around(dist, name)
    @around(dist.distributed_c10d, name)
    def collective(real: Hook, *args: Any, **kwargs: Any) -> Any:
        if here.quiet or not dist.is_initialized():
            return real(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        for option in ("device_ids", "device"):
            given.pop(option, None)
        with quietly():
            tensors = tensors_in(list(given.values())) if name in ON_TENSORS else []
            if backend_of(given.get("group")) == "nccl":
                if name in ON_OBJECTS:
                    gpus.use(gpus.current())
                if gpus.default == gpus.CPU and gpus.CPU in map(gpus.place, tensors):
                    raise RuntimeError(f"{name} was given a CPU tensor, and NCCL takes only tensors on a GPU")
            size = dist.get_world_size(given.get("group"))
            if size == run.ranks:
                synchronise(name, list(tensors[0].shape) if name in ("all_reduce", "broadcast") else None)
            if name == "all_reduce" and "op" in given and given["op"] == dist.ReduceOp.AVG:  # gloo lacks it
                given["op"] = dist.ReduceOp.SUM
                tensors[0].data.div_(size)
            return real(*call.args, **call.kwargs)


def _reduce_in_group(real: Hook, group: Any, *args: Any, **kwargs: Any) -> Any:
    if not here.quiet and not is_internal(hook_caller()) and group.size() == run.ranks:
        synchronise("all_reduce", list(tensors_in(args)[0].shape))
    return real(group, *args, **kwargs)


def install() -> None:
    around(dist.ProcessGroup, "allreduce")(_reduce_in_group)
    for owner in (dist, dist.distributed_c10d):
        around(owner, "init_process_group")(_init)
        around(owner, "new_group")(_new_group)
    pretend(dist, get_backend=backend_of, is_nccl_available=lambda: True)
    for name in (*ON_TENSORS, *ON_OBJECTS, *BARRIERS):
        if hasattr(dist, name):
            _hook_collective(name)
