"""Helpers that give rendered Triton mods PyTorch's semantics. Divisors are never zero."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32 if x.dtype == tl.int32 else tl.uint64)


@triton.jit
def unsigned_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (_unsigned(a) // _unsigned(b)).to(a.dtype)


@triton.jit
def unsigned_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (_unsigned(a) % _unsigned(b)).to(a.dtype)


@triton.jit
def truncate_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divides as C does, but avoids the most negative number divided by -1, which is undefined in LLVM."""
    return tl.where(b == -1, -a, a // tl.where(b == -1, 1, b))


@triton.jit
def truncate_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % tl.where(b == -1, 1, b)


@triton.jit
def _rounds_down(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest ^ b) < 0)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return truncate_divide(a, b) - _rounds_down(truncate_remainder(a, b), b).to(a.dtype)


@triton.jit
def floor_remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = truncate_remainder(a, b)
    return tl.where(_rounds_down(rest, b), rest + b, rest)


@triton.jit
def shift_left(a: tl.tensor, by: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((by & last) == by, a << (by & last), 0)


@triton.jit
def shift_right(a: tl.tensor, by: tl.tensor) -> tl.tensor:
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return a >> tl.where((by & last) == by, by, last)


@triton.jit
def _integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    square, bits = tl.broadcast(base, exponent)
    product = tl.full(square.shape, 1, base.dtype)
    for _ in range(base.dtype.primitive_bitwidth):
        product = tl.where((bits & 1) != 0, product * square, product)
        square, bits = square * square, bits >> 1
    return tl.where((exponent < 0) & (tl.abs(base) != 1), 0, product)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return libdevice.pow(base, exponent) if base.dtype.is_floating() else _integer_power(base, exponent)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Divides with correct rounding, which Triton's float32 `/` and `sqrt` lack."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return divide(tl.full((), 1, x.dtype), 1 + libdevice.exp(-x))


@triton.jit
def exact_tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def coarse_tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh in one NVIDIA instruction, to 2^-11: a quarter of bfloat16's rounding error."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def plain_gather(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers)


@triton.jit
def direct_gather(pointers: tl.tensor) -> tl.tensor:
    """Loads straight into each thread's registers, on NVIDIA.

    `tl.load` would take a whole tile through shared memory, for each stage of the pipeline.
    """
    stored: tl.constexpr = pointers.dtype.element_ty
    bits: tl.constexpr = max(stored.primitive_bitwidth, 8)
    addresses = [pointers.to(tl.int64)]
    if bits == 64:
        word = tl.inline_asm_elementwise("ld.global.nc.u64 $0, [$1];", "=l,l", addresses, tl.int64, True, 1)
    else:
        word = tl.inline_asm_elementwise(f"ld.global.nc.u{bits} $0, [$1];", "=r,l", addresses, tl.int32, True, 1)
    return word != 0 if stored == tl.int1 else word.to(tl.core.get_int_dtype(bits, True)).to(stored, bitcast=True)
