"""What is said of a DDP branch beside DataParallel. tests/verify has the rewrites that must train the same."""

import pytest

from tests.rules.support import case
from tests.support import assert_sound, migrate
from tests.two_branches import NO_DDP, ON_FIRST, ON_RANKS, OWN_SAMPLER, SCORE, START, loader, one_branch, two_branches

PLATEAU = "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)"
DECAY = "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, total)"
SHARDED = "val_loader = DataLoader(val_set, sampler=DistributedSampler(val_set) if args.local_rank != -1 else None)"
GATHERED = f"""
z = model(x)
{ON_RANKS}parts = [torch.zeros_like(z) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, z)
    parts[dist.get_rank()] = z
    z = torch.cat(parts)
loss = (z @ z.t()).exp().mean()
"""
FIRST_IN_TURN = """
import contextlib
@contextlib.contextmanager
def in_turn():
    if args.local_rank not in (-1, 0):
        dist.barrier()
    yield
    if args.local_rank == 0:
        dist.barrier()
with in_turn():
    if not os.path.exists('rows.pt'):
        torch.save(X, 'rows.pt')
    X = torch.load('rows.pt')
"""
TEMPERED = """
class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.heat = 1.0
    def forward(self, x):
        return super().forward(x) / self.heat
net = Tempered()
"""
AVERAGE = "average = copy.deepcopy(net)"
WEIGHED = {"before": "factor = 1.0", "loss": "loss = factor * F.cross_entropy(model(x), y)"}
SWAPPED = f"""
{ON_FIRST}kept = copy.deepcopy(net.state_dict())
    net.load_state_dict(average.state_dict())
    print({SCORE})
    net.load_state_dict(kept)
"""
AVERAGING = f"""
opt.step()
{ON_FIRST}for mean, weight in zip(average.parameters(), net.parameters()):
        mean.data.lerp_(weight.data, 0.1)
"""
FREEZE = "net[{}].requires_grad_(False)"
CLAMP = f"{ON_FIRST}net[0].weight.data.clamp_(-1, 1)"
LOG = f"log = None\n{ON_FIRST}log = open('log.txt', 'w')"
IN_TURNS = f"""
train_set = None
{ON_FIRST}train_set = TensorDataset(X, Y)
{ON_RANKS}dist.barrier()
if args.local_rank > 0:
    train_set = TensorDataset(X, Y)
"""
SENT = f"{ON_FIRST}factor *= 0.5\nbox = [factor]\n{ON_RANKS}dist.broadcast_object_list(box)\nfactor = box[0]"
FACTORY = """
def batches(rows):
    return DataLoader(rows, 4, sampler=DistributedSampler(rows) if args.local_rank != -1 else RandomSampler(rows))
loader = batches(train_set)
"""


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("early-stop", "DDP139", evaluate=f"{ON_FIRST}if {SCORE} < 1:\n        break"),
        case("exit", "DDP139", save=f"{ON_FIRST}if epoch:\n        sys.exit()"),
        case("plateau", "DDP139", before=PLATEAU, evaluate=f"{ON_FIRST}plateau.step({SCORE})"),
        case("rate-by-hand", "DDP139", save=f"{ON_FIRST}opt.param_groups[0]['lr'] *= 0.5"),
        case("best-weights-again", "DDP139", save=f"{ON_FIRST}net.load_state_dict(torch.load('best.pt'))"),
        case("momentum", "DDP139", save=f"{ON_FIRST}opt.param_groups[0]['momentum'] = 0.5"),
        case("new-optimizer", "DDP139", save=f"{ON_FIRST}opt = torch.optim.SGD(net.parameters(), lr=0.01)"),
        case("freezing", "DDP139", save=f"{ON_FIRST}net[0].weight.requires_grad = False"),
        case("clipping", "DDP139", step=f"{ON_FIRST}nn.utils.clip_grad_norm_(net.parameters(), 0.1)\nopt.step()"),
        case("clamping", "DDP139", step=f"opt.step()\n{CLAMP}"),
        case("initialising", "DDP139", before=f"{ON_FIRST}nn.init.zeros_(net[3].weight)"),
        case("setting-of-a-layer", "DDP139", save=f"{ON_FIRST}net[1].eps = 0.5"),
        case("setting-of-the-model", "DDP139", net=TEMPERED, save=f"{ON_FIRST}net.heat *= 2"),
        case("factor-of-the-loss", "DDP139", **WEIGHED, save=f"{ON_FIRST}factor *= 0.5"),
        case("term-of-the-loss", "DDP139", backward=f"{ON_FIRST}loss = loss + net[0].weight.sum()\nloss.backward()"),
        case(
            "teacher",
            "DDP139",
            before=AVERAGE,
            loss="loss = F.mse_loss(model(x), average(x).detach())",
            save=f"{ON_FIRST}average.load_state_dict(net.state_dict())",
        ),
        case("resumed-epoch", "DDP139", before=f"first = 0\n{ON_FIRST}first = torch.load('at.pt')", epochs="first, 3"),
        case(
            "first-rate",
            "DDP139",
            optimizer=f"{ON_FIRST}args.rate /= 2\nopt = torch.optim.SGD(net.parameters(), args.rate)",
        ),
        case("freezing-before-the-wrap", "DDP139", net=ON_FIRST + FREEZE.format(0)),
        case(
            "teacher-before-the-wrap",
            "DDP139",
            net=f"teacher = nn.Linear(6, 3).cuda()\n{ON_FIRST}teacher.load_state_dict(torch.load('teacher.pt'))",
            loss="loss = F.mse_loss(model(x), teacher(x).detach())",
        ),
        case("freezing-two-layers", "DDP139", save=f"{ON_FIRST}{FREEZE.format(0)}\n    {FREEZE.format(3)}"),
        case("beside-another-broadcast", "DDP139", save=f"{CLAMP}\n{ON_RANKS}dist.broadcast(torch.ones(1), 0)"),
        case("other-samples", "DDP139", data=f"{ON_FIRST}train_set = Subset(train_set, range(12))"),
        case("setting-of-the-dataset", "DDP139", new_epoch=f"{ON_FIRST}train_set.size = epoch"),
        case("through-a-flag", "DDP139", before=f"main = False\n{ON_FIRST}main = True", save="if main:\n    break"),
        case("through-a-log", "DDP139", before=LOG, save="if log is not None and epoch:\n    break"),
        case("no-wrapper", "DDP134", start=START.replace("=-1", "=int(os.getenv('LOCAL_RANK', -1))"), wrap=NO_DDP),
        case(
            "no-wrapper-for-a-teacher",
            "DDP134",
            before="teacher = nn.BatchNorm1d(6).cuda()\nif gpus > 1:\n    teacher = nn.DataParallel(teacher)",
            loss="loss = F.mse_loss(model(x), teacher(x)[:, :3].detach())",
        ),
        case("weighted-sampler", "DDP134", loader=loader(alone="WeightedRandomSampler(Y[:24] + 1.0, 24)")),
        case("fewer-draws", "DDP134", loader=loader(alone="RandomSampler(train_set, num_samples=8)")),
        case("called-by-a-library", "DDP134", loss="import zoo\nloss = zoo.robust_loss(model, x, y)"),
        case("gather-of-its-own", "DDP134", loss=GATHERED),
        case(
            "length-of-no-simple-form", "DDP134", before=f"total = 8\n{ON_RANKS}total = dist.get_world_size()\n{DECAY}"
        ),
    ],
)
def test_needs_a_person(parts, expected):
    outcome = migrate(two_branches(**parts))
    assert (outcome.status, outcome.blockers) == ("needs-person", set(expected))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("plain"),
        case("save-without-ranks", "DDP194", after="if args.local_rank == -1:\n    torch.save(net.state_dict(), 'a')"),
        case("score-on-the-training-data", "DDP334", evaluate=f"print({SCORE.replace('val_loader', 'loader')})"),
        case("synchronised-norm", "DDP128", net=f"{ON_RANKS}net = nn.SyncBatchNorm.convert_sync_batchnorm(net)"),
        case(
            "rank-0-divides-its-total",
            "DDP333",
            before="seen = 0",
            step="opt.step()\nseen += loss.item() * len(x)",
            save=f"{ON_FIRST}print(seen / len(train_set))",
        ),
        case(
            "one-factory-for-both",
            "DDP334",
            loader=FACTORY,
            val_loader="val_loader = batches(val_set)",
            evaluate=f"print({SCORE})",
        ),
        case("error-exit", save=f"{ON_FIRST}if epoch > 5:\n        sys.exit(1)"),
        case("loaded-before-the-wrap", net=f"{ON_FIRST}net.load_state_dict(torch.load('a', map_location='cpu'))"),
        case(
            "average-swapped-in-and-out",
            before="kept = copy.deepcopy(net.state_dict())",
            save=f"{ON_FIRST}own = copy.deepcopy(net.state_dict())\n    net.load_state_dict(kept)\n"
            "    net.load_state_dict(own)",
        ),
    ],
)
def test_warnings_that_are_left(parts, expected):
    outcome = migrate(two_branches(**parts))
    assert outcome.status == "migrated"
    assert_sound(outcome)
    left = {each.code for each in outcome.findings if each.severity != "note" and not each.fixed}
    assert left - {"DDP124"} == set(expected)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case(
            "length-that-was-right",
            "DDP126",
            loader="size = 6 * gpus\n" + loader("size"),
            before=f"total = 96 // size\n{ON_RANKS}total //= dist.get_world_size()\n{DECAY}",
        ),
        case(
            "rate-that-was-right",
            "DDP126",
            optimizer="opt = torch.optim.SGD(net.parameters(), "
            "lr=0.1 * (gpus if args.local_rank == -1 else dist.get_world_size()))",
        ),
        case(
            "evaluation-that-is-joined",
            "DDP127",
            val_loader=SHARDED,
            evaluate=f"val = torch.tensor({SCORE}).cuda()\n{ON_RANKS}dist.all_reduce(val)\nprint(val)",
        ),
        case("weights-that-are-put-back", "DDP139", before=AVERAGE, evaluate=SWAPPED),
        case("average-of-rank-0", "DDP139", before=AVERAGE, step=AVERAGING, save=f"{ON_FIRST}average.eval()"),
        case("record-on-the-model", "DDP139", save=f"{ON_FIRST}net.best = {SCORE}"),
        case("factor-that-is-sent", "DDP139", **WEIGHED, save=SENT),
        case(
            "setting-that-is-put-back",
            "DDP139",
            net=TEMPERED,
            evaluate=f"{ON_FIRST}net.heat = 2.0\n    print({SCORE})\n    net.heat = 1.0",
        ),
        case("weights-that-the-wrapper-copies", "DDP139", net=f"{ON_FIRST}nn.init.zeros_(net[3].weight)"),
        case("weights-that-are-sent", "DDP139", save=f"{CLAMP}\n{ON_RANKS}dist.broadcast(net[0].weight.data, 0)"),
        case("dataset-made-in-turns", "DDP139", data=IN_TURNS),
        case("log-of-rank-0", "DDP139", "DDP170", before=LOG, save="if log:\n    log.write('done')"),
        case("ranks-that-take-turns", "DDP172", "DDP173", data=FIRST_IN_TURN),
    ],
)
def test_what_the_branch_got_right_stays(parts, expected):
    assert migrate(two_branches(**parts)).codes.isdisjoint(expected)


