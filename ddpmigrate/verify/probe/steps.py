"""Backward passes and optimizer steps.

NEW records its gradients and its new weights. OLD compares its own gradients with those, steps on NEW's, compares
the weights, and goes on from NEW's. So rounding never compounds, and any optimizer's update can be compared.
"""

from __future__ import annotations

import math
import os
import weakref
from typing import Any, NoReturn

from . import clock, ddp, gpus, loaders, overflow, precision, printing, schedules, tape
from .distances import adopt_weights, compare_gradients, sketch
from .patching import Hook, around, torch
from .state import here, quietly, run, setting, site
from .tensors import dense, parameters_of

SETTINGS = ("lr", "momentum", "dampening", "nesterov", "betas", "eps", "weight_decay", "alpha", "amsgrad")

_names: dict[int, str] = {}
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_losses: list[float] = []
_stepping = False


def learn_names(module: Any) -> None:
    for name, parameter in module.named_parameters():
        if id(parameter) not in _names:
            _names[id(parameter)] = ".".join(part for part in name.split(".") if part != "module")
            weakref.finalize(parameter, _names.pop, id(parameter))  # the next fold's model may get its address


def is_trained(module: Any) -> bool:
    trained = {id(parameter) for optimizer in _optimizers for parameter in parameters_of(optimizer)}
    return not trained.isdisjoint(map(id, module.parameters()))


def _stop_if_done() -> None:
    if run.ranks > 1 and run.job.launcher != "python" and not run.grouped:
        run.end("alone")
    if run.steps >= run.job.size.steps:
        finish("stopped")


def finish(how: str) -> NoReturn:
    loaders.survey_samplers()
    schedules.forecast()
    run.end(how)


def _backward(real: Hook, tensors: Any, *args: Any, **kwargs: Any) -> None:
    if here.in_backward:
        real(tensors, *args, **kwargs)
        return
    _stop_if_done()
    scale, precision.scale = precision.scale, None
    single = isinstance(tensors, torch.Tensor)
    inject = single and scale is not None and overflow.is_due()
    if single and tensors.numel() == 1:
        _losses.append(tensors.item() / (scale or 1))
        if not run.backwards:
            run.emit("first_loss", value=_losses[-1], site=site())
    if scale is not None:
        overflow.note_scaled_backward(_optimizers)
    if inject:
        tensors = overflow.spoilt(tensors)
    loaders.note_backward()
    printing.evaluated = False
    with setting(here, in_backward=True):
        real(tensors, *args, **kwargs)
    run.backwards += 1
    ddp.after_backward()
    overflow.after_backward(_optimizers, inject)


