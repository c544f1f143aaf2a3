"""`torch.cuda` and `torch.accelerator`, as a script on a machine with several GPUs would find them."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import types
from typing import Any, Iterator

from . import gpus, operations
from .patching import Hook, around, is_internal, pretend, torch
from .state import quietly

MEMORY_FIGURES = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "utilization"),
)
NO_EFFECT = (
    *("synchronize", "empty_cache", "init", "ipc_collect", "reset_peak_memory_stats", "reset_max_memory_allocated"),
    *("reset_max_memory_cached", "set_per_process_memory_fraction", "set_stream"),
)
MEMORY = 16 << 30


class Inert:
    """A stream or an event: work on pretend GPUs is never pending."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.gpu = gpus.current()

    def __getattr__(self, name: str) -> Hook:
        return lambda *args, **kwargs: 1.0

    def __enter__(self) -> Inert:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _set_device(device: Any) -> None:
    if str(device) == "cuda":
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got:{device}")
    _switch_to(device)


def _switch_to(device: Any) -> None:
    index = gpus.index_of(device)
    if index >= 0:
        gpus.make_current(index)
        gpus.note_start()


@contextlib.contextmanager
def _on_device(device: Any) -> Iterator[None]:
    before = gpus.current()
    try:
        _switch_to(device)
        yield
    finally:
        gpus.make_current(before)


def _on_stream(stream: Any) -> Any:
    return _on_device(stream.gpu if isinstance(stream, Inert) else None)


def _properties(device: Any = None) -> Any:
    return types.SimpleNamespace(name="Pretend GPU", major=8, minor=0, total_memory=MEMORY, multi_processor_count=64)


def install() -> None:
    if not gpus.real_count:  # or torch itself would start CUDA, on a GPU that may be someone else's
        torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0
    shared: dict[str, Hook] = {
        "is_available": lambda: True,
        "device_count": gpus.count,
        "current_stream": Inert,
        **dict.fromkeys(NO_EFFECT, _nothing),
        **dict.fromkeys(MEMORY_FIGURES, lambda *args, **kwargs: 0),
    }
    pretend(
        torch.cuda,
        **shared,
        set_device=_set_device,
        current_device=lambda: gpus.shown_index(gpus.current()),
        is_initialized=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        get_device_name=lambda device=None: _properties().name,
        get_device_capability=lambda device=None: (8, 0),
        get_device_properties=_properties,
        mem_get_info=lambda device=None: (MEMORY, MEMORY),
        memory_stats=lambda device=None: collections.defaultdict(int),
        memory_summary=lambda *args, **kwargs: "",
        default_stream=Inert,
        stream=_on_stream,
    )
    pretend(
        getattr(torch, "accelerator", None),
        **shared,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        set_device_index=_set_device,
        current_device_index=gpus.current,
        device_index=_on_device,
    )
    pretend(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, mark=_nothing, range=Inert)
    pretend(torch, compile=lambda model=None, **options: (lambda model: model) if model is None else model)
    pretend(torch.jit, script=lambda code, *args, **kwargs: code)  # TorchScript would run out of the hooks' sight
    for name, fake in (("Stream", Inert), ("Event", Inert), ("device", _on_device)):
        _pretend_class(torch.cuda, name, fake)
    _pretend_class(torch.cuda, "device_of", lambda tensor: _on_device(tensor.device))
    _pretend_class(torch, "Generator", _generator(torch.Generator))
    for kind in ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool"):
        setattr(torch.cuda, f"{kind}Tensor", _legacy_type(getattr(torch, f"{kind}Tensor")))
    torch.Tensor.record_stream = _nothing
    if gpus.real_count:
        torch.cuda.set_device(gpus.backing(0))
        _fix_algorithms()
        torch.cuda.device_count()  # which torch keeps from now on
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it chose the real GPUs. The script's own is about pretend ones
    _hook_defaults()
    _hook_storages()


def _fix_algorithms() -> None:
    """TF32, and algorithms that each process picks by timing, round otherwise in OLD than in NEW."""
    cudnn = torch.backends.cudnn
    for name, value in {"benchmark": False, "deterministic": True, "allow_tf32": False}.items():
        setattr(cudnn, name, value)
        setattr(type(cudnn), name, value)  # no longer a property, so that a script's setting does nothing


def _generator(real: Any) -> Hook:
    def make(device: Any = "cpu") -> Any:
        where = gpus.index_of(device)
        with quietly():
            return real(gpus.backing(where))

    return make


def _pretend_class(owner: Any, name: str, fake: Hook) -> None:
    real = getattr(owner, name)

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            internal = is_internal(sys._getframe(1).f_code.co_filename)
            return (real if internal else fake)(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    setattr(owner, name, Either(name, (), {}))


def _legacy_type(on_cpu: Any) -> type:
    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            with quietly():
                return operations.moved(on_cpu(*args), gpus.use(gpus.index_of(device)), on_cpu.dtype)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.dtype == on_cpu.dtype and gpus.place(value) >= 0

    return Legacy(on_cpu.__name__, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


def _hook_defaults() -> None:
    @around(torch, "set_default_tensor_type", "set_default_device")
    def set_default(real: Hook, kind: Any) -> None:
        on_gpu = "cuda" in f"{kind} {getattr(kind, '__module__', '')}" or isinstance(kind, int)
        gpus.default = gpus.ANYWHERE if on_gpu else gpus.CPU
        if not on_gpu:
            real(kind)

    @around(torch.nn.Module, "to")
    def to(real: Hook, module: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], int):
            args = (f"cuda:{args[0]}", *args[1:])
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = f"cuda:{kwargs['device']}"
        return real(module, *args, **kwargs)

    @around(threading.Thread, "start")
    def start(real: Hook, thread: Any) -> None:
        body = thread.run

        def watched() -> None:
            with operations.watching():
                body()

        thread.run = watched
        real(thread)


def _hook_storages() -> None:
    """Checkpoints carry pretend devices, so torch's own `map_location` logic applies."""

    def label(storage: Any) -> str | None:
        where = gpus.place_of_storage(gpus.untyped(storage))
        return f"cuda:{where}" if where >= 0 else None

    def restore(storage: Any, location: str) -> Any:
        return to_gpu(storage, location) if location.startswith("cuda") else None

    def to_gpu(storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if gpus.real_count:
            storage = real_cuda(storage, gpus.backing(0).index)
        gpus.put_storage(gpus.untyped(storage), gpus.use(gpus.index_of(device)))
        return storage

    real_cuda = torch.storage._StorageBase.cuda
    torch.serialization.register_package(1, label, restore)
    for name in ("_StorageBase", "TypedStorage", "_TypedStorage"):
        if hasattr(torch.storage, name):
            getattr(torch.storage, name).cuda = to_gpu
