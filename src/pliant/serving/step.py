"""`Step`: the device's side of a paged cache."""

import math
import operator
from array import array
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import masks
from ..attention import flex_attention
from ..backends.problem import SHORT_QUERY
from ..create import create_block_mask
from ..options import FlexKernelOptions
from ..runtime.tuner import is_capturing
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod, ScoreMod
from ..sparsity.lists import Blocks
from ..sparsity.tile_map import ceil_div, pack_planes, tile_map_of
from .paged_cache import PagedCache

_QUERY_BLOCK = 128


class Step:
    """One pass of a model over a batch of `rows` sequences, each of which gains up to `tokens` tokens.

    `plan` runs on the host, and refills the step's tensors in place. The other methods only launch work that reads
    them, so a CUDA graph may capture those once, and be replayed after each `plan`.

    To the mods, `b` is the row, and `q_idx` and `kv_idx` are positions in its sequence.

    Attributes:
        positions: int64 `[rows, tokens]`: of the new tokens in their sequences, and 0 for padding.
    """

    def __init__(self, cache: PagedCache, rows: int, tokens: int = 1) -> None:
        if rows < 1 or tokens < 1:
            raise ValueError(f"rows and tokens must be positive, got {rows} and {tokens}")
        self._cache, self._plans, self._epoch = cache, 0, -1
        self._max_pages = ceil_div(cache._max_length, cache._page_size)
        with torch.inference_mode(False), cache._keys.device:
            self.positions, self._slots = torch.zeros((2, rows, tokens), dtype=torch.int64)
            self._starts, self._ends = torch.zeros((2, rows), dtype=torch.int32)
            # For each page of the pool, its number within the row's sequence, or else `_max_pages`.
            self._page_numbers = torch.zeros((rows, cache._pages + 1), dtype=torch.int32)

    def plan(self, tokens: Mapping[Hashable, int]) -> None:
        """Gives the first rows to these sequences, in order, and lengthens each by its count. The rest is padding.

        Raises:
            OutOfPagesError: and then neither the cache nor the step has changed.
        """
        (rows, width), cache = self.positions.shape, self._cache
        tokens = {name: operator.index(count) for name, count in tokens.items()}
        if len(tokens) > rows or not all(0 <= count <= width for count in tokens.values()):
            raise ValueError(f"this step has {rows} rows of 0 to {width} tokens, and got {tokens}")
        # A row of the table is a start, an end, and then pages. Padding points to the page that is never read.
        blank = array("i", [0, 0] + [cache._pages] * self._max_pages)
        table = blank * rows
        for row, (sequence, count) in enumerate(zip(cache._extend(tokens), tokens.values(), strict=True)):
            entries = array("i", [sequence.length - count, sequence.length]) + sequence.pages
            table[row * len(blank) : row * len(blank) + len(entries)] = entries
        self._load(torch.frombuffer(table, dtype=torch.int32).view(rows, -1).to(self.positions.device))
        self._plans, self._epoch = self._plans + 1, cache._epoch

    def block_mask(self, mask_mod: MaskMod = masks.causal, heads: int | None = None) -> BlockMask:
        """A mask over the pool, for `attend`. It serves every layer, until the next `plan`.

        Args:
            heads: the number of query heads, if `mask_mod` reads `h`.
        """
        self._check_planned()
        (rows, tokens), cache = self.positions.shape, self._cache

        def in_sequence(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            position = self._starts[b].long() + q_idx
            return (position < self._ends[b]) & (kv_idx < self._ends[b]) & mask_mod(b, h, position, kv_idx)

        # The extra page is past every sequence's end, and so is hidden. It stands for the pages of other sequences.
        length = (self._max_pages + 1) * cache._page_size
        block_size = min(tokens, _QUERY_BLOCK), cache._page_size  # a block that overhangs the queries is never full
        logical = create_block_mask(in_sequence, rows, heads, tokens, length, self.positions.device, block_size)
        is_replayed = _is_in_graph(self.positions)
        mask = self._over_pool(logical, _PooledMask(self, self._plans, is_replayed, in_sequence))
        if is_replayed:
            _share_schedules(mask)
        return mask

    def append(self, key: Tensor, value: Tensor, layer: int = 0) -> None:
        """Stores the new tokens' keys and values, `[rows, Hkv, tokens, head size]`. Padding may hold anything."""
        self._check_planned()
        pools = self._cache._keys[layer].flatten(1, 2), self._cache._values[layer].flatten(1, 2)
        for name, pool, new in zip(("key", "value"), pools, (key, value), strict=True):
            self._check_shape(name, new, pool.shape[0], pool.shape[2])
        key, value = (new.detach().to(pools[0].dtype).transpose(0, 1).flatten(1, 2) for new in (key, value))
        for pool, new in zip(pools, _quarantined(key, value), strict=True):
            pool.index_copy_(1, self._slots.flatten(), new)

    def attend(
        self,
        query: Tensor,
        block_mask: BlockMask,
        layer: int = 0,
        *,
        score_mod: ScoreMod | None = None,
        scale: float | None = None,
        return_lse: bool = False,
        kernel_options: FlexKernelOptions | None = None,
    ) -> Any:
        """`flex_attention` of the new tokens' queries, `[rows, Hq, tokens, D]`, on the pages where they lie."""
        self._check_planned()
        self._check_shape("query", query, query.shape[1], self._cache._keys.shape[-1])
        made_by = getattr(block_mask, "mask_mod", None)
        if not isinstance(made_by, _PooledMask) or made_by.step is not self or made_by.plan != self._plans:
            raise ValueError("block_mask must come from this step's `block_mask`, called since its last `plan`")
        if made_by.is_replayed and not _is_in_graph(query):
            block_mask._blocks = None  # a later replay would leave this call's schedule stale
        key, value = (pool[layer, None, :, :-1].flatten(2, 3) for pool in (self._cache._keys, self._cache._values))
        pooled = None if score_mod is None else self._pooled_score(score_mod)
        return flex_attention(query, key, value, pooled, block_mask, scale, True, return_lse, kernel_options)

    def _load(self, table: Tensor) -> None:
        size, pages = self._cache._page_size, table[:, 2:].long()
        self._starts.copy_(table[:, 0])
        self._ends.copy_(table[:, 1])
        numbers = torch.arange(self._max_pages, dtype=torch.int32, device=table.device)
        self._page_numbers.fill_(self._max_pages).scatter_(1, pages, numbers.expand_as(pages))
        positions = self._starts[:, None] + torch.arange(self.positions.shape[1], device=table.device)
        is_token = positions < self._ends[:, None]
        self.positions.copy_(positions * is_token)
        page = torch.where(is_token, pages.gather(1, self.positions // size), self._cache._pages)
        self._slots.copy_(page * size + self.positions % size)

    def _position_of(self, b: Tensor, slot: Tensor) -> Tensor:
        size = self._cache._page_size
        return self._page_numbers[b, slot // size].long() * size + slot % size

    def _pooled_score(self, score_mod: ScoreMod) -> ScoreMod:
        def pooled(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, slot: Tensor) -> Any:
            return score_mod(score, b, h, self._starts[b].long() + q_idx, self._position_of(b, slot))

        return pooled

    def _over_pool(self, logical: BlockMask, mask_mod: MaskMod) -> BlockMask:
        """Moves each page's bits to where the page lies, and joins a group of pages into one block.

        A GPU's decoding kernel needs no groups: it puts its tiles together from single pages.
        """
        cache, (_, tokens) = self._cache, self.positions.shape
        group = 1 if tokens <= SHORT_QUERY and not self.positions.is_cpu else cache._allocator.group_size
        partial, full = logical._marks()
        assert full is not None
        marks = torch.stack([partial | full, full])
        numbers = torch.nn.functional.pad(self._page_numbers[:, :-1], (0, -cache._pages % group), value=self._max_pages)
        by_page = marks.gather(-1, numbers.long()[:, None, None].expand(*marks.shape[:-1], -1))
        live, full = by_page.unflatten(-1, (-1, group))
        planes = pack_planes(live.any(-1), full.all(-1)).flatten(2)
        lengths = tokens, cache._pages * cache._page_size
        block_size = logical.BLOCK_SIZE[0], group * cache._page_size
        return BlockMask._from_planes(planes, lengths, block_size, mask_mod, logical._unbuilt, True)

    def _check_planned(self) -> None:
        if self._epoch != self._cache._epoch:
            raise RuntimeError("call the step's `plan` first, and again after the cache's `free` or `fork`")

    def _check_shape(self, name: str, tensor: Tensor, heads: int, width: int) -> None:
        expected = self.positions.shape[0], heads, self.positions.shape[1], width
        if tensor.shape != expected:
            raise ValueError(f"{name} must be [rows, heads, tokens, head size], {expected}; got {tuple(tensor.shape)}")


def _quarantined(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A token whose value is not finite gets a finite one, and a key of NaN, which spoils only the rows that see it.

    Kernels multiply whole tiles of values, and a weight of zero would not keep a NaN from the other sequences there.
    """
    witness = value if value.shape == key.shape else torch.linalg.vector_norm(value, math.inf, -1, keepdim=True)
    return key.add(witness, alpha=0), value.nan_to_num(0, 0, 0)


def _is_in_graph(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and is_capturing(tensor.device)


def _share_schedules(mask: BlockMask) -> None:
    """A mask that a graph builds keeps no tile map of its own accord, so each layer would list its tiles again."""
    planes = mask._planes
    assert planes is not None
    tiles = tile_map_of(planes, mask.shape, mask.BLOCK_SIZE, planes.device)
    mask._blocks = Blocks((planes,), mask.BLOCK_SIZE, mask._unbuilt, tiles)


@dataclass(frozen=True)
class _PooledMask:
    """A mask mod over the pool's slots, which remembers the plan that it was made for."""

    step: Step
    plan: int
    is_replayed: bool  # whether a CUDA graph builds the mask
    in_sequence: Callable[..., Any]

    def __call__(self, b: Tensor, h: Tensor, q_idx: Tensor, slot: Tensor) -> Any:
        return self.in_sequence(b, h, q_idx, self.step._position_of(b, slot))
