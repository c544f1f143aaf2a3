"""Migrates the apex fixtures, and runs them in this process on the CPU."""

import contextlib
import difflib
import re
import runpy
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from codemods.engine import plan_migration
from codemods.helpers import helper_names
from codemods.options import Options

FIXTURES = Path(__file__).parents[2] / "fixtures" / "apex"
NAMES = sorted(
    path.stem for path in FIXTURES.iterdir() if path.suffix != ".diff" and path.stem not in ("toy", "__pycache__")
)


def fixture(name):
    folder = FIXTURES / name
    paths = {path.name: path for path in folder.glob("*.py")} or {"train.py": folder.with_suffix(".py")}
    return {key: path.read_bytes() for key, path in {**paths, "toy.py": FIXTURES / "toy.py"}.items()}


def migrate(files, **options):
    """The migration, and the project after it. Only the rules about apex and AMP edit."""
    migration = plan_migration(files, Options(select=("AMP",), **options))
    return migration, {**files, **migration.render()}


def snapshot(files):
    """What is left for a person to read, then the diff, with each helper cut down to its name."""
    migration, after = migrate(files)
    lines = [f"{each.path}:{each.line}: {each.code} {each.message}\n" for each in migration.findings if not each.fixed]
    helper = re.compile(rf"(?m)^(?:@.*\n)?(?:def|class) ({'|'.join(helper_names())})\b.*\n(?:\n*    .*\n)+")
    for path, data in sorted(after.items()):
        old, new = files.get(path, b"").decode(), helper.sub(r"<helper \1>\n", data.decode())
        lines += difflib.unified_diff(old.splitlines(True), new.splitlines(True), path, path, n=2)
    return "".join(line.rstrip() + "\n" for line in lines)


@dataclass
class Run:
    """`updates` has the gradients and the new weights of each step that had any gradient."""

    updates: list = field(default_factory=list)
    casts: list = field(default_factory=list)  # whether each linear layer ran in mixed precision
    scalers: list = field(default_factory=list)
    is_cast: list = field(default_factory=lambda: [False])


def run(files, folder, *arguments, in_float16=False, spoil=None):
    """Run train.py with a real GradScaler. Autocast only takes note, unless `in_float16`.

    apex is present only if the script names it, and does its arithmetic without rounding.
    The gradients of backward pass number `spoil` overflow.
    """
    folder.mkdir(exist_ok=True)
    for path, data in files.items():
        (folder / path).write_bytes(data)
    record = Run()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        patch.setattr(sys, "argv", ["train.py", *arguments])
        for name in ("cuda", "half")[: 1 if in_float16 else 2]:
            patch.setattr(torch.Tensor, name, lambda self: self)
            patch.setattr(torch.nn.Module, name, lambda self: self)
        patch.setattr(torch, "erf", torch.erf)
        _watch(patch, record, in_float16, spoil)
        if re.search(rb"(import|from) apex", files["train.py"]):
            for name, module in _apex(record).items():
                patch.setitem(sys.modules, name, module)
        stack.enter_context(register_optimizer_step_post_hook(_recorder(record)))
        stack.callback(lambda: [sys.modules.pop(Path(path).stem, None) for path in files])
        torch.manual_seed(0)
        runpy.run_path("train.py", run_name="__main__")
    return record


def _recorder(record):
    def stepped(optimizer, *_):
        live = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        if live:
            record.updates.append(torch.cat([each.detach().flatten() for p in live for each in (p.grad, p)]))

    return stepped


