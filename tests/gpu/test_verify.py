"""`verify --device cuda` compares in float32, and runs NEW once more in real half precision."""

import pytest

from ddpmigrate.verify import Settings, render, verify
from ddpmigrate.verify.verdict import Weight
from tests.support import write
from tests.verify.scripts import programs
from tests.verify.test_apex import AUTOCAST, NATIVE, apex


def from_apex(loss):
    return programs({**apex(), "loss": loss}, {**NATIVE, "loss": AUTOCAST + loss})


MEAN = "loss = F.cross_entropy(model(x), y)"
DEEP = {
    "data": "train_set = TensorDataset(torch.randn(24, 64, 16, 16, generator=g), Y[:24])",
    "net": """
        torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
        layers = [each for _ in range(16) for each in (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())]
        net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    """,
    "evaluate": "val = torch.ones(())",
}
PAIRS = {
    "fast-convolutions": (programs(**DEEP), 0, set()),
    "mean": (programs(loss=MEAN), 0, set()),
    "sum": (programs(loss=MEAN.replace("y)", "y, reduction='sum')")), 1, {"gradients"}),
    "every-step-overflows-at-first": (from_apex(MEAN + " * 30"), 0, set()),
    "two-types": (
        from_apex("loss = x[:, :3].clone().addmm_(model(x), torch.eye(3).cuda()).norm(dim=1).mean()"),
        1,
        {"half-precision"},
    ),
    "a-variance-overflows": (from_apex("loss = (model(x) * 1000).var(1).mean() / 1e6"), 3, {"half-precision"}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_verdict(name, tmp_path):
    (old, new), exit_code, checks = PAIRS[name]
    write({"old/train.py": old.encode(), "new/train.py": new.encode()}, tmp_path)
    verdict = verify(tmp_path / "old/train.py", tmp_path / "new/train.py", Settings(device="cuda"), tmp_path)
    decisive = {finding.check for finding in verdict.findings if finding.weight is not Weight.NOTE}
    assert any(each.check == "gpu-noise" for each in verdict.findings) == ("gradients" in checks)
    assert verdict.exit_code == exit_code and decisive >= checks, render(verdict, "text")
