import pytest
import torch


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.device_count():
        pytest.skip("needs a GPU")
