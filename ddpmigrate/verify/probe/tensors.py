"""Finds and prepares tensors."""

from __future__ import annotations

from typing import Any

from .patching import Hook, torch


def map_tensors(change: Hook, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(change, item) for item in value))
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, dict):
        changed = {key: map_tensors(change, item) for key, item in value.items()}
        if type(value) is dict:
            return changed
        for key, item in changed.items():  # a subclass may not be constructible from its items
            if item is not value[key]:
                value[key] = item
    return value


def tensors_in(value: Any) -> list[Any]:
    found = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def parameters_of(optimizer: Any) -> list[Any]:
    return [weight_of(parameter) for group in optimizer.param_groups for parameter in group["params"]]


def weight_of(parameter: Any) -> Any:
    """The model's own, for one of apex's master copies."""
    return vars(parameter).get("copy_of", parameter)


def dense(tensor: Any) -> Any:
    return tensor.to_dense() if "sparse" in str(tensor.layout) else tensor


def is_finite(gradient: Any) -> bool:
    return gradient is None or bool(dense(gradient).isfinite().all())
