"""The tile maps that masks hold, found again from their planes, which are all that an operator is given.

So a compiled call reuses the schedules that back ends have derived, as an eager one does.
"""

import weakref

import torch
from torch import Tensor

from ..torch_internals import current_cuda_stream, is_transforming
from .tile_map import TileMap

_kept: weakref.WeakValueDictionary[tuple[object, ...], TileMap] = weakref.WeakValueDictionary()


def _key(tiles: TileMap) -> tuple[object, ...]:
    planes = tiles.planes
    return planes.data_ptr(), planes.device, planes.shape, tiles.lengths, tiles.block_size


def may_keep(planes: Tensor) -> bool:
    """Not if they are fake or wrapped, nor if each replay of a CUDA graph will write them again."""
    if type(planes) is not Tensor or is_transforming():
        return False
    return not (planes.is_cuda and torch.cuda.is_current_stream_capturing())


def keep(tiles: TileMap) -> None:
    _kept[_key(tiles)] = tiles


def find(tiles: TileMap) -> TileMap:
    """The kept equal of `tiles`, or else `tiles`."""
    # Inductor warms a CUDA graph up on a side stream, and refuses any allocation that outlives that run.
    if tiles.planes.is_cuda and current_cuda_stream(tiles.planes.device.index):
        return tiles
    key = _key(tiles)
    found = _kept.get(key)
    # Planes change their address when they are sent to another process.
    return tiles if found is None or found.is_exposed or _key(found) != key else found
