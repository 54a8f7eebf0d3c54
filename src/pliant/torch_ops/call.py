"""From a valid call, whose mods are still Python functions, to its outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.problem import Dropout, Outputs, Problem, score_type
from ..backends.reference.uncompiled import attend_uncompiled
from ..compiler.dense import DenseMod, warn_untraceable
from ..compiler.program import on_device
from ..compiler.tracer import Mod, trace
from ..errors import BackendError, UntraceableError
from ..sparsity.lists import Blocks
from ..sparsity.tile_map import tile_map_of
from ..torch_internals import hidden_from_dynamo, values_are_unknown
from .autograd import attend
from .masks import as_planes
from .request import Request, check_unbuilt, resolve_scale


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    score_mod: Mod | None
    mask_mod: Mod | None
    blocks: Blocks | None
    options: Mapping[str, Any]
    dropout_p: float = 0.0
    sinks: Tensor | None = None

    def compile(self, wants_max: bool = False) -> Problem:
        """What a back end would be given, but for the seeds: the generator is left alone."""
        seeds = self.query.new_zeros((*self.query.shape[:2], 2), dtype=torch.int32) if self.dropout_p else None
        return self._request(wants_max, None if seeds is None else Dropout.at_rate(self.dropout_p, seeds)).problem()

    @hidden_from_dynamo
    def run(self, wants_max: bool, dropout: Dropout | None = None) -> Outputs:
        """It draws for itself, unless it is given `dropout`."""
        if self.dropout_p and dropout is None:
            dropout = self.draw()
        try:
            request = self._request(wants_max, dropout)
        except UntraceableError as error:
            forced = self.options.get("BACKEND", "AUTO")
            if forced not in ("AUTO", "REFERENCE"):
                raise BackendError(f"BACKEND={forced!r} cannot run this call: pliant cannot compile {error}") from error
            warn_untraceable(error)
        else:
            return attend(request)
        return self._run_uncompiled(dropout)

    def draw(self) -> Dropout:
        """By an ordinary random operation, which checkpointing, compilers, vmap and CUDA graphs all know."""
        shape = *self.query.shape[:2], 2
        seeds = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=self.query.device)
        return Dropout.at_rate(float(self.dropout_p), seeds)

    def _request(self, wants_max: bool, dropout: Dropout | None = None) -> Request:
        query, key, value, scale, score_mod, mask_mod, blocks, options, _, sinks = self
        if type(scale) is torch.SymFloat:
            scale, score_mod = 1.0, _scaled(score_mod, scale)
        device = query.device
        traced = trace(score_mod, mask_mod, score_type(query.dtype), device)
        traced = on_device(traced, device) if traced.captures else traced
        if blocks is not None and len(blocks.tensors) > 1:
            blocks = as_planes(blocks, (query.shape[2], key.shape[2]))
        return Request(query, key, value, scale, traced, blocks, wants_max, options, dropout, sinks)

    def _run_uncompiled(self, dropout: Dropout | None) -> Outputs:
        query, key, value, scale, score_mod, mask_mod, blocks, _, _, sinks = self
        batch, heads, q_len, width = query.shape
        extents, tiles = (batch, heads, q_len, key.shape[2]), None
        if blocks is not None:
            blocks = as_planes(blocks, extents[2:]) if len(blocks.tensors) > 1 else blocks
            tiles = tile_map_of(blocks.tensors[0], extents, blocks.block_size, query.device)
            if blocks.unbuilt and mask_mod and not values_are_unknown():
                check_unbuilt(blocks.unbuilt, DenseMod(mask_mod, extents, query.device).reads(), batch, heads)
        scale = resolve_scale(scale, width)
        return attend_uncompiled(query, key, value, scale, score_mod, mask_mod, tiles, dropout, sinks)


def _scaled(score_mod: Mod | None, scale: Any) -> Mod:
    """A scale that changes between calls travels as a mod's number. As a float argument, it would be compiled in."""
    return lambda score, *position: score * scale if score_mod is None else score_mod(score * scale, *position)
