"""The random number generators of a process, behind one face. Pretend GPUs have one of their own, as real ones do."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import random
from typing import Any, Callable, Iterator, NamedTuple

from . import gpus
from .patching import Hook, around, hook_caller, torch
from .state import is_project, quietly, run

numpy: Any = importlib.import_module("numpy") if importlib.util.find_spec("numpy") else None


class Stream(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


def of_generator(generator: Any) -> Stream:
    return Stream(generator.get_state, generator.set_state, generator.manual_seed)


CPU = of_generator(torch.default_generator)
PRETEND_GPU = of_generator(torch.Generator())
PYTHON = Stream(random.getstate, random.setstate, random.seed)
NUMPY = Stream(numpy.random.get_state, numpy.random.set_state, numpy.random.seed) if numpy else None


def gpu() -> Stream:
    if not gpus.real_count:
        return PRETEND_GPU
    with quietly():
        torch.cuda.init()
        return of_generator(torch.cuda.default_generators[gpus.backing(0).index])


def every() -> list[Stream]:
    return [CPU, gpu(), PYTHON, *([NUMPY] if NUMPY else [])]


def seed_all(seed: int) -> None:
    for stream in every():
        stream.seed(seed % 2**32)


@contextlib.contextmanager
def preserved(streams: list[Stream]) -> Iterator[None]:
    states = [stream.get() for stream in streams]
    try:
        yield
    finally:
        for stream, state in zip(streams, states):
            stream.set(state)


@contextlib.contextmanager
def drawing_on_pretend_gpu() -> Iterator[None]:
    with preserved([CPU]):
        CPU.set(PRETEND_GPU.get())
        yield
        PRETEND_GPU.set(CPU.get())


def _hook_entropy() -> None:
    """A generator that the script makes with no seed gets one that differs by rank, and is the same in both scripts."""
    numbers = itertools.count()

    def fresh() -> int:
        return (run.job.seed + run.rank) << 32 | next(numbers)

    @around(random.Random, "__init__")
    def init(real: Hook, generator: Any, x: Any = None) -> None:
        real(generator, fresh() if x is None and is_project(hook_caller()) else x)

    if numpy:

        @around(numpy.random.bit_generator, "randbits")
        def bits(real: Hook, count: int) -> int:
            return fresh() if is_project(hook_caller()) else int(real(count))


def _blank_array(real: Hook, *args: Any, **kwargs: Any) -> Any:
    """What new memory holds is chance too. The runner has malloc clear it, but numpy keeps small blocks for itself."""
    array = real(*args, **kwargs)
    if is_project(hook_caller()) and array.dtype.kind in "biufc":
        array.fill(0)
    return array


def install() -> None:
    _hook_entropy()
    around(numpy, "empty", "empty_like")(_blank_array)
    if gpus.real_count:
        around(torch.cuda, "get_rng_state")(lambda real, device=None: gpu().get())
        around(torch.cuda, "set_rng_state")(lambda real, state, device=None: gpu().set(state))
        return
    for name, fake in {
        "manual_seed": lambda seed: PRETEND_GPU.seed(int(seed)),
        "manual_seed_all": lambda seed: PRETEND_GPU.seed(int(seed)),
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: PRETEND_GPU.get(),
        "get_rng_state_all": lambda: [PRETEND_GPU.get()] * gpus.count(),
        "set_rng_state": lambda new_state, device=None: PRETEND_GPU.set(new_state),
        "set_rng_state_all": lambda states: PRETEND_GPU.set(list(states)[gpus.current()]),
    }.items():
        setattr(torch.cuda, name, fake)
        setattr(torch.cuda.random, name, fake)

    @around(torch.random, "fork_rng")
    def fork_rng(real: Hook, devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> Any:
        on_gpu = devices is None or len(devices) > 0 or hook_caller().endswith("checkpoint.py")
        return preserved([CPU, *[PRETEND_GPU] * on_gpu] if enabled else [])

    # Activation checkpointing sees CPU tensors, and would not rewind the GPU's stream for its second forward.
    @around(torch, "get_rng_state")
    def get_state(real: Hook) -> Any:
        return (real(), PRETEND_GPU.get()) if hook_caller().endswith("utils/checkpoint.py") else real()

    @around(torch, "set_rng_state")
    def set_state(real: Hook, new_state: Any) -> None:
        if isinstance(new_state, tuple):
            new_state, on_gpu = new_state
            PRETEND_GPU.set(on_gpu)
        real(new_state)
