"""What goes into a wrapper and comes out of it, besides the batch."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model

CENTRE = "self.register_buffer('centre', torch.zeros(4))", "self.centre.mul_(0.9).add_(x.mean(0))\nx = x - self.centre"
COUNT = "self.register_buffer('count', torch.ones(1))", "self.count.add_(1)\nx = x / self.count"
SCALE = "self.register_buffer('scale', torch.rand(4))", "x = self.body(x) * self.scale"
TWICE = "out = model(x) - model(x * 2)"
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
        model("a-constant-in-two-passes", *SCALE, "broadcast_buffers=False", "share_random_state()", forward=TWICE),
        model("a-constant-in-one-pass", *SCALE, "!broadcast_buffers"),
        model(
            "own-statistics-in-two-passes", *CENTRE, "broadcast_buffers=False", "with_shared_buffers(", forward=TWICE
        ),
        model("a-count-after-a-quiet-pass", *COUNT, "!with_shared_buffers", forward=QUIET_FIRST),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    "end",
    [
        "print(str(model).startswith('DataParallel'))",
        "match model:\n    case nn.DataParallel():\n        print(1)",
        "print({nn.DataParallel: 'module.'}.get(type(model), ''))",
        "print({nn.DataParallel: 'module.'}[model.__class__])",
        "import functools\n@functools.singledispatch\ndef bare(each):\n    return each\n"
        "@bare.register(nn.DataParallel)\ndef _(each):\n    return each.module",
    ],
)
def test_other_ways_to_ask_for_the_old_wrapper_need_a_person(end):
    assert_refused({"end": end}, ["DDP106"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "subclass", "DataParallel, DistributedDataParallel))", end="print(issubclass(type(model), nn.DataParallel))"
        ),
        case("names-a-file", "DDP105", end="torch.save(model.state_dict(), f'{type(model).__name__}.pt')"),
        case("only-shown", "!DDP105", end="print(type(model).__name__)\ntorch.save(model.state_dict(), 'model.pt')"),
    ],
)
def test_the_class_of_the_wrapper(slots, expected):
    assert_rewritten(slots, expected)


def loss_inside(settings, shown):
    loss = f"F.mse_loss(self.head(self.body(x)), y{settings})"
    top = f"class Inner(Net):\n    def forward(self, x, y):\n        return {loss}"
    return {
        "top": top,
        "model": "model = nn.DataParallel(Inner().cuda())",
        "forward": "",
        "loss": "loss = model(x, x).mean()",
        "end": f"with torch.no_grad():\n    rows = torch.load('held.pt')\n    print(model(rows, rows).{shown}())",
    }


@pytest.mark.parametrize(
    ("settings", "shown", "expected"),
    [("", "sum", "DDP132"), ("", "tolist", "DDP132"), ("", "mean", "!DDP132"), (", reduction='sum'", "sum", "!DDP132")],
)
def test_an_evaluation_that_adds_up_the_means_of_the_gpus_is_still_split(settings, shown, expected):
    assert_rewritten(loss_inside(settings, shown), [expected])


def test_the_result_of_an_attack_counts_all_samples():
    attack = (
        "right = seen = 0\nfor a, b in DataLoader(data, 8):\n    a = a.cuda().requires_grad_()\n"
        "    F.cross_entropy(model(a), b).backward()\n    seen += len(b)\n"
        "    right += (model(a + a.grad.sign()).argmax(1) == b).sum().item()\nprint(right / seen)"
    )
    assert_rewritten({"end": attack}, ["over_ranks(right"])


@pytest.mark.parametrize("save", ["np.savez('h.npz', last=loss.item())", "np.savetxt('h.txt', [loss.item()])"])
def test_a_figure_that_numpy_saves_is_the_whole_batchs(save):
    assert_rewritten({"after_epoch": save}, ["mean_over_ranks("])
