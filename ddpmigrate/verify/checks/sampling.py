"""Whether NEW's ranks together draw batches as OLD does. OLD trains on NEW's samples, so gradients cannot show this."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import combinations, pairwise, starmap
from statistics import fmean, pstdev

from ddpmigrate.verify.checks.epochs import Epoch, Order, flat, line_up, training_passes
from ddpmigrate.verify.checks.evidence import Evidence, counted
from ddpmigrate.verify.trace import Event
from ddpmigrate.verify.verdict import Finding, difference, note, obstacle

FEWEST_TO_JUDGE_ORDER = 10  # samples; fewer may be shuffled into the same order by chance
UNLIKELY = 6  # standard deviations
LARGEST_BATCH = 32  # samples of a batch whose pairs are counted
FEWEST_NOISE_NUMBERS = 4  # a flip or a crop draws fewer


def check(evidence: Evidence) -> Iterator[Finding]:
    epochs = line_up(evidence)
    yield from _contents(evidence, [epoch for epoch in epochs if epoch.new])
    for event in evidence.new["stale_workers"][:1] if not evidence.old["stale_workers"] else ():
        message = "the dataset changes between passes, and NEW's persistent workers keep it as it was"
        yield difference("stale-workers", message, event["site"], "Leave persistent_workers out, as OLD does.")
    by_loader: dict[tuple[str, str], list[Epoch]] = defaultdict(list)
    first_site: dict[int, str] = {}  # a loader may be started at several lines, or made anew for each epoch
    for epoch in epochs:
        if epoch.trains and epoch.new:
            own = epoch.old[0]
            by_loader[own["dataset"], first_site.setdefault(own["loader"], own["site"])].append(epoch)
        elif epoch.trains and evidence.both_ran and not by_loader:
            message = f"NEW has no pass like OLD's over {epoch.old[0]['dataset']} at {epoch.old[0]['site']}"
            yield obstacle("unpaired", message)
    for (dataset, _), passes in by_loader.items():
        evidence.compared.append(f"batch sizes, shards and order in {counted(len(passes), 'pass')} over {dataset}")
        if len(passes) == 1:
            evidence.unreached.append(f"a second pass over {dataset}, so reshuffling was not checked")
        findings = list(_shards(evidence, passes[0])) or list(_sizes(evidence, passes))
        yield from findings
        if not passes[0].comparable:
            yield obstacle("other-dataset", f"NEW reads {passes[0].new[0]['dataset']} where OLD reads {dataset}")
        elif not any(finding.check != "padding" for finding in findings):
            for loader in dict.fromkeys(epoch.old[0]["loader"] for epoch in passes):  # folds share a line
                yield from _selection(evidence, [epoch for epoch in passes if epoch.old[0]["loader"] == loader])
            yield from _shuffling(evidence, passes)
        yield from _augmentation(evidence, passes[0])


def _scouted(evidence: Evidence, epoch: Epoch) -> list[Event]:
    """The same loader's first pass under another seed."""
    own = epoch.old[0]
    found = ([each for each in rank["pass"] if each["site"] == own["site"]] for rank in evidence.scout.ranks)
    return [each for passes in found for each in passes if each["dataset"] == own["dataset"]][: len(epoch.old)]


def _contents(evidence: Evidence, epochs: list[Epoch]) -> Iterator[Finding]:
    mismatched = {event["number"] for event in evidence.old.ranks[0]["other_sample"]}
    for epoch in epochs:
        own = epoch.old[0]
        if epoch.by_content:
            continue
        if not own["catalogue"]:
            yield from [_unrepeatable(evidence, epoch)] if own["number"] in mismatched else ()
        elif len({str(each["catalogue"]) for each in epoch.new}) > len({str(each["catalogue"]) for each in epoch.old}):
            advice = "Build and split the data with the same seed on every rank."
            yield difference(
                "data-by-rank", f"the ranks hold different samples in {own['dataset']}", epoch.site, advice
            )
        elif own["number"] in mismatched:
            if _is_random_data(evidence):
                yield note("random-data", f"{own['dataset']} is made at random, so OLD was given NEW's samples")
            else:
                yield difference("other-data", f"the samples of {own['dataset']} are not OLD's", epoch.site)


