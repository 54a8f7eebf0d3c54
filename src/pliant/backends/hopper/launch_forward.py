"""Launches the forward kernel."""

import functools
import struct
from typing import NamedTuple

import torch

from ...compiler.program import Program
from ...runtime import cuda
from ..problem import Outputs, Problem, empty_in_order_of
from .config import SHARED_BYTES, ForwardConfig, Operands, forward_config, operands_of
from .masking import Tiling, masking_for
from .schedule import schedule_for
from .source import forward_source, uses_stencils
from .tensors import addressable, copied_back, tensor_map, writable

_L2_SHARE = 0.6  # for the keys and values of a section


class _Kernels(NamedTuple):
    tiling: Tiling
    forward: cuda.Kernel
    cut_stencils: cuda.Kernel | None


@functools.lru_cache(maxsize=1024)
def _kernels(program: Program, operands: Operands, config: ForwardConfig, tracks_max: bool, index: int) -> _Kernels:
    module = cuda.Module(forward_source(program, operands, config, tracks_max))
    consumers = 2 * config.tile_queries
    return _Kernels(
        Tiling(config.tile_queries, config.tile_keys, lines_are_keys=False),
        module.kernel("forward", 128 + consumers, SHARED_BYTES),
        module.kernel("cut_stencils", consumers) if uses_stencils(program) else None,
    )


def forward(problem: Problem, config: ForwardConfig | None = None) -> Outputs:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    (batch, heads, q_len, qk_width), (kv_batch, kv_heads, kv_len, v_width) = query.shape, value.shape
    out = empty_in_order_of(problem.query, v_width)
    written = writable(out)
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32)
    max_scores = torch.empty_like(lse) if problem.wants_max else None
    program, operands, group = problem.mods.program, operands_of(problem), heads // kv_heads

    with cuda.Stream(query.device) as stream:
        config = config or forward_config(operands, program)
        tiling, kernel, cut_stencils = _kernels(program, operands, config, problem.wants_max, stream.index)
        masking = masking_for(problem, tiling, cut_stencils, stream)
        cached_heads = int(_L2_SHARE * cuda.card(stream.index).l2_bytes) // (2 * kv_len * (qk_width + v_width))
        schedule = schedule_for(query, 1, tiling.grid(q_len, kv_len)[0], max(cached_heads, 1) * group, stream)
        maps = tensor_map(query, tiling.queries) + tensor_map(key, tiling.keys) + tensor_map(value, tiling.keys)
        statistics = lse.data_ptr(), 0 if max_scores is None else max_scores.data_ptr()
        arguments = schedule.argument + struct.pack("2q3if8x", *statistics, heads, group, kv_batch > 1, problem.scale)
        kernel.launch(stream, schedule.blocks, maps + tensor_map(written, 16), arguments, masking.argument)
    return Outputs(copied_back(out, written), lse, max_scores)
