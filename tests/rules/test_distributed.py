"""Programs that already use DDP. Each row changes a correct script in one way."""

import pytest

from tests.rules.support import case, script
from tests.support import CASES, assert_sound, migrate

IMPORTS = """\
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, Subset, random_split
"""
LOCAL = "local = int(os.environ['LOCAL_RANK'])\n"
JOIN = "dist.init_process_group('nccl')\n"
SELECT = f"{LOCAL}torch.cuda.set_device(local)\n"
WRAP = "model = DDP(net, device_ids=[local])"
SAMPLED = "sampler = DistributedSampler(data)\nloader = DataLoader(data, batch_size=8, sampler=sampler)"
PLAIN = "loader = DataLoader(data, batch_size=8, shuffle=True)"
BATCHNORM = f"net = nn.Sequential(Net(), nn.BatchNorm1d(4)).cuda()\n{WRAP}"
SPARE = "class Spare(Net):\n    def __init__(self):\n        super().__init__()\n        self.extra = nn.Linear(4, 4)\n"
OPTIONS = "parser = argparse.ArgumentParser()\nargs = parser.parse_args()\n"
STEP = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
HEAD = {
    "optimizer": "head = nn.Linear(4, 4).cuda()\n"
    "opt = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=1)",
    "forward": "out = head(model(x))",
}
COUNTED = {"setup": "total = 0", "update": f"{STEP}total += loss.item() * len(x)"}
EVALUATE = """\
held, hits = TensorDataset(torch.ones(9, 4)), 0
with torch.no_grad():
    for (x,) in DataLoader(held, sampler=DistributedSampler(held)):
        hits += model(x.cuda()).sum()
"""
HELD = "DataLoader(held, sampler=DistributedSampler(held))"
BAR = "walk = enumerate(batches) if dist.get_rank() else enumerate(tqdm.tqdm(batches))"
WITH_RANK = SAMPLED.replace("(data)", "(data, rank=dist.get_rank())")
HOLDER = """\
class Holder(torch.utils.data.Dataset):
    def __init__(self, parts):
        self.parts = parts
    def __getitem__(self, at):
        return self.parts[at]
"""
PREVIEW = "if dist.get_rank() == 0:\n    with torch.no_grad():\n        print(model({}))"
PLATEAU = "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt)"
ENDLESS = "def batches():\n    while True:\n        yield from loader"


def distributed(start=SELECT + JOIN, epoch="sampler.set_epoch(epoch)", **slots):
    slots = {"loader": SAMPLED, "model": f"net = Net().cuda()\n{WRAP}", **slots}
    text = script(**{**slots, "top": IMPORTS + start + slots.get("top", "")})
    loop = "for epoch in range(3):\n"
    return text.replace(loop, loop + "".join(f"    {line}\n" for line in epoch.splitlines()))


def spawned(body):
    """One process with rank 0, or several that `spawn` starts."""
    lines = "".join(f"    {line}\n" for line in distributed(start=f"if many:\n    {JOIN}", **body).splitlines())
    launch = "if len(sys.argv) > 1:\n    torch.multiprocessing.spawn(work, args=(True,))\nelse:\n    work(0, False)\n"
    return f"import sys, torch\ndef work(local, many):\n    torch.cuda.set_device(local)\n{lines}{launch}"


def assert_warnings(slots, expected):
    outcome = migrate(distributed(**slots))
    assert {each.code for each in outcome.findings if each.severity != "note"} == set(expected)


