"""`BlockMask`: PyTorch's class, with its index lists made only if somebody asks for them."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from ..compiler.graph import Axis
from .combinators import MaskMod, noop_mask
from .lists import kv_lists, list_blocks, mark_blocks
from .tile_map import Pair, TileMap, as_pair, grid_of, unpack_planes

_KV_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_Q_LISTS = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")
_DQ_ATTRIBUTES = ("dq_write_order", "dq_write_order_full", "dq_kv_order", "dq_kv_order_spt")


def sliced_mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> NoReturn:
    raise RuntimeError(
        "Cannot use mask_mod from a sliced BlockMask: its positions have moved. Set the slice's `.mask_mod` to the "
        "original mask's, with the offset added."
    )


class BlockMask(TorchBlockMask):
    """Which blocks of the score matrix are skipped, partial or full, and the `mask_mod` that decides partial ones.

    It has one truth. A mask from `create_block_mask` holds compact bit planes. Once a `kv_*` list is read or set,
    the lists replace the planes, and any later change to them, in place too, takes effect at the next call. The
    `q_*` lists are derived on request and never read; nor are the `dq_*` attributes.
    """

    _tiles: TileMap | None = None
    _slices: Pair  # the batch size and heads that `_tiles` stands for
    _separate_full_blocks: bool
    _unbuilt_axes: Axis = Axis.NONE  # read by the mod, but given as None to `create_block_mask`
    _has_q_lists: bool = True

    def __init__(
        self,
        seq_lengths: Pair,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None,
        full_kv_indices: Tensor | None,
        q_num_blocks: Tensor | None,
        q_indices: Tensor | None,
        full_q_num_blocks: Tensor | None,
        full_q_indices: Tensor | None,
        BLOCK_SIZE: Pair = (128, 128),
        mask_mod: MaskMod = noop_mask,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | None = None,
        dq_kv_order_spt: bool | None = None,
    ) -> None:
        kv_lists = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices
        q_lists = q_num_blocks, q_indices, full_q_num_blocks, full_q_indices
        super().__init__(seq_lengths, *kv_lists, *q_lists, as_pair(BLOCK_SIZE), mask_mod)
        self.dq_write_order, self.dq_write_order_full = dq_write_order, dq_write_order_full
        self.dq_kv_order, self.dq_kv_order_spt = dq_kv_order, dq_kv_order_spt

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | Pair = 128,
        mask_mod: MaskMod | None = None,
        seq_lengths: Pair | None = None,
        compute_q_blocks: bool = True,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | bool | None = None,
    ) -> BlockMask:
        """A mask from hand-made lists, which are kept and not copied. By default the lengths are the lists' grid."""
        if kv_indices.dim() < 2:
            raise RuntimeError(f"kv_indices needs at least 2 dimensions, got shape {tuple(kv_indices.shape)}")
        size = as_pair(BLOCK_SIZE)
        lengths = seq_lengths or (kv_indices.shape[-2] * size[0], kv_indices.shape[-1] * size[1])
        lists = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices
        mask = cls(lengths, *lists, None, None, None, None, size, noop_mask if mask_mod is None else mask_mod)
        mask.dq_write_order, mask.dq_write_order_full = dq_write_order, dq_write_order_full
        setattr(mask, "dq_kv_order_spt" if isinstance(dq_kv_order, bool) else "dq_kv_order", dq_kv_order)
        mask._has_q_lists = compute_q_blocks
        mask._forget(_Q_LISTS)
        return mask

    @classmethod
    def _from_tiles(
        cls, tiles: TileMap, slices: Pair, block_size: Pair, mask_mod: MaskMod, separate_full_blocks: bool
    ) -> BlockMask:
        mask = cls.__new__(cls)
        vars(mask).update(dict.fromkeys(_DQ_ATTRIBUTES))
        mask._tiles, mask._slices, mask._separate_full_blocks = tiles, slices, separate_full_blocks
        mask.seq_lengths, mask.BLOCK_SIZE, mask.mask_mod = tiles.lengths, block_size, mask_mod
        return mask

    def __getattr__(self, name: str) -> Any:
        if name in _KV_LISTS and self._tiles is not None:
            self._switch_to_lists()
            return getattr(self, name)
        if name in _Q_LISTS:
            return self._derive_q_list(_Q_LISTS.index(name))
        raise AttributeError(f"'BlockMask' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _KV_LISTS:
            self._switch_to_lists()
        elif name == "mask_mod":
            self._forget(["_unbuilt_axes"])
        super().__setattr__(name, value)

    def _forget(self, names: Any) -> None:
        for name in names:
            vars(self).pop(name, None)

    def _switch_to_lists(self) -> None:
        if self._tiles is not None:
            with torch.inference_mode(False):  # the lists outlive whatever mode their first reader is in
                lists = _as_lists(*self._marks())
            vars(self).update(zip(_KV_LISTS, lists, strict=True), _tiles=None)

    def _marks(self) -> tuple[Tensor, Tensor | None]:
        """The partial blocks and the full ones, as bools `[B, H, query blocks, key blocks]`."""
        if self._tiles is None:
            columns = grid_of(self.seq_lengths, as_pair(self.BLOCK_SIZE))[1]
            partial, full = kv_lists(self)
            return mark_blocks(partial, columns)[0], full and mark_blocks(full, columns)[0]
        live, is_full = (
            x.expand(*self._slices, -1, -1) for x in unpack_planes(self._tiles.planes, self._tiles.grid[1])
        )
        return live & ~is_full, is_full if self._separate_full_blocks else None

    def _derive_q_list(self, which: int) -> Tensor | None:
        marks = self._marks()[which // 2] if self._has_q_lists else None
        return None if marks is None else list_blocks(marks.mT)[which % 2]

    @property
    def shape(self) -> tuple[int, ...]:
        slices = self.kv_indices.shape[:-2] if self._tiles is None else self._slices
        return (*slices, *self.seq_lengths)

    def to_dense(self) -> Tensor:
        """int32 `[B, H, query blocks, key blocks]`: 1 where a block is computed."""
        partial, full = self._marks()
        return (partial if full is None else partial | full).int()

    def sparsity(self) -> float:
        """The percentage of blocks that are skipped."""
        computed = self.to_dense()
        return 100 * (1 - computed.count_nonzero().item() / computed.numel()) if computed.numel() else 0.0

    def __repr__(self) -> str:
        name = getattr(self.mask_mod, "__name__", self.mask_mod)
        geometry = f"shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}"
        return f"BlockMask({geometry}, sparsity={self.sparsity():.2f}%, mask_mod={name})"

    def to(self, device: torch.device | str) -> BlockMask:
        """A copy on another device. Tensors that `mask_mod` closes over stay where they are."""
        moved = copy.copy(self)
        vars(moved).update({name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)})
        if self._tiles is not None:
            moved._tiles = TileMap(self._tiles.planes.to(device), self._tiles.lengths, self._tiles.block_size)
        return moved

    def __getitem__(self, index: Any) -> BlockMask:
        """Selects batch entries, heads and query blocks. The result needs a new `mask_mod`."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 3:
            raise IndexError("a BlockMask is indexed by batch, head and query block alone")
        lists = [getattr(self, name) for name in _KV_LISTS]
        sizes = lists[0].shape
        parts = tuple(map(_keeping_dimension, (*parts, *[slice(None)] * 3), sizes))
        lists = [x if x is None else x[parts] for x in lists]
        lengths = self._selected_length(parts[-1], lists[0].shape[-1], sizes[-1]), self.seq_lengths[1]
        return self._with_lists(lists, sliced_mask_mod, lengths)

    def _with_lists(self, lists: list[Any], mask_mod: MaskMod, lengths: Pair) -> BlockMask:
        counts, indices, full_counts, full_indices = lists
        return BlockMask.from_kv_blocks(
            counts, indices, full_counts, full_indices, self.BLOCK_SIZE, mask_mod, lengths, self._has_q_lists
        )

    def _selected_length(self, part: slice | Tensor, selected: int, rows: int) -> int:
        size = as_pair(self.BLOCK_SIZE)[0]
        has_last_row = isinstance(part, slice) and rows - 1 in range(rows)[part]
        return selected * size - (-self.seq_lengths[0] % size if has_last_row else 0)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """The upper left corner."""
        rows, columns = grid_of((new_q_len, new_kv_len), as_pair(self.BLOCK_SIZE))
        lists = _as_lists(*(x if x is None else x[..., :rows, :columns] for x in self._marks()))
        mask = self._with_lists(lists, self.mask_mod, (new_q_len, new_kv_len))
        mask._unbuilt_axes = self._unbuilt_axes
        return mask


def _as_lists(*partial_and_full: Tensor | None) -> list[Any]:
    return [x for marks in partial_and_full for x in ((None, None) if marks is None else list_blocks(marks))]


def _keeping_dimension(part: Any, size: int) -> Any:
    if isinstance(part, Tensor):
        return part.reshape(1) if part.dim() == 0 else part
    if isinstance(part, int):
        first = range(size)[part]
        return slice(first, first + 1)
    return part