def _unrepeatable(evidence: Evidence, epoch: Epoch) -> Finding:
    """Loading one index twice, with the same seeds, gave two samples."""
    dataset = epoch.old[0]["dataset"]
    if any(dataset.startswith(f"{each['name']}(") for each in evidence.old.ranks[0]["stateful_dataset"]):
        message = f"{dataset} changes as it loads, and gives the ranks other samples than OLD"
        return obstacle("stateful-dataset", message, epoch.site)
    return note("random-data", f"{dataset} gives another sample each time, so OLD was given NEW's samples")


def _is_random_data(evidence: Evidence) -> bool:
    """An evaluation set, which the scout never reaches, is taken to be as random as the training set."""
    first = evidence.scout.ranks[0]["pass"]
    same = evidence.old.ranks[0]["pass"][: len(first)]
    return [each["catalogue"] for each in first] != [each["catalogue"] for each in same]


def _shards(evidence: Evidence, epoch: Epoch) -> Iterator[Finding]:
    if len(evidence.new.ranks) == 1 or not epoch.comparable:
        return
    advice = "Give each rank its own share of each batch, for example with a DistributedSampler."
    alike = len({str(epoch.order_of(each)) for each in epoch.new}) == 1
    old_alike = len(epoch.old) > 1 and len({str(each["order"]) for each in epoch.old}) == 1
    if epoch.whole and not alike:
        yield difference("shards", "every rank draws a whole epoch of its own", epoch.site, advice)
    elif alike and not epoch.whole and not old_alike:
        yield difference("shards", "every rank draws the same samples", epoch.site, advice)


def _sizes(evidence: Evidence, epochs: list[Epoch]) -> Iterator[Finding]:
    ranks = len(evidence.new.ranks)
    for epoch in epochs:
        old, new = (sorted(map(len, order), reverse=True) for order in (epoch.old_order, epoch.new_order))
        lengths = {each["length"] for each in (*epoch.old, *epoch.new)}
        if not old or not new or (old == new and (epoch.complete or len(lengths) == 1)):
            continue
        padded = [size + -size % ranks for size in old]
        if padded == new and old[0] == new[0]:
            message = f"short batches are padded with {counted(sum(new) - sum(old), 'repeated sample')} in each epoch"
            yield note("padding", message, epoch.site)
        elif not _sizes_vary(evidence, epochs) or abs(fmean(new) / fmean(old) - 1) > 0.25:
            steps = [each[0]["length"] or len(sizes) for each, sizes in ((epoch.old, old), (epoch.new, new))]
            message = (
                f"an epoch has {counted(steps[1], 'batch')} of {_described(new)} over all ranks, "
                f"and OLD's has {steps[0]} of {_described(old)}"
            )
            advice = "Divide a global batch size by the number of ranks, once; set drop_last on the sampler too."
            yield difference("batch-size", message, epoch.site, advice)
            return


def _described(sizes: list[int]) -> str:
    return f"{sizes[0]} samples" + (f" (the smallest {sizes[-1]})" if sizes[-1] != sizes[0] else "")


def _survey(evidence: Evidence, epochs: list[Epoch]) -> list[Order]:
    """Many more orders from OLD's own sampler."""
    own = epochs[0].old[0]
    events = [event for event in evidence.old.ranks[0]["survey"] if event["number"] == own["loader"]]
    return [epochs[0].order_of({**own, "order": order}) for event in events for order in event["orders"]]


def _sizes_vary(evidence: Evidence, epochs: list[Epoch]) -> bool:
    orders = [*(epoch.old_order for epoch in epochs), *_survey(evidence, epochs)]
    orders += [each["order"] for each in _scouted(evidence, epochs[0]) if len(epochs[0].old) == 1]
    return len({tuple(sorted(map(len, order))) for order in orders}) > 1


def _repeats(order: Order) -> int:
    return len(flat(order)) - len(set(flat(order)))


