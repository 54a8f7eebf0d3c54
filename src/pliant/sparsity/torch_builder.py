"""Builds planes with PyTorch operations, a bounded number of positions at a time. Serves any device and any mod."""

import itertools
import math

import torch
from torch import Tensor

from ..compiler.dense import DenseMod
from ..compiler.passes.block_bounds import SPANS, block_bounds
from .summaries import Geometry, summarise
from .tile_map import empty_planes, pack_planes

_AT_ONCE = 2**20  # blocks bounded, or positions evaluated
_CHUNK = 1024  # a longer side of a block is evaluated in parts


def build_planes(mask: DenseMod, geometry: Geometry) -> Tensor:
    planes = empty_planes(geometry.slices, geometry.grid, geometry.device)
    classify = _Classifier(mask, geometry)
    rows, columns = (torch.arange(blocks, device=geometry.device) for blocks in geometry.grid)
    step = max(1, _AT_ONCE // (math.prod(geometry.slices) * len(columns)))
    for first in range(0, len(rows), step):
        planes[:, :, first : first + step] = pack_planes(*classify(rows[first : first + step, None], columns))
    return planes


class _Classifier:
    def __init__(self, mask: DenseMod, geometry: Geometry) -> None:
        self.mask, self.geometry = mask, geometry
        self.bounds = None if mask.trace is None else block_bounds(mask.mods.program)
        if self.bounds is not None:
            summaries = summarise(self.bounds, mask.mods, geometry)
            self.summarised = mask.mods._replace(captures=mask.mods.captures + summaries)

    def __call__(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `live` and `full`, `[B, H, rows, columns]`."""
        (q_len, kv_len), (q_size, kv_size) = self.geometry.lengths, self.geometry.block_size
        q_last, kv_last = ((rows + 1) * q_size).clamp(max=q_len) - 1, ((columns + 1) * kv_size).clamp(max=kv_len) - 1
        spans = rows * q_size, q_last, columns * kv_size, kv_last
        shape = (*self.geometry.slices, len(rows), len(columns))
        full, live = (
            x.expand(shape).clone(memory_format=torch.contiguous_format) for x in self._bound(rows, columns, spans)
        )
        per_block = min(q_size, q_len, _CHUNK) * min(kv_size, kv_len, _CHUNK)
        for undecided in (live & ~full).nonzero().split(max(1, _AT_ONCE // per_block)):
            b, h, row, column = undecided.unbind(1)
            live[b, h, row, column], full[b, h, row, column] = self._evaluate(b, h, rows[row, 0], column)
        return live, full & ((rows + 1) * q_size <= q_len) & ((columns + 1) * kv_size <= kv_len)

    def _bound(self, rows: Tensor, columns: Tensor, spans: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        if self.bounds is None:
            return rows.new_zeros((), dtype=torch.bool), rows.new_ones((), dtype=torch.bool)
        inputs = self.geometry.slice_indices() | {"q": rows, "kv": columns} | dict(zip(SPANS, spans, strict=True))
        evaluate = self.summarised.evaluator(self.geometry.device, inputs)
        return evaluate(self.bounds.always), evaluate(self.bounds.ever)

    def _evaluate(self, b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        """Whether any, and whether all, positions of each of some blocks are visible and sound."""
        some, every = torch.zeros_like(b, dtype=torch.bool), torch.ones_like(b, dtype=torch.bool)
        for q, kv in itertools.product(self._chunks(row, 0), self._chunks(column, 1)):
            positions = b[:, None, None], h[:, None, None], q[:, :, None], kv[:, None, :]
            shape = len(b), q.shape[1], kv.shape[1]
            visible, poisoned = self.mask.visibility(positions, some.new_ones(()))
            some |= visible.expand(shape).any((1, 2))
            every &= (visible & ~poisoned).expand(shape).all((1, 2))
        return some, every

    def _chunks(self, blocks: Tensor, side: int) -> tuple[Tensor, ...]:
        size, length = self.geometry.block_size[side], self.geometry.lengths[side]
        within = torch.arange(min(size, length), device=blocks.device)
        return (blocks[:, None] * size + within).clamp(max=length - 1).split(_CHUNK, dim=1)
