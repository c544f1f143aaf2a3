"""apex's fused optimizers and LARC: their formulas, defaults and state layouts."""

from __future__ import annotations

import math
from typing import Any

from ...patching import torch
from ...state import run


class _Fused(torch.optim.Optimizer):  # type: ignore[misc]
    counts_steps = True  # for each group, where torch counts for each parameter

    def __init__(self, params: Any, set_grad_none: bool, only_in_apex: bool, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none
        if only_in_apex:
            run.emit_once("only_in_apex", name=type(self).__name__)

    def zero_grad(self) -> None:
        super().zero_grad(True) if self.set_grad_none else super().zero_grad()

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            divisor = self.clipping()
            for group in self.param_groups:
                if self.counts_steps:
                    group["step"] = group.get("step", 0) + 1
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        change = self.direction(group, self.state[parameter], parameter, parameter.grad / divisor)
                        parameter.sub_(change, alpha=group["lr"])
        return loss

    def clipping(self) -> float:
        limit = self.defaults.get("max_grad_norm")
        if not limit or limit < 0:
            return 1.0
        gradients = (each.grad for group in self.param_groups for each in group["params"] if each.grad is not None)
        return max(1.0, math.hypot(*(float(each.norm()) for each in gradients)) / float(limit))

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        raise NotImplementedError


def _slot(state: Any, name: str, like: Any) -> Any:
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]


def _corrections(group: Any) -> list[float]:
    return [1 - beta ** group["step"] if group["bias_correction"] else 1.0 for beta in group["betas"]]


def _adam(group: Any, state: Any, weight: Any, gradient: Any, decoupled: bool, eps_inside: bool = False) -> Any:
    (first, second), decay = group["betas"], group["weight_decay"] * weight
    gradient = gradient if decoupled else gradient + decay
    share = 1 - first if group.get("grad_averaging", True) else 1
    mean = _slot(state, "exp_avg", weight).mul_(first).add_(gradient, alpha=share)
    square = _slot(state, "exp_avg_sq", weight).mul_(second).addcmul_(gradient, gradient, value=1 - second)
    for_mean, for_square = _corrections(group)
    spread = (square / for_square + group["eps"]).sqrt() if eps_inside else (square / for_square).sqrt() + group["eps"]
    return mean / for_mean / spread + (decay if decoupled else 0)


class FusedAdam(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        max_grad_norm: float = 0.0,
        eps_inside_sqrt: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        special = not bias_correction or max_grad_norm > 0 or eps_inside_sqrt
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, set_grad_none, special, weight_decay=weight_decay, **defaults)
        self.adam_w_mode, self.eps_inside_sqrt = adam_w_mode, eps_inside_sqrt
        self.defaults["max_grad_norm"] = max_grad_norm

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        return _adam(group, state, weight, gradient, self.adam_w_mode, self.eps_inside_sqrt)


class FusedSGD(_Fused):
    counts_steps = False

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, set_grad_none, wd_after_momentum, nesterov=nesterov, **defaults)
        self.wd_after_momentum = wd_after_momentum

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        decay = group["weight_decay"] * weight
        gradient = gradient if self.wd_after_momentum else gradient + decay
        if group["momentum"]:
            share = 1 - group["dampening"] if "momentum_buffer" in state else 1
            velocity = _slot(state, "momentum_buffer", weight).mul_(group["momentum"]).add_(gradient, alpha=share)
            gradient = gradient + group["momentum"] * velocity if group["nesterov"] else velocity
        return gradient + decay if self.wd_after_momentum else gradient


class FusedAdagrad(_Fused):
    counts_steps = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, set_grad_none, adagrad_w_mode, lr=lr, eps=eps, weight_decay=weight_decay)
        self.adagrad_w_mode = adagrad_w_mode

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        decay = group["weight_decay"] * weight
        gradient = gradient if self.adagrad_w_mode else gradient + decay
        squares = _slot(state, "sum", weight).addcmul_(gradient, gradient)
        return gradient / (squares.sqrt() + group["eps"]) + (decay if self.adagrad_w_mode else 0)


class FusedLAMB(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm)
        super().__init__(params, set_grad_none, True, **defaults)
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        update = _adam(group, state, weight, gradient, self.adam_w_mode)
        adapts = (self.use_nvlamb or group["weight_decay"]) and weight.norm() > 0 and update.norm() > 0
        return update * (weight.norm() / update.norm()) if adapts else update


class FusedNovoGrad(_Fused):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Any = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, grad_averaging=grad_averaging, norm_type=norm_type)
        super().__init__(params, set_grad_none, True, init_zero=init_zero, **defaults)
        self.reg_inside_moment = reg_inside_moment

    def direction(self, group: Any, state: Any, weight: Any, gradient: Any) -> Any:
        (first, second), decay = group["betas"], group["weight_decay"] * weight
        power = 2 if group["norm_type"] == 2 else 1
        norm = float(gradient.norm(2 if power == 2 else math.inf))
        earlier = state.get("norm", 0.0 if group["init_zero"] else norm)
        state["norm"] = (second * earlier**power + (1 - second) * norm**power) ** (1 / power)
        for_mean, for_norm = _corrections(group)
        spread = state["norm"] / math.sqrt(for_norm) + group["eps"]
        share = 1 - first if group["grad_averaging"] else 1
        mean = _slot(state, "exp_avg", weight).mul_(first)
        if self.reg_inside_moment:
            return mean.add_(gradient / spread + decay, alpha=share) / for_mean
        return mean.add_(gradient, alpha=share) / for_mean / spread + decay


class LARC:
    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)

    def step(self) -> None:
        decays = [group.get("weight_decay", 0) for group in self.param_groups]
        with torch.no_grad():
            for group, decay in zip(self.param_groups, decays):
                group["weight_decay"] = 0
                for weight in group["params"]:
                    size, slope = float(weight.norm()), 0 if weight.grad is None else float(weight.grad.norm())
                    if size and slope:
                        rate = self.trust_coefficient * size / (slope + size * decay + self.eps)
                        rate = min(rate / group["lr"], 1) if self.clip and group["lr"] else 1 if self.clip else rate
                        weight.grad.add_(weight, alpha=decay).mul_(rate)
        self.optim.step()
        for group, decay in zip(self.param_groups, decays):
            group["weight_decay"] = decay
