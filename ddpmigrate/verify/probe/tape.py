"""What NEW's ranks leave for OLD to follow: samples, random states and tensors."""

from __future__ import annotations

import ctypes
import functools
import glob
import io
import os
import pickle
from typing import Any

from .patching import torch
from .state import quietly, run
from .tensors import dense

_handle = -1


def start() -> None:
    global _handle
    _handle = os.open(run.path("tape"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def recording() -> bool:
    return run.job.purpose == "record" and run.trace is not None


def following() -> bool:
    return run.job.leader is not None and run.trace is not None


def tensor_bytes(tensor: Any) -> bytes:
    plain = dense(tensor).detach().cpu().contiguous()
    return ctypes.string_at(plain.data_ptr(), plain.numel() * plain.element_size())


def _rebuild(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    kind = getattr(torch, dtype)
    return torch.frombuffer(bytearray(data), dtype=kind).reshape(shape) if data else torch.empty(shape, dtype=kind)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # torch would store all of the storage that a sample is a view of
            return _rebuild, (tensor_bytes(value), str(value.dtype).split(".")[1], tuple(value.shape))
        return NotImplemented


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    with quietly():
        _Pickler(buffer, protocol=4).dump(value)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    with quietly():
        return pickle.loads(data)


def write(kind: str, entry: Any) -> None:
    if recording():
        os.write(_handle, dumps((kind, entry)))


@functools.lru_cache(maxsize=None)
def _leader() -> list[dict[str, list[Any]]]:
    ranks = []
    for rank in range(len(glob.glob(glob.escape(f"{run.job.leader}/") + "tape-*"))):
        entries: dict[str, list[Any]] = {}
        with open(f"{run.job.leader}/tape-{rank}", "rb") as file, quietly():
            while True:
                try:
                    kind, entry = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):  # a rank may have been killed in mid-sentence
                    break
                entries.setdefault(kind, []).append(entry)
        ranks.append(entries)
    return ranks


def followed_ranks() -> list[int]:
    """One process follows all of NEW's ranks. One of many follows the rank of its own number."""
    count = len(_leader())
    return list(range(count)) if run.ranks == 1 else [min(run.rank, count - 1)]


def read(kind: str, rank: int) -> list[Any]:
    return _leader()[rank].get(kind, [])


def store(name: str, value: Any) -> None:
    """For what is too large to keep in memory for a whole run."""
    path = os.path.join(run.job.folder, name)
    with open(f"{path}.{run.rank}", "wb") as file, quietly():
        _Pickler(file, protocol=4).dump(value)
    os.replace(f"{path}.{run.rank}", path)


def fetch(name: str) -> Any:
    path = f"{run.job.leader}/{name}"
    if not os.path.exists(path):
        return None
    with open(path, "rb") as file, quietly():
        return pickle.load(file)
