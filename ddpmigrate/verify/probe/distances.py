"""How far OLD's gradients and weights are from NEW's."""

from __future__ import annotations

import math
from typing import Any

from .patching import torch

NOISE_FLOOR = 1e-2  # of all gradients together: a bias before BatchNorm has a gradient that is only rounding
WEIGHT_ROUNDING = 1e-3  # of the weights; times the limit on errors, this is float32's precision
LARGE = 100_000


def _norm(tensor: Any) -> float:
    return 0.0 if tensor is None else float(torch.linalg.vector_norm(tensor.detach(), dtype=_wide(tensor)))


def _wide(tensor: Any) -> Any:
    """The type to add up in. Widening a large tensor would take longer than the step."""
    if tensor.is_complex():
        return torch.complex128
    return torch.float32 if tensor.numel() > LARGE and tensor.dtype == torch.float32 else torch.float64


def sketch(tensor: Any) -> list[float]:
    return [0.0, 0.0] if tensor is None else [_norm(tensor), float(tensor.detach().sum(dtype=_wide(tensor)).real)]


def _difference(mine: Any, theirs: Any) -> float:
    if mine is None or theirs is None:
        return _norm(theirs if mine is None else mine)
    theirs = theirs.to(mine.device)
    gap = _norm(mine - theirs)
    if math.isfinite(gap):
        return gap
    return 0.0 if torch.equal(mine.isfinite(), theirs.isfinite()) else math.inf


def _worst(errors: list[float]) -> dict[str, Any]:
    errors = [0.0 if math.isnan(error) else error for error in errors]
    return {"error": max(errors), "parameter": errors.index(max(errors))}


def compare_gradients(mine: list[Any], theirs: list[Any]) -> dict[str, Any]:
    norms = [_norm(each) for each in mine]
    total, other = math.hypot(*norms), math.hypot(*map(_norm, theirs))
    floor = NOISE_FLOOR * max(total, other) + 1e-30
    errors = [_difference(a, b) / (norm + floor) for a, b, norm in zip(mine, theirs, norms)]
    pairs = [(a, b.to(a.device)) for a, b in zip(mine, theirs) if a is not None and b is not None]
    product = sum(float((a * b).sum(dtype=_wide(a)).real) for a, b in pairs)
    return {**_worst(errors), "ratio": other / (total + 1e-30), "cosine": product / (total * other + 1e-30)}


def adopt_weights(before: list[Any], weights: list[Any], theirs: list[Any]) -> dict[str, Any]:
    errors = []
    for start, mine, other in zip(before, weights, theirs):
        errors.append(_difference(mine, other) / (_norm(mine - start) + WEIGHT_ROUNDING * _norm(mine) + 1e-30))
        mine.data.copy_(other)
    return _worst(errors)
