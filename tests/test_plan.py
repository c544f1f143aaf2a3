"""Which programs are migrated, and with which edits: suppression, selection, partial rewrites and shared files."""

import pytest

from codemods import Options, plan_migration
from tests.rules.support import script
from tests.support import assert_sound, migrate

LOAD = "model.load_state_dict(torch.load('start.pt'))"
BLOCKER = "wrapped = type(model).__name__ == 'DataParallel'"
FACTORY = """
    import torch

    def build():
        return torch.nn.DataParallel(torch.nn.Linear(4, 4).cuda())
"""
USES_FACTORY = {"top": "from models import build", "model": "model = build()"}
DEMO = "import torch\nfrom models import build\nprint(build()(torch.ones(2, 4)))"


def test_a_comment_silences_a_finding_and_its_edit():
    outcome = migrate(script(setup=f"{LOAD}  # ddpmigrate: ignore[DDP999, DDP161]"))
    assert outcome.status == "migrated"
    assert "DDP161" not in outcome.codes
    assert LOAD in outcome.code()
    assert_sound(outcome)


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(f"{LOAD}  # ddpmigrate: ignore[DDP160]", id="another-code"),
        pytest.param(f"{LOAD}\npass  # ddpmigrate: ignore[DDP161]", id="another-line"),
        pytest.param(f"{LOAD}; print('# ddpmigrate: ignore[DDP161]')", id="in-a-string"),
    ],
)
def test_what_does_not_silence(line):
    assert "map_location" in migrate(script(setup=line)).code()


@pytest.mark.parametrize(
    "slots",
    [
        {"loader": "loader = DataLoader(data, batch_size=8, shuffle=True)  # ddpmigrate: ignore[DDP120]"},
        {"model": "model = nn.DataParallel(Net().cuda())  # ddpmigrate: ignore[DDP101]"},
    ],
    ids=["loader", "wrap"],
)
def test_silencing_a_needed_edit_drops_the_whole_migration(slots):
    outcome = migrate(script(**slots, end="torch.save(model.state_dict(), 'last.pt')"))
    assert outcome.after == outcome.before
    assert outcome.status != "migrated"


@pytest.mark.parametrize("options", [{"select": ("DDP101",)}, {"select": ("DDP12",)}, {"ignore": ("DDP120",)}], ids=str)
def test_a_selection_never_gives_half_a_migration(options):
    outcome = migrate(script(), **options)
    assert outcome.after == outcome.before
    assert all(Options(**options).reports(code) for code in outcome.codes)


def test_a_selection_that_covers_the_migration_changes_nothing():
    assert migrate(script(), select=("DDP",)).after == migrate(script()).after != migrate(script()).before


def test_a_blocker_leaves_the_program_untouched_and_names_its_line():
    source = script(end=BLOCKER)
    outcome = migrate(source)
    (blocker,) = (each for each in outcome.findings if each.severity == "blocker")
    assert (outcome.status, outcome.after) == ("needs-person", outcome.before)
    assert source.splitlines()[blocker.line - 1] == BLOCKER
    assert blocker.remedy


def test_only_naming_a_blocker_lifts_it():
    assert migrate(script(end=BLOCKER), select=("DDP101",)).blockers == {"DDP106"}
    assert migrate(script(end=BLOCKER), ignore=("DDP106",)).status == "migrated"
    assert migrate(script(end=f"{BLOCKER}  # ddpmigrate: ignore[DDP106]")).status == "migrated"


def test_partial_makes_the_edits_and_marks_the_rest():
    outcome = migrate(script(end=BLOCKER), partial=True)
    lines = outcome.after["train.py"].decode().splitlines()
    assert outcome.status == "needs-person"
    assert "DistributedDataParallel(" in outcome.code()
    assert lines[lines.index(BLOCKER) - 1].startswith("# TODO(ddpmigrate): DDP106 ")
    assert_sound(outcome)


def test_programs_that_share_nothing_are_decided_apart():
    outcome = migrate({"good.py": script(), "bad.py": script(end=BLOCKER)})
    assert outcome.statuses == {"good.py": "migrated", "bad.py": "needs-person"}
    assert outcome.after["bad.py"] == outcome.before["bad.py"]
    assert_sound(outcome)


def test_programs_that_share_a_wrap_are_migrated_together():
    outcome = migrate({"a.py": script(**USES_FACTORY), "b.py": script(**USES_FACTORY), "models.py": FACTORY})
    assert outcome.statuses == {"a.py": "migrated", "b.py": "migrated"}
    assert outcome.code("models.py").count("DistributedDataParallel(") == 1
    assert_sound(outcome)


def test_programs_that_share_a_wrap_are_blocked_together():
    outcome = migrate(
        {"a.py": script(**USES_FACTORY), "b.py": script(**USES_FACTORY, end=BLOCKER), "models.py": FACTORY}
    )
    assert outcome.statuses == {"a.py": "needs-person", "b.py": "needs-person"}
    assert "GEN005" in outcome.blockers
    assert outcome.after == outcome.before


