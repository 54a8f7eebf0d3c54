"""Tiles of the rows of a `[B, H, L, D]` tensor, and their products.

Triton's tiles have sides that are powers of two. So a tile of rows is a tuple of one or two *parts*, side by side:
a head of 192 is 128 and 64, where padding it to 256 would waste a quarter of the work.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ....runtime.triton_launcher import AlignedPointer, Int64

SPAN = tl.constexpr(4)  # float32s in 16 bytes


@triton.constexpr_function
def part_edges(width: int) -> tuple[int, ...]:
    """Returns where the parts start and end. The narrowest operand of a product has 16 columns."""
    whole = max(16, 1 << (width - 1).bit_length())
    rest = max(16, 1 << (width - whole // 2 - 1).bit_length())
    return (0, whole // 2, whole // 2 + rest) if rest < whole // 2 else (0, whole)


@triton.constexpr_function
def _edge(width: int, index: int) -> int:
    return part_edges(width)[index]


@triton.constexpr_function
def _part_count(width: int) -> int:
    return len(part_edges(width)) - 1


class View(NamedTuple):
    """Strides count units of 16 bytes, which tells the compiler that every row is aligned."""

    data: AlignedPointer
    batch: Int64
    head: Int64
    row: Int64


@triton.jit
def rows_at(view: View, b: tl.tensor, h: tl.tensor, positions: tl.tensor, wide: tl.constexpr) -> tl.tensor:
    """Pointers to the rows at `positions`, which is a column."""
    unit: tl.constexpr = 128 // view.data.dtype.element_ty.primitive_bitwidth
    row = view.row.to(tl.int64 if wide else tl.int32) * unit
    return view.data + (b * view.batch + h * view.head) * unit + positions * row


@triton.jit
def _columns(width: tl.constexpr, part: tl.constexpr) -> tl.tensor:
    return tl.arange(_edge(width, part), _edge(width, part + 1))[None, :]


@triton.jit
def load(rows: tl.tensor, exists: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Loads a tile of rows, with zeros for what does not exist."""
    parts = ()  # type: tl.tuple
    for part in tl.static_range(_part_count(width)):
        columns = _columns(width, part)
        mask = exists & (columns < width) if _edge(width, part + 1) > width else exists
        parts += (tl.load(rows + columns, mask, other=0.0),)
    return parts


@triton.jit
def store(rows: tl.tensor, exists: tl.tensor, parts: tl.tuple, width: tl.constexpr) -> None:
    for part in tl.static_range(len(parts)):
        columns = _columns(width, part)
        tl.store(rows + columns, parts[part].to(rows.dtype.element_ty), exists & (columns < width))


@triton.jit
def zeros(height: tl.constexpr, width: tl.constexpr) -> tl.tuple:
    parts = ()  # type: tl.tuple
    for part in tl.static_range(_part_count(width)):
        parts += (tl.zeros((height, _edge(width, part + 1) - _edge(width, part)), tl.float32),)
    return parts


@triton.jit
def scaled(parts: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in parts]


@triton.jit
def add_scaled(sums: tl.tuple, rows: tl.tuple, factor: tl.tensor) -> tl.tuple:
    parts = ()  # type: tl.tuple
    for part in tl.static_range(len(rows)):
        parts += (sums[part] + rows[part].to(tl.float32) * factor,)
    return parts


@triton.jit
def leading(parts: tl.tuple, width: tl.constexpr) -> tl.tuple:
    """Returns the first `width` columns, which must end where a part does."""
    return parts if len(parts) == _part_count(width) else (parts[0],)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """`sums + left @ right`. Hopper's fast products need 64 rows, which a short outer tile has only as columns."""
    if not static.transposes:
        return tl.dot(left, right, sums, input_precision=static.precision)
    elif sums is None:
        return tl.trans(tl.dot(tl.trans(right), tl.trans(left), input_precision=static.precision))
    else:
        return tl.trans(tl.dot(tl.trans(right), tl.trans(left), tl.trans(sums), input_precision=static.precision))


@triton.jit
def all_pairs(left: tl.tuple, right: tl.tuple, static: tl.constexpr) -> tl.tensor:
    """`left @ right.T`."""
    products = _dot(left[0], tl.trans(right[0]), None, static)
    for part in tl.static_range(1, len(left)):
        products = _dot(left[part], tl.trans(right[part]), products, static)
    return products


@triton.jit
def add_weighted(sums: tl.tuple, weights: tl.tensor, rows: tl.tuple, static: tl.constexpr) -> tl.tuple:
    """`sums + weights @ rows`."""
    weights = weights.to(rows[0].dtype)
    parts = ()  # type: tl.tuple
    for part in tl.static_range(len(rows)):
        parts += (_dot(weights, rows[part], sums[part], static),)
    return parts
