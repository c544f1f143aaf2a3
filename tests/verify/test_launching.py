"""How scripts start, use devices and write files."""

import pytest

from tests.support import DEVICE
from tests.verify.scripts import JOIN, NEW, OLD, fill, programs, row

STAMPED = "folder = datetime.datetime.now().strftime('run-%H%M%S')\n{}\nos.makedirs(folder, exist_ok=True)"
SHARED = "box = [folder]; dist.broadcast_object_list(box, 0); folder, = box"
IN_FOLDER = "if R == 0: torch.save(model.state_dict(), folder + '/model.pt')"
IDIOMS = """
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert os.popen('stty size').read().split()
    here = torch.device('cuda', torch.cuda.current_device())
    made = [
        torch.ones(2).to(R), torch.ones(2).type(torch.cuda.FloatTensor), torch.ones(2).type('torch.cuda.LongTensor'),
        torch.cuda.FloatTensor(2).zero_(), torch.ones(2).type_as(net[0].weight), net[0].weight.new(2).fill_(1),
        torch.as_tensor(X, device='cuda'), X.pin_memory().cuda().half(), copy.deepcopy(net)[0].bias,
        torch.rand(2, device='cuda', generator=torch.Generator(device='cuda').manual_seed(1)),
    ]
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(here):
        made.append(X.cuda(non_blocking=True)[torch.tensor([0])])
        made[-1].record_stream(torch.cuda.current_stream())
    import concurrent.futures
    made.append(concurrent.futures.ThreadPoolExecutor(1).submit(lambda: X.to(here)).result())
    assert all(each.is_cuda and each.device == here and not each.cpu().is_cuda for each in made) and not X.is_cuda
    torch.cuda.synchronize(); torch.cuda.empty_cache(); torch.cuda.get_device_name(0)
"""
LEGACY = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument('--local_rank', type=int, default=-1)
R, W = parser.parse_args().local_rank, 1
if R >= 0:
    torch.cuda.set_device(R)
    dist.init_process_group('nccl')
    W = dist.get_world_size()
