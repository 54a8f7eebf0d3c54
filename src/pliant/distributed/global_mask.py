"""Reads the mask of the whole sequence as bit planes. At a million tokens its index lists take half a gigabyte."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ..sparsity.lists import blocks_of
from ..sparsity.tile_map import TileMap, tile_map_of
from ..torch_ops.masks import as_planes


def tiles_of(mask: Any) -> tuple[TileMap, str]:
    """The mask's blocks as they are now, and which of its batch and heads were left out."""
    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, as create_block_mask returns; got {type(mask).__name__}")
    blocks = blocks_of(mask, mask.seq_lengths)
    blocks = as_planes(blocks, mask.seq_lengths) if len(blocks.tensors) > 1 else blocks
    planes = blocks.tensors[0]
    tiles = tile_map_of(planes, (*planes.shape[:2], *mask.seq_lengths), blocks.block_size, planes.device)
    if (tiles.planes[..., 1] & ~tiles.planes[..., 0]).any():
        raise IndexError(f"a block list of the mask has an entry outside the {tiles.grid[1]} key blocks")
    return tiles, blocks.unbuilt


def checksum(planes: Tensor) -> int:
    """A product with a fixed random vector, which wraps around."""
    weights = torch.randint(2**62, planes.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu")
    weights = weights.to(planes.device)
    return hash(tuple(int((one_slice * weights).sum()) for one_slice in planes.flatten(0, 1)))
