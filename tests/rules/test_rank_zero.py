import pytest

from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

SAVE = "torch.save(model.state_dict(), 'last.pt')"
LOAD = "model.load_state_dict(torch.load('last.pt'))"
ON_MAIN = "if is_main_process():\n    "


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("reading", "!is_main_process", "!wait_for", top="settings = json.load(open('run.json'))"),
        case("folder-that-may-exist", "!DDP171", top="os.makedirs('out', exist_ok=True)"),
        case("clock-that-is-only-printed", "!from_rank_zero", after_epoch="print(time.time())"),
        case("read-of-another-file", "!wait_for", end=f"{SAVE}\nprint(open('notes.txt').read())"),
        case("save", ON_MAIN + SAVE, "!wait_for", end=SAVE),
        case("save-and-copy", f"{ON_MAIN}{SAVE}\n    shutil.copy(", end=f"{SAVE}\nshutil.copy('last.pt', 'best.pt')"),
        case("numpy", ON_MAIN + "np.savetxt(", end="np.savetxt('sizes.txt', [1])"),
        case("figure", ON_MAIN + "plt.savefig(", top="import matplotlib.pyplot as plt", end="plt.savefig('loss.png')"),
        case("table", "DDP170", top="import pandas as pd", end="pd.DataFrame({'a': [1]}).to_csv('log.csv')"),
        case("archive", ON_MAIN + "shutil.make_archive(", end="shutil.make_archive('code', 'zip', 'src')"),
        case("command", ON_MAIN + "subprocess.run(", top="import subprocess", end="subprocess.run(['cp', 'a', 'b'])"),
        case(
            "store", ON_MAIN + "with h5py.File(", top="import h5py", end="with h5py.File('a', 'w') as f:\n    f.flush()"
        ),
        case(
            "stream-of-a-library",
            ON_MAIN + "with blobs.File('a', 'w') as f:\n        np.save(",
            top="import blobs",
            end="with blobs.File('a', 'w') as f:\n    np.save(f, 1)",
        ),
        case(
            "stream-of-a-file-system",
            ON_MAIN + "with fs.open('a', 'wb') as f:\n        torch.save(",
            top="import fsspec\nfs = fsspec.filesystem('file')",
            end="with fs.open('a', 'wb') as f:\n    torch.save(1, f)",
        ),
        case("stream-kept-open", "DDP170", top="import blobs", setup="log = blobs.File('a', 'w')", end="log.write('')"),
        case(
            "stream-that-is-read", "!DDP170", top="import blobs", end="with blobs.File('a', 'rb') as f:\n    f.read()"
        ),
        case("letter-that-is-no-mode", "!DDP170", top="import plots", end="plots.line([1], 'w')"),
        case("store-kept-open", "DDP170", "!path_on_main", setup="table = np.memmap('a', 'float32', 'w+', shape=2)"),
        case("store-that-is-read", "!DDP170", top="import h5py", setup="table = h5py.File('a')"),
        case(
            "save-in-a-thread",
            "Thread(target=main_only(torch.save), ",
            top="from threading import Thread",
            end="saver = Thread(target=torch.save, args=(model.state_dict(), 'a.pt'))\nsaver.start()",
        ),
        case(
            "save-in-a-pool",
            ".submit(main_only(torch.save), ",
            top="from concurrent.futures import ThreadPoolExecutor",
            end="ThreadPoolExecutor().submit(torch.save, model.state_dict(), 'a.pt').result()",
        ),
        case("save-at-exit", "main_only(torch.save)", top="import atexit", setup=f"atexit.register(lambda: {SAVE})"),
        case(
            "save-on-a-signal",
            f"if is_main_process():\n        {SAVE}",
            "!wait_for",
            top="import signal",
            setup=f"def stop(number, frame):\n    {SAVE}\n    {LOAD}\nsignal.signal(signal.SIGTERM, stop)",
        ),
        case(
            "on-leaving-a-block",
            "DDP170",
            top=f"class Saver:\n    def __enter__(self): pass\n    def __exit__(self, *error):\n        {SAVE}",
            end="with Saver():\n    pass",
        ),
        case(
            "in-a-dataclass",
            "DDP171",
            top="import dataclasses\n@dataclasses.dataclass\nclass Run:\n    folder: str = 'out'\n"
            "    def __post_init__(self):\n        os.mkdir(self.folder)\nrun = Run()",
        ),
        case("open-file", ON_MAIN + "with open(", end="with open('done', 'w') as f:\n    f.write('yes')"),
        case(
            "file-kept-open",
            "open(path_on_main('log'), 'a')",
            setup="log = open('log', 'a')",
            after_epoch="print(epoch, file=log)",
        ),
        case(
            "logging-from-a-file",
            "if is_main_process():\n    logging.config.fileConfig(",
            top="import logging.config\nlogging.config.fileConfig('logging.conf')",
        ),
        case("logging", "basicConfig(filename=path_on_main(", top="logging.basicConfig(filename='run.log')"),
        case(
            "summary-writer",
            "SummaryWriter() if is_main_process() else Silent()",
            top="from torch.utils.tensorboard import SummaryWriter\nboard = SummaryWriter()",
        ),
        case("progress-bar", "disable=not is_main_process()", top="from tqdm import tqdm", walk="tqdm(loader)"),
        case(
            "the-model-runs-on-every-rank",
            "main_only(torch.save)(gather_equal(model(x)),",
            end="torch.save(model(x), 'preview.pt')",
        ),
        case("reload", "wait_for_main_process()\nmodel.load_state_dict(", after_epoch=SAVE, end=LOAD),
        case(
            "reload-if-it-exists",
            "wait_for_main_process()\nif ",
            after_epoch=SAVE,
            end=f"if os.path.exists('last.pt'):\n    {LOAD}",
        ),
        case(
            "folder-race",
            "os.makedirs('out', exist_ok=True)",
            "!isdir",
            top="if not os.path.isdir('out'):\n    os.mkdir('out')",
        ),
        case("path-object-kept-open", "path_on_main(", top="import pathlib\nlog = pathlib.Path('log').open('w')"),
        case("question", "from_rank_zero(input('Go on?') if is_main_process() else None)", setup="input('Go on?')"),
        case(
            "file-removed-after-a-read",
            "map_location='cpu'))\nwait_for_main_process()\n" + ON_MAIN + "os.remove('last.pt')",
            setup=f"{LOAD}\nos.remove('last.pt')",
        ),
        case("file-replaced-after-training", "!DDP176", setup=LOAD, end=SAVE),
        case(
            "download-through-a-subclass",
            "with main_process_first():\n            super().__init__(",
            top="import torchvision\nclass Few(torchvision.datasets.MNIST):\n"
            "    def __init__(self, root, download=False):\n"
            "        super().__init__(root, True, None, None, download)\n"
            "digits = Few('data', download=True)",
        ),
        case(
            "folder-with-a-mode",
            "os.makedirs('out', 448, exist_ok=True)",
            top="if not os.path.isdir('out'):\n    os.mkdir('out', 0o700)",
        ),
        case(
            "folder-that-must-be-new", ON_MAIN + "os.makedirs('out')\nwait_for_main_process()", top="os.makedirs('out')"
        ),
        case(
            "time-stamp",
            "from_rank_zero(time.strftime('%H%M%S'))",
            top="run = time.strftime('%H%M%S')\nos.makedirs(run, exist_ok=True)",
            end="torch.save(model.state_dict(), run + '/last.pt')",
        ),
        case(
            "download",
            "with main_process_first():\n    digits =",
            top="import torchvision\ndigits = torchvision.datasets.MNIST('data', download=True)",
        ),
        case(
            "cache-behind-an-early-return",
            "if from_rank_zero(os.path.exists('cache.pt')):",
            top="def rows():\n    if os.path.exists('cache.pt'):\n        return torch.load('cache.pt')\n"
            "    torch.save([1], 'cache.pt')\nrows()",
        ),
        case(
            "cache-made-on-first-use",
            "DDP170",
            "wait_for_main_process()",
            top="if not os.path.exists('cache.pt'):\n    torch.save([1], 'cache.pt')\ncached = torch.load('cache.pt')",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("code", "barriers"),
    [
        pytest.param(f"{SAVE}\n{LOAD}\n{LOAD}", 1, id="two-reads"),
        pytest.param(f"{SAVE}\n{LOAD}\nprint(model(x))\n{SAVE}\n{LOAD}", 2, id="a-write-in-between"),
        pytest.param(f"{SAVE}\nif sys.argv[1]:\n    {LOAD}\n{LOAD}", 2, id="the-first-may-be-skipped"),
        pytest.param("os.system('wget a.zip')\nos.system('unzip a.zip')", 1, id="two-commands"),
    ],
)
def test_one_barrier_serves_all_that_it_can(code, barriers):
    assert migrate(script(end=code)).code().count("wait_for_main_process()") == barriers


