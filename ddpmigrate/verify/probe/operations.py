"""Sees every torch operation: moves tensors between pretend devices, and passes on what other hooks need."""

from __future__ import annotations

import sys
from typing import Any

from . import gpus, precision, randomness
from .gpus import ANYWHERE, CPU
from .patching import TORCH, Hook, is_internal, torch
from .stand_ins import small_model
from .state import here, run, site

Tensor = torch.Tensor

# These take tensors from the CPU and from a GPU together.
MIXING = {
    *("copy_", "__getitem__", "__setitem__", "index_put_", "index_put", "view_as", "expand_as", "reshape_as"),
    *("resize_as_", "is_same_size", "_has_compatible_shallow_copy_type", "ctc_loss", "tensor_split", "module_load"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu", "new_tensor"),
}
# These return no tensor that needs a place.
QUERIES = {
    *("size", "dim", "numel", "item", "shape", "dtype", "requires_grad", "ndim", "is_sparse", "layout", "__set__"),
    *("is_floating_point", "is_complex", "grad_fn", "is_leaf", "__len__", "__hash__", "_set_grad_enabled", "tolist"),
    *("untyped_storage", "storage", "data_ptr", "__reduce_ex__", "__repr__", "__format__", "_parse_to", "data"),
}
PRODUCTS = {
    *("linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "einsum", "multi_head_attention_forward", "lstm", "gru"),
}
WORK_PER_CALL, WORK_PER_NUMBER = 3e5, 20  # in multiplications that take as long


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if here.quiet:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in QUERIES:
            return func(*args, **kwargs)
        here.quiet = True  # torch 1.12 leaves the mode on while it is being asked
        try:
            return SPECIAL.get(name, _compute)(name, func, args, kwargs)
        finally:
            here.quiet = False


def watching() -> Any:
    if hasattr(Watcher, "__enter__"):
        return Watcher()
    return torch.overrides.push_torch_function_mode(Watcher)


def sees_indexing() -> bool:
    """Releases up to 2.0 index a tensor without asking the hooks."""
    with watching():
        index = torch.zeros(1, dtype=torch.long)
        return gpus.place(gpus.put(torch.zeros(1), ANYWHERE)[index]) == ANYWHERE


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename in (__file__, TORCH + "overrides.py"):
        frame = frame.f_back
    return str(frame.f_code.co_filename)


def _tensors(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _requested(device: Any) -> int | None:
    where = gpus.parse(device)
    if where is not None and (where == CPU or gpus.real_count):
        caller = _caller()
        if caller.startswith(TORCH) and not caller.endswith("nn/modules/module.py"):
            return ANYWHERE
    return gpus.use(where) if where is not None and where >= 0 else where


def _compute(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = _tensors((*args, *kwargs.values()))
    storages = [gpus.storage_of(tensor) for tensor in inputs]
    places = [gpus.place_of_storage(storage) for storage in storages]
    from_list = name in ("tensor", "as_tensor") and args and not isinstance(args[0], Tensor)
    where = gpus.default if from_list else _common_place(name, inputs, places)
    requested = _requested(kwargs["device"]) if kwargs.get("device") is not None else None
    if requested is not None:
        where = requested
        if where != ANYWHERE:
            kwargs = {**kwargs, "device": gpus.backing(where)}
    if "pin_memory" in kwargs:
        kwargs = {**kwargs, "pin_memory": False}
    if "dtype" in kwargs and where != CPU:
        kwargs = {**kwargs, "dtype": precision.computed_as(kwargs["dtype"])}
    if name in PRODUCTS:
        precision.note_product(name)
        func = small_model.narrowed(name, func)
    elif name == "binary_cross_entropy":
        precision.refuse_under_autocast()

    if name in randomness.TORCH_DRAWS:
        result = randomness.torch_draw(name, func, args, kwargs, on_gpu=where != CPU)
    else:
        result = func(*args, **kwargs)

    if name == "as_tensor" and inputs and result is inputs[0] and where != places[0]:
        result = result.clone()
    outputs = _tensors((result,))
    if where != CPU or not gpus.sees_all:
        shared = {storage._cdata for storage in storages if storage is not None}
        for output in outputs[:1] if name in ("_pack_padded_sequence", "_pad_packed_sequence") else outputs:
            storage = gpus.storage_of(output)
            if storage is not None and storage._cdata not in shared:
                gpus.put_storage(storage, where)
    if here.modules and outputs:
        _count_work(name, inputs, outputs[0])
    return result


def _common_place(name: str, inputs: list[Any], places: list[int]) -> int:
    if not places:
        return gpus.default
    where = max(places)
    if where < 0:
        return min(places)
    if name in MIXING:
        return places[0]
    for tensor, other in zip(inputs, places):
        if other not in (where, ANYWHERE) and (other != CPU or (tensor.dim() and tensor.numel())):
            run.emit_once("mixed_devices", operation=name, devices=[str(gpus.shown(each)) for each in (where, other)])
    return where


def _count_work(name: str, inputs: list[Any], output: Any) -> None:
    each = WORK_PER_NUMBER
    if name in PRODUCTS and len(inputs) > 1 and inputs[0].dim() and not run.job.size.narrow:
        width = inputs[0].shape[-1]
        each += inputs[1][0].numel() if name.startswith("conv") else width * (8 if len(inputs) > 3 else 1)
    run.work += WORK_PER_CALL + each * output.numel()
    if run.work - run.work_at_step > run.job.work_limit:
        run.end("slow", site=site())


def moved(tensor: Any, where: int, dtype: Any = None, copy: bool = False) -> Any:
    """Call this quietly."""
    before = gpus.place(tensor)
    if where != CPU:
        dtype = precision.computed_as(dtype)
    device = tensor.device if where == ANYWHERE else gpus.backing(where)
    result = tensor.to(
        device, dtype or tensor.dtype, copy=copy or (before == CPU if where == ANYWHERE else where != before)
    )
    return result if result is tensor else gpus.put(result, where)


def _to(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, where, dtype = args[0], gpus.place(args[0]), kwargs.get("dtype")
    for value in (*args[1:], kwargs.get("device"), kwargs.get("other")):
        if isinstance(value, Tensor):
            where, dtype = gpus.place(value), value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif isinstance(value, (str, torch.device)) or type(value) is int:
            requested = _requested(value)
            if requested is None:
                return func(*args, **kwargs)
            where = requested
            if where == ANYWHERE and gpus.real_count:
                return gpus.put(func(*args, **kwargs), where)
    return moved(tensor, where, dtype, kwargs.get("copy", False))


def _cuda(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    return moved(args[0], gpus.use(gpus.index_of(args[1] if len(args) > 1 else kwargs.get("device"))))


def _type(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    where = gpus.place(tensor)
    if wanted is None:
        plain = func(tensor).replace(".cuda", "")
        return func(tensor) if is_internal(_caller()) else plain if where == CPU else plain.replace(".", ".cuda.")
    if isinstance(wanted, torch.dtype):
        return moved(tensor, where, wanted)
    text = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    dtype = torch.empty(0).type(text.replace(".cuda", "")).dtype
    return moved(tensor, CPU if ".cuda" not in text else where if where >= 0 else gpus.use(gpus.current()), dtype)


def _ask_device(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args or not isinstance(args[0], Tensor):  # the constructor, torch.device(...)
        return func("cuda", args[0]) if args and isinstance(args[0], int) else func(*args, **kwargs)
    caller = _caller()
    if name == "is_cuda" and caller.endswith("grad_scaler.py"):
        return True
    if is_internal(caller) or args[0].is_meta:
        return func(*args)
    device = gpus.shown(gpus.place(args[0]))
    index = -1 if device.index is None else device.index
    return {"device": device, "is_cuda": index >= 0, "is_cpu": index < 0, "get_device": index}[name]


def _gradient(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], Tensor) and len(args) == 1 and not kwargs:  # the attribute
        gradient = func(*args)
        return gradient if gradient is None else gpus.put(gradient, gpus.place(args[0]))
    return func(*args, **kwargs)


def _numpy(name: str, func: Hook, args: Any, kwargs: dict[str, Any]) -> Any:
    if gpus.place(args[0]) >= 0 and not kwargs.get("force"):
        run.emit_once("mixed_devices", operation="numpy", devices=[str(gpus.shown(gpus.place(args[0]))), "cpu"])
    return func(*args, **kwargs)


SPECIAL: dict[str, Hook] = {
    **dict.fromkeys(("device", "is_cuda", "is_cpu", "get_device"), _ask_device),
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    "cuda": _cuda,
    "type": _type,
    "grad": _gradient,
    "cpu": lambda name, func, args, kwargs: moved(args[0], CPU),
    "half": lambda name, func, args, kwargs: moved(args[0], gpus.place(args[0]), precision.computed_as(torch.half)),
    "pin_memory": lambda name, func, args, kwargs: args[0],
}
