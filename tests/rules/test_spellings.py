"""Arguments by name, annotations and a library's optimizer change nothing about what a script needs."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case
from tests.support import migrate
from tests.two_branches import in_both, two_branches

STEP = "opt.zero_grad()\nloss.backward()\n{}\nopt.step()"
CLIPPED = "if loss > 1:\n    nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=1)"
COUNTING = """\
class Own(torch.utils.data.Dataset):
    def __getitem__(self, index):
        self.seen: int = self.seen + 1
        return data[index]
"""
BOARD = "from torch.utils.tensorboard import SummaryWriter\nboard: SummaryWriter = SummaryWriter()\n"
ZOO = {"top": "import zoo", "optimizer": "opt = zoo.AdamW(model.parameters())"}


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("joined", "!DDP13", forward="out = model(torch.cat(tensors=[x, x], dim=1))"),
        case("mean", "!DDP13", loss="loss = F.cross_entropy(input=out, target=y)"),
        case("sum", "* get_world_size()", loss="loss = torch.sum(input=out)"),
        case("masked", "gather_equal(", loss="loss = F.cross_entropy(target=y, input=out, ignore_index=0)"),
        case("pairs", "gather_", loss="loss = torch.mm(mat2=out.t(), input=out).mean()"),
        case("pickle", "DDP180", end="torch.save(obj=model, f='model.pt')"),
        case("clipping", "mean_over_ranks(", update=STEP.format(CLIPPED)),
        case("new-rate", "mean_over_ranks(", after_epoch="opt = torch.optim.SGD(params=model.parameters(), lr=loss)"),
        case("probe", "from_rank_zero(", top="if os.path.exists(path='log'):\n    exit()\nopen('log', 'w')"),
        case("annotated-writer", "from_rank_zero(board.log_dir)", top=f"{BOARD}os.makedirs(board.log_dir + '/a')"),
        case("annotated-count", "DDP152", top=COUNTING, loader="loader = DataLoader(Own(), 8)"),
        case(
            "library-optimizer-of-a-tensor",
            "average_gradients(second",
            **ZOO,
            setup="scale = torch.ones(1, requires_grad=True)\nsecond = zoo.AdamW([scale])",
            loss="loss = F.cross_entropy(out * scale, y)",
            update=STEP.format("second.step()"),
        ),
        case("library-rate", "mean_over_ranks(", **ZOO, after_epoch="opt = zoo.AdamW(model.parameters(), lr=loss)"),
        case(
            "library-rate-from-a-clock",
            "from_rank_zero(time.time())",
            top="import zoo",
            optimizer="opt = zoo.AdamW(model.parameters(), time.time() % 1)",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("library-scaler", "DDP190", **ZOO, setup="scale = zoo.Scaler()", update="scale(loss, opt)"),
        case(
            "made-from-the-model",
            "DDP190",
            top="import zoo",
            optimizer="opt, scale = zoo.create_optimizer(model), zoo.Scaler()",
            update="scale(loss, opt)",
        ),
        case("library-step", "DDP190", **ZOO, forward="", loss="", update="zoo.step(model, opt, x, y)"),
        case(
            "scaler-steps-what-was-loaded",
            "DDP190",
            optimizer="opt, scaler = torch.load('a')['opt'], torch.cuda.amp.GradScaler()",
            update="scaler.scale(loss).backward()\nscaler.step(opt)\nscaler.update()",
        ),
    ],
)
def test_refused(slots, expected):
    assert_refused(slots, expected)


def test_the_branches_give_a_librarys_optimizer_other_settings():
    made = in_both("opt = zoo.AdamW(net.parameters(), 0.1)", "opt = zoo.AdamW(net.parameters(), 0.1, decay=0.5)")
    assert migrate(two_branches(optimizer=f"import zoo\n{made}")).blockers == {"DDP134"}
