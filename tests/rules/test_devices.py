import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, script
from tests.support import assert_sound, migrate

ON_DEVICE = "model = nn.DataParallel(Net().to(device))"
OPTIONS = """\
parser = argparse.ArgumentParser()
parser.add_argument('--gpu', type=int, default=0)
parser.add_argument('--device', default='cuda:0')
args = parser.parse_args()
"""


def device(name, written, *expected, top=""):
    return case(name, *expected, top=f"{top}device = {written}", model=ON_DEVICE)


UNPICKLED = "pickle.load(open('a.pkl', 'rb'))"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        device("plain-cuda", "'cuda'", "device = 'cuda'", "!DDP160"),
        device("with-a-fallback", "torch.device('cuda' if torch.cuda.is_available() else 'cpu')", "!DDP160"),
        device("first-gpu", "torch.device('cuda:0')", "torch.device('cuda')"),
        device("second-gpu", "'cuda:1'", "device = 'cuda'"),
        device("type-and-index", "torch.device('cuda', 0)", "torch.device('cuda')"),
        device("bare-index", "torch.device(0)", "!torch.device(0)", "DDP160"),
        device("f-string", "torch.device(f'cuda:{args.gpu}')", "DDP160", top=OPTIONS),
        device("concatenated", "'cuda:' + str(args.gpu)", "DDP160", top=OPTIONS),
        device("option-that-a-user-may-pass", "torch.device(args.device)", "type=own_gpu", "!own_gpu(", top=OPTIONS),
        device("from-json", "torch.device(json.load(open('run.json'))['device'])", "own_gpu("),
        device("from-the-environment", "torch.device(os.environ['DEVICE'])", "own_gpu("),
        device("number-option", "args.gpu", ".to(own_gpu(device))", top=OPTIONS),
        device("device-of-a-number-option", "torch.device(args.gpu)", "torch.device(own_gpu(args.gpu))", top=OPTIONS),
        device("first-of-a-list", "[int(each) for each in args.gpus.split(',')][0]", "own_gpu(device)", top=OPTIONS),
        device("number-or-cpu", "0 if torch.cuda.is_available() else 'cpu'", "own_gpu(device)"),
        device("last-gpu", "torch.cuda.device_count() - 1", "own_gpu(device)"),
        device("from-the-command-line", "sys.argv[1]", "own_gpu(device)"),
        device("option-with-no-default", "torch.device(args.where)", "own_gpu(args.where)", top=OPTIONS),
        device("text-in-pieces", "f'{args.kind}:{args.gpu}'", "own_gpu(device)", top=OPTIONS),
        device("index-by-keyword", "torch.device('cuda', index=1)", "device = torch.device('cuda')"),
        device("current-gpu", "torch.cuda.current_device()", "!DDP160"),
        device("like-a-tensor", "torch.ones(1).cuda()", "!DDP160"),
        case("cuda-with-an-index", "!cuda(0)", forward="out = model(x.cuda(0))"),
        case("factory-keyword", "!device=0", loss="loss = F.mse_loss(out, torch.ones(4, device=0))"),
        case("set-device-by-name", "!set_device(", top="torch.cuda.set_device('cuda:{}'.format(sys.argv[1]))"),
        case("set-device-to-a-device", "!set_device(", top="gpu = torch.device('cuda:0')\ntorch.cuda.set_device(gpu)"),
        case("set-device-by-index", "!set_device(", top="gpu = torch.device('cuda', 0)\ntorch.cuda.set_device(gpu)"),
        case("set-device-alone", "(get_local_rank())", top="if sys.argv:\n    torch.cuda.set_device('cuda:0')"),
        case("set-device", "!set_device(args.gpu)", top=OPTIONS + "torch.cuda.set_device(args.gpu)"),
        case(
            "visible-devices-come-first",
            "!init_distributed()\nos.environ",
            top="os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'",
        ),
        case("pickled-weights", "DDP161", top="import pickle", setup=f"model.load_state_dict({UNPICKLED}['net'])"),
        case("pickled-words", "!DDP161", top="import pickle", setup=f"words = {UNPICKLED}"),
        case("scripted-model-moved", "'a.pt', map_location='cpu').cuda()", setup="a = torch.jit.load('a.pt').cuda()"),
        case("scripted-model-left-there", "!map_location", "DDP161", setup="a = torch.jit.load('a.pt').to(torch.half)"),
        case("load", "map_location='cpu'", setup="model.load_state_dict(torch.load('start.pt'))"),
        case(
            "load-to-the-first-gpu", "!cuda:0", setup="model.load_state_dict(torch.load('a.pt', map_location='cuda:0'))"
        ),
        case(
            "load-through-a-function", "!cuda(0)", setup="w = torch.load('a.pt', map_location=lambda s, _: s.cuda(0))"
        ),
        case("load-to-none", "torch.load('a.pt', 'cpu')", setup="model.load_state_dict(torch.load('a.pt', None))"),
        case(
            "load-to-none-on-a-gpu",
            "map_location=to_own_gpu if torch.cuda.is_available() else 'cpu'",
            setup="w = torch.load('a.pt', map_location=None if torch.cuda.is_available() else 'cpu')",
        ),
        case(
            "load-to-what-may-be-none",
            "map_location=where or to_own_gpu",
            setup="where = None if torch.cuda.is_available() else 'cpu'\nw = torch.load('a.pt', map_location=where)",
        ),
        case(
            "load-by-a-table-without-gpu-0",
            "{'cuda:0': 'cuda', **{'cuda:1': 'cuda'}}",
            setup="w = torch.load('a.pt', map_location={'cuda:1': 'cuda:0'})",
        ),
        case(
            "load-by-a-built-table",
            "{'cuda:%d' % i: 'cpu' for",
            setup="w = torch.load('a.pt', map_location={'cuda:%d' % i: 'cpu' for i in range(8)})",
        ),
        case(
            "load-with-passed-on-keywords",
            "**more, map_location='cpu'",
            setup="def load(path, **more):\n    return torch.load(path, **more)\nmodel.load_state_dict(load('a.pt'))",
        ),
        case("load-with-unseen-keywords", "DDP161", "!map_location", setup="torch.load('a.pt', **json.loads('{}'))"),
        case("load-with-a-location", "!DDP161", setup="model.load_state_dict(torch.load('a.pt', 'cpu'))"),
        case(
            "loaded-tensor-is-used-where-it-lands",
            "map_location=to_own_gpu",
            setup="anchors = torch.load('anchors.pt')",
            loss="loss = F.cross_entropy(out * anchors, y)",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


SETTINGS = {
    "file": "import munch\ncfg = munch.munchify(json.load(open('run.json')))",
    "method-of-a-library": "import lib\ncfg = lib.Reader().read('run.json')",
    "own-class": "class Config:\n    def __init__(self, given):\n        self.__dict__.update(given)\n"
    "cfg = Config(json.load(open('run.json')))",
    "import": "from absl.flags import FLAGS as cfg",
    "checkpoint": "cfg = torch.load('run.pt', 'cpu')['settings']",
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("torch.cuda.set_device(cfg.device)", "!set_device("),
        ("torch.cuda.set_device(cfg.device.gpus[0])", "!set_device("),
        ("torch.ones(1).cuda(cfg['device'])", "torch.ones(1).cuda()"),
        ("torch.ones(1).to(f'cuda:{cfg.device}')", ".to('cuda')"),
        ("torch.ones(1).to(cfg.train.device)", "own_gpu(cfg.train.device)"),
        ("torch.ones(1).to(int(cfg.get('gpu')))", "own_gpu(int(cfg.get('gpu')))"),
        ("torch.load('a.pt', map_location=cfg.device)", "own_gpu(cfg.device)"),
        ("torch.set_default_device(cfg.device)", "own_gpu(cfg.device)"),
        ("torch.cuda.Stream(cfg.device)", "own_gpu(cfg.device)"),
        ("torch.ones(1).to(cfg.dtype)", "!DDP160"),
        ("torch.ones(1).cuda(next(model.parameters()).device)", "!DDP160"),
    ],
)
def test_a_setting_called_device_is_not_a_tensor_s_device(settings, use, expected):
    assert_rewritten({"top": SETTINGS[settings], "setup": use}, [expected])