def _tensor_backward(
    tensor: Any, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    torch.autograd.backward(tensor, gradient, retain_graph, create_graph, inputs=inputs)


def _autograd_grad(real: Hook, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    precision.scale = None
    with setting(here, in_backward=True):
        gradients = real(outputs, inputs, *args, **kwargs)
    with quietly():
        for gradient in gradients:
            if gradient is not None:
                gpus.put(gradient, gpus.ANYWHERE)
    return gradients


def _gradients(optimizer: Any, parameters: list[Any]) -> list[Any]:
    scale = getattr(optimizer, "grad_scale", None)  # torch's fused optimizers unscale for themselves
    found = [None if each.grad is None else dense(each.grad.detach()) for each in parameters]
    return found if scale is None else [None if each is None else each / scale.item() for each in found]


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    def plain(value: Any) -> Any:
        return [float(each or 0) for each in value] if isinstance(value, (tuple, list)) else float(value)

    return [
        {key: plain(group[key]) for key in SETTINGS if group.get(key) is not None} for group in optimizer.param_groups
    ]


def _decouples_decay(optimizer: Any) -> bool | None:
    """None for all but an Adam with decay. Early in a warm-up, the updates of both kinds vanish in rounding."""
    is_adamw = {torch.optim.Adam: False, torch.optim.AdamW: True}.get(type(optimizer))
    is_decoupled = getattr(
        optimizer, "adam_w_mode", optimizer.param_groups[0].get("decoupled_weight_decay") or is_adamw
    )
    has_decay = any(group.get("weight_decay") for group in optimizer.param_groups)
    return bool(is_decoupled) if has_decay and is_decoupled is not None else None


def _step(real: Hook, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    global _stepping
    parameters = [each for each in parameters_of(optimizer) if each.requires_grad]
    if _stepping or not parameters or run.trace is None or getattr(optimizer, "found_inf", False):
        return real(optimizer, *args, **kwargs)
    if here.autocast:
        run.emit_once("step_under_autocast")
    closure = any(map(callable, (*args, *kwargs.values())))
    with quietly():
        theirs = tape.fetch(f"step-{run.steps}") if tape.following() else None
        parameters = parameters if theirs is None else _paired(parameters, theirs)
        facts = _describe(optimizer, parameters)
        if theirs is not None and theirs["shapes"] != facts["shapes"]:
            theirs = None
        gradients = _gradients(optimizer, parameters)
        facts["gradients"] = [sketch(each) for each in gradients]
        if theirs is not None:
            before = [each.detach().clone() for each in parameters]
            if not closure:
                facts["gradient_error"] = compare_gradients(gradients, theirs["gradients"])
                _adopt_gradients(optimizer, parameters, theirs["gradients"])
        elif tape.recording() and run.rank == 0:
            gradients = [None if each is None else each.clone() for each in gradients]

    _stepping = True
    try:
        result = real(optimizer, *args, **kwargs)
    finally:
        _stepping = False

    with quietly():
        weights = [each.detach() for each in parameters]
        if closure:  # which made the gradients during the step
            facts["gradients"] = [sketch(each) for each in _gradients(optimizer, parameters)]
        facts["after"] = [sketch(each) for each in weights]
        if theirs is not None:
            facts["update_error"] = adopt_weights(before, weights, theirs["weights"])
        elif tape.recording() and run.rank == 0:
            told = {"shapes": facts["shapes"], "before": facts["before"], "labels": list(map(_label, parameters))}
            tape.store(f"step-{run.steps}", {**told, "gradients": gradients, "weights": weights})
    run.emit("step", losses=list(_losses), **facts)
    _losses.clear()
    run.steps, run.work_at_step = run.steps + 1, run.work
    clock.tick()
    return result


def _label(parameter: Any) -> str:
    return f"{_names.get(id(parameter))} {list(parameter.shape)}"


def _paired(parameters: list[Any], theirs: dict[str, Any]) -> list[Any]:
    """The same weights in NEW's order. That differs from run to run where a script takes them from a set."""
    labels = list(map(_label, parameters))
    if labels == theirs["labels"] or sorted(labels) != sorted(theirs["labels"]):
        return parameters
    left: dict[str, list[Any]] = {}
    for label, parameter in zip(labels, parameters):
        left.setdefault(label, []).append(parameter)
    paired = []
    for label, values in zip(theirs["labels"], theirs["before"]):
        gaps = [math.dist(sketch(each), values) for each in left[label]]
        paired.append(left[label].pop(gaps.index(min(gaps))))
    return paired


def _describe(optimizer: Any, parameters: list[Any]) -> dict[str, Any]:
    return {
        "site": site(),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "optimizer": type(optimizer).__name__,
        "settings": _settings(optimizer),
        "decouples_decay": _decouples_decay(optimizer),
        "names": [_names.get(id(each), f"parameter {number}") for number, each in enumerate(parameters)],
        "shapes": [list(each.shape) for each in parameters],
        "before": [sketch(each) for each in parameters],
        "batches": run.batches,
        "work": run.work,
        "layer_inputs": run.layer_inputs,
        "first_backward": overflow.first_backward.get(optimizer, 0),
        "overflowed": overflow.has_reached(parameters),
    }


def _adopt_gradients(optimizer: Any, parameters: list[Any], gradients: list[Any]) -> None:
    scale = getattr(optimizer, "grad_scale", None)
    for parameter, gradient in zip(parameters, gradients):
        if parameter.grad is not None and gradient is not None and not parameter.grad.is_sparse:
            parameter.grad.data.copy_(gradient if scale is None else gradient * scale.item())


def install() -> None:
    hooked: set[type] = set()

    @around(torch.optim.Optimizer, "__init__")
    def init(real: Hook, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        _optimizers.add(optimizer)
        if type(optimizer) not in hooked:
            hooked.add(type(optimizer))
            around(type(optimizer), "step")(_step)

    if gpus.real_count and hasattr(torch.autograd, "set_multithreading_enabled"):
        torch.autograd.set_multithreading_enabled(False)  # a GPU's own thread would not know where the script is
    around(torch.autograd, "backward")(_backward)
    around(torch.autograd, "grad")(_autograd_grad)
    # Torch would hand these two to the operation hooks, which are then off for all the code that backward runs.
    torch.Tensor.backward = _tensor_backward
    torch.autograd.has_torch_function = lambda tensors: False