def test_a_loop_of_reads_waits_once():
    assert_rewritten({"end": f"{SAVE}\nfor name in sys.argv:\n    {LOAD}"}, ["wait_for_main_process()\nfor name"])


def test_a_loop_that_also_writes_waits_in_each_round():
    assert_rewritten({"after_epoch": f"{SAVE}\n{LOAD}"}, [f"{SAVE}\n    wait_for_main_process()\n"])


def test_main_only_covers_just_the_write_that_it_is_given():
    first = migrate(script(end="print(torch.save(model(x), 'a.pt'))")).after["train.py"]
    added = first.replace(b"'a.pt'))", b"'a.pt'), np.save('b', 1))")
    assert "main_only(np.save)" in migrate({"train.py": added}).code()


def test_a_librarys_prompt_is_asked_once():
    setup = "import click\nif not click.confirm('Go on?'):\n    sys.exit()"
    assert_rewritten({"setup": setup}, ["from_rank_zero(click.confirm('Go on?') if is_main_process() else None)"])


WAIT = "wait_for_main_process()\n        "
BY_AGE = "sorted(glob.glob('runs/*'), key=os.path.getmtime)"


@pytest.mark.parametrize(
    ("pruning", "expected"),
    [
        (f"for f in {BY_AGE}[:-2]:\n    os.remove(f)", ["from_rank_zero(glob.glob(", f"{WAIT}if is_main_process()"]),
        (
            "files = os.listdir('runs')\nfiles.sort(key=lambda f: os.stat(f).st_mtime)\nif len(files) > 2:\n"
            "    os.remove(files[0])",
            ["from_rank_zero(os.listdir(", "DDP176"],
        ),
        (
            f"files = {BY_AGE}\nif files[2:]:\n    os.remove(files[0])",
            [f"if files[2:]:\n        {WAIT}if is_main_process()"],
        ),
        ("for f in sorted(glob.glob('runs/*'))[:-2]:\n    shutil.rmtree(f)", ["from_rank_zero(glob.glob(", "!DDP176"]),
        ("files = glob.glob('runs/*')\nif files:\n    os.system('rm ' + files[0])", ["from_rank_zero(glob.glob("]),
        ("for f in sorted(glob.glob('runs/*'))[:-2]:\n    os.remove(f)", ["!from_rank_zero", "!wait_for"]),
    ],
)
def test_ranks_agree_on_the_old_checkpoints_to_remove(pruning, expected):
    save = "torch.save(model.state_dict(), f'runs/{epoch}.pt')"
    assert_rewritten({"top": "import glob", "after_epoch": f"{save}\n{pruning}"}, expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("if os.path.islink('best'):\n    shutil.rmtree('best')", ["from_rank_zero(os.path.islink("]),
        ("if not os.access('out', os.F_OK):\n    os.mkdir('out')", ["exist_ok=True", "!wait_for"]),
        ("try:\n    os.stat('out')\nexcept OSError:\n    os.mkdir('out')", ["exist_ok=True", "!wait_for"]),
        ("if not os.path.isdir('data'):\n    os.system('sh fetch.sh')", ["from_rank_zero(os.path.isdir("]),
        (
            "import torchvision\nif not os.path.isdir('data'):\n    torchvision.datasets.MNIST('.', download=True)",
            ["from_rank_zero(os.path.isdir("],
        ),
        (
            "from torchvision.datasets import utils\ndef is_there():\n    if not utils.check_integrity('a'):\n"
            "        return False\n    return True\nif not is_there():\n    utils.download_url(sys.argv[1], '.')",
            ["from_rank_zero(utils.check_integrity(", "wait_for_main_process()"],
        ),
        ("for root, _, _ in os.walk('data'):\n    if root:\n        np.save('data', np.load(root))", ["!DDP173"]),
        ("shutil.unpack_archive('a.zip', 'data')", [ON_MAIN + "shutil.unpack_archive(", "wait_for_main_process()"]),
        ("import pathlib\npathlib.Path('out').rmdir()", [ON_MAIN + "pathlib.Path('out').rmdir()"]),
        ("import gdown\ngdown.download(sys.argv[1], 'a.pt')", [ON_MAIN + "gdown.download("]),
        ("import subprocess\nsubprocess.Popen(['board'])", [ON_MAIN + "subprocess.Popen("]),
        ("import coolname\nos.makedirs(coolname.generate_slug())", ["from_rank_zero(coolname.generate_slug())"]),
    ],
)
def test_less_common_ways_to_prepare_a_folder(line, expected):
    assert_rewritten({"setup": line}, expected)


