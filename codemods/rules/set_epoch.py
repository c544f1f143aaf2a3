"""A program's own `DistributedSampler` must be told of every epoch."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from codemods.edits import Edit, Insert, ReplaceStatement
from codemods.findings import Code
from codemods.model.program import Program
from codemods.model.reshuffling import Reshuffle, Site, Telling, reshuffles
from codemods.rules.base import Proposal, propose

SAME_ORDER = Code(
    "DDP301",
    "same-order-every-epoch",
    "warning",
    "A `DistributedSampler` shuffles by its seed and its epoch number, and by nothing else. Unless it is given a new "
    "number before each pass, every epoch has the same batches in the same order, and the model is worse for it.",
    "Call `set_epoch(epoch)` on the loader's own sampler, on every rank, before each pass.",
)
CODES = (SAME_ORDER,)


def same_order(program: Program) -> Iterator[Proposal]:
    if not program.is_distributed:
        return
    for each in reshuffles(program):
        if lone := each.on_one_rank:
            message = "only rank 0 calls `set_epoch`, so its shard overlaps with those of the others"
            yield propose(SAME_ORDER, lone[0], message)
        elif fixed := each.fixed:
            message = "`set_epoch` gets the same number every time, so every epoch has the same batches"
            yield propose(SAME_ORDER, fixed[0], message, *_instead_of(each, fixed[0]))
        elif each.repeated:
            continue
        elif wrong := each.misdirected:
            message = "no loader draws from this sampler, so every epoch has the same batches"
            yield propose(SAME_ORDER, wrong[0], message, *_instead_of(each, wrong[0]))
        else:
            how = "is called before the loop and never again" if each.own else "is never called"
            message = f"`set_epoch` {how} on this loader's sampler, so every epoch has the same batches"
            yield propose(SAME_ORDER, each.walk.op, message, *_before_pass(each))


def _code(reshuffle: Reshuffle, site: Site) -> str | None:
    if site.counter is None and reshuffle.loop in reshuffle.init.place.loops:
        return None  # a new sampler starts from 0 again
    call = f"{site.sampler}.set_epoch({site.counter or f'{site.sampler}.epoch + 1'})"
    return (
        call if site.is_certain else f"if isinstance({site.sampler}, @torch.utils.data.DistributedSampler):\n    {call}"
    )


def _before_pass(reshuffle: Reshuffle) -> list[Edit]:
    site = reshuffle.site()
    code = site and _code(reshuffle, site)
    return [Insert(site.place.source, site.place.statement, code)] if site and code else []


def _instead_of(reshuffle: Reshuffle, wrong: Telling) -> list[Edit]:
    place, walk = wrong.place, reshuffle.walk.op
    is_alone = isinstance(place.statement, ast.Expr) and place.statement.value is wrong.node
    if not is_alone or len(reshuffle.program.trace.runs[place.statement]) > 1:
        return [] if reshuffle.fixed else _before_pass(reshuffle)
    is_on_the_way = place.time < walk.time and set(place.guards) <= {*walk.place.guards, *reshuffle.init.place.guards}
    site = reshuffle.site_at(place) if is_on_the_way or reshuffle.fixed else None
    if site and (code := _code(reshuffle, site)):
        return [ReplaceStatement(place.source, place.statement, code)]
    edits = _before_pass(reshuffle)
    return [*edits, ReplaceStatement(place.source, place.statement, "")] if edits else []
