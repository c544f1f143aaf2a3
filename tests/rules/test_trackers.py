"""Rank 0 alone has an experiment tracker's run, so it answers for all where they need to know."""

from types import SimpleNamespace

import pytest

from tests.rules.support import assert_rewritten, case, script
from tests.support import migrate

WANDB = "import wandb\nrun = wandb.init(config={'rate': 0.1})\n"
MLFLOW = "import mlflow\nrun = mlflow.start_run()\n"
SAVE, LOAD = "torch.save(model.state_dict(), {})", "model.load_state_dict(torch.load({}))"
RESUME = "if {}:\n    opt.load_state_dict(torch.load('optimizer.pt'))"
RATE = "opt = torch.optim.SGD(model.parameters(), lr={})"


def asked(text):
    return f"from_rank_zero({text} if is_main_process() else None)"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("resumed", "if from_rank_zero(wandb.run.resumed):", top=WANDB, setup=RESUME.format("wandb.run.resumed")),
        case(
            "optional-run",
            "run and from_rank_zero(run.resumed)",
            top="import wandb\nrun = wandb.init() if sys.argv[1:] else None",
            setup=RESUME.format("run and run.resumed"),
        ),
        case(
            "folder-that-is-read-back",
            "print(run.dir)",
            SAVE.format("run.dir + '/last.pt'"),
            "torch.load(from_rank_zero(run.dir) + '/last.pt'",
            top=WANDB + "print(run.dir)",
            after_epoch=SAVE.format("run.dir + '/last.pt'"),
            end=LOAD.format("run.dir + '/last.pt'"),
        ),
        case(
            "name-of-a-folder",
            "folder = 'runs/' + from_rank_zero(wandb.run.name)",
            top=WANDB + "folder = 'runs/' + wandb.run.name\nos.makedirs(folder, exist_ok=True)",
        ),
        case("step", "from_rank_zero(run.step) > 9", top=WANDB, after_epoch="if run.step > 9:\n    break"),
        case("summary", asked("run.summary['best']"), top=WANDB, after_epoch="if run.summary['best'] < 1:\n    break"),
        case(
            "restored-file", asked("wandb.restore('a').name"), top=WANDB, setup=LOAD.format("wandb.restore('a').name")
        ),
        case(
            "artifact",
            "stored = run.use_artifact('data')\n",
            asked("stored.download()"),
            asked("stored.metadata") + "['rate']",
            top=WANDB + "stored = run.use_artifact('data')\nstored.download()",
            optimizer=RATE.format("stored.metadata['rate']"),
        ),
        case("mlflow", "'runs/' + from_rank_zero(run.info.run_id)", top=MLFLOW + "name = 'runs/' + run.info.run_id"),
        case(
            "active-run",
            "if mlflow.active_run():",
            asked("mlflow.active_run().info.run_id"),
            top=MLFLOW + "if mlflow.active_run():\n    name = os.path.join('runs', mlflow.active_run().info.run_id)",
        ),
        case(
            "comet",
            "lr=from_rank_zero(run.get_parameter('rate'))",
            top="import comet_ml\nrun = comet_ml.Experiment()",
            optimizer=RATE.format("run.get_parameter('rate')"),
        ),
        case(
            "neptune",
            "from_rank_zero(run['sys/id'].fetch())",
            top="import neptune\nrun = neptune.init_run()\nname = 'runs/' + run['sys/id'].fetch()",
        ),
        case("settings", "!DDP177", top=WANDB, optimizer=RATE.format("run.config['rate'] * wandb.config.rate")),
        case(
            "only-written",
            "!DDP177",
            top=WANDB + f"def save(path):\n    {SAVE.format('path')}",
            after_epoch="save(os.path.join(wandb.run.dir, run.name))\nrun.summary['epoch'] = epoch\nprint(run.url)",
        ),
        case("only-in-a-write", "!DDP177", top=MLFLOW, after_epoch=SAVE.format("run.info.run_id + '.pt'")),
    ],
)
def test_the_other_ranks_get_the_answers_that_they_need(slots, expected):
    assert_rewritten(slots, expected)


def test_an_open_file_cannot_be_sent():
    outcome = migrate(script(top=WANDB, setup=LOAD.format("wandb.restore('last.pt')")))
    assert [each.fixed for each in outcome.findings if each.code == "DDP177"] == [False]


@pytest.mark.parametrize("library", ["wandb", "swanlab"])
@pytest.mark.parametrize(
    ("arguments", "mode"), [("", None), ("mode='offline'", "offline"), ("**kept", "offline"), ("**{}", None)]
)
def test_only_rank_zero_has_a_run_however_its_mode_is_given(library, arguments, mode):
    top = f"import {library}\nkept = dict(mode='offline')\n{library}.init({arguments})"
    [call] = [line for line in migrate(script(top=top)).code().splitlines() if ".init(" in line]
    tracker = SimpleNamespace(init=lambda mode=None: mode)
    names = {library: tracker, "kept": {"mode": "offline"}}
    assert [eval(call, {**names, "is_main_process": asked}) for asked in (lambda: True, bool)] == [mode, "disabled"]


@pytest.mark.parametrize("start", ["clearml.Task.init()", "trackio.init()", "wandb.init(**one, **other)"])
def test_a_run_that_we_cannot_switch_off_is_named(start):
    outcome = migrate(script(top=f"import clearml, trackio, wandb\n{start}"))
    assert [each.fixed for each in outcome.findings if each.code == "DDP170"] == [False]
