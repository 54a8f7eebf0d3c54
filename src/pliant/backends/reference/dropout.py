"""The pattern that `backends/dropout.py` defines, with int64 standing in for uint32."""

import torch
from torch import Tensor

from ..dropout import gain, keep_below
from .tile_grid import Tile

_ROUNDS, _MULTIPLIER, _KEY_STEP = 7, 0xD256D193, 0x9E3779B9
_WORD = 2**32 - 1


def factors(seeds: Tensor, rate: float, tile: Tile, dtype: torch.dtype) -> Tensor:
    """Returns what multiplies each weight of a tile: the gain, or 0."""
    q, kv = tile.positions[2:]
    key, salt = seeds.long()[:, :, None, None].unbind(-1)
    left, right = ((q & ~8) + salt) & _WORD, kv & ~8
    for step in range(_ROUNDS):
        product = left * (_MULTIPLIER - 2**32)  # short by `left << 32`, so that it cannot overflow
        left, right = (((product >> 32) + left) ^ right ^ (key + step * _KEY_STEP)) & _WORD, product & _WORD
    word = torch.where((q & 8) != 0, right, left)
    word = torch.where((kv & 8) != 0, (word << 16 | word >> 16) & _WORD, word)
    return (word < keep_below(rate)).to(dtype) * gain(rate)
