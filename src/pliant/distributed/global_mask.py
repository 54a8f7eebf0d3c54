"""Reads the mask of the whole sequence as bit planes. At a million tokens its index lists take half a gigabyte."""

from typing import Any

import torch
from torch import Tensor

from ..sparsity.tile_map import TileMap
from ..torch_ops.masks import read_mask


def tiles_of(mask: Any) -> tuple[TileMap, str]:
    """As `read_mask`, but a broken list raises on every device."""
    tiles, unbuilt = read_mask(mask)
    if (tiles.planes[..., 1] & ~tiles.planes[..., 0]).any():
        raise IndexError(f"a block list of the mask has an entry outside the {tiles.grid[1]} key blocks")
    return tiles, unbuilt


def checksum(planes: Tensor) -> int:
    """A product with a fixed random vector, which wraps around."""
    weights = torch.randint(2**62, planes.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu")
    weights = weights.to(planes.device)
    return hash(tuple(int((one_slice * weights).sum()) for one_slice in planes.flatten(0, 1)))
