"""Trains an LSTM cell with LayerNorm to recall the first symbol of a sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normkit.torch

SYMBOLS, LENGTH, WIDTH, BATCH = 4, 6, 32, 32


class LayerNormLSTMCell(nn.Module):
    """Normalizes what the input and the state each add to the gates, and the memory when read."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.from_input, self.from_state = (
            nn.Sequential(
                nn.Linear(size, 4 * width, bias=False), normkit.torch.LayerNorm(4 * width)
            )
            for size in (inputs, width)
        )
        self.memory_norm = normkit.torch.LayerNorm(width)

    def forward(self, x: Tensor, state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        write, keep, read, news = (self.from_input(x) + self.from_state(state)).chunk(4, dim=-1)
        # The 1 makes a new cell keep most of its memory.
        memory = (keep + 1).sigmoid() * memory + write.sigmoid() * news.tanh()
        return read.sigmoid() * self.memory_norm(memory).tanh(), memory


def train(steps: int = 30) -> list[float]:
    """Returns the loss at each step."""
    torch.manual_seed(0)
    cell, head = LayerNormLSTMCell(SYMBOLS, WIDTH), nn.Linear(WIDTH, SYMBOLS)
    optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=1e-2)
    losses = []
    for _ in range(steps):
        sequence = torch.randint(SYMBOLS, (LENGTH, BATCH))
        state = memory = torch.zeros(BATCH, WIDTH)
        for x in F.one_hot(sequence, SYMBOLS).float():
            state, memory = cell(x, state, memory)
        loss = F.cross_entropy(head(state), sequence[0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    first, *_, last = train()
    print(f"The loss goes from {first:.3f} to {last:.3f}")
