"""Reads what the probe recorded of one run."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpmigrate.verify.probe.job import Job

Event = dict[str, Any]


class Rank:
    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        lines = (folder / f"trace-{number}").read_text().splitlines(keepends=True)
        self.events: list[Event] = [json.loads(line) for line in lines if line.endswith("\n")]
        self.log = (folder / f"log-{number}").read_text(errors="replace")[-4000:]
        self._by_kind: dict[str, list[Event]] = defaultdict(list)
        for position, event in enumerate(self.events):
            event.update(rank=event.get("rank", number), position=position)
            self._by_kind[event["kind"]].append(event)

    def __getitem__(self, kind: str) -> list[Event]:
        return self._by_kind[kind]


@dataclass
class Run:
    job: Job
    outcome: str  # finished, stopped, crashed, died, hung, timeout, slow, alone or spawns
    culprit: int  # the rank that crashed or died
    places: list[str | None]  # where each rank was, after a hang or a time-out
    ranks: list[Rank]

    @classmethod
    def read(cls, job: Job, reply: dict[str, Any]) -> "Run":
        folder = Path(job.folder)
        ranks: list[Rank] = []
        while (folder / f"log-{len(ranks)}").exists():
            ranks.append(Rank(folder, len(ranks)))
        return cls(job, reply["outcome"], reply.get("rank", 0), reply.get("places", []), ranks)

    def __getitem__(self, kind: str) -> list[Event]:
        """The events of one kind, rank after rank."""
        return [event for rank in self.ranks for event in rank[kind]]

    @property
    def ran(self) -> bool:
        return self.outcome in ("finished", "stopped")

    @property
    def failed(self) -> bool:
        """A run that was ended for taking no more steps has neither run through nor failed."""
        return not self.ran and self.outcome != "slow"

    @property
    def steps(self) -> list[Event]:
        return self.ranks[0]["step"]

    @property
    def crash(self) -> Event | None:
        return self.ranks[self.culprit]["end"][0] if self.outcome == "crashed" else None

    @property
    def gpus(self) -> int:
        """How many GPUs shared the training."""
        return max([len(self.ranks), *(event["devices"] for event in self["wrapper"])])
