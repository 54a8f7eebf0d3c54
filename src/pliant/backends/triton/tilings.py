"""The configurations of a kernel: how they rank, and which can fit a chip."""

import enum
import itertools
from typing import Any, NamedTuple

from ...runtime.triton_launcher import Chip
from .kernels.rows import part_edges

LONGEST_SIDE = 128
_SIDES = LONGEST_SIDE, 64, 32, 16
_NARROWEST_SUBTILE = 16
_WARP_ROWS = 16  # the fewest rows that a warp multiplies
_MAX_THREADS = 1024
_REGISTERS = 255  # of a thread
_MAX_UNROLLED = 2048  # operations of mods in one thread's loop; more would spill, and compile for minutes
_ROOMY_REGISTERS = 168  # leaves some for addresses and mods
_MAX_MULTIPLY_ADDS = 1024  # in one thread's loop, without tensor cores; more would spill, and compile slowly
_TENSOR_MEMORY_COLUMNS = 512
_SMALL_BUFFERS = 1024  # bytes, for barriers and for sums across warps


class Role(enum.IntEnum):
    FORWARD = enum.auto()
    DECODE = enum.auto()
    QUERY_GRADIENTS = enum.auto()
    KEY_GRADIENTS = enum.auto()
    STREAMING_FORWARD = enum.auto()
    STREAMING_BACKWARD = enum.auto()
    CAPTURE_GRADIENTS = enum.auto()

    @property
    def streams(self) -> bool:
        return self >= Role.STREAMING_FORWARD

    @property
    def is_forward(self) -> bool:
        return self in (Role.FORWARD, Role.DECODE, Role.STREAMING_FORWARD)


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

    def subtile(self, tiling: Tiling) -> int:
        """Returns the inner side of what the schedule lists. In decoding, a tile may be put together from several."""
        gathers = self.role is Role.DECODE and self.grain[1] >= _NARROWEST_SUBTILE
        return min(tiling.inner, self.grain[1]) if gathers else tiling.inner

    def straddles(self, tiling: Tiling) -> bool:
        return tiling.outer > self.grain[0] or self.subtile(tiling) > self.grain[1]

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
_IN_BFLOAT16_PRODUCTS = {  # for float32 on Hopper, by role and head size
    (Role.FORWARD, 64): Tiling(128, 64, 8, 2),
    (Role.FORWARD, 128): Tiling(128, 32, 8, 2),
    (Role.QUERY_GRADIENTS, 64): Tiling(64, 64, 4, 1),
    (Role.QUERY_GRADIENTS, 128): Tiling(64, 32, 4, 2),
    (Role.KEY_GRADIENTS, 64): Tiling(64, 64, 4, 1),
    (Role.KEY_GRADIENTS, 128): Tiling(64, 32, 4, 1, twice=True),
}
# These won sweeps with Ampere's instructions, on Hopper cards. They leave registers only for light mods.
_FIRST_ON_AMPERE = {
    (Role.FORWARD, 128): Tiling(128, 32, 4, 2),
    (Role.QUERY_GRADIENTS, 64): Tiling(128, 64, 4, 3),
    (Role.QUERY_GRADIENTS, 128): Tiling(64, 64, 4, 2),
    (Role.KEY_GRADIENTS, 64): Tiling(128, 32, 4, 2),
    (Role.KEY_GRADIENTS, 128): Tiling(64, 64, 4, 2),
}
LIGHT_MODS = 12  # operations on each score


def _measured_first(work: Work, chip: Chip, heft: int) -> Tiling | None:
    on_ampere = _FIRST_ON_AMPERE if is_ampere(chip) and heft <= LIGHT_MODS else {}
    firsts = _FIRST_ON_HOPPER if chip.target.arch == 90 else on_ampere
    return firsts.get((work.role, max(64, 1 << (max(work.columns) - 1).bit_length()))) if work.itemsize == 2 else None


