"""Keys and values in a pool of pages, where a table says which pages each batch entry has."""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Int32, Int64, Pointer


class PagedView(NamedTuple):
    """A `View` whose batch dimension counts pages, and a `PageTable` for it."""

    data: AlignedPointer
    batch: Int64
    head: Int64
    row: Int64
    table: Pointer
    lengths: Pointer
    table_width: Int32
    pool_pages: Int32


@triton.jit
def locate(view: PagedView, b: tl.tensor, kv: tl.tensor, exists: tl.tensor, static: tl.constexpr) -> tl.tuple:
    """Returns the page and the slot of each position, and whether it holds a token.

    Other slots must not be read, since a weight of zero would not cancel their junk.
    """
    entry = (kv.to(tl.uint32) // static.page_size).to(tl.int32)
    page = tl.load(view.table + b.to(tl.int64) * view.table_width + entry)
    is_token = exists & (kv < tl.load(view.lengths + b)) & (page.to(tl.uint32) < view.pool_pages.to(tl.uint32))
    return page, kv - entry * static.page_size, is_token
