"""Lines up the passes that OLD and NEW made over their loaders."""

from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from ddpmigrate.verify.checks.evidence import Evidence
from ddpmigrate.verify.trace import Event, Rank

Order = list[list[str]]


@dataclass(eq=False)
class Epoch:
    """One pass of OLD's, as its own sampler drew it, and the passes of NEW's ranks that stand for it."""

    old: list[Event]  # one for each process
    new: list[Event]
    trains: bool

    @property
    def whole(self) -> bool:
        """Each rank of NEW reads all of it."""
        return len(self.old) == 1 and bool(self.old[0]["whole"])

    @property
    def site(self) -> str:
        return str(self.new[0]["site"])

    @property
    def complete(self) -> bool:
        return all(each["complete"] for each in (*self.old, *self.new))

    @cached_property
    def by_content(self) -> bool:
        """The two sides' indices cannot be compared, so samples are known by their digests."""
        return self.old[0]["streamed"] or any(each["dataset"] != self.old[0]["dataset"] for each in self.new)

    @property
    def comparable(self) -> bool:
        return not self.by_content or all(map(_is_catalogued, (*self.old, *self.new)))

    def order_of(self, recorded: Event) -> Order:
        name = recorded["catalogue"].__getitem__ if self.by_content and self.comparable else str
        return [[name(item) for item in batch] for batch in recorded["order"]]

    def _joined(self, passes: list[Event]) -> Order:
        rows = zip_longest(*map(self.order_of, passes), fillvalue=[])
        return [[item for batch in row for item in batch] for row in rows]

    @cached_property
    def old_order(self) -> Order:
        return self._joined(self.old)

    @cached_property
    def new_order(self) -> Order:
        return self._joined(self.new[:1] if self.whole else self.new)


def _is_catalogued(recorded: Event) -> bool:
    return bool(recorded["streamed"] or recorded["dataset"].endswith(f"({len(recorded['catalogue'])})"))


def flat(order: Order) -> list[str]:
    return [item for batch in order for item in batch]


def training_passes(rank: Rank) -> list[Event]:
    numbers = {event["number"] for event in rank["trains"]}
    return [each for each in rank["pass"] if each["number"] in numbers]


def line_up(evidence: Evidence) -> list[Epoch]:
    old, new = evidence.old, evidence.new
    recorded = {(each["rank"], each["number"]): each for each in new["pass"]}

    def epoch(own: list[Event], trains: bool) -> Epoch:
        partners = dict.fromkeys(tuple(partner) for each in own for partner in each["partners"])
        return Epoch(own, [recorded[partner] for partner in partners if partner in recorded], trains)

    training = [training_passes(rank) for rank in old.ranks]
    epochs = [epoch(list(passes), True) for passes in zip(*training, strict=False)]
    shared = {(each.old[0]["step"], each.old[0]["loader"]) for each in epochs if len(each.new) > 1}
    for look in (each for each in epochs if len(each.new) == 1):  # rank 0 alone takes one, before all ranks start
        look.trains = (look.old[0]["step"], look.old[0]["loader"]) not in shared
    numbers = {each["number"] for each in training[0]}
    return epochs + [epoch([each], False) for each in old.ranks[0]["pass"] if each["number"] not in numbers]
