"""A small training script with slots, so that a test says only what is special about its program."""

import textwrap

import pytest

from tests.support import assert_sound, migrate

SCRIPT = """\
import argparse, copy, json, logging, os, random, shutil, sys, time
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4)
    def forward(self, x):
        return self.head(self.body(x))

{top}
data = TensorDataset(torch.ones(32, 4), torch.ones(32).long())
{loader}
{model}
{optimizer}
{setup}
for epoch in range(3):
    for x, y in {walk}:
        x, y = x.cuda(), y.cuda()
{forward}
{loss}
{update}
{after_epoch}
{end}
"""
SLOTS = {
    "top": "",
    "loader": "loader = DataLoader(data, batch_size=8, shuffle=True)",
    "model": "model = nn.DataParallel(Net().cuda())",
    "optimizer": "opt = torch.optim.SGD(model.parameters(), lr=0.1)",
    "setup": "",
    "walk": "loader",
    "forward": "out = model(x)",
    "loss": "loss = F.cross_entropy(out, y)",
    "update": "opt.zero_grad()\nloss.backward()\nopt.step()",
    "after_epoch": "",
    "end": "",
}
_DEPTHS = {"forward": 2, "loss": 2, "update": 2, "after_epoch": 1}


def script(**slots):
    slots = {**SLOTS, **slots}
    return SCRIPT.format(**{name: textwrap.indent(text, "    " * _DEPTHS.get(name, 0)) for name, text in slots.items()})


def case(name, *expected, **slots):
    """A row for `parametrize("slots, expected")`."""
    return pytest.param(slots, expected, id=name)


def model(name, built, run, *expected, **slots):
    """`built` ends the constructor, and `run` starts `forward`."""
    built, run = (textwrap.indent(text, " " * 8) for text in (built, run))
    top = (
        f"class Inner(Net):\n    def __init__(self):\n        super().__init__()\n{built}\n"
        f"    def forward(self, x, option=None):\n{run}\n        return self.head(self.body(x))"
    )
    return case(name, *expected, top=top, model="model = nn.DataParallel(Inner().cuda())", **slots)


def assert_rewritten(slots, expected, **options):
    """Each of `expected` is a finding's code, or text in the result. A leading `!` says that it must be absent."""
    outcome = migrate(script(**slots), **options)
    assert outcome.status == "migrated", outcome.findings
    assert_sound(outcome)
    result = f"{outcome.code()}\n{sorted(outcome.codes)}"
    wrong = [each for each in expected if (each.removeprefix("!") in result) == each.startswith("!")]
    assert not wrong, f"{wrong} does not hold of:\n{result}"


def assert_refused(slots, expected):
    outcome = migrate(script(**slots))
    assert (outcome.status, outcome.blockers) == ("needs-person", set(expected))
    assert outcome.after == outcome.before


def assert_left_alone(source):
    outcome = migrate(source)
    assert outcome.after == outcome.before
    assert [each for each in outcome.findings if each.severity != "note"] == []
