"""What rank 0 alone does must leave the other ranks as it leaves rank 0."""

import textwrap

import pytest

from codemods import Options, plan_migration
from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

SAVE, LOAD = "torch.save(model.state_dict(), {})", "model.load_state_dict(torch.load({}))"
DECAY = "def decay():\n    for group in opt.param_groups:\n        group['lr'] /= 2"
BOARD = "from torch.utils.tensorboard import SummaryWriter\n"
WAIT = "wait_for_main_process()\n"
REDIRECTED, SCRATCH = "with open(path_on_main('log'), 'a')", "open(scratch_off_main('log'), "
KEEP_LAST = (
    SAVE.format("f'{epoch}.pt'") + "\nkept.append(f'{epoch}.pt')\nwhile len(kept) > 1:\n    os.remove(kept.pop(0))"
)
SYNCED_LOG = """\
class Tee:
    def __init__(self):
        self.file = open('log', 'w')
    def flush(self):
        os.fsync(self.file.fileno())
"""


def logging(name, inside, after="", expected=REDIRECTED, **slots):
    return case(name, expected, after_epoch=f"with open('log', 'a') as f:\n    {inside}\n{after}", **slots)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        logging("nothing-else", "f.write(str(epoch))", expected="if is_main_process():"),
        logging("same-name-again", "f.write('')", "with open('b') as f:\n    f.read()", "if is_main_process():"),
        logging("list", "rows.append(f.write(''))", setup="rows = []"),
        logging("dict", "f.write(rows.pop('a'))", setup="rows = {'a': ''}"),
        logging("scheduler", "decay.step()", setup="decay = torch.optim.lr_scheduler.StepLR(opt, 1)"),
        logging("mode", "print(model.eval(), file=f)"),
        logging("function-that-assigns", "print(decay(), file=f)", top=DECAY),
        logging("global", "print(count(), file=f)", top="n = 0\ndef count():\n    global n\n    n += 1"),
        logging("draw", "print(torch.rand(1), file=f)"),
        logging("exit", "sys.exit(f.write(''))"),
        logging("loop-variable", "for k in range(3):\n        f.write('')", "print(k)"),
        logging("file-variable", "f.write('')", "f.close()"),
        case("oldest-checkpoint", "main_only(os.remove)(kept.pop(0))", setup="kept = []", after_epoch=KEEP_LAST),
        case("counter", "main_only(torch.save)", setup="names = iter(sys.argv)", end=SAVE.format("next(names)")),
        case("result", "from_rank_zero(main_only(shutil.copy)('a', 'b'))", end="print(shutil.copy('a', 'b'))"),
    ],
)
def test_a_statement_is_skipped_only_if_it_leaves_nothing_but_its_file(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("synchronised", SCRATCH, top=SYNCED_LOG, setup="sys.stdout = Tee()"),
        case("new", SCRATCH, setup="log = open('log', 'x')"),
        case("read-back", SCRATCH, setup="log = open('log', 'w+')"),
        case("named", SCRATCH, setup="log = open('log', 'w')", end="print(log.name)"),
        case("updated", "if is_main_process():", end="with open('log', 'r+') as f:\n    old = f.read()"),
        case(
            "rotated",
            "Handler(scratch_off_main(",
            top="import logging.handlers",
            setup="log = logging.handlers.RotatingFileHandler('log')",
        ),
        case("descriptor", "os.open(path_on_main('log'), ", setup="log = os.open('log', os.O_WRONLY | os.O_CREAT)"),
        case("descriptor-that-reads", "!DDP170", setup="log = os.open('log', os.O_RDONLY)"),
        case("size", "wait_for_main_process()\nprint(", end=SAVE.format("'a'") + "\nprint(os.path.getsize('a'))"),
        case("moved", "DDP170", top="import pathlib", end="pathlib.Path('a.tmp').replace('a.pt')"),
        case("text-replaced", "!DDP170", end="print(sys.argv[0].replace('a', 'b'))"),
        case(
            "converted",
            "!DDP172",
            end="for name in sys.argv:\n    np.save(name.replace('.txt', '.npy'), np.loadtxt(name))",
        ),
        case(
            "temporary",
            "!DDP170",
            "!DDP172",
            top="import tempfile",
            end=f"path = tempfile.mkdtemp() + '/a.pt'\n{SAVE.format('path')}\n{LOAD.format('path')}",
        ),
        case(
            "run-folder", "from_rank_zero(tempfile.mkdtemp(", top="import tempfile", setup="tempfile.mkdtemp(dir='.')"
        ),
        case("token", "from_rank_zero(secrets.", top="import secrets", setup="os.makedirs(secrets.token_hex())"),
        case(
            "numbered-folder",
            "len(from_rank_zero(list(runs.glob('*'))))",
            top="import pathlib",
            setup="runs = pathlib.Path('runs')\n(runs / str(len(list(runs.glob('*'))))).mkdir()",
        ),
        case(
            "first-free-folder",
            "DDP171",
            setup="for k in range(99):\n    try:\n        os.mkdir(str(k))\n        break\n"
            "    except OSError:\n        pass",
        ),
        case(
            "clock-in-a-new-folder", "main_only(os.makedirs)(str(from_rank_zero(", setup="os.makedirs(str(time.time()))"
        ),
        case(
            "download-into-a-folder-that-all-make",
            "DDP174",
            "!main_process_first",
            top="import torchvision\ndef folder():\n    os.makedirs('data')",
            setup="torchvision.datasets.MNIST(folder(), download=True)",
        ),
        case("stop-file", "decided_by_rank_zero(os.path.exists(", after_epoch="if os.path.exists('stop'):\n    break"),
        case("barrier-under-a-test", "mean_over_ranks(", after_epoch="if loss.item() < 1:\n    shutil.rmtree('old')"),
    ],
)
def test_files(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "folder",
            "board.log_dir = from_rank_zero(board.log_dir)",
            top=BOARD,
            setup="board = SummaryWriter()\nos.makedirs(board.log_dir + '/images', exist_ok=True)",
        ),
        case(
            "asked",
            "from_rank_zero(board.get_logdir())",
            top=BOARD,
            setup="board = SummaryWriter()\nboard.get_logdir()",
        ),
        case(
            "subclass",
            "super().__init__(scratch_off_main(folder))",
            top=BOARD
            + "class Board(SummaryWriter):\n    def __init__(self, folder):\n        super().__init__(folder)",
            setup="board = Board('run')",
        ),
        case(
            "no-name-to-tell", "DDP170", "!Silent", top=BOARD, end="with SummaryWriter() as board:\n    board.log_dir"
        ),
        case(
            "arguments-that-meet",
            "(SummaryWriter if is_main_process() else Silent())(folder())",
            top=BOARD + "def folder():\n    os.makedirs('run')",
            setup="board = SummaryWriter(folder())",
        ),
        case(
            "bar-that-counts", "!disable", "os.devnull", top="from tqdm import tqdm", setup="bar = tqdm()\nprint(bar.n)"
        ),
    ],
)
def test_loggers(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("other-spelling", WAIT + "torch.load(", end="torch.save(1, './a.pt')\ntorch.load('a.pt')"),
        case("suffix-that-numpy-adds", WAIT + "np.load(", end="np.save('means', 1)\nnp.load('means.npy')"),
        case("library", WAIT + "rouge.score(", top="import rouge", end="np.savetxt('a', [1])\nrouge.score('a')"),
        case("method", WAIT + "coco.loadRes(", top="coco = sys.coco()", end="np.savetxt('a', [1])\ncoco.loadRes('a')"),
        case("message", "!wait_for", end="np.savetxt('a', [1])\nlogging.info('a')"),
        case("command", WAIT + "score =", end="np.savetxt('hyp.txt', [1])\nscore = os.popen('bleu hyp.txt').read()"),
        case("assertion", WAIT + "assert ", end="np.savetxt('a', [1])\nassert os.path.exists('a')"),
        case(
            "asserted-new", "assert not from_rank_zero(", setup="assert not os.path.exists('run')\nos.makedirs('run')"
        ),
        case("done-before", "if from_rank_zero(", setup="if os.path.exists('log'):\n    exit()\nopen('log', 'w')"),
        case("mode", "'a' if from_rank_zero(", setup="open('log', 'a' if os.path.exists('log') else 'w')"),
        case(
            "cache-made-after-a-failed-read",
            "except OSError:\n    wait_for_main_process()\n",
            setup="try:\n    np.load('means.npy')\nexcept OSError:\n    np.save('means.npy', 1)",
        ),
    ],
)
def test_the_disk_looks_the_same_to_all(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("multiprocessing.Pool().map(job, range(9))", "if is_main_process():\n        np.save("),
        ("torch.multiprocessing.spawn(job)", "if is_main_process():\n    torch.multiprocessing.spawn(job)\n" + WAIT),
    ],
)
def test_workers_of_the_scripts_own_write_once_and_join_no_collective(start, expected):
    job = "import multiprocessing\ndef job(k):\n    np.save(f'{k}.npy', list(set(sys.argv)))"
    assert_rewritten({"top": job, "setup": start}, [expected, "!from_rank_zero"])
    (program,) = plan_migration({"train.py": script(top=job, setup=start).encode()}, Options()).programs
    assert program.launch.startswith("torchrun")


