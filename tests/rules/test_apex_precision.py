"""Operations that autocast treats otherwise than apex. The rewrites run in real float16, on the CPU."""

import textwrap

import pytest
import torch

from tests.rules.apex_support import migrate, run
from tests.rules.test_apex_shapes import project

MODEL = """
from apex import amp
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)
        self.norm = torch.nn.LayerNorm(4)
        self.register_buffer("rates", torch.tensor([1, 0.5, 0.3, 0.1]))
    def forward(self, x):
        h = self.body(x)
{forward}
        return self.head(h)
model = Net().cuda()
{before}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level={level}, loss_scale=8.0)
for x, y in batches(12):
    x, y = x.cuda(), y.cuda()
    out = model(x)
    loss = F.cross_entropy(out, y)
    optimizer.zero_grad()
    BACKWARD
    optimizer.step()
{after}
"""
PRODUCT = """
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, table):
        ctx.table = table
        return h.mm(table)
    @staticmethod
    def backward(ctx, gradient):
        return gradient.mm(ctx.table.t()), None
"""
POSITIONS = "h = h * torch.einsum('ik,kj->ij', 5000 + x, self.rates.diag()).cos()"
VARIANCE = "h = h * 1000\nh = h / (h.var(1, keepdim=True) + 1e-5).sqrt()"


def program(forward="pass", top="", before="", after="", level="'O1'", **modules):
    forward, after = textwrap.indent(forward, " " * 8), textwrap.indent(after, " " * 4)
    return project(top, MODEL.format(forward=forward, before=before, after=after, level=level), **modules)


def rewritten(files, **options):
    migration, after = migrate(files, **options)
    assert migration.programs[-1].status == "migrated", migration.findings
    assert migrate(after)[1] == after
    return after["train.py"].decode().split("def widened")[-1]


WRONG_IN_FLOAT16 = {
    "positions": program(POSITIONS),
    "positions-in-a-model-that-ran-before": program(POSITIONS, before="model(torch.ones(4, 4).cuda())"),
    "scores-cast-by-hand": program("big = h.float() * 500\nh = h + torch.einsum('id,jd->ij', big, big) / 500**2"),
    "a-power": program("h = h * (self.rates.diag() * 30).matrix_power(4).sum(0) / 1e6"),
    "variance": program(VARIANCE),
    "variance-in-a-model-that-ran-before": program(VARIANCE, before="model(torch.ones(4, 4).cuda())"),
    "epsilon": program("h = h + (h * 0 / (torch.std(h * 0, 1, keepdim=True) + 1e-8)).detach()"),
    "distances": program("d = h.float().pow(2).sum(1).repeat(4, 1)\nd.addmm_(h, h.t(), alpha=-2)\nh = h + d / 9"),
    "custom-backward": program("h = Product.apply(h, self.rates.diag())", PRODUCT),
}


@pytest.mark.parametrize("name", WRONG_IN_FLOAT16)
def test_stays_as_precise_as_it_was(name, tmp_path):
    files = WRONG_IN_FLOAT16[name]
    old, new = run(files, tmp_path / "old"), run(migrate(files)[1], tmp_path / "new", in_float16=True)
    assert len(old.updates) == 3
    torch.testing.assert_close(new.updates, old.updates, rtol=0.02, atol=0.005)


@pytest.mark.parametrize(
    "files",
    [
        program("h = torch.einsum('id,jd->ij', h.relu(), h)"),
        program(
            "q, k = einops.rearrange(h, 'a b -> b a').chunk(2)\nh = h + torch.einsum('ij,ij', q, k)", "import einops"
        ),
        program(POSITIONS, before="amp.register_half_function(torch, 'einsum')"),
        program(f"{POSITIONS}\n{VARIANCE}", level="'O2'"),
        program("h = h / self.body.weight.var()"),
        program(after="print(out.argmax(1).cpu(), out.max(1)[1].cpu(), out.topk(2).indices.cpu())"),
        program("h = Product.apply(h, self.rates)", PRODUCT.replace("gradient.mm(ctx.table.t())", "gradient.neg()")),
    ],
)
def test_what_autocast_does_alike_is_left_alone(files):
    assert "AMP217" not in {each.code for each in migrate(files)[0].findings}
    assert ".float().cpu()" not in rewritten(files)


