"""`BlockMask`: PyTorch's class, with its index lists made only if somebody asks for them."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from ..compiler.stored_mod import StoredMod
from ..runtime.cuda import is_capturing
from ..torch_internals import are_plain, is_transforming
from . import pytrees, restore_mask, storage
from .combinators import MaskMod, noop_mask, sliced_mask_mod
from .lists import KV_LISTS, Q_LISTS, kv_lists, list_blocks, mark_blocks
from .tile_map import Pair, TileMap, as_pair, compact, grid_of, tile_map_of, unflattened, unpack_planes

_DQ_ATTRIBUTES = ("dq_write_order", "dq_write_order_full", "dq_kv_order", "dq_kv_order_spt")


class BlockMask(TorchBlockMask):
    """Which blocks of the score matrix are skipped, partial or full, and the `mask_mod` that decides partial ones.

    It has one truth. A mask from `create_block_mask` holds compact bit planes. Once a `kv_*` list is read or set,
    the lists replace the planes, and any later change to them, in place too, takes effect at the next call. The
    `q_*` lists are derived on request and never read; nor are the `dq_*` attributes.
    """

    _planes: Tensor | None = None  # flat, and expanded to the mask's batch size and heads
    _entries: Tensor | None = None  # of an index mask, which has neither planes nor lists
    _tiles: TileMap | None = None  # a view of the planes, kept from call to call for the sake of its schedules
    _keeps_tiles: bool = True  # false if a graph may write the planes again, unseen
    _unbuilt: str = ""  # as in `Blocks`
    _separate_full_blocks: bool = True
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
        if kv_indices.dim() < 2:
            raise RuntimeError(f"kv_indices needs at least 2 dimensions, got shape {tuple(kv_indices.shape)}")
        if (full_kv_num_blocks is None) != (full_kv_indices is None):
            raise ValueError("full_kv_num_blocks and full_kv_indices must be both provided or omitted")
        self.seq_lengths, self.BLOCK_SIZE, self.mask_mod = seq_lengths, as_pair(BLOCK_SIZE), mask_mod
        self.kv_num_blocks, self.kv_indices = kv_num_blocks, kv_indices
        self.full_kv_num_blocks, self.full_kv_indices = full_kv_num_blocks, full_kv_indices
        self._has_q_lists = q_indices is not None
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
        """Returns a mask from hand-made lists, which are kept and not copied.

        By default the lengths are the lists' grid.
        """
        size = as_pair(BLOCK_SIZE)
        rows, columns = (0, 0, *kv_indices.shape)[-2:]
        lengths = seq_lengths or (rows * size[0], columns * size[1])
        lists = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices
        mask = cls(lengths, *lists, None, None, None, None, size, noop_mask if mask_mod is None else mask_mod)
        mask.dq_write_order, mask.dq_write_order_full = dq_write_order, dq_write_order_full
        setattr(mask, "dq_kv_order_spt" if isinstance(dq_kv_order, bool) else "dq_kv_order", dq_kv_order)
        mask._has_q_lists = compute_q_blocks
        return mask

    @classmethod
    def _from_planes(
        cls, planes: Tensor, lengths: Pair, block_size: Pair, mask_mod: Any, unbuilt: str, separate_full_blocks: bool
    ) -> BlockMask:
        mask = object.__new__(cls)
        mask.seq_lengths, mask.BLOCK_SIZE, mask.mask_mod = lengths, block_size, mask_mod
        mask._unbuilt, mask._separate_full_blocks = unbuilt, separate_full_blocks
        mask._adopt(planes)
        return mask

    def _adopt(self, planes: Tensor) -> None:
        """Takes planes that have just been made. Each replay of a graph makes them again, which counts as a write."""
        self._planes, self._tiles, self._keeps_tiles = planes, None, not torch.compiler.is_compiling()
        if self._keeps_tiles and are_plain([planes]) and is_capturing(planes.device):
            torch.autograd.graph.increment_version(planes)

    def _keep_tiles(self) -> TileMap | None:
        planes: Any = self._planes
        if self._keeps_tiles and are_plain([planes]) and not is_transforming():
            tiles = tile_map_of(planes, self.shape, self.BLOCK_SIZE, planes.device)
            if tiles.planes.data_ptr() == planes.data_ptr():  # a copy would miss later writes
                self._tiles = tiles
        return self._tiles

    def __getattr__(self, name: str) -> Any:
        if name in KV_LISTS and self._planes is not None:
            self._switch_to_lists()
            return getattr(self, name)
        if name in Q_LISTS:
            return self._derive_q_list(Q_LISTS.index(name))
        if name in _DQ_ATTRIBUTES:
            return None
        raise AttributeError(f"'BlockMask' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in KV_LISTS or name in ("seq_lengths", "BLOCK_SIZE"):  # planes hold for one grid alone
            self._switch_to_lists()
        elif name == "mask_mod":
            self._unbuilt = ""
        object.__setattr__(self, name, value)

    def _switch_to_lists(self) -> None:
        if self._planes is not None:
            lists = self._lists()
            self._planes = self._tiles = None
            self.kv_num_blocks, self.kv_indices, self.full_kv_num_blocks, self.full_kv_indices = lists

    def _lists(self) -> list[Any]:
        if self._planes is None:
            return [self.kv_num_blocks, self.kv_indices, self.full_kv_num_blocks, self.full_kv_indices]
        with _outside_inference_mode():
            return _as_lists(*self._marks())

    def _marks(self) -> tuple[Tensor, Tensor | None]:
        """Returns the partial blocks and the full ones, as bools `[B, H, query blocks, key blocks]`."""
        columns = grid_of(self.seq_lengths, as_pair(self.BLOCK_SIZE))[1]
        if self._planes is None:
            partial, full = kv_lists(self)
            return mark_blocks(partial, columns)[0], None if full is None else mark_blocks(full, columns)[0]
        live, is_full = unpack_planes(unflattened(self._planes, self.seq_lengths, self.BLOCK_SIZE), columns)
        return live & ~is_full, is_full if self._separate_full_blocks else None

    def _derive_q_list(self, which: int) -> Tensor | None:
        marks = self._marks()[which // 2] if self._has_q_lists else None
        return None if marks is None else list_blocks(marks.mT)[which % 2]

    @property
    def shape(self) -> tuple[int, ...]:
        if self._planes is None:
            return (*self.kv_indices.shape[:-2], *self.seq_lengths)
        batch, heads, _ = self._planes.shape
        return (batch, heads, *self.seq_lengths)

    def to_dense(self) -> Tensor:
        """Returns int32 `[B, H, query blocks, key blocks]`, with 1 where a block is computed."""
        partial, full = self._marks()
        return (partial if full is None else partial | full).int()

    def sparsity(self) -> float:
        """Returns the percentage of blocks that are skipped."""
        computed = self.to_dense()
        return 100 * (1 - computed.count_nonzero().item() / computed.numel()) if computed.numel() else 0.0

    def __repr__(self) -> str:
        name = getattr(self.mask_mod, "__name__", self.mask_mod)
        geometry = f"shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE}"
        return f"BlockMask({geometry}, sparsity={self.sparsity():.2f}%, mask_mod={name})"

    def to(self, device: torch.device | str) -> BlockMask:
        """Returns a copy on another device. Tensors that a Python `mask_mod` closes over stay where they are."""
        moved = copy.copy(self)
        movable = {
            name: x for name, x in vars(self).items() if isinstance(x, (Tensor, StoredMod)) and name != "_planes"
        }
        vars(moved).update({name: x.to(device) for name, x in movable.items()})
        if self._planes is not None:
            with _outside_inference_mode():
                planes = compact(self._planes).to(device).expand(self._planes.shape)
            if planes.device != self._planes.device:
                moved._adopt(planes)
        return moved

    def __getitem__(self, index: Any) -> BlockMask:
        """Selects batch entries, heads and query blocks. The result needs a new `mask_mod`."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 3:
            raise IndexError("a BlockMask is indexed by batch, head and query block alone")
        if not torch.compiler.is_dynamo_compiling():  # lists made in a graph would live in a CUDA graph's memory
            self._switch_to_lists()
        lists = self._lists()
        sizes = lists[0].shape
        parts = tuple([_keeping_dimension(*x) for x in zip((*parts, *[slice(None)] * 3), sizes, strict=False)])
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
        """Returns the mask's upper left corner."""
        rows, columns = grid_of((new_q_len, new_kv_len), as_pair(self.BLOCK_SIZE))
        lists = _as_lists(*(x if x is None else x[..., :rows, :columns] for x in self._marks()))
        mask = self._with_lists(lists, self.mask_mod, (new_q_len, new_kv_len))
        mask._unbuilt = self._unbuilt
        return mask

    def __copy__(self) -> BlockMask:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockMask:
        twin = memo[id(self)] = object.__new__(type(self))
        state = {name: x for name, x in vars(self).items() if name not in ("_planes", "_tiles")}
        vars(twin).update(copy.deepcopy(state, memo))
        if self._planes is not None:
            with _outside_inference_mode():
                twin._adopt(compact(self._planes).clone().expand(self._planes.shape))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_mask, (storage.to_state(self),)

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> BlockMask:
        return storage.from_state(cls, state)


class _Leaf(pytrees.Leaf, BlockMask):
    """A mask as a pytree leaf. It shares the attributes of the mask in `_whole`."""

    __slots__ = ("_whole",)


pytrees.register(BlockMask, _Leaf)


def _outside_inference_mode() -> Any:
    """Leaves inference mode, since a mask's tensors outlive whatever mode they are made in."""
    return contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else torch.inference_mode(False)


def _as_lists(*partial_and_full: Tensor | None) -> list[Any]:
    return [x for marks in partial_and_full for x in ((None, None) if marks is None else list_blocks(marks))]


def _keeping_dimension(part: Any, size: int) -> Any:
    if isinstance(part, Tensor):
        return part.reshape(1) if part.dim() == 0 else part
    if isinstance(part, int):
        first = range(size)[part]
        return slice(first, first + 1)
    return part