def assert_quiet(source):
    outcome = migrate(source)
    assert [each for each in outcome.findings if each.severity != "note"] == []
    assert outcome.after == outcome.before


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("correct"),
        case(
            "rank-0-schedules-and-tells",
            setup=PLATEAU,
            after_epoch="if dist.get_rank() == 0:\n    plateau.step(1)\nrate = [opt.param_groups[0]['lr']]\n"
            "dist.broadcast_object_list(rate)\nopt.param_groups[0]['lr'] = rate[0]",
        ),
        case(
            "collective-in-training-alone",
            top="class Net(Net):\n    def forward(self, x):\n        if self.training:\n            dist.barrier()\n"
            "        return self.head(self.body(x))",
            after_epoch="if dist.get_rank() == 0:\n    with torch.no_grad():\n        print(net.eval()(x))\n"
            "    net.train()",
        ),
        case(
            "rank-0-is-the-first-to-read-an-option",
            top=OPTIONS,
            epoch="sampler.set_epoch(epoch)\nif dist.get_rank() == 0:\n    print(args.weight)",
            loss="loss = args.weight * F.cross_entropy(out, y)",
        ),
        case(
            "rank-0-has-the-progress-bar",
            top="import tqdm",
            after_epoch=EVALUATE.replace("with torch", f"batches = {HELD}\n{BAR}\nwith torch").replace(
                f"(x,) in {HELD}", "_, (x,) in walk"
            )
            + "dist.all_reduce(hits)",
        ),
        case("sampler-with-a-rank-counts-on", loader=WITH_RANK, epoch="sampler.set_epoch(sampler.epoch + 1)"),
        case(
            "either-wrapper",
            after_epoch="net = model.module if isinstance(model, nn.DataParallel) or isinstance(model, DDP) else model",
        ),
        case(
            "a-file-for-each-rank-inside-a-dataset",
            top=HOLDER,
            loader=f"data = Holder([Holder(torch.load(f'{{dist.get_rank()}}.pt', 'cpu'))])\n{PLAIN}",
            epoch="",
        ),
        case(
            "default-gpu-is-replaced",
            top=OPTIONS.replace("args =", "parser.add_argument('--device', default='cuda:0')\nargs =")
            + "args.device = f'cuda:{local}'",
            model=f"net = Net().to(args.device)\n{WRAP}",
        ),
        case(
            "another-file-of-one-folder",
            top=OPTIONS + "if dist.get_rank() == 0:\n    torch.save(args, os.path.join(args.folder, 'options.pkl'))",
            setup="net.load_state_dict(torch.load(os.path.join(args.folder, 'last.pth'), 'cpu'))",
        ),
        case("epoch-through-the-loader", epoch="loader.sampler.set_epoch(epoch)"),
        case("epoch-under-an-option", top=OPTIONS, epoch="if args.distributed:\n    sampler.set_epoch(epoch)"),
        case("epoch-if-it-has-one", epoch="if hasattr(sampler, 'set_epoch'):\n    sampler.set_epoch(epoch)"),
        case("epoch-assigned", epoch="sampler.epoch = epoch"),
        case("sampler-keeps-order", epoch="", loader=SAMPLED.replace("(data)", "(data, shuffle=False)")),
        case("new-seed-each-epoch", loader="", epoch=SAMPLED.replace("(data)", "(data, seed=epoch)")),
        case(
            "sampler-counts-for-itself",
            top="class Own(DistributedSampler):\n    def __iter__(self):\n        self.epoch += 1\n"
            "        return super().__iter__()",
            loader=SAMPLED.replace("DistributedSampler", "Own"),
            epoch="",
        ),
        case("sharded-by-hand", loader=f"data = Subset(data, range(dist.get_rank(), 32, 2))\n{PLAIN}", epoch=""),
        case("each-rank-draws-its-own", top="torch.manual_seed(dist.get_rank())", loader=PLAIN, epoch=""),
        case("unseen-sampler", loader="import lib\nloader = DataLoader(data, sampler=lib.Sampler(data))", epoch=""),
        case("seeded-split", loader=f"torch.manual_seed(1)\ndata, _ = random_split(data, [24, 8])\n{SAMPLED}"),
        case("rank-modulo-gpus", start=f"{JOIN}local = dist.get_rank() % 8\ntorch.cuda.set_device(local)\n"),
        case(
            "one-visible-gpu",
            start=f"os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']\n{JOIN}",
            model="model = DDP(Net().cuda(), device_ids=[0])",
        ),
        case("moved-before-and-after", model=f"net = Net().cuda()\n{WRAP}.cuda()"),
        case("spare-layer-frozen", top=SPARE, model=f"net = Spare().cuda()\nnet.extra.requires_grad_(False)\n{WRAP}"),
        case(
            "partly-frozen",
            model="net = Net().cuda()\nfor name, p in net.named_parameters():\n    if 'body' in name:\n"
            f"        p.requires_grad = False\n{WRAP}",
        ),
        case(
            "frozen-and-thawed-each-step",
            forward="model.requires_grad_(False)\nmodel.requires_grad_(True)\nout = model(x)",
        ),
        case(
            "head-averaged-by-hand",
            **HEAD,
            update="loss.backward()\nfor p in head.parameters():\n    dist.all_reduce(p.grad)\nopt.step()",
        ),
        case(
            "head-split-between-ranks",
            **{**HEAD, "optimizer": HEAD["optimizer"].replace("4, 4", "4, 8 // dist.get_world_size()")},
        ),
        case(
            "either-backward",
            top=OPTIONS,
            update="if args.a:\n    loss.backward()\nif not args.a:\n    loss.backward()\nopt.step()",
        ),
        case("forward-between-backwards", update="loss.backward()\nmodel(x).sum().backward()\nopt.step()"),
        case("rank-0-goes-first", setup="if local > 0:\n    dist.barrier()\nif local == 0:\n    dist.barrier()"),
        case("lone-forward-without-buffers", after_epoch=PREVIEW.format("x")),
        case(
            "lone-forward-without-broadcast",
            model=BATCHNORM.replace("[local]", "[local], broadcast_buffers=False"),
            after_epoch=PREVIEW.format("x"),
        ),
        case(
            "lone-forward-after-a-common-one",
            model=BATCHNORM,
            after_epoch=f"with torch.no_grad():\n    model(x)\n{PREVIEW.format('x')}",
        ),
        case("stops-the-job-on-nan", update=f"if not torch.isfinite(loss):\n    sys.exit(1)\n{STEP}"),
        case("skips-short-batches", update=f"if out.size(0) < 8:\n    continue\n{STEP}"),
        case("total-over-own-samples", **COUNTED, after_epoch="print(total / len(sampler))"),
        case("total-times-ranks", **COUNTED, after_epoch="print(total / len(data) * dist.get_world_size())"),
        case("total-reduced-by-a-library", **COUNTED, after_epoch="import lib\nprint(lib.reduce(total) / len(data))"),
        case(
            "plateau-on-a-reduced-copy",
            setup=PLATEAU,
            after_epoch="mean = loss.detach().clone()\ndist.all_reduce(mean)\nplateau.step(mean.item())",
        ),
        case("evaluation-reduced", end=f"{EVALUATE}dist.all_reduce(hits)\nprint(hits)"),
        case("rank-from-an-option", top=OPTIONS, end="if args.rank == 0:\n    torch.save(net.state_dict(), 'a.pt')"),
        case("a-file-for-each-sample", update=f"{STEP}np.save(str(y[0]), x)"),
        case(
            "checkpoint-beside-a-log",
            top=OPTIONS,
            setup="if local == 0:\n    log = open(args.folder / 'log.txt', 'a')\n"
            "state = torch.load(args.folder / 'start.pt', map_location='cpu')",
        ),
        case("writes-to-nowhere", end="sink = open(os.devnull, 'w')"),
    ],
)
def test_left_alone(slots, expected):
    assert_quiet(distributed(**slots))


