"""DataParallel without GPUs: the batch is cut as torch cuts it, and a copy of the module runs on each chunk."""

from __future__ import annotations

import concurrent.futures
import importlib
import itertools
import types
import weakref
from typing import Any

from . import gpus, operations, randomness
from .patching import torch
from .stand_ins import small_model
from .state import here, quietly, run, setting

replicated: weakref.WeakSet[Any] = weakref.WeakSet()


def scatter(value: Any, devices: Any, dim: int = 0) -> list[Any]:
    """The chunks all stay on the first device, where the shared parameters are. Only a replica sees its own."""
    if isinstance(value, torch.Tensor):
        with quietly():
            return list(operations.moved(value, gpus.index_of(devices[0])).chunk(len(devices), dim))
    if isinstance(value, (tuple, list)) and value:
        rows = zip(*(scatter(item, devices, dim) for item in value))
        if hasattr(value, "_fields"):
            return [type(value)(*row) for row in rows]
        return [row if isinstance(value, tuple) else list(row) for row in rows]
    if isinstance(value, dict) and value:
        return [type(value)(row) for row in zip(*(scatter(item, devices, dim) for item in value.items()))]
    return [value] * len(devices)


def scatter_kwargs(inputs: Any, kwargs: Any, devices: Any, dim: int = 0) -> tuple[Any, Any]:
    positional = scatter(inputs, devices, dim) if inputs else []
    named = scatter(kwargs, devices, dim) if kwargs else []
    count = max(len(positional), len(named))
    return (*positional, *[()] * (count - len(positional))), (*named, *[{}] * (count - len(named)))


def replicate(network: Any, devices: Any, detach: bool = False) -> list[Any]:
    """Attributes set on a replica are lost, and only the first one updates the module's buffers."""
    replicas = []
    replicated.update(network.modules())
    for number in range(len(devices)):
        copies = {module: module._replicate_for_data_parallel() for module in network.modules()}
        for module, copy in copies.items():
            copy._modules = type(module._modules)((key, copies.get(child)) for key, child in module._modules.items())
            copy._parameters = module._parameters.copy()
            for key, buffer in module._buffers.items():
                copy._buffers[key] = buffer.clone() if number and buffer is not None else buffer
        replicas.append(copies[network])
    return replicas


def parallel_apply(modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
    outer, autocast, grad = list(here.modules), here.autocast, torch.is_grad_enabled()
    ids = [gpus.index_of(each) for each in devices or range(len(modules))]

    def call(number: int) -> Any:
        args = inputs[number] if isinstance(inputs[number], (list, tuple)) else (inputs[number],)
        state = {"replica": number, "replica_gpu": (ids[0], ids[number]), "modules": list(outer), "autocast": autocast}
        with setting(here, has_whole_batch=len(modules) == 1, **state), torch.set_grad_enabled(grad):
            randomness.enter_replica()
            return modules[number](*args, **(kwargs_tup[number] if kwargs_tup else {}))

    numbers = range(len(modules))
    if any(hasattr(layer, "__data_parallel_replicate__") for layer in modules[0].modules()):
        run.emit_once("replicas_share")
        with concurrent.futures.ThreadPoolExecutor(len(modules)) as pool:  # these replicas wait for each other
            return list(pool.map(call, numbers))
    return [call(number) for number in numbers]


def gather(outputs: Any, target_device: Any, dim: int = 0) -> Any:
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        return torch.cat([output.view(1) if output.dim() == 0 else output for output in outputs], dim)
    if first is None:
        return None
    if isinstance(first, dict):
        return type(first)((key, gather([output[key] for output in outputs], target_device, dim)) for key in first)
    columns = [gather(column, target_device, dim) for column in zip(*outputs)]
    return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)


def data_parallel(
    module: Any, inputs: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0, module_kwargs: Any = None
) -> Any:
    wrapper = torch.nn.DataParallel(module, device_ids, output_device, dim)
    return wrapper(*(inputs if isinstance(inputs, tuple) else (inputs,)), **(module_kwargs or {}))


def _init(self: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
    torch.nn.Module.__init__(self)
    small_model.substitute(module)
    self.module, self.dim = module, dim
    self.device_ids = [gpus.index_of(each) for each in (range(gpus.count()) if device_ids is None else device_ids)]
    self.output_device = self.device_ids[0] if output_device is None else gpus.index_of(output_device)
    self.src_device_obj = gpus.shown(self.device_ids[0])
    if len(self.device_ids) == 1:
        module.cuda(self.device_ids[0])


def _forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
    run.emit_once("wrapper", devices=len(self.device_ids))
    for index in self.device_ids:
        gpus.use(index)
    with quietly():
        places = set(map(gpus.place, itertools.chain(self.module.parameters(), self.module.buffers())))
    if gpus.CPU in places and gpus.default == gpus.CPU:
        run.emit_once("mixed_devices", operation="DataParallel", devices=[str(self.src_device_obj), "cpu"])
    inputs, named = self.scatter(inputs, kwargs, self.device_ids)
    if not inputs and not named:
        inputs, named = ((),), ({},)
    if len(self.device_ids) == 1:
        return self.module(*inputs[0], **named[0])
    replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
    return self.gather(self.parallel_apply(replicas, inputs, named), self.output_device)


def _add_copies(destination: Any, count: int, *tensors: Any) -> tuple[Any, ...]:
    return tuple(sum(tensors[start::count]) for start in range(count))


def install() -> None:
    parallel = torch.nn.parallel
    parallel.DataParallel.__init__ = _init
    parallel.DataParallel.forward = _forward
    parts = ("data_parallel", "scatter_gather", "replicate", "parallel_apply")
    for owner in (parallel, *(importlib.import_module(f"torch.nn.parallel.{part}") for part in parts)):
        for function in (scatter, scatter_kwargs, replicate, parallel_apply, gather, data_parallel):
            if hasattr(owner, function.__name__):
                setattr(owner, function.__name__, function)
    functions: Any = importlib.import_module("torch.nn.parallel._functions")
    for name, apply in {
        "Broadcast": lambda devices, *tensors: tensors * len(devices),
        "ReduceAddCoalesced": _add_copies,
        "Gather": lambda device, dim, *tensors: gather(tensors, device, dim),
        "Scatter": lambda devices, sizes, dim, tensor: (
            tensor.cuda().split(list(sizes), dim) if sizes else scatter(tensor, devices, dim)
        ),
    }.items():
        setattr(functions, name, types.SimpleNamespace(apply=apply))
