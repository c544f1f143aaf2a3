"""apex.fp16_utils. Weights stay in float32, and are only marked as halved."""

from __future__ import annotations

from typing import Any

from ... import precision
from ...patching import torch
from ...tensors import is_finite, parameters_of
from . import amp
from .masters import Masters

__all__ = [
    *("FP16_Optimizer", "FP16Model", "network_to_half", "convert_network", "convert_module", "BN_convert_float"),
    *("tofp16", "prep_param_lists", "model_grads_to_master_grads", "master_params_to_model_params"),
    *("to_python_float", "clip_grad_norm", "LossScaler", "DynamicLossScaler"),
]

clip_grad_norm = torch.nn.utils.clip_grad_norm_


class FP16_Optimizer:
    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Any = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer, self.dynamic_loss_scale, self.overflow = init_optimizer, dynamic_loss_scale, False
        self.loss_scaler = amp.LossScaler("dynamic" if dynamic_loss_scale else static_loss_scale)
        self._masters = Masters(init_optimizer)
        self._masters.make()

    def __getattr__(self, name: str) -> Any:
        if name not in ("param_groups", "state", "defaults"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    cur_scale = loss_scale

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self.optimizer.zero_grad()
        self._masters.forget_gradients(of_the_model=True)

    def _own_masters(self) -> list[Any]:
        return [each for each in parameters_of(self.optimizer) if each not in self._masters.of]

    def backward(self, loss: Any, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        amp.stash(self._own_masters())
        precision.note_scale(self.loss_scale, self.dynamic_loss_scale)
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        overflow = self._masters.take_gradients(self.loss_scale, adds=False)
        self.overflow = self.loss_scaler.update(amp.unscale(self._own_masters(), self.loss_scale) or overflow)

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        return -1 if self.overflow else clip_grad_norm(amp.master_params(self.optimizer), max_norm, norm_type)

    def step(self, closure: Any = None) -> Any:
        if self.overflow:
            return None
        with self._masters.as_weights(steps=True):
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def state_dict(self) -> dict[str, Any]:
        with self._masters.as_weights():
            state = self.optimizer.state_dict()
        return {
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": state,
            "fp32_from_fp16": list(self._masters.of.values()),
        }

    def load_state_dict(self, state_dict: Any) -> None:
        with self._masters.as_weights():
            self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for master, saved in zip(self._masters.of.values(), state_dict["fp32_from_fp16"]):
            master.data.copy_(saved.data)


class FusedFP16Optimizer(FP16_Optimizer):
    """That of apex.optimizers, which takes the model's gradients at the step."""

    def backward(self, loss: Any) -> None:  # type: ignore[override]
        super().backward(loss, update_master_grads=False)

    def step(self, closure: Any = None) -> Any:
        self.update_master_grads()
        return super().step(closure)


class tofp16(torch.nn.Module):  # type: ignore[misc]
    def forward(self, input: Any) -> Any:
        return input.half()


class FP16Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = convert_network(network, torch.half)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*(each.half() for each in inputs))


def convert_network(network: Any, dtype: Any) -> Any:
    if dtype == torch.half:
        precision.mark_half(network)
    return network


convert_module = convert_network


def BN_convert_float(module: Any) -> Any:
    return module


def network_to_half(network: Any) -> Any:
    return torch.nn.Sequential(tofp16(), convert_network(network, torch.half))


def prep_param_lists(model: Any, flat_master: bool = False) -> tuple[list[Any], list[Any]]:
    own = [parameter for parameter in model.parameters() if parameter.requires_grad]
    masters = [torch.cat([each.flatten() for each in own])] if flat_master else own
    return own, [each.detach().clone().requires_grad_() for each in masters]


def model_grads_to_master_grads(model_params: Any, master_params: Any, flat_master: bool = False) -> None:
    gradients = [each.grad for each in model_params]
    if flat_master:
        gradients = [torch.cat([each.flatten() for each in gradients])]
    for master, gradient in zip(master_params, gradients):
        master.grad = None if gradient is None else gradient.clone()


def master_params_to_model_params(model_params: Any, master_params: Any, flat_master: bool = False) -> None:
    masters = master_params[0].split([each.numel() for each in model_params]) if flat_master else master_params
    for own, master in zip(model_params, masters):
        own.data.copy_(master.data.view_as(own))


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class LossScaler:
    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Any) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        pass

    def backward(self, loss: Any, retain_graph: bool = False) -> None:
        precision.note_scale(self.cur_scale, isinstance(self, DynamicLossScaler))
        (loss * self.cur_scale).backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    def __init__(self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000) -> None:
        super().__init__(init_scale)
        self.scale_factor, self.scale_window, self.clean = scale_factor, scale_window, 0

    def has_overflow(self, params: Any) -> bool:
        return not all(is_finite(each.grad) for each in params)

    def update_scale(self, overflow: bool) -> None:
        self.clean = 0 if overflow else self.clean + 1
        if overflow:
            self.cur_scale = max(self.cur_scale / self.scale_factor, 1)
        elif self.clean % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
