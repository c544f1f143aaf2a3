import textwrap

import pytest

from codemods.index.objects import MAX_OPTIONS
from tests.rules.support import assert_left_alone, assert_refused, assert_rewritten, case, script
from tests.support import assert_sound, migrate

STEP = "try:\n    opt.zero_grad()\n    loss.backward()\n    opt.step()\n"
NOTING = "norms = []\nmodel.module.head.bias.register_hook(lambda g: norms.append(g.norm().item()))"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("error-is-raised-again", "!DDP191", update=STEP + "except RuntimeError:\n    print(epoch)\n    raise"),
        case("interrupt", "!DDP191", update=STEP + "except KeyboardInterrupt:\n    break"),
        case("hook-that-scales", "!DDP198", setup="model.module.head.bias.register_hook(lambda g: -g.clone() * 0.5)"),
        case("hook-for-a-report", "!DDP198", setup=NOTING, end="print(max(norms))\nnp.save('norms', norms)"),
        case("hook-that-records", "!DDP198", setup="model.module.head.bias.register_hook(lambda g: print(g.norm()))"),
        case(
            "schedulers-in-a-list-that-we-lose",
            "!DDP190",
            setup="spare = torch.optim.SGD(model.parameters(), 1)\n"
            "plans = list(filter(None, [torch.optim.lr_scheduler.StepLR(spare, 1)]))",
            after_epoch="for plan in plans:\n    plan.step()",
        ),
        case("typing-cast", "!DDP192", top="import typing", setup="opt = typing.cast(torch.optim.SGD, opt)"),
        case("everything-is-seen", "!DDP192"),
        case("unseen-model", "DDP192", top="import zoo", model="model = nn.DataParallel(zoo.build().cuda())"),
        case(
            "model-chosen-at-run-time",
            "DDP192",
            model="model = nn.DataParallel(getattr(__import__(sys.argv[1]), 'Net')().cuda())",
        ),
        case(
            "built-by-an-unseen-base-class",
            "DDP192",
            "find_unused_parameters=True",
            top="import zoo\nclass Tagger(zoo.Pretrained): pass",
            model="model = nn.DataParallel(Tagger.from_pretrained('small').cuda())",
        ),
        case("unseen-loss-gets-the-whole-batch", "DDP131", top="import zoo", loss="loss = zoo.loss(out, y)"),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("out-of-memory-is-skipped", "DDP191", update=STEP + "except RuntimeError:\n    continue"),
        case("unseen-wrapper", "DDP103", top="import zoo", model="model = zoo.DataParallelWithCallback(Net().cuda())"),
        case(
            "replicas-by-hand",
            "DDP103",
            model="model = Net().cuda()",
            forward="copies = nn.parallel.replicate(model, [0, 1])\n"
            "out = nn.parallel.gather(nn.parallel.parallel_apply(copies, nn.parallel.scatter(x, [0, 1])), 0)",
        ),
        case(
            "optimizers-in-a-list-that-we-lose",
            "DDP190",
            setup="others = list(filter(None, [torch.optim.SGD(model.module.head.parameters(), 1)]))",
            update="opt.zero_grad()\nloss.backward()\nopt.step()\nfor other in others:\n    other.step()",
        ),
        case(
            "wrapper-in-a-librarys-dict", "DDP181", end="run = json.loads('{}')\nrun['a'] = model\ntorch.save(run, 'a')"
        ),
        case("bare-except", "DDP191", update=STEP + "except:\n    pass"),
        case(
            "suppressed",
            "DDP191",
            top="import contextlib",
            update="with contextlib.suppress(RuntimeError):\n    loss.backward()\n    opt.step()",
        ),
        case("a-framework-steps", "DDP190", top="import zoo", forward="", loss="", update="zoo.step(model, opt, x, y)"),
        case("a-library-scales-and-steps", "DDP190", top="import zoo\nscale = zoo.Scaler()", update="scale(loss, opt)"),
        case(
            "update-by-hand",
            "DDP190",
            optimizer="",
            update="model.zero_grad()\nloss.backward()\nfor p in model.parameters():\n    p.data -= 0.1 * p.grad",
        ),
        case(
            "sum-of-what-a-hook-kept",
            "DDP196",
            setup="kept = []\nmodel.module.body.register_forward_hook(lambda layer, given, made: kept.append(made))",
            loss="loss = F.cross_entropy(out, y) + sum(each.pow(2).sum() for each in kept)",
        ),
        case("hook-that-clips", "DDP198", forward="out = model(x)\nout.register_hook(lambda g: g.clamp(-1, 1))"),
        case(
            "hook-that-sets-the-rate", "DDP198", setup=NOTING, after_epoch="opt.param_groups[0]['lr'] = 1 / norms[-1]"
        ),
        case("hook-that-stops", "DDP198", setup=NOTING, after_epoch="if max(norms) < 0.1:\n    break"),
        case("hook-that-squares", "DDP198", forward="out = model(x)\nout.register_hook(lambda g: g * g)"),
        case(
            "module-hook-that-clips-in-place",
            "DDP198",
            setup="def clip(layer, into, out):\n    into[0].clamp_(-1, 1)\nmodel.register_full_backward_hook(clip)",
        ),
        case(
            "output-that-we-lose",
            "DDP190",
            top="def judge(out, y, **rest):\n    return F.cross_entropy(out, y)",
            loss="loss = judge(**locals())",
        ),
    ],
)
def test_refused(slots, expected):
    assert_refused(slots, expected)


