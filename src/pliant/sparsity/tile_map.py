"""The form of a mask that kernels read."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import LengthMismatchError
from ..torch_internals import writes_to

WORD = 32  # blocks in one word of a plane

Pair = tuple[int, int]  # for the queries, then for the keys


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def as_pair(block_size: int | Pair) -> Pair:
    pair = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(pair) != 2 or pair[0] < 1 or pair[1] < 1:
        raise ValueError(f"BLOCK_SIZE must be a positive integer or a pair of them, got {block_size}")
    return pair[0], pair[1]


def grid_of(lengths: Pair, block_size: Pair) -> Pair:
    return ceil_div(lengths[0], block_size[0]), ceil_div(lengths[1], block_size[1])


def clipped(block_size: Pair, lengths: Pair) -> Pair:
    """Returns the size of the same blocks, with no side beyond its length."""
    return min(block_size[0], lengths[0] or 1), min(block_size[1], lengths[1] or 1)


class TileMap:
    """Two bits for each block, and the schedules that back ends derive from them.

        live  full
         0     0    skipped
         1     0    partial: `mask_mod` decides each position
         1     1    full: `mask_mod` is not asked
         0     1    only in a row's first block: its list had an entry past the grid, so its queries give NaN

    Attributes:
        planes: int32 `[B, H, query blocks, words, 2]`, contiguous: the live word, then the full word. Key block `j` is
            bit `j % 32` of word `j // 32`, and spare bits are zero. `B` and `H` may be 1, and then broadcast.
        block_size: `clipped` to the lengths.
    """

    def __init__(self, planes: Tensor, lengths: Pair, block_size: Pair) -> None:
        self.planes, self.lengths, self.block_size = planes, lengths, block_size
        self.slices: Pair = planes.shape[0], planes.shape[1]
        self.forget_schedules()

    @property
    def grid(self) -> Pair:
        return grid_of(self.lengths, self.block_size)

    def forget_schedules(self) -> None:
        self._kept: dict[Any, Any] = {}
        self._captured: tuple[Any, dict[Any, Any]] = None, {}

    def schedules(self, capture: int | None = 0) -> dict[Any, Any]:
        """Returns where a back end keeps what it derives. That is ready only on its stream, so key it by the stream.

        Nothing is kept for planes that have ever been written in place, since a graph's replay may repeat the write
        unseen. The calls in one graph share with each other alone: the mask may die before the graph does, and what a
        graph computes is not there until it is replayed.

        Args:
            capture: the number of the graph that is being captured, 0 if there is none, or None if it has no number.
        """
        writes = writes_to(self.planes)
        if capture == 0:
            return {} if writes else self._kept
        if capture is None or writes < 0:
            return {}
        if self._captured[0] != (capture, writes):
            self._captured = (capture, writes), {}
        return self._captured[1]


def compact(x: Tensor) -> Tensor:
    """Returns a view with the batch and the heads back at size 1 where they are expanded."""
    for dimension in 0, 1:
        if x.stride(dimension) == 0 and x.shape[dimension] > 1:
            x = x.narrow(dimension, 0, 1)
    return x


def flat_size(lengths: Pair, block_size: Pair) -> int:
    """Returns the last size of flat planes, `[B, H, flat_size]`, which is their form outside a `TileMap`.

    Tracers specialise on a dimension of 1, as the rows and the words of a short mask are. A flat size is never 1.
    """
    rows, columns = grid_of(lengths, block_size)
    return 2 * rows * ceil_div(columns, WORD)


def tile_map_of(flat: Tensor, extents: Sequence[int], block_size: Pair, device: torch.device) -> TileMap:
    """Kernels trust a tile map's shape, and flat planes may come from a file."""
    (batch, heads, q_len, kv_len), shape = extents, tuple(flat.shape)
    lengths, block_size = (q_len, kv_len), as_pair(block_size)
    fits = shape[2:] == (flat_size(lengths, block_size),) and shape[0] in (1, batch) and shape[1] in (1, heads)
    if not fits or flat.dtype != torch.int32 or flat.device != device:
        raise LengthMismatchError(
            f"a mask's planes, {flat.dtype} of shape {shape} on {flat.device}, do not fit {tuple(extents)} in blocks "
            f"of {block_size} on {device}"
        )
    planes = unflattened(compact(flat).contiguous(), lengths, block_size)
    return TileMap(planes, lengths, clipped(block_size, lengths))


def unflattened(flat: Tensor, lengths: Pair, block_size: Pair) -> Tensor:
    rows, columns = grid_of(lengths, block_size)
    return flat.view(flat.shape[0], flat.shape[1], rows, ceil_div(columns, WORD), 2)


def empty_planes(slices: Pair, grid: Pair, device: torch.device) -> Tensor:
    return torch.empty((*slices, grid[0], ceil_div(grid[1], WORD), 2), dtype=torch.int32, device=device)


def pack_planes(live: Tensor, full: Tensor) -> Tensor:
    """Packs two bool tensors `[..., key blocks]` into planes."""
    words = ceil_div(live.shape[-1], WORD)
    bits = torch.nn.functional.pad(torch.stack([live, full], -2), (0, words * WORD - live.shape[-1]))
    shifted = bits.unflatten(-1, (words, WORD)).int() << torch.arange(WORD, dtype=torch.int32, device=live.device)
    return shifted.sum(-1, dtype=torch.int32).transpose(-1, -2).contiguous()


def trimmed(planes: Tensor, columns: int) -> Tensor:
    """Returns a copy whose spare bits are zero."""
    used = (columns - WORD * torch.arange(planes.shape[-2], device=planes.device)).clamp(max=WORD)
    return planes & ((1 << used) - 1).int()[:, None]


def unpack_planes(planes: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Unpacks planes into the bool tensors `live` and `full`, `[..., columns]`."""
    bits = planes.transpose(-1, -2)[..., None] >> torch.arange(WORD, dtype=torch.int32, device=planes.device) & 1
    live, full = bits.flatten(-2)[..., :columns].bool().unbind(-2)
    return live, full
