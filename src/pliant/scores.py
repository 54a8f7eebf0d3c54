"""Common score mods. Each is the plain function that you would write, and compiles as yours would."""

import torch
from torch import Tensor

from .sparsity.combinators import ScoreMod

__all__ = ["alibi", "relative_bias", "retention", "sigmoid", "soft_cap"]


def alibi(heads: int) -> ScoreMod:
    """Subtracts the distance, times a slope for each head: 1/2, 1/4 and so on to 1/256, if there are eight.

    Heads beyond the greatest power of two get the slopes in between, as in the ALiBi paper.
    """
    if heads < 1:
        raise ValueError(f"heads must be positive, got {heads}")
    regular = 1 << (heads.bit_length() - 1)

    def penalise(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        rank = torch.where(h < regular, 2 * h + 2, 2 * (h - regular) + 1).to(score.dtype)
        return score - torch.exp2(rank * (-4 / regular)) * (q_idx - kv_idx).abs()

    return penalise


def soft_cap(cap: float) -> ScoreMod:
    """Squeezes scores smoothly into `(-cap, cap)`."""
    if not cap > 0:
        raise ValueError(f"cap must be positive, got {cap}")
    return lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)


def relative_bias(table: Tensor) -> ScoreMod:
    """Adds `table[h, reach + q_idx - kv_idx]`, from a table `[H, 2 * reach + 1]` that may be trained.

    Keys further away than `reach` share the table's ends.
    """
    if table.dim() != 2 or table.shape[1] % 2 == 0:
        raise ValueError(f"table must have the shape [H, 2 * reach + 1], got {tuple(table.shape)}")
    reach = table.shape[1] // 2
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx).clamp(-reach, reach) + reach]


def sigmoid(bias: float) -> ScoreMod:
    """For `softmax=False`: each key weighs `sigmoid(score + bias)`. The usual bias is `-log(length)`."""
    return lambda score, b, h, q_idx, kv_idx: torch.sigmoid(score + bias)


def retention(decays: Tensor) -> ScoreMod:
    """For `softmax=False`: a key weighs its score times `decays[h] ** distance`. The decays `[H]` may be trained."""
    return lambda score, b, h, q_idx, kv_idx: score * torch.exp2(torch.log2(decays[h]) * (q_idx - kv_idx).abs())
