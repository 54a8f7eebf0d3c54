"""Tells the tuner how to list and build the tilings of each attention kernel."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...compiler.ir.graph import Axis, Node
from ...compiler.ir.program import Program
from ...compiler.render.triton import pack_captures
from ...runtime.triton_launcher import Constant, Functions, Gpu, Options, gpu_of, pointer_to
from ...runtime.tuning_records import as_stored
from ..spec import Spec
from ..stored_keys import FLOAT8
from ..streaming import streamed_axis
from . import tilings, varied_tilings
from .kernels import backward, forward, streaming, tangents, weights
from .kernels.dropout import Dropout
from .kernels.gathered import Lists, Readers
from .kernels.listed_keys import Factors, Run
from .kernels.pages import PagedView
from .kernels.rows import View
from .kernels.schedule import Blocks, Schedule
from .kernels.sweep import Call
from .mods import RenderedMods, Target, render_mods
from .schedules import NO_MASK
from .tilings import LONGEST_SIDE, Role, Tiling, Work
from .variation import Variation

_TALLEST_IN_OLD_RECORDS = 64  # of decoding, in release 0.2.0
_KERNELS = {
    Role.FORWARD: forward.attend,
    Role.DECODE: forward.attend_to_split,
    Role.QUERY_GRADIENTS: backward.query_gradients,
    Role.KEY_GRADIENTS: backward.key_gradients,
    Role.STREAMING_FORWARD: streaming.attend_streaming,
    Role.STREAMING_BACKWARD: streaming.streaming_gradients,
    Role.CAPTURE_GRADIENTS: streaming.streaming_gradients,
}


@dataclasses.dataclass(frozen=True)
class Constants(Constant, Variation):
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
    subtile: tl.constexpr
    twice: bool
    has_dropout: bool
    starts_early: bool
    has_all_keys: bool
    streams_heads: bool  # and not batch entries
    is_whole_matrix: bool
    pitch: int  # the lanes of a gathered tile that one entry takes, or one token
    transposes: bool  # whether products have the inner side as their rows
    pairs_values: bool  # whether float8 values are read two columns at a time


class KernelClass(NamedTuple):
    """What calls must have in common, besides their program, to share a kernel."""

    work: Work
    dtype: torch.dtype
    trained: tuple[int, ...]
    has_mask: bool
    wide: bool
    scale_is_positive: bool
    allows_tf32: bool
    is_split: bool  # whether a decoding step leaves partials for merging
    magnitudes: tuple[int, ...]  # of the sizes, which matter to a timing alone


class Extras(NamedTuple):
    """What few calls have. It is part of their class too."""

    has_dropout: bool
    has_fixed_point_totals: bool
    lacks_keys: bool
    streams_heads: bool


class Search(NamedTuple):
    gpu: Gpu
    program: Program
    kind: KernelClass
    extras: Extras
    variation: Variation
    tangent: Node | None  # of the score, in a forward-mode pass

    def identities(self) -> Iterator[Iterable[str]]:
        stored = self._replace(program=dataclasses.replace(self.program, folds_base=True))
        digest = hashlib.sha256(as_stored(stored._mods().functions.source).encode()).hexdigest()[:32]
        extras = [name for name, is_present in self.extras._asdict().items() if is_present]
        extras += self.variation.names()
        kinds, work = [self.kind], self.kind.work
        if work.role is Role.DECODE and work.tallest > _TALLEST_IN_OLD_RECORDS:
            kinds.append(self.kind._replace(work=work._replace(tallest=_TALLEST_IN_OLD_RECORDS)))
        for kind in kinds:
            yield self.gpu.chip.name, triton.__version__, digest, as_stored(repr(kind)), *extras

    def candidates(self) -> list[Tiling]:
        work, chip = self.kind.work, self.gpu.chip
        if work.role.streams:
            return tilings.for_streaming(work, chip)
        usual = varied_tilings.fitting(work, self.variation, chip, self._mods().heft, bool(self.kind.trained))
        first = self._for_bfloat16_products()
        return usual if first is None else list(dict.fromkeys([first, *usual]))

    def _for_bfloat16_products(self) -> Tiling | None:
        if self.kind.allows_tf32 or self.variation != Variation():
            return None
        return tilings.for_bfloat16_products(self.kind.work, self.gpu.chip, self._mods().heft)

    def build(self, config: Tiling) -> tuple[Any, Constants]:
        kind, work, mods = self.kind, self.kind.work, self._mods()
        masking = kind.has_mask, work.straddles(config)
        sides = tl.constexpr(config.outer), tl.constexpr(config.inner), tl.constexpr(work.subtile(config))
        policies: tuple[Any, ...] = (
            bool(config.twice),
            self.extras.has_dropout,
            work.role is Role.DECODE and self.gpu.launches_early,
        )
        policies += not self.extras.lacks_keys, self.extras.streams_heads, work.role is Role.STREAMING_BACKWARD
        policies += self.variation.pitch_in(work.role, config.inner), self._transposes(config)
        policies += (varied_tilings.pairs_values(config, work, self.variation),)
        widths, variation = (work.qk_width, work.v_width), vars(self.variation)
        static = Constants(
            *mods[:3], *widths, *masking, kind.wide, self._precision(config), *sides, *policies, **variation
        )
        arguments = *self._example_operands(), self._example_call(), static
        may_fuse = mods.may_fuse and not self.variation.weights  # whose scores must round as the peak in lse did
        options = Options(config.warps, self._stages(config), may_fuse, static.starts_early)
        return self.gpu.kernel(self._function(), arguments, options), static

    def _function(self) -> Any:
        role, variation = self.kind.work.role, self.variation
        if variation.weights:
            return weights.weigh_keys if role is Role.KEY_GRADIENTS else weights.weigh_rows
        if variation.is_forward_mode:
            return tangents.push_tangents
        return forward.attend_to_entries if variation.entry_size and role is Role.DECODE else _KERNELS[role]

    def _stages(self, config: Tiling) -> int:
        """NVIDIA's pipeline shares its stages between the load from a page table and the loads that depend on it."""
        return 2 * config.stages - 1 if self.variation.page_size and self.gpu.has_ptx else config.stages

    def _transposes(self, config: Tiling) -> bool:
        return varied_tilings.transposes(config, self.kind.work, self.variation, self.gpu.chip)

    def _example_operands(self) -> tuple[Any, ...]:
        """Returns arguments of the types that launches will have."""
        kind, floats = self.kind, pointer_to(torch.float32)
        view = View(pointer_to(kind.dtype), 0, 0, 0)
        operands = forward.Operands(view, *self._example_keys())
        results, steps = example_results(torch.float32 if kind.is_split else kind.dtype), streaming.Streaming(0)
        incoming, terms = backward.Incoming(view, view, floats, floats, 0), backward.RowTerms(floats, floats)
        total = pointer_to(torch.int64) if self.extras.has_fixed_point_totals else floats
        factors = Factors(view.data, view.data, Run(0, 0, 0)) if self.variation.adds_to_keys else 0
        totals = *[total] * len(kind.trained), factors
        if self.variation.weights:
            return operands, weights.Weighing(floats, floats)
        if self.variation.is_forward_mode:
            return operands, operands, *[tangents.RowResults(view, floats)] * 2
        match kind.work.role:
            case Role.FORWARD | Role.DECODE:
                return operands, results
            case Role.QUERY_GRADIENTS:
                return operands, incoming, terms, view, totals
            case Role.KEY_GRADIENTS:
                return operands, incoming, terms, backward.KeyGradients(view, view, 0)
            case Role.STREAMING_FORWARD:
                return operands, results, steps
        return operands, incoming, operands, totals, steps

    def _example_keys(self) -> tuple[Any, View]:
        dtype = next((x for x, name in FLOAT8.items() if name == self.variation.float8), self.kind.dtype)
        view, words = View(pointer_to(dtype), 0, 0, 0), pointer_to(torch.int32)
        return PagedView(*view, words, words, 0, 0) if self.variation.page_size else view, view

    def _example_call(self) -> Call:
        words, program = pointer_to(torch.int32), self.program
        captures = [pointer_to(layout.dtype).view([1] * layout.rank) for layout in program.layouts]
        parameters = [0.0 if dtype.is_floating_point else 0 for dtype in program.parameter_types]
        dropout: Any = Dropout(words, 0, 0.0) if self.extras.has_dropout else 0
        return Call(0, 0, 0, 0, 0, 0.0, pack_captures(captures, parameters), dropout, *self._example_mask())

    def _example_mask(self) -> tuple[Any, Any]:
        words, role = pointer_to(torch.int32), self.kind.work.role
        if self.variation.entry_size:
            return Lists(words, 0, 0, 0), Readers(words, pointer_to(torch.int64)) if role is Role.KEY_GRADIENTS else 0
        schedule = NO_MASK[1] if role.streams else Schedule(words, 0, 0, 0)
        return (Blocks(words, 0, 0, 0, 0, 0), schedule) if self.kind.has_mask else NO_MASK

    def _mods(self) -> RenderedMods:
        """Renders the mods for this chip.

        Data-centre Blackwell's pipeline may start on a tile that does not exist, and guards only `tl.load`.
        """
        kind, gpu = self.kind, self.gpu
        direct_gather = gpu.has_ptx and not 100 <= gpu.chip.target.arch < 120
        coarse_tanh = gpu.has_ptx and kind.dtype == torch.bfloat16
        axis = (Axis.HEAD if self.extras.streams_heads else Axis.BATCH) if kind.work.role.streams else None
        # Staging a row or a column takes registers that Ampere's forward tilings lack. Records name the staged form.
        gathers_vectors = tilings.is_ampere(gpu.chip) and kind.work.role is Role.FORWARD and not self.program.folds_base
        varied = self.variation.softmax, self.variation.entry_size > 0, self.tangent, gathers_vectors
        return render_mods(
            self.program, kind.trained, kind.scale_is_positive, direct_gather, coarse_tanh, axis, *varied
        )

    def _precision(self, config: Tiling) -> str:
        """Returns the precision of float32 products.

        Three TF32 products are as accurate as one in float32, and several times as fast. So are six in bfloat16, which
        `wgmma` can read transposed.
        """
        if self.kind.dtype != torch.float32 or not self.gpu.has_ptx:
            return "ieee"
        if self.kind.allows_tf32:
            return "tf32"
        return "bf16x6" if config == self._for_bfloat16_products() else "tf32x3"