def test_the_arm_beside_spawn_is_one_process():
    assert_quiet(spawned({"end": "if local == 0:\n    torch.save(net.state_dict(), 'a.pt')"}))


def test_start_processes_gives_the_rank_as_spawn_does():
    source = spawned({"end": "if local == 0:\n    torch.save(net.state_dict(), 'a.pt')"})
    started = source.replace("multiprocessing.spawn", "multiprocessing.start_processes")
    guarded = migrate(started.replace("    work(0, False)", "    pass")).findings
    assert guarded == migrate(source.replace("    work(0, False)", "    pass")).findings


def test_the_arm_under_spawn_is_checked():
    assert {"DDP170", "DDP301"} <= migrate(spawned({"epoch": "", "end": "torch.save(net.state_dict(), 'a.pt')"})).codes


@pytest.mark.parametrize("name", [name for name, folder in CASES.items() if (folder / "reference").is_dir()])
def test_careful_migrations_are_left_alone(name):
    folder = CASES[name] / "reference"
    assert_quiet({path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.py")})


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("no-epoch", "    sampler.set_epoch(epoch)\n    for x, y in loader", epoch=""),
        case("constant-epoch", "sampler.set_epoch(epoch)", "!set_epoch(0)", epoch="sampler.set_epoch(0)"),
        case("epoch-once", "    sampler.set_epoch(epoch)", epoch="", setup="sampler.set_epoch(0)"),
        case(
            "epoch-on-another-sampler",
            "sampler.set_epoch(epoch)",
            "!).set_epoch",
            epoch="DistributedSampler(data).set_epoch(epoch)",
        ),
        case(
            "sampler-in-a-batch-sampler",
            "loader.batch_sampler.sampler.set_epoch(epoch)",
            loader="loader = DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 8, True))",
            epoch="",
        ),
        case(
            "sampler-only-under-torchrun",
            "if isinstance(loader.sampler, DistributedSampler):\n        loader.sampler.set_epoch(epoch)",
            loader=SAMPLED.replace(
                "DistributedSampler(data)", "RandomSampler(data) if local == -1 else DistributedSampler(data)"
            ),
            epoch="",
        ),
        case("no-counter", "sampler.set_epoch(sampler.epoch + 1)", setup=ENDLESS, walk="batches()", epoch=""),
        case(
            "global-rank-that-also-guards",
            "set_device(get_local_rank())",
            "device_ids=[get_local_rank()]",
            "device(f'cuda:{get_local_rank()}')",
            "local = dist.get_rank()",
            start=f"{JOIN}local = dist.get_rank()\ntorch.cuda.set_device(local)\n",
            top="gpu = torch.device(f'cuda:{local}')",
        ),
        case("no-set-device", "set_device(local)\ndist.init_process_group", start=LOCAL + JOIN),
        case(
            "gpu-0-and-no-set-device",
            "set_device(local)",
            "!cuda(0)",
            start=LOCAL + JOIN,
            model=f"net = Net().cuda(0)\n{WRAP}",
        ),
        case("moved-in-a-chain", "DDP(net.cuda(), device_ids=[local])\n", model=f"net = Net()\n{WRAP}.cuda()"),
        case("moved-next", "DDP(net.to(local), ", "!model.to(", model=f"net = Net()\n{WRAP}\nmodel.to(local)"),
        case(
            "all-gpus",
            "[torch.cuda.current_device()]",
            model="model = DDP(Net().cuda(), list(range(torch.cuda.device_count())))",
        ),
        case("spare-layer", "find_unused_parameters=True", top=SPARE, model=f"net = Spare().cuda()\n{WRAP}"),
        case("lone-forward", "print(model.module(x))", model=BATCHNORM, after_epoch=PREVIEW.format("x")),
        case(
            "lone-forward-of-a-skipped-wrap",
            "getattr(model, 'module', model)(x)",
            model=BATCHNORM.replace(WRAP, "model = net\nif dist.get_world_size() > 1:\n    model = DDP(model)"),
            after_epoch=PREVIEW.format("x"),
        ),
        case(
            "unseeded-split", "manual_seed(shared_seed())", loader=f"data, _ = random_split(data, [24, 8])\n{SAMPLED}"
        ),
    ],
)
def test_repaired(slots, expected):
    outcome = migrate(distributed(**slots))
    assert_sound(outcome)
    assert_quiet(outcome.after)
    code = outcome.code()
    assert [each for each in expected if (each.removeprefix("!") in code) == each.startswith("!")] == [], code


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("epoch-on-rank-0", "DDP301", epoch="if local == 0:\n    sampler.set_epoch(epoch)"),
        case("random-sampler", "DDP302", loader="loader = DataLoader(data, sampler=RandomSampler(data))", epoch=""),
        case(
            "split-by-a-rank's-seed",
            "DDP304",
            loader=f"np.random.seed(local)\ndata = Subset(data, np.random.permutation(32)[:24])\n{SAMPLED}",
        ),
        case("set-device-too-late", "DDP311", start=LOCAL + JOIN, setup="torch.cuda.set_device(local)"),
        case("trains-the-inner-model", "DDP322", forward="out = net(x)"),
        case("head-outside", "DDP323", **HEAD),
        case(
            "two-forwards-then-two-backwards",
            "DDP324",
            update="other = model(x + 1).sum()\nloss.backward()\nother.backward()\nopt.step()",
        ),
        case("frozen-after-the-wrap", "DDP325", setup="for p in net.body.parameters():\n    p.requires_grad = False"),
        case("always-no-sync", "DDP327", forward="with model.no_sync():\n    out = model(x)"),
        case("barrier-on-rank-0", "DDP330", after_epoch="if epoch % 2 and local == 0:\n    dist.barrier()"),
        case(
            "lone-forward-whose-inputs-the-wrapper-moves",
            "DDP331",
            model=BATCHNORM,
            after_epoch=PREVIEW.format("torch.ones(2, 4)"),
        ),
        case("skips-a-bad-loss", "DDP332", update=f"if torch.isnan(loss):\n    continue\n{STEP}"),
        case("plateau", "DDP332", setup=PLATEAU, after_epoch="plateau.step(loss.item())"),
        case(
            "patience",
            "DDP332",
            setup="waited = 0",
            after_epoch="waited = 0 if loss.item() < 1 else waited + 1\nif waited > 2:\n    break",
        ),
        case("total-over-all-samples", "DDP333", **COUNTED, after_epoch="print(total / len(loader.dataset))"),
        case("evaluation-of-one-shard", "DDP334", end=f"{EVALUATE}print(hits)"),
        case("evaluation-without-the-wrapper", "DDP334", end=f"{EVALUATE.replace('model', 'net')}print(hits)"),
        case("rank-0-stops", "DDP332", after_epoch="if dist.get_rank() == 0 and epoch:\n    break"),
        case(
            "rank-0-counts-and-all-look",
            "DDP332",
            setup="waited = 0",
            after_epoch="if dist.get_rank() == 0:\n    waited += 1\nif waited > 1:\n    break",
        ),
        case("rank-0-stays-evaluating", "DDP332", after_epoch="if dist.get_rank() == 0:\n    net.eval()"),
        case("rank-0-schedules", "DDP332", setup=PLATEAU, after_epoch="if dist.get_rank() == 0:\n    plateau.step(1)"),
    ],
)
def test_left_to_a_person(slots, expected):
    outcome = migrate(distributed(**slots))
    assert {each.code for each in outcome.findings if each.severity != "note"} == set(expected)
    assert outcome.after == outcome.before


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ("F.cross_entropy(out, y)", ""),
        ("F.cross_entropy(out, y, reduction='sum')", "is a sum"),
        ("(out[:, 0] * (y > 0)).sum() / (y > 0).sum()", "divides by a count"),
        ("(out @ out.t()).mean()", "compares samples"),
    ],
)
def test_a_loss_that_is_no_plain_mean_gets_a_note(loss, said):
    notes = [each.message for each in migrate(distributed(loss=f"loss = {loss}")).findings if each.code == "DDP343"]
    assert [said in note for note in notes] == [True] * bool(said)


