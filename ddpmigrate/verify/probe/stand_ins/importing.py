"""Serves made-up modules to `import`, ahead of any that are installed."""

from __future__ import annotations

import importlib.machinery
import sys
import types
from typing import Any, Callable


class Finder:
    def __init__(self, packages: tuple[str, ...], fill: Callable[[types.ModuleType], None]) -> None:
        self.packages, self.exec_module = packages, fill

    def covers(self, name: str) -> bool:
        return any(name == package or name.startswith(package + ".") for package in self.packages)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if self.covers(name) else None

    def create_module(self, spec: Any) -> None:
        return None


def serve(packages: tuple[str, ...], fill: Callable[[types.ModuleType], None]) -> None:
    finder = Finder(packages, fill)
    for name in list(filter(finder.covers, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, finder)
