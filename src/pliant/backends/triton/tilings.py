"""The configurations of a kernel: how they rank, and which can fit a chip."""

import enum
import itertools
from typing import NamedTuple

from ...runtime.triton_launcher import Chip
from .kernels.rows import part_edges

LONGEST_SIDE = 128
TALLEST_IN_DECODING = 64
_SIDES = LONGEST_SIDE, 64, 32, 16
_NARROWEST_STRIP = 16
_WARP_ROWS = 16  # the fewest rows that a warp multiplies
_MAX_THREADS = 1024
_REGISTERS = 255  # of a thread
_MAX_UNROLLED = 2048  # operations of mods in one thread's loop; more would spill, and compile for minutes
_ROOMY_REGISTERS = 168  # leaves some for addresses and mods


class Role(enum.IntEnum):
    FORWARD = enum.auto()
    DECODE = enum.auto()
    QUERY_GRADIENTS = enum.auto()
    KEY_GRADIENTS = enum.auto()


class Tiling(NamedTuple):
    outer: int
    inner: int
    warps: int
    stages: int
    twice: bool = False  # whether the gradients of the keys and of the values each have a sweep of their own


class Work(NamedTuple):
    """What a tiling has to suit.

    Attributes:
        tallest: the longest outer side that there are rows for.
        grain: the longest outer and inner sides with which every tile lies within one block of the mask.
    """

    role: Role
    qk_width: int
    v_width: int
    itemsize: int
    tallest: int
    grain: tuple[int, int]

    def strip(self, tiling: Tiling) -> int:
        """The inner side of what the schedule lists. In decoding, a tile may be put together from several."""
        gathers = self.role is Role.DECODE and self.grain[1] >= _NARROWEST_STRIP
        return min(tiling.inner, self.grain[1]) if gathers else tiling.inner

    def straddles(self, tiling: Tiling) -> bool:
        return tiling.outer > self.grain[0] or self.strip(tiling) > self.grain[1]

    @property
    def columns(self) -> tuple[int, int]:
        """The widths as tiles hold them."""
        return part_edges(self.qk_width)[-1], part_edges(self.v_width)[-1]


# For 16 bits, by role and the greatest head size that they serve. Those for 128 won a sweep on an H200.
_FIRST_ON_HOPPER = {
    (Role.FORWARD, 64): Tiling(128, 64, 4, 3),
    (Role.FORWARD, 128): Tiling(64, 64, 4, 3),
    (Role.FORWARD, 256): Tiling(128, 64, 8, 2),
    (Role.QUERY_GRADIENTS, 64): Tiling(128, 64, 8, 3),
    (Role.QUERY_GRADIENTS, 128): Tiling(128, 64, 8, 3),
    (Role.QUERY_GRADIENTS, 256): Tiling(128, 32, 8, 3),
    (Role.KEY_GRADIENTS, 64): Tiling(64, 64, 4, 3),
    (Role.KEY_GRADIENTS, 128): Tiling(128, 64, 8, 3),
    (Role.KEY_GRADIENTS, 256): Tiling(128, 32, 8, 3, twice=True),
}