def test_a_file_with_no_entry_point_is_told_its_steps_per_epoch():
    (note,) = migrate("""
        from torch.utils.data import DataLoader, DistributedSampler

        def train(model, data, size):
            sampler = DistributedSampler(data)
            loader = DataLoader(data, batch_size=size, drop_last=True, sampler=sampler)
            for epoch in range(3):
                sampler.set_epoch(epoch)
                for batch in loader:
                    model.update(batch)
        """).findings
    assert note.code == "DDP340"
    assert "len(dataset) / N / size steps, rounded down" in note.message


def test_a_switch_that_a_branch_assigns_turns_off_the_wrap_with_the_group():
    outcome = migrate(
        script(
            top=f"{IMPORTS}{OPTIONS}args.distributed = args.nodes > 1\nif args.distributed:\n    {JOIN}",
            model="if args.debug:\n    args.distributed = False\n"
            "if args.distributed:\n    model = DDP(Net().cuda())\nelse:\n    model = nn.DataParallel(Net().cuda())",
        )
    )
    assert {"DDP110", "DDP193"} <= outcome.codes


@pytest.mark.parametrize(("second", "is_found"), [("self.b(x)", True), ("self.b(x) if args.b else x", False)])
def test_a_checkpoint_is_seen_in_a_block_that_was_not_followed_again(second, is_found):
    blocks = f"""{OPTIONS}
class Block(Net):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.body, x)
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = Block()
        self.b = Block()
    def forward(self, x):
        x = self.a(x) if args.a else x
        return {second}
"""
    model = "model = DDP(Stack().cuda(), device_ids=[local], find_unused_parameters=True)"
    assert ("DDP326" in migrate(distributed(top=blocks, model=model)).codes) == is_found


