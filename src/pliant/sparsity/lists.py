"""PyTorch's form of a mask, a list of key blocks for each query block, to and from planes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.trace.tape import raises_on
from ..errors import LengthMismatchError, ToolchainError, warn_once
from ..runtime.cuda import is_nvidia
from . import cuda_kernels
from .tile_map import Pair, TileMap, as_pair, compact, grid_of, pack_planes

KV_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
Q_LISTS = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")


class BlockList(NamedTuple):
    counts: Tensor  # [B, H, rows]
    indices: Tensor  # [B, H, rows, width]; what follows a row's count is junk


def list_blocks(listed: Tensor) -> BlockList:
    """Lists the true blocks of a bool `[..., rows, columns]` in ascending order, and then the others likewise."""
    order = torch.argsort(listed.to(torch.int8), dim=-1, descending=True, stable=True)
    return BlockList(listed.sum(-1, dtype=torch.int32).contiguous(), order.int().contiguous())


def mark_blocks(blocks: BlockList, columns: int) -> tuple[Tensor, Tensor]:
    """Returns the inverse of `list_blocks`, and which rows are broken: they list a block that does not exist."""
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


class Blocks(NamedTuple):
    """All that a call reads of a mask, ours or PyTorch's, besides its mod."""

    tensors: Sequence[Tensor]  # planes, or entries, or the counts and indices of the partial and perhaps full blocks
    block_size: Pair
    unbuilt: str = ""  # which of "B" and "H" were None when it was created
    tiles: TileMap | None = None  # of the planes, if it is at hand


def check_is_mask(mask: Any) -> None:
    if not hasattr(mask, "seq_lengths"):
        raise TypeError(f"block_mask must be a BlockMask, as create_block_mask returns; got {type(mask).__name__}")


def is_indexed(mask: Any) -> bool:
    return getattr(mask, "_entries", None) is not None


def blocks_of(mask: Any, lengths: Pair) -> Blocks:
    planes, unbuilt = getattr(mask, "_planes", None), getattr(mask, "_unbuilt", "")
    if planes is not None and mask.seq_lengths == lengths:
        tiles = None if torch.compiler.is_dynamo_compiling() else mask._tiles or mask._keep_tiles()
        return Blocks((planes,), mask.BLOCK_SIZE, unbuilt, tiles)
    if is_indexed(mask):
        return Blocks((mask._entries,), mask.BLOCK_SIZE)
    partial, full = kv_lists(mask)
    return Blocks([*partial] if full is None else [*partial, *full], as_pair(mask.BLOCK_SIZE), unbuilt)


def on_grid(tensors: Sequence[Tensor], lengths: Pair, block_size: Pair) -> list[Tensor]:
    """Checks lists, and gives them a batch, heads and the grid's rows, with each expanded dimension back at size 1."""
    rows = grid_of(lengths, block_size)[0]
    lists = [x for blocks in _paired(tensors) for x in _with_slices(blocks)]
    if any(x.shape[2] < rows for x in lists):
        raise LengthMismatchError(
            f"a mask of lengths {lengths} in blocks of {block_size} needs {rows} rows of block lists, but they have "
            f"shapes {[tuple(x.shape) for x in lists]}"
        )
    if any(x.is_floating_point() or x.device != lists[0].device for x in lists):
        raise ValueError(f"block lists must be integers on one device, got {[(x.dtype, x.device) for x in lists]}")
    batch, heads = lists[1].shape[:2]  # a mask's shape, which calls are checked against, is that of `kv_indices`
    if any(x.shape[0] not in (1, batch) or x.shape[1] not in (1, heads) for x in lists):
        raise ValueError(f"the block lists disagree on batch size or heads: {[tuple(x.shape) for x in lists]}")
    return [compact(x if x.shape[2] == rows else x[:, :, :rows]) for x in lists]


def pack(tensors: Sequence[Tensor], lengths: Pair, block_size: Pair) -> Tensor:
    """Returns the planes of lists that are `on_grid`."""
    grid, device = grid_of(lengths, block_size), tensors[0].device
    if is_nvidia(device) and not raises_on(device):
        try:
            return cuda_kernels.pack_lists(_paired(tensors), grid)
        except ToolchainError as error:
            warn_once(f"block lists are packed by slow PyTorch operations, because {error}")
    return _pack_lists(_paired(tensors), grid[1])


def _paired(tensors: Sequence[Tensor]) -> list[BlockList]:
    return [BlockList(*pair) for pair in zip(tensors[::2], tensors[1::2], strict=True)]


def _with_slices(blocks: BlockList) -> BlockList:
    counts, indices = blocks
    if not 2 <= indices.dim() == counts.dim() + 1 <= 4:
        raise ValueError(
            f"block counts of shape {tuple(counts.shape)} do not go with indices of {tuple(indices.shape)}"
        )
    while indices.dim() < 4:
        counts, indices = counts[None], indices[None]
    return BlockList(counts, indices)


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
