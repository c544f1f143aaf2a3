"""apex.parallel"""

from __future__ import annotations

from typing import Any

from ... import ddp
from ...patching import torch

__all__ = [
    *("DistributedDataParallel", "Reducer", "SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"),
    *("ReduceOp", "flat_dist_call"),
]

dist = torch.distributed
ReduceOp = dist.ReduceOp


def flat_dist_call(tensors: Any, call: Any, extra_args: Any = None) -> None:
    for tensor in tensors:
        call(tensor.data, *(extra_args or ()))
        if call is dist.all_reduce:
            tensor.data.div_(dist.get_world_size())


def _gradients(module: Any) -> list[Any]:
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


class DistributedDataParallel(torch.nn.Module):  # type: ignore[misc]
    """Reduces at the end of every backward that reaches it. Moves no inputs, and never shares buffers."""

    def __init__(
        self,
        module: Any,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: Any = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: Any = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is no longer supported as an option.")
        super().__init__()
        self.module, self._enabled, self._queued = module, True, False
        self._factor = 1.0 if gradient_average else dist.get_world_size() / gradient_predivide_factor
        flat_dist_call(list(module.parameters()), dist.broadcast, (0,))
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._queue_reduction)

    def _queue_reduction(self, gradient: Any) -> None:
        if self._enabled and not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._reduce)

    def _reduce(self) -> None:
        self._queued = False
        gradients = _gradients(self.module)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat_dist_call([flat], dist.all_reduce)
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients])):
            gradient.data.copy_(mean.view_as(gradient) * self._factor)

    def enable_allreduce(self) -> None:
        self._enabled = True

    def disable_allreduce(self) -> None:
        self._enabled = False

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*inputs, **kwargs)


class Reducer:
    def __init__(self, module_or_grads_list: Any) -> None:
        self.source = module_or_grads_list
        if isinstance(self.source, torch.nn.Module):
            self.module = self.source
            flat_dist_call(list(self.source.parameters()), dist.broadcast, (0,))

    def reduce(self) -> None:
        is_module = isinstance(self.source, torch.nn.Module)
        flat_dist_call(_gradients(self.source) if is_module else self.source, dist.all_reduce)


class SyncBatchNorm(torch.nn.modules.batchnorm._BatchNorm):  # type: ignore[misc]
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last, self.fuse_relu = process_group, channel_last, fuse_relu

    def _check_input_dim(self, input: Any) -> None:
        pass

    def forward(self, input: Any, z: Any = None) -> Any:
        output = ddp.sync_batch_norm(self, input.movedim(-1, 1) if self.channel_last else input)
        output = output.movedim(1, -1) if self.channel_last else output
        output = output if z is None else output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(module: Any, process_group: Any = None, channel_last: bool = False) -> Any:
    """As in apex, converted layers get new, trainable parameters and start in training mode."""
    converted = module
    if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
        settings = (module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
        converted = SyncBatchNorm(*settings, process_group, channel_last)
        converted._buffers.update(module._buffers)
        if module.affine:
            converted.weight.data, converted.bias.data = module.weight.data.clone(), module.bias.data.clone()
    for name, child in module.named_children():
        converted.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    if group_size == 0:
        return None
    size = dist.get_world_size()
    if size % group_size:
        raise ValueError(f"{size} processes do not divide into groups of {group_size}")
    groups = [dist.new_group(list(range(start, start + group_size))) for start in range(0, size, group_size)]
    return groups[dist.get_rank() // group_size]
