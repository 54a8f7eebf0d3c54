"""`PagedCache`."""

import itertools
import operator
from array import array
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..sparsity.tile_map import ceil_div
from .key_map import pages_in_a_tile
from .pages import Allocator
from .storage import Storage

_MIN_PAGE_SIZE = 16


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
        latent: a token's value is the first `value_size` columns of its key, and is not stored again.
        key_scale, value_scale: for a float8 `dtype`, where the real number is the stored one times the scale. Each is a
            number, or a tensor that broadcasts to `[layers, kv_heads]`. A latent cache has only `key_scale`.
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
        latent: bool = False,
        key_scale: float | Tensor | None = None,
        value_scale: float | Tensor | None = None,
    ) -> None:
        if page_size < _MIN_PAGE_SIZE:
            raise ValueError(f"page_size must be at least {_MIN_PAGE_SIZE}, got {page_size}")
        if min(pages, max_length, kv_heads, head_size, layers) < 1:
            raise ValueError("pages, max_length, kv_heads, head_size and layers must be positive")
        self._pages, self._page_size, self._max_length = pages, page_size, max_length
        self._allocator = Allocator(pages, pages_in_a_tile(page_size))
        self._sequences: dict[Hashable, _Sequence] = {}
        self._epoch = 0  # counts frees, forks and truncations, which invalidate a planned step
        with torch.inference_mode(False):  # padding is written to an extra last page, which is never read
            shape, like = (layers, kv_heads, pages + 1, page_size), torch.empty(0, dtype=dtype, device=device)
            self._storage = Storage(shape, head_size, value_size or head_size, like, latent, key_scale, value_scale)
        self._keys, self._values = self._storage.keys, self._storage.values

    @property
    def free_pages(self) -> int:
        return len(self._allocator.free)

    def length(self, sequence: Hashable) -> int:
        """Returns its token count, including every planned step."""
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
            for pool in self._storage.pools:
                pool[:, :, copy.pages[-1]] = pool[:, :, source.pages[len(shared)]]
        self._sequences[child] = copy
        self._epoch += 1

    def free(self, sequence: Hashable) -> None:
        """Ends a sequence, and frees the pages that no fork shares."""
        self._release(self._find(sequence).pages)
        del self._sequences[sequence]

    def truncate(self, sequence: Hashable, length: int, keep: Iterable[int] = ()) -> None:
        """Shortens a sequence to `length` tokens, and gives back the pages that it no longer needs. Forks keep theirs.

        Args:
            keep: later positions, ascending, whose tokens move up to follow those: the accepted path of a draft.

        Raises:
            OutOfPagesError: if a page that a fork shares has to be copied and none is free. Nothing has changed then.
        """
        found, size = self._find(sequence), self._page_size
        length, later = operator.index(length), [operator.index(position) for position in keep]
        if length < 0 or any(a >= b for a, b in itertools.pairwise([length - 1, *later, found.length])):
            raise ValueError(
                f"the sequence has {found.length} tokens. `length` must be from 0 to that, and `keep` must ascend from "
                f"`length` to below it; got {length} and {later}"
            )
        whole = length // size
        moved, tail = [*range(whole * size, length), *later], found.pages[whole:]
        self._allocator.require(ceil_div(len(moved), size) - sum(self._allocator.users[page] == 1 for page in tail))
        pools, slots = [pool.flatten(2, 3) for pool in self._storage.pools], self._slots(found, moved)
        tokens = [pool.index_select(2, slots) for pool in pools]
        self._release(tail)
        del found.pages[whole:]
        found.length = length + len(later)
        self._grow([(found, found.length)])
        slots = self._slots(found, range(whole * size, found.length))
        for pool, rows in zip(pools, tokens, strict=True):
            pool.index_copy_(2, slots, rows)

    def _slots(self, sequence: _Sequence, positions: Iterable[int]) -> Tensor:
        size = self._page_size
        slots = [sequence.pages[position // size] * size + position % size for position in positions]
        return torch.tensor(slots, dtype=torch.int64, device=self._keys.device)

    def _release(self, owned: Iterable[int]) -> None:
        self._epoch += 1
        pages = torch.tensor(self._allocator.release(owned), dtype=torch.int64, device=self._keys.device)
        for pool in self._storage.pools:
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
        """Allocates pages for each sequence's length, or raises before allocating any."""
        for _, length in wanted:
            if not 0 <= length <= self._max_length:
                raise ValueError(f"a sequence's length must be from 0 to max_length={self._max_length}, got {length}")
        missing = [max(ceil_div(length, self._page_size) - len(sequence.pages), 0) for sequence, length in wanted]
        self._allocator.require(sum(missing))
        for (sequence, _), count in zip(wanted, missing, strict=True):
            for _ in range(count):
                sequence.pages.append(self._allocator.take(sequence.pages[-1] if sequence.pages else None))
