"""What goes into a wrapper and comes out of it, besides the batch."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model

CENTRE = "self.register_buffer('centre', torch.zeros(4))", "self.centre.mul_(0.9).add_(x.mean(0))\nx = x - self.centre"
COUNT = "self.register_buffer('count', torch.ones(1))", "self.count.add_(1)\nx = x / self.count"
QUIET_FIRST = "with torch.no_grad():\n    model(x)\nout = model(x)"


@pytest.mark.parametrize(
    ("setup", "given"),
    [
        ("graph = torch.load('graph.pt').cuda()", "graph"),
        ("graph = (torch.eye(4) * 2).view(4, 4)", "graph"),
        ("graph = torch.eye(4)", "{'graph': graph}"),
        ("words = nn.Embedding(4, 4).cuda()", "words.weight"),
    ],
)
def test_a_tensor_that_data_parallel_split_is_still_split(setup, given):
    slots, _ = model("", "", "x = x * option", setup=setup, forward=f"out = model(x, {given})").values
    assert_rewritten(slots, ["WholeBatchDDP"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        model("a-number", "", "x = x * option", "!WholeBatch", forward="out = model(x, torch.ones(2).sum().item())"),
        model(
            "experts-that-the-samples-choose",
            "self.experts = nn.ModuleList([nn.Linear(4, 4) for _ in range(4)])",
            "for at in x.argmax(1).unique().tolist():\n    x = self.experts[at](x)",
            "find_unused_parameters=True",
        ),
        model("a-constant-for-no-targets", "", "if not x.any():\n    return x.new_zeros(1)", "Replica("),
        case(
            "a-weight-that-is-only-returned",
            "Replica(",
            top="class Inner(Net):\n    def forward(self, x):\n        return self.body(x), self.head.weight",
            model="model = nn.DataParallel(Inner().cuda())",
            forward="features, classes = model(x)\nout = features @ classes.t()",
        ),
        model("own-statistics", *CENTRE, "!with_shared_buffers"),
        model(
            "own-statistics-read-outside",
            *CENTRE,
            "with_shared_buffers(",
            forward="out = model(x) - model.module.centre",
        ),
        model("own-statistics-after-a-quiet-pass", *CENTRE, "with_shared_buffers(", forward=QUIET_FIRST),
        model("a-count-after-a-quiet-pass", *COUNT, "!with_shared_buffers", forward=QUIET_FIRST),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    "end",
    ["print(str(model).startswith('DataParallel'))", "match model:\n    case nn.DataParallel():\n        print(1)"],
)
def test_other_ways_to_ask_for_the_old_wrapper_need_a_person(end):
    assert_refused({"end": end}, ["DDP106"])
