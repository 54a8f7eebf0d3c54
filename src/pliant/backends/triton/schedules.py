"""Makes the schedule of a mask for one tiling, and keeps it with the mask."""

from typing import Any

import torch
from torch import Tensor

from ...runtime import cuda
from ...runtime.triton_launcher import Gpu, Options
from ...runtime.tuner import is_capturing
from ...sparsity.tile_map import Pair, TileMap, ceil_div
from .kernels.schedule import KINDS, Blocks, Cut, Schedule, list_tiles

NO_MASK = Blocks(0, 0, 0, 0, 0, 0), Schedule(0, 0, 0, 0)
_LISTING = Options(num_warps=8)


def mask_arguments(
    gpu: Gpu, tiles: TileMap, tile: Pair, heads_in_tile: int, keys_are_outer: bool
) -> tuple[Blocks, Schedule]:
    """A kept schedule serves only the stream that wrote it."""
    kept = _kept_in_graph(gpu, tiles) if is_capturing(tiles.planes.device) else tiles.derived
    key = __name__, gpu.stream(), tile, heads_in_tile, keys_are_outer
    if key not in kept:
        kept[key] = _scheduled(gpu, tiles, tile, heads_in_tile, keys_are_outer)
    return kept[key]


def _kept_in_graph(gpu: Gpu, tiles: TileMap) -> dict[Any, Any]:
    """The calls in one graph share their schedules with each other, and with nobody else.

    The mask may die before the graph does, and what a graph computes is not there until it is replayed.
    """
    if not cuda.is_nvidia(tiles.planes.device):
        return {}
    capture = int(cuda.checked(cuda.driver().cuStreamGetCaptureInfo(gpu.stream())[:3]))
    last_capture, kept = tiles.derived.get(__name__, (None, {}))
    if last_capture != capture:
        tiles.derived[__name__] = capture, (kept := {})
    return kept


def _scheduled(
    gpu: Gpu, tiles: TileMap, tile: Pair, heads_in_tile: int, keys_are_outer: bool
) -> tuple[Blocks, Schedule]:
    batch, heads = tiles.planes.shape[:2]
    heads_in_tile = min(heads_in_tile, heads)
    counts = [ceil_div(length, side) for length, side in zip(tiles.lengths, tile, strict=True)]
    outer, inner = reversed(counts) if keys_are_outer else counts
    rows = torch.empty(
        (batch, heads // heads_in_tile, outer, KINDS.value + inner + 1), dtype=torch.int32, device=tiles.planes.device
    )
    blocks, schedule = Blocks(*_strided(tiles.planes), *tiles.block_size), Schedule(*_strided(rows))
    cut = Cut(*tiles.lengths, *tile, heads_in_tile, int(keys_are_outer), rows.shape[1], outer, inner)
    gpu.run(list_tiles, rows.shape[:3].numel(), (schedule, blocks, cut), options=_LISTING)
    return blocks, schedule


def _strided(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    (batch, heads, *_), strides = tensor.shape, tensor.stride()
    return tensor, strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2]
