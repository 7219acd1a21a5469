"""Uses a newly installed package: with NumPy alone, then with PyTorch if its folder is given."""

import importlib.metadata
import importlib.resources
import importlib.util
import sys

import numpy as np

import normkit

assert normkit.__file__.startswith(sys.prefix)
assert normkit.__version__ == importlib.metadata.version("normkit")
assert importlib.resources.files(normkit).joinpath("py.typed").is_file()
assert importlib.util.find_spec("torch") is None

x = np.array([[1, 3], [50, 10]], np.float32)
np.testing.assert_allclose(normkit.layer_norm(x, [2, 4], eps=0), [[-2, 4], [2, -4]], rtol=1e-6)
_, dweight, dbias = normkit.layer_norm_backward(x, x, eps=0)
np.testing.assert_allclose([dweight, dbias], [[49, -7], [51, 13]], rtol=1e-6)

if len(sys.argv) > 1:
    sys.path.append(sys.argv[1])
    torch, ours = importlib.import_module("torch"), importlib.import_module("normkit.torch")
    norm, image = torch.nn.GroupNorm(2, 4), torch.arange(72.0).reshape(2, 4, 3, 3)
    with ours.enable():
        y = norm(image)
        y.sum().backward()
    torch.testing.assert_close(y, norm(image))
    assert ours.call_counts()["group_norm"] == ours.call_counts()["group_norm_backward"] == 1