@pytest.mark.parametrize(
    "line",
    ["for entry in os.scandir('runs'):\n    shutil.rmtree(entry.path)", "os.mkdir(str(len(next(os.walk('.'))[1])))"],
)
def test_a_walk_that_the_ranks_must_agree_on_is_left_to_a_person(line):
    outcome = migrate(script(setup=line))
    assert [each.fixed for each in outcome.findings if each.code == "DDP173"] == [False]


@pytest.mark.parametrize("figure", ["torch.cuda.max_memory_allocated()", "psutil.virtual_memory().percent"])
def test_rank_zero_decides_on_the_state_of_the_machine(figure):
    slots = {"top": "import psutil", "after_epoch": f"if {figure} > 90:\n    break"}
    assert_rewritten(slots, [f"decided_by_rank_zero({figure} > 90)"])


FETCH = "wait_for_main_process()\n    " + ON_MAIN + "    os.system("


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("try:\n    shutil.rmtree('a')\nexcept OSError:\n    pass", ["once_for_all(shutil.rmtree)('a')", "!wait_for"]),
        ("with contextlib.suppress(OSError):\n    shutil.rmtree('a')", ["once_for_all(shutil.rmtree)('a')"]),
        ("def clear():\n    os.rmdir('a')\ntry:\n    clear()\nexcept OSError:\n    pass", ["once_for_all(os.rmdir)"]),
        ("try:\n    shutil.rmtree('a')\nexcept OSError:\n    raise", ["!once_for_all", "wait_for_main_process()"]),
        ("if os.system('fetch'):\n    sys.exit(1)", ["if once_for_all(os.system)('fetch'):"]),
        ("path, _ = urllib.request.urlretrieve('a', 'b')", ["once_for_all(urllib.request.urlretrieve)("]),
        ("commit = subprocess.run(['git', 'log'], capture_output=True)", ["!DDP170"]),
        ("server = subprocess.Popen(['board'])", ["!once_for_all"]),
        ("try:\n    np.load('a')\nexcept OSError:\n    os.system('fetch')", [FETCH]),
        ("if os.path.getsize('a') < 9:\n    os.system('fetch')", [FETCH]),
        ("if not store.has('a'):\n    os.system('fetch')", [FETCH]),
        ("if sys.argv[1]:\n    os.system('fetch')", ["!" + FETCH]),
        (
            "if store.old():\n    os.system('a')\n    os.system('b')",
            [FETCH + "'a')\n        os.system('b')"],
        ),
        ("with contextlib.suppress(OSError):\n    os.mkdir('a')", ["once_for_all(os.mkdir)('a')", "!wait_for"]),
        ("try:\n    os.mkdir('a')\nexcept OSError:\n    resume = True", ["once_for_all(os.mkdir)('a')"]),
        ("try:\n    os.mkdir('a')\nexcept OSError:\n    sys.exit('taken')", ["once_for_all(os.mkdir)('a')"]),
        ("try:\n    os.mkdir('a')\nexcept OSError as e:\n    if e.errno != 17:\n        raise", ["!DDP171"]),
        ("try:\n    os.symlink('a', 'b')\nexcept OSError:\n    shutil.rmtree('b')", ["once_for_all(os.symlink)("]),
        ("try:\n    os.remove('a')\n    fresh = True\nexcept OSError:\n    pass", ["once_for_all(os.remove)("]),
        ("try:\n    os.remove('a')\nexcept OSError:\n    print('none')", ["!once_for_all", "!wait_for"]),
        ("try:\n    print(1)\nexcept Exception:\n    os.system('tell')\n    raise", ["DDP170", "!wait_for"]),
        ("def copy():\n    os.system('rsync')\nthreading.Thread(target=copy).start()", ["DDP170", "!wait_for"]),
        ("threading.Thread(target=shutil.rmtree, args=('a',)).start()", ["main_only(shutil.rmtree)", "!wait_for"]),
    ],
)
def test_all_ranks_come_out_of_a_preparation_alike(line, expected):
    assert_rewritten(
        {"top": "import contextlib, store, subprocess, threading, urllib.request", "setup": line}, expected
    )


