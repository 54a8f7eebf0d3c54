"""PyTorch's form of a mask, a list of key blocks for each query block, to and from planes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.dense import raises_on
from ..errors import LengthMismatchError
from ..runtime.cuda import is_nvidia
from . import cuda_kernels
from .tile_map import Pair, TileMap, as_pair, clipped, grid_of, pack_planes


class BlockList(NamedTuple):
    counts: Tensor  # [B, H, rows]
    indices: Tensor  # [B, H, rows, width]; what follows a row's count is junk


def list_blocks(listed: Tensor) -> BlockList:
    """From a bool `[..., rows, columns]`: the listed blocks in ascending order, and then the others likewise."""
    order = torch.argsort(listed.to(torch.int8), dim=-1, descending=True, stable=True)
    return BlockList(listed.sum(-1, dtype=torch.int32).contiguous(), order.int().contiguous())


def mark_blocks(blocks: BlockList, columns: int) -> tuple[Tensor, Tensor]:
    """The inverse of `list_blocks`, and which rows are broken: they list a block that does not exist."""
    counts, indices = blocks.counts[..., None], blocks.indices.long()
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts
    valid = counted & (indices >= 0) & (indices < columns)
    marks = torch.zeros((*valid.shape[:-1], columns + 1), dtype=torch.bool, device=valid.device)
    marks = marks.scatter(-1, torch.where(valid, indices, columns), True)
    return marks[..., :columns], valid.sum(-1) < blocks.counts


def kv_lists(mask: Any) -> tuple[BlockList, BlockList | None]:
    counts, indices = mask.full_kv_num_blocks, mask.full_kv_indices
    full = None if counts is None or indices is None else BlockList(counts, indices)
    return BlockList(mask.kv_num_blocks, mask.kv_indices), full


def tile_map_of(mask: Any, lengths: Pair) -> TileMap:
    """What a mask, ours or PyTorch's, says at this moment."""
    block_size = as_pair(mask.BLOCK_SIZE)
    tiles: TileMap | None = getattr(mask, "_tiles", None)
    if tiles is not None and tiles.lengths == lengths and tiles.block_size == clipped(block_size, lengths):
        return tiles
    return tile_map_of_lists(*kv_lists(mask), lengths, block_size)


def tile_map_of_lists(partial: BlockList, full: BlockList | None, lengths: Pair, block_size: Pair) -> TileMap:
    grid = grid_of(lengths, block_size)
    lists = [_on_grid(blocks, grid, lengths, block_size) for blocks in (partial, full) if blocks is not None]
    device = partial.indices.device
    _check_agreement([tensor for blocks in lists for tensor in blocks], device)
    lists = [BlockList(_compact(counts, grid[0]), _compact(indices, grid[0])) for counts, indices in lists]
    if is_nvidia(device) and not raises_on(device):
        planes = cuda_kernels.pack_lists(lists, grid)
    else:
        planes = _pack_lists(lists, grid[1])
    return TileMap(planes, lengths, clipped(block_size, lengths))


def _on_grid(blocks: BlockList, grid: Pair, lengths: Pair, block_size: Pair) -> BlockList:
    """With a batch and a head dimension, and at least the grid's rows."""
    counts, indices = blocks
    if not 2 <= indices.dim() == counts.dim() + 1 <= 4:
        raise ValueError(
            f"block counts of shape {tuple(counts.shape)} do not go with indices of {tuple(indices.shape)}"
        )
    while indices.dim() < 4:
        counts, indices = counts[None], indices[None]
    if min(counts.shape[2], indices.shape[2]) < grid[0]:
        raise LengthMismatchError(
            f"a mask of lengths {lengths} in blocks of {block_size} needs {grid[0]} rows of block lists, but its "
            f"counts have shape {tuple(counts.shape)} and its indices {tuple(indices.shape)}"
        )
    return BlockList(counts, indices)


def _check_agreement(tensors: list[Tensor], device: torch.device) -> None:
    if any(x.is_floating_point() or x.device != device for x in tensors):
        raise ValueError(f"block lists must be integers on one device, got {[(x.dtype, x.device) for x in tensors]}")
    batch, heads = tensors[1].shape[:2]  # a mask's shape, which calls are checked against, is that of `kv_indices`
    if any(x.shape[0] not in (1, batch) or x.shape[1] not in (1, heads) for x in tensors):
        raise ValueError(f"the block lists disagree on batch size or heads: {[tuple(x.shape) for x in tensors]}")


def _compact(tensor: Tensor, rows: int) -> Tensor:
    shape, strides = tensor.shape, tensor.stride()
    sizes = [min(shape[d], 1) if strides[d] == 0 else shape[d] for d in (0, 1)]
    return tensor if (*sizes, rows) == shape[:3] else tensor[: sizes[0], : sizes[1], :rows]


def _pack_lists(lists: list[BlockList], columns: int) -> Tensor:
    live, broken = mark_blocks(lists[0], columns)
    full = torch.zeros_like(live)
    for blocks in lists[1:]:
        full, also_broken = mark_blocks(blocks, columns)
        broken = broken | also_broken
    if not columns:
        return pack_planes(*torch.broadcast_tensors(live, full))
    if raises_on(broken.device) and broken.any():
        b, h, row = broken.nonzero()[0].tolist()
        raise IndexError(
            f"the block list at batch {b}, head {h}, row {row} has an entry outside the {columns} key blocks, or a "
            f"count beyond its width; the indices have shape {tuple(lists[0].indices.shape)}"
        )
    mark = broken[..., None] & (torch.arange(columns, device=broken.device) == 0)
    return pack_planes((live | full) & ~mark, full | mark)
