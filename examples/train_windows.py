"""Trains a small Swin-like model, whose windows share a trained table of biases, with pliant and then with SDPA.

The task needs that bias: each image has two marks in one window, and the class is the direction from one to the other.
"""

import argparse
import time

import torch
from torch import Tensor, nn

import pliant

SIDE, HEAD_SIZE = 7, 32
DIRECTIONS = [(0, 1), (1, 0), (0, -1), (-1, 0)]


def with_pliant(query: Tensor, key: Tensor, value: Tensor, table: Tensor, index: Tensor) -> Tensor:
    return pliant.flex_attention(query, key, value, lambda score, b, h, q, k: score + table[index[q, k], h])


def with_sdpa(query: Tensor, key: Tensor, value: Tensor, table: Tensor, index: Tensor) -> Tensor:
    bias = table[index].permute(2, 0, 1).contiguous().to(query.dtype)
    return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=bias[None])


class Block(nn.Module):
    def __init__(self, width: int, attend) -> None:
        super().__init__()
        self.attend, self.table = attend, nn.Parameter(torch.randn((2 * SIDE - 1) ** 2, width // HEAD_SIZE))
        self.norm, self.qkv, self.out = nn.RMSNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        row, column = torch.arange(SIDE**2) // SIDE, torch.arange(SIDE**2) % SIDE
        index = (row[:, None] - row + SIDE - 1) * (2 * SIDE - 1) + column[:, None] - column + SIDE - 1
        self.register_buffer("index", index)

    def forward(self, windows: Tensor) -> Tensor:
        heads = [x.unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for x in self.qkv(self.norm(windows)).chunk(3, 2)]
        windows = windows + self.out(self.attend(*heads, self.table, self.index).transpose(1, 2).flatten(2))
        return windows + self.mlp(windows)


class Classifier(nn.Module):
    def __init__(self, width: int, layers: int, attend) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(2, width), nn.Linear(width, len(DIRECTIONS))
        self.blocks = nn.Sequential(*[Block(width, attend) for _ in range(layers)])

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(windows)).amax(1))


def batch_of(windows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    labels = torch.randint(len(DIRECTIONS), (windows,), device=device)
    first = torch.randint(1, SIDE - 1, (windows, 2), device=device)
    marks = torch.stack([first, first + torch.tensor(DIRECTIONS, device=device)[labels]], 1)
    return nn.functional.one_hot(marks[..., 0] * SIDE + marks[..., 1], SIDE**2).mT, labels


def train(attend, device: torch.device, steps: int) -> tuple[float, float]:
    """Returns the last accuracy, and the milliseconds of a step in the second half."""
    torch.manual_seed(0)
    width, layers, windows, dtype = (
        (64, 1, 64, torch.float32) if device.type == "cpu" else (128, 4, 4096, torch.bfloat16)
    )
    model = Classifier(width, layers, attend).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2 if device.type == "cpu" else 2e-3, fused=True)
    batches, times = [batch_of(windows, device) for _ in range(steps)], []
    for inputs, labels in batches:
        start = time.perf_counter()
        logits = model(inputs.to(dtype))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        accuracy = (logits.argmax(1) == labels).float().mean().item()  # which also waits for the device
        times.append(1000 * (time.perf_counter() - start))
    return accuracy, torch.tensor(times[steps // 2 :]).median().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps, device = parser.parse_args().steps, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if steps < 1:
        parser.error("--steps must be positive")
    for name, attend in ("pliant", with_pliant), ("SDPA", with_sdpa):
        accuracy, milliseconds = train(attend, device, steps)
        print(f"{name}: accuracy {accuracy:.2f}, {milliseconds:.1f} ms a step")


if __name__ == "__main__":
    main()
