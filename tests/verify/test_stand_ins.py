"""Runs are made small, and what is missing is replaced; the verdict says so."""

import subprocess

import pytest

from ddpmigrate.verify import sizing
from tests.verify.scripts import NEW, programs

LONG = {
    "data": "train_set = TensorDataset(X.repeat(100, 1), Y.repeat(100))",
    "epochs": "500",
    "save": "if R == 0 and epoch % 100 == 99: torch.save(model.state_dict(), 'model.pt')",
}
WIDE = "net = nn.Sequential(nn.Linear(6, 32), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))"
HEAVY = {
    "data": "train_set = TensorDataset(torch.randn(24, 3, 200, 200, generator=g), Y[:24])",
    "net": "net = nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())",
    "evaluate": "val = torch.ones(())",
}
IN_ORDER = {
    "old": {"loader": "loader = DataLoader(train_set, 12)"},
    "new": {"loader": "loader = DataLoader(train_set, 12 // W, sampler=DistributedSampler(train_set, shuffle=False))"},
}


def said(lines, words):
    return any(words in line for line in lines)


def test_a_long_run_is_cut_short_and_still_reaches_its_last_checkpoint(trees):
    verdict = trees.write(*programs(**LONG)).expect(0)
    assert len(verdict.steps) <= 150
    assert said(verdict.compared, "1 saved checkpoint")
    assert said(verdict.replaced, "its last round")


def test_fewer_epochs_show_although_they_are_skipped(trees):
    trees.write(*programs(**LONG, new={"epochs": "400"})).expect(1, "step-count")


def test_a_script_that_counts_its_epochs_skips_none(trees):
    history = {"before": "seen = []", "report": "seen.append(val); seen[epoch]"}
    assert not said(trees.write(*programs(**LONG, **history)).expect(0).replaced, "its last round")


def test_a_script_that_counts_its_own_batches_gets_them_all(trees):
    counted = "(next(feed) for feed in [iter(loader)] * len(loader))"
    assert not said(trees.write(*programs(**LONG, batches=counted)).expect(0).replaced, "each pass")


def test_a_script_that_looks_up_every_sample_gets_them_all(trees):
    ledger = {"new_epoch": "seen = {}", "step": "opt.step(); seen[len(seen)] = x", "report": "seen[len(loader) - 1]"}
    sources = programs(**{**LONG, **ledger}, new={"new_epoch": f"{NEW['new_epoch']}\nseen = {{}}"})
    assert not said(trees.write(*sources).expect(0).replaced, "each pass")


def test_a_heavy_model_gets_few_small_pictures_and_a_wrong_batch_size_still_shows(trees, monkeypatch):
    monkeypatch.setattr(sizing, "FORWARD_WORK", 2e7)
    monkeypatch.setattr(sizing, "WHOLE_BATCH_WORK", 1e6)
    verdict = trees.write(*programs(**HEAVY)).expect(0)
    assert said(verdict.replaced, "64 x 64")
    assert said(verdict.replaced, "4 samples for each GPU")
    trees.write(*programs(**HEAVY, new={"loader": NEW["loader"].replace(" // W", "")})).expect(1, "batch-size")


def test_a_long_computation_without_a_step_ends_the_runs(trees, monkeypatch):
    monkeypatch.setattr(sizing, "patience", lambda scouted: 5e8)
    assert said(trees.write(*programs(after="while True: net(X.cuda())")).expect(0).unreached, "long computation")


def test_old_may_compute_as_much_as_all_ranks_together(trees, monkeypatch):
    monkeypatch.setattr(sizing, "patience", lambda scouted: 3e8)
    trees.write(
        *programs(new_epoch="model.eval()\nfor _ in range(70): model(X.cuda())\nmodel.train()", **IN_ORDER)
    ).expect(0)


def test_an_evaluation_that_needs_all_its_samples_gets_them_on_the_ranks_too(trees, monkeypatch):
    monkeypatch.setattr(sizing, "WHOLE_BATCH_WORK", 0)
    small = {
        "old": {"loader": "loader = DataLoader(train_set, 8)"},
        "new": {"loader": IN_ORDER["new"]["loader"].replace("12", "8")},
    }
    evaluate = "val = torch.cat([model(x.cuda()) for x, y in val_loader])[11].sum()"
    trees.write(*programs(**small, evaluate=evaluate)).expect(0)


def test_a_script_that_works_on_missing_weights_is_told_so(trees):
    trees.write(*programs(before="torch.load('pretrained.pt')['weight'].shape"))
    assert "weights that are not on this machine" in trees.expect(3, "old-fails").findings[0].advice


def test_the_tiny_model_is_named_and_keeps_the_layers(trees):
    assert said(trees.write(*programs(net=WIDE)).expect(0, tiny_model=True).replaced, "8 channels wide")
    synchronised = WIDE + "\nnet = nn.SyncBatchNorm.convert_sync_batchnorm(net)"
    trees.write(*programs(net=WIDE, new={"net": synchronised})).expect(1, "gradients", tiny_model=True)


def test_the_users_own_small_model(trees):
    factory = "import torch\ndef make(): return torch.nn.Linear(6, 3)"
    trees.write(*programs(net="net = nn.Linear(999, 1)")).write(factory, factory, name="small.py")
    assert said(trees.expect(0, model="small:make").replaced, "by small:make")