def test_an_instance_of_a_class_with_no_constructor_after_a_sharded_evaluation():
    source = distributed(top="class Report: pass", end=f"{EVALUATE}print(hits, Report())")
    assert "DDP334" in migrate(source).codes


def test_a_data_parallel_for_one_gpu_is_no_reason_to_migrate():
    source = distributed(start=f"many = torch.cuda.device_count() > 1\nif many:\n    {JOIN}" + SELECT)
    assert_quiet(source + "if not many:\n    net = torch.nn.DataParallel(net)\n")


@pytest.mark.parametrize(("part", "is_reported"), [("MPI.COMM_WORLD.Get_rank()", False), ("0", True)])
def test_data_that_is_split_by_the_rank_of_mpi(part, is_reported):
    loader = f"from mpi4py import MPI\nloader = DataLoader(torch.ones(32, 2)[{part}::2], 8)"
    assert ("DDP302" in migrate(distributed(loader=loader, epoch="")).codes) == is_reported


def test_many_tests_of_one_long_computation_are_searched_once(monkeypatch):
    monkeypatch.setattr("codemods.index.limits.MAX_SEARCHED", 30_000)
    chain = "size = int(sys.argv[1])\n" + "size = size + 1\n" * 500
    writes = "".join(f"if size > {at}:\n    np.save('{at}.npy', 1)\n" for at in range(100))
    outcome = migrate(distributed(setup=chain + writes))
    assert ("DDP170" in outcome.codes, outcome.blockers) == (True, set())


