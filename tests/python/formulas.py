"""The norms as their formulas read, in float64, with gradients by autograd."""

import numpy as np
import torch

NORMS = ["layer", "rms", "group", "instance", "batch"]


def normalize(norm, x, weight=None, bias=None, *, axes, groups=None, eps=1e-5):
    """`axes` are those that weight spans."""
    others = [axis for axis in range(x.dim()) if axis not in axes]
    if norm == "instance" and x.dim() == 2:  # a mean over no axes would be over all
        return normalize(norm, x[..., None], weight, bias, axes=axes, eps=eps)[..., 0]
    if norm == "group":
        grouped = x.movedim(axes[0], 1)
        rows = grouped.reshape(x.shape[0], groups, -1)
        normal = (
            normalize("layer", rows, axes=[2], eps=eps).reshape(grouped.shape).movedim(1, axes[0])
        )
    else:
        reduced = {"batch": others, "instance": others[1:]}.get(norm, list(axes))
        centred = x if norm == "rms" else x - x.mean(reduced, keepdim=True)
        normal = centred / (centred.square().mean(reduced, keepdim=True) + eps).sqrt()
    shape = [x.shape[axis] if axis in axes else 1 for axis in range(x.dim())]
    normal = normal if weight is None else normal * weight.reshape(shape)
    return normal if bias is None else normal + bias.reshape(shape)


def exact_results(norm, x, weight, bias, dy, **options):
    """Returns y, dx, dweight and dbias for arrays or tensors."""
    x, weight, bias, dy = (
        (
            a.detach().double() if torch.is_tensor(a) else torch.tensor(np.asarray(a).astype(float))
        ).requires_grad_()
        for a in (x, weight, bias, dy)
    )
    y = normalize(norm, x, weight, bias, **options)
    return [y.detach(), *torch.autograd.grad(y, [x, weight, bias], dy)]


def assert_near(actual, exact, epsilon):
    """Within a few roundings of the largest value."""
    actual = (
        actual.detach().double() if torch.is_tensor(actual) else torch.tensor(actual.astype(float))
    )
    assert actual.shape == exact.shape
    assert (actual - exact).abs().max() <= epsilon * max(exact.abs().max(), 1)
