"""Float8 keys and values, widened on the chip.

One instruction turns two of them into float16, and going on to bfloat16 would take three more. So 16-bit products are
in float16, and a bfloat16 query is scaled into its range.
"""

import triton
import triton.language as tl

from . import rows

_EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def in_float16(query: tl.tuple) -> tl.tuple:
    """Returns rows in float16, each divided by a power of two that puts its largest element near 2**14, and those."""
    largest = tl.full((query[0].shape[0],), 2.0**-100, tl.float32)
    for part in tl.static_range(len(query)):
        largest = tl.maximum(largest, tl.max(tl.abs(query[part].to(tl.float32)), 1))
    exponent = tl.minimum(largest, 2.0**127).to(tl.int32, bitcast=True) & _EXPONENT_BITS
    unit = exponent.to(tl.float32, bitcast=True)[:, None] * 2.0**-14
    return [(x.to(tl.float32) / unit).to(tl.float16) for x in query], unit


@triton.jit
def widened(parts: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    return [part.to(tl.float16).to(dtype) for part in parts]


@triton.constexpr_function
def _unpacking(kind: str, byte: int) -> str:
    """Returns PTX that takes two pairs, and widens the same byte of each."""
    sorted_bytes = "prmt.b32 both, $1, 0, 0x3120; mov.b32 {half0, half1}, both;"
    return f"{{.reg .b32 both; .reg .b16 half0, half1; {sorted_bytes} cvt.rn.f16x2.{kind}x2 $0, half{byte};}}"


@triton.jit
def byte_of(pairs: tl.tensor, byte: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_unpacking(static.float8, byte), "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def load_in_pairs(starts: tl.tensor, exists: tl.tensor, static: tl.constexpr) -> tl.tuple:
    """Loads values as float16: the parts of their even columns, and then those of their odd ones.

    A product reads values down their columns, and `ldmatrix` can transpose only elements of 16 bits.
    """
    pairs = rows.load(starts.to(tl.pointer_type(tl.int16)), exists, static.v_width // 2)
    parts = ()  # type: tl.tuple
    for byte in tl.static_range(2):
        for part in tl.static_range(len(pairs)):
            parts += (byte_of(pairs[part], byte, static),)
    return parts


@triton.jit
def zeros_in_pairs(static: tl.constexpr) -> tl.tuple:
    parts = rows.zeros(static.outer, static.v_width // 2)
    for part in tl.static_range(len(parts)):
        parts += (parts[part],)
    return parts


@triton.jit
def in_column_order(sums: tl.tuple) -> tl.tuple:
    """Returns sums over `load_in_pairs` as the usual parts."""
    parts = ()  # type: tl.tuple
    for part in tl.static_range(len(sums) // 2):
        parts += (tl.interleave(sums[part], sums[len(sums) // 2 + part]),)
    return parts
