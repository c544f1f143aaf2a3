"""The choices that a user can make about a migration."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    target_torch: tuple[int, int] | None = None  # the oldest release that the result must run on
    sync_bn: bool = False
    partial: bool = False
    select: tuple[str, ...] = ()  # code prefixes; empty means all
    ignore: tuple[str, ...] = ()

    def reports(self, code: str) -> bool:
        return (not self.select or code.startswith(self.select)) and not code.startswith(self.ignore)
