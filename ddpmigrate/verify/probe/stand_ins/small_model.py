"""Cheaper models: the script's own with narrow layers, or one that the user names."""

from __future__ import annotations

import importlib
from typing import Any

from ..patching import Hook, around, hook_caller, torch
from ..state import is_project, run, stack

WIDTH = 8  # channels that a narrow layer really computes
_substituted = False


def narrowed(name: str, func: Hook) -> Hook:
    """A narrow layer reads a few input channels, and repeats its few outputs. All shapes stay."""
    if not run.job.size.narrow or name not in ("linear", "conv1d", "conv2d", "conv3d"):
        return func

    def layer(batch: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        groups = kwargs.get("groups", args[3] if len(args) > 3 else 1)
        if groups != 1 or weight.dim() < 2 or min(weight.shape[:2]) <= WIDTH:
            return func(batch, weight, bias, *args, **kwargs)
        run.replaced(f"the model, by a copy whose layers are {WIDTH} channels wide")
        dim = batch.dim() - weight.dim() + 1
        few = func(batch.narrow(dim, 0, WIDTH), weight[:WIDTH, :WIDTH], None, *args, **kwargs)
        few = few * (weight.size(1) / WIDTH) ** 0.5
        output = few.index_select(dim, torch.arange(len(weight), device=few.device) % WIDTH)
        return output if bias is None else output + bias.view(-1, *[1] * (weight.dim() - 2))

    return layer


def substitute(module: Any) -> None:
    """Turns the first model that the script uses into the user's own, in place, so that every reference follows."""
    global _substituted
    if run.job.model is None or _substituted or not any(each._parameters for each in module.modules()):
        return
    _substituted = True
    source, _, factory = run.job.model.partition(":")
    small = getattr(importlib.import_module(source), factory)()
    run.replaced(f"the model {type(module).__name__}, by {run.job.model}")
    module.__class__, module.__dict__ = type(small), small.__dict__


def install() -> None:
    if run.job.model is None:
        return

    @around(torch.nn.Module, "cuda", "to", "parameters", "named_parameters", "load_state_dict")
    def first_use(real: Hook, module: Any, *args: Any, **kwargs: Any) -> Any:
        if not _substituted and is_project(hook_caller()) and not _under_construction():
            substitute(module)
        return real(module, *args, **kwargs)


def _under_construction() -> bool:
    builders = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "__init__")
    return any(isinstance(builder, torch.nn.Module) for builder in builders)