def test_a_library_that_brings_in_torch_hides_none_of_its_calls():
    text = script(end="torch.save(model.state_dict(), 'a.pt')\nplt.savefig('a.png')")
    outcome = migrate(text.replace("import torch\n", "from fastai.vision.all import *\n"))
    assert "if is_main_process():\n    torch.save(" in outcome.code()
    assert any(each.code == "DDP192" and "`plt.savefig`" in each.message for each in outcome.findings)


@pytest.mark.parametrize(("count", "is_followed"), [(MAX_OPTIONS, True), (MAX_OPTIONS + 1, False)])
def test_a_registry_is_followed_to_its_end_or_named_as_unseen(count, is_followed):
    plain = "".join(f"def net_{number}():\n    return Net()\n" for number in range(count - 1))
    last = "def last():\n    net = Net()\n    net.load_state_dict(torch.load('a.pt'))\n    return net\n"
    names = "".join(f"net_{number}, " for number in range(count - 1))
    model = f"model = nn.DataParallel([{names}last][int(sys.argv[1])]().cuda())"
    outcome = migrate(script(top=plain + last, model=model))
    assert ("map_location" in outcome.code(), "DDP192" not in outcome.codes) == (is_followed, is_followed)


def test_a_tool_that_trains_nothing_is_not_edited():
    outcome = migrate("""
        import os
        import torch.distributed as dist

        dist.init_process_group("gloo")
        os.mkdir("results")
    """)
    assert (outcome.status, outcome.after) == ("unchanged", outcome.before)
    assert "DDP171" in outcome.codes


def test_forward_taken_from_a_wrapper_goes_through_it():
    outcome = migrate(script(setup="run = model.forward", forward="out = run(x)"))
    assert "DistributedDataParallel(" in outcome.code()
    assert "DDP140" not in outcome.codes


def test_a_model_that_is_wrapped_on_first_use_is_wrapped_once():
    top = (
        "class Trainer:\n    wrapped = None\n    def model(self):\n        if self.wrapped is None:\n"
        "            self.wrapped = Twice(net)\n        return self.wrapped\n"
        "class Twice(nn.Module):\n    def __init__(self, net):\n        super().__init__()\n"
        "        self.net = nn.DataParallel(net)\n    def forward(self, x):\n        return self.net(x)"
    )
    model = "net = model = Net().cuda()\ntrainer = Trainer()\nif sys.argv:\n    trainer.model()"
    outcome = migrate(script(top=top, model=model, forward="out = trainer.model()(x)"))
    assert outcome.status == "migrated"
    assert "DistributedDataParallel(" in outcome.code()


@pytest.mark.parametrize(("comment", "lines"), [("", [3]), ("  # ddpmigrate: ignore[DDP197]", [])])
def test_a_wrap_in_a_file_that_no_script_imports_is_named(comment, lines):
    outcome = migrate(
        {
            "main.py": "import importlib, sys\nimportlib.import_module(sys.argv[1]).start(None)",
            "jobs/__init__.py": "",
            "jobs/fit.py": f"import torch\ndef start(net):\n    return torch.nn.DataParallel(net){comment}\n",
        }
    )
    assert [(each.path, each.line, each.code) for each in outcome.findings] == [
        ("jobs/fit.py", n, "DDP197") for n in lines
    ]


