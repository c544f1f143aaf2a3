"""Mixed precision. Autocast is a recorded flag that casts nothing, but for one run on a GPU. The scaler is real."""

from __future__ import annotations

import importlib
import weakref
from typing import Any

from . import gpus
from .patching import Hook, around, pretend, torch
from .state import here, run, site
from .tensors import parameters_of

apex_casts = False  # apex O1 is on, for the whole process
apex_optional = False  # inside a float_function, whose own layers may run in either precision
scale: float | None = None  # by which the loss of the next backward was multiplied
_halved: set[int] = set()
_used_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
_scaled_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def computed_as(dtype: Any) -> Any:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) and run.job.purpose != "half" else dtype


def note_product(name: str) -> None:
    """Records whether a layer's matrix product runs in half precision. Its parameters' shapes name the layer."""
    layer = here.modules[-1] if here.modules else None
    own = [parameter for parameter in layer._parameters.values() if parameter is not None] if layer is not None else []
    may_be_either = apex_optional or (apex_casts and name == "einsum")  # which apex left in its arguments' type
    if own and not here.in_backward and not may_be_either:
        run.emit_once(
            "product",
            layer=f"{name} {[list(parameter.shape) for parameter in own]}",
            training=torch.is_grad_enabled(),
            half=bool(here.autocast or apex_casts or id(own[0]) in _halved),
        )


def refuse_under_autocast() -> None:
    if here.autocast:
        raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them")


def mark_half(module: Any) -> None:
    run.emit_once("half_weights")
    for parameter in module.parameters():
        _halved.add(id(parameter))
        weakref.finalize(parameter, _halved.discard, id(parameter))


def is_half(weight: Any) -> bool:
    return id(weight) in _halved


def note_scale(factor: float, dynamic: bool) -> None:
    global scale
    scale = factor
    if dynamic or factor != 1:
        run.emit_once("scaler", dynamic=dynamic)


def install() -> None:
    _hook_autocast()
    _hook_scaler()

    @around(torch.nn.Module, "half")
    def half(real: Hook, module: Any) -> Any:
        mark_half(module)
        return real(module)

    @around(torch.nn.Module, "float")
    def full(real: Hook, module: Any) -> Any:
        _halved.difference_update(map(id, module.parameters()))
        return real(module)


def _hook_autocast() -> None:
    autocast = torch.autocast

    @around(autocast, "__init__")
    def init(
        real: Hook, self: Any, device_type: str, dtype: Any = None, enabled: Any = True, *args: Any, **kwargs: Any
    ) -> None:
        on_gpu = str(device_type).startswith("cuda")
        self._verify_enabled = bool(enabled) if on_gpu else None
        self._verify_outer = []
        if self._verify_enabled and dtype is torch.bfloat16:
            run.emit_once("bfloat16")
        if on_gpu and run.job.purpose != "half":
            real(self, "cpu", enabled=False)
        else:
            real(self, device_type, dtype, enabled, *args, **kwargs)

    @around(autocast, "__enter__")
    def enter(real: Hook, self: Any) -> Any:
        self._verify_outer.append(here.autocast)
        if self._verify_enabled is not None:
            here.autocast = self._verify_enabled
        return real(self)

    @around(autocast, "__exit__")
    def leave(real: Hook, self: Any, *error: Any) -> Any:
        here.autocast = self._verify_outer.pop()
        return real(self, *error)

    pretend(torch, is_autocast_enabled=lambda device="cuda": here.autocast)


def _hook_scaler() -> None:
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    for owner in (torch.cuda.amp.common, importlib.import_module(scaler.__module__)):
        around(owner, "amp_definitely_not_available")(lambda real: False)
    if not hasattr(torch.amp, "GradScaler") and not gpus.real_count:  # its CPU kernels came with that name
        torch._amp_foreach_non_finite_check_and_unscale_ = _unscale
        torch._amp_update_scale_ = _update_scale

    @around(scaler, "scale")
    def scale_loss(real: Hook, self: Any, outputs: Any) -> Any:
        if self.is_enabled():
            note_scale(self.get_scale(), dynamic=True)
        return real(self, outputs)

    @around(scaler, "unscale_")
    def unscale(real: Hook, self: Any, optimizer: Any) -> Any:
        if self.is_enabled() and _halved.intersection(map(id, parameters_of(optimizer))):
            raise ValueError("Attempting to unscale FP16 gradients.")
        return real(self, optimizer)

    @around(scaler, "step")
    def step(real: Hook, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_fresh = self.is_enabled() and self not in _used_scalers and not self._get_growth_tracker()
        if is_fresh and optimizer in _scaled_optimizers:
            run.emit("scaler_renewed", site=site())
        _used_scalers.add(self)
        _scaled_optimizers.add(optimizer)
        return real(self, optimizer, *args, **kwargs)

    @around(scaler, "update")
    def update(real: Hook, self: Any, *args: Any, **kwargs: Any) -> None:
        before = self.get_scale()
        real(self, *args, **kwargs)
        if self.get_scale() < before:
            run.emit_once("scale_lowered")


def _unscale(gradients: list[Any], found: Any, inverse: Any) -> None:
    for gradient in gradients:
        if not gradient.isfinite().all():
            found.fill_(1)
        gradient.mul_(inverse.item())


def _update_scale(factor: Any, clean: Any, found: Any, growth: float, backoff: float, interval: int) -> None:
    clean += 1
    if found.item() or clean.item() == interval:
        factor *= backoff if found.item() else growth
        clean.zero_()
