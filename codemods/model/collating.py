"""What a loader's own code does with a whole batch, before the script gets it."""

from __future__ import annotations

import ast
import re
from functools import cached_property

from codemods.index.memory import NONE
from codemods.index.values import Frame, Function, Object, Op, Value, all_origins, constant, is_op, options, origins
from codemods.model.facts import Loader
from codemods.model.loader_changes import gets_collate_later
from codemods.model.program import Program
from codemods.model.stacking import Stacking
from codemods.model.tensor_ops import REDUCING, generator_of, random_library
from codemods.model.unfollowed import calls_of, classes_of, code_run, names_read

_PADDING = re.compile(r"(^|\.)(max|pad\w*|full|zeros|ones|new_zeros|new_full|cat)$")
_COMBINING = (*(REDUCING.keys() - {"any", "all"}), "roll", "flip", "sort", "sorted", "argsort", "reversed", "filter")
_BLENDING = ("roll", "flip", "mean", "std", "var", "median")
_LISTING = ("each", "item", "samples", ".tolist", *(f"builtins.{name}" for name in ("list", "tuple", "map", "zip")))
_ASKS_FOR_KIND = ("builtins.isinstance", "builtins.type", "builtins.len", "torch.is_tensor", "attr", "in", "not in")


class Collating:
    def __init__(self, program: Program, loader: Loader) -> None:
        self.trace, self.loader = program.trace, loader
        self._is_replaced = gets_collate_later(program, loader)  # we have not followed that function
        self.start, self.end = loader.init.time, program.trace.end_of(loader.init.place)
        self._ops = [op for op in self.trace.between(self.start, self.end) if op.place.is_within(loader.init)]

    @cached_property
    def is_custom(self) -> bool:
        return self._is_replaced or any(
            each is not NONE and not getattr(each, "name", "").endswith(".default_collate")
            for each in options(self.loader.argument("collate_fn"))
        )

    @cached_property
    def pads(self) -> bool:
        """Whether the shape of a batch may depend on its samples."""
        is_unseen = self._is_replaced or (self.is_custom and not self._ops)
        return is_unseen or any(_PADDING.search(op.name) for op in self._ops)

    @cached_property
    def stacks(self) -> bool:
        """Whether a batch is made of tensors of fixed shapes, with one row for each sample."""
        init = self.loader.init
        frames = (each for each in self.trace.frames if each.call is init.node)
        results = [frame.result for frame in frames if frame.caller and frame.caller.is_within(init)]
        parts = [each for result in results for each in origins(*options(result), stop=lambda value: type(value) is Op)]
        is_listed = any((type(each) is Object and not each.exact) or is_op(each, *_LISTING) for each in parts)
        return not self.pads and not is_listed

    @cached_property
    def mixes(self) -> bool:
        """Whether what becomes of a sample depends on the others in its batch, or on one draw for all of them."""
        if any(random_library(op) or _combines(op.name) or _takes_one_sample(op) for op in self._ops):
            return True
        return self._is_replaced or self._drops_samples() or self._keeps_count()

    @cached_property
    def blends(self) -> bool:
        """Whether it may mix, by more than the sorting and measuring that padding takes."""
        if not self.pads:
            return not Stacking(self._ops).is_plain or self._picks_from_a_column()
        blending = (op for op in self._ops if random_library(op) or op.name.rpartition(".")[2] in _BLENDING)
        return self._is_replaced or any(blending) or self._drops_samples()

    def _picks_from_a_column(self) -> bool:
        """Whether it slices a list that it made of the samples, or computes with one entry. No op shows that."""
        for place in {op.place for op in self._ops}:
            for node in (each for each in ast.walk(place.statement) if type(each) is ast.Subscript):
                is_computed = type(place.source.parents.get(node)) is ast.BinOp and not names_read(node.slice)
                column = (
                    self.trace.value_of(node.value, place) if is_computed or type(node.slice) is ast.Slice else None
                )
                if type(column) is Object and column.kind in ("list", "tuple") and not column.exact:
                    return True
        return False

    def _drops_samples(self) -> bool:
        samples = {op for op in self._ops if op.name == "samples"}
        if any(op.name == "item" and op.args[0] in samples and is_op(op.args[1], "slice") for op in self._ops):
            return True
        inside = (each for item in self.trace.optional_items for each in item.guards)
        tests = [each.test for each in inside if each.place.is_within(self.loader.init)]
        tested = all_origins(tests, ends=_ASKS_FOR_KIND)
        return any(op.name == "each" and op.args[0] in samples and op in tested for op in self._ops)

    def _keeps_count(self) -> bool:
        changed: list[Value] = [*self.trace.containers_changed(self.start, self.end)] if self._ops else []
        writes = (each for each in self.trace.writes_between(self.start, self.end) if each.node)
        changed += [each.owner for each in writes if each.place.is_within(self.loader.init)]
        return any(type(each) in (Object, Frame) and each.time < self.start for each in changed)

    @cached_property
    def mixes_elsewhere(self) -> bool:
        """In a dataset that fetches a batch at once, or in a subclass of the loader, as it hands the batch on."""
        datasets = all_origins(options(self.loader.argument("dataset")), ends=("call", "output"))  # through a Subset
        if any(type(cls.member("__getitems__")) is Function for cls in classes_of(*datasets)):
            return True
        code = [each for cls in classes_of(self.loader.value) for each in code_run(cls, "__iter__")]
        nodes = (node for each in code for node in each.nodes)
        sums = (node for node in nodes if isinstance(node, (ast.BinOp, ast.AugAssign)))
        is_measuring = any(_measures_or_picks(part) for each in sums for part in ast.walk(each))
        return is_measuring or any(_combines(each.name) or generator_of(each.name) for each in calls_of(code))


def _measures_or_picks(node: ast.AST) -> bool:
    """Whether it may be the size of a batch, or some of its rows."""
    match node:
        case ast.Call(ast.Name("len"), [ast.Name(name)]):
            return name != "self"
        case ast.Subscript(ast.Name()) | ast.Attribute(ast.Name(), "shape" | "size"):
            return True
    return False


def _combines(name: str) -> bool:
    return name.rpartition(".")[2] in _COMBINING


def _takes_one_sample(op: Op) -> bool:
    """Whether it computes with the batch's first sample, say, and does not just ask what kind that is."""
    behind: set[Value] = all_origins([op], ends=("each", ".size", *_ASKS_FOR_KIND)) if op.name in "+-*/" else set()
    items = (each for each in behind if type(each) is Op and each.name == "item" and constant(each.args[1]))
    return any(is_op(each.args[0], "samples") for each in items)
