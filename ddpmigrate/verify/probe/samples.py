"""Loads single samples so that the same index gives the same augmentation in every process, and tells them apart."""

from __future__ import annotations

import hashlib
import os
import zlib
from typing import Any

from . import streams, tape
from .patching import torch
from .state import quietly, run
from .tensors import map_tensors, tensors_in

Subset = torch.utils.data.Subset
LARGEST_CATALOGUE = 128

_catalogues: dict[int, tuple[Any, list[str | None]]] = {}


def underlying(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset beneath any Subsets, and their index lists from the outside in."""
    layers = []
    while type(dataset).__getitem__ is Subset.__getitem__:
        layers.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, layers


def plain_index(index: Any, layers: list[Any]) -> Any:
    for indices in layers:
        index = indices[index]
    return index if type(index) is int or getattr(index, "ndim", None) != 0 else index.item()


def load(dataset: Any, index: Any, key: int) -> Any:
    """The caller preserves the random streams."""
    streams.seed_all(zlib.crc32(repr((index, key)).encode()))
    is_for_batches = type(underlying(dataset)[0]).__getitem__ is torch.utils.data.Dataset.__getitem__
    return _cropped(dataset.__getitems__([index])[0] if is_for_batches and _loads_batches(dataset) else dataset[index])


def _loads_batches(dataset: Any) -> bool:
    return all(hasattr(type(each), "__getitems__") for each in (dataset, underlying(dataset)[0]))


def load_together(dataset: Any, indices: list[Any]) -> Any:
    """What `__getitems__` gives, which may combine the samples. None if it draws: no shard could draw the same."""
    if not _loads_batches(dataset):
        return None
    batches = []
    for seed in (0, 1):
        streams.seed_all(seed)
        batches.append(dataset.__getitems__(indices))
    return _cropped(batches[0]) if digest(batches[0]) == digest(batches[1]) else None


def _cropped(sample: Any) -> Any:
    """Cuts a corner from each picture, and from the maps of the same size that go with it."""
    side = run.job.size.image_side
    if side is None:
        return sample
    sizes = {tensor.shape[-2:] for tensor in tensors_in(sample) if tensor.dim() > 2 and min(tensor.shape[-2:]) > side}
    if sizes:
        run.replaced(f"pictures, by their top left {side} x {side} pixels")
    return map_tensors(lambda each: each[..., :side, :side] if each.shape[-2:] in sizes else each, sample)


def digest(sample: Any) -> str:
    hasher = hashlib.md5()
    with quietly():
        _feed(hasher, sample, depth=0)
    return hasher.hexdigest()[:12]


def _feed(hasher: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        hasher.update(tape.tensor_bytes(value))
    elif isinstance(value, str):
        hasher.update(value.rsplit(os.sep, 1)[-1].encode(errors="replace"))  # each run has its own folder
    elif isinstance(value, (int, float, bytes)):
        hasher.update(repr(value).encode())
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        hasher.update(value.tobytes())
    elif depth < 6:
        items = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
        for item in items.values() if isinstance(items, dict) else items:
            _feed(hasher, item, depth + 1)


def catalogue(dataset: Any, length: int) -> list[str | None]:
    """Digests of all samples of a small dataset, or of three of a large one. Empty if they do not repeat."""

    def fingerprint(index: int) -> str | None:
        try:
            return digest(load(dataset, index, key=-1))
        except Exception:  # a sampler may know to avoid this one
            return None

    if id(dataset) not in _catalogues:
        indices = range(length) if length <= LARGEST_CATALOGUE else (0, length // 2, length - 1)
        states = {_counts_and_orders(dataset)}
        digests = [fingerprint(index) for index in indices]
        states.add(_counts_and_orders(dataset))
        repeats = digests[:1] == [fingerprint(0)]
        _catalogues[id(dataset)] = dataset, digests if repeats else []
        if not repeats and states != {_counts_and_orders(dataset)}:
            run.emit_once("stateful_dataset", name=type(dataset).__name__)
    return _catalogues[id(dataset)][1]


def snapshot(dataset: Any, index: Any) -> tuple[str, str]:
    """Digests of its attributes and of one sample. A tensor or an `mp.Value` that workers share counts by identity."""
    sample = digest(load(dataset, index, key=-1))
    held = getattr(dataset, "__dict__", {}).values()
    return digest([each if type(each) in (bool, int, float, str) else id(each) for each in held]), sample


def _counts_and_orders(dataset: Any) -> str:
    """A digest of the attributes that are numbers, and of how those that are lists begin."""
    held = getattr(dataset, "__dict__", {}).values()
    return digest([each[:8] if type(each) is list else each for each in held if type(each) in (int, list)])