def example_results(dtype: torch.dtype) -> forward.Results:
    floats = pointer_to(torch.float32)
    statistic = forward.Statistic(floats, 0)
    return forward.Results(View(pointer_to(dtype), 0, 0, 0), statistic, statistic, floats, 0, 0)


def search_for(
    spec: Spec, role: Role, variation: Variation, slices: int, rows: int, wide: bool, is_split: bool
) -> Search:
    tallest, sizes = LONGEST_SIDE, [slices, *spec.extents[2:]]
    if role is Role.DECODE or variation.entry_size:
        tallest, sizes = decoding_shape(spec, rows)[0], [slices]
    elif role in (Role.STREAMING_FORWARD, Role.STREAMING_BACKWARD):
        tallest, sizes = max(16, 1 << (max(spec.extents[2:]) - 1).bit_length()), []
    work = Work(role, spec.query.shape[3], spec.value.shape[3], spec.dtype.itemsize, tallest, _grain(spec, role))
    trained = spec.trained.slots if spec.upstream and spec.trained and role is not Role.KEY_GRADIENTS else ()
    policies = spec.mask_slices is not None, wide, spec.scale_is_positive, spec.allows_tf32, is_split
    kind = KernelClass(work, spec.dtype, trained, *policies, tuple([size.bit_length() for size in sizes]))
    lacks_keys = not spec.settings.has_all_keys and (bool(trained) or role is Role.STREAMING_BACKWARD)
    streams_heads = role.streams and streamed_axis(spec) is Axis.HEAD
    extras = Extras(spec.has_dropout, bool(trained) and spec.is_deterministic, lacks_keys, streams_heads)
    return Search(gpu_of(spec.device), spec.program, kind, extras, variation, spec.tangents and spec.tangents.score)


def decoding_shape(spec: Spec, rows: int) -> tuple[int, int]:
    """Returns the tallest tile for `rows` that share their keys, and how many programs a multiprocessor should get."""
    if spec.settings.is_indexed:
        return min(max(16, 1 << (rows - 1).bit_length()), 64), 2
    width = max(spec.query.shape[3], spec.value.shape[3])
    return varied_tilings.decoding_shape(rows, width, spec.dtype.itemsize, gpu_of(spec.device).chip)


def _grain(spec: Spec, role: Role) -> tuple[int, int]:
    if spec.mask_slices is None:
        return LONGEST_SIDE, LONGEST_SIDE
    sides = list(zip(spec.block_size, spec.extents[2:], strict=True))
    q, kv = [LONGEST_SIDE if size == length else math.gcd(size, LONGEST_SIDE) for size, length in sides]
    if role is Role.DECODE:  # a row of its schedule has `LONGEST_SIDE` queries of every head in a group
        heads_differ = 1 < spec.mask_slices[1] != spec.key.shape[1]
        return 0 if heads_differ or q < LONGEST_SIDE else LONGEST_SIDE, kv
    return (kv, q) if role is Role.KEY_GRADIENTS else (q, kv)
