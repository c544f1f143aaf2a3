"""apex.amp"""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from typing import Any, Iterable, Iterator

from ... import precision
from ...patching import Hook
from ...state import setting
from ...tensors import is_finite, map_tensors, parameters_of
from .masters import give_masters

__all__ = [
    *("initialize", "scale_loss", "master_params", "state_dict", "load_state_dict", "init", "disable_casts"),
    *("half_function", "float_function", "promote_function"),
    *("register_half_function", "register_float_function", "register_promote_function"),
]

_amp_state = types.SimpleNamespace(loss_scalers=[], opt_properties=None, verbosity=1, handle=None)


class LossScaler:
    def __init__(self, loss_scale: Any, low: float | None = None, high: float = 2.0**24, window: int = 2000) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = min(2.0**16, high) if self.dynamic else float(loss_scale)
        self._unskipped, self.low, self.high, self.window = 0, low or 0.0, high, window

    def loss_scale(self) -> float:
        return self._loss_scale

    def update(self, overflow: bool) -> bool:
        """Whether to skip the step."""
        self._unskipped += 1
        if self.dynamic and overflow:
            self._loss_scale, self._unskipped = max(self.low, self._loss_scale / 2), 0
        elif self.dynamic and self._unskipped == self.window:
            self._loss_scale, self._unskipped = min(self.high, self._loss_scale * 2), 0
        return self.dynamic and overflow


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def master_params(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: Any = None,
    keep_batchnorm_fp32: Any = None,
    master_weights: Any = None,
    loss_scale: Any = None,
    cast_model_outputs: Any = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    _amp_state.opt_properties = types.SimpleNamespace(enabled=enabled, opt_level=opt_level)
    if enabled:
        if opt_level not in ("O0", "O1", "O2", "O3"):
            raise RuntimeError(f"Unexpected optimization level {opt_level}")
        if loss_scale is None:
            loss_scale = "dynamic" if opt_level in ("O1", "O2") else 1.0
        _amp_state.opt_properties.loss_scale = loss_scale
        _amp_state.loss_scalers = [LossScaler(loss_scale, min_loss_scale, max_loss_scale) for _ in range(num_losses)]
        precision.apex_casts = opt_level == "O1" if patch_torch_functions is None else bool(patch_torch_functions)
        for model in _listed(models) if opt_level != "O1" else ():
            model.register_forward_pre_hook(lambda module, inputs: map_tensors(_single_precision, inputs))
            if opt_level != "O0":
                precision.mark_half(model)
        has_masters = opt_level == "O2" if master_weights is None else master_weights
        for optimizer in _listed(optimizers) if has_masters and optimizers is not None else ():
            give_masters(optimizer)
    return models if optimizers is None else (models, optimizers)


def _single_precision(tensor: Any) -> Any:
    return tensor.float() if tensor.is_floating_point() else tensor


_stashed: dict[Any, Any] = {}  # true gradients of earlier backward passes, while scaled ones are being made


def stash(parameters: Iterable[Any]) -> None:
    for parameter in parameters:
        if parameter not in _stashed:
            _stashed[parameter], parameter.grad = parameter.grad, None


def unscale(parameters: Iterable[Any], factor: float) -> bool:
    """Whether a gradient overflowed."""
    overflow = False
    for parameter in parameters:
        earlier = _stashed.pop(parameter, None)
        if parameter.grad is None:
            parameter.grad = earlier
            continue
        parameter.grad.data.div_(factor)
        overflow = overflow or not is_finite(parameter.grad)
        if earlier is not None:
            parameter.grad.data.add_(earlier)
    return overflow


@contextlib.contextmanager
def scaled(loss: Any, optimizers: Any, scaler: LossScaler, delay_unscale: bool = False) -> Iterator[Any]:
    copies = [optimizer.masters for optimizer in _listed(optimizers) if hasattr(optimizer, "masters")]
    for masters in copies:
        masters.make()
    parameters = {parameter: None for optimizer in _listed(optimizers) for parameter in parameters_of(optimizer)}
    stash(parameters)
    factor = scaler.loss_scale()
    precision.note_scale(factor, scaler.dynamic)
    yield loss.float() * factor
    if delay_unscale:
        return
    overflows = [masters.take_gradients(factor, adds=True) for masters in copies]
    for weight in (weight for masters in copies for weight in masters.of):
        del parameters[weight], _stashed[weight]
    if scaler.update(unscale(parameters, factor) or any(overflows)):
        for optimizer in _listed(optimizers):
            _skip_next_step(optimizer)


def _skip_next_step(optimizer: Any) -> None:
    step = optimizer.step

    @functools.wraps(step)
    def skip(closure: Any = None) -> None:
        optimizer.step = step
        if hasattr(optimizer, "masters"):
            optimizer.masters.forget_gradients()

    if not getattr(step, "skips", False):
        skip.skips = True  # type: ignore[attr-defined]
        optimizer.step = skip


def scale_loss(
    loss: Any,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Any:
    if _amp_state.opt_properties is None:
        raise RuntimeError("amp.scale_loss was called before amp.initialize")
    if not _amp_state.opt_properties.enabled:
        return contextlib.nullcontext(loss)
    return scaled(loss, optimizers, _amp_state.loss_scalers[loss_id], delay_unscale)


def state_dict(destination: Any = None) -> Any:
    return collections.OrderedDict(
        (f"loss_scaler{number}", {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped})
        for number, scaler in enumerate(_amp_state.loss_scalers)
    )


def load_state_dict(state_dict: Any) -> None:
    for scaler, state in zip(_amp_state.loss_scalers, state_dict.values()):
        scaler._loss_scale, scaler._unskipped = state["loss_scale"], state["unskipped"]


def disable_casts() -> Any:
    return setting(precision, apex_casts=False)


def half_function(function: Hook) -> Hook:
    return function


def float_function(function: Hook) -> Hook:
    @functools.wraps(function)
    def in_single_precision(*args: Any, **kwargs: Any) -> Any:
        with setting(precision, apex_optional=True):
            return function(*args, **kwargs)

    return in_single_precision


def register_half_function(module: Any, name: str) -> None:
    getattr(module, name)


def register_float_function(module: Any, name: str) -> None:
    if not getattr(module, "__name__", "").startswith("torch"):
        setattr(module, name, float_function(getattr(module, name)))


promote_function = half_function
register_promote_function = register_half_function


class Handle:
    def __init__(self, enabled: bool, loss_scale: Any) -> None:
        self.enabled, self.loss_scale, self.scaler = enabled, loss_scale, LossScaler(loss_scale)

    def is_active(self) -> bool:
        return self.enabled

    def scale_loss(self, loss: Any, optimizer: Any) -> Any:
        return scaled(loss, optimizer, self.scaler) if self.enabled else contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Any:
        optimizer.scale_loss = lambda loss: self.scale_loss(loss, optimizer)
        return optimizer

    def _clear_cache(self) -> None:
        pass

    _disable_casts = staticmethod(disable_casts)


def init(enabled: bool = True, loss_scale: Any = "dynamic", *args: Any, **options: Any) -> Handle:
    precision.apex_casts = enabled
    _amp_state.handle = Handle(enabled, loss_scale)
    return _amp_state.handle  # type: ignore[no-any-return]
