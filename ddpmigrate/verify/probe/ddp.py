"""Real DistributedDataParallel on pretend GPUs, and SyncBatchNorm without its CUDA kernels."""

from __future__ import annotations

from typing import Any

from . import collectives, gpus, operations
from .patching import Hook, around, torch
from .stand_ins import small_model
from .state import quietly, run
from .tensors import map_tensors

DDP = torch.nn.parallel.DistributedDataParallel
dist = torch.distributed
_reduction_pending = False


def after_backward() -> None:
    global _reduction_pending
    if _reduction_pending:
        run.syncs += 1
    _reduction_pending = False


def _has_sparse_gradient(layer: Any) -> bool:
    return (
        isinstance(layer, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and layer.sparse and layer.weight.requires_grad
    )


def _init(
    real: Hook, self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
) -> None:
    small_model.substitute(module)
    with quietly():
        places = set(map(gpus.place, module.parameters())) - {gpus.ANYWHERE}
        devices = sorted(str(gpus.shown(place)) for place in places)
    if device_ids is not None and len(device_ids) > 1:
        raise ValueError("device_ids can only be None or contain a single element.")
    index = gpus.index_of(device_ids[0]) if device_ids else None
    if index is not None and places - {index}:
        raise ValueError(f"DistributedDataParallel got device_ids=[{index}] and parameters on {', '.join(devices)}")
    is_nccl = dist.is_initialized() and collectives.backend_of(kwargs.get("process_group")) == "nccl"
    if is_nccl and gpus.CPU in places:
        raise RuntimeError("DistributedDataParallel got parameters on the CPU, and NCCL takes only tensors on a GPU")
    if is_nccl and any(map(_has_sparse_gradient, module.modules())):
        raise RuntimeError("DistributedDataParallel got a sparse embedding, and NCCL cannot average its gradient")
    collectives.synchronise("DistributedDataParallel()")
    with quietly():
        real(self, module, None, None, *args, **kwargs)
    self._verify_input_device = index


def _forward(real: Hook, self: Any, *inputs: Any, **kwargs: Any) -> Any:
    global _reduction_pending
    index = getattr(self, "_verify_input_device", None)
    if index is not None:
        with quietly():
            inputs, kwargs = map_tensors(lambda tensor: operations.moved(tensor, index), (inputs, kwargs))
    _reduction_pending |= torch.is_grad_enabled() and self.require_backward_grad_sync
    return real(self, *inputs, **kwargs)


def _broadcast_buffers(real: Hook, *args: Any, **kwargs: Any) -> Any:
    collectives.synchronise("DistributedDataParallel's broadcast of buffers")
    return real(*args, **kwargs)


class _SumOverRanks(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, group: Any) -> Any:
        context.group = group
        total = tensor.clone()
        with quietly():
            collectives.synchronise("SyncBatchNorm")
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _SumOverRanks.apply(gradient.contiguous(), context.group), None


def sync_batch_norm(layer: Any, batch: Any) -> Any:
    if not (layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1):
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, batch)
    run.emit_once("sync_batch_norm")
    others, shape = [0, *range(2, batch.dim())], [1, -1] + [1] * (batch.dim() - 2)
    wide = batch.double()
    sums = wide.sum(others)
    local = torch.stack([sums, wide.square().sum(others), torch.full_like(sums, batch.numel() / batch.size(1))])
    total, squares, count = _SumOverRanks.apply(local, layer.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            share = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), share)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var.dtype), share)
    normal = ((wide - mean.view(shape)) * (variance.view(shape) + layer.eps).rsqrt()).to(batch.dtype)
    return normal * layer.weight.view(shape) + layer.bias.view(shape) if layer.affine else normal


def install() -> None:
    around(DDP, "__init__")(_init)
    around(DDP, "forward")(_forward)
    around(DDP, "_distributed_broadcast_coalesced")(_broadcast_buffers)
    DDP._passing_sync_batchnorm_handle = lambda self, module: None
    torch.nn.SyncBatchNorm.forward = sync_batch_norm
