"""The two functions of apex's extension of this name, at any hidden size."""

from torch import Tensor

from . import fused_layer_norm_cuda

__all__ = ["ln_bwd", "ln_fwd"]


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> list[Tensor]:
    """Returns [y, mu, rsigma]; y has gamma's type."""
    return fused_layer_norm_cuda.forward_affine_mixed_dtypes(x, gamma.shape, gamma, beta, eps)


def ln_bwd(
    dy: Tensor,
    x_or_y: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """Returns [dx, dgamma, dbeta], and then the last two again as partial sums of one part."""
    if beta is None and memory_efficient:
        raise RuntimeError("beta is required with memory_efficient")
    beta = gamma.new_zeros(gamma.shape) if beta is None else beta
    unused_eps = 0  # rsigma holds it
    dx, *sums = fused_layer_norm_cuda.backward_affine(
        dy, mu, rsigma, x_or_y, gamma.shape, gamma, beta, unused_eps, memory_efficient
    )
    return [dx, *sums, *(total.to(rsigma.dtype, copy=True).view(1, -1) for total in sums)]
