"""Finds the passes of NEW's ranks that stand for one of OLD's, and makes OLD's batches of their samples."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import tape

_matched: set[tuple[str, bool]] = set()  # datasets that both scripts have, and whether they train


@dataclass(eq=False)
class Pass:
    """One iteration over a DataLoader. Indices are those of the dataset beneath any Subsets."""

    rank: int
    number: int
    step: int
    site: str
    dataset: str  # its class and length
    order: list[list[Any]]  # every batch that the sampler yields
    complete: bool  # or the sampler has more than was listed
    length: int | None
    chosen: list[list[Any]]  # the batches that are really loaded
    in_sequence: bool = True  # as the sampler counts
    taken: bool = False

    @property
    def total(self) -> float:
        listed = sum(map(len, self.order))
        return listed if self.complete or not self.length else listed * self.length / len(self.order)


class Pick(NamedTuple):
    """A sample to load, and the pass in which NEW loaded it."""

    item: Any
    source: Pass | None = None


@functools.lru_cache(maxsize=None)
def _training(rank: int) -> set[int]:
    return set(tape.read("trains", rank))


def trains(recorded: Pass) -> bool:
    return recorded.number in _training(recorded.rank)


@functools.lru_cache(maxsize=None)
def recorded_samples(rank: int) -> dict[tuple[int, str], tuple[str, bytes | None]]:
    return dict(tape.read("sample", rank))


def partners(own: Pass) -> list[Pass]:
    ranks = tape.followed_ranks()
    now = [[each for each in tape.read("pass", rank) if each.step == own.step] for rank in ranks]
    waiting = [[each for each in passes if not each.taken] for passes in now]
    sites = {each.site for each in now[0]}
    groups = [[first, *filter(None, (_peer(first, each, sites) for each in waiting[1:]))] for first in waiting[0]]
    groups += [[each] for passes in waiting[1:] for each in passes if _is_alone(each, own, groups)]

    def misfit(group: list[Pass]) -> tuple[bool, bool]:
        gap = min(abs(group[0].total - own.total), abs(group[0].total * len(ranks) - own.total))
        return group[0].dataset != own.dataset, gap > max(len(ranks), own.total / 10)

    # A dataset that OLD has too is not the stand-in for another, which NEW may have dropped.
    groups = [each for each in groups if each[0].dataset == own.dataset or _use(each[0]) not in _matched]
    found = min(groups, key=misfit, default=None)
    if found is None or all(misfit(found)):
        return []
    for each in found:
        each.taken = True
    if found[0].dataset == own.dataset:
        _matched.add(_use(found[0]))
    return found


def _use(recorded: Pass) -> tuple[str, bool]:
    return recorded.dataset, trains(recorded)


def _peer(first: Pass, passes: list[Pass], sites: set[str]) -> Pass | None:
    """If rank 0 alone has a progress bar, it may start at a line that is none of rank 0's `sites`."""
    elsewhere = (each for each in passes if each.site not in sites)
    alike = (each for each in elsewhere if each.dataset == first.dataset and trains(each) == trains(first))
    return next(itertools.chain((each for each in passes if each.site == first.site), alike), None)


def _is_alone(other: Pass, own: Pass, groups: list[list[Pass]]) -> bool:
    """Whether a later rank evaluates for all."""
    return other.dataset == own.dataset and not trains(other) and not any(other in group for group in groups)


def is_whole(own: Pass, others: list[Pass]) -> bool:
    """Whether each rank reads all that OLD reads, and not a share."""
    return abs(others[0].total - own.total) <= abs(sum(each.total for each in others) - own.total)


def batches_to_follow(own: Pass, others: list[Pass]) -> list[list[Pick]]:
    shares = others[:1] if is_whole(own, others) else others
    rows = itertools.zip_longest(*([[Pick(item, each) for item in batch] for batch in each.chosen] for each in shares))
    joined = [[pick for batch in row if batch for pick in batch] for row in rows]
    if trains(others[0]) or not joined or not own.order:
        return joined

    # An evaluation keeps OLD's own batches: other sizes, or padding, may be just what changes its result.
    picks = {repr(pick.item): pick for batch in joined for pick in batch}
    mine = [[picks.get(repr(item)) for item in batch] for batch in own.order]
    same_size = len(own.order[0]) == sum(len(each.order[0]) for each in shares if each.order)
    has_repeats = len({repr(item) for batch in own.order for item in batch}) < sum(map(len, own.order))
    is_unpadded = has_repeats or len(picks) == sum(map(len, joined))
    if (
        same_size
        and is_unpadded
        and own.total == sum(each.total for each in shares)
        and (len(shares) == 1 or not own.in_sequence)
    ):
        return joined
    if not any(pick for batch in mine for pick in batch) or _is_other_split(own, shares):
        flat, size = list(picks.values()), len(own.order[0])
        return [flat[start : start + size] for start in range(0, len(flat), size)]
    if all(each.chosen == each.order for each in shares):
        return [[pick or Pick(item) for pick, item in zip(*pair)] for pair in zip(mine, own.order)]
    return [kept for kept in ([pick for pick in batch if pick] for batch in mine) if kept]


def _is_other_split(own: Pass, others: list[Pass]) -> bool:
    """Whether NEW evaluates on samples that OLD does not, as after a random split."""
    known = {repr(item) for batch in own.order for item in batch}
    return own.complete and any(repr(item) not in known for each in others for batch in each.chosen for item in batch)
