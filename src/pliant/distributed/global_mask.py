"""Checks the whole sequence's mask in its bit planes. At a million tokens its index lists take half a gigabyte."""

import torch
from torch import Tensor

from ..sparsity.tile_map import TileMap


def check_lists(tiles: TileMap) -> None:
    """Raises if a block list was out of range, which `read_mask` does not do on a GPU."""
    if (tiles.planes[..., 1] & ~tiles.planes[..., 0]).any():
        raise IndexError(f"a block list of the mask has an entry outside the {tiles.grid[1]} key blocks")


def checksum(planes: Tensor) -> int:
    """Hashes the planes by a dot product with fixed random ints."""
    weights = torch.randint(2**62, planes.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu")
    weights = weights.to(planes.device)
    return hash(tuple(int((one_slice * weights).sum()) for one_slice in planes.flatten(0, 1)))
