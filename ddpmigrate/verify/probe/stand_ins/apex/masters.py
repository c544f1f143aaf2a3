"""The float32 copies that O2 and FP16_Optimizer update in place of a model's float16 weights.

A script finds the copies in its optimizer's groups, so what it does to the model's own gradients and weights is lost,
as it was. The weights take their places back for a step and for a state dict, since those are compared by weight.
"""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any, Iterator

from ... import precision
from ...state import quietly
from ...tensors import is_finite, weight_of


class Masters:
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.of: dict[Any, Any] = {}

    def make(self) -> None:
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                if precision.is_half(weight) and weight.requires_grad and weight not in self.of:
                    self.of[weight] = weight.detach().clone().requires_grad_()
                    self.of[weight].copy_of = weight
        self._list(masters=True)

    def _list(self, masters: bool) -> None:
        for group in self.optimizer.param_groups:
            group["params"] = [self.of.get(each, each) if masters else weight_of(each) for each in group["params"]]

    def take_gradients(self, factor: float, adds: bool) -> bool:
        """Whether they overflowed. The model's stay scaled."""
        for weight, master in self.of.items():
            if weight.grad is not None:
                true = weight.grad.detach() / factor
                master.grad = master.grad + true if adds and master.grad is not None else true
        return not all(is_finite(each.grad) for each in self.of)

    def forget_gradients(self, of_the_model: bool = False) -> None:
        for each in self.of if of_the_model else self.of.values():
            each.grad = None

    @contextlib.contextmanager
    def as_weights(self, steps: bool = False) -> Iterator[None]:
        with quietly():
            for weight, master in self.of.items() if steps else ():
                weight.data.copy_(master.data)
                weight.grad, master.grad = master.grad, weight.grad
        self._list(masters=False)
        yield
        self._list(masters=True)
        with quietly():
            for weight, master in self.of.items() if steps else ():
                master.data.copy_(weight.data)
                weight.grad, master.grad = master.grad, weight.grad


def give_masters(optimizer: Any) -> None:
    """As O2 does, which makes them at the first use."""
    masters = optimizer.masters = Masters(optimizer)

    def replace(name: str) -> None:
        real = getattr(optimizer, name)

        @functools.wraps(getattr(real, "__func__", real))
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            with masters.as_weights(steps=name == "step"):
                result = real(*args, **kwargs)
            if name in ("step", "zero_grad"):
                masters.forget_gradients()
            return result

        setattr(optimizer, name, types.MethodType(method, optimizer))

    for name in ("step", "zero_grad", "state_dict", "load_state_dict"):
        replace(name)
