import pytest

from tests.rules.support import assert_left_alone, assert_refused, assert_rewritten, case, script
from tests.support import assert_sound, migrate

FORWARDING = """\
class Wrapper(nn.DataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)
"""
OPTIONAL = "multi = len(sys.argv) > 1\nmodel = Net().cuda()\nif multi:\n    model = nn.DataParallel(model)"
THREAD_BATCHNORM = """\
class SharedNorm(nn.BatchNorm1d):
    def __data_parallel_replicate__(self, context, copy_id):
        self.copy_id = copy_id
class WithCallback(nn.DataParallel):
    def replicate(self, module, device_ids):
        return super().replicate(module, device_ids)
"""


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(script(model="model = Net().cuda()"), id="one-gpu"),
        pytest.param(script(model="model = Net()  # nn.DataParallel(model)\nprint('DataParallel')"), id="only-words"),
        pytest.param(script(top="def DataParallel(m): return m", model="model = DataParallel(Net())"), id="own-name"),
        pytest.param(script(optimizer="", update="print(loss)"), id="evaluation"),
        pytest.param(script(optimizer="", setup="model.eval()", update="loss.backward()"), id="saliency"),
    ],
)
def test_left_alone(source):
    assert_left_alone(source)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "plain",
            "DistributedDataParallel(Net().cuda(), device_ids=local_device_ids())",
            "init_distributed()",
            "destroy_process_group()",
            "!nn.DataParallel",
            "!find_unused_parameters",
        ),
        case("moved-after", "DistributedDataParallel(Net().cuda(),", model="model = nn.DataParallel(Net()).cuda()"),
        case(
            "moved-next", "DistributedDataParallel(Net().cuda(),", model="model = nn.DataParallel(Net())\nmodel.cuda()"
        ),
        case("never-moved", "Net().to(local_device())", model="model = nn.DataParallel(Net())"),
        case("old-ids-go", "![0, 1]", "!output_device", model="model = nn.DataParallel(Net().cuda(), [0, 1], 0)"),
        case("by-keyword", "DistributedDataParallel(Net()", model="model = nn.DataParallel(module=Net().cuda())"),
        case("class-in-a-variable", "DistributedDataParallel(", model="wrap = nn.DataParallel\nmodel = wrap(Net())"),
        case(
            "gpu-count-guard",
            "get_world_size() > 1",
            model="model = Net().cuda()\nif torch.cuda.device_count() > 1:\n    model = nn.DataParallel(model)",
        ),
        case(
            "guard-the-other-way-round",
            "get_world_size() == 1",
            model="model = Net().cuda()\nif sys.argv[1]:\n    pass\nelse:\n    model = nn.DataParallel(model)",
        ),
        case(
            "unwrapped-on-the-same-option",
            "model.module if multi or get_world_size() > 1 else model",
            model=OPTIONAL,
            end="torch.save((model.module if multi else model).state_dict(), 'last.pt')",
        ),
        case(
            "unwrapped-by-another-comparison",
            "if torch.cuda.device_count() == 1 and get_world_size() == 1:",
            model="model = Net().cuda()\nif torch.cuda.device_count() > 1:\n    model = nn.DataParallel(model)",
            end="if torch.cuda.device_count() == 1:\n    core = model\nelse:\n    core = model.module",
        ),
        case(
            "unwrapped-for-another-reason",
            "if (multi or get_world_size() > 1) and epoch == 2:",
            model=OPTIONAL,
            after_epoch="if multi and epoch == 2:\n    print(model.module)",
        ),
        case("option-with-another-use", "if multi:\n    print", model=OPTIONAL, end="if multi:\n    print(model)"),
        case(
            "never-a-second-wrapper",
            "if (torch.cuda.device_count() > 1 or get_world_size() > 1) and (not isinstance(",
            model="model = Net().cuda()\n"
            "if torch.cuda.device_count() > 1 and not isinstance(model, nn.DataParallel):\n"
            "    model = nn.DataParallel(model)",
        ),
        case(
            "isinstance-with-a-tuple",
            "isinstance(model, (nn.DataParallel, nn.Sequential, DistributedDataParallel))",
            end="print(isinstance(model, (nn.DataParallel, nn.Sequential)))",
        ),
        case(
            "a-library-s-function-named-like-a-helper",
            "!get_world_size2",
            model=OPTIONAL,
            top="import settings\nprint(settings.get_world_size())",
        ),
        case(
            "spare-layer",
            "find_unused_parameters=True",
            model="net = Net()\nnet.spare = nn.Linear(1, 1)\nmodel = nn.DataParallel(net.cuda())",
        ),
        case("frozen-later", "find_unused_parameters=True", setup="model.module.body.requires_grad_(False)"),
        case(
            "frozen-copy",
            "!find_unused_parameters",
            setup="ema = copy.deepcopy(model.module)\nfor p in ema.parameters():\n    p.requires_grad_(False)",
        ),
        case(
            "frozen-teacher",
            "teacher = Replica(",
            setup="teacher = nn.DataParallel(Net().cuda().requires_grad_(False))",
            loss="loss = F.mse_loss(out, teacher(x))",
        ),
        case(
            "forwarding-subclass",
            "class Wrapper(DistributedDataParallel)",
            top=FORWARDING,
            model="model = Wrapper(Net().cuda())",
        ),
        case(
            "plain-batchnorm-stays",
            "!SyncBatchNorm",
            "!sync_batchnorm",
            model="model = nn.DataParallel(nn.Sequential(Net(), nn.BatchNorm1d(4)).cuda())",
        ),
        case(
            "thread-batchnorm",
            "native_sync_batchnorm(",
            "DDP104",
            top=THREAD_BATCHNORM,
            model="model = WithCallback(nn.Sequential(Net(), SharedNorm(4)).cuda())",
        ),
        case("time-major", "WholeBatchDDP(", "dim=1", model="model = nn.DataParallel(Net().cuda(), dim=1)"),
        case(
            "functional",
            "out = model(x)",
            "average_gradients(opt)",
            model="model = Net().cuda()",
            forward="out = nn.parallel.data_parallel(model, x)",
        ),
        *(
            case(
                f"subclass-of-{bases}",
                f"class Own({bases.replace('nn.DataParallel', 'DistributedDataParallel')})",
                top=f"class Plain:\n    pass\nclass Block(nn.Module):\n    pass\nclass Own({bases}):\n    pass",
                model="model = Own(Net().cuda())",
            )
            for bases in ("Plain, nn.DataParallel", "nn.DataParallel, Plain", "Block, nn.DataParallel")
        ),
        case(
            "functional-with-a-seed",
            "seed_ranks_apart()\nfor epoch",
            model="torch.manual_seed(0)\nmodel = Net().cuda()",
            forward="out = nn.parallel.data_parallel(nn.Sequential(model, nn.Dropout()), x)",
        ),
        case(
            "functional-with-a-figure-that-lasts",
            "DDP13",
            model="model = Net().cuda()\nlast = 0",
            forward="out = nn.parallel.data_parallel(model, x) - last\nlast = out.detach().mean(0)",
            after_epoch="if loss.item() < 0.1:\n    break",
        ),
        case(
            "isinstance",
            "isinstance(model, DistributedDataParallel)",
            end="core = model.module if isinstance(model, nn.DataParallel) else model",
        ),
        case(
            "isinstance-in-the-whole-batch-loop",
            "WholeBatchDDP(",
            forward="out = model(x.flip(0))",
            end="if isinstance(model, nn.DataParallel):\n    torch.save(model.module.state_dict(), 'a.pt')\n"
            "else:\n    torch.save(model.state_dict(), 'a.pt')",
        ),
        case(
            "exact-type",
            "hasattr(model, 'module')",
            end="core = model.module if type(model) is nn.DataParallel else model",
        ),
        case("pickled", "DDP180", "!torch.save(model,", end="torch.save(model, 'model.pt')"),
        case(
            "moved-to-the-cpu-to-save",
            "copy.deepcopy(model.module).cpu()",
            after_epoch="torch.save(model.module.cpu().state_dict(), 'last.pt')\nmodel.cuda()",
        ),
    ],
)
def test_rewritten(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    "first", ["model = spread(Net().cuda())", "model = nn.DataParallel(Net().cuda())\nspread(Net().cuda())"]
)
def test_a_wrap_moves_its_model_if_any_of_its_runs_needs_that(first):
    top = "def spread(net):\n    return nn.DataParallel(net)"
    assert_rewritten({"top": top, "model": f"{first}\nspare = spread(Net())"}, ["(net.to(local_device())"])