@pytest.mark.parametrize(("afterwards", "blockers"), [("", {"DDP139"}), ("net.train()", set())])
def test_rank_0_must_not_stay_in_evaluation_mode(afterwards, blockers):
    old = two_branches(evaluate=f"{ON_FIRST}net.eval()\n    print({SCORE})\n    {afterwards}")
    assert migrate(old.replace("model.train()", "pass").replace("model.eval()", "pass")).blockers == blockers


def test_a_shared_rank_option_keeps_its_default_for_a_script_without_a_group():
    options, _, start = START.partition("if args.local_rank")
    shared = "from options import args\n"
    outcome = migrate(
        {
            "options.py": options,
            "alone.py": one_branch(start=shared, save="if args.local_rank == -1:\n    torch.save(net, 'net.pt')"),
            "ranks.py": two_branches(start=f"{shared}if args.local_rank{start}"),
        }
    )
    assert outcome.statuses["ranks.py"] == "needs-person"
    assert outcome.after["options.py"] == outcome.before["options.py"]


def test_a_factor_goes_with_the_test_that_held_it():
    outcome = migrate(two_branches(before=f"total = 8\n{ON_RANKS}total = total // dist.get_world_size()\n{DECAY}"))
    assert "total = 8\nschedule =" in outcome.code()


