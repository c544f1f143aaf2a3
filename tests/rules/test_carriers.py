"""Whatever carries a value from one line to another, the analysis does not lose it.

Each entry of `carriers.txt` sets up a holder of FIRST, stores NEXT after `--`, and reads it back after `->`.
"""

import re
from pathlib import Path

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, script
from tests.support import COLLECTIVE, migrate

IMPORTS = """\
import argparse, builtins, collections, contextlib, copy, dataclasses, functools, heapq, itertools, operator, pickle
import queue, string, sys, threading, types, weakref
"""
STEP = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
ENTRY = re.compile(r"^== (\S+)\n(.*?)\n-- (.*?)\n-> (.*?)$", re.MULTILINE | re.DOTALL)
ENTRIES = ENTRY.findall(Path(__file__).with_name("carriers.txt").read_text())
carriers = pytest.mark.parametrize(
    ("setup", "store", "read"), [pytest.param(*each[1:], id=each[0]) for each in ENTRIES]
)


def filled(text, first, then):
    return text.replace("FIRST", first).replace("NEXT", then)


@carriers
def test_the_entry_carries_its_value(setup, store, read, monkeypatch):
    monkeypatch.setattr("builtins.cur2", None, raising=False)
    monkeypatch.setattr("string.v", None, raising=False)
    variables = {}
    exec(filled(f"{IMPORTS}{setup}\n{store}\nresult = {read}", "1", "2"), variables)
    assert variables["result"] == 2


@carriers
def test_a_figure_that_sets_the_next_rate_is_the_whole_batchs(setup, store, read):
    update = f"opt.param_groups[0]['lr'] = {read}\n{STEP}figure = loss.item()\n{filled(store, '1.0', 'figure')}"
    assert_rewritten({"top": IMPORTS + filled(setup, "1.0", ""), "update": update}, ["DDP13"])


@carriers
def test_a_switch_that_a_later_step_turns_on_is_not_taken_for_off(setup, store, read):
    loss = f"loss = F.cross_entropy(out, y)\nif {read}:\n    loss = loss + out.std()"
    slots = {"top": IMPORTS + filled(setup, "False", ""), "loss": loss, "update": STEP + filled(store, "False", "True")}
    assert_rewritten(slots, ["DDP13"])


def rate_from(name, change, rate):
    after_epoch = f"opt.param_groups[0]['lr'] = {rate}"
    setup = "seen = []"
    return case(
        name, "mean_over_ranks(loss.item())", top=IMPORTS, setup=setup, update=STEP + change, after_epoch=after_epoch
    )


METER = "class Meter:\n    def __init__(self):\n        self.total = 0\nclass State: pass\nstate = State()"
STOPPER = "class Stopper:\n    loss = 9\n    def __bool__(self):\n        return self.loss < 1\nstop = Stopper()"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        rate_from("median", "seen.append(loss.item())", "sorted(seen)[len(seen) // 2]"),
        rate_from("sorted-in-place", "seen.append(loss.item())\nseen.sort()", "seen[0]"),
        rate_from("heap", "heapq.heappush(seen, loss.item())", "seen[0]"),
        rate_from("best-of-pairs", "seen.append((loss.item(), epoch))", "sorted(seen)[0][1]"),
        case(
            "truth",
            "mean_over_ranks(self.loss)",
            top=STOPPER,
            update=f"{STEP}stop.loss = loss.item()\nif stop:\n    break",
        ),
        case(
            "a-new-meter-for-each-part-of-a-round",
            "!DDP132",
            top=METER,
            update=f"{STEP}state.meter = Meter()\nprint(state.meter.total)",
            after_epoch="state.meter = Meter()\nstate.meter.total = loss.item()",
        ),
    ],
)
def test_figures_in_order_and_in_instances(slots, expected):
    assert_rewritten(slots, expected)


HOLDER = "class Holder:\n    def __init__(self, model):\n        self.model = model\n"


@pytest.mark.parametrize("saved", ["Holder(model)", "Holder(model).__dict__", "{'all': vars(Holder(model))}"])
@pytest.mark.parametrize("save", ["torch.save({}, 'a')", "pickle.dump({}, open('a', 'wb'))"])
def test_a_wrapper_is_not_pickled_inside_an_object(save, saved):
    assert_refused({"top": IMPORTS + HOLDER, "end": save.format(saved)}, ["DDP181"])