def for_bfloat16_products(work: Work, chip: Chip, heft: int) -> Tiling | None:
    """Returns the tiling, if any, in which float32 is better split into bfloat16 than into TF32.

    It keeps to the very sizes that were measured. At 32 and 16, Triton 3.6 builds a kernel that faults.
    """
    qk, v = work.columns
    tiling = _IN_BFLOAT16_PRODUCTS.get((work.role, qk))
    suits = chip.target.arch == 90 and work.itemsize == 4 and qk == v and heft <= LIGHT_MODS
    return tiling if tiling and suits and not work.straddles(tiling) else None


def ranked(work: Work, chip: Chip, heft: int, trains_captures: bool = False) -> list[Tiling]:
    """Returns the tilings, likeliest first. `heft` is how many operations the mods do on each score."""
    first = _measured_first(work, chip, heft)

    def demerits(tiling: Tiling) -> tuple[Any, ...]:
        straddles_needlessly = work.straddles(tiling) and min(work.grain) >= 32
        spilling = 1 + max(_registers(tiling, work, chip) - _ROOMY_REGISTERS, 0) / 140
        unrolled = max(heft * tiling.outer * tiling.inner // (tiling.warps * chip.target.warp_size), _MAX_UNROLLED)
        wasted_compile = _may_overflow(tiling, work, chip, trains_captures), _scalar_demerits(tiling, work, chip)
        return *wasted_compile, unrolled, straddles_needlessly, tiling != first, spilling * _cost(tiling, work, chip)

    return sorted(_candidates(work, chip), key=demerits)


def for_streaming(work: Work, chip: Chip) -> list[Tiling]:
    """Returns the tilings of a streaming kernel, whose tile is never wider than tall. The compiler says which fit."""
    side, depths = work.tallest, (2, 1) if _is_amd(chip) else (3, 2, 1)
    shapes = [(64, 64, 4), (128, 64, 8)] if work.role is Role.CAPTURE_GRADIENTS else [(side, side, side // _WARP_ROWS)]
    if _lacks_tensor_cores(chip):
        return [Tiling(*shapes[0][:2], warps=8, stages=1)]
    tilings = [Tiling(*shape, stages) for stages in depths for shape in shapes]
    return sorted(tilings, key=lambda tiling: _may_overflow(tiling, work, chip))


def fits(tiling: Tiling, work: Work, chip: Chip) -> bool:
    """Whether a tiling should fit the chip.

    Some spilled registers are borne, since the widest heads leave no choice.
    """
    return (
        tiling.warps * chip.target.warp_size <= _MAX_THREADS
        and _shared_bytes(tiling, work, chip) <= chip.shared_bytes
        and _registers(tiling, work, chip) <= 2 * _REGISTERS
    )


def _candidates(work: Work, chip: Chip) -> list[Tiling]:
    """Lists every tiling.

    On AMD, a second wave on a SIMD would halve each one's registers, and loads are staged in registers too.
    """
    warps, stages = ((4,), (1, 2)) if _is_amd(chip) else ((4, 8), (3, 2, 1))
    outers, inners = (_SIDES, _SIDES) if work.itemsize == 2 else (_SIDES[1:], _SIDES[2:])
    sweeps = (False, True) if work.role is Role.KEY_GRADIENTS else (False,)
    return [
        tiling
        for tiling in itertools.starmap(Tiling, itertools.product(outers, inners, warps, stages, sweeps))
        if tiling.outer <= work.tallest
        and (tiling.inner <= tiling.outer or work.role is Role.DECODE)
        and (tiling.inner < LONGEST_SIDE or work.role.is_forward)
        and (tiling.warps == 4 or tiling.warps * _WARP_ROWS <= tiling.outer or _lacks_tensor_cores(chip))
    ]


def _cost(tiling: Tiling, work: Work, chip: Chip) -> float:
    """Returns a rough time for each score. Long sides reuse what is loaded, and stages hide the wait for it."""
    waiting = 0 if _is_amd(chip) else 1 / tiling.stages**2
    if work.role is Role.DECODE:  # bound by memory, so two programs on a multiprocessor beat one with longer tiles
        crowded = 2 * _shared_bytes(tiling, work, chip) > chip.shared_bytes
        return (2 / tiling.outer + 1 / tiling.inner) * (1 + 2 * waiting) * (1.5 if crowded else 1)
    cost = (1 / 16 + 2 / tiling.outer + 1 / tiling.inner) * (1 + waiting / 2) * (1.4 if tiling.twice else 1)
    misses_tcgen05 = _has_tensor_memory(chip) and work.itemsize == 2 and tiling.outer < 64  # and gets `mma.sync`
    return 2 * cost if misses_tcgen05 else cost


def is_ampere(chip: Chip) -> bool:
    """Ada counts too."""
    return chip.target.backend == "cuda" and 80 <= chip.target.arch < 90


def _is_amd(chip: Chip) -> bool:
    return chip.target.backend == "hip"


def _has_tensor_memory(chip: Chip) -> bool:
    """Whether it is a data-centre Blackwell."""
    return chip.target.backend == "cuda" and 100 <= chip.target.arch < 120


def _lacks_tensor_cores(chip: Chip) -> bool:
    """Whether Triton multiplies by scalar instructions, in float32, as it does before Ampere."""
    return chip.target.backend == "cuda" and chip.target.arch < 80


def _scalar_demerits(tiling: Tiling, work: Work, chip: Chip) -> tuple[int, int]:
    """Without tensor cores, every multiply-add of a tile is unrolled, and no load is staged."""
    if not _lacks_tensor_cores(chip):
        return 0, 0
    qk, v = work.columns
    each_score = {Role.QUERY_GRADIENTS: 2 * qk + v, Role.KEY_GRADIENTS: 2 * (qk + v)}.get(work.role, qk + v)
    multiply_adds = each_score * tiling.outer * tiling.inner // (tiling.warps * chip.target.warp_size)
    return tiling.stages, max(multiply_adds, _MAX_MULTIPLY_ADDS)


def _multiplies_from_shared_memory(tiling: Tiling, chip: Chip) -> bool:
    """Whether the tensor cores read shared memory, as Hopper's and data-centre Blackwell's do for 64 rows or more."""
    return chip.target.backend == "cuda" and 90 <= chip.target.arch < 120 and tiling.outer >= 64


def _held_bytes(tiling: Tiling, work: Work) -> int:
    """Returns the size of the outer tile's operands."""
    qk, v = work.columns
    return tiling.outer * (qk if work.role.is_forward else qk + v) * work.itemsize


def _shared_bytes(tiling: Tiling, work: Work, chip: Chip) -> int:
    """Estimates the shared memory of a tiling's operands. The compiler has the last word."""
    if _lacks_tensor_cores(chip):
        in_float32, widest = work._replace(itemsize=4), max(part_edges(width)[1] for width in work.columns)
        return _held_bytes(tiling, in_float32) + tiling.inner * widest * 4
    held, stage = _held_bytes(tiling, work), tiling.inner * sum(work.columns) * work.itemsize
    if work.itemsize == 4 and not _is_amd(chip):  # a float32 operand is multiplied as two halves
        held *= 2
    if _multiplies_from_shared_memory(tiling, chip):
        return held + tiling.stages * stage
    widest = max(part_edges(width)[1] for width in work.columns) * work.itemsize
    if _is_amd(chip):  # operands only pass through it, one at a time unless they are staged
        return max(tiling.outer * widest, stage * 3 // 2 if tiling.stages > 1 else tiling.inner * widest)
    return held + max((tiling.stages - 1) * stage, tiling.inner * widest)


def _may_overflow(tiling: Tiling, work: Work, chip: Chip, trains_captures: bool = False) -> bool:
    """Whether what the compiler adds to the operands may not fit.

    That depends on the mods and on Triton's version, so such a tiling is ranked last and not pruned: it may have won
    a timing. Hopper's ranking was tuned on a card, and on AMD nothing is live beside an operand.
    """
    if chip.target.backend != "cuda" or chip.target.arch == 90:
        return False
    if work.role.streams:
        return _streaming_bytes(tiling, work) > chip.shared_bytes
    if _multiplies_from_shared_memory(tiling, chip):
        if _tensor_memory_columns(tiling, work) > _TENSOR_MEMORY_COLUMNS:
            return True
        scratch = _scratch_on_blackwell(tiling, work)
    elif _lacks_tensor_cores(chip):
        scratch = tiling.outer * tiling.inner * 4  # the weights
    else:
        scratch = _scratch_on_ampere(tiling, work)
    amounts = tiling.outer * tiling.inner * 4 if trains_captures else 0  # which are rearranged to be summed
    return _shared_bytes(tiling, work, chip) + scratch + amounts > chip.shared_bytes


def _streaming_bytes(tiling: Tiling, work: Work) -> int:
    """Estimates the shared memory of a streaming kernel, which stages the operands of both sides."""
    stage = _held_bytes(tiling, work) + tiling.inner * sum(work.columns) * work.itemsize
    transposed = 0 if work.role is Role.CAPTURE_GRADIENTS else 2 * tiling.outer * tiling.inner * work.itemsize
    return max(tiling.stages - 1, 1) * stage + transposed + _SMALL_BUFFERS


def _scratch_on_ampere(tiling: Tiling, work: Work) -> int:
    """Returns the shared memory that `mma.sync` kernels need besides their operands."""
    v = work.columns[1]
    # Warps share out a product's columns if those outnumber its rows, and must then exchange the weights.
    exchanges = tiling.outer < max(part_edges(width)[1] for width in work.columns)
    weights = tiling.outer * tiling.inner * work.itemsize if exchanges else 0
    if work.itemsize == 4:  # the weights and the values each have two halves
        return 2 * weights + tiling.inner * v * 4 if work.role.is_forward else _SMALL_BUFFERS
    return weights + _SMALL_BUFFERS


def _scratch_on_blackwell(tiling: Tiling, work: Work) -> int:
    """Returns the same for `tcgen05` kernels. Their mods' loads are staged, so there is room for a float32 bias."""
    scores = tiling.outer * tiling.inner
    # An inner tile that enters two products, once transposed, has one more buffer.
    reused = 0 if work.role.is_forward else _summed_columns(tiling, work)
    has_two_parts = any(len(part_edges(width)) > 2 for width in work.columns)
    weights = scores * work.itemsize if has_two_parts else 0
    return tiling.inner * reused * work.itemsize + weights + max(tiling.stages - 1, 1) * scores * 4 + 2 * _SMALL_BUFFERS


def _tensor_memory_columns(tiling: Tiling, work: Work) -> int:
    """Estimates Blackwell's tensor memory, which holds the sums, the scores and their gradients."""
    return _summed_columns(tiling, work) + 3 * tiling.inner


def _summed_columns(tiling: Tiling, work: Work) -> int:
    """Returns the width of the accumulators that live through a sweep."""
    qk, v = work.columns
    return {Role.QUERY_GRADIENTS: qk, Role.KEY_GRADIENTS: max(qk, v) if tiling.twice else qk + v}.get(work.role, v)


def _registers(tiling: Tiling, work: Work, chip: Chip) -> float:
    """Estimates the registers that each thread needs for tiles."""
    columns = _summed_columns(tiling, work) + (tiling.inner * 3 // 2 if work.role.is_forward else tiling.inner * 2)
    holds_operands = work.role is not Role.KEY_GRADIENTS and not _multiplies_from_shared_memory(tiling, chip)
    words = tiling.outer * columns * (1 if work.itemsize == 2 else 3)  # in float32, with their halves
    words += _held_bytes(tiling, work) // 4 if holds_operands else 0
    return words / (tiling.warps * chip.target.warp_size)
