"""The library's dropout in PyTorch's operations. src/math/dropout.h has the generator."""

import torch
from torch import Tensor

from ._call import Settings

ELEMENTS_PER_KEY = 1024
LOW_WORD = (1 << 32) - 1


def signed(number: int) -> int:
    """PyTorch lacks arithmetic on unsigned integers, but its signed ones wrap around alike."""
    return number - (number >> 63 << 64)


def mix(bits: Tensor) -> Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> shift) & (1 << 64 - shift) - 1) * signed(factor)
    return bits


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, so that `manual_seed` and checkpoints repeat it."""
    return torch.randint(2**63 - 1, [1], device=device)


def gain_of(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0


def kept(seed: Tensor, count: int, dropout: float) -> Tensor:
    """Which of so many elements dropout keeps."""
    numbers = torch.arange(count, device=seed.device)
    keys = mix(mix(seed) + numbers // ELEMENTS_PER_KEY * signed(0x9E3779B97F4A7C15))
    bits = (numbers % ELEMENTS_PER_KEY * 0x9E3779B9 + keys) & LOW_WORD
    bits = ((bits ^ bits >> 16) * 0x7FEB352D + (keys >> 32)) & LOW_WORD
    return ((bits ^ bits >> 15) * 0x846CA68B) & LOW_WORD > int(dropout * LOW_WORD)


def drop(how: Settings, x: Tensor, seed: Tensor) -> Tensor:
    rows = x.movedim(1, -1) if how.over_channels else x
    is_kept = kept(seed, x.numel(), how.dropout).view(rows.shape)
    rows = (rows * gain_of(how.dropout)).where(is_kept, 0)
    return rows.movedim(-1, 1) if how.over_channels else rows