def test_an_object_may_leave_its_wrapper_out_of_a_pickle():
    top = f"{HOLDER}    def __getstate__(self):\n        return {{}}"
    assert_rewritten({"top": top, "end": "torch.save(Holder(model), 'a')"}, ["!DDP18"])


INNER = "loss = F.cross_entropy(out, y) + {}(x * 2).mean()"
RECORD = """\
@dataclasses.dataclass
class Run:
    net: object = None
    all: list = dataclasses.field(default_factory=list)"""
KEEPER = "class Keeper:\n    def __init__(self, net):\n        self.net = None\n        {}\nkept = Keeper(model.module)"


@pytest.mark.parametrize(
    ("setup", "read"),
    [
        (KEEPER.format("self.__dict__.update(locals())"), "kept.net"),
        (KEEPER.format("self.__dict__ = {'net': net}"), "kept.net"),
        (KEEPER.format("vars(self)['net'] = net"), "kept.net"),
        (KEEPER.format("self.net = net"), "vars(kept)['net']"),
        ("net = None\nglobals().update(net=model.module)", "net"),
        (f"{RECORD}\nrun = dataclasses.replace(Run(), net=model.module)", "run.net"),
        (f"{RECORD}\nrun = Run()\nrun.all.append(model.module)", "run.all[0]"),
        ("run = collections.namedtuple('Run', 'net')(None)._replace(net=model.module)", "run.net"),
        ("nets = collections.deque([model.module])", "nets[0]"),
        ("nets = [None]\nnets[:] = [model.module]", "nets[0]"),
        ("nets = {'net_1': None}\nnets[f'net_{len(sys.argv)}'] = model.module", "nets['net_1']"),
        ("run = functools.wraps(print)(lambda x: model.module(x))", "run"),
    ],
)
def test_training_beside_the_wrapper_is_seen_under_any_name(setup, read):
    assert_rewritten({"top": IMPORTS, "setup": setup, "loss": INNER.format(read)}, ["average_gradients("])


TASK = "class Task:\n    def __init__(self):\n        self.batches = DataLoader(data, batch_size=8)"


@pytest.mark.parametrize(
    "walk",
    [
        "random.choice([loader, DataLoader(data, batch_size=8)])",
        "random.choices([loader, DataLoader(data, batch_size=8)], [1, 2])[0]",
        "random.choice(tasks).batches",
    ],
)
def test_every_rank_picks_the_same_loader(walk):
    assert_rewritten({"setup": f"{TASK}\ntasks = [Task(), Task()]", "walk": walk}, ["DDP132"])


def test_a_library_that_adds_up_instances_reads_their_figures():
    meter = f"{METER}\nMeter.__add__ = lambda a, b: b\nseen = []"
    update = f"{STEP}seen.append(Meter())\nseen[-1].total = loss.item()"
    after_epoch = "opt.param_groups[0]['lr'] = sum(seen, Meter()).total"
    assert_rewritten({"top": meter, "update": update, "after_epoch": after_epoch}, ["DDP13"])


@pytest.mark.parametrize(
    ("setup", "store", "read"),
    [
        ("{}", "for label in y.tolist():\n    seen[label] = True", "len(seen)"),
        ("{}", "seen[int(y[0])] = True", "len(seen)"),
        ("{}", "seen[y.sum().item()] = True", "sum(seen.keys())"),
        ("{}", "[seen.setdefault(label, len(seen)) for label in y.tolist()]", "seen.get(2, 0)"),
        ("[]", "for label in y.tolist():\n    seen.append(1)", "len(seen)"),
    ],
)
def test_the_keys_and_the_length_of_a_container_carry_the_batch_too(setup, store, read):
    slots = {"setup": f"seen = {setup}", "update": STEP + store, "after_epoch": f"opt.param_groups[0]['lr'] = {read}"}
    assert COLLECTIVE.search(code := migrate(script(**slots)).code()) or "WholeBatchDDP" in code


def test_a_container_that_gets_one_entry_for_each_step_is_the_same_on_all_ranks():
    update = f"{STEP}seen[len(seen)] = True"
    slots = {"setup": "seen = {}", "update": update, "after_epoch": "opt.param_groups[0]['lr'] = 1 / len(seen)"}
    assert_rewritten(slots, ["!DDP13"])