WAITS = "wait_for_main_process()\n    "
PICTURE = "for at in range(5):\n    np.save({}, 1)\n"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (PICTURE.format("f'made/{at}'") + "print(scores.fid('made'))", [WAITS + "print(scores.fid("]),
        (PICTURE.format("'made/%d' % at") + "print(scores.fid(['./made/', 'real']))", [WAITS + "print(scores.fid("]),
        (PICTURE.format("'{}/{}'.format(out_dir, at)") + "print(scores.fid(path=out_dir))", [WAITS + "print(scores"]),
        (PICTURE.format("f'made/{at}'") + "print(scores.fid('real'))", ["!wait_for"]),
        (
            PICTURE.format("os.path.join(out_dir, str(at))") + "scores.fid(out_dir)\nshutil.rmtree(out_dir)",
            [f"{WAITS}scores.fid(out_dir)\n    {WAITS}if is_main_process():"],
        ),
        (
            "np.savetxt('guess.txt', [1])\nprint(os.popen('score guess.txt').read())\nos.remove('guess.txt')",
            [f".read())\n    {WAITS}if is_main_process():"],
        ),
        ("own = tempfile.mkdtemp()\nnp.load(own + '/a.npy')\nshutil.rmtree(own)", ["!wait_for"]),
    ],
)
def test_a_tool_that_scores_what_was_written(lines, expected):
    assert_rewritten({"top": "import scores, tempfile\nout_dir = sys.argv[1]", "after_epoch": lines}, expected)


