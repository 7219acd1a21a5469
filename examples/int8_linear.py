"""Feeds an int8 matrix product from an RMSNorm that quantizes its own output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normkit.torch import functional

TOKENS, WIDTH, OUTPUTS = 128, 768, 3072


class NormAndInt8Linear(nn.Module):
    """For inference. Each token has a scale of its own, and so has each output's row of weights."""

    def __init__(self, norm: nn.RMSNorm, linear: nn.Linear) -> None:
        super().__init__()
        self.norm, self.bias = norm, linear.bias
        weight = linear.weight.detach()
        self.scales = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer((weight / self.scales[:, None]).round().to(torch.int8))

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        shape, weight, eps = self.norm.normalized_shape, self.norm.weight, self.norm.eps
        codes, scales = functional.rms_norm(x, shape, weight, eps, quantize="int8")
        sums = torch._int_mm(codes, self.codes.T)  # exact, in int32
        return torch.addcmul(self.bias, sums * scales, self.scales)


def relative_error() -> float:
    torch.manual_seed(0)
    norm, linear, x = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, OUTPUTS), torch.randn(TOKENS, WIDTH)
    exact = F.linear(norm(x), linear.weight, linear.bias).detach()
    return float((NormAndInt8Linear(norm, linear)(x) - exact).norm() / exact.norm())


if __name__ == "__main__":
    print(f"In int8, {TOKENS} tokens of {WIDTH} are {relative_error():.2%} from float32's result")