def test_sync_batchnorm_on_request():
    assert_rewritten({}, ["SyncBatchNorm.convert_sync_batchnorm(Net().cuda())"], sync_bn=True)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case(
            "own-scatter",
            "DDP103",
            top="class Lopsided(nn.DataParallel):\n    def scatter(self, *given):\n        return given",
            model="model = Lopsided(Net().cuda())",
        ),
        case(
            "backward-inside-forward",
            "DDP103",
            top="class Net(Net):\n    def forward(self, x):\n        self.head(self.body(x)).mean().backward()",
            loss="",
            update="opt.step()\nopt.zero_grad()",
        ),
        case("handed-to-map", "DDP103", model="(model,) = map(nn.DataParallel, [Net().cuda()])"),
        case(
            "axis-bound-elsewhere",
            "DDP103",
            model="import functools\nwrap = functools.partial(nn.DataParallel, dim=1)\nmodel = wrap(Net().cuda())",
        ),
        case("reads-device-ids", "DDP103", setup="shares = [8 for each in model.device_ids]"),
        case("by-name", "DDP106", end="wrapped = model.__class__.__name__ == 'DataParallel'"),
        case(
            "pickles-an-inner-wrapper",
            "DDP181",
            model="model = Net().cuda()\nmodel.body = nn.DataParallel(model.body)",
            end="torch.save(model, 'model.pt')",
        ),
    ],
)
def test_refused(slots, expected):
    assert_refused(slots, expected)


