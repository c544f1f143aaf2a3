"""Programs that already use DDP, still run, and train worse."""

import pytest

from tests.rules.support import case
from tests.rules.test_distributed import SAMPLED, WRAP, assert_warnings

GATHER = "parts = [torch.empty_like(out) for _ in range(dist.get_world_size())]\ndist.all_gather(parts, {})\n"
ON_PARTS = "loss = torch.cat(parts).std() + net.head.weight.sum()"
HELD_OUT = "held_out = TensorDataset(torch.ones(8, 4))\nchecks = DataLoader(held_out)"
BARE = "model = Net().cuda()"
BY_HAND = "loss.backward()\nfor weight in model.parameters():\n    dist.all_reduce(weight.grad){}\nopt.step()"
NEW_HEAD = "net.head = nn.Linear(4, 4).cuda()\n"
AGAIN = "opt = torch.optim.SGD(model.parameters(), lr=1)"
REPEATED = "parts = [torch.empty_like(loss)] * dist.get_world_size()\n{}dist.all_gather(parts, loss.detach())"
WORDS = "words = open('labels.txt').read().split()\n"
NUMBERED = "data = TensorDataset(torch.ones(32, 4), torch.tensor([{} for word in words]))\n" + SAMPLED
CLASSES = """\
class Files(torch.utils.data.Dataset):
    def __init__(self):
        self.files, names = os.listdir('data'), set()
        for file in self.files:
            names.add(file.split('_')[0])
        self.numbers = {name: number for number, name in enumerate(names)}
    def __getitem__(self, at):
        return np.load(self.files[at]), self.numbers[self.files[at].split('_')[0]]
data = Files()
"""
SOME = "data = Subset(data, random.sample(range(32), 16))\n" + SAMPLED
IN_TURNS = "itertools.islice(loader, dist.get_rank(), None, dist.get_world_size())"
REDRAW = "nn.init.normal_(net.head.weight)"
NOISE = "for weight in model.parameters():\n    weight.grad += torch.randn_like(weight)"
AUTOCAST = "with torch.cuda.amp.autocast({}):\n    out = model(x)"
RATE = "opt.param_groups[0]['lr']"


def scheduled(name, steps, *expected, size="8"):
    loader = f"size = {size}\n" + SAMPLED.replace("=8", "=size")
    return case(name, *expected, loader=loader, setup=f"torch.optim.lr_scheduler.CosineAnnealingLR(opt, {steps})")