def test_visible_devices_set_after_the_wrap_are_refused():
    assert_refused({"setup": "os.environ['CUDA_VISIBLE_DEVICES'] = '2,3'"}, ["DDP111"])


RUN_FOLDER = "args = argparse.ArgumentParser().parse_args()\nos.makedirs(time.strftime('%H%M'))\n"
CHOICE = "os.environ['CUDA_VISIBLE_DEVICES'] = "


@pytest.mark.parametrize(
    ("late", "early", "times"),
    [
        (f"{CHOICE}args.gpu", f"{CHOICE}args.gpu", 1),
        (f"args.name = 'a'\nprint(vars(args))\n{CHOICE}','.join([str(g) for g in args.gpus])", "in args.gpus])", 1),
        (f"os.environ['CUDA_DEVICE_ORDER'] = 'PCI_BUS_ID'\n{CHOICE}'2,3'", f"'PCI_BUS_ID'\n{CHOICE}'2,3'", 1),
        (f"if args.gpu:\n    print(1)\n    {CHOICE}args.gpu", f"if args.gpu:\n    {CHOICE}args.gpu", 2),
        (f"if args.a or args.b:\n    pass\nelse:\n    {CHOICE}'1'", f"if not (args.a or args.b):\n    {CHOICE}'1'", 2),
        (f"def choose():\n    {CHOICE}args.gpu\nchoose()", f"{CHOICE}args.gpu", 1),
    ],
)
def test_visible_devices_set_after_the_run_folder_are_set_before_the_group_starts(late, early, times):
    slots = {"top": RUN_FOLDER + late}
    assert_rewritten(slots, [f"{early}\ninit_distributed()"])
    assert migrate(script(**slots)).code().count(CHOICE) == times