@pytest.mark.parametrize(
    ("call", "after"), [("os.listdir", "os.makedirs(f'runs/{len(answer)}')"), ("input", "print(answer)")]
)
def test_what_rank_zero_finds_out_for_all_may_fail(call, after):
    attempt = f"try:\n    answer = {call}('runs')\nexcept (OSError, EOFError):\n    answer = ''\n{after}"
    assert_rewritten({"setup": attempt}, [f"once_for_all({call})('runs')"])


@pytest.mark.parametrize("call", ["os.listdir", "input", "shutil.rmtree", "os.mkdir"])
def test_finishing_a_partial_rewrite_hands_no_call_on_twice(call):
    attempt = f"try:\n    {call}('runs')\nexcept Exception:\n    failed = True\nos.mkdir(str(len(listed)))"
    attempt = attempt.replace("os.listdir(", "listed = os.listdir(")
    first = migrate(script(setup=f"listed = []\n{attempt}"))
    again = migrate(
        first.after["train.py"].decode().replace("model = DistributedDataParallel(", "model = nn.DataParallel(")
    )
    assert again.status == "migrated"
    assert again.code().count("once_for_all(") == first.code().count("once_for_all(") > 0


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("run = aim.Run()", "aim.Run() if is_main_process() else Silent()"),
        ("with mlflow.start_run():\n    print(1)", "with mlflow.start_run() if is_main_process() else Silent():"),
        ("nni.report_final_result(1)", ON_MAIN + "nni.report_final_result(1)"),
        ("rate = nni.get_next_parameter()", "from_rank_zero(nni.get_next_parameter() if is_main_process() else None)"),
        ("trial = optuna.create_study().ask()\nrate = trial.suggest_float('a', 0, 1)", "from_rank_zero(trial.suggest_"),
    ],
)
def test_rank_zero_alone_talks_to_trackers_and_tuners(line, expected):
    assert_rewritten({"top": "import aim, mlflow, nni, optuna", "setup": line}, [expected])


