"""Code that torch calls for the script: optimizers, schedulers, hooks, autograd functions and datasets."""

import pytest

from tests.rules.support import assert_refused, assert_rewritten, case, model

WHOLE, PLAIN = "DDP132", "!DDP13"
BY_FUNCTION = "schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: {})"
STEPPED = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
QUEUE = """\
class Queued(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer('queue', torch.zeros(5, 4))
    def push(self, keys):
        self.queue.copy_(keys.mean(0))
"""


def optimizer(name, update, *expected):
    top = "class Own(torch.optim.SGD):\n    def step(self):\n        self.move()\n"
    top += f"    def move(self):\n        {update}"
    return case(name, *expected, top=top, optimizer="opt = Own(model.parameters(), lr=0.1)")


def function(gives, inside=False):
    first = "copied = grad.clone()" if "copied" in gives else "pass"
    top = (
        "class Own(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x):\n        return x * 2\n"
        f"    @staticmethod\n    def backward(ctx, grad):\n        {first}\n        return {gives}\n"
    )
    if not inside:
        return {"top": top, "forward": "out = Own.apply(model(x))"}
    top += "class Inner(Net):\n    def forward(self, x):\n        return self.head(Own.apply(self.body(x)))"
    return {"top": top, "model": "model = nn.DataParallel(Inner().cuda())"}


def dataset(name, loading, *expected):
    top = f"class Own(torch.utils.data.Dataset):\n    def __getitem__(self, index):\n        {loading}"
    return case(name, *expected, top=top, loader="loader = DataLoader(Own(), batch_size=8)")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        optimizer("noise", "self.weight.add_(torch.randn_like(self.weight))", WHOLE),
        optimizer("no-noise", "self.weight.add_(self.weight.grad)", PLAIN),
        case("loss-for-the-step", "mean_over_ranks(", update="loss.backward()\nopt.step(loss)"),
        case("hook", WHOLE, setup="opt.register_step_pre_hook(print)"),
        case("random-rate", WHOLE, setup=BY_FUNCTION.format("random.random()"), after_epoch="schedule.step()"),
        case("plain-rate", PLAIN, setup=BY_FUNCTION.format("0.9**step"), after_epoch="schedule.step()"),
        case("rate-by-batch-size", "shard(", setup=BY_FUNCTION.format("step * loader.batch_size")),
        case(
            "rate-by-loss",
            "mean_over_ranks(",
            setup="last = 1\n" + BY_FUNCTION.format("last"),
            update=STEPPED + "last = loss.item()\nschedule.step()",
        ),
        case(
            "own-scheduler",
            WHOLE,
            top="class Own(torch.optim.lr_scheduler.StepLR):\n    def get_lr(self):\n        return [random.random()]",
            setup="schedule = Own(opt, 1)",
            after_epoch="schedule.step()",
        ),
        case("graph-of-gradients", "Replica(", update="loss.backward(create_graph=True)\nopt.step()"),
    ],
)
def test_steps(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("closure", "DDP190", update="loss.backward()\nopt.step(lambda: model(x).sum().backward())"),
        optimizer("second-order", "torch.autograd.grad(self.weight.grad, self.weight)", "DDP190"),
        case("gradient-hook", "DDP198", setup="model.module.head.bias.register_post_accumulate_grad_hook(print)"),
        case("clipped", "DDP198", **function("copied.clamp(-1, 1)", inside=True)),
        case("normalised", "DDP198", **function("grad / grad.norm()", inside=True)),
        case("penalised", "DDP198", **function("grad + ctx.saved_tensors[0].sign()", inside=True)),
        case("squared", "DDP198", **function("grad**2", inside=True)),
        case("only-its-shape", "DDP198", **function("torch.ones_like(grad)", inside=True)),
        case("ignored", "DDP198", **function("ctx.saved_tensors[0] * 2", inside=True)),
    ],
)
def test_what_changes_one_ranks_gradient_needs_a_person(slots, expected):
    assert_refused(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("clipped", "DDP131", **function("copied.clamp(-1, 1)")),
        case("ignored", "DDP131", **function("ctx.saved_tensors[0] * 2")),
        case("reversed", PLAIN, **function("-copied")),
        case("masked-inside", PLAIN, **function("grad * ctx.saved_tensors[0].sign() / grad.size(1)", inside=True)),
        case("shaken-inside", PLAIN, **function("(1 - torch.rand(1).expand_as(grad)) * grad", inside=True)),
        case("centred-inside", PLAIN, **function("torch.zeros_like(grad) + copied - grad.mean()", inside=True)),
        case("hook-on-the-wrapper", WHOLE, setup="model.register_forward_hook(lambda m, x, out: out - out.mean(0))"),
        case("hook-inside", PLAIN, setup="model.module.body.register_forward_hook(lambda m, x, out: out * 2)"),
        case("hook-that-prints", PLAIN, setup="model.register_forward_hook(lambda m, x, out: print(m))"),
        case(
            "buffer-filled-by-a-method",
            "mean_over_ranks(",
            top=QUEUE,
            model="net = Queued().cuda()\nmodel = nn.DataParallel(net)",
            update=STEPPED + "net.push(out.detach())",
        ),
        case("column-of-a-gathered-tensor", "gather_equal(y)", loss="loss = F.mse_loss(out.softmax(0)[:, 0], y)"),
    ],
)
def test_results(slots, expected):
    assert_rewritten(slots, expected)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("gumbel", WHOLE, setup="mix = torch.zeros(4)", forward="out = model(x) * F.gumbel_softmax(mix)"),
        case("weight-dropout", WHOLE, setup="drop = nn.Dropout()", forward="out = model(x) @ drop(torch.eye(4))"),
        case("dropout-of-samples", PLAIN, setup="drop = nn.Dropout()", forward="out = model(drop(x))"),
        case("dropout-of-made-up-samples", PLAIN, after_epoch="print(F.dropout(torch.randn(3, 4)))"),
        case("one-augmentation", WHOLE, forward="out = model(random.choice([torch.sin, torch.cos])(x))"),
        model("inside-the-model", "self.mix = torch.zeros(4)", "x = x * F.gumbel_softmax(self.mix)", PLAIN),
        dataset("pointer", "self.at += 1\n        return self.rows[self.at] + random.random()", WHOLE),
        dataset("stream", "return next(self.rows)", WHOLE),
        dataset("own-generator", "index = self.generator.randint(9)\n        return self.rows[index]", WHOLE),
        dataset("global-generator", "return random.choice(self.rows)", PLAIN),
        dataset("by-index", "self.loaded += 1\n        return self.rows[index]", PLAIN),
    ],
)
def test_what_all_samples_share_comes_from_one_stream(slots, expected):
    assert_rewritten(slots, expected)


