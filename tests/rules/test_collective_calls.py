"""Programs that already use DDP, and call a collective wrongly or replace the weights that DDP averages."""

import pytest

from tests.rules.support import case
from tests.rules.test_distributed import SAMPLED, STEP, WRAP, assert_warnings

ON_FIRST = "if dist.get_rank() == 0:\n    "
ZERO = {
    "top": "from torch.distributed.optim import ZeroRedundancyOptimizer",
    "optimizer": "opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)",
}
TOTAL = "total = torch.zeros(()).cuda()"
SUMMED = f"{STEP}total += loss.detach()\ndist.all_reduce(total)"
UNAWAITED = "dist.all_reduce(loss, async_op=True)\n"
RESNET = "import torchvision\nnet = torchvision.models.resnet18().cuda()\n"
NEW_HEAD = "net.fc = nn.Linear(512, 4).cuda()"
TAKEN = "for p, g in zip(model.parameters(), torch.autograd.grad(loss, list(model.parameters()))):\n    p.grad = g\n"
FIGURE = "figure = torch.tensor(loss.item())"
SEND = "dist.broadcast_object_list"
OWN_SEED = SAMPLED.replace("(data)", "(data, seed=torch.initial_seed())")


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("wrap-on-rank-0", "DDP330", model=f"model = net = Net().cuda()\n{ON_FIRST}{WRAP}"),
        case("wrap-in-both-arms", model=f"net = Net().cuda()\n{ON_FIRST}{WRAP}\nelse:\n    {WRAP}"),
        case("backward-on-rank-0", "DDP330", update=f"{ON_FIRST}loss.backward()\nopt.step()"),
        case("group-on-rank-0", "DDP330", setup=f"{ON_FIRST}dist.new_group([0])"),
        case("group-on-all", setup="dist.new_group([0])"),
        case("group-that-waits-for-its-own", setup=f"{ON_FIRST}dist.new_group([0], use_local_synchronization=True)"),
        case("state-collected-on-rank-0", "DDP330", after_epoch=f"{ON_FIRST}opt.consolidate_state_dict()", **ZERO),
        case("state-collected-on-all", after_epoch="opt.consolidate_state_dict()", **ZERO),
        case("total-in-each-step", "DDP338", setup=TOTAL, update=SUMMED),
        case("total-in-some-steps", "DDP338", setup=TOTAL, update=SUMMED.replace("dist.", "if epoch:\n    dist.")),
        case(
            "total-of-all-epochs",
            "DDP338",
            setup=TOTAL,
            after_epoch="total += loss.detach()\ndist.all_reduce(total)",
        ),
        case(
            "total-of-all-steps-in-each-epoch",
            "DDP338",
            setup=TOTAL,
            update=f"{STEP}total += loss.detach()",
            after_epoch="dist.all_reduce(total)",
        ),
        case("total-made-in-each-step", update=f"{TOTAL}\n{SUMMED}"),
        case(
            "total-made-in-each-epoch",
            epoch=f"sampler.set_epoch(epoch)\n{TOTAL}",
            update=f"{STEP}total += loss.detach()",
            after_epoch="dist.all_reduce(total)",
        ),
        case("total-cleared", setup=TOTAL, update=f"{SUMMED}\ntotal.zero_()"),
        case("total-made-anew", setup=TOTAL, update=f"{SUMMED}\n{TOTAL}"),
        case(
            "total-made-anew-once-reported",
            setup=TOTAL,
            update=f"{STEP}total += loss.detach()\nif epoch:\n    dist.all_reduce(total)\n    {TOTAL}",
        ),
        case("total-averaged", setup=TOTAL, update=f"{SUMMED}\ntotal /= dist.get_world_size()"),
        case("total-averaged-by-the-call", setup=TOTAL, update=SUMMED.replace("(total)", "(total, dist.ReduceOp.AVG)")),
        case("total-cloned", setup=TOTAL, update=SUMMED.replace("(total)", "(shown := total.clone())")),
        case("result-in-a-clone", "DDP347", after_epoch="dist.all_reduce(loss.clone().detach().cuda() / 2)"),
        case("result-in-a-new-tensor", "DDP347", after_epoch="dist.all_reduce(torch.tensor(loss.item()).cuda())"),
        case("result-in-a-moved-copy", "DDP347", after_epoch=f"{FIGURE}\ndist.all_reduce(figure.cuda())"),
        case("result-where-it-was-moved", after_epoch=f"{FIGURE}.cuda()\ndist.all_reduce(figure.cuda())"),
        case("result-in-a-view", after_epoch="dist.all_reduce(loss.detach())"),
        case("result-in-a-new-list", "DDP347", after_epoch="dist.broadcast_object_list([loss.item()])"),
        case("result-of-the-call", "DDP347", after_epoch="print(dist.all_reduce(loss) / 2)"),
        case("result-of-no-interest", after_epoch="dist.all_reduce(torch.tensor([1.0]).cuda())"),
        case("sent-from-a-new-list", after_epoch=f"{ON_FIRST}{SEND}([loss.item()])\nelse:\n    {SEND}(box := [0])"),
        case("source-is-each-rank", "DDP348", after_epoch="dist.broadcast(loss, src=dist.get_rank())"),
        case("target-is-each-local-rank", "DDP348", after_epoch="dist.reduce(loss, local)"),
        case("source-in-turn", after_epoch="for rank in range(dist.get_world_size()):\n    dist.broadcast(loss, rank)"),
        case("source-is-rank-0", after_epoch=f"{ON_FIRST}{SEND}(box, dist.get_rank())\nelse:\n    {SEND}(box, 0)"),
        case("not-awaited", "DDP339", after_epoch=f"{UNAWAITED}print(loss.item())"),
        case("awaited", after_epoch=f"work = {UNAWAITED}work.wait()\nprint(loss.item())"),
        case("awaited-by-a-barrier", after_epoch=f"{UNAWAITED}dist.barrier()\nprint(loss.item())"),
        case("head-after-the-wrap", "DDP323", model=f"{RESNET}{WRAP}\n{NEW_HEAD}"),
        case("head-before-the-wrap", model=f"{RESNET}{NEW_HEAD}\n{WRAP}"),
        case("cast-after-the-wrap", "DDP323", setup="model.to(torch.bfloat16)"),
        case("cast-for-each-evaluation", "DDP323", after_epoch="net.half()\nnet.float()"),
        case("cast-after-training", end="net.half()"),
        case("cast-to-its-own-type", setup="model.float()"),
        case("cast-before-and-after", model=f"net = Net().cuda().half()\n{WRAP}", setup="model.half()"),
        case("cast-of-a-copy", after_epoch="copy.deepcopy(net).half()"),
        case("load-that-assigns", "DDP323", setup="net.load_state_dict(torch.load('m.pt', 'cpu'), assign=True)"),
        case("gradients-taken", "DDP322", update=f"{TAKEN}opt.step()"),
        case("gradients-taken-and-averaged", update=f"{TAKEN}    dist.all_reduce(p.grad)\nopt.step()"),
        case("sampler-takes-no-common-seed", "DDP307", loader=OWN_SEED),
        case("sampler-takes-the-rank-s-seed", "DDP307", top="torch.manual_seed(dist.get_rank())", loader=OWN_SEED),
        case("sampler-takes-a-common-seed", top="torch.manual_seed(1)", loader=OWN_SEED),
    ],
)
def test_warnings(slots, expected):
    assert_warnings(slots, expected)