UNSEEN_STARTS = {
    "by name": "import importlib, sys\nimportlib.import_module(sys.argv[1]).start(None)",
    "by a library": "import launcher, jobs.fit\nlauncher.run('start')",
}
SUBCLASSES = "from torch.nn import DataParallel as Base\nclass Multi(Base): pass\nclass Many(Multi): pass\n"


def unseen_job(main, top, line):
    fit = f"from torch import nn\n{top}\ndef start(net):\n    {line}\n"
    outcome = migrate({"main.py": main, "jobs/__init__.py": "", "jobs/multi.py": SUBCLASSES, "jobs/fit.py": fit})
    return [(each.path, each.line, each.code) for each in outcome.findings]


@pytest.mark.parametrize("main", UNSEEN_STARTS.values(), ids=UNSEEN_STARTS)
@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "return nn.DataParallel (net)"),
        ("from torch.nn import DataParallel as DP", "return DP(net)"),
        ("Parallel = nn.DataParallel if FAST else nn.Sequential", "return Parallel(net)"),
        ("from jobs.multi import Multi", "return Multi(net)"),
        ("from . import multi", "return multi.Many(net)"),
        ("", "return nn.parallel.data_parallel(net, 1)"),
        ("from torch.nn.parallel import data_parallel", "return data_parallel(net, 1)"),
        ("", "return list(map(nn.DataParallel, net))"),
    ],
)
def test_an_unreached_wrap_is_named_however_it_is_spelled(main, top, line):
    assert unseen_job(main, top, line) == [("jobs/fit.py", 4, "DDP197")]


@pytest.mark.parametrize("main", UNSEEN_STARTS.values(), ids=UNSEEN_STARTS)
@pytest.mark.parametrize(
    ("top", "line"),
    [
        ("", "return isinstance(net, nn.DataParallel)"),
        ("from other import Multi", "return Multi(net), nn.DataParallel.__name__"),
        ("", "return net.data_parallel(1)"),
        ("", "return nn.parallel.DistributedDataParallel(net)  # not apex"),
    ],
)
def test_unreached_code_that_makes_no_wrap_is_not_named(main, top, line):
    assert unseen_job(main, top, line) == []


@pytest.mark.parametrize("main", UNSEEN_STARTS.values(), ids=UNSEEN_STARTS)
def test_an_unreached_import_of_apex_is_named(main):
    assert unseen_job(main, "", "from apex import amp") == [("jobs/fit.py", 4, "AMP216")]


def test_a_copy_of_apex_is_not_named():
    assert not migrate({"apex/__init__.py": "", "apex/norms.py": "from apex import amp"}).findings


@pytest.mark.parametrize(
    "name", ["'jobs.{}.{}'.format(a, b)", "f'jobs.{a}.{b}'", "'jobs.%s.%s' % (a, b)", "'jobs.' + a + '.' + b"]
)
def test_a_module_is_found_when_its_package_is_computed_too(name):
    main = f"import importlib, sys\na, b = sys.argv[1:]\nimportlib.import_module({name}).start()"
    fit = "from torch import nn\ndef start():\n" + textwrap.indent(script(), "    ")
    outcome = migrate({"main.py": main, "jobs/__init__.py": "", "jobs/new/__init__.py": "", "jobs/new/fit.py": fit})
    assert (outcome.status, "DDP197" in outcome.codes) == ("migrated", False)


def test_a_file_that_only_defines_its_training_and_imports_one_that_uses_the_gpu():
    body = "\n    ".join(script(top="", model="model = nn.DataParallel(nn.Linear(4, 4))").splitlines())
    files = {
        "train.py": f"import tables\ndef fit():\n    {body}",
        "tables.py": "import torch\nW = torch.ones(1).cuda()",
    }
    assert migrate(files).blockers == {"DDP190"}