def test_missing_data_asks_for_a_setup_file_and_runs_with_one(trees):
    trees.write(*programs(data="train_set = TensorDataset(torch.tensor(np.load('x.npy')), Y[:24])"))
    assert "--setup FILE" in trees.expect(3, "old-fails").findings[0].advice
    setup = trees.folder / "setup.py"
    setup.write_text("import numpy\nnumpy.save('x.npy', numpy.random.randn(24, 6).astype('float32'))")
    trees.expect(0, setup=setup)


def test_a_call_that_no_longer_suits_a_library_is_not_blamed_on_data(trees):
    trees.write(*programs(data="np.load()"))
    assert "Repair OLD" in trees.expect(3, "old-fails").findings[0].advice


def test_loggers_weights_and_a_missing_checkpoint(trees):
    before = """
        import wandb
        from torch.utils.tensorboard import SummaryWriter
        wandb.init(config={'rate': 0.2}); opt.param_groups[0]['lr'] = wandb.config.rate
        writer = SummaryWriter('logs')
        net.load_state_dict(torch.hub.load_state_dict_from_url('file:///nowhere/weights.pth'))
        state = torch.load('resume.pt', map_location='cpu')
        model.load_state_dict(state['model']); opt.load_state_dict(state['optimizer'])
        assert list(range(state['epoch'] + 1, 2)) == [1]
    """
    report = "writer.add_scalar('val', val.item() * {}, epoch)"
    verdict = trees.write(*programs(before=before, report=report.format(1))).expect(0)
    assert all(said(verdict.replaced, name) for name in ("wandb", "tensorboard", "weights.pth", "resume.pt"))
    trees.write(*programs(before=before, report=report.format("W"))).expect(1, "evaluation-results")


def skip_without_torchvision(python):
    if subprocess.run([python, "-c", "import importlib.util as u; exit(not u.find_spec('torchvision'))"]).returncode:
        pytest.skip("torchvision is not installed")


def test_a_subclass_of_cifar_gets_classes_of_equal_size(trees, python):
    skip_without_torchvision(python)
    data = """
        import torchvision
        class Tail(torchvision.datasets.CIFAR10): pass
        assert Tail('data').targets.count(9) == 5000
    """
    trees.write(*programs(data=data)).expect(0)


@pytest.mark.parametrize("dataset", ["CIFAR100('data', download=True", "MNIST('data'", "ImageFolder('data/train'"])
def test_torchvision_datasets_without_their_files(trees, python, dataset):
    skip_without_torchvision(python)
    data = f"""
        from torchvision import datasets, transforms as T
        steps = T.Compose([T.RandomCrop(6), T.ToTensor(), lambda picture: picture[0, 0]])
        train_set = Subset(datasets.{dataset}, transform=steps, target_transform=lambda label: label % 3), range(24))
    """
    assert said(trees.write(*programs(data=data)).expect(0).replaced, "pictures of noise")


@pytest.mark.parametrize("place", ["train.py", "moves.py"])
def test_old_may_pass_async_and_new_may_not(trees, place):
    before, after = (f"def move(x):\n    return x.cuda({name}=True)" for name in ("async", "non_blocking"))

    def write(old, new):
        if place == "moves.py":
            trees.write(old, new, place)
            old = new = "from moves import move"
        loss = "loss = F.cross_entropy(model(move(x)), y)"
        return trees.write(*programs(old={"before": old}, new={"before": new}, loss=loss))

    assert said(write(before, after).expect(0).replaced, "`async=`")
    write(before, before).expect(1, "crash")


def test_data_is_not_blamed_for_a_script_that_does_not_parse(trees):
    (finding,) = trees.write(*programs(before="print 'ready'")).expect(3, "old-fails").findings[:1]
    assert "--python" in finding.advice and "--setup" not in finding.advice


def test_a_cache_that_a_library_fills_as_it_is_imported_is_no_race(trees):
    library = trees.folder / "site-packages" / "fonts.py"
    library.parent.mkdir()
    library.write_text(f"def fill():\n    open({str(trees.folder / 'fonts.json')!r}, 'w').close()\nfill()\n")
    imports = f"sys.path.append({str(library.parent)!r}); import fonts"
    trees.write(*programs(data=imports)).expect(0)
    trees.write(*programs(data=f"{imports}; fonts.fill()")).expect(1, "two-writers")


def test_each_process_has_a_wandb_folder_of_its_own(trees):
    before = "import wandb\nwandb.init()\nassert not wandb.run.resumed\nfolder = {}"
    save = (
        "if R == 0: torch.save(net.state_dict(), folder + '/last.pt')\n"
        "if W > 1: torch.distributed.barrier()\n"
        "net.load_state_dict(torch.load(folder + '/last.pt', map_location='cpu'))"
    )
    sent = "[wandb.run.dir]\nif W > 1: torch.distributed.broadcast_object_list(folder, 0)\nfolder = folder[0]"
    trees.write(*programs(before=before.format(sent), save=save)).expect(0)
    trees.write(*programs(before=before.format("wandb.run.dir"), save=save)).expect(1)
