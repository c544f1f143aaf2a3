"""How one rank's value relates to the one that the old program computed from the whole batch."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from codemods.index.keywords import moved_keywords
from codemods.index.values import Made, Op, Place, Value


class Kind(Enum):
    SAME = auto()  # every rank has the old value
    WHOLE = auto()  # the same, and it has a row for each sample of the global batch
    ROWS = auto()  # this rank's samples
    SHAPE = auto()  # the shape of such rows
    SIZE = auto()  # a count that is equal on all ranks, and adds up to the old one
    SUM = auto()  # the ranks' values add up to the old one
    MEAN = auto()  # they average to the old one


class Fix(Enum):
    SUM = auto()
    MEAN = auto()
    SIZE = auto()  # times the number of ranks
    TIMES = auto()  # the same, which makes a summed loss one that DDP may average
    PER_RANK = auto()  # divided by it
    SHARE = auto()  # rank 0's value
    GRADIENTS = auto()  # a mean for each of them
    WEIGH_MEAN = auto()
    WEIGH_LOSS = auto()
    WEIGH_CLASSES = auto()
    GATHER = auto()  # the operation needs the whole batch


WEIGHING = (Fix.WEIGH_MEAN, Fix.WEIGH_LOSS, Fix.WEIGH_CLASSES)


@dataclass(frozen=True)
class Problem:
    """`at` cannot give the old result until `fix` is applied to `operand`, which is written at `node`."""

    at: Made
    fix: Fix
    operand: Value | None = None
    node: ast.expr | None = None

    @property
    def place(self) -> Place:
        return self.at.place


class Share(NamedTuple):
    kind: Kind = Kind.SAME
    problem: Problem | None = None
    # SAME and WHOLE
    zero: bool = False
    rough: bool = False  # ranks compute it alike, but rounding, the clock or chance may set them apart
    drawn: Op | None = None  # the random draw that it comes from
    global_size: Problem | None = None  # it is, or was sized by, the global batch size; how to make that local
    # ROWS
    axis: int | None = 0
    clean: bool = True  # one row for each sample, in order
    ragged: bool = False  # ranks have different numbers of elements
    stacked: int = 0  # this many batches, one after another
    flat: bool = False  # it may have no axis but the batch's, which is then also its last
    column: bool = False  # it has a second axis, perhaps of size 1, against which a flat one is broadcast
    axes: int = 0  # how many it has, if that is known
    field: int = 0  # it may still be a container of tensors, this many levels deep
    direct: bool = False  # straight from a wrapper, so possibly one loss for each replica
    widened: bool = False  # just given a new axis, as for comparing all pairs
    positions: bool = False  # `arange(len(rows))`
    scaled: bool = False  # an input's gradient, whose size depends on the number of ranks
    optional: bool = False  # in some runs or rounds it is a tensor that all ranks have alike
    # SUM
    counts: bool = False  # the length of a tensor, which may go into a shape

    @property
    def is_local(self) -> bool:
        return self.kind not in _SHARED

    @property
    def may_differ(self) -> bool:
        """It belongs to this rank's samples, or comes of them in a way that needs a fix."""
        return self.is_local or self.problem is not None

    def from_the_front(self, axis: Any, added: int = 0) -> Any:
        """A negative axis stays so, and is taken to lie behind the batch's, unless we know how many there are."""
        return axis + self.axes + added if type(axis) is int and axis < 0 and self.axes else axis

    def but(self, **changes: object) -> Share:
        return self._replace(**changes)  # type: ignore[arg-type]


UNCOUNTED = -1
SAME = Share()
ZERO = Share(zero=True)
ROUGH = Share(rough=True)
_SHARED = (Kind.SAME, Kind.WHOLE)
_TIME = attrgetter("at.time")


def plain_share(shares: Iterable[Share]) -> Share | None:
    """What shares come to together if none of them has to do with the batch, as is true of most."""
    found = ZERO
    for share in shares:
        if share is SAME or share == SAME:
            found = SAME if found is ZERO else found
        elif share is ROUGH or share == ROUGH:
            found = ROUGH
        elif share is not ZERO and share != ZERO:
            return None
    return found


def earliest(*problems: Problem | None) -> Problem | None:
    return min(filter(None, problems), key=_TIME) if any(problems) else None


def first_problem(shares: Iterable[Share]) -> Problem | None:
    return earliest(*[share.problem for share in shares])


def any_local(shares: Iterable[Share]) -> bool:
    return bool([share for share in shares if share.kind not in _SHARED])


def same_as(*shares: Share) -> Share:
    """The result of any computation on values that all ranks have."""
    kind, rough, drawn, sized = Kind.SAME, False, None, None
    for share in shares:
        rough, drawn = rough or share.rough, drawn or share.drawn
        if share.kind is Kind.WHOLE:
            kind, sized = Kind.WHOLE, sized or share.global_size
    return Share(kind, None, False, rough, drawn, sized)


def rows_like(*shares: Share) -> Share:
    """The result of an operation that keeps samples apart."""
    rows = [share for share in shares if share.kind in (Kind.ROWS, Kind.SHAPE)]
    stacks = {share.stacked for share in rows}
    return Share(
        Kind.ROWS,
        axis=rows[0].axis,
        clean=all(share.clean for share in rows),
        ragged=any(share.ragged for share in rows),
        stacked=stacks.pop() if len(stacks) == 1 else UNCOUNTED,
        flat=all(share.flat for share in rows),
        optional=all(share.optional for share in rows),
    )


def operand_node(op: Op, position: int | str) -> ast.expr | None:
    """Where an op's argument is written, if it is written in the op itself."""
    node = op.node
    written: list[ast.expr | None] = []
    if isinstance(node, ast.Call) and op.name not in ("each", "output", "item", "attr"):
        if isinstance(position, str):
            return next((each.value for each in node.keywords if each.arg == position), None)
        if not any(isinstance(argument, ast.Starred) for argument in node.args):
            receiver = node.func.value if op.name != "call" and isinstance(node.func, ast.Attribute) else node.func
            written = [receiver, *node.args] if op.name == "call" or op.name.startswith(".") else [*node.args]
            if node.keywords:
                named = {each.arg: each.value for each in node.keywords}
                written += (named[each] for each in moved_keywords(op.name, len(written), named))
    elif isinstance(node, ast.BinOp):
        written = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        written = [None, node.value]
    elif isinstance(node, ast.Compare):
        written = [node.left, *node.comparators]
    elif isinstance(node, ast.UnaryOp):
        written = [node.operand]
    return written[position] if isinstance(position, int) and len(written) == len(op.args) else None
