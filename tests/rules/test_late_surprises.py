"""Programs that already use DDP, and go wrong only on resuming, at an epoch's end, or in a copy of the model."""

import pytest

from tests.rules.support import case
from tests.rules.test_distributed import PLAIN, WRAP, assert_warnings, distributed
from tests.support import migrate

SAVE = "if dist.get_rank() == 0:\n    torch.save({}, 'last.pt')\ndist.barrier()"
READ = "torch.load('last.pt', map_location='cpu')"
RESUME = "state = torch.load(sys.argv[1], map_location='cpu')\n{}.load_state_dict(state['model'])\n"
WITH_OPTIMIZER = "opt.load_state_dict(state['opt'])"
STRIP = f"state = {READ}\nnn.modules.utils.consume_prefix_in_state_dict_if_present(state, 'module.')\n"
TEACHER = "teacher = copy.deepcopy(net)"
TAUGHT = "loss = F.mse_loss(out, teacher(x).detach())"
GATHER = "own = {}\nparts = [torch.zeros_like({}) for _ in range(dist.get_world_size())]\ndist.all_gather(parts, own)"
STRIDE = "dist.get_rank()::dist.get_world_size()"


def saved(name, *expected, taken="net", **slots):
    whole = f"{{'model': {taken}.state_dict(), 'opt': opt.state_dict()}}"
    return case(
        name, *expected, after_epoch=SAVE.format(whole if "setup" in slots else f"{taken}.state_dict()"), **slots
    )


def taught(name, *expected, steps=(TEACHER, WRAP), loss=TAUGHT, top=""):
    return case(name, *expected, model="\n".join(["net = Net().cuda()", *steps]), loss=loss, top=top)


def gathered(name, own, *expected, like="own"):
    return case(name, *expected, loss=GATHER.format(own, like) + "\nloss = F.cross_entropy(out, y)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        saved("bare-into-wrapper", "DDP351", end=f"model.load_state_dict({READ}, strict=False)"),
        saved("wrapper-into-bare", "DDP351", taken="model", end=f"model.module.load_state_dict({READ})"),
        saved("resumed-into-wrapper", "DDP351", setup=RESUME.format("model") + WITH_OPTIMIZER),
        saved("resumed-alike", setup=RESUME.format("model.module") + WITH_OPTIMIZER),
        saved("weights-from-elsewhere", setup=RESUME.format("model")),
        saved("another-file", end=f"model.load_state_dict({READ.replace('last', 'other')})"),
        saved("prefix-taken-off", taken="model", end=STRIP + "net.load_state_dict(state)"),
        saved("prefix-put-on", end=f"model.load_state_dict({{'module.' + k: v for k, v in {READ}.items()}})"),
        saved(
            "either-form",
            end=f"state = {READ}\ntry:\n    model.load_state_dict(state)\n"
            "except RuntimeError:\n    net.load_state_dict(state)",
        ),
        saved(
            "either-form-read-twice",
            end=f"try:\n    model.load_state_dict({READ})\nexcept RuntimeError:\n    net.load_state_dict({READ})",
        ),
        taught("copied-before", "DDP352"),
        taught("copied-before-with-own-seeds", "DDP352", top="torch.manual_seed(dist.get_rank())"),
        taught("copied-before-with-one-seed", top="torch.manual_seed(0)"),
        taught("copied-after", steps=(WRAP, TEACHER)),
        taught("loaded-after", steps=(TEACHER, WRAP, "teacher.load_state_dict(net.state_dict())")),
        taught("not-in-the-loss", loss="loss = F.cross_entropy(out, y)\nprint(teacher(x))"),
        gathered("masked-rows", "out[y > 0].detach()", "DDP353"),
        gathered("positions", "(y > 0).nonzero()", "DDP353"),
        gathered("all-rows", "out.detach()"),
        gathered("a-total-of-masked-rows", "out[y > 0].sum().detach()"),
        gathered("columns", "out[:, torch.arange(4) > 1].detach()"),
        gathered("room-of-another-size", "out[y > 0].detach()", like="out"),
    ],
)
def test_warnings(slots, expected):
    assert_warnings(slots, expected)


@pytest.mark.parametrize(
    ("cut", "slots", "is_noted"),
    [
        (STRIDE, {}, True),
        (STRIDE.replace("::", ":32:"), {}, False),
        (STRIDE, {"update": "loss.backward()\nopt.step()\nif next(steps) == 9:\n    break"}, False),
        (STRIDE, {"setup": "stack.enter_context(model.join())"}, False),
        (STRIDE, {"setup": "print(os.sep.join(['a', 'b']))"}, True),
    ],
)
def test_shards_that_are_cut_by_hand(cut, slots, is_noted):
    loader = f"data = Subset(data, list(range(33))[{cut}])\n{PLAIN}"
    assert ("DDP354" in migrate(distributed(epoch="", loader=loader, **slots)).codes) == is_noted
