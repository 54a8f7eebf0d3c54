"""`PagedCache`."""

from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from ..sparsity.tile_map import ceil_div
from .pages import Allocator

_MIN_PAGE_SIZE = 16
_BLOCK_SIZE = 128  # the keys in a kernel's usual tile


@dataclass
class _Sequence:
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    length: int = 0


class PagedCache:
    """The keys and values of many sequences, in one pool of pages. A `Step` appends to it, and attends to it.

    A sequence is named by any hashable value. Every slot that holds no token is zero, and every value is finite:
    kernels multiply whole tiles, and a weight of zero would not cancel a NaN.

    Args:
        pages, page_size: the pool holds `pages * page_size` tokens. A page has at least 16.
        max_length: of one sequence.
        value_size: `head_size` by default.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        *,
        max_length: int,
        kv_heads: int,
        head_size: int,
        value_size: int | None = None,
        layers: int = 1,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if page_size < _MIN_PAGE_SIZE:
            raise ValueError(f"page_size must be at least {_MIN_PAGE_SIZE}, got {page_size}")
        if min(pages, max_length, kv_heads, head_size, layers) < 1:
            raise ValueError("pages, max_length, kv_heads, head_size and layers must be positive")
        self._pages, self._page_size, self._max_length = pages, page_size, max_length
        self._allocator = Allocator(pages, 1 if _BLOCK_SIZE % page_size else _BLOCK_SIZE // page_size)
        self._sequences: dict[Hashable, _Sequence] = {}
        self._epoch = 0  # counts the frees and forks, which a step must not straddle
        with torch.inference_mode(False):  # the page after the last takes what padding writes, and is never read
            self._keys, self._values = (
                torch.zeros((layers, kv_heads, pages + 1, page_size, width), dtype=dtype, device=device)
                for width in (head_size, value_size or head_size)
            )

    @property
    def free_pages(self) -> int:
        return len(self._allocator.free)

    def length(self, sequence: Hashable) -> int:
        """Its tokens, with those of every step that has been planned."""
        return self._find(sequence).length

    def reserve(self, sequence: Hashable, length: int = 0) -> None:
        """Starts a sequence if it is new, and sets pages aside so that it can reach `length` tokens."""
        found = self._sequences.get(sequence, _Sequence())
        self._grow([(found, length)])
        self._sequences[sequence] = found

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Starts `child` with the tokens of `parent`. They share the filled pages, and a part-filled one is copied."""
        source = self._find(parent)
        if child in self._sequences:
            raise ValueError(f"the sequence {child!r} exists already")
        shared = source.pages[: source.length // self._page_size]
        copy = _Sequence(shared[:], source.length)
        self._grow([(copy, source.length)])
        self._allocator.share(shared)
        if len(copy.pages) > len(shared):
            for pool in self._keys, self._values:
                pool[:, :, copy.pages[-1]] = pool[:, :, source.pages[len(shared)]]
        self._sequences[child] = copy
        self._epoch += 1

    def free(self, sequence: Hashable) -> None:
        """Ends a sequence, and takes back the pages that no fork shares."""
        freed = self._allocator.release(self._find(sequence).pages)
        del self._sequences[sequence]
        self._epoch += 1
        pages = torch.tensor(freed, dtype=torch.int64, device=self._keys.device)
        for pool in self._keys, self._values:
            pool.index_fill_(2, pages, 0)

    def _find(self, sequence: Hashable) -> _Sequence:
        if sequence not in self._sequences:
            raise KeyError(f"there is no sequence {sequence!r}: `reserve` or `fork` starts one")
        return self._sequences[sequence]

    def _extend(self, tokens: Mapping[Hashable, int]) -> list[_Sequence]:
        wanted = [(self._find(name), self.length(name) + count) for name, count in tokens.items()]
        self._grow(wanted)
        for sequence, length in wanted:
            sequence.length = length
        return [sequence for sequence, _ in wanted]

    def _grow(self, wanted: list[tuple[_Sequence, int]]) -> None:
        """Gives each sequence pages for its length, or else raises before it has given any."""
        for _, length in wanted:
            if not 0 <= length <= self._max_length:
                raise ValueError(f"a sequence's length must be from 0 to max_length={self._max_length}, got {length}")
        missing = [max(ceil_div(length, self._page_size) - len(sequence.pages), 0) for sequence, length in wanted]
        self._allocator.require(sum(missing))
        for (sequence, _), count in zip(wanted, missing, strict=True):
            for _ in range(count):
                sequence.pages.append(self._allocator.take(sequence.pages[-1] if sequence.pages else None))