def test_a_test_inside_a_forced_one_is_not_evaluated_on_several_ranks():
    wrap = "if type(ids) is list:\n    if len(ids) > 1:\n        model = nn.DataParallel(model)"
    assert_rewritten(
        {"top": "ids = json.loads(sys.argv[1])", "model": f"model = Net().cuda()\n{wrap}"},
        ["if type(ids) is list or get_world_size() > 1:\n    if get_world_size() > 1 or len(ids) > 1:"],
    )


def test_a_wrap_for_models_that_have_none_is_not_migrated_by_a_second_run():
    wrapped = "def {}(net):\n    if not isinstance(net, nn.DataParallel):\n"
    wrapped += "        net = nn.DataParallel(net)\n    return net\n"
    assert_rewritten(
        {
            "top": wrapped.format("for_training") + wrapped.format("for_testing"),
            "model": "model = for_training(Net().cuda())",
            "end": "print(for_testing(model)(torch.ones(2, 4)))",
        },
        ["DistributedDataParallel(net"],
    )


def test_a_loader_that_is_sharded_already_is_not_sharded_again():
    first = migrate(script(loader="loader = DataLoader(data, batch_size=8, sampler=range(32))"))
    added = b"\nprint(nn.DataParallel(Net().cuda())(torch.ones(2, 4)))\n"
    assert first.code().count("shard(") == 1
    assert migrate({"train.py": first.after["train.py"] + added}).code().count("shard(") == 1


@pytest.mark.parametrize(
    "wrapping",
    [
        "model = nn.DataParallel(model).cuda()",
        "model = nn.DataParallel(model).cuda()\n    teacher = nn.DataParallel(Net()).cuda()",
        "model = nn.DataParallel(model.cuda())",
        "model.cuda()\n    model = nn.DataParallel(model)",
        "model = nn.DataParallel(model)\n    model.cuda()\n    weights = weights.cuda()",
    ],
)
def test_a_branch_for_gpus_that_several_processes_now_take_runs_on_a_cpu(wrapping):
    model = f"model, weights = Net(), torch.ones(4)\nif torch.cuda.is_available():\n    {wrapping}"
    assert_rewritten({"model": model}, ["!model.cuda()", "!).cuda()", "!weights.cuda()", "model.to(local_device())"])


def test_a_model_of_one_of_two_classes_that_one_arm_moves_and_the_other_wraps():
    chosen = "class Other(Net):\n    pass\nmodel = Net() if sys.argv[1] else Other()\n"
    wrapped = "if sys.argv[2]:\n    model = model.cuda()\nelse:\n    model = nn.DataParallel(model).cuda()"
    assert_rewritten({"model": chosen + wrapped}, ["= DistributedDataParallel(", "!Replica"])


