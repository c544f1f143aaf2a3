"""Which GPU the tensors of a program that already uses DDP go to."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from codemods.index.expectations import environment_variable
from codemods.index.libraries import gives_unseen
from codemods.index.memory import NONE
from codemods.index.names import DDP, DEVICE_COUNT
from codemods.index.syntax import end_of_run
from codemods.index.values import Const, Object, Op, Place, Value, as_number, constant, is_op, options, origins
from codemods.model.facts import Wrap
from codemods.model.gpu_choices import is_built_text
from codemods.model.launch import depends_on_rank
from codemods.model.parameters import is_opaque, parts_of
from codemods.model.program import Program
from codemods.model.ranks import Ranks, may_tell_ranks_apart, numbers_behind
from codemods.model.shares import operand_node

_INDEX_AT = {".cuda": 1, ".to": 1, "torch.cuda.set_device": 0, "torch.cuda.device": 0, "torch.device": 1}
_SELECTS = (
    "torch.cuda.set_device",
    "torch.cuda.device",
    "torch.accelerator.set_device_index",
    "helper.init_distributed",
)
_NEW_TENSORS = ("torch.tensor", "torch.zeros", "torch.ones", "torch.Tensor", "torch.FloatTensor", "torch.LongTensor")


@dataclass(frozen=True)
class Index:
    """A value that names a GPU. `written` is its expression, if we can point at it."""

    op: Op
    value: Value
    written: ast.expr | None

    @property
    def node(self) -> ast.AST:
        return self.written or self.op.node

    @property
    def place(self) -> Place:
        return self.op.place


def is_global_rank(value: Value) -> bool:
    value = as_number(value)
    is_default_group = isinstance(value, Op) and value.name == "torch.distributed.get_rank" and not value.args
    return is_default_group or environment_variable(value) == "RANK"


def _means_current_gpu(value: Value | None) -> bool:
    """`"cuda"` with no number or with 0, or the CPU where there is no GPU."""
    if isinstance(value, Op) and value.name == "torch.device" and len(value.args) == 1 and not value.kwargs:
        value = value.args[0]
    if len(options(value)) > 1:
        rest = [each for each in options(value) if not is_cpu(each)]
        return bool(rest) and all(map(_means_current_gpu, rest))
    return str(getattr(constant(value), "value", None)) in ("cuda", "cuda:0", "0")


def is_cpu(value: Value) -> bool:
    named = value.args[0] if isinstance(value, Op) and value.name == "torch.device" and value.args else value
    return getattr(constant(named), "value", None) == "cpu"


class Placement:
    def __init__(self, program: Program) -> None:
        self.program, self.trace, self.ranks = program, program.trace, program.derive(Ranks)

    @cached_property
    def sees_one_gpu(self) -> bool:
        """A script that narrows CUDA_VISIBLE_DEVICES by rank rightly says GPU 0."""
        writes = self.trace.writes_to(("[]", "CUDA_VISIBLE_DEVICES"))
        return any(write.new is not None and depends_on_rank(write.new) for write in writes)

    def indices(self) -> Iterator[Index]:
        for op in self.trace.named_or_given((*_INDEX_AT, DDP, "format", ".format", "%"), "device", "output_device"):
            if not self.ranks.run(op.place):
                continue
            for at in (_INDEX_AT.get(op.name), "device", "output_device"):
                value = op.kwargs.get(at) if isinstance(at, str) else op.argument(at)
                if at is not None and value is not None:
                    yield Index(op, value, operand_node(op, at))
            if op.name == DDP and isinstance(listed := op.argument(1, "device_ids"), Object):
                yield from (Index(op, value, self._beside(op, node)) for value, node in listed.written)
            elif len(op.args) == 2 and is_built_text(op):
                last = op.node.values[-1] if isinstance(op.node, ast.JoinedStr) else None
                yield Index(op, op.args[1], last.value if isinstance(last, ast.FormattedValue) else operand_node(op, 1))

    @staticmethod
    def _beside(op: Op, node: ast.expr) -> ast.expr | None:
        return node if node in ast.walk(op.node) else None

    @cached_property
    def selections(self) -> list[Op]:
        return self.trace.named(*_SELECTS)

    @cached_property
    def chosen_at(self) -> float:
        """The time from which each process's current GPU may be its own."""
        times = (op.time for op in (*self.selections, *self._unseen_selections()))
        return 0 if self.sees_one_gpu else min(times, default=float("inf"))

    @cached_property
    def ready(self) -> Place:
        """The statement that starts the script's own group, or one that directly follows and chooses the GPU."""
        start = self.program.group_starts[0].place
        choices = {op.place.statement for op in self.selections if type(op.place.statement) is ast.Expr}
        return replace(start, statement=end_of_run(start.source, start.statement, choices))

    @cached_property
    def unselected(self) -> list[Op]:
        """Work on the current GPU while that is still GPU 0 for every process."""
        if not self.program.group_starts:
            return []
        ops = (op for op in self.trace.named_or_given((".cuda", ".to"), "device") if op.time < self.chosen_at)
        return [op for op in ops if self._uses_current_gpu(op) and self._is_on_every_rank(op)]

    def _is_on_every_rank(self, op: Op) -> bool:
        """Under a test that we cannot decide, it may be the branch for one process."""
        around = {guard.test for start in self.program.group_starts for guard in start.place.guards}
        own = [guard for guard in op.place.guards if not guard.decided and guard.test not in around]
        return self.ranks.run(op.place) and all(is_op(guard.test, "torch.cuda.is_available") for guard in own)

    def _unseen_selections(self) -> list[Op]:
        """Code that we cannot see, and that is told the rank, may have taken the GPU."""
        foreign = self.trace.where(lambda name: name != "call" and gives_unseen(name), dormant=True)
        return [op for op in foreign if any(map(may_tell_ranks_apart, (*op.args, *op.kwargs.values())))]

    def _uses_current_gpu(self, op: Op) -> bool:
        if op.name == ".cuda":
            return op.argument(1, "device") in (None, NONE) or _means_current_gpu(op.argument(1, "device"))
        return _means_current_gpu(op.argument(1, "device") if op.name == ".to" else op.kwargs.get("device"))

    def is_on_cpu(self, wrap: Wrap) -> bool:
        """Whether nothing has put any part of the model on a GPU when it is wrapped."""
        parts = set(parts_of(wrap.module))
        if any(is_opaque(each) or (isinstance(each, Op) and "device" in each.kwargs) for each in parts):
            return False
        earlier = [op for op in self.trace.named(".cuda", ".to", ".type", ".to_empty") if op.time < wrap.value.time]
        is_moved = any(not parts.isdisjoint(parts_of(op.args[0])) for op in earlier)
        return not is_moved and not self._has_default_device and all(map(_is_plain_module, options(wrap.module)))

    @cached_property
    def _has_default_device(self) -> bool:
        return bool(self.trace.named("torch.set_default_device", "torch.set_default_tensor_type"))

    def wrong_device_ids(self, wrap: Wrap) -> str | None:
        """What `device_ids` holds, if that is not this process's one GPU."""
        given = wrap.init.argument(1, "device_ids")
        if given is None or self.sees_one_gpu or any(map(may_tell_ranks_apart, numbers_behind(given))):
            return None
        found = {_describe_ids(each) for each in options(given)}
        return found.pop() if len(found) == 1 else None

    def cpu_collectives(self) -> Iterator[Op]:
        for op in self.trace.named("torch.distributed.all_reduce", "torch.distributed.broadcast"):
            is_plain = self.ranks.use_nccl and "group" not in op.kwargs and len(op.args) < 3
            if is_plain and self.moves_from_cpu(op.argument(0, "tensor")) == []:
                yield op

    def moves_from_cpu(self, tensor: Value | None) -> list[Op] | None:
        """None, unless the tensor is sure to be made on the CPU."""
        is_new = isinstance(tensor, Op) and tensor.name in _NEW_TENSORS and tensor.kwargs.keys() <= {"dtype"}
        if not is_new or not _of_numbers(tensor) or self._has_default_device:
            return None
        return [op for op in self.trace.named(".cuda", ".to") if tensor in options(op.args[0])]


def _of_numbers(made: Value | None) -> bool:
    """`torch.tensor` of another tensor stays on that one's device."""
    if not isinstance(made, Op) or made.name != "torch.tensor" or not made.args:
        return True
    return all(
        isinstance(each, (Const, Object))
        or is_op(each, ".item", "builtins.float", "builtins.int", "builtins.len")
        or getattr(each, "name", "").startswith("numpy.")
        for each in options(made.args[0])
    )


def _is_plain_module(value: Value) -> bool:
    return isinstance(value, Object) or getattr(value, "name", "").startswith(("torch.nn.", "torchvision.models."))


def _describe_ids(ids: Value) -> str | None:
    if isinstance(ids, Object) and ids.exact and ids.items and all(isinstance(each, Const) for each in ids.items):
        return "several GPUs" if len(ids.items) > 1 else "one GPU for all processes"
    is_range = isinstance(ids, Op) and is_op(ids.args[0] if ids.name == "builtins.list" else ids, "builtins.range")
    counts = origins(ids)
    return "several GPUs" if is_range and any(is_op(each, DEVICE_COUNT) for each in counts) else None