@pytest.mark.parametrize(
    ("after", "wanted"),
    [
        ("print(out.max(1)[0].cpu())", "out.max(1)[0].float().cpu()"),
        ("print(out.sort().values.flip(0).cpu())", "flip(0).float().cpu()"),
        ("print(out.cpu(), y.float())", "out.float().cpu()"),
        ("print(out.cpu().float(), out.float().t().cpu())", "print(out.cpu().float(), out.float().t().cpu())"),
        ("print(out.to(torch.long).cpu())", "widened(out.to(torch.long)).cpu()"),
        ("print(out.std().item())", "out.float().std()"),
        ("print(out.cpu().numpy().std())", "out.float().cpu().numpy().std()"),
        ("print(out.double().abs().cpu(), out.abs().cpu())", "out.double().abs().cpu(), widened(out.abs()).cpu()"),
        ("print([part.cpu() for part in out.topk(2)])", "widened(part).cpu()"),
        ("print(out.atan().cpu())", "widened(out.atan()).cpu()"),
        ("print(F.hardsigmoid(out).sum())", "autocast():\n        print(F.hardsigmoid("),
        ("print(abs(out).ravel().sum())", "autocast():\n        print(abs("),
        ("hits = (out > 0).type_as(out)\nprint(hits.sum())", "autocast():\n        print(hits.sum())"),
        ("hits = (out > 0).to(out.dtype)\nprint(hits.sum())", "autocast():\n        print(hits.sum())"),
        ("ids = torch.flatten(y)\nprint(ids.to(out.dtype), ids.t().cpu())", "widened(ids.t()).cpu()"),
        ("import filters\nprint(filters.blur(out).cpu())", "widened(filters.blur(out)).cpu()"),
        ("import metrics\nmetrics.dice(out)", "autocast():\n        metrics.dice(out)"),
        ("import metrics\nmetrics.Dice().update(out)", "autocast():\n        metrics.Dice().update(out)"),
        ("print((out.argmax(1) == y).sum(), out.gt(0).sum())", "update(8.0)\n    print((out.argmax"),
        ("print(torch.dot(out[0], x[0, :3]))", "autocast():\n        print(torch.dot("),
    ],
)
def test_results_leave_as_float32(after, wanted):
    assert wanted in rewritten(program(after=after))


def test_what_a_hook_keeps_is_float16_too():
    hook = "seen = []\ndef keep(layer, inputs, output):\n    seen.append(output.relu())\n"
    before, after = hook + "model.body.register_forward_hook(keep)", "print(seen[-1].sum(), seen[-1].cpu())"
    code = rewritten(program(before=before, after=after))
    assert "autocast():\n        print(seen[-1].sum(), widened(seen[-1]).cpu())" in code


def test_a_layer_that_gives_float32_is_not_narrowed_again():
    assert "without_autocast(torch.einsum)" in rewritten(program("h = torch.einsum('id,jd', [self.norm(h)] * 2)"))


def test_a_function_that_moves_labels_too_keeps_their_type(tmp_path):
    top = "def to_numpy(tensor):\n    return tensor.detach().cpu().numpy()\n"
    files = program(top=top, after="assert (to_numpy(out).dtype, to_numpy(y).dtype) == ('float32', 'int64')")
    assert run(migrate(files)[1], tmp_path, in_float16=True).updates


def test_the_decorators_of_newer_torch_name_the_device():
    code = rewritten(WRONG_IN_FLOAT16["custom-backward"], target_torch=(2, 4))
    assert '@staticmethod\n    @torch.amp.custom_bwd(device_type="cuda")\n    def backward' in code.replace("'", '"')


@pytest.mark.parametrize(
    ("look", "is_stale"),
    [("print(model(x))", True), ("with torch.no_grad(): print(model(x))", False), ("print(network()(x))", False)],
)
def test_a_pass_just_before_the_step_left_old_weights_in_apex(look, is_stale):
    files = program()
    files["train.py"] = files["train.py"].replace(b"    optimizer.step()", f"    {look}\n    optimizer.step()".encode())
    assert any("past the step" in each.message for each in migrate(files)[0].findings) == is_stale


LAYER = "def spread(h):\n    return h.var(1, keepdim=True)\n"
IN_HALF = "from layers import spread\nif __name__ == '__main__':\n    spread(network().half()(torch.ones(4, 4)))\n"
SETUP_CONTEXT = "    @staticmethod\n    def setup_context(ctx, inputs, output):\n        ctx.table = inputs[1]\n"


@pytest.mark.parametrize(
    "files",
    [
        program(POSITIONS, before="model = torch.jit.script(model)"),
        program("h = h / spread(h)", "from layers import spread\n", layers=LAYER, demo=IN_HALF),
        program("h = h + torch.ones(4, 4).addmm_(h, h)"),
        program("h = Product.apply(h, self.rates.diag())", PRODUCT + SETUP_CONTEXT),
    ],
)
def test_where_no_edit_is_safe_the_line_is_named(files):
    migration, _ = migrate(files)
    assert [each.code for each in migration.findings if not each.fixed and each.severity != "note"] == ["AMP214"]