@pytest.mark.parametrize(
    "late",
    [
        f"args.gpu = '1'\n{CHOICE}args.gpu",
        f"args.gpus.append('1')\n{CHOICE}','.join(args.gpus)",
        f"args.run.gpu = '1'\n{CHOICE}args.run.gpu",
        f"vars(args).update(json.load(open('a')))\n{CHOICE}args.gpu",
        f"args.__dict__['gpu'] = '1'\n{CHOICE}args.gpu",
        f"import settings\nsettings.fill(args)\n{CHOICE}args.gpu",
        f"args.merge_from_file('a')\n{CHOICE}args.gpu",
        f"gpu = args.gpu + ',1'\n{CHOICE}gpu",
        f"{CHOICE}str(random.randrange(4))",
        f"if os.path.exists('a'):\n    {CHOICE}'1'",
        f"torch.cuda.is_available()\n{CHOICE}args.gpu",
        f"def choose(args):\n    {CHOICE}args.gpu\nchoose(args.run)",
    ],
)
def test_visible_devices_that_may_be_others_at_the_start_are_refused(late):
    assert_refused({"top": RUN_FOLDER + late}, ["DDP111"])


EXPERIMENT = f"""\
import os, sys, torch
class Experiment:
    def __init__(self):
        if sys.argv[1]:
            {CHOICE}sys.argv[1]
        self.model = torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda())
    def train(self):
        data, _ = torch.utils.data.random_split(torch.ones(9, 1), [8, 1])
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for x in torch.utils.data.DataLoader(data, batch_size=4):
            self.model(x.cuda()).mean().backward()
            optimizer.step()
class Another(Experiment):
    pass
"""
RUNS = "from experiment import *\nfor run in range(3):\n    {}().train()\n"


@pytest.mark.parametrize("built", ["Experiment", "(Another if sys.argv[2] else Experiment)"])
def test_the_group_starts_inside_the_call_that_chooses_the_gpus(built):
    outcome = migrate({"experiment.py": EXPERIMENT, "train.py": RUNS.format(built)})
    assert outcome.status == "migrated"
    assert "argv[1]\n        init_distributed()\n        share_random_state()" in outcome.code("experiment.py")
    assert "init_" not in outcome.code()
    assert_sound(outcome)


def test_a_script_that_shares_that_call_gets_no_group():
    files = {"experiment.py": EXPERIMENT, "train.py": RUNS.format("Experiment")}
    outcome = migrate({**files, "show.py": "from experiment import *\nprint(Experiment().model)\n"})
    assert "if get_world_size() > 1:\n            init_distributed()" in outcome.code("experiment.py")
    assert "if get_world_size() == 1:\n    dist.init_process_group('gloo'" in outcome.code()
    assert "init_distributed" not in outcome.code()
    assert_sound(outcome)


def test_a_split_that_is_drawn_before_the_gpus_are_chosen_is_shared():
    split = "data, _ = torch.utils.data.random_split(data, [24, 8])"
    loader = f"{split}\n{CHOICE}{{}}\nloader = DataLoader(data, batch_size=8)"
    assert_rewritten({"loader": loader.format("'2,3'")}, [f"'2,3'\ninit_distributed()\nshare_random_state()\n{split}"])
    assert_refused({"loader": loader.format("open('gpus').read()")}, ["DDP111"])


def test_all_runs_of_one_load_get_the_same_map_location():
    slots = {
        "top": "def read(name):\n    return torch.load(name)\ncentres = read('centres.pt')",
        "setup": "model.load_state_dict(read('start.pt'))",
        "loss": "loss = F.mse_loss(out, centres)",
    }
    assert_rewritten(slots, ["map_location=to_own_gpu"])


def test_set_device_keeps_an_index_for_a_script_that_stays_in_one_process():
    files = {
        "gpus.py": "import torch\ntorch.cuda.set_device(torch.device('cuda:1'))\n",
        "train.py": script(top="import gpus"),
        "show.py": "import gpus, torch\nprint(torch.nn.DataParallel(torch.nn.Linear(1, 1)))\n",
    }
    assert "torch.device(own_gpu('cuda:1'))).index or get_local_rank())" in migrate(files).code("gpus.py")


