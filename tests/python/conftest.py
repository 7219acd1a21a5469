import pytest
import torch

import normkit.torch


@pytest.fixture(autouse=True)
def _ask_for_our_cuda_kernels():
    """Or the tests on a GPU would be tests of PyTorch."""
    normkit.torch.use_cuda_kernels(torch.cuda.is_available())