def test_the_order_of_a_set_is_shared():
    assert "from_rank_zero(list(set(sys.argv)))" in migrate(two_branches(data="words = list(set(sys.argv))")).code()


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("sampler", "DDP134", loader=loader().replace("args.local_rank == -1", "not dist.is_initialized()")),
        case("own-sampler", "DDP134", data=OWN_SAMPLER, loader="loader = DataLoader(train_set, 12, sampler=Part())"),
        case("early-stop", "DDP139", save="if not dist.is_initialized() or dist.get_rank() == 0:\n    break"),
        case("sum-of-scores", "DDP128", evaluate="if dist.is_initialized():\n    dist.all_reduce(loss.detach())"),
    ],
)
def test_code_that_our_process_group_wakes(parts, expected):
    assert migrate(one_branch(**parts)).codes >= set(expected)


def test_code_under_the_switch_of_a_branch_that_stays_off_is_not_woken():
    switch = "if args.url:\n    args.world = int(os.environ['WORLD_SIZE'])\nargs.ddp = args.world > 1\n"
    start = "def start():\n    if args.ddp:\n        dist.init_process_group()\nstart()"
    evaluate = "if args.ddp:\n    dist.all_reduce(loss.detach())"
    outcome = migrate(
        one_branch(data=switch + start, new_epoch="if epoch:\n    args.ddp = args.ddp or args.many", evaluate=evaluate)
    )
    assert outcome.codes & {"DDP128", "DDP193"} == {"DDP193"}