CACHED = """\
class Scans(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return self.prepared(f'{{index}}.npy')
    def prepared(self, path):
        {}
"""


@pytest.mark.parametrize(
    ("line", "is_reported"),
    [("np.save(path, 0)", True), ("open(path, 'wb').close()", True), ("return np.load(open(path, 'rb'))", False)],
)
def test_a_dataset_that_writes_as_it_loads_is_reported(line, is_reported):
    slots = {"top": CACHED.format(line), "loader": "loader = DataLoader(Scans(), batch_size=8)"}
    assert_rewritten(slots, ["DDP170" if is_reported else "!DDP170"])


@pytest.mark.parametrize("call", ["keep(path)", "super().prepared(path)", "Base.prepared(self, path)"])
def test_a_dataset_that_writes_through_other_code_is_reported(call):
    top = (
        "def keep(path):\n    np.save(path, 0)\nclass Base:\n    def prepared(self, path):\n        np.save(path, 0)\n"
    )
    top += CACHED.format(call).replace("Scans(", "Scans(Base, ")
    assert_rewritten({"top": top, "loader": "loader = DataLoader(Scans(), batch_size=8)"}, ["DDP170"])


def test_a_log_that_is_read_back_gets_no_empty_stand_in():
    inside = "f.write('')\n    f.seek(0)\n    count = len(f.read())"
    slots = {"after_epoch": f"with open('log', 'a+') as f:\n    {inside}\nopt.param_groups[0]['lr'] = 1 / count"}
    assert_rewritten(slots, ["DDP170", "with open('log', 'a+')", "!is_main_process():\n        with"])