def test_asking_for_one_program_brings_in_the_one_that_shares_its_edits():
    files = migrate(
        {"a.py": script(**USES_FACTORY), "b.py": script(**USES_FACTORY), "c.py": script(), "models.py": FACTORY}
    ).before
    assert [each.entry for each in plan_migration(files, Options(), ["a.py"]).programs] == ["a.py", "b.py"]


def test_a_demo_that_shares_the_wrap_stays_in_one_process():
    outcome = migrate({"train.py": script(**USES_FACTORY), "demo.py": DEMO, "models.py": FACTORY})
    assert outcome.statuses == {"train.py": "migrated", "demo.py": "unchanged"}
    assert outcome.after["demo.py"] == outcome.before["demo.py"]
    assert "is_initialized() else torch.nn.DataParallel(" in outcome.code("models.py")
    assert_sound(outcome)


def test_a_shared_loss_is_not_changed_for_a_program_that_stays_on_one_gpu():
    losses = "def masked(out, x):\n    return (out * (x > 0)).sum() / (x > 0).sum()"
    slots = {"top": "from losses import masked", "loss": "loss = masked(out, x)"}
    outcome = migrate(
        {"train.py": script(**slots), "single.py": script(**slots, model="model = Net()"), "losses.py": losses}
    )
    assert outcome.statuses["train.py"] == "migrated"
    assert outcome.after["single.py"] == outcome.before["single.py"]
    assert_sound(outcome)


def test_a_second_partial_run_adds_no_second_call():
    top = "torch.manual_seed(int(time.time()))\nclass Own(nn.DataParallel):\n    def scatter(self): pass"
    outcome = migrate(script(top=top, model="model = Own(Net().cuda())"), partial=True)
    assert "seed_ranks_apart()" in outcome.code()
    assert_sound(outcome)


def test_partial_leaves_a_wrap_that_two_programs_need_to_differ():
    mixing = script(**USES_FACTORY, forward="out = model(x.flip(0))")
    native = script(**USES_FACTORY, end="torch.distributed.init_process_group('nccl')")
    outcome = migrate({"a.py": mixing, "b.py": native, "models.py": FACTORY}, partial=True)
    assert "nn.DataParallel(" in outcome.code("models.py")
    assert b"TODO(ddpmigrate): GEN005" in outcome.after["models.py"]


def test_sync_batchnorm_in_a_wrap_that_only_one_program_trains():
    probing = script(
        **USES_FACTORY,
        optimizer="head = nn.Linear(4, 4).cuda()\nopt = torch.optim.SGD(head.parameters(), lr=1)",
        forward="out = head(model(x).detach())",
    )
    outcome = migrate({"a.py": script(**USES_FACTORY), "b.py": probing, "models.py": FACTORY}, sync_bn=True)
    assert set(outcome.statuses.values()) == {"migrated"}
    assert "convert_sync_batchnorm(" in outcome.code("models.py")


def test_a_group_that_starts_early_in_a_shared_file_is_known_on_a_second_run():
    setup = "import os\nimport torch\ndef start(net):\n    os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'\n"
    setup += "    return torch.nn.DataParallel(net.cuda())\n"
    shown = "import torch\nfrom setup_gpus import start\nprint(start(torch.nn.Linear(1, 1)))\n"
    train = script(top="from setup_gpus import start\nmodel = start(Net())", model="")
    outcome = migrate({"train.py": train, "show.py": shown, "setup_gpus.py": setup})
    assert "init_distributed()" in outcome.code("setup_gpus.py")
    assert_sound(outcome)


@pytest.mark.parametrize(
    "slots",
    [
        pytest.param({}, id="plain"),
        pytest.param({"loss": "loss = out.pow(2).sum()"}, id="sum"),
        pytest.param({"loss": "loss = (out * x).sum() / x.sum()"}, id="ratio"),
        pytest.param({"loss": "loss = (out @ out.t()).logsumexp(1).mean()"}, id="pairs"),
        pytest.param({"forward": "out = model(x.flip(0))"}, id="whole-batch"),
        pytest.param({"forward": "out = model.module(x) + model(x)"}, id="averaged-by-hand"),
        pytest.param({"after_epoch": "if loss.item() < 1:\n    break"}, id="decision"),
    ],
)
def test_partial_and_then_the_rest_is_the_whole_migration(slots):
    top = "class Own(torch.nn.DataParallel):\n    def scatter(self): pass"
    begun = migrate(script(top=top, model="model = Own(Net().cuda())", **slots), partial=True).after["train.py"]
    resumed = migrate({"train.py": begun.replace(b"= Own(", b"= nn.DataParallel(")})
    direct = migrate(script(top=top, **slots))
    assert (resumed.status, "DDP137" in resumed.codes) == ("migrated", True)
    assert resumed.code().partition("class Net")[2] == direct.code().partition("class Net")[2]
    assert_sound(resumed)
