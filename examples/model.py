"""A small byte-level transformer whose only sense of position is a trained bias, added by `score_mod`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

HEAD_SIZE = 64
REACH = 128  # distances beyond this share one bias


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        heads = width // HEAD_SIZE
        self.project_in, self.project_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        slopes = torch.exp2(-torch.linspace(0, 5, heads))  # each head starts out looking a different way back
        self.bias = nn.Parameter(-slopes[:, None] * torch.arange(REACH + 1))

    def forward(self, x: Tensor, attend: Callable, mask: object) -> Tensor:
        query, key, value = self.project_in(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        bias = self.bias

        def relative_bias(score, b, h, q_idx, kv_idx):
            return score + bias[h, (q_idx - kv_idx).clamp(0, REACH)]

        return self.project_out(attend(query, key, value, relative_bias, mask).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Callable, mask: object) -> Tensor:
        x = x + self.attention(self.norm(x), attend, mask)
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, inputs: Tensor, targets: Tensor, attend: Callable, mask: object) -> Tensor:
        """The mean loss. `attend` has the signature of `flex_attention`, and `mask` is its block mask."""
        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x, attend, mask)
        return nn.functional.cross_entropy(self.predict(x).flatten(0, 1).float(), targets.flatten())