@pytest.mark.parametrize(
    ("metric", "method", "warning"),
    [
        ("torchmetrics.Accuracy", "compute", "!DDP192"),
        ("torchmetrics.ConfusionMatrix", "compute", "DDP192"),
        ("torchmetrics.image.FrechetInceptionDistance", "compute", "DDP192"),
        ("ignite.metrics.ConfusionMatrix", "compute", "DDP192"),
        ("monai.metrics.DiceMetric", "aggregate", "!DDP192"),
    ],
)
def test_every_rank_computes_a_metric_that_asks_the_others(metric, method, warning):
    slots = {
        "top": f"import ignite, monai, torchmetrics\nmetric = {metric}()",
        "end": f"torch.save(metric.{method}(), 'a')",
    }
    assert_rewritten(slots, [f"main_only(torch.save)(metric.{method}()", warning])


def test_a_spawn_that_trains_nothing_is_no_switch_between_two_modes():
    job = "def job(k):\n    np.save(f'{k}.npy', k)"
    end = "if sys.argv[1:]:\n    torch.save(model.state_dict(), 'a.pt')\n    torch.multiprocessing.spawn(job)"
    guarded = ["is_main_process():\n        torch.save(", "        torch.multiprocessing.spawn(job)\n    " + WAIT]
    assert_rewritten({"top": job, "end": end}, guarded)


HANDLED = """\
import cluster, cv2, signal, threading
event, stopped = threading.Event(), False
def stop(*_):
    global stopped
    stopped = True
signal.signal(signal.SIGTERM, stop)
"""


