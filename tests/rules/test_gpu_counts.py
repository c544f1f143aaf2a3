"""With two processes on eight GPUs, or on two machines, `device_count()` is not the number that train."""

import pytest

from tests.rules.support import assert_rewritten, case

TOP = """
import math
gpus = torch.cuda.device_count()
class Judge(Net):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)
"""
IN_THE_MODEL = {"model": "model = nn.DataParallel(Judge().cuda())", "forward": "out = model(x, y)"}
SGD = "opt = torch.optim.SGD(model.parameters(), lr=0.1)\n"


def loss(name, code, *expected):
    return case(name, *expected, top=TOP, loss=code, **IN_THE_MODEL)


def setting(name, code, *expected):
    return case(name, *expected, top=TOP, optimizer=SGD + code)


def size(name, code, *expected):
    return case(name, *expected, top=TOP + code, loader="loader = DataLoader(data, batch_size=size, shuffle=True)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        loss("divisor", "loss = out.sum() / gpus", "out.sum() / get_world_size()"),
        loss("in-place", "loss = out.sum()\nloss /= float(max(1, gpus))", "loss /= get_world_size()"),
        loss("listed", "ids = list(range(gpus))\nloss = out.sum().div(len(ids))", ".div(get_world_size())"),
        loss("one-for-each", "loss = out @ torch.ones(gpus).cuda()", "torch.ones(get_world_size())"),
        setting("root", "opt.param_groups[0]['lr'] *= math.sqrt(gpus)", "math.sqrt(get_world_size())"),
        setting("schedule", "torch.optim.lr_scheduler.StepLR(opt, 80 // (8 * gpus))", "8 * get_world_size()"),
        setting("another-number", "print(2 * max(4, gpus), 3 * (5 if sys.argv[1:] else gpus))", "!DDP123"),
        setting("devices", "print(list(range(gpus)) * 2, gpus - 1, 5 % gpus)", "!DDP123"),
        setting("evaluation-and-workers", "DataLoader(data, 3 * gpus, num_workers=2 * gpus)", "!DDP123"),
        loss("each-one", "loss = sum(out[gpu] for gpu in range(gpus))", "range(get_world_size())"),
        loss("chosen", "loss = out.sum() / 2 if gpus > 1 else out", "if max(gpus, get_world_size()) > 1"),
        loss("averaged", "loss = out.mean() if gpus > 1 else out", "!DDP123"),
        size("table", "size = {1: 4, 2: 8}[gpus]", "DDP123"),
        size("table-on-disk", "size = json.load(open('sizes'))[gpus]", "[get_world_size()]"),
        size("capped", "size = 4 * min(gpus, 4)", "min(get_world_size(), 4)"),
        size("under-a-test", "size = 4\nif gpus > 1:\n    size *= gpus", "max(gpus, ", "size *= get_world_size()"),
        size(
            "shared", "def times(n):\n    return 4 * n\nsize, width = times(gpus), times(3)", "DDP123", "return 4 * n"
        ),
        size("any-gpu", "size = 8 if gpus > 0 else 2", "!DDP123"),
        size("nowhere-to-write", "size = gpus\nsize *= 4", "DDP123", "!get_world_size()"),
        case(
            "a-model-for-several",
            "gpus > 1 or get_world_size() > 1",
            top=TOP,
            model="model = nn.DataParallel(Net().cuda()) if gpus > 1 else Net().cuda()",
        ),
        case(
            "one-sample-for-each",
            "per_rank(get_world_size())",
            top=TOP,
            loader="loader = DataLoader(data, batch_size=gpus, shuffle=True)",
        ),
    ],
)
def test_the_number_of_processes_takes_its_place(slots, expected):
    assert_rewritten(slots, expected)