def _selection(evidence: Evidence, epochs: list[Epoch]) -> Iterator[Finding]:
    site, survey = epochs[0].site, _survey(evidence, epochs)
    padding = [max(0, len(flat(epoch.new_order)) - len(flat(epoch.old_order))) for epoch in epochs]
    old_repeats = sum(_repeats(epoch.old_order) for epoch in epochs)
    new_repeats = sum(max(0, _repeats(epoch.new_order) - extra) for epoch, extra in zip(epochs, padding, strict=True))
    ranks = len(evidence.new.ranks)
    if (
        new_repeats
        and not old_repeats
        and not any(map(_repeats, survey))
        and epochs[0].complete | (new_repeats > ranks)
    ):
        advice = "All ranks must split and shuffle the data with the same seed."
        yield difference("overlap", f"the ranks' shards overlap in {counted(new_repeats, 'sample')}", site, advice)
        return
    is_apart = all(not _repeats(epoch.order_of(each)) for epoch in epochs for each in epoch.old)
    if not new_repeats and is_apart and old_repeats > ranks * len(epochs):
        yield note("overlap", "OLD's shards overlap, and NEW's do not", site)
        return
    if not new_repeats and old_repeats > max(UNLIKELY, ranks * len(epochs)):
        yield difference("sampler", "OLD's sampler repeats samples, and NEW's never does: it was lost", site)
        return
    if not epochs[0].complete:
        return
    drawn = [*(epoch.old_order for epoch in epochs), *survey]
    frequency = Counter(item for order in drawn for item in set(flat(order)))
    used = {item for epoch in epochs for item in flat(epoch.new_order)}
    fixed = min(frequency.values(), default=0) == len(drawn)
    if not set(frequency).issuperset(used) and _is_random_split(evidence, epochs[0], set(frequency)):
        if fixed and len(used) != len(frequency):
            yield difference("sampler", f"NEW trains on {len(used)} samples, and OLD on {len(frequency)}", site)
        return
    saturated = len(drawn) > 1 and min(frequency.values(), default=0) > min(2, len(drawn) - 1)
    if saturated and (strangers := used - set(frequency)):
        yield difference("sampler", f"NEW trains on {counted(len(strangers), 'sample')} that OLD never draws", site)
    elif fixed and len(drawn) > 1 and (left_out := set(frequency) - used):
        yield difference("sampler", f"NEW never draws {len(left_out)} of the samples that OLD trains on", site)
    elif survey:
        yield from _weights(survey, epochs)


def _weights(survey: list[Order], epochs: list[Epoch]) -> Iterator[Finding]:
    """The survey shows the sampler as the run left it. If OLD's own passes are unlike that, they are the measure."""
    old, new = [epoch.old_order for epoch in epochs], [epoch.new_order for epoch in epochs]
    if any(_unlike(survey, old, features) for features in (flat, _pairs)):
        yield note(
            "changing-sampler", "OLD's sampler changes during the run, so it is compared loosely", epochs[0].site
        )
        differ = _are_far_apart(survey, old, new)
    else:
        differ = any(_unlike(survey, new, features) for features in (flat, _pairs))
    if differ:
        yield difference("sampler", "NEW's batches are not ones that OLD's sampler would draw", epochs[0].site)


def _are_far_apart(survey: list[Order], *sides: list[Order]) -> bool:
    """Whether one side draws more of the survey's favourite samples than the other."""
    seen = Counter(item for order in survey for item in flat(order))
    old, new = ([math.log1p(seen[item]) for order in side for item in flat(order)] for side in sides)
    error = math.hypot(*(pstdev(each) / len(each) ** 0.5 for each in (old, new)))
    return abs(fmean(old) - fmean(new)) > max(UNLIKELY * error, 0.1)


def _is_random_split(evidence: Evidence, epoch: Epoch, known: set[str]) -> bool:
    if epoch.by_content:
        return _is_random_data(evidence)
    return any(not known.issuperset(flat(epoch.order_of(each))) for each in _scouted(evidence, epoch))


def _pairs(order: Order) -> list[tuple[str, str]]:
    return [pair for batch in order for pair in combinations(sorted(set(batch[:LARGEST_BATCH])), 2)]


def _unlike(survey: list[Order], orders: list[Order], features: Callable[[Order], Sequence[Hashable]]) -> bool:
    """Whether the orders are full of what OLD's sampler seldom draws: samples (weights), or pairs of them (groups)."""
    half = len(survey) // 2
    seen = Counter(feature for order in survey[:half] for feature in features(order))

    def likelihood(order: Order) -> float:
        return fmean([math.log1p(seen[feature]) for feature in features(order)] or [0])

    usual = [likelihood(order) for order in survey[half:]]
    error = pstdev(usual) * (1 / len(orders) + 1 / len(usual)) ** 0.5
    return fmean(usual) - fmean(map(likelihood, orders)) > max(UNLIKELY * error, 0.1)


