"""`Step`: a batch's use of a paged cache."""

import operator
from array import array
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import masks
from ..backends.stored_keys import card_reads
from ..compiler.stored_mod import StoredMod
from ..create import check_indices
from ..options import FlexKernelOptions
from ..sparsity.block_mask import BlockMask
from ..sparsity.combinators import MaskMod, ScoreMod
from ..sparsity.tile_map import ceil_div
from . import layouts
from .gathering import Gather, follows_a_table, gather_pages, is_faster_by_table, may_suit_a_table, reads_in_place
from .key_map import map_packed, map_pool
from .layouts import Layout, ManyRows, MaskOverSlots, PagedRows, paged_rows
from .paged_cache import PagedCache
from .ragged import can_size_by_values, edges_of
from .rows import Rows, cut_into_rows, whole_rows


class _Planned(NamedTuple):
    layout: ManyRows
    gather: Gather | None
    contexts: Tensor  # each sequence's length before the step
    table: Tensor  # each sequence's pages
    paged: PagedRows | None  # the same rows, for kernels that follow a table


class Step:
    """One pass of a model over a batch of `rows` sequences, each of which gains up to `tokens` tokens.

    `plan` runs on the host, and refills the step's tensors in place. The other methods only launch work that reads
    them, so a CUDA graph may capture those once, and be replayed after each `plan`.

    To the mods, `b` is the sequence's place in the plan, and `q_idx` and `kv_idx` are positions in the sequence.

    Args:
        packed: `tokens` is then the budget of all the sequences together. Their new tokens lie end to end, and tensors
            are `[tokens, heads, head size]` in place of `[rows, heads, tokens, head size]`.

    Attributes:
        positions: int64 `[rows, tokens]`, or `[tokens]` if packed: each new token's position, and 0 for padding.
    """

    def __init__(self, cache: PagedCache, rows: int, tokens: int = 1, *, packed: bool = False) -> None:
        if rows < 1 or tokens < 1:
            raise ValueError(f"rows and tokens must be positive, got {rows} and {tokens}")
        self._cache, self._rows, self._tokens, self._is_packed = cache, rows, tokens, packed
        self._planned: Any = None
        self._epoch = -1
        with torch.inference_mode(False), cache._keys.device:
            shape = (tokens,) if packed else (rows, tokens)
            self.positions, self._slots = torch.zeros((2, *shape), dtype=torch.int64)

    def plan(self, tokens: Mapping[Hashable, int]) -> None:
        """Takes these sequences, in order, and extends each by its count. The rest of the step is padding.

        Raises:
            OutOfPagesError: and then neither the cache nor the step has changed.
        """
        tokens, cache = {name: operator.index(count) for name, count in tokens.items()}, self._cache
        self._check_counts(tokens)
        # A row of the table is a count, a length, and then pages. Padding points to the page that is never read.
        blank = array("i", [0, 0] + [cache._pages] * ceil_div(cache._max_length, cache._page_size))
        table = blank * self._rows
        for row, (sequence, count) in enumerate(zip(cache._extend(tokens), tokens.values(), strict=True)):
            entries = array("i", [count, sequence.length if count else 0]) + sequence.pages
            table[row * len(blank) : row * len(blank) + len(entries)] = entries
        with torch.inference_mode(False):
            self._load(torch.frombuffer(table, dtype=torch.int32).view(self._rows, -1).to(self.positions.device))
        self._epoch = cache._epoch

    def block_mask(
        self, mask_mod: MaskMod = masks.causal, heads: int | None = None, *, draft: MaskMod | None = None
    ) -> BlockMask:
        """Builds the mask for `attend`. It is valid for every layer until the next `plan`.

        Args:
            heads: the number of query heads, if a mod reads `h`.
            draft: a second mask mod, such as `masks.tree(parents)`, for the new tokens among themselves. Its indices
                count from each sequence's first new token, and it hides none of the context before that.
        """
        self._check_planned()
        mask_mod = mask_mod if draft is None else _with_draft(mask_mod, draft, self._planned.contexts)
        return self._planned.layout.block_mask(mask_mod, heads)

    def index_mask(self, indices: Tensor, *, BLOCK_SIZE: int = 1, mask_mod: MaskMod = masks.causal) -> BlockMask:
        """Builds a mask for `attend` under which each new token sees the keys that it lists, as `create_index_mask`.

        Args:
            indices: shaped like the query, with `count` in place of the head size. They count blocks from the start of
                the token's own sequence, and one past its end shows nothing.
        """
        self._check_planned()
        check_indices(indices, self._axes("count"))
        self._check_shape("indices", indices, indices.shape[1], indices.shape[-1], "count")
        if operator.index(BLOCK_SIZE) < 1:
            raise ValueError(f"BLOCK_SIZE must be positive, got {BLOCK_SIZE}")
        return self._planned.layout.index_mask(indices, BLOCK_SIZE, self._planned.table, mask_mod)

    def append(self, key: Tensor, value: Tensor | None = None, layer: int = 0) -> None:
        """Stores the new tokens' keys and values. Padding may hold anything. A latent cache takes no `value`."""
        self._check_planned()
        storage = self._cache._storage
        if storage.is_latent != (value is None):
            raise ValueError("value must be None for a latent cache, which reads it from the key, and for no other")
        key = self._by_head("key", key, storage.keys)
        value = None if value is None else self._by_head("value", value, storage.values)
        storage.write(layer, self._slots.flatten(), key, value)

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
        sinks: Tensor | None = None,
    ) -> Any:
        """Runs `flex_attention` from the new queries to their sequences' pages."""
        self._check_planned()
        storage = self._cache._storage
        self._check_shape("query", query, query.shape[1], storage.keys.shape[-1])
        if not _was_made_for(getattr(block_mask, "mask_mod", None), self._planned.layout):
            raise ValueError(
                "block_mask must come from this step's `block_mask` or `index_mask`, since its last `plan`"
            )
        layout, block_mask, key, value = self._keys_for(query, block_mask, layer, kernel_options)
        options: Any = {"scale": scale, "kernel_options": kernel_options, "sinks": sinks}
        score_mod = storage.on_stored_keys(score_mod, layer, query.shape[1])
        result = layouts.attend(layout, block_mask, query, key, value, score_mod, return_lse, **options)
        out = storage.in_real_units(result[0] if return_lse else result, layer)
        return (out, result[1]) if return_lse else out

    def _keys_for(
        self, query: Tensor, mask: BlockMask, layer: int, kernel_options: FlexKernelOptions | None
    ) -> tuple[Layout, BlockMask, Tensor, Tensor]:
        """Returns the pool as one row of slots or, if that is faster, as pages with a table."""
        storage, planned = self._cache._storage, self._planned
        if planned.paged is not None and not torch.compiler.is_compiling() and not query.requires_grad:
            is_faster = is_faster_by_table(planned.paged.rows, query, storage.keys.shape[1])
            own = _over_own_pages(mask) if is_faster else None
            if own is not None and follows_a_table(query, pools := storage.pages(layer), kernel_options):
                return planned.paged, own, *pools
        return planned.layout, mask, *storage.read(layer, planned.gather)

    def _load(self, table: Tensor) -> None:
        cache, counts, lengths, pages = self._cache, table[:, 0], table[:, 1], table[:, 2:]
        if self._is_packed:
            rows = cut_into_rows(edges_of(counts), lengths, self._tokens)
        else:
            rows = whole_rows(counts, lengths, self._tokens)
        pools = cache._storage.pages(0)
        if reads_in_place(pools, cache._keys.dtype) or all(map(card_reads, pools)):
            gather, keys = None, map_pool(rows, pages, cache._pages, cache._page_size)
        else:
            gather = gather_pages(pages, lengths, cache._page_size)
            keys = map_packed(rows, gather.edges, len(gather.slots), cache._max_length)
        paged = None
        if gather is None and may_suit_a_table(rows, pools[0]):
            paged = paged_rows(rows, torch.nn.functional.pad(pages, (0, 1)), cache._page_size)
        planned = _Planned(ManyRows(rows, keys), gather, lengths - counts, pages, paged)
        is_fresh = self._planned is None or can_size_by_values(table.device)
        self._planned = planned if is_fresh else _refilled(self._planned, planned)
        self._place_tokens(rows, pages)

    def _place_tokens(self, rows: Rows, pages: Tensor) -> None:
        size = self._cache._page_size
        positions = rows.starts[:, None] + torch.arange(rows.width, device=pages.device)
        is_token = positions < rows.ends[:, None]
        positions *= is_token
        page = torch.where(is_token, pages[rows.sequences[:, None], positions // size].long(), self._cache._pages)
        self.positions.copy_(rows.pack(positions))
        self._slots.copy_(rows.pack(page * size + positions % size))

    def _by_head(self, name: str, new: Tensor, pool: Tensor) -> Tensor:
        """Returns new tokens as `[heads, tokens, head size]`."""
        self._check_shape(name, new, pool.shape[1], pool.shape[-1])
        return new.detach().transpose(0, 1).flatten(1, -2)

    def _check_counts(self, tokens: dict[Hashable, int]) -> None:
        counts = [0, *tokens.values()]
        used = sum(counts) if self._is_packed else max(counts)
        if len(tokens) > self._rows or min(counts) < 0 or used > self._tokens:
            room = f"{self._rows} rows of 0 to {self._tokens} tokens{' in all' if self._is_packed else ''}"
            raise ValueError(f"this step has {room}, and got {tokens}")

    def _check_planned(self) -> None:
        if self._epoch != self._cache._epoch:
            raise RuntimeError("call the step's `plan` first, and again after the cache's `free`, `fork` or `truncate`")

    def _check_shape(self, name: str, tensor: Tensor, heads: int, width: int, last: str = "head size") -> None:
        expected = (self._tokens, heads, width) if self._is_packed else (self._rows, heads, self._tokens, width)
        if tensor.shape != expected:
            raise ValueError(f"{name} must be [{', '.join(self._axes(last))}], {expected}; got {tuple(tensor.shape)}")

    def _axes(self, last: str) -> tuple[str, ...]:
        return ("tokens", "heads", last) if self._is_packed else ("rows", "heads", "tokens", last)


def _with_draft(mask_mod: MaskMod, draft: MaskMod, contexts: Tensor) -> MaskMod:
    def is_visible(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        context = contexts[b]
        return mask_mod(b, h, q_idx, kv_idx) & ((kv_idx < context) | draft(b, h, q_idx - context, kv_idx - context))

    return is_visible


def _was_made_for(mask_mod: Any, layout: ManyRows) -> bool:
    """Returns whether a mask is from this layout. After a pytree round trip, its captures tell."""
    if isinstance(mask_mod, StoredMod):
        return any(capture is layout.rows.ends for capture in mask_mod.captures)
    return isinstance(mask_mod, MaskOverSlots) and mask_mod.layout.rows.ends is layout.rows.ends


def _over_own_pages(mask: BlockMask) -> BlockMask | None:
    """Returns None unless the mask is as it was built. Once its lists have been read, they may have been edited."""
    mod = mask.mask_mod
    return mod.over_own_pages if isinstance(mod, MaskOverSlots) and mod.planes is mask._planes else None


def _refilled(old: Any, new: Any) -> Any:
    """Returns nested named tuples that equal `new` and lie in the memory of `old`, where a CUDA graph reads them."""
    if isinstance(old, Tensor):
        return old.copy_(new).detach()  # another object, which no earlier mask has
    return old._make(map(_refilled, old, new)) if isinstance(old, tuple) else new  # type: ignore[attr-defined]