def _watch(patch, record, in_float16, spoil):
    linear, probability_loss, backward = (
        torch.nn.functional.linear,
        torch.nn.functional.binary_cross_entropy,
        torch.Tensor.backward,
    )
    passes = []

    @contextlib.contextmanager
    def autocast(enabled=True):
        record.is_cast.append(bool(enabled))
        with torch.autocast("cpu", torch.float16, enabled=bool(enabled and in_float16)):
            yield
        record.is_cast.pop()

    def scaler(**settings):
        record.scalers.append(torch.amp.GradScaler("cpu", **settings))
        return record.scalers[-1]

    def outside_autocast(function):
        def checked(*args, **kwargs):
            assert not any(record.is_cast[1:][-1:]), f"{function.__name__} ran under autocast"
            return function(*args, **kwargs)

        return checked

    def counted(loss, **kwargs):
        passes.append(loss)
        backward(loss * float("inf") if len(passes) == spoil else loss, **kwargs)

    patch.setattr(torch.cuda.amp, "autocast", autocast)
    patch.setattr(torch.cuda.amp, "GradScaler", scaler)
    for name in ("custom_fwd", "custom_bwd"):
        patch.setattr(torch.cuda.amp, name, getattr(torch.amp, name)(device_type="cpu"))
    patch.setattr(torch.nn.functional, "linear", lambda *args: record.casts.append(record.is_cast[-1]) or linear(*args))
    patch.setattr(torch.nn.functional, "binary_cross_entropy", outside_autocast(probability_loss))
    patch.setattr(torch.Tensor, "backward", outside_autocast(counted))
    patch.setattr(torch.autograd, "grad", outside_autocast(torch.autograd.grad))


def _apex(record):
    def initialize(models, optimizers=None, enabled=True, opt_level="O1", **_):
        record.is_cast[0] = enabled and opt_level != "O0"
        for model in models if isinstance(models, list) else [models]:
            model.register_forward_pre_hook(lambda _, inputs: tuple(each.float() for each in inputs))
        return models if optimizers is None else (models, optimizers)

    def init(enabled):
        record.is_cast[0] = enabled
        return types.SimpleNamespace(wrap_optimizer=lambda optimizer, num_loss: fp16_optimizer(optimizer))

    def fp16_optimizer(optimizer, **_):
        record.is_cast[0] = True
        optimizer.scale_loss, optimizer.loss_scale = contextlib.nullcontext, 1.0
        optimizer.backward = lambda loss: loss.backward()
        optimizer.clip_master_grads = lambda limit: torch.nn.utils.clip_grad_norm_(master_params(optimizer), limit)
        return optimizer

    def master_params(optimizer):
        return [each for group in optimizer.param_groups for each in group["params"]]

    def adam(params, lr, _=True, betas=(0.9, 0.999), adam_w_mode=True, weight_decay=0.0, set_grad_none=True):
        return (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(params, lr, betas, weight_decay=weight_decay)

    scale = types.SimpleNamespace(loss_scale=lambda: 1.0)
    members = {
        "amp": {
            **dict.fromkeys(("float_function", "half_function", "promote_function"), lambda function: function),
            **{"initialize": initialize, "init": init, "master_params": master_params},
            "scale_loss": lambda loss, *_, **__: contextlib.nullcontext(loss),
            "state_dict": lambda: {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 7}},
            "load_state_dict": lambda saved: saved["loss_scaler0"],
            "register_float_function": getattr,
            "disable_casts": contextlib.nullcontext,
            "_amp_state": types.SimpleNamespace(loss_scalers=[scale]),
        },
        "fp16_utils": {
            "FP16_Optimizer": fp16_optimizer,
            "network_to_half": lambda model: torch.nn.Sequential(torch.nn.Identity(), model),
            "to_python_float": lambda tensor: tensor.item(),
        },
        "optimizers": {
            "FusedAdam": adam,
            "FusedSGD": lambda params, lr, momentum, materialize_master_grads: torch.optim.SGD(params, lr, momentum),
            "FusedAdagrad": lambda params, lr, eps: torch.optim.Adagrad(params, lr, eps=eps),
        },
        "normalization": {"FusedRMSNorm": lambda shape: torch.nn.RMSNorm(shape, 1e-5)},
        "normalization.fused_layer_norm": {
            "FusedLayerNorm": lambda shape, eps, affine, _: torch.nn.LayerNorm(shape, eps, affine),
            "fused_layer_norm": lambda x, shape: torch.nn.functional.layer_norm(x, shape, eps=1e-6),
        },
    }
    modules = {"apex": types.ModuleType("apex")}
    for name, attributes in members.items():
        modules[f"apex.{name}"] = types.ModuleType(name)
        vars(modules[f"apex.{name}"]).update(attributes)
        setattr(modules["apex"], name, modules[f"apex.{name}"])
    return modules
