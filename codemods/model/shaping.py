"""All that decides what a value holds: its operands, the tests that chose or filtered it, a dataset's attributes."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from codemods.index.objects import is_loader, is_module
from codemods.index.texts import patterns
from codemods.index.values import Choice, Object, Op, Value, inputs, is_op, members, options, reached
from codemods.model.program import Program
from codemods.model.unfollowed import code_run

GIVES_SAMPLES = ("__getitem__", "__iter__", "__len__")
GENERATORS = ("random.Random", "numpy.random.RandomState", "numpy.random.default_rng", "numpy.random.Generator")
AUGMENTERS = ("albumentations.", "imgaug.augmenters.")
_EMPTY_BASES = ("", "torch.utils.data.Dataset", "torch.utils.data.IterableDataset")
_SHAPE_NOTHING = ("torch.device", "torch.load", "torch.cuda.", "helper.from_rank_zero")


class Shaping:
    def __init__(self, program: Program) -> None:
        self._filters: dict[Value, list[Value]] = {}
        for each in program.trace.optional_items:
            self._filters.setdefault(each.container, []).extend(guard.test for guard in each.guards)

    def ops_behind(self, values: Iterable[Value]) -> list[Op]:
        """In order. The search ends at loaders and modules."""
        return sorted((op for op in reached(values, self._behind) if type(op) is Op), key=lambda op: op.time)

    def _behind(self, value: Value) -> list[Value]:
        if type(value) is Choice:
            return [*value.options, *value.conditions]
        if is_loader(value):
            return []
        if type(value) is Op:
            return shaping_operands(value)
        if type(value) is not Object or is_module(value):
            return []
        held = read_for_samples(value) if value.cls else value.contents()
        own = (each for each in held if not (value.cls and is_op(each, *GENERATORS)))  # as augmentation has
        return [*own, *self._filters.get(value, ()), *options(value.init)]


def read_for_samples(instance: Object) -> list[Value]:
    """Its attributes that may go into a sample. A library's base class may read any."""
    code = code_run(instance.cls, *GIVES_SAMPLES) if instance.cls else []
    named = {node.attr for each in code for node in each.nodes if type(node) is ast.Attribute}
    held = (value for name, value in instance.slots.items() if name in named or instance.kind not in _EMPTY_BASES)
    return members(held, depth=0)


def shaping_operands(op: Op) -> list[Value]:
    """Without what only names a GPU or a folder for downloads, seeds an augmentation, or is rank 0's already."""
    is_gpu_text = op.name in ("format", ".format", "%", "+") and any("cuda" in each for each in patterns(op))
    if is_gpu_text or op.name.startswith(_SHAPE_NOTHING):
        return []
    aside = (op.kwargs.get("device"), op.kwargs.get("cache_dir"), augmenter_seed(op))
    return [each for each in inputs(op) if each not in aside]


def augmenter_seed(op: Op) -> Value | None:
    return op.kwargs.get("seed", op.kwargs.get("random_state")) if op.name.startswith(AUGMENTERS) else None
