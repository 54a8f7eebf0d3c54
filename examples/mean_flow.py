"""Trains a small transformer by MeanFlow, which needs a forward-mode derivative through attention at every step.

The data are sine waves of any phase. The model learns the average velocity between two times, so one call turns noise
into a sample.
"""

import argparse
import math

import torch
from torch import Tensor, nn

import pliant

LENGTH, WIDTH, HEADS = 16, 64, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.bias = nn.Parameter(torch.randn(HEADS, LENGTH))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        out = pliant.flex_attention(query, key, value, lambda s, b, h, q, k: s + self.bias[h, (q - k) % LENGTH])
        x = x + self.out(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class AverageVelocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, WIDTH), Block(), Block(), nn.Linear(WIDTH, 1))

    def forward(self, z: Tensor, start: Tensor, end: Tensor) -> Tensor:
        return self.layers(torch.stack(torch.broadcast_tensors(z, end, end - start), -1))[..., 0]


def waves(count: int) -> Tensor:
    return torch.sin(2 * math.pi * (torch.arange(LENGTH) / LENGTH + torch.rand(count, 1)))


def loss_of(model: nn.Module, data: Tensor) -> Tensor:
    noise, (start, end) = torch.randn_like(data), torch.rand(2, len(data), 1).sort(0).values
    start = torch.where(torch.rand_like(end) < 0.5, end, start)
    z, velocity = data.lerp(noise, end), noise - data
    average, change = torch.func.jvp(model, (z, start, end), (velocity, torch.zeros_like(end), torch.ones_like(end)))
    errors = (average - (velocity - (end - start) * change).detach()).square().mean(1)
    return (errors / (errors.detach() + 0.1)).mean()


@torch.no_grad()
def stray_share(model: nn.Module) -> float:
    """Returns the share of the samples' energy that lies outside the data's one frequency."""
    noise = torch.randn(256, LENGTH)
    samples = noise - model(noise, torch.zeros(256, 1), torch.ones(256, 1))
    energy = torch.fft.fft(samples).abs().square().sum(0)
    return 1 - (2 * energy[1] / energy.sum()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AverageVelocity()
        optimizer, before = torch.optim.Adam(model.parameters(), 3e-3), stray_share(model)
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model, waves(32)).backward()
            optimizer.step()
        print(f"stray energy in one-step samples: {before:.2f} -> {stray_share(model):.2f}")


if __name__ == "__main__":
    main()