AVERAGE = """
class Average:
    def load_state_dict(self, state):
        self.shadow = state
    def update(self, net):
        for name, weight in net.named_parameters():
            self.shadow[name].data = 0.1 * weight.data + 0.9 * self.shadow[name].data
"""
OWN, CPU = "map_location=to_own_gpu", "map_location='cpu'"


@pytest.mark.parametrize(
    ("setup", "after_epoch", "expected"),
    [
        ("average = Average()\naverage.load_state_dict(saved[4])", "average.update(model)", OWN),
        ("", "for weight, mask in zip(model.parameters(), saved['masks']):\n    weight.data.mul_(mask)", OWN),
        ("", "print((model(x) @ saved['centres']).argmax(1))", OWN),
        ("", "print(out.mean(0, keepdim=True) > saved['best'])", OWN),
        ("model.module.head.weight.data = saved['head']", "", OWN),
        ("opt.state = saved['state']", "", OWN),
        ("import library\nlibrary.restore(saved)", "", OWN),
        ("opt.load_state_dict(saved['opt'])\nbest = saved['best']", "best = max(best, loss.item())", CPU),
        ("model.load_state_dict({key[7:]: value for key, value in saved.items()})", "", CPU),
        ("state = model.state_dict()\nstate.update(saved)\nmodel.load_state_dict(state)", "", CPU),
        ("model.module.head.weight.data.copy_(saved['head'])", "print(epoch + saved['epoch'] + 1)", CPU),
    ],
)
def test_a_checkpoint_goes_to_the_cpu_only_if_none_of_it_meets_a_tensor(setup, after_epoch, expected):
    slots = {"top": AVERAGE, "setup": f"saved = torch.load('last.pt')\n{setup}", "after_epoch": after_epoch}
    assert_rewritten(slots, [expected])


THREAD = "import threading\ndef work(x):\n    {}\nthreading.Thread(target=work, args=(data[0][0],)).start()"
SUBCLASS = "import threading\nclass Mover(threading.Thread):\n    def run(self):\n        {}\nMover().start()"
PREFETCHED = "from prefetch_generator import BackgroundGenerator\ndef moved(l):\n    for x, y in l:\n        {}"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("target", "DDP162", setup=THREAD.format("x.to(torch.device('cuda:0'))")),
        case("cast", "!DDP162", setup=THREAD.format("x.to(torch.float16)")),
        case("selected", "!DDP162", setup=THREAD.format("with torch.cuda.stream(stream): x.cuda()")),
        case("subclass", "DDP162", setup=SUBCLASS.format("data[0][0].cuda()")),
        case("subclass-on-the-cpu", "!DDP162", setup=SUBCLASS.format("print(data[0])")),
        case(
            "generator", "DDP162", top=PREFETCHED.format("yield x.cuda(), y"), walk="BackgroundGenerator(moved(loader))"
        ),
        case("plain-generator", "!DDP162", top=PREFETCHED.format("yield x.cuda(), y"), walk="moved(loader)"),
    ],
)
def test_a_new_thread_starts_on_the_first_gpu(slots, expected):
    assert_rewritten(slots, expected)


NOISY_STEP = "class Noisy(torch.optim.SGD):\n    def step(self):\n        self.shift = torch.zeros(1).cuda(1)"
SCALED_BACKWARD = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()
    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones(1, device='cuda:0')
"""
ON_GPU = "class Rows(TensorDataset):\n    def __getitem__(self, at):\n        return data[at][0].to('cuda:0'), 0"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("step", "cuda(own_gpu(1))", top=NOISY_STEP, optimizer="opt = Noisy(model.parameters(), lr=0.1)"),
        case("backward", "device='cuda'", top=SCALED_BACKWARD, forward="out = Scaled.apply(model(x))"),
        case("dataset", ".to('cuda')", top=ON_GPU, loader="loader = DataLoader(Rows(*data.tensors), 8)"),
        case("never-made", "cuda:0", top=ON_GPU),
    ],
)
def test_a_gpu_in_a_method_that_torch_calls(slots, expected):
    assert_rewritten(slots, expected)


def test_a_copy_of_the_settings_does_not_make_the_choice_of_gpus_late():
    assert_rewritten({"top": f"own = copy.deepcopy(json.load(open('a.json')))\n{CHOICE}own['gpus']"}, ["!DDP111"])


def test_a_type_of_python_is_no_gpu():
    assert_rewritten({"loss": "loss = F.cross_entropy(out.to(float), y.to(int))"}, ["!own_gpu"])
