"""Mistakes that no gradient of a short run shows: schedules, clipping, shards and results in files."""

import pytest

from tests.verify.scripts import programs, row

SCHEDULER = "sched = torch.optim.lr_scheduler.{}"
LATE = SCHEDULER.format("MultiStepLR(opt, [100, 150])")
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {}); opt.step()"
PREDICT = "out = torch.cat([model(x.cuda()) for x, y in val_loader]); val = 0 * out.mean()"
TWO_STREAMS = """
    class Streams:
        def __len__(self):
            return 2
        def __iter__(self):
            order = torch.Generator().manual_seed(epoch)
            halves = [torch.randperm(12, generator=order).view(2, 6) + start for start in (0, 12)]
            return iter(torch.cat(halves[R::W], 1).tolist())
"""


def scheduled(name, written):
    made = {"optimizer": SCHEDULER.format(written), "report": "sched.step(*[val][: 'Plateau' in repr(sched)])"}
    return [
        row(f"{name} kept", **{**made, "optimizer": made["optimizer"].replace("// W", "")}),
        row(f"{name} divided", "scheduler", **made),
    ]


def written(name, checks, statement):
    """`W` spoils the result in NEW."""
    save = f"import pickle\nif R == 0: {statement}"
    common = {"evaluate": PREDICT, "report": ""}
    return [row(f"{name} kept", **common, save=save.replace("W", "1")), row(f"{name} off", checks, **common, save=save)]


@pytest.mark.parametrize(
    ("sources", "wanted"),
    [
        *scheduled("a step size", "StepLR(opt, 300 // W)"),
        *scheduled("a late fall", "LambdaLR(opt, lambda at: 1 if at < 5000 // W else 0.1)"),
        *scheduled("a patience", "ReduceLROnPlateau(opt, patience=10 // W)"),
        row("stepped by rank 0", "scheduler", optimizer=LATE, report="if R == 0: sched.step()"),
        row(
            "stepped for each batch",
            "scheduler",
            optimizer=LATE,
            report="sched.step()",
            new={"step": "opt.step(); sched.step()"},
        ),
        row("a scheduler lost", "scheduler", old={"optimizer": LATE, "report": "sched.step()"}, new={"report": ""}),
        row("short batches left out", loss="if len(x) * W < 12:\n    continue\nloss = F.cross_entropy(model(x), y)"),
        row("clipping kept", step=CLIP.format("50")),
        row("clipping divided", "clipping", step=CLIP.format("50 / W")),
        row("clipping lost", "clipping", old={"step": CLIP.format("50")}),
        row(
            "a shard for good",
            "fixed-shards",
            epochs="4",
            new={"loader": "loader = DataLoader(Subset(train_set, range(R, 24, W)), 6, shuffle=True)"},
        ),
        row(
            "each GPU had its stream",
            data=TWO_STREAMS,
            loader="loader = DataLoader(train_set, batch_sampler=Streams())",
        ),
        *written("an array", "checkpoint-values", "np.save('out.npy', out[::W].cpu().numpy())"),
        *written("a pickle", "checkpoint-values", "pickle.dump({'out': out / W}, open('out.pkl', 'wb'))"),
        *written("a table", "evaluation-results", "open('out.csv', 'a').write(f'{epoch},{out.mean() / W:.4f}')"),
    ],
)
def test_verdict(trees, sources, wanted):
    trees.write(*sources).expect(*wanted)


def test_a_scheduler_that_only_rank_0_stepped_before_too(trees):
    _, new = programs(optimizer=LATE, report="if R == 0: sched.step()")
    trees.write(new, new).expect(0)
