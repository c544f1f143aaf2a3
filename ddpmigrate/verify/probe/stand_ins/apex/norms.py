"""apex.normalization"""

from __future__ import annotations

from typing import Any

from ...patching import torch
from ...state import run

__all__ = [
    *("FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"),
    *("fused_layer_norm", "fused_layer_norm_affine", "fused_rms_norm", "fused_rms_norm_affine"),
]


def fused_layer_norm_affine(
    input: Any, weight: Any, bias: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Any:
    return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_layer_norm(input: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False) -> Any:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps)


def fused_rms_norm(input: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False) -> Any:
    return input * (input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True) + eps).rsqrt()


def fused_rms_norm_affine(
    input: Any, weight: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Any:
    return fused_rms_norm(input, normalized_shape, eps) * weight


class _Norm(torch.nn.Module):  # type: ignore[misc]
    """Not a LayerNorm: scripts choose what to decay and initialise by `isinstance`."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__()
        self.normalized_shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = torch.nn.Parameter(torch.ones(self.normalized_shape)) if elementwise_affine else None
        if isinstance(self, FusedLayerNorm):
            self.bias = torch.nn.Parameter(torch.zeros(self.normalized_shape)) if elementwise_affine else None
        if type(self).__name__.startswith("Mixed") or (
            not hasattr(torch.nn, "RMSNorm") and isinstance(self, FusedRMSNorm)
        ):
            run.emit_once("only_in_apex", name=type(self).__name__)


class FusedLayerNorm(_Norm):
    def forward(self, input: Any) -> Any:
        return fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class FusedRMSNorm(_Norm):
    def forward(self, input: Any) -> Any:
        normal = fused_rms_norm(input, self.normalized_shape, self.eps)
        return normal if self.weight is None else normal * self.weight


class MixedFusedLayerNorm(FusedLayerNorm):
    pass


class MixedFusedRMSNorm(FusedRMSNorm):
    pass