def _shuffling(evidence: Evidence, epochs: list[Epoch]) -> Iterator[Finding]:
    first, survey = epochs[0], _survey(evidence, epochs)
    if len(set(flat(first.old_order))) < FEWEST_TO_JUDGE_ORDER:
        return
    distinct = len(set(map(str, survey)))
    few_orders = distinct < len(survey)  # as where only a few whole batches change places
    pairs = [(a, b) for a, b in pairwise(epochs) if a.old[0]["step"] != b.old[0]["step"]]
    repeated = [b for a, b in pairs if a.new_order == b.new_order]
    reshuffles = any(a.old_order != b.old_order for a, b in pairs if b in repeated)
    is_told = distinct == 1 and any(_is_regrouped(a, b) for a, b in pairs if b in repeated)
    if reshuffles and (not few_orders or is_told or len(repeated) == len(pairs) > 1):
        advice = "Call set_epoch on the loader's own sampler before each pass."
        yield difference("fixed-order", "OLD reshuffles, and NEW repeats the same order", repeated[0].site, advice)
    if first.by_content:
        return
    if not repeated and any(starmap(_keeps_shards, pairs)):
        advice = "Shuffle all the samples before they are shared out, as a DistributedSampler does."
        yield difference("fixed-shards", "each rank keeps the same samples in every epoch", first.site, advice)
    new_in_sequence = all(each["in_sequence"] for epoch in epochs for each in epoch.new)
    old_in_sequence = all(each["in_sequence"] for epoch in epochs for each in epoch.old)
    if (old_in_sequence and not distinct) or (distinct == 1 and not first.old[0]["needs_epoch"]):
        old, new = (list(map(set, order))[:-1] for order in (first.old_order, first.new_order))
        same_samples = set(flat(first.old_order)) == set(flat(first.new_order))
        if old != new and (same_samples or not new_in_sequence):
            advice = "DistributedSampler shuffles unless it is given shuffle=False."
            yield difference(
                "shuffled", "OLD reads its samples in one set order, and NEW in another", first.site, advice
            )
    elif not few_orders and new_in_sequence and not old_in_sequence and not any(starmap(_is_reordered, pairs)):
        yield difference("fixed-order", "OLD shuffles, and NEW reads its samples in sequence", first.site)
    elif pairs and not repeated and all(a.old_order == b.old_order for a, b in pairs):
        yield note("reshuffled", "OLD repeats one order in every epoch, and NEW reshuffles", first.site)


def _keeps_shards(one: Epoch, other: Epoch) -> bool:
    """Whether NEW's first rank sees the same samples twice, where OLD's first GPU saw many others."""
    if len(one.old) > 1 or len(one.new) == 1 or one.whole or not one.complete:
        return False
    new = [set(flat(each.order_of(each.new[0]))) for each in (one, other)]
    old = [{item for batch in each.old_order for item in batch[: len(batch) // len(one.new)]} for each in (one, other)]
    is_split = len(new[0]) >= FEWEST_TO_JUDGE_ORDER and len(new[0]) < len(set(flat(one.new_order)))
    return is_split and new[0] == new[1] and len(old[0] - old[1]) > len(old[0]) // 8 + 1


def _is_regrouped(one: Epoch, other: Epoch) -> bool:
    """Whether no batch of OLD's comes again. A sampler that leaves nothing to chance was then told of the epoch."""
    return set(map(frozenset, one.old_order)).isdisjoint(map(frozenset, other.old_order))


def _is_reordered(one: Epoch, other: Epoch) -> bool:
    """As where each epoch reads a newly shuffled `Subset` in sequence."""
    return one.new_order != other.new_order and set(flat(one.new_order)) == set(flat(other.new_order))


def _augmentation(evidence: Evidence, epoch: Epoch) -> Iterator[Finding]:
    """The probe seeds each sample by its index, which hides ranks that would draw alike."""
    noise = [event for event in evidence.new.ranks[0]["loader_noise"] if event["number"] == epoch.new[0]["number"]]
    if not noise or epoch.whole or len(epoch.new) == 1 or len({each["stream_state"] for each in epoch.new}) > 1:
        return
    scouted = [each for rank in evidence.scout.ranks for each in training_passes(rank)[:1]]
    old_too = len(scouted) > 1 and len({each["stream_state"] for each in scouted}) == 1
    report = note if old_too or max(event["largest"] for event in noise) < FEWEST_NOISE_NUMBERS else difference
    message = "the ranks share a seed, so their datasets draw the same augmentations"
    yield report("same-augmentation", message, epoch.site, "Add the rank to the seed, after the data is split.")