@pytest.mark.parametrize(
    "group", ["import typer\nmain = typer.Typer()", "import click\n@click.group()\ndef main(): pass"]
)
def test_a_subcommand_is_followed(group):
    commands = "@main.command()\ndef show():\n    print(1)\n@main.command()\ndef train():\n"
    commands += textwrap.indent(script(), "    ")
    outcome = migrate(f"{group}\n{commands}if __name__ == '__main__':\n    main()\n")
    assert (outcome.status, "DDP197" in outcome.codes) == ("migrated", False)
    assert_sound(outcome)


@pytest.mark.parametrize(
    ("last", "is_blocked"), [("torch.save(opt.state_dict(), 'a')", False), ("zoo.fit(model)", True)]
)
def test_a_script_that_builds_an_optimizer_blocks_only_if_unseen_code_may_train(last, is_blocked):
    start = script(top="import zoo", loader="").partition("for epoch")[0]
    assert ("DDP190" in migrate(start + last).blockers) == is_blocked


WITHOUT_A_LOOP = script(top="import zoo", optimizer="").partition("for epoch")[0]
SGD = "opt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
FORWARD = "for x, y in loader:\n    loss = F.cross_entropy(model(x), y)\n    "
BACKWARD = f"{FORWARD}loss.backward()\n    "


@pytest.mark.parametrize(
    "rest",
    [
        f"opt = zoo.SAM(model.parameters())\n{BACKWARD}opt.first_step()",
        f"{SGD}opt = zoo.PCGrad(opt)\n{FORWARD}opt.pc_backward([loss])\n    opt.step()",
        f"{BACKWARD}for p in model.parameters():\n        p.data = p.data - p.grad",
        f"{FORWARD}for p in model.parameters():\n        p.data.sub_(torch.autograd.grad(loss, p)[0])",
        f"opt = zoo.Optim()\nopt.set_parameters(model.parameters())\n{BACKWARD}opt.update()",
        f"opt = zoo.make(model)\n{FORWARD}opt.minimize(loss)",
        f"opt = torch.load('a')['opt']\n{BACKWARD}opt.step()",
        f"{SGD}{BACKWARD}getattr(opt, sys.argv[1])()",
        "zoo.Learner(loader, model).fit_one_cycle(1)",
        "zoo.Trainer(model=model, train_dataset=data).train()",
        "learner = zoo.Learner()\nlearner.model = model\nlearner.fit(1)",
    ],
)
def test_training_that_we_cannot_follow_is_not_taken_for_evaluation(rest):
    assert migrate(WITHOUT_A_LOOP + rest).blockers == {"DDP190"}


@pytest.mark.parametrize(
    "rest",
    [
        f"for p in model.parameters():\n    p.requires_grad = False\n{BACKWARD}x = x + x.grad.sign()",
        f"{SGD}opt.load_state_dict(torch.load('a'))\n{FORWARD}zoo.score(loss)",
        f"zoo.profile(model)\n{FORWARD}print(loss)",
        "zoo.Learner(loader, model).predict()",
        f"{FORWARD}flipped = copy.deepcopy(model(x)).reshape(len(x), 2, 2)\n    flipped[:, 0] = -flipped[:, 0]",
        "smooth = zoo.Smooth(model)\nsmooth.train(False)\nprint(smooth(torch.ones(1, 4)))",
    ],
)
def test_a_script_that_only_uses_its_model_is_left_alone(rest):
    assert_left_alone(WITHOUT_A_LOOP + rest)


@pytest.mark.parametrize("given", ["None, model", "model=model.module"])
def test_an_optimizer_that_a_library_makes_from_the_model(given):
    slots = {"top": "import zoo", "optimizer": f"opt = zoo.create_optimizer({given})"}
    assert_rewritten(slots, ["DistributedDataParallel(", "per_rank(8)", "!average_gradients"])