@pytest.mark.parametrize(
    ("test", "may_differ"),
    [
        ("stopped", True),
        ("event.is_set()", True),
        ("cv2.waitKey(1) == 27", True),
        ("cluster.is_preempted()", True),
        ("os.path.getmtime('orders') > 5", True),
        ("cluster.is_last(epoch)", False),
    ],
)
def test_rank_zero_decides_on_what_comes_from_outside(test, may_differ):
    slots = {"top": HANDLED, "after_epoch": f"if {test}:\n    break"}
    assert_rewritten(slots, ["!" * (not may_differ) + f"decided_by_rank_zero({test})"])


def test_a_mode_that_spawns_ranks_does_not_keep_them_from_meeting_under_torchrun():
    top = "if many:\n    torch.distributed.init_process_group('nccl')\nrun = time.strftime('%S')\nos.makedirs(run)"
    end = "torch.save(model.state_dict(), 'last.pt')\nmodel.load_state_dict(torch.load('last.pt'))"
    imports, _, body = script(top=top, end=end).partition("class Net")
    work = textwrap.indent(f"class Net{body}", "    ")
    launch = "if len(sys.argv) > 1:\n    torch.multiprocessing.spawn(work, (True,))\nelse:\n    work(0, False)\n"
    code = migrate(f"{imports}def work(rank, many):\n{work}\n{launch}").code()
    assert "from_rank_zero(time.strftime('%S'))" in code
    assert "wait_for_main_process()\n    model.load_state_dict(" in code


@pytest.mark.parametrize(
    ("written", "read", "waits"),
    [
        ("'feats_%d' % epoch", "f'feats_{epoch}.npy'", True),
        ("f'feats_{epoch}.npy'", "'feats_{}.npy'.format(epoch)", True),
        ("Path('out') / f'feats_{epoch}'", "os.path.join('o' + 'ut', 'feats_0.npy')", True),
        ("f'feats_{epoch}'", "f'labels_{epoch}.npy'", False),
        ("'%d.npy' % epoch", "'labels.npy'", False),
    ],
)
def test_one_file_whose_name_is_put_together_in_two_ways(written, read, waits):
    after_epoch = f"np.save({written}, epoch)\nopt.param_groups[0]['lr'] = np.load({read})"
    slots = {"top": "from pathlib import Path", "after_epoch": after_epoch}
    assert_rewritten(slots, [WAIT if waits else f"!{WAIT}"])


@pytest.mark.parametrize(
    ("handler", "is_shared"),
    [
        ("if os.path.exists('runs/last.pt'):\n        exit()", True),
        ("if not args.resume:\n        raise", True),
        ("if error.errno != 17 or not os.path.isdir('runs'):\n        raise", False),
    ],
)
def test_all_ranks_or_none_enter_a_handler_that_judges_an_old_folder(handler, is_shared):
    made = f"try:\n    os.makedirs('runs')\nexcept OSError as error:\n    {handler}"
    top = f"args = argparse.ArgumentParser().parse_args()\n{made}\ntorch.save(1, 'runs/last.pt')"
    assert ("once_for_all(os.makedirs)" in migrate(script(top=top)).code()) == is_shared


SCRATCH = "with tempfile.TemporaryDirectory(dir='.') as own:\n    torch.save(epoch, own + '/a')\n    {}"


@pytest.mark.parametrize(
    ("after_epoch", "expected"),
    [
        ("print(epoch, file=log, flush=True)\nopen('a.log').read()", "wait_for_main_process()\n    open('a.log')"),
        ("log.write('a')\nlog.flush()\nopen('a.log').read()", "wait_for_main_process()\n    open('a.log')"),
        ("log.flush()\nopen('b.log').read()", "!wait_for_main_process"),
        ("os.symlink('a.pt', 'last')\nos.readlink('last')", "wait_for_main_process()\n    os.readlink"),
        (SCRATCH.format("torch.load(own + '/a')"), "!is_main_process()"),
        (SCRATCH.format("torch.load(own + '/a')\n    os.replace(own + '/a', 'a')"), "is_main_process()"),
    ],
)
def test_what_an_epoch_writes_and_reads_back(after_epoch, expected):
    assert_rewritten(
        {"top": "import tempfile", "setup": "log = open('a.log', 'w')", "after_epoch": after_epoch}, [expected]
    )
