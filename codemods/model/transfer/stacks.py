"""Takes apart batches that were joined one after another. Only a cut between two of them falls alike on all ranks."""

from __future__ import annotations

from fractions import Fraction

from codemods.index.memory import NONE
from codemods.index.values import Op, Value, options
from codemods.model.shares import UNCOUNTED, Share, rows_like
from codemods.model.tensor_ops import LENGTHS
from codemods.model.transfer.operands import Viewer, literal


def sliced(rows: Share, cut: Op, of: Viewer) -> Share | None:
    lower, upper, step = cut.args
    bound = _batches_in(upper if lower is NONE else lower, of)
    if step is not NONE or (bound is not None and bound.denominator > 1):
        return None
    if rows.stacked == UNCOUNTED:
        return rows_like(rows).but(stacked=0, clean=True)
    if bound is None or NONE not in (lower, upper):
        return None
    count = len(range(rows.stacked)[: int(bound)] if lower is NONE else range(rows.stacked)[int(bound) :])
    return rows_like(rows).but(stacked=count if count > 1 else 0, clean=count == 1)


def splits_into_its_batches(rows: Share, name: str, given: Value, of: Viewer) -> bool:
    if rows.ragged:
        return False
    if name == "chunk":
        return rows.stacked in (UNCOUNTED, literal(given))
    return name == "split" and _batches_in(given, of) in ((1, None) if rows.stacked == UNCOUNTED else (1,))


def is_rounded(op: Op, of: Viewer) -> bool:
    """Whether a division or an `int` of a number of rows may drop a remainder, which each rank would do for itself."""
    return (_batches_in(op, of) or 1).denominator > 1


def _batches_in(size: Value, of: Viewer, depth: int = 8) -> Fraction | None:
    """How many batches a number of rows comes to, if we can tell."""
    found = {_of_one(each, of, depth - 1) if depth else None for each in options(size)}
    return found.pop() if len(found) == 1 else None


def _of_one(size: Value, of: Viewer, depth: int) -> Fraction | None:
    if type(size) is not Op or not (counted := [each for each in size.args if of(each).is_local]):
        return Fraction(1)  # the batch size as a setting
    if size.name in LENGTHS:
        stacked = of(counted[0]).stacked
        return None if stacked == UNCOUNTED else Fraction(stacked or 1)
    is_scaled = len(counted) == 1 and size.name in ("*", "/", "//", "builtins.int", "neg")
    inner = _batches_in(counted[0], of, depth) if is_scaled else None
    factors = [literal(each) for each in size.args if each is not counted[0]]
    if inner is None or not all(type(each) in (int, float) and each for each in factors):
        return None
    if size.name in ("*", "/", "//"):
        return inner * Fraction(factors[0]) if size.name == "*" else inner / Fraction(factors[0])
    return -inner if size.name == "neg" else inner
