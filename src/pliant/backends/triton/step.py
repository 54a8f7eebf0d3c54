"""One launch of an attention kernel, with the tiling that the tuner selects for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...compiler.render_triton import pack_captures
from ...runtime import tuner
from ...runtime.triton_launcher import Constant, Functions, Gpu, Options, gpu_of
from ...sparsity.tile_map import ceil_div
from ..problem import Problem
from . import tilings
from .kernels import backward, forward
from .kernels.dropout import Dropout
from .kernels.sweep import Call
from .mods import RenderedMods, Target, render_mods
from .operands import padded_width
from .schedules import NO_MASK, mask_arguments
from .tilings import LONGEST_SIDE, TALLEST_IN_DECODING, Role, Tiling, Work

_KERNELS = {
    Role.FORWARD: forward.attend,
    Role.DECODE: forward.attend_to_split,
    Role.QUERY_GRADIENTS: backward.query_gradients,
    Role.KEY_GRADIENTS: backward.key_gradients,
}


@dataclass(frozen=True)
class Spec(Constant):
    """All that a kernel knows at compile time, besides the dtypes."""

    mods: Functions
    scatters: tuple[Target, ...]
    is_linear: bool
    qk_width: int
    v_width: int
    has_mask: bool
    straddles: bool  # whether a tile may lie in several blocks of the mask
    wide: bool  # whether offsets within a head need 64 bits
    precision: str  # of float32 products
    outer: tl.constexpr  # a plain number could not be part of a shape
    inner: tl.constexpr
    strip: tl.constexpr
    twice: bool
    has_dropout: bool
    starts_early: bool


class Class(NamedTuple):
    """What calls must have in common, besides their program, to share a kernel."""

    work: Work
    dtype: torch.dtype
    trained: tuple[int, ...]
    has_mask: bool
    wide: bool
    scale_is_positive: bool
    allows_tf32: bool
    is_split: bool  # whether a decoding step leaves shares for merging
    magnitudes: tuple[int, ...]  # of the sizes, which matter to a timing alone


class Extras(NamedTuple):
    """What few calls have. It is part of their class too."""

    has_dropout: bool
    has_fixed_point_totals: bool


Operands = tuple[Any, ...]  # a kernel's arguments before `call`


class Built(NamedTuple):
    gpu: Gpu
    role: Role
    tiling: Tiling
    kernel: Any
    spec: Spec

    def launch(self, problem: Problem, operands: Operands, slices: int, rows: int) -> None:
        call = _call_of(problem, self.gpu, self.role, self.spec)
        self.gpu.launch(self.kernel, slices * ceil_div(rows, self.tiling.outer), (*operands, call, self.spec))


def allows_tf32(query: Tensor) -> bool:
    return query.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _call_of(problem: Problem, gpu: Gpu, role: Role, spec: Spec) -> Call:
    (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = problem.query.shape, problem.key.shape
    group, tiles = heads // kv_heads, problem.tiles
    if tiles is None:
        mask = NO_MASK
    elif role is Role.DECODE:
        mask = mask_arguments(gpu, tiles, (q_len, spec.strip.value), group, keys_are_outer=False)
    elif role is Role.KEY_GRADIENTS:
        mask = mask_arguments(gpu, tiles, (spec.inner.value, spec.outer.value), 1, keys_are_outer=True)
    else:
        mask = mask_arguments(gpu, tiles, (spec.outer.value, spec.inner.value), 1, keys_are_outer=False)
    captures = pack_captures(problem.mods.captures, problem.mods.parameters)
    dropout: Any = Dropout(*problem.dropout) if problem.dropout else 0
    return Call(batch, heads, group, q_len, kv_len, problem.scale, captures, dropout, *mask)


class Step:
    """A `tuner.Search`.

    Args:
        slices: how many times over the grid holds the outer tiles of `rows` rows.
        harmless: gives operands for a trial, where repeating a launch would change the result.
    """

    def __init__(
        self,
        role: Role,
        problem: Problem,
        operands: Operands,
        slices: int,
        rows: int,
        wide: bool,
        trained: tuple[int, ...] = (),
        harmless: Callable[[], Operands] | None = None,
    ) -> None:
        self.role, self.problem, self.operands, self.slices, self.rows = role, problem, operands, slices, rows
        self.harmless = harmless or (lambda: operands)
        query = problem.query
        self.device = query.device
        self.gpu = gpu_of(self.device)
        tallest = (
            min(max(16, 1 << (rows - 1).bit_length()), TALLEST_IN_DECODING) if role is Role.DECODE else LONGEST_SIDE
        )
        work = Work(role, padded_width(query), padded_width(problem.value), query.itemsize, tallest, self._grain())
        sizes = (slices,) if role is Role.DECODE else (slices, query.shape[2], problem.key.shape[2])
        magnitudes = tuple([size.bit_length() for size in sizes])
        is_split = role is Role.DECODE and operands[1].splits > 1
        has_mask, is_positive, tf32 = problem.tiles is not None, problem.scale > 0, allows_tf32(query)
        self.kind = Class(work, query.dtype, trained, has_mask, wide, is_positive, tf32, is_split, magnitudes)
        self.extras = Extras(problem.dropout is not None, bool(trained) and operands[-1][0].dtype == torch.int64)
        self.key = self.gpu, problem.mods.program, self.kind, self.extras

    def select(self) -> Built:
        return tuner.select(self, self.problem.options)

    def run(self) -> None:
        self.select().launch(self.problem, self.operands, self.slices, self.rows)

    def identity(self) -> tuple[str, ...]:
        extras = [name for name, is_present in self.extras._asdict().items() if is_present]
        return self.gpu.chip.name, triton.__version__, self._mods().functions.digest, repr(self.kind), *extras

    def ranked(self) -> list[Tiling]:
        return tilings.ranked(self.kind.work, self.gpu.chip, self._mods().heft)

    def fits(self, config: Tiling) -> bool:
        return tilings.fits(config, self.kind.work, self.gpu.chip)

    def build(self, config: Tiling) -> Built:
        kind, work, mods = self.kind, self.kind.work, self._mods()
        masking = kind.has_mask, work.straddles(config)
        sides = tl.constexpr(config.outer), tl.constexpr(config.inner), tl.constexpr(work.strip(config))
        policies = bool(config.twice), self.extras.has_dropout, self.role is Role.DECODE and self.gpu.launches_early
        spec = Spec(*mods[:3], work.qk_width, work.v_width, *masking, kind.wide, self._precision(), *sides, *policies)
        arguments = *self.operands, _call_of(self.problem, self.gpu, self.role, spec), spec
        options = Options(config.warps, config.stages, mods.may_fuse, spec.starts_early)
        return Built(self.gpu, self.role, config, self.gpu.kernel(_KERNELS[self.role], arguments, options), spec)

    def trial(self, kernel: Built) -> None:
        kernel.launch(self.problem, self.harmless(), self.slices, self.rows)

    def _grain(self) -> tuple[int, int]:
        tiles = self.problem.tiles
        if tiles is None:
            return LONGEST_SIDE, LONGEST_SIDE
        sides = zip(tiles.block_size, tiles.lengths, strict=True)
        q, kv = [LONGEST_SIDE if size == length else math.gcd(size, LONGEST_SIDE) for size, length in sides]
        if self.role is Role.DECODE:  # its one outer tile has every query of every head in a group
            heads_differ = 1 < tiles.planes.shape[1] != self.problem.key.shape[1]
            return 0 if heads_differ or tiles.planes.shape[2] > 1 else LONGEST_SIDE, kv
        return (kv, q) if self.role is Role.KEY_GRADIENTS else (q, kv)

    def _mods(self) -> RenderedMods:
        """Data-centre Blackwell's pipeline may start on a tile that does not exist, and guards only `tl.load`."""
        kind, gpu = self.kind, self.gpu
        direct_gather = gpu.has_ptx and not 100 <= gpu.chip.target.arch < 120
        coarse_tanh = gpu.has_ptx and kind.dtype == torch.bfloat16
        return render_mods(self.problem.mods.program, kind.trained, kind.scale_is_positive, direct_gather, coarse_tanh)

    def _precision(self) -> str:
        """Three TF32 products are as accurate as one in float32, and several times as fast."""
        if self.kind.dtype != torch.float32 or not self.gpu.has_ptx:
            return "ieee"
        return "tf32" if self.kind.allows_tf32 else "tf32x3"
