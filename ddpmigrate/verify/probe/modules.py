"""Follows calls of modules: which one is running, what its parameters are called, and when the script evaluates."""

from __future__ import annotations

import weakref
from typing import Any

from . import loaders, printing, steps
from .data_parallel import replicated
from .patching import Hook, around, torch
from .state import here, run
from .tensors import map_tensors

_named: weakref.WeakSet[Any] = weakref.WeakSet()


def _call(real: Hook, module: Any, *args: Any, **kwargs: Any) -> Any:
    fed_outside = here.fed
    if args and isinstance(args[0], torch.Tensor):
        here.fed = args[0].numel()
        if module._parameters and torch.is_grad_enabled():
            run.layer_inputs += here.fed
    if type(module.__dict__.get("eps", "")) in (float, type(None)) and not run.steps:
        _note_epsilon(module)
    if here.replica and module.training and module._buffers and module._parameters and module in replicated:
        run.emit_once("not_replicated", layer=type(module).__name__)
    outermost = not here.modules
    here.modules.append(module)
    try:
        if not outermost or here.in_loader or here.in_backward:
            return real(module, *args, **kwargs)
        return _call_outermost(real, module, args, kwargs)
    finally:
        here.modules.pop()
        here.fed = fed_outside


def _note_epsilon(norm: Any) -> None:
    """Another epsilon changes the gradients by less than their limit, until activations become small."""
    shapes = [list(parameter.shape) for parameter in norm.parameters(recurse=False)]
    run.emit_once("epsilon", shapes=str(shapes), value=norm.eps)


def _call_outermost(real: Hook, module: Any, args: Any, kwargs: Any) -> Any:
    first = next(module.parameters(), None)
    if first is None:
        return real(module, *args, **kwargs)
    run.started = True
    if module not in _named:
        _named.add(module)
        steps.learn_names(module)
    loaders.note_forward()
    inner = getattr(module, "module", module)
    resting = not getattr(inner, "training", True) or not torch.is_grad_enabled()
    evaluating = resting and (loaders.in_evaluation() or (not module.training and steps.is_trained(module)))
    if evaluating:
        printing.evaluated = True
        run.emit_once("evaluation", step=run.steps)
    result = real(module, *args, **kwargs)
    spoils = evaluating and run.job.purpose == "perturb" and run.job.spoil_at in (None, run.steps)
    return map_tensors(_spoil, result) if spoils else result


def _spoil(output: Any) -> Any:
    """Changes every score and prediction, but not their range: what changes with them is a result of evaluation."""
    if not output.is_floating_point():
        return output
    return 0.7 * (output.roll(1, 0).roll(1, min(1, output.dim() - 1)) if output.dim() else output)


def install() -> None:
    around(torch.nn.Module, "__call__")(_call)
