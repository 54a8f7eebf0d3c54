"""Writes `wgmma.h`. PTX names each register of an accumulator, so every width needs a wrapper of its own."""

from collections.abc import Iterable

import torch

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}


def header(element: str, from_shared: Iterable[int], from_registers: Iterable[int]) -> str:
    """Returns a wrapper for each width. `element` is a PTX type. Those of 8 bits cannot be transposed."""
    wrappers = [_mma_shared(width, element) for width in sorted(set(from_shared))]
    return "".join(wrappers + [_mma_registers(width, element) for width in sorted(set(from_registers))])


def _accumulator(width: int, element: str) -> tuple[str, str]:
    """Returns the instruction as far as its accumulator, and the constraints that bind that.

    Integer sums lie, as bits, in the same array of floats.
    """
    registers, depth = range(width // 2), 16 if element in ELEMENTS.values() else 32
    total, bound = ("s32", '"+r"(reinterpret_cast<int&>(d[{}]))') if element == "s8" else ("f32", '"+f"(d[{}])')
    names = ", ".join(f"%{i}" for i in registers)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{total}.{element}.{element} {{{names}}}"
    return instruction, ", ".join(map(bound.format, registers))


def _mma_shared(width: int, element: str) -> str:
    (instruction, outputs), n = _accumulator(width, element), width // 2
    modifiers = {"s8": "", "e4m3": ", 1, 1"}.get(element, f", 1, 1, %{n + 3}, %{n + 4}")
    return f"""
template <int TRANSPOSE_A, int TRANSPOSE_B> DEVICE void mma_shared(float (&d)[{n}], u64 a, u64 b, int adds) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{n + 2}, 0;"
               "{instruction}, %{n}, %{n + 1}, p{modifiers};}}"
               : {outputs} : "l"(a), "l"(b), "r"(adds), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B));
}}
"""


def _mma_registers(width: int, element: str) -> str:
    (instruction, outputs), n = _accumulator(width, element), width // 2
    modifiers = ", 1, 1" if element == "e4m3" else ", 1, 1, 1"
    return f"""
DEVICE void mma_registers(float (&d)[{n}], const u32* a, u64 b, int adds) {{
  asm volatile("{{.reg .pred p; setp.ne.b32 p, %{n + 5}, 0;"
               "{instruction}, {{%{n}, %{n + 1}, %{n + 2}, %{n + 3}}}, %{n + 4}, p{modifiers};}}"
               : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
}}
"""