def sampled(arguments, before=""):
    return f"{before}\nsampler = DistributedSampler(data, {arguments})\nloader = DataLoader(data, 8, sampler=sampler)"


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        case("seed-by-rank", "DDP307", loader=sampled("seed=seed", "seed = 3 + dist.get_rank()")),
        case("seed-by-clock", "DDP307", loader=sampled("seed=int(time.time())")),
        case("seed-by-chance", "DDP307", loader=sampled("seed=random.randrange(99)")),
        case("seed-by-a-common-chance", loader=sampled("seed=random.randrange(99)", "random.seed(1)")),
        case(
            "seed-that-is-sent",
            loader=sampled("seed=box[0]", "box = [random.randrange(99)]\ndist.broadcast_object_list(box)"),
        ),
        case("seed-that-is-not-used", loader=sampled("shuffle=False, seed=dist.get_rank()")),
        case("epoch-by-rank", "DDP307", epoch="sampler.set_epoch(epoch + dist.get_rank())"),
        case("local-rank", "DDP307", loader=sampled("dist.get_world_size(), local")),
        case("other-dataset", "DDP307", loader=sampled("seed=0", HELD_OUT).replace("Sampler(data", "Sampler(held_out")),
        case("own-dataset", loader=sampled("seed=0", HELD_OUT)),
        case("global-rank", loader=sampled("dist.get_world_size(), dist.get_rank()")),
        case("dataset-that-changes", "DDP307", after_epoch="data.tensors = [each[:8] for each in data.tensors]"),
        case("loss-divided", "DDP328", loss="loss = F.cross_entropy(out, y) / dist.get_world_size() / 4"),
        case(
            "count-divided",
            loss="count = y.sum()\ndist.all_reduce(count)\nloss = out.sum() / (count / dist.get_world_size())",
        ),
        case(
            "listed-loss-divided",
            "DDP328",
            update="torch.autograd.backward([loss / dist.get_world_size()])\nopt.step()",
        ),
        case("gradients-summed", "DDP328", update=BY_HAND.format("")),
        case("gradients-summed-and-divided", update=BY_HAND.format("\n    weight.grad /= dist.get_world_size()")),
        case("gradients-summed-and-halved", update=BY_HAND.format("\n    weight.grad.div_(2)")),
        case("one-shard-for-all", "DDP307", loader=sampled("dist.get_world_size(), 0")),
        case("no-wrapper", "DDP323", model=BARE),
        case("no-wrapper-and-by-hand", model=BARE, update=BY_HAND.format("")),
        case("a-library-s-wrapper", model=f"import zoo\n{BARE}\nzoo.parallelise(model)"),
        case("torch-s-other-wrapper", model=f"{BARE}\ntorch.distributed.fsdp.fully_shard(model)"),
        case("turns-by-islice", loader="import itertools\nloader = DataLoader(data, 8)", epoch="", walk=IN_TURNS),
        case("copy-divided", after_epoch="shown = loss.detach() / dist.get_world_size()"),
        case("drawn-after-the-wrap", "DDP329", setup=REDRAW),
        case("drawn-with-a-seed-by-rank", "DDP329", top="torch.manual_seed(dist.get_rank())", setup=REDRAW),
        case("drawn-with-one-seed", top="torch.manual_seed(0)", setup=REDRAW),
        case("drawn-and-sent", setup=f"{REDRAW}\ndist.broadcast(net.head.weight, 0)"),
        case("drawn-before-the-wrap", model=f"net = Net().cuda()\n{REDRAW}\n{WRAP}"),
        case("head-after-the-wrap", "DDP323", setup=NEW_HEAD + AGAIN),
        case("head-and-a-new-wrap", setup=f"{NEW_HEAD}{WRAP}\n{AGAIN}"),
        case("noise-on-the-gradients", "DDP329", update=f"loss.backward()\n{NOISE}\nopt.step()"),
        case("noise-from-one-seed", top="torch.manual_seed(0)", update=f"loss.backward()\n{NOISE}\nopt.step()"),
        case("rate-from-its-own-loss", "DDP332", after_epoch=f"{RATE} = loss.item()"),
        case("rate-from-a-common-loss", after_epoch=f"dist.all_reduce(loss)\n{RATE} = loss.item()"),
        scheduled("steps-of-all-samples", "3 * len(data) // size", "DDP350"),
        scheduled("steps-by-a-divided-size", "len(data) // size", "DDP350", size="8 // dist.get_world_size()"),
        scheduled("steps-by-the-loader-s-size", "len(loader.dataset) // (2 * loader.batch_size)", "DDP350"),
        scheduled("steps-of-the-loader", "3 * len(loader)"),
        scheduled("steps-divided-again", "len(data) // size // dist.get_world_size()"),
        scheduled("steps-by-the-whole-batch", "len(data) // (size * torch.cuda.device_count())"),
        case("rate-by-hand", "DDP350", after_epoch=f"{RATE} = epoch / (len(data) / loader.batch_size)"),
        case("steps-only-shown", after_epoch="print(len(data) / loader.batch_size)"),
        case("float16-without-a-scaler", "AMP229", forward=AUTOCAST.format("")),
        case("float16-switched-off", forward=AUTOCAST.format("enabled=False")),
        case("float16-scaled-by-hand", forward=AUTOCAST.format(""), update="(loss * 128).backward()\nopt.step()"),
        case("float16-for-evaluation", after_epoch=AUTOCAST.format("")),
        case("subset-by-chance", "DDP304", loader=SOME),
        case("subset-by-a-common-chance", top="random.seed(0)", loader=SOME),
        case("labels-from-a-set", "DDP304", loader=f"{WORDS}v = list(set(words))\n" + NUMBERED.format("v.index(word)")),
        case("classes-from-a-set", "DDP304", loader=CLASSES + SAMPLED),
        case("classes-from-a-sorted-set", loader=CLASSES.replace("(names)", "(sorted(names))") + SAMPLED),
        case("set-sorted-later", loader=f"{WORDS}v = list(set(words))\nv.sort()\n" + NUMBERED.format("v.index(word)")),
        case("set-of-numbers", loader=f"{WORDS}v = list({{int(w) for w in words}})\n" + NUMBERED.format("v.index(1)")),
        case("size-of-a-set", loader=f"{WORDS}v = list(set(words))\n" + NUMBERED.format("len(v)")),
        case("gathered-into-one", "DDP337", after_epoch=REPEATED.format("")),
        case("gathered-into-a-refilled-list", after_epoch=REPEATED.format("parts[0] = loss.clone()\n")),
        case("gathered", "DDP336", loss=GATHER.format("out") + ON_PARTS),
        case("gathered-with-its-own-part", loss=GATHER.format("out") + f"parts[dist.get_rank()] = out\n{ON_PARTS}"),
        case("gathered-as-targets", loss=GATHER.format("out") + "loss = (out @ torch.cat(parts).t()).mean()"),
        case("gathered-detached", loss=GATHER.format("out.detach()") + ON_PARTS),
    ],
)
def test_warnings(slots, expected):
    assert_warnings(slots, expected)
