"""`import apex` for a machine without it. It scales and skips as apex does, but stays in float32."""

from __future__ import annotations

import importlib
import types
from typing import Any

from ...state import run
from .. import importing
from . import amp, fp16, norms, optimizers, parallel

STILL_SHIPPED = ("apex", "apex.optimizers", "apex.normalization", "apex.contrib", "apex.multi_tensor_apply")


def _named(owner: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def _contents() -> dict[str, dict[str, Any]]:
    fused = _named(optimizers, "FusedAdam", "FusedSGD", "FusedAdagrad", "FusedLAMB", "FusedNovoGrad")
    fused["FP16_Optimizer"] = fp16.FusedFP16Optimizer
    layers = _named(norms, *norms.__all__)
    distributed = _named(parallel, *parallel.__all__)
    utilities = _named(fp16, *fp16.__all__)
    contents = {
        "apex": {},
        "apex.amp": _named(amp, *amp.__all__),
        "apex.amp._amp_state": _named(amp, "_amp_state", "master_params"),
        "apex.contrib": {},
        "apex.multi_tensor_apply": {"multi_tensor_applier": types.SimpleNamespace(available=False)},
        "apex.normalization": layers,
        "apex.normalization.fused_layer_norm": layers,
        "apex.parallel.LARC": {"LARC": optimizers.LARC},
    }
    for package, members, parts in (
        ("apex.optimizers", fused, ("fused_adam", "fused_sgd", "fused_adagrad", "fused_lamb", "fused_novograd")),
        ("apex.contrib.optimizers", fused, ("fused_adam", "fp16_optimizer")),
        ("apex.parallel", distributed, ("distributed", "optimized_sync_batchnorm", "sync_batchnorm")),
        ("apex.fp16_utils", utilities, ("fp16util", "fp16_optimizer", "loss_scaler")),
    ):
        contents.update(dict.fromkeys((package, *(f"{package}.{part}" for part in parts)), members))
    return contents


def _available(name: str) -> bool:
    if run.job.apex == "current":
        return ".".join(name.split(".")[:2]) in STILL_SHIPPED
    return run.job.apex == "full"


def _fill(module: types.ModuleType) -> None:
    name, contents = module.__name__, _contents()
    if name not in contents or not _available(name):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    run.replaced("apex, by an emulation in float32")
    vars(module).update(contents[name], __all__=list(contents[name]))
    if name == "apex":
        for part in ("amp", "parallel", "fp16_utils", "optimizers", "normalization"):
            if _available(f"apex.{part}"):
                importlib.import_module(f"apex.{part}")
    elif name == "apex.amp":
        importlib.import_module("apex.amp._amp_state")
        vars(module)["_amp_state"] = amp._amp_state  # as in apex, the object hides its module


def install() -> None:
    importing.serve(("apex",), _fill)
