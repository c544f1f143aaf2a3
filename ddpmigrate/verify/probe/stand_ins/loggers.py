"""Experiment loggers that accept anything and send nothing. Numbers given to them count as printed."""

from __future__ import annotations

import argparse
import os
import sys
import types
from typing import Any, Iterator

from .. import files, printing
from ..patching import torch
from ..state import run, setting
from . import importing

PACKAGES = (
    *("torch.utils.tensorboard", "tensorboard", "tensorboardX", "tensorboard_logger", "wandb", "visdom", "mlflow"),
    *("comet_ml", "neptune", "clearml", "aim", "swanlab", "trackio", "dvclive"),
)


class Options(dict):  # type: ignore[type-arg]
    """Scripts read their settings back from `wandb.config`."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, values: Any = (), **ignored: Any) -> None:  # type: ignore[override]
        super().update(vars(values) if isinstance(values, argparse.Namespace) else values)


options = Options()


class Sink:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(kwargs.get("config"), (dict, argparse.Namespace)):
            options.update(kwargs["config"])
        folder = kwargs.get("log_dir") or kwargs.get("logdir")
        if folder:
            os.makedirs(folder, exist_ok=True)  # scripts go on to save there

    def __getattr__(self, name: str) -> Any:
        return _member(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if printing.wanted():
            printing.report(" ".join(_words(args)))
        return Sink(**kwargs)

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __getitem__(self, key: Any) -> Sink:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __str__(self) -> str:
        return "logger"

    __fspath__ = __str__


class Writer(Sink):
    def __init__(self, log_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        given = log_dir if isinstance(log_dir, (str, os.PathLike)) else kwargs.get("logdir")
        self.log_dir = self.logdir = os.fspath(given or "runs")
        super().__init__(log_dir=self.log_dir, **kwargs)

    def get_logdir(self) -> Any:
        return self.log_dir


class WandbRun(Sink):
    """Each process that starts a run gets a name and a folder of its own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        own = f"run-{run.rank}"
        self.id, self.name = kwargs.get("id") or own, kwargs.get("name") or own
        self.dir, self.resumed = os.path.join("wandb", own, "files"), False
        with setting(files.mode, recording=False):  # wandb's doing, and no fault of the script
            super().__init__(config=kwargs.get("config"), log_dir=self.dir)
        vars(sys.modules["wandb"]).update(run=self)


def _words(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, dict):
            yield from _words(word for pair in value.items() for word in pair)
        elif isinstance(value, (str, int, float)):
            yield str(value)
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            yield str(value.item())


def _member(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name.endswith(("Writer", "Logger")):
        return Writer
    return options if name == "config" else Sink()


def _fill(module: types.ModuleType) -> None:
    run.replaced(
        f"{next(name for name in PACKAGES if f'{module.__name__}.'.startswith(name + '.'))}, by a silent logger"
    )
    vars(module).update(__getattr__=_member, __version__="99.0")
    if module.__name__ == "wandb":
        vars(module).update(init=WandbRun)


def install() -> None:
    importing.serve(PACKAGES, _fill)