def test_what_a_library_makes_from_the_model_beside_an_optimizer_is_none():
    slots = {"top": "import zoo", "setup": "pruner = zoo.Pruner(model)", "after_epoch": "pruner.step()"}
    loss = "loss = F.cross_entropy(out + model.module(x), y)"  # so that gradients are averaged by hand
    assert_rewritten({**slots, "loss": loss}, ["average_gradients(opt)", "!average_gradients(pruner)"])


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("tries-rates", "DDP192", setup="zoo.Finder(model, opt).range_test(loader)"),
        case("prunes", "DDP192", setup="pruner = zoo.Pruner(model)", after_epoch="pruner.step()"),
        case("resets-a-layer", "DDP192", after_epoch="zoo.reset(model.module.head)"),
        case("schedules", "!DDP192", setup="plan = zoo.Schedule(opt)", after_epoch="plan.step()"),
        case("looks-beforehand", "!DDP192", setup="zoo.describe(model)"),
        case("averages", "!DDP192", setup="ema = timm.utils.ModelEma(model)", after_epoch="ema.update(model)"),
    ],
)
def test_a_library_that_may_change_the_model_is_named(slots, expected):
    assert_rewritten({"top": "import timm, zoo", **slots}, expected)


@pytest.mark.parametrize(
    "start", ["zoo.Engine(step).run(loader)", "class Task(zoo.Task):\n    on_batch = step\nTask().go()"]
)
def test_a_step_that_a_library_calls_back_needs_a_person(start):
    step = "def step(_, x):\n    model(x).mean().backward()\nprint(model(torch.ones(1, 4)))\n"
    assert migrate(WITHOUT_A_LOOP + step + start).blockers == {"DDP190"}


@pytest.mark.parametrize(
    ("start", "is_named"),
    [(WITHOUT_A_LOOP, True), (script(top="import zoo", end="zoo.later(second)"), True), (script(), False)],
    ids=["beside-evaluation", "handed-to-a-library", "dead"],
)
def test_a_second_wrap_that_we_do_not_reach(start, is_named):
    outcome = migrate(f"def second():\n    return nn.DataParallel(Net())\n{start}")
    assert ("DDP197" in outcome.codes) == is_named


@pytest.mark.parametrize("forward", ["zoo.solve(model, x)", "zoo.Diffusion().losses(model, x)"])
def test_a_library_that_calls_the_model_is_named(forward):
    assert_rewritten({"top": "import zoo", "forward": f"out = {forward}"}, ["DDP192", "average_gradients(opt)"])


@pytest.mark.parametrize(
    ("source", "is_doubted"),
    [("tfds.load('a').shuffle(9).batch(8)", True), ("pandas.read_csv('a').iterrows()", False), ("[data[:8]]", False)],
)
def test_batches_of_a_library_may_differ_between_the_ranks(source, is_doubted):
    slots = {"top": "import pandas, tensorflow_datasets as tfds", "loader": f"loader = {source}"}
    assert_rewritten(slots, ["DDP132", "DDP192" if is_doubted else "!DDP192"])


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("webdataset.WebDataset('a.tar').shuffle(9).decode()", ["DDP132", "DDP192", "!Sampler"]),
        ("datasets.load_dataset('a', streaming=bool(sys.argv[1:]))['train']", ["DDP132", "DDP192", "!Sampler"]),
        ("datasets.load_dataset('a')['train'].to_iterable_dataset().map(str)", ["DDP132", "DDP192", "!Sampler"]),
        ("torch.utils.data.ChainDataset([data, data])", ["DDP132", "!DDP192", "!Sampler"]),
        ("datasets.load_dataset('a', streaming=False)['train']", ["!DDP132", "DistributedSampler"]),
        ("list(webdataset.WebDataset('a.tar'))", ["!DDP132", "DistributedSampler"]),
    ],
)
def test_no_sampler_is_given_to_a_stream_of_a_library(dataset, expected):
    slots = {"top": "import datasets, webdataset", "loader": f"loader = DataLoader({dataset}, 8, shuffle=True)"}
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("stream", "taken", "expected"),
    [
        ("iter(tfds.load('a'))", "x, y = next(stream)", "DDP192"),
        ("tfds.load('a').as_numpy_iterator()", "x, y = next(stream)", "DDP192"),
        ("enumerate(tfds.load('a'))", "_, (x, y) = next(stream)", "DDP192"),
        ("tfds.Tokenizer()", "x = torch.tensor([[word for word in stream.encode(x)]])", "!DDP192"),
    ],
)
def test_batches_that_are_taken_from_a_library_by_hand(stream, taken, expected):
    slots = {"top": "import tensorflow_datasets as tfds", "loader": f"loader, stream = [data[:8]], {stream}"}
    assert_rewritten({**slots, "forward": f"{taken}\nout = model(x)"}, ["DDP132", expected])