"""
OPTIONAL = {
    "start": LEGACY,
    "loader": "loader = DataLoader(train_set, 6, sampler=DistributedSampler(train_set) if W > 1 else None)",
    "wrap": "model = DDP(net, device_ids=[R]) if W > 1 else net",
}


def in_thread(around):
    before = f"""
        from concurrent.futures import ThreadPoolExecutor
        stream = torch.cuda.Stream()
        def move(x):
            with {around}:
                return x.cpu().cuda()
    """
    return {"before": before, "loss": "loss = F.cross_entropy(model(ThreadPoolExecutor().submit(move, x).result()), y)"}


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        row("CUDA idioms", before=IDIOMS),
        row(
            "a GPU chosen through the environment",
            new={
                "start": JOIN.replace(
                    'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
                    'os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]',
                ),
                "wrap": "model = DDP(net, device_ids=[0])",
            },
        ),
        row(
            "the visible GPUs are chosen after CUDA has started",
            "late-choice",
            data="os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'",
        ),
        row("a thread moves the batch", "wrong-gpu", **in_thread("torch.no_grad()")),
        row("the thread takes its rank's GPU", **in_thread("torch.cuda.device(R)")),
        row("the thread uses a stream of its rank's", **in_thread("torch.cuda.stream(stream)")),
        row("DataParallel left on another module", "wrong-gpu", before="nn.DataParallel(copy.deepcopy(net))(X)"),
        row("targets left on the CPU", "mixed-devices", new={"loss": "loss = F.cross_entropy(model(x), y.cpu())"}),
        row(
            "a run folder named on rank 0",
            save=IN_FOLDER,
            old={"before": STAMPED.format("")},
            new={"before": STAMPED.format(SHARED)},
        ),
        row("a run folder named on each rank", "own-folder", save=IN_FOLDER, before=STAMPED.format("")),
        row("a log for each rank, or none", before="print(1, file=open(f'log{R}' if W > 1 else os.devnull, 'w'))"),
        row(
            "a run folder with a random name",
            save=IN_FOLDER,
            before="import uuid; folder = uuid.uuid4().hex\nif R == 0: os.mkdir(folder)",
        ),
        row(
            "a list of GPU scalars reduced on the CPU",
            "crash",
            new={"after": "dist.all_reduce(torch.tensor([val, val]))"},
        ),
        row("a sparse embedding under NCCL", "crash", net="net[2].table = nn.Embedding(2, 2, sparse=True)"),
        row("a pickled wrapper", "pickled-wrapper", save="if R == 0: torch.save(model, 'model.pt')"),
        row(
            "a wrapper pickled inside an object",
            "pickled-wrapper",
            save="if R == 0: torch.save(__import__('types').SimpleNamespace(net=model), 'model.pt')",
        ),
        row("a log no longer written", "files", old={"after": "print('done', file=open('log', 'w'))"}),
        row(
            "a checkpoint moved into place",
            new={"save": "if R == 0: torch.save(model.state_dict(), 'draft'); os.replace('draft', 'model.pt')"},
        ),
        row("a call that the pretend GPUs lack", "unsupported", 3, new={"before": "torch._C._cuda_getDeviceName()"}),
        row("a checkpoint no longer saved", "checkpoint-missing", new={"save": ""}),
        row("an optional DDP branch", old={**NEW, **OPTIONAL}, new={**OPTIONAL, "start": JOIN}),
        row("a rank read from a flag that torchrun does not pass", "no-group", new=OPTIONAL),
        row("OLD raises", "old-fails", exit_code=3, after="raise ValueError('broken')"),
        row("set_device without an index", "crash", new={"before": "torch.cuda.set_device('cuda')"}),
        row("NEW does not parse", "crash", new={"after": "def"}),
        row("a rank dies", "crash", new={"before": "if R: os.kill(os.getpid(), 9)"}),
        row(
            "OLD names more GPUs than there are ranks",
            "world-size",
            exit_code=3,
            old={"wrap": "model = nn.DataParallel(net, [0, 1, 2])"},
        ),
    ],
)
def test_verdict(trees, sources, wanted):
    trees.write(*sources).expect(*wanted)


def test_a_hang_names_the_line_of_each_rank(trees):
    old, new = programs(new={"before": "if R == 0: dist.barrier()"})
    message = trees.write(old, new).expect(1, "hang").findings[0].message
    lines = [number for number, line in enumerate(new.splitlines(), 1) if "barrier" in line or "model(x), y" in line]
    assert f"rank 0 is at train.py:{lines[0]}" in message
    assert f"rank 1 is at train.py:{lines[1]}" in message


AFTER_A_SPAWN = 3 if DEVICE == "cuda" else 0  # CUDA does not survive a fork


def write_spawning(trees, side, before):
    start = (
        "torch.cuda.set_device(R); W = 2; dist.init_process_group('nccl', 'tcp://127.0.0.1:1', rank=R, world_size=W)"
    )
    spawning = f"""
import os, time, torch
def main(rank):
    exec(compile(open('worker.py').read(), __file__, 'exec'), {{'R': rank}})
if __name__ == '__main__':
    {before}
    torch.multiprocessing.spawn(main, nprocs=torch.cuda.device_count())
# {start}
"""
    trees.write(*((spawning, fill(NEW)) if side == "old" else (fill(OLD), spawning)))
    (getattr(trees, side) / "worker.py").write_text(fill({**NEW, "start": start}))


@pytest.mark.parametrize("side", ["old", "new"])
def test_a_script_that_spawns_its_ranks(trees, side):
    write_spawning(trees, side, "pass")
    verdict = trees.expect(AFTER_A_SPAWN)
    assert AFTER_A_SPAWN or f"{side.upper()} {'ran ' * (side == 'old')}as 2 processes" in verdict.ran


def test_what_comes_before_a_spawn_races_with_nothing(trees):
    write_spawning(trees, "new", "os.mkdir('run'); time.sleep(0.5)")
    trees.expect(AFTER_A_SPAWN)


def test_a_race_under_torchrun_counts_in_a_script_that_spawns_only_without_it(trees):
    under_torchrun = "int(os.environ.get('WORLD_SIZE', 1)) > 1 and exit(main(int(os.environ['RANK'])))"
    write_spawning(trees, "new", f"os.mkdir('run'); {under_torchrun}")
    assert "FileExistsError" in trees.expect(1, "crash").findings[0].message


def test_each_script_starts_from_the_top_of_its_tree(trees):
    trees.write(*programs(before="open('config.txt').read()"), name="tools/train.py").write("", "", name="config.txt")
    trees.expect(0, entry="tools/train.py")


def test_an_entry_script_with_relative_imports(trees):
    trees.write(*programs(before="from . import extra"), name="app/__main__.py").write("", "", name="app/extra.py")
    trees.expect(0, entry="app/__main__.py")