def collating(name, line, *expected):
    top = f"seen = [0]\ndef collate(batch):\n    {line}\n    return torch.utils.data.default_collate(batch)"
    return case(name, *expected, top=top, loader="loader = DataLoader(data, batch_size=8, collate_fn=collate)")


CENTRED = "class Own(DataLoader):\n    def __iter__(self):\n        for x, y in super().__iter__():\n            yield "


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        collating("sorts", "batch.sort(key=len)", WHOLE),
        collating("filters", "batch = list(filter(None, batch))", WHOLE),
        collating("leaves-out", "batch = [each for each in batch if each is not None]", WHOLE),
        collating("cuts", "batch = batch[:6]", WHOLE),
        collating("counts", "seen[0] += len(batch)", WHOLE),
        collating("takes-the-first", "batch = [(x - batch[0][0], y) for x, y in batch]", WHOLE),
        collating("asks-the-first", "batch = [[each[at] for at in range(len(batch[0]))] for each in batch]", PLAIN),
        collating("scales-each", "batch = [(x / 2, y) for x, y in batch]", PLAIN),
        case("subclass", WHOLE, "!WholeBatches(", top=CENTRED + "x - x.mean(0), y", loader="loader = Own(data, 8)"),
        case("subclass-counts", WHOLE, "!WholeBatches(", top=CENTRED + "x / len(x), y", loader="loader = Own(data, 8)"),
        case("subclass-picks", WHOLE, "!WholeBatches(", top=CENTRED + "x - x[0], y", loader="loader = Own(data, 8)"),
        case("subclass-scales", PLAIN, top=CENTRED + "x / 255, y", loader="loader = Own(data, 8)"),
        case(
            "dataset-fetches-a-batch",
            WHOLE,
            "!WholeBatches(",
            top="class Rows(TensorDataset):\n    def __getitems__(self, at):\n        return data[at]",
            loader="loader = DataLoader(Rows(), 8, collate_fn=tuple)",
        ),
        case("plain-subclass", PLAIN, top=CENTRED + "x, y", loader="loader = Own(data, 8)"),
    ],
)
def test_a_loader_that_looks_across_samples_gets_the_whole_batch(slots, expected):
    assert_rewritten(slots, expected)


SAVES = "torch.save(model.state_dict(), 'a.pt')"
HOOK = f"class Hook:\n    def end(self):\n        {SAVES}\n"
TEE = "class Tee:\n    def write(self, text):\n        open('log.txt', 'a').write(text)\n"
WARNED, GUARDED = ("DDP170", "!is_main_process"), (f"if is_main_process():\n            {SAVES}",)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("function", *WARNED, top=f"import library\ndef work():\n    {SAVES}", after_epoch="library.retry(work)"),
        case("standard-output", *WARNED, top=f"{TEE}sys.stdout = Tee()"),
        case("copy", *GUARDED, top=f"{HOOK}hook = copy.deepcopy(Hook())", after_epoch="hook.end()"),
        case(
            "copy-with-a-model",
            *WARNED,
            top=f"{HOOK}first = Hook()\nfirst.net = Net()\nhook = copy.deepcopy(first)",
            after_epoch="hook.end()",
        ),
        case("library-base", *WARNED, top="import library\n" + HOOK.replace(":", "(library.Hook):", 1) + "Hook()"),
        case("never-called", "!DDP170", top=f"{HOOK}hook = copy.deepcopy(Hook())"),
        case(
            "delegated",
            *GUARDED,
            top=f"{HOOK}class Outer:\n    hook = Hook()\n    def __getattr__(self, name):\n"
            "        return getattr(self.hook, name)",
            after_epoch="Outer().end()",
        ),
        case(
            "registered-subclass",
            *GUARDED,
            top="HOOKS = {}\nclass Base:\n    def __init_subclass__(cls, name):\n        HOOKS[name] = cls\n"
            + HOOK.replace(":", "(Base, name='last'):", 1),
            after_epoch="HOOKS[sys.argv[1]]().end()",
        ),
    ],
)
def test_a_write_in_code_that_no_call_names(slots, expected):
    assert_rewritten(slots, expected)