def test_a_download_through_six_is_made_once():
    top = "from six.moves import urllib\nurllib.request.urlretrieve('https://example.org/a', 'a.zip')"
    assert_rewritten({"top": top}, ["if is_main_process():\n    urllib.request.urlretrieve("])


def test_a_library_opens_a_file_that_may_have_been_cached():
    top = (
        "import tarfile\ndef cached(name):\n    if name.startswith('/'):\n        return name\n"
        "    path = os.path.join('cache', name)\n    with open(path, 'wb') as file:\n        file.write(b'')\n"
        "    return path\narchive = cached(sys.argv[1])\nweights = tarfile.open(archive, 'r:gz')"
    )
    assert_rewritten({"top": top}, ["wait_for_main_process()\nweights = tarfile.open("])


@pytest.mark.parametrize(
    "write",
    [
        "np.savetxt(fname='a', X=1)",
        "cv2.imwrite(filename='a', img=1)",
        "PIL.Image.fromarray(x).save(fp='a')",
        "transformers.AutoTokenizer().save_pretrained(save_directory='a')",
        "pylab.savefig('a')",
        "imageio.v2.mimsave('a', [])",
        "torch.serialization.save(1, 'a')",
    ],
)
def test_a_write_is_guarded_however_it_is_spelled(write):
    slots = {"top": "import cv2, imageio, PIL, pylab, transformers", "end": write}
    assert_rewritten(slots, [f"if is_main_process():\n    {write}"])


@pytest.mark.parametrize(
    ("call", "is_named"),
    [
        ("lib.save_checkpoint(model, epoch)", True),
        ("lib.Mesh().export(sys.argv[1])", True),
        ("lib.Ply().write(f'{epoch}.ply')", True),
        ("lib.update_summary(epoch, os.path.join('runs', 'summary'))", True),
        ("lib.DataFrame().to_msgpack('log.msgpack')", True),
        ("lib.Console().write('done')", False),
        ("lib.dump(1, open('a.json', 'w'))", False),
        ("lib.save(model, f'{os.environ[\"RANK\"]}.pt')", False),
    ],
)
def test_an_unknown_library_that_seems_to_write_is_left_to_a_person(call, is_named):
    findings = migrate(script(top="import lib", end=call)).findings
    assert any(each.code == "DDP170" and not each.fixed for each in findings) == is_named


def test_an_unknown_saver_is_named_though_its_result_is_used():
    slots = {"top": "import timm", "after_epoch": "best, _ = timm.utils.CheckpointSaver().save_checkpoint(epoch)"}
    assert_rewritten(slots, ["DDP170"])


def test_a_star_import_of_the_standard_library_is_seen_through():
    slots = {"top": "from os.path import *\nfrom shutil import *\nif exists('run'):\n    rmtree('run')"}
    assert_rewritten(slots, ["from_rank_zero(exists('run'))", "if is_main_process():\n        rmtree("])


@pytest.mark.parametrize(
    "path", ["'%s/%s.pt' % ('run', 'last')", "next(pathlib.Path('run').glob('*.pt'))", "sys.argv[1] or 'a'"]
)
def test_the_final_checkpoint_may_be_loaded_under_any_spelling(path):
    end = f"torch.save(model.state_dict(), 'run/last.pt')\nmodel.load_state_dict(torch.load({path}))"
    assert_rewritten({"top": "import pathlib", "end": end}, ["wait_for_main_process()\nmodel.load_state_dict"])


@pytest.mark.parametrize("mode", ["('a' if epoch else 'w') + 'b'", "f'w{sys.argv[1]}'"])
def test_a_mode_that_is_put_together_writes(mode):
    assert_rewritten({"after_epoch": f"log = open('log', {mode})"}, ["path_on_main('log')"])


def test_a_clock_and_a_progress_bar_that_come_by_a_star():
    top = "from time import *\nfrom tqdm import *\nfolder = strftime('%H%M%S')\nos.makedirs(folder)"
    slots = {"top": top, "walk": "tqdm(loader)", "end": "torch.save(model.state_dict(), folder + '/last.pt')"}
    assert_rewritten(slots, ["from_rank_zero(strftime(", "disable=not is_main_process()", "!DDP132"])