def ranked(work: Work, chip: Chip, heft: int) -> list[Tiling]:
    """`heft` is how many operations the mods do on each score."""
    first = None
    if chip.target.arch == 90 and work.itemsize == 2:
        first = _FIRST_ON_HOPPER.get((work.role, max(64, 1 << (max(work.columns) - 1).bit_length())))

    def demerits(tiling: Tiling) -> tuple[float, ...]:
        straddles_needlessly = work.straddles(tiling) and min(work.grain) >= 32
        spilling = 1 + max(_registers(tiling, work, chip) - _ROOMY_REGISTERS, 0) / 140
        unrolled = max(heft * tiling.outer * tiling.inner // (tiling.warps * chip.target.warp_size), _MAX_UNROLLED)
        return unrolled, straddles_needlessly, tiling != first, spilling * _cost(tiling, work, chip)

    return sorted(_candidates(work, chip), key=demerits)


def fits(tiling: Tiling, work: Work, chip: Chip) -> bool:
    """Some spilled registers are borne, since the widest heads leave no choice."""
    return (
        tiling.warps * chip.target.warp_size <= _MAX_THREADS
        and _shared_bytes(tiling, work, chip) <= chip.shared_bytes
        and _registers(tiling, work, chip) <= 2 * _REGISTERS
    )


def _candidates(work: Work, chip: Chip) -> list[Tiling]:
    """On AMD, a second wave on a SIMD would halve each one's registers, and loads are staged in registers too."""
    warps, stages = ((4,), (1, 2)) if _is_amd(chip) else ((4, 8), (3, 2, 1))
    outers, inners = (_SIDES, _SIDES) if work.itemsize == 2 else (_SIDES[1:], _SIDES[2:])
    sweeps = (False, True) if work.role is Role.KEY_GRADIENTS else (False,)
    return [
        tiling
        for tiling in itertools.starmap(Tiling, itertools.product(outers, inners, warps, stages, sweeps))
        if tiling.outer <= work.tallest
        and (tiling.inner <= tiling.outer or work.role is Role.DECODE)
        and (tiling.inner < LONGEST_SIDE or work.role in (Role.FORWARD, Role.DECODE))
        and (tiling.warps == 4 or tiling.warps * _WARP_ROWS <= tiling.outer)
    ]


def _cost(tiling: Tiling, work: Work, chip: Chip) -> float:
    """A rough time for each score. Long sides reuse what is loaded, and stages hide the wait for it."""
    waiting = 0 if _is_amd(chip) else 1 / tiling.stages**2
    if work.role is Role.DECODE:  # bound by memory, so two programs on a multiprocessor beat one with longer tiles
        crowded = 2 * _shared_bytes(tiling, work, chip) > chip.shared_bytes
        return (2 / tiling.outer + 1 / tiling.inner) * (1 + 2 * waiting) * (1.5 if crowded else 1)
    return (1 / 16 + 2 / tiling.outer + 1 / tiling.inner) * (1 + waiting / 2) * (1.4 if tiling.twice else 1)


def _is_amd(chip: Chip) -> bool:
    return chip.target.backend == "hip"


def _multiplies_from_shared_memory(tiling: Tiling, chip: Chip) -> bool:
    """Hopper's and data-centre Blackwell's tensor cores do, for tiles of 64 rows or more."""
    return chip.target.backend == "cuda" and 90 <= chip.target.arch < 120 and tiling.outer >= 64


def _held_bytes(tiling: Tiling, work: Work) -> int:
    """Of the outer tile's operands."""
    qk, v = work.columns
    return tiling.outer * (qk if work.role in (Role.FORWARD, Role.DECODE) else qk + v) * work.itemsize


def _shared_bytes(tiling: Tiling, work: Work, chip: Chip) -> int:
    """An estimate. The compiler has the last word."""
    held, stage = _held_bytes(tiling, work), tiling.inner * sum(work.columns) * work.itemsize
    if work.itemsize == 4 and not _is_amd(chip):  # a float32 operand is multiplied as two halves
        held *= 2
    if _multiplies_from_shared_memory(tiling, chip):
        return held + tiling.stages * stage
    widest = max(part_edges(width)[1] for width in work.columns) * work.itemsize
    if _is_amd(chip):  # operands only pass through it, one at a time unless they are staged
        return max(tiling.outer * widest, stage * 3 // 2 if tiling.stages > 1 else tiling.inner * widest)
    return held + max((tiling.stages - 1) * stage, tiling.inner * widest)


def _registers(tiling: Tiling, work: Work, chip: Chip) -> float:
    """That each thread needs for tiles."""
    qk, v = work.columns
    match work.role:
        case Role.FORWARD | Role.DECODE:
            columns = v + tiling.inner * 3 // 2
        case Role.QUERY_GRADIENTS:
            columns = qk + tiling.inner * 2
        case Role.KEY_GRADIENTS:
            columns = (max(qk, v) if tiling.twice else qk + v) + tiling.inner * 2
    holds_operands = work.role is not Role.KEY_GRADIENTS and not _multiplies_from_shared_memory(tiling, chip)
    words = tiling.outer * columns * (1 if work.itemsize == 2 else 3)  # in float32, with their halves
    words += _held_bytes(tiling, work) // 4 if holds_operands else 0
    return words / (tiling.warps * chip.target.warp_size)
