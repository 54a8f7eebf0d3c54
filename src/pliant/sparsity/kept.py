"""The tile maps that masks hold, found again from their planes, which are all that an operator is given.

So a compiled call reuses the schedules that back ends have derived, as an eager one does.
"""

import weakref
from typing import Any

from torch import Tensor

from ..runtime import cuda, tuner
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
    return not tuner.is_capturing(planes.device)


def derived(tiles: TileMap, stream: int, is_capturing: bool) -> dict[Any, Any]:
    """Where a back end keeps what it computes from the planes. That is ready only on its stream, so key it by that.

    The calls in one CUDA graph share with each other and with nobody else: the mask may die before the graph does, and
    what a graph computes is not there until it is replayed.
    """
    if not is_capturing:
        return tiles.derived
    if not cuda.is_nvidia(tiles.planes.device):
        return {}
    capture = cuda.capture_id(stream)
    last_capture, shared = tiles.derived.get(__name__, (None, {}))
    if last_capture != capture:
        tiles.derived[__name__] = capture, (shared := {})
    return shared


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
