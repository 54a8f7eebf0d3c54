"""`IndexMask`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import pytrees
from .block_mask import BlockMask
from .combinators import MaskMod
from .lists import KV_LISTS, Q_LISTS
from .tile_map import ceil_div


class IndexMask(BlockMask):
    """A mask whose blocks are one query high, and are listed as `entries.py` describes. It has no full blocks."""

    _entries: Tensor

    def __init__(self, entries: Tensor, kv_len: int, block_size: int, mask_mod: MaskMod) -> None:
        self._entries, self.mask_mod = entries, mask_mod
        self.seq_lengths, self.BLOCK_SIZE = (entries.shape[2], kv_len), (1, block_size)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._entries.shape[:2], *self.seq_lengths)

    @property
    def _blocks(self) -> int:
        return ceil_div(self.seq_lengths[1], self.BLOCK_SIZE[1])

    def _marks(self) -> tuple[Tensor, None]:
        entries, blocks = self._entries.long(), self._blocks
        marks = entries.new_zeros((*entries.shape[:3], blocks + 1), dtype=torch.bool)
        return marks.scatter(-1, entries.masked_fill(entries < 0, blocks), True)[..., :blocks], None

    def sparsity(self) -> float:
        total = self._entries.shape[:3].numel() * self._blocks
        return 100 * (1 - int((self._entries >= 0).sum()) / total) if total else 0.0

    def __getattr__(self, name: str) -> Any:
        if name in KV_LISTS or name in Q_LISTS:
            raise AttributeError(f"an index mask has no block lists, and so no {name!r}")
        return super().__getattr__(name)

    def __getitem__(self, index: Any) -> NoReturn:
        raise NotImplementedError("an index mask cannot be sliced: create one from a slice of its indices")

    def _adjust(self, new_q_len: int, new_kv_len: int) -> NoReturn:
        raise NotImplementedError("an index mask cannot be cropped: create one from a slice of its indices")


class _Leaf(pytrees.Leaf, IndexMask):
    __slots__ = ("_whole",)


pytrees.register(IndexMask, _Leaf)