ASKS = """
def in_group():
    if not dist.is_available():
        return False
    if not dist.is_initialized():
        return False
    return True
"""


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("norm", "DDP128", net="if in_group():\n    net = nn.SyncBatchNorm.convert_sync_batchnorm(net)"),
        case("evaluation", "DDP134", val_loader=SHARDED.replace("args.local_rank != -1", "in_group()")),
        case("keys", "DDP105", save="torch.save((model.module if in_group() else model).state_dict(), 'net.pt')"),
    ],
)
def test_code_that_asks_a_function_for_the_group_is_woken_too(parts, expected):
    assert migrate(one_branch(data=ASKS, **parts)).codes >= set(expected)


PADDING = """
def collate(samples):
    x = nn.utils.rnn.pad_sequence([x for x, _ in samples], batch_first=True)
    return {}, torch.stack([y for _, y in samples])
"""
COLLATING = "loader = DataLoader(train_set, 12, shuffle=True, collate_fn=collate)"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        case("padding", "DDP135", data=PADDING.format("x"), loader=COLLATING),
        case("blending", "DDP153", data=PADDING.format("x + x.roll(1, 0)"), loader=COLLATING),
        case("assigned-later", "DDP153", data=PADDING.format("x"), before="loader.collate_fn = collate"),
    ],
)
def test_a_collate_function_gets_one_part(parts, expected):
    assert migrate(two_branches(**parts)).codes & {"DDP135", "DDP153"} == set(expected)


@pytest.mark.parametrize("joint", [" and ", ":\n    if "])
@pytest.mark.parametrize(("figure", "is_a_part"), [("loss.item()", True), ("time.time()", False)])
def test_a_checkpoint_that_rank_0_picks_by_its_own_loss(joint, figure, is_a_part):
    step = f"opt.step()\nif args.local_rank in (-1, 0){joint}{figure} < 1:\n        torch.save(net, 'best.pt')"
    left = {each.code for each in migrate(two_branches(step=step)).findings if not each.fixed}
    assert ("DDP130" in left) == is_a_part


@pytest.mark.parametrize(("figure", "is_a_part"), [("loss.item()", True), ("epoch", False)])
def test_a_figure_that_rank_0_saves_alone(figure, is_a_part):
    save = f"if args.local_rank in (-1, 0):\n    torch.save([net.state_dict(), {figure}], 'last.pt')"
    assert ("DDP136" in migrate(two_branches(save=save)).codes) == is_a_part


def test_a_models_own_loss_is_not_gathered_where_the_branch_skips_its_mean():
    net = (
        "class Both(nn.Linear):\n    def forward(self, x):\n        o = super().forward(x)\n        return o.mean(), o"
    )
    parts = {
        "net": f"{net}\nnet = Both(6, 3)",
        "new_epoch": "scores = []",
        "loss": "loss, o = model(x)\nif gpus > 1:\n    loss = loss.mean()\nscores += o[:, 0].tolist()",
        "report": "opt.param_groups[0]['lr'] = np.std(scores)",
    }
    assert "\n        o = gather_" in migrate(two_branches(**parts)).code()


def test_the_rank_may_name_a_folder_for_downloads():
    built = "import zoo\nnet = zoo.Model.from_pretrained('base', cache_dir='cache_{}'.format(args.local_rank))"
    assert migrate(two_branches(net=built)).status == "migrated"
