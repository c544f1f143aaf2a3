"""The DataParallel that `verify` emulates on the CPU, against torch's own. Both replicas are on one GPU.

There they would share their buffers, so the script gives the second one copies.
"""

import json
import sys
import textwrap

import pytest
import torch

from ddpmigrate.verify import runner
from ddpmigrate.verify.probe.job import Job, Size
from tests.gpu.support import launch

SCRIPT = """\
import collections, json, torch
from torch import nn
Pair = collections.namedtuple("Pair", "first second")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.spare = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(4))
        self.calls = 0

    def forward(self, x, factor=1, shift=None):
        hidden = self.body(x)
{forward}

broadcast = torch.nn.parallel.comm.broadcast_coalesced
def as_to_another_gpu(*args):
    first, *others = broadcast(*args)
    return [first, *([each.clone() for each in other] for other in others)]
torch.nn.parallel.comm.broadcast_coalesced = as_to_another_gpu

torch.manual_seed(0)
net, x = Net().double().cuda(), torch.randn({rows}, 3).double()
model = nn.DataParallel(net, [0, 0], dim={dim})
out = model({arguments})
parts = [out] if torch.is_tensor(out) else [each for each in (out.values() if type(out) is dict else out)]
parts = [each for each in parts if each is not None]
sum(each.pow(3).sum() for each in parts).backward()
gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in net.parameters()]
numbers = [each.tolist() for each in (*parts, *gradients, *net.buffers())]
print(json.dumps([type(out).__name__, net.calls, numbers]))
"""
MODELS = {
    "batch-norm": {"forward": "return self.norm(hidden)"},
    "uneven-batch": {"forward": "return self.norm(hidden)", "rows": 7},
    "batch-of-one": {"forward": "return hidden", "rows": 1},
    "loss-in-the-model": {"forward": "return hidden.mean(), hidden", "rows": 7},
    "dict": {"forward": "return {'a': hidden, 'b': None, 'c': hidden.sum(0)}"},
    "named-tuple": {"forward": "return Pair(hidden, hidden.sum())"},
    "keywords": {"forward": "return hidden * factor + shift[0][:, :1]", "arguments": "x, factor=3, shift=[x + 1]"},
    "second-axis": {"forward": "return hidden - hidden.mean(1, True)", "arguments": "x.view(2, 4, 3)", "dim": 1},
    "attribute": {"forward": "self.calls += 1\nreturn hidden * self.calls"},
    "buffer-in-place": {"forward": "self.seen.add_(hidden.detach().sum(0))\nreturn hidden"},
    "buffer-assigned": {"forward": "self.seen = hidden.detach().sum(0)\nreturn hidden"},
}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_state(name, tmp_path):
    parts = {"rows": 8, "dim": 0, "arguments": "x", **MODELS[name]}
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(**{**parts, "forward": textwrap.indent(parts["forward"], " " * 8)}))
    with runner.start(sys.executable, "cpu", []) as server:
        run = server.run(Job(str(script), str(tmp_path), (), 2, "record", size=Size(99)))
    assert run.outcome == "finished", run.ranks[0].log
    emulated, real = (json.loads(log.splitlines()[-1]) for log in (run.ranks[0].log, launch(tmp_path, script)))
    assert emulated[:2] == real[:2]
    torch.testing.assert_close(emulated[2], real[2], rtol=1e-9, atol=1e-9)