def test_rank_zero_looks_at_the_disk_for_all_before_it_prepares_it():
    outcome = migrate(distributed(top="if not os.path.isdir('data'):\n    os.system('unzip data.zip')"))
    assert "if not from_rank_zero(os.path.isdir('data')):\n    if is_main_process():" in outcome.code()
    assert_sound(outcome)


def test_every_rank_may_move_a_draft_of_its_own_into_place():
    caching = "import uuid\ndraft = f'tmp_{uuid.uuid4().hex}'\ntorch.save(1, draft)\nos.replace(draft, 'cache.pt')"
    assert_quiet(distributed(top=caching))


@pytest.mark.parametrize("done", ["return", "if open(path).read():\n            return"])
def test_the_ranks_agree_on_a_look_that_leads_to_a_barrier(done):
    fetching = (
        f"def fetch(path):\n    if os.path.exists(path):\n        {done}\n"
        "    with open(path, 'w') as file:\n        file.write('1')\n    print(open(path).read())\nfetch('rows.txt')"
    )
    outcome = migrate(distributed(setup=fetching))
    assert "if from_rank_zero(os.path.exists(path)):" in outcome.code()
    assert_sound(outcome)


def test_the_length_of_a_shard_does_not_tell_the_ranks_apart():
    save = "if epoch == len(loader) - 1:\n    torch.save(net.state_dict(), 'm.pt')"
    assert "DDP170" in migrate(distributed(loader=WITH_RANK, after_epoch=save)).codes


@pytest.mark.parametrize(
    ("on", "off", "is_reported"),
    [
        ("args.many", "not args.many", False),
        ("args.many == True", "not args.many", False),
        ("args.many", "args.many is False", False),
        ("args.launcher != 'none'", "args.launcher == 'none'", False),
        ("args.gpus > 1", "args.gpus <= 1", False),
        ("args.launcher != 'none'", "args.launcher == 'slurm'", True),
        ("args.many == True", "args.many", True),
    ],
)
def test_a_write_where_there_is_no_group(on, off, is_reported):
    start = f"{OPTIONS}{SELECT}if {on}:\n    {JOIN}"
    source = distributed(start=start, after_epoch=f"if {off}:\n    torch.save(net.state_dict(), 'm.pt')")
    assert ("DDP170" in migrate(source).codes) == is_reported