def test_a_saved_record_that_loses_its_wrapper_is_still_read():
    end = "state = {'net': model}\ntorch.save(state, 'a.pt')\ntorch.save(state['net'].module, 'b.pt')"
    assert_rewritten({"end": end}, ["getattr(model, 'module', model)", "torch.save(unwrapped(state['net']), 'b.pt')"])


def subclass(signature, passed, given):
    top = f"class Own(nn.DataParallel):\n    def __init__(self, {signature}):\n        super().__init__({passed})"
    return {"top": top, "model": f"model = Own({given})"}


def test_a_subclass_keeps_the_arguments_of_its_own_constructor():
    slots = subclass("net, gpus, label", "net, device_ids=gpus", "Net().cuda(), [0, 1], label='a'")
    assert_rewritten(slots, ["Own(Net().cuda(), [0, 1], label='a')", "__init__(net, device_ids=local_device_ids())"])


@pytest.mark.parametrize(
    "slots",
    [subclass("**given", "**given", "module=Net().cuda()"), subclass("gpus, net", "net, gpus", "[0, 1], Net()")],
)
def test_a_subclass_whose_first_argument_is_not_the_model_needs_a_person(slots):
    assert_refused(slots, ["DDP103"])


def test_apex_s_wrapper_is_not_pickled_as_torch_s():
    wrap = "import apex\ntorch.distributed.init_process_group()\nmodel = apex.parallel.DistributedDataParallel(Net())"
    assert_rewritten(
        {"model": wrap, "end": "torch.save(model, 'model.pt')"}, ["DDP180", "getattr(model, 'module', model)"]
    )


def test_keys_gain_their_prefix_whenever_the_model_is_wrapped():
    wrap = "gpus = json.loads(sys.argv[1])\nmodel = Net().cuda()\n{0}\n        model = nn.DataParallel(model)"
    tests = "if type(gpus) is list:\n    if len(gpus) > 1:"
    end = f"state = torch.load('a')\n{tests}\n        state = {{'module.' + k: v for k, v in state.items()}}"
    expected = ["if get_world_size() > 1 or len(gpus) > 1:\n        state ="]
    assert_rewritten({"model": wrap.format(tests), "end": end}, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("forward", "DDP103", setup="model.forward = model.module.forward"),
        case("forward-of-a-copy", "DDP103", setup="twin = copy.copy(model.module)\ntwin.forward = model.forward"),
        case("gather", "DDP103", setup="model.gather = lambda parts, device: sum(parts)"),
        case("loaded-during-training", "DDP190", after_epoch="model = torch.load('best.pt')['net']"),
    ],
)
def test_a_wrapper_that_is_changed_or_replaced_needs_a_person(slots, expected):
    assert_refused(slots, expected)


@pytest.mark.parametrize(
    "net", ["nn.Sequential(Net(), nn.SyncBatchNorm(4))", "nn.SyncBatchNorm.convert_sync_batchnorm(Net())"]
)
def test_a_synchronised_batchnorm_wakes_up(net):
    assert_rewritten({"model": f"model = nn.DataParallel({net}.cuda())"}, ["DDP128"])


def test_an_early_backward_hook_that_clips_needs_a_person():
    hook = "model.module.head.register_full_backward_pre_hook(lambda layer, given: (given[0].clamp(-1, 1),))"
    assert_refused({"setup": hook}, ["DDP198"])


def test_a_call_that_may_make_one_of_several_wrappers():
    model = "model = (Mine if len(sys.argv) > 1 else nn.DataParallel)(Net().cuda())"
    assert_refused({"top": "class Mine(nn.DataParallel):\n    pass", "model": model}, ["DDP103"])


def test_the_functional_form_still_takes_a_batch_to_the_gpu():
    source = script(model="model = Net().cuda()", forward="out = nn.parallel.data_parallel(model, (x,))")
    assert "model(*(x,))" in migrate(source).code()
    outcome = migrate(source.replace("x.cuda(), y.cuda()", "x, y.cuda()"))
    assert "model(*map_tensors(lambda tensor: tensor.to(local_device()), (x,)))" in outcome.code()
    assert_sound(outcome)
